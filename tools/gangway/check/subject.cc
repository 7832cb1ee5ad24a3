#include "check/subject.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_split.h"
#include "loading.h"

namespace gangway::cli {
namespace {

struct KnownOps {
  std::string_view plugin;
  std::array<const char*, std::size(kRoleOptions)> ops;
};

constexpr KnownOps kKnownOps[] = {
    {"reference", {"ref.Identity", "ref.Add", "ref.Counter", "ref.AddInPlace", "ref.Transpose"}},
    {"tensorflow", {"tf.Identity", "tf.AddV2", "tf.RandomUniform", "", ""}},
    {"torch", {"aten::alias", "aten::add.Tensor", "aten::rand", "aten::add_.Tensor", "aten::t"}},
};

}  // namespace

absl::StatusOr<Subject> Subject::Load(const Arguments& arguments) {
  Subject subject;
  const std::optional<std::string> driver = arguments.Last(kDriverOption.name);
  const absl::StatusOr<Ref<Gpu>> gpu = OpenGpu({.driver = driver.value_or("simulated")});
  if (!gpu.ok() && driver) return gpu.status();
  subject.driver_error_ = gpu.status();
  subject.gpu = gpu.value_or(nullptr);

  std::map<std::string, std::string> settings;
  for (const std::string& setting : arguments.All("set")) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(setting, absl::MaxSplits('=', 1));
    settings[parts.first] = parts.second;
  }
  auto library = PluginLibrary::Open(arguments.operands.front(), subject.gpu, settings);
  if (!library.ok()) return library.status();
  subject.library = *std::move(library);
  const auto instance = Instance::Create(subject.library);
  if (!instance.ok()) return instance.status();

  const gw_legacy_info& info = (*instance)->info;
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
  for (size_t role = 0; role < std::size(kRoleOptions); ++role) {
    const char* usual = known != std::end(kKnownOps) ? known->ops[role] : "";
    subject.ops_.push_back(arguments.Last(kRoleOptions[role].name).value_or(usual));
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
  if (reinterpret_cast<uintptr_t>(tensor.data()) % alignment != 0) return CopyReason::kMisaligned;
  if (!Has(GW_LEGACY_READ_ONLY) && tensor.read_only()) return CopyReason::kReadOnly;
  return std::nullopt;
}

std::string Subject::TakeStreamReports() const {
  constexpr int kMostShown = 3;
  auto* take = GW_SIMULATOR(*this, gw_sim_take_report);
  std::string lines;
  int count = 0;
  for (gw_sim_report report; take != nullptr && take(&report);) {
    if (++count <= kMostShown) absl::StrAppend(&lines, "\nstream checker: ", report.message);
  }
  if (count > kMostShown) absl::StrAppend(&lines, "\nand ", count - kMostShown, " more");
  return lines;
}

const char* Subject::Op(Role role) const {
  const Command::Option& option = kRoleOptions[static_cast<size_t>(role)];
  const std::string& op = ops_[static_cast<size_t>(role)];
  if (role >= Role::kAddInPlace && Has(GW_LEGACY_IMMUTABLE)) {
    throw Skip{Verdict::kNotApplicable, "its tensors are immutable"};
  }
  if (op == "none")
    throw Skip{Verdict::kNotApplicable, absl::StrCat("--", option.name, " is none")};
  if (role != Role::kStateful) NeedFloats();
  if (op.empty()) throw Skip{Verdict::kNotRun, absl::StrCat("name an op with --", option.name)};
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

}  // namespace gangway::cli
