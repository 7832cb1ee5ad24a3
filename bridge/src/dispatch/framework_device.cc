// The library's side of gw_framework_device.
#include "bridge/src/legacy/plugin_set.h"
#include "core.h"
#include "interceptor.h"

namespace gangway::internal {
namespace {

class FrameworkDevice final : public gw_framework_device {
 public:
  FrameworkDevice(Core& core, std::shared_ptr<Interceptor> interceptor, Device first, int devices,
                  std::string_view framework_name);

  void Close() { open_ = false; }

 private:
  // Runs `body(FrameworkDevice&)`, unless the runtime has ended.
  template <typename Body>
  static gw_code Answer(gw_framework_device* device, gw_error* error, Body body) {
    auto& self = *static_cast<FrameworkDevice*>(device);
    const auto status = Guarded<absl::Status>([&] {
      if (!self.open_.load(std::memory_order_acquire))
        return FailedPrecondition("the runtime that ", self.name_,
                                  " was registered with has ended");
      GW_RETURN_IF_ERROR(self.core_.CheckProcess());
      return body(self);
    });
    return status.ok() ? GW_OK : self.interceptor_->Report(status, error);
  }

  static Buffer& BufferOf(gw_device_memory* memory) { return *reinterpret_cast<Buffer*>(memory); }
  // The framework's users cannot follow a move.
  static gw_device_memory* Give(Ref<Buffer> buffer) {
    buffer->allocation()->set_exposed(true);
    return reinterpret_cast<gw_device_memory*>(buffer.Release());
  }
  Device At(int32_t ordinal) const { return Device::Numbered(first_.kind_number(), ordinal); }

  absl::Status Allocate(Device device, size_t size, gw_device_memory*& memory, void*& address) {
    GW_ASSIGN_OR_RETURN(
        const DenseTensor bytes,
        core_.Context(options_, device).Allocate(DType::kUInt8, {static_cast<int64_t>(size)}));
    address = bytes.buffer()->allocation()->data();
    memory = Give(bytes.buffer());
    return absl::OkStatus();
  }

  absl::Status ToHost(Buffer& buffer, Access access, const Op* op) {
    if (access == Access::kWrite) buffer.state().conversion_holders.NoteWrite();
    const ConversionContext context =
        core_.Context(options_, Device::Cpu(), op != nullptr ? &op->counters : nullptr);
    // With no op, it is for a copy that the framework's user has asked for.
    return added_.ToHost(context, {&buffer, access}, op == nullptr || core_.policy.allow_copies);
  }

  absl::Status Transfer(Buffer& buffer, size_t offset, void* data, size_t size, bool inwards) {
    const Layout bytes = *Layout::Compact({static_cast<int64_t>(size)});
    GW_ASSIGN_OR_RETURN(const auto device, DenseTensor::Create(Ref<Buffer>::Share(&buffer),
                                                               DType::kUInt8, bytes, offset));
    GW_ASSIGN_OR_RETURN(Ref<Buffer> lent, Buffer::Adopt(data, size, nullptr));
    GW_ASSIGN_OR_RETURN(const auto host,
                        DenseTensor::Create(std::move(lent), DType::kUInt8, bytes));
    ConversionCounters& row = inwards ? inwards_ : outwards_;
    TraceSpan span(core_.tracer.get(), TraceCategory::kCopy, inwards ? "to_device" : "from_device");
    if (span.recording()) span.Note("bytes", size);
    const ConversionContext context = core_.Context(options_, buffer.device());
    const Stopwatch stopwatch;
    GW_RETURN_IF_ERROR(inwards ? added_.Upload(context, host, device)
                               : added_.Download(context, device, host));
    if (inwards) buffer.state().conversion_holders.NoteWrite();
    // In shared memory it is an op like any other.
    if (buffer.allocation()->mirror() == nullptr) return absl::OkStatus();
    row.ns.Add(stopwatch.ElapsedNs());
    row.RecordCopy(CopyReason::kOtherDevice, size, nullptr);
    return absl::OkStatus();
  }

  Core& core_;
  AddedDevices& added_;
  const std::shared_ptr<Interceptor> interceptor_;
  const Device first_;
  const std::string name_;
  const CallOptions options_;
  ConversionCounters& inwards_;
  ConversionCounters& outwards_;
  std::atomic<bool> open_{true};
};

FrameworkDevice::FrameworkDevice(Core& core, std::shared_ptr<Interceptor> interceptor, Device first,
                                 int devices, std::string_view framework_name)
    : gw_framework_device{.type = ToDLDevice(first).device_type, .count = devices},
      core_(core),
      added_(core.added(first)),
      interceptor_(std::move(interceptor)),
      first_(first),
      name_(framework_name),
      inwards_(core.host.ledger->Conversion(Cat("cpu_to_", name_), "host", name_)),
      outwards_(core.host.ledger->Conversion(Cat(name_, "_to_cpu"), name_, "host")) {
  using Self = gw_framework_device*;
  name = name_.c_str();
  shares_memory = added_.shares_memory() ? 1 : 0;
  check_open = [](Self self, gw_error* error) {
    return Answer(self, error, [](FrameworkDevice&) { return absl::OkStatus(); });
  };
  allocate = [](Self self, int32_t ordinal, size_t size, gw_device_memory** memory, void** address,
                gw_error* error) {
    return Answer(self, error, [&](FrameworkDevice& own) {
      return own.Allocate(own.At(ordinal), size, *memory, *address);
    });
  };
  adopt = [](Self self, int32_t ordinal, void* address, size_t size, gw_owner owner, int blank,
             gw_device_memory** memory, gw_error* error) {
    ForeignOwner held(owner);
    return Answer(self, error, [&](FrameworkDevice& own) -> absl::Status {
      GW_ASSIGN_OR_RETURN(Ref<Buffer> host, Buffer::Adopt(address, size, std::move(held)));
      const auto stale = blank != 0 ? Mirror::Side::kNeither : Mirror::Side::kDevice;
      *memory = Give(BufferState::Mirroring(std::move(host), own.At(ordinal), stale));
      return absl::OkStatus();
    });
  };
  retain = [](gw_device_memory* memory) {
    std::ignore = Ref<Buffer>::Share(&BufferOf(memory)).Release();
  };
  release = [](void* memory) { Ref<Buffer>::Adopt(static_cast<Buffer*>(memory)); };
  to_host = [](Self self, gw_device_memory* memory, int writes, const gw_intercepted_op* op,
               gw_error* error) {
    return Answer(self, error, [&](FrameworkDevice& own) {
      const auto* known = reinterpret_cast<const Op*>(op);
      absl::Status status =
          own.ToHost(BufferOf(memory), writes != 0 ? Access::kWrite : Access::kRead, known);
      return status.ok() || known == nullptr ? status
                                             : Annotate(status, known->key, " cannot fall back");
    });
  };
  transfer = [](Self self, gw_device_memory* memory, size_t offset, void* host, size_t size,
                int inwards, gw_error* error) {
    return Answer(self, error, [&](FrameworkDevice& own) {
      return own.Transfer(BufferOf(memory), offset, host, size, inwards != 0);
    });
  };
  synchronize = [](Self self, int32_t ordinal, gw_error* error) {
    return Answer(self, error, [&](FrameworkDevice& own) -> absl::Status {
      GW_ASSIGN_OR_RETURN(const auto stream, own.core_.host.devices->StreamOf(own.At(ordinal)));
      absl::Status status = stream->Synchronize();
      own.added_.Reclaim();
      return status;
    });
  };
}

}  // namespace

absl::Status MakeFrameworkDevice(Core& core, const LoadedPlugin& loaded, Device first,
                                 std::string_view name, Interceptor::Options options) {
  std::vector<Device> devices = core.host.devices->All();
  std::erase_if(devices, [&](Device each) { return each.kind_number() != first.kind_number(); });
  GW_ASSIGN_OR_RETURN(auto interceptor, Interceptor::Create(core, *loaded.plugin, options));
  auto device = std::make_unique<FrameworkDevice>(core, interceptor, first, devices.size(), name);
  GW_RETURN_IF_ERROR(
      CallAbi([&](gw_error* error) { return interceptor->AddDevice(*device, error); }));
  // The framework never lets go of it.
  core.framework_device = {device.release(), [](FrameworkDevice* ended) { ended->Close(); }};
  return AddDeviceConversions(core.registry, loaded, devices);
}

}  // namespace gangway::internal
