#include "gangway/replay.h"

#include <cstring>
#include <map>

#include "bridge/internal/front_end.h"
#include "bridge/src/checks/capture_folder.h"
#include "bridge/src/dispatch/core.h"
#include "bridge/src/handlers/writes.h"

namespace gangway {
namespace internal {
namespace {

// A saved call's arguments in fresh memory, laid out as they were.
class StagedCall {
 public:
  StagedCall(Core& core, const CaptureFolder& folder, const CapturedCall& saved, Device device)
      : core_(core), folder_(folder), saved_(saved), device_(device), options_{.device = device} {}

  absl::Status Set(std::string_view op) {
    GW_ASSIGN_OR_RETURN(const std::vector<Ref<Buffer>> storages, FillStorages());
    std::vector<Parameter> parameters;
    absl::Status status;
    for (const CapturedCall::Argument& argument : saved_.arguments) {
      Value value = argument.value;
      if (const auto* named = value.As<Device>();
          named != nullptr && !named->is_host() && device_.is_added())
        value = device_;
      ForEachTensor(value, [&](TensorHandle& handle) {
        absl::StatusOr<DenseTensor> view = ViewOf(CapturedCall::Of(handle), storages);
        status.Update(view.status());
        if (view.ok()) handle = OnDevice(*std::move(view), device_);
      });
      if (argument.written) call.written.Add(parameters.size());
      parameters.push_back(
          {.name = argument.name, .flags = argument.named ? uint32_t{GW_PARAMETER_NAMED} : 0});
      argument.named ? attrs_.push_back({argument.name, std::move(value)})
                     : args_.push_back(std::move(value));
    }
    call.args = args_;
    call.attrs = attrs_;
    call.options = &options_;
    call.name = op;
    call.counters = &uncounted_;
    call.schema = &schema_.emplace(std::move(parameters), std::nullopt);
    return status;
  }

  Call call{};

 private:
  absl::StatusOr<DenseTensor> ViewOf(const SavedArgument& tensor,
                                     absl::Span<const Ref<Buffer>> storages) const {
    if (tensor.storage >= storages.size()) return InvalidArgument("a tensor's storage is missing");
    GW_ASSIGN_OR_RETURN(Layout layout, Layout::Strided(tensor.shape(), tensor.strides));
    return DenseTensor::Create(storages[tensor.storage], tensor.dtype(), std::move(layout),
                               tensor.offset);
  }

  absl::StatusOr<std::vector<Ref<Buffer>>> FillStorages() const {
    std::vector<Ref<Buffer>> storages;
    for (const uint64_t size : saved_.storage_sizes) {
      GW_ASSIGN_OR_RETURN(Ref<Buffer> storage, Buffer::Allocate(size));
      // These are NaNs, so a kernel that reads between the elements is found out.
      if (size != 0) std::memset(const_cast<void*>(storage->data()), 0xff, size);
      storages.push_back(std::move(storage));
    }
    absl::Status status;
    const auto fill = [&](const TensorHandle& handle) -> absl::Status {
      GW_ASSIGN_OR_RETURN(const DenseTensor view, ViewOf(CapturedCall::Of(handle), storages));
      GW_ASSIGN_OR_RETURN(const DenseTensor values, folder_.Load(CapturedCall::Of(handle).saved));
      return CopyInto(core_, core_.Context({}, Device::Cpu()), values, view);
    };
    for (const CapturedCall::Argument& argument : saved_.arguments)
      ForEachTensor(argument.value, [&](const TensorHandle& each) { status.Update(fill(each)); });
    GW_RETURN_IF_ERROR(status);
    for (Ref<Buffer>& storage : storages) {
      const Layout bytes = *Layout::Compact({static_cast<int64_t>(storage->size())});
      GW_ASSIGN_OR_RETURN(const auto host, DenseHostTensor::Create(storage, DType::kUInt8, bytes));
      GW_ASSIGN_OR_RETURN(const AnyTensor placed,
                          Observer(core_, options_).Convert(host, DenseTypeOn(device_), device_));
      storage = placed.box().memory()->buffer();
    }
    return storages;
  }

  Core& core_;
  const CaptureFolder& folder_;
  const CapturedCall& saved_;
  const Device device_;
  const CallOptions options_;
  std::vector<Value> args_;
  std::vector<Attr> attrs_;
  std::optional<Schema> schema_;
  OpCounters uncounted_;
};

class Replayer {
 public:
  Replayer(Core& core, const CaptureFolder& folder, const CapturedCall& saved,
           const NativeKernel& kernel, Device device)
      : core_(core),
        folder_(folder),
        saved_(saved),
        kernel_(KernelAlone(kernel)),
        device_(device) {}

  // Fails only for what is no fault of the kernel's.
  absl::Status AddTo(ReplayedOp& op) {
    StagedCall stage(core_, folder_, saved_, device_);
    GW_RETURN_IF_ERROR(stage.Set(op.name));
    GW_ASSIGN_OR_RETURN(const Outcome expected, Expected(op.name));
    Values results;
    const absl::StatusOr<uint64_t> ns = Run(stage, results);
    if (!declined_.ok()) {
      ++op.declined;
      op.reasons_for_declining.emplace(
          ReasonForDeclining(declined_).value_or(MessageOf(declined_)));
      return absl::OkStatus();
    }
    const absl::StatusOr<Outcome> actual =
        ns.ok() ? Observer(core_, *stage.call.options).Observe(stage.call, results) : ns.status();
    std::optional<Report::Mismatch> mismatch =
        actual.ok()
            ? Compare(expected, *actual, core_.tolerances, saved_.strictness)
            : Report::Mismatch{.kind = "error",
                               .message = Cat("the kernel failed: ", actual.status().message())};
    if (mismatch) {
      ++op.wrong;
      mismatch->op = op.name;
      mismatch->signature = saved_.signature;
      AddMismatch(op.mismatches, *std::move(mismatch));
      return absl::OkStatus();
    }
    ++op.passed;
    op.passed_without_values += saved_.strictness.values ? 0 : 1;
    op.kernel_ns += BestTime(stage, *ns);
    op.captured_ns += saved_.ns;
    return absl::OkStatus();
  }

 private:
  // What the op only reads is to be as it was, in memory that the kernel has not had.
  absl::StatusOr<Outcome> Expected(std::string_view op) const {
    StagedCall untouched(core_, folder_, saved_, Device::Cpu());
    GW_RETURN_IF_ERROR(untouched.Set(op));
    GW_ASSIGN_OR_RETURN(Outcome outcome, Observer(core_, {}).Observe(untouched.call, {}));
    for (const CapturedCall::Effect& effect : saved_.effects) {
      Observation seen = effect.seen;
      if (effect.tensor) {
        GW_ASSIGN_OR_RETURN(seen.tensor, folder_.Load(*effect.tensor));
      }
      const auto before = std::ranges::find(outcome, seen.place, &Observation::place);
      if (before == outcome.end()) {
        outcome.push_back(std::move(seen));
        continue;
      }
      // That also shows in each argument that overlaps it.
      if (seen.tensor && before->tensor && seen.tensor->shape() == before->tensor->shape() &&
          seen.tensor->dtype() == before->tensor->dtype()) {
        GW_RETURN_IF_ERROR(
            CopyInto(core_, core_.Context({}, Device::Cpu()), *seen.tensor, *before->tensor));
      }
      *before = std::move(seen);
    }
    return outcome;
  }

  absl::StatusOr<uint64_t> Run(const StagedCall& stage, Values& results) {
    Invocation invocation(core_, stage.call, nullptr, Invocation::Patience::kInTurn);
    if (!device_.is_host()) GW_RETURN_IF_ERROR(core_.host.devices->Synchronize());
    const Stopwatch stopwatch;
    const absl::Status status = invocation.Run({kernel_.get()}, results);
    declined_ = invocation.kernel_declined;
    GW_RETURN_IF_ERROR(status);
    if (!device_.is_host()) GW_RETURN_IF_ERROR(core_.host.devices->Synchronize());
    return stopwatch.ElapsedNs();
  }

  uint64_t BestTime(const StagedCall& stage, uint64_t best) {
    constexpr int kMostRuns = 10;
    constexpr uint64_t kEnoughNs = 20'000'000;
    const Stopwatch all;
    for (int run = 1; run < kMostRuns && (run == 1 || all.ElapsedNs() < kEnoughNs); ++run) {
      Values results;
      best = std::min(best, Run(stage, results).value_or(best));
    }
    return best;
  }

  Core& core_;
  const CaptureFolder& folder_;
  const CapturedCall& saved_;
  const Handler::Pointer kernel_;
  const Device device_;
  absl::Status declined_;
};

absl::StatusOr<std::vector<ReplayedOp>> ReplayFolder(Core& core, const std::string& path) {
  GW_RETURN_IF_ERROR(core.CheckProcess());
  GW_ASSIGN_OR_RETURN(const auto folder, CaptureFolder::OpenToRead(path));
  std::map<std::string, ReplayedOp> ops;
  for (const CapturedCall& saved : folder->calls) {
    ReplayedOp& op = ops.try_emplace(saved.op, ReplayedOp{saved.op}).first->second;
    ++op.calls;
    const Op* known = core.ops.FindKnown(saved.op);
    if (known == nullptr) continue;
    // Where it was captured, if there is a kernel for there.
    const Chains& chains = *known->chains.load();
    std::optional<Device> device;
    for (const Device each : core.host.devices->All()) {
      const NativeKernel* kernel = chains.KernelFor(each.kind_number());
      if (kernel == nullptr || each.ordinal() != 0) continue;
      if (!device || (!kernel->is_builtin && chains.KernelFor(device->kind_number())->is_builtin) ||
          (saved.on_gpu && device->is_host())) {
        device = each;
      }
    }
    if (!device) continue;
    op.has_kernel = true;
    Replayer replayer(core, *folder, saved, *chains.KernelFor(device->kind_number()), *device);
    GW_RETURN_IF_ERROR(Annotate(replayer.AddTo(op), "cannot replay ", saved.op, " from ", path));
  }
  std::vector<ReplayedOp> listed;
  listed.reserve(ops.size());
  for (auto& [name, op] : ops) listed.push_back(std::move(op));
  return listed;
}

}  // namespace
}  // namespace internal

[[gnu::cold]] absl::StatusOr<std::vector<ReplayedOp>> Replay(Runtime& runtime,
                                                             const std::string& folder) {
  return internal::Guarded<absl::StatusOr<std::vector<ReplayedOp>>>(
      [&] { return internal::ReplayFolder(FrontEnd(runtime).core(), folder); });
}

}  // namespace gangway
