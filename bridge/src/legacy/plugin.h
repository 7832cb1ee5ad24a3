// A loaded legacy runtime. Its tensors keep it alive.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_H_

#include <memory>
#include <string>
#include <vector>

#include "abi.h"
#include "exposed_buffers.h"
#include "gangway/runtime.h"
#include "gpu_runtime/internal/added_devices.h"
#include "gpu_runtime/internal/gpu_backend.h"

namespace gangway::internal {

class Lender;

// The path of a plugin that is given by its name or by a path.
absl::StatusOr<std::string> FindPluginLibrary(std::string_view name);

// A runtime's devices, with what its plugins need of CUDA. Shared with the plugins, whose tensors
// may outlive the runtime.
class Devices : public DeviceTable {
 public:
  // `gpu` may be null.
  explicit Devices(Ref<Gpu> gpu) : gpu_(static_cast<GpuBackend*>(gpu.get())) {
    if (gpu_ != nullptr) Add(Device::Gpu(0), gpu_->num_devices(), gpu_, std::move(gpu));
  }

  GpuBackend* gpu() const { return gpu_; }

  // Calls foreign code about `device`, and restores the thread's CUDA context afterwards.
  template <typename Function>
  absl::Status Run(Device device, Function function) const {
    return device.is_gpu() && gpu_ != nullptr ? gpu_->InContext(device, function) : function();
  }

 private:
  GpuBackend* const gpu_;
};

// What a plugin shares with the runtime that loaded it.
struct PluginHost {
  std::shared_ptr<Devices> devices;
  std::shared_ptr<ExposedBuffers> exposed;
  std::shared_ptr<Ledger> ledger;
  bool allows_copies;
};

class Plugin final : public RefCounted {
 public:
  struct NamedDevice {
    std::string name;
    Device device;
  };

  // Finds, checks and starts the plugin. See Runtime::LoadPlugin.
  static absl::StatusOr<Ref<Plugin>> Load(std::string_view name, const PluginOptions& options,
                                          PluginHost host);
  ~Plugin() override;

  // Functions that the plugin's own, older table lacks are null.
  const gw_plugin& table() const { return table_; }
  gw_legacy* legacy() const { return legacy_; }
  // Calls a function of the table that takes the runtime first and a gw_error last.
  template <typename Function, typename... Args>
  absl::Status Call(Function gw_plugin::* function, Args... args) const {
    return CallAbi([&](gw_error* error) { return (table_.*function)(legacy_, args..., error); });
  }

  TensorType type() const { return type_; }
  std::string_view op_prefix() const { return table_.op_prefix; }
  bool immutable() const { return (info_.flags & GW_LEGACY_IMMUTABLE) != 0; }
  bool takes_stream() const { return (info_.flags & GW_LEGACY_TAKES_STREAM) != 0; }
  bool allocates_on_stream() const { return (info_.flags & GW_LEGACY_ALLOCATES_ON_STREAM) != 0; }
  bool concurrent_state() const { return (info_.flags & GW_LEGACY_CONCURRENT_STATE) != 0; }
  size_t max_rank() const { return info_.max_rank; }
  const std::vector<NamedDevice>& named_devices() const { return devices_; }
  bool Has(Device device) const;
  Requirements requirements() const;

  // Whether it was started before this process was forked, and so has lost its threads and GPUs.
  bool inherited() const { return made_.inherited(); }

  const PluginHost& host() const { return host_; }
  Lender& lender() const { return *lender_; }
  // The ledger's row for the conversion from dense_host.
  ConversionCounters& lend_row() const { return lend_row_; }

  // Lends a tensor that meets the requirements and is ready. The caller takes the handle.
  absl::StatusOr<gw_handle*> Wrap(const DenseTensor& tensor, Device device) const;

  // Checks that what `view` gave agrees with what `inspect` did.
  absl::Status CheckView(const DLTensor& view, DType dtype, size_t rank, Device device) const;
  // The error for a tensor that cannot be as the plugin says.
  [[gnu::cold]] absl::Status Broken(const absl::Status& cause) const;

  // Blocks until a hidden stream has finished what it has been given. If the plugin cannot say
  // when that is, it waits for the whole device, and then fails.
  absl::Status WaitFor(Device device) const;
  // An event on `stream` that follows all that the runtime has queued on the stream's device.
  absl::StatusOr<Ref<Event>> FenceInto(Stream& stream) const;

 private:
  Plugin(const gw_plugin& table, PluginHost host);

  absl::Status Start(const PluginOptions& options);

  const gw_plugin table_;
  const TensorType type_;
  const PluginHost host_;
  const std::shared_ptr<Lender> lender_;
  ConversionCounters& lend_row_;
  const ForkStamp made_;
  bool started_ = false;
  gw_legacy* legacy_ = nullptr;
  gw_legacy_info info_{.struct_size = sizeof(gw_legacy_info)};
  std::vector<NamedDevice> devices_;
};

// Keeps a plugin alive: by its own count, or by that of something that holds it.
class PluginRef {
 public:
  PluginRef(Plugin& plugin) : PluginRef(plugin, plugin) {}
  PluginRef(Plugin& plugin, RefCounted& holder)
      : plugin_(&plugin), holder_(Ref<RefCounted>::Share(&holder)) {}

  Plugin& operator*() const { return *plugin_; }
  Plugin* operator->() const { return plugin_; }

 private:
  Plugin* plugin_;
  Ref<RefCounted> holder_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_H_
