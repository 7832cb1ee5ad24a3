#include "gangway/runtime.h"

#include "builtin_kernels.h"
#include "core.h"
#include "legacy_conversions.h"
#include "legacy_value.h"

namespace gangway {

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(RuntimeOptions options) {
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
    if (allocator->info().device.is_gpu()) {
      GW_RETURN_IF_ERROR(devices->Use(std::move(allocator)));
    } else {
      host_allocator = std::move(allocator);
    }
  }

  const bool builtin_kernels = options.builtin_kernels;
  auto core = std::make_unique<internal::Core>(std::move(options), std::move(devices),
                                               std::move(host_allocator));
  GW_RETURN_IF_ERROR(core->registry.AddType<DenseGpuTensor>(
      {.memory_kinds = {MemoryKind::kDevice, MemoryKind::kManaged},
       .dtypes = internal::DenseDTypes()}));
  if (core->gpu() != nullptr) GW_RETURN_IF_ERROR(core->gpu()->AddConversions(core->registry));
  if (builtin_kernels) GW_RETURN_IF_ERROR(internal::AddBuiltinKernels(*core));
  return std::unique_ptr<Runtime>(new Runtime(std::move(core)));
}

Runtime::Runtime(std::unique_ptr<internal::Core> core) : core_(std::move(core)) {}

Runtime::~Runtime() {
  core_->scheduler->Shutdown();
  // The embedder may destroy its context next, so no handle may still be on its way back to it.
  const bool reclaim = core_->gpu() != nullptr && core_->has_embedder_context;
  if (reclaim) core_->gpu()->Reclaim();
  core_->FlushLoans();
  if (reclaim) core_->gpu()->Reclaim();
}

absl::Status Runtime::LoadPlugin(std::string_view name, const PluginOptions& options) {
  const auto load = [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const Ref<internal::Plugin> plugin,
                        internal::Plugin::Load(name, options, core_->host));
    if (options.context != nullptr) core_->has_embedder_context = true;
    return core_->ops.AddPlugin(
        plugin, [&] { return internal::AddLegacyConversions(core_->registry, plugin); });
  };
  return internal::Annotate(load(), "cannot load plugin ", name);
}

Registry& Runtime::registry() { return core_->registry; }

absl::Status Runtime::AddKernel(std::string_view op, Kernel kernel, const KernelOptions& options) {
  return core_->ops.AddKernel(op, std::move(kernel), options);
}

absl::StatusOr<TensorHandle> Runtime::Adopt(TensorType plugin, void* handle) {
  const auto adopt = [&]() -> absl::StatusOr<TensorHandle> {
    if (handle == nullptr) return internal::InvalidArgument("it is null");
    GW_ASSIGN_OR_RETURN(const Ref<internal::Plugin> owner, core_->ops.FindPlugin(plugin));
    GW_ASSIGN_OR_RETURN(auto value,
                        internal::LegacyValue::Adopt(*owner, static_cast<gw_handle*>(handle)));
    return TensorHandle(LegacyTensor(std::move(value)));
  };
  absl::StatusOr<TensorHandle> tensor = adopt();
  if (!tensor.ok())
    return internal::Annotate(tensor.status(), "cannot adopt a handle of ", plugin.name());
  return tensor;
}

absl::Status Runtime::Synchronize() {
  core_->scheduler->Wait();
  if (core_->gpu() == nullptr) return absl::OkStatus();
  absl::Status status = core_->host.devices->Synchronize();
  // Giving a foreign buffer back can end a loan, and the end of a loan can free a buffer.
  core_->gpu()->Reclaim();
  core_->FlushLoans();
  core_->gpu()->Reclaim();
  return status;
}

absl::StatusOr<Ref<Stream>> Runtime::stream(Device device) {
  return core_->host.devices->StreamOf(device);
}

Report Runtime::report() const { return core_->host.ledger->Snapshot(/*reset=*/false); }

Report Runtime::ResetReport() { return core_->host.ledger->Snapshot(/*reset=*/true); }

}  // namespace gangway
