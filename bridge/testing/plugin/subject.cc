#include "subject.h"

#include <algorithm>
#include <array>
#include "host_runtime/internal/base/status.h"

namespace gangway::testing {
namespace {

struct KnownOps {
  std::string_view plugin;
  std::array<const char*, kRoles.size()> ops;
};

constexpr KnownOps kKnownOps[] = {
    {"reference", {"ref.Identity", "ref.Add", "ref.Counter", "ref.AddInPlace", "ref.Transpose"}},
    {"onnx", {"none", "onnx.Add", "onnx.RandomUniform", "none", "none"}},
    {"tensorflow", {"tf.Identity", "tf.AddV2", "tf.RandomUniform", "", ""}},
    {"torch", {"aten::alias", "aten::add.Tensor", "aten::rand", "aten::add_.Tensor", "aten::t"}},
};

}  // namespace

absl::StatusOr<Subject> Subject::Load(const Options& options) {
  Subject subject;
  subject.driver_error_ = options.gpu.status();
  subject.gpu = options.gpu.value_or(nullptr);
  GW_ASSIGN_OR_RETURN(subject.library,
                      PluginLibrary::Open(options.plugin, subject.gpu, options.settings));
  GW_ASSIGN_OR_RETURN(const auto instance, Instance::Create(subject.library));

  const gw_legacy_info& info = instance->info;
  subject.flags_ = info.flags;
  subject.alignment_ = std::max(info.alignment, 1U);
  subject.max_rank = std::clamp<int32_t>(info.max_rank, 0, Layout::kMaxRank);
  for (const DLDataType dtype : absl::MakeSpan(info.dtypes, info.num_dtypes)) {
    if (const std::optional<DType> known = DTypeFromDLPack(dtype)) subject.dtypes.push_back(*known);
  }
  for (int i = 0; subject.gpu && i < subject.gpu->num_devices(); ++i) {
    const auto devices = absl::MakeSpan(info.devices, info.num_devices);
    if (std::ranges::count(devices, Device::Gpu(i), DeviceOf) != 0) {
      subject.gpus_.push_back(Device::Gpu(i));
    }
  }
  const KnownOps* known = std::ranges::find(kKnownOps, subject.type().name(), &KnownOps::plugin);
  for (size_t role = 0; role < kRoles.size(); ++role) {
    const char* usual = known != std::end(kKnownOps) ? known->ops[role] : "";
    subject.ops_.push_back(options.ops[role].value_or(usual));
  }
  return subject;
}

std::optional<CopyReason> Subject::Obstacle(const DenseTensor& tensor) const {
  const bool strided = Has(GW_LEGACY_STRIDED | GW_LEGACY_NEGATIVE_STRIDES);
  if (!strided && !tensor.layout().is_compact()) return CopyReason::kStrided;
  if (!Has(GW_LEGACY_NEGATIVE_STRIDES) && tensor.layout().has_negative_stride()) {
    return CopyReason::kNegativeStrides;
  }
  const size_t alignment = std::max<size_t>(alignment_, BitWidth(tensor.dtype()) / 8);
  if (tensor.num_elements() != 0 && reinterpret_cast<uintptr_t>(tensor.data()) % alignment != 0)
    return CopyReason::kMisaligned;
  if (!Has(GW_LEGACY_READ_ONLY) && tensor.read_only()) return CopyReason::kReadOnly;
  return std::nullopt;
}

std::string Subject::TakeStreamReports() const {
  constexpr int kMostShown = 3;
  auto* take = GW_SIMULATOR(*this, gw_sim_take_report);
  std::string lines;
  int count = 0;
  for (gw_sim_report report; take != nullptr && take(&report);) {
    if (++count <= kMostShown) lines += internal::Cat("\nstream checker: ", report.message);
  }
  if (count > kMostShown) lines += internal::Cat("\nand ", count - kMostShown, " more");
  return lines;
}

const char* Subject::Op(Role role) const {
  const char* option = kRoles[static_cast<size_t>(role)].option;
  const std::string& op = ops_[static_cast<size_t>(role)];
  if (role >= Role::kAddInPlace && Has(GW_LEGACY_IMMUTABLE)) {
    throw Skip{Verdict::kNotApplicable, "its tensors are immutable"};
  }
  if (op == "none") throw Skip{Verdict::kNotApplicable, internal::Cat("--", option, " is none")};
  if (role != Role::kStateful) NeedFloats();
  if (op.empty()) throw Skip{Verdict::kNotRun, internal::Cat("name an op with --", option)};
  return op.c_str();
}

std::vector<Device> Subject::Gpus() const {
  if (!driver_error_.ok()) {
    throw Skip{Verdict::kNotRun,
               "the simulator did not load. `gangway info --driver simulated` says why"};
  }
  if (!gpu) throw Skip{Verdict::kNotApplicable, "--driver is none"};
  if (gpus_.empty()) throw Skip{Verdict::kNotApplicable, "it declares no GPU with this driver"};
  return gpus_;
}

void Subject::NeedDTypes() const {
  if (dtypes.empty()) throw Skip{Verdict::kNotRun, "it declares no dtype that Gangway knows"};
}

void Subject::NeedFloats() const {
  if (std::ranges::count(dtypes, DType::kFloat32) != 0 && max_rank >= 2) return;
  throw Skip{Verdict::kNotRun, "the check uses float32 matrices, which the plugin does not take"};
}

void Subject::NeedStrings() const {
  if (library.table.make_strings == nullptr) {
    throw Skip{Verdict::kNotApplicable, "it has no strings"};
  }
}

void Subject::NeedSimulator() const {
  if (GW_SIMULATOR(*this, gw_sim_take_report) == nullptr) {
    throw Skip{Verdict::kNotApplicable, "only the simulator can see this"};
  }
}

}  // namespace gangway::testing
