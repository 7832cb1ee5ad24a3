#include "gangway/runtime.h"

#include <cmath>
#include <cstdlib>
#include <tuple>

#include "absl/strings/str_split.h"
#include "bridge/src/dispatch/core.h"
#include "bridge/src/handlers/handler.h"
#include "bridge/src/legacy/legacy_value.h"
#include "bridge/src/schedule/scheduler.h"

namespace gangway {
namespace {

// For a core whose jobs have all ended.
void TearDown(std::unique_ptr<internal::Core> core) {
  if (const absl::Status saved = core->capture.active() ? core->capture.Finish() : absl::OkStatus();
      !saved.ok())
    internal::PrintBackgroundError(saved);
  // The embedder may destroy its context next, so no handle may still be on its way back to it.
  const bool reclaim = core->gpu() != nullptr && core->has_embedder_context;
  if (reclaim) core->gpu()->Reclaim();
  core->FlushLoans();
  if (reclaim) core->gpu()->Reclaim();
  if (!core->tracer) return;
  if (const absl::Status written = core->tracer->Close(); !written.ok())
    internal::PrintBackgroundError(written);
}

absl::Status AddBuiltinKernels(internal::Core& core) {
  std::vector<internal::OpTable::NewKernel> kernels;
  for (const internal::BuiltinKernel& builtin : internal::BuiltinKernels(core)) {
    for (const bool on_gpu : {false, true}) {
      kernels.push_back({std::string(builtin.op),
                         builtin.function,
                         {on_gpu, builtin.writes},
                         /*is_builtin=*/true});
    }
  }
  return core.ops.AddKernels(std::move(kernels));
}

// Spells each op's name as the table does, and adds those of the environment.
absl::Status CompleteNames(RuntimeOptions& options) {
  if (const char* listed = std::getenv("GANGWAY_FORCE_FALLBACK")) {
    for (const absl::string_view name :
         absl::StrSplit(listed, absl::ByAnyChar(", \t\n"), absl::SkipEmpty()))
      options.force_fallback.emplace_back(name);
  }
  for (std::string& name : options.force_fallback) {
    if (name.find_first_of(":.*?[") == std::string::npos) {
      return internal::InvalidArgument("force_fallback has ", name,
                                       ", which is no op's whole name, like aten::sub.Tensor");
    }
    name = std::string(internal::CanonicalName(name));
  }
  if (!options.policy.fallback_ops) return absl::OkStatus();
  for (const std::string& name : std::exchange(*options.policy.fallback_ops, {}))
    options.policy.fallback_ops->emplace(internal::CanonicalName(name));
  return absl::OkStatus();
}

absl::Status WaitForAll(internal::Core& core) {
  const internal::TraceSpan span(core.tracer.get(), internal::TraceCategory::kWait, "Synchronize");
  GW_RETURN_IF_ERROR(internal::Annotate(core.scheduler->Wait(), "Synchronize"));
  if (core.host.devices->only_host()) return absl::OkStatus();
  absl::Status status = core.host.devices->Synchronize();
  if (absl::IsFailedPrecondition(status)) return status;  // What follows would spoil its capture.
  // Giving a foreign buffer back can end a loan, and the end of a loan can free a buffer.
  core.host.devices->Reclaim();
  core.FlushLoans();
  core.host.devices->Reclaim();
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(RuntimeOptions options) {
  if (options.max_pending_ops == 0 || options.max_pending_bytes == 0) {
    return internal::InvalidArgument("RuntimeOptions::max_pending_",
                                     options.max_pending_ops == 0 ? "ops" : "bytes",
                                     " is 0. Make it at least 1, or SIZE_MAX for no limit.");
  }
  for (const auto& [dtype, tolerance] : options.tolerances) {
    if (!(tolerance.relative >= 0 && tolerance.absolute >= 0) || std::isinf(tolerance.relative))
      return internal::InvalidArgument("the tolerance for ", dtype,
                                       " is negative, or is no number");
  }
  GW_RETURN_IF_ERROR(CompleteNames(options));
  auto devices = std::make_shared<internal::Devices>(std::move(options.gpu));
  for (Ref<Stream>& stream : options.streams) {
    if (!stream) return internal::InvalidArgument("RuntimeOptions::streams has a null stream");
    GW_RETURN_IF_ERROR(devices->Use(std::move(stream)));
  }
  Ref<Allocator> host_allocator = HostAllocator();
  for (Ref<Allocator>& allocator : options.allocators) {
    if (!allocator || allocator->info().read_only) {
      return internal::InvalidArgument(
          "RuntimeOptions::allocators has a null or read-only allocator");
    }
    if (!allocator->info().device.is_host()) {
      GW_RETURN_IF_ERROR(devices->Use(std::move(allocator)));
    } else {
      host_allocator = std::move(allocator);
    }
  }

  std::shared_ptr<internal::Tracer> tracer;
  if (!options.trace_path.empty()) {
    GW_ASSIGN_OR_RETURN(tracer, internal::Tracer::Open(options.trace_path));
  }
  const bool builtin_kernels = options.builtin_kernels;
  auto core = std::make_unique<internal::Core>(std::move(options), std::move(devices),
                                               std::move(host_allocator), std::move(tracer));
  GW_RETURN_IF_ERROR(
      core->router().AddOwnType(kTypeOf<DenseGpuTensor>, typeid(DenseGpuTensor),
                                {.memory_kinds = {MemoryKind::kDevice, MemoryKind::kManaged},
                                 .dtypes = internal::DenseDTypes()}));
  if (core->gpu() != nullptr) GW_RETURN_IF_ERROR(core->gpu()->AddConversions(core->registry));
  if (builtin_kernels) GW_RETURN_IF_ERROR(AddBuiltinKernels(*core));
  internal::DrainAtExit(core->scheduler);
  return std::unique_ptr<Runtime>(new Runtime(std::move(core)));
}

Runtime::Runtime(std::unique_ptr<internal::Core> core) : core_(std::move(core)) {}

Runtime::~Runtime() {
  // `core_` stays set meanwhile, for the kernels that are still running and call the runtime.
  if (internal::Core* core = core_.get(); core->CheckProcess().ok())
    core->scheduler->Shutdown([core] { TearDown(std::unique_ptr<internal::Core>(core)); });
  std::ignore = core_.release();
}

absl::Status Runtime::ResumeAfterFork() {
  if (core_->CheckProcess().ok()) return absl::OkStatus();
  if (!core_->scheduler->WasIdle()) {
    return internal::FailedPrecondition(
        "cannot resume a runtime that had ops pending when the process forked. Call Synchronize "
        "before forking, or create a runtime in the child.");
  }
  core_->in_own_process.set(true);
  internal::DrainAtExit(core_->scheduler);
  return absl::OkStatus();
}

absl::Status Runtime::LoadPlugin(std::string_view name, const PluginOptions& options) {
  const auto load = [&]() -> absl::Status {
    GW_RETURN_IF_ERROR(core_->CheckProcess());
    GW_ASSIGN_OR_RETURN(const Ref<internal::Plugin> plugin,
                        internal::Plugin::Load(name, options, core_->host));
    internal::DrainBeforeGlobalsOf(plugin->type().name());
    if (options.context != nullptr) core_->has_embedder_context = true;
    return core_->ops.AddPlugin(plugin);
  };
  return internal::Annotate(load(), "cannot load plugin ", name);
}

Registry& Runtime::registry() { return core_->registry; }

absl::Status Runtime::AddKernel(std::string_view op, Kernel kernel, const KernelOptions& options) {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  if (!options.device.empty()) GW_RETURN_IF_ERROR(core_->CheckKindForKernel(op, options.device));
  return core_->ops.AddKernels({{std::string(op), std::move(kernel), options}});
}

absl::Status Runtime::StartCapture(const std::string& folder, const CaptureOptions& options) {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  GW_RETURN_IF_ERROR(internal::Annotate(core_->scheduler->Wait(), "StartCapture"));
  core_->ops.PrepareToCapture();
  return core_->capture.Start(folder, options);
}

absl::Status Runtime::FinishCapture() {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  GW_RETURN_IF_ERROR(internal::Annotate(core_->scheduler->Wait(), "FinishCapture"));
  return core_->capture.Finish();
}

std::vector<OpInfo> Runtime::ListOps() const {
  return core_->CheckProcess().ok() ? core_->ops.List() : std::vector<OpInfo>();
}

absl::StatusOr<TensorHandle> Runtime::Adopt(TensorType plugin, void* handle,
                                            const CallOptions& options) {
  const auto adopt = [&]() -> absl::StatusOr<TensorHandle> {
    GW_RETURN_IF_ERROR(core_->CheckProcess());
    if (handle == nullptr) return internal::InvalidArgument("it is null");
    const internal::LoadedPlugin* owner = core_->plugins.Find(plugin);
    if (owner == nullptr) {
      return absl::NotFoundError(internal::Cat(
          "plugin ", plugin.name(), " is not loaded. Load it with Runtime::LoadPlugin."));
    }
    GW_ASSIGN_OR_RETURN(auto value, internal::LegacyValue::Adopt(
                                        *owner->plugin, static_cast<gw_handle*>(handle), options));
    return TensorHandle(LegacyTensor(std::move(value)));
  };
  absl::StatusOr<TensorHandle> tensor = adopt();
  if (!tensor.ok())
    return internal::Annotate(tensor.status(), "cannot adopt a handle of ", plugin.name());
  return tensor;
}

absl::Status Runtime::Synchronize() {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  absl::Status status = WaitForAll(*core_);
  if (core_->tracer) status.Update(core_->tracer->Flush());
  return status.ok() ? core_->scheduler->unheard().Take() : status;
}

absl::StatusOr<Ref<Stream>> Runtime::stream(Device device) {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  return core_->host.devices->StreamOf(device);
}

Report Runtime::report() const {
  return core_->CheckProcess().ok() ? core_->host.ledger->Snapshot(/*reset=*/false) : Report();
}

Report Runtime::ResetReport() {
  return core_->CheckProcess().ok() ? core_->host.ledger->Snapshot(/*reset=*/true) : Report();
}

}  // namespace gangway
