// An added kind's allocator, streams and events.
#include "gpu_runtime/internal/added_devices.h"

#include "added_driver.h"

namespace gangway::internal {
namespace {

MemoryInfo MemoryOf(const DeviceKind& kind, Device device, bool read_only = false) {
  return {device, kind.host_address ? MemoryKind::kManaged : MemoryKind::kDevice, read_only};
}

class AddedAllocator final : public Allocator {
 public:
  AddedAllocator(Ref<AddedDriver> driver, Device device)
      : Allocator(MemoryOf(driver->kind, device)), driver_(std::move(driver)) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* /*stream*/) override {
    const Device device = info().device;
    GW_ASSIGN_OR_RETURN(void* handle, driver_->Call(device, "allocate", driver_->kind.allocate,
                                                    device.ordinal(), size));
    if (handle != nullptr) return handle;
    return absl::ResourceExhaustedError(Cat(device, " is out of memory for ", size, " bytes"));
  }
  void Deallocate(void* handle, size_t /*size*/, Stream* /*stream*/) override {
    if (!driver_->made.inherited()) driver_->kind.free(info().device.ordinal(), handle);
  }
  void* HostAddress(void* handle) const override {
    return driver_->kind.host_address(info().device.ordinal(), handle);
  }

 private:
  const Ref<AddedDriver> driver_;
};

class AdoptedHandle final : public OneShotAllocator<std::shared_ptr<void>> {
 public:
  AdoptedHandle(Ref<AddedDriver> driver, Device device, void* handle, size_t size, bool read_only,
                std::shared_ptr<void> owner)
      : OneShotAllocator(handle, size, std::move(owner), MemoryOf(driver->kind, device, read_only)),
        driver_(std::move(driver)) {}

  void* HostAddress(void* handle) const override {
    return driver_->kind.host_address(info().device.ordinal(), handle);
  }

 private:
  const Ref<AddedDriver> driver_;
};

}  // namespace

class AddedDevices::OwnStream final : public Stream {
 public:
  OwnStream(Ref<AddedDevices> devices, Device device, void* native)
      : Stream(device),
        devices_(std::move(devices)),
        driver_(*devices_->driver_),
        native_(native) {}

  void* native() const override { return native_; }

  absl::Status Synchronize() override {
    if (!driver_.kind.queue) return absl::OkStatus();
    return Finish([&] { return Await("finish", driver_.kind.queue->finish, device().ordinal()); });
  }

  void WhenDone(Events events, Poller::Callback callback) override {
    if (events.empty()) return std::move(callback)(absl::OkStatus());
    driver_.poller.WhenDone(
        std::move(events),
        [keep_poller = devices_->driver_, callback = std::move(callback)](
            absl::Status status) mutable { std::move(callback)(std::move(status)); });
  }

 private:
  class OwnEvent final : public Event {
   public:
    OwnEvent(OwnStream& stream, std::optional<void*> event)
        : Event(Ref<Stream>::Share(&stream)), own_(stream), event_(event) {
      if (!event_) MarkDone();
    }
    ~OwnEvent() override {
      if (!event_ || own_.driver_.made.inherited()) return;
      GuardedInBackground("DeviceKind::Queue::release", [&] { queue().release(*event_); });
    }

    void* native() const override { return event_.value_or(nullptr); }

   private:
    const DeviceKind::Queue& queue() const { return *own_.driver_.kind.queue; }

    absl::StatusOr<bool> Query() const override {
      const auto done = Guarded<absl::StatusOr<bool>>(
          [&] { return own_.driver_.made.inherited() || queue().is_done(*event_); });
      if (!done.value_or(true)) return false;
      GW_RETURN_IF_ERROR(Block());
      return true;
    }
    absl::Status Block() const override { return own_.Await("wait", queue().wait, *event_); }

    OwnStream& own_;
    const std::optional<void*> event_;
  };

  // Memory is freed after an error too, so one gets a second wait. It is then kept, because the
  // first to meet it may be the poller, and later work may have read what was never written.
  template <typename Function, typename Argument>
  absl::Status Await(const char* name, const Function& wait, Argument argument) {
    const absl::Status status = driver_.Call(device(), name, wait, argument);
    if (!status.ok()) driver_.Call(device(), name, wait, argument).IgnoreError();
    const std::lock_guard lock(mutex_);
    // Event gives kAborted a meaning of its own.
    failure_.Update(absl::IsAborted(status) ? absl::InternalError(status.message()) : status);
    return failure_;
  }

  absl::StatusOr<Ref<Event>> RecordEvent() override {
    std::optional<void*> event;
    if (driver_.kind.queue) {
      GW_ASSIGN_OR_RETURN(
          event, driver_.Call(device(), "record", driver_.kind.queue->record, device().ordinal()));
    }
    return Ref<Event>(MakeRef<OwnEvent>(*this, event));
  }

  absl::Status WaitForEvent(const Event& event) override { return event.Wait(); }

  absl::Status RunInContext(absl::FunctionRef<absl::Status()> function) override {
    return function();
  }

  absl::Status Prepare(const BufferUse& use) override {
    if (use.buffer->device() != device())
      return InvalidArgument("a stream of ", device(), " cannot use memory on ",
                             use.buffer->device());
    if (devices_->closed_) return FailedPrecondition("the runtime of ", device(), " has ended");
    const Environment& environment = devices_->environment_;
    const ConversionContext context(environment, {}, device(), devices_->to_device_, nullptr);
    return devices_->ToDevice(context, use, environment.allow_copies);
  }

  const Ref<AddedDevices> devices_;
  AddedDriver& driver_;
  void* const native_;
  std::mutex mutex_;
  absl::Status failure_;
};

absl::Status AddedDevices::Check(const DeviceKind& kind) {
  const std::string& name = kind.name;
  if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != name.npos)
    return InvalidArgument("its name must be of lower-case letters, digits and underscores");
  if (name == "cpu" || name == "gpu" || name == "cuda")
    return InvalidArgument("that name is Gangway's own");
  constexpr int kMostDevices = 127;  // as in PyTorch
  if (kind.count < 1 || kind.count > kMostDevices)
    return InvalidArgument("its count is ", kind.count, ", and must be from 1 to ", kMostDevices);
  std::vector<std::string_view> missing;
  const auto need = [&](std::string_view function_name, const auto& function) {
    if (!function) missing.push_back(function_name);
  };
  need("allocate", kind.allocate);
  need("free", kind.free);
  need("copy_in", kind.copy_in);
  need("copy_out", kind.copy_out);
  if (const auto& queue = kind.queue) {
    need("record", queue->record);
    need("is_done", queue->is_done);
    need("wait", queue->wait);
    need("finish", queue->finish);
    need("release", queue->release);
  }
  return missing.empty() ? absl::OkStatus() : InvalidArgument("it lacks ", Join(missing, ", "));
}

AddedDevices::AddedDevices(DeviceKind kind, const Environment& environment)
    : driver_(MakeRef<AddedDriver>(std::move(kind))),
      environment_(environment),
      shares_memory_(driver_->kind.host_address != nullptr),
      queues_work_(driver_->kind.queue.has_value()),
      to_host_(environment.ledger->Conversion(Cat(driver_->kind.name, "_to_mirror"),
                                              driver_->kind.name, "host")),
      to_device_(environment.ledger->Conversion(Cat("mirror_to_", driver_->kind.name), "host",
                                                driver_->kind.name)) {}

AddedDevices::~AddedDevices() = default;

absl::StatusOr<Ref<Buffer>> AddedDevices::Adopt(Device device, void* handle, size_t size,
                                                bool read_only, std::shared_ptr<void> owner) const {
  return Buffer::Allocate(
      size, MakeRef<AdoptedHandle>(driver_, device, handle, size, read_only, std::move(owner)));
}

absl::StatusOr<Ref<Stream>> AddedDevices::CreateStream(Device device) {
  const auto& queue = driver_->kind.queue;
  GW_ASSIGN_OR_RETURN(void* native, Guarded<absl::StatusOr<void*>>([&] {
                        return queue && queue->stream ? queue->stream(device.ordinal()) : nullptr;
                      }));
  return Ref<Stream>(MakeRef<OwnStream>(Ref<AddedDevices>::Share(this), device, native));
}

absl::StatusOr<Ref<Allocator>> AddedDevices::DeviceAllocator(Device device) {
  return Ref<Allocator>(MakeRef<AddedAllocator>(driver_, device));
}

absl::Status AddedDevices::Throttle(const ConversionContext& context, Ref<Event> work, size_t bytes,
                                    size_t limit) {
  std::unique_lock lock(throttle_mutex_);
  bytes_since_milestone_ += bytes;
  if (bytes_since_milestone_ <= limit / 2) return absl::OkStatus();
  bytes_since_milestone_ = 0;
  std::swap(work, milestone_);
  lock.unlock();
  if (!work || work->IsDone().value_or(false) || !context.RecordHostSync().ok())
    return absl::OkStatus();
  return work->Wait();
}

void AddedDevices::Reclaim() { driver_->poller.Flush(); }

void AddedDevices::Close() {
  closed_ = true;
  milestone_ = nullptr;  // Its stream refers to this.
  Reclaim();
}

}  // namespace gangway::internal
