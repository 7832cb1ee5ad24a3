#include "context.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"

namespace gangway::tf {
namespace {

// What a handle in host memory calls its device, even in a job that has another name.
constexpr char kDefaultHostName[] = "/job:localhost/replica:0/task:0/device:CPU:0";

std::string JoinDeviceNames(std::span<const Device> devices) {
  return absl::StrJoin(devices, ", ", [](std::string* out, const Device& device) {
    *out += Cat(device.name);
    if (device.is_gpu()) *out += Cat(" (CUDA device ", device.place.device_id, ")");
  });
}

}  // namespace

// Makes this thread's executor a synchronous one, until the result goes. An op keeps the executor
// that it was made under.
auto Context::RunSynchronously() const {
  // It owns a wrapper, not the executor.
  ExecutorPtr before(adopted() ? TFE_ContextGetExecutorForThread(context_) : nullptr);
  if (before) TFE_ContextSetExecutorForThread(context_, synchronous_.get());
  return absl::Cleanup([this, before = std::move(before)] {
    if (before) TFE_ContextSetExecutorForThread(context_, before.get());
  });
}

std::unique_ptr<Context> Context::Create(const gw_create_args& args) {
  LoadTensorFlow();
  const CudaDriver driver(args.cuda_get_proc_address);
  const auto restore = driver.KeepContext();
  std::unique_ptr<Context> context(new Context);
  context->Open(args);
  context->ListDevices();

  std::vector<CudaDriver> drivers = {driver};
  if (args.cuda_get_proc_address == nullptr && context->has_gpus()) drivers = CudaDriver::Loaded();
  for (Device& device : context->devices_) {
    if (device.is_gpu()) context->Locate(device, drivers);
  }
  context->has_aliases_ = std::ranges::any_of(context->devices_, [&](const Device& device) {
    return &context->DeviceAt(device.place) != &device;
  });
  return context;
}

void Context::Open(const gw_create_args& args) {
  if (args.context != nullptr) {
    if (args.num_options != 0) {
      Reject("option '", args.option_keys[0],
             "' cannot change an existing TFE_Context. Configure the context when you make "
             "it, and pass no options");
    }
    context_ = static_cast<TFE_Context*>(args.context);
    synchronous_.reset(TFE_NewExecutor(/*is_async=*/false, /*enable_streaming_enqueue=*/false,
                                       /*in_flight_nodes_limit=*/0));
    return;
  }

  const std::string config = MakeConfig(args);
  const CallStatus status;
  const std::unique_ptr<TFE_ContextOptions, Deleter<TFE_DeleteContextOptions>> options(
      TFE_NewContextOptions());
  TFE_ContextOptionsSetDevicePlacementPolicy(options.get(), TFE_DEVICE_PLACEMENT_EXPLICIT);
  TFE_ContextOptionsSetConfig(options.get(), config.data(), config.size(), status);
  status.Check();
  owned_.reset(TFE_NewContext(options.get(), status));
  status.Check("cannot make a TensorFlow context: ");
  context_ = owned_.get();
  TFE_ContextSetRunEagerOpAsFunction(context_, 0, status);
  status.Check();
}

void Context::ListDevices() {
  const CallStatus status;
  const std::unique_ptr<TF_DeviceList, Deleter<TF_DeleteDeviceList>> list(
      TFE_ContextListDevices(context_, status));
  status.Check();
  const BufferPtr task(TF_NewBuffer());
  TFE_HostAddressSpace(context_, task.get());
  const std::string local = Cat(ToView(*task), "/");

  for (const auto& [type, kind] : {std::pair("CPU", kDLCPU), std::pair("GPU", kDLCUDA)}) {
    for (int i = 0; i < TF_DeviceListCount(list.get()); ++i) {
      const std::string_view name = TF_DeviceListName(list.get(), i, status);
      if (name.starts_with(local) &&
          std::strcmp(TF_DeviceListType(list.get(), i, status), type) == 0) {
        devices_.push_back({.name = std::string(name), .place = {kind, 0}});
      }
    }
  }
  if (devices_.empty() || devices_.front().is_gpu()) {
    Fail(GW_FAILED_PRECONDITION, "the TensorFlow context has no local CPU device");
  }
  // Shorter names first, so that GPU:2 comes before GPU:10.
  std::ranges::sort(devices_, {}, [](const Device& device) {
    return std::tuple(device.is_gpu(), device.name.size(), std::string_view(device.name));
  });
}

// The number in a device's name says nothing: a visible device list, virtual devices and a
// PluggableDevice's own numbering all change it. The driver knows where the memory really is.
void Context::Locate(Device& gpu, std::span<const CudaDriver> drivers) {
  const CallStatus status;
  const TensorPtr scalar(TF_AllocateTensor(TF_FLOAT, nullptr, 0, sizeof(float)));
  *static_cast<float*>(TF_TensorData(scalar.get())) = 0;
  const HandlePtr on_host(TFE_NewTensorHandleFromTensor(context_, scalar.get(), status));
  status.Check();
  gpu.probe = WithPrefix([&] { return CopyTo(on_host.get(), gpu); }, "cannot use ", gpu.name, ": ");
  const void* pointer = TFE_TensorHandleDevicePointer(gpu.probe.get(), status);
  status.Check("cannot use ", gpu.name, ": ");

  for (const CudaDriver& driver : drivers) {
    if (const std::optional<int> ordinal = driver.OrdinalOf(pointer)) {
      gpu.place.device_id = *ordinal;
      gpu.driver = driver;
      return;
    }
  }
  Fail(GW_FAILED_PRECONDITION, "cannot tell which CUDA device ", gpu.name,
       " is: the CUDA driver does not know its memory. Give Gangway the driver that TensorFlow "
       "uses, or hide TensorFlow's GPUs (set the option visible_devices to an empty string)");
}

const Device* Context::Named(const char* name) const {
  for (const Device& device : devices_) {
    if (std::strcmp(device.name.c_str(), name) == 0) return &device;
  }
  return std::strcmp(name, kDefaultHostName) == 0 ? &host() : nullptr;
}

const Device& Context::DeviceAt(DLDevice place) const {
  for (const Device& device : devices_) {
    if (SamePlace(device.place, place)) return device;
  }
  const std::string wanted = place.device_type == kDLCUDA
                                 ? Cat("CUDA device ", place.device_id)
                                 : Cat("DLPack device ", place.device_type, ":", place.device_id);
  Reject("TensorFlow does not have ", wanted, ". It has ", JoinDeviceNames(devices_));
}

const Device& Context::HolderOf(TFE_TensorHandle* handle) const {
  const CallStatus status;
  // A resource's bytes are only its name, which is always on the host.
  const char* name = TFE_TensorHandleDataType(handle) == TF_RESOURCE
                         ? TFE_TensorHandleDeviceName(handle, status)
                         : TFE_TensorHandleBackingDeviceName(handle, status);
  status.Check();
  if (const Device* device = Named(name)) return *device;
  Reject("the tensor is on ", name, ", which is not a local CPU or GPU. Copy it to one of ",
         JoinDeviceNames(devices_));
}

bool Context::LabelledGpu(TFE_TensorHandle* handle) const {
  if (!has_gpus()) return false;
  const CallStatus status;
  const char* name = TFE_TensorHandleDeviceName(handle, status);
  const Device* device = status.ok() ? Named(name) : nullptr;
  return device != nullptr && device->is_gpu();
}

void Context::Fence(DLDevice place) const {
  DeviceAt(place);  // fails if there is none
  const CallStatus status;
  for (const Device& device : devices_) {
    if (!device.is_gpu() || !SamePlace(device.place, place)) continue;
    const auto restore = device.driver.KeepContext();
    // Asking for a device address is the C API's one way to synchronise a device.
    TFE_TensorHandleDevicePointer(device.probe.get(), status);
    status.Check("cannot wait for ", device.name, ": ");
  }
}

OpPtr Context::NewOp(const std::string& name, const Device& device) const {
  const auto synchronous = RunSynchronously();
  const CallStatus status;
  OpPtr op(TFE_NewOp(context_, name.c_str(), status));
  status.Check();
  TFE_OpSetDevice(op.get(), device.name.c_str(), status);
  status.Check();
  return op;
}

HandlePtr Context::CopyTo(TFE_TensorHandle* handle, const Device& device) const {
  const auto synchronous = RunSynchronously();
  const CallStatus status;
  HandlePtr copy(TFE_TensorHandleCopyToDevice(handle, context_, device.name.c_str(), status));
  status.Check();
  return copy;
}

void Context::AwaitEmbedder() const {
  if (!adopted()) return;
  const ExecutorPtr executor(TFE_ContextGetExecutorForThread(context_));
  // A failure among those ops is the embedder's to see, and stays in its executor.
  if (TFE_ExecutorIsAsync(executor.get())) {
    TFE_ExecutorWaitForAllPendingNodes(executor.get(), CallStatus());
  }
}

void Context::Execute(TFE_Op* op, const Device& device, TFE_TensorHandle** results, int* count,
                      const CallStatus& status) const {
  constexpr auto kExplicit = TFE_DEVICE_PLACEMENT_EXPLICIT;
  const auto restore = device.driver.KeepContext();
  const auto policy =
      adopted() && has_gpus() ? TFE_ContextGetDevicePlacementPolicy(context_) : kExplicit;
  if (policy == kExplicit) return TFE_Execute(op, results, count, status);
  TFE_ContextSetThreadLocalDevicePlacementPolicy(context_, kExplicit);
  const absl::Cleanup restore_policy = [&] {
    TFE_ContextSetThreadLocalDevicePlacementPolicy(context_, policy);
  };
  TFE_Execute(op, results, count, status);
}

}  // namespace gangway::tf
