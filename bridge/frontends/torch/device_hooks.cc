// To PyTorch the device has one stream, and every op has finished when it returns: Gangway waits
// wherever that would show.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device.h"
#include "device_memory.h"

namespace gangway::pytorch {
namespace {

thread_local c10::DeviceIndex current_index = 0;

class DeviceGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(registered_device.table->count);
  }
  c10::Device getDevice() const override { return {c10::kPrivateUse1, current_index}; }
  void setDevice(c10::Device device) const override { current_index = Resolved(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kPrivateUse1, std::exchange(current_index, Resolved(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, Resolved(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStream(device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    CallDevice(&gw_framework_device::synchronize, Resolved({c10::kPrivateUse1, index}).index());
  }

  // An event is its device's index, plus one.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = reinterpret_cast<void*>(intptr_t{stream.device_index()} + 1);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr)
      synchronizeDevice(static_cast<c10::DeviceIndex>(reinterpret_cast<intptr_t>(event) - 1));
  }
};

// The device draws the host's numbers, so a program's results do not depend on where it runs.
class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  DeviceGenerator(c10::DeviceIndex index, at::Generator host)
      : GeneratorImpl(Resolved({c10::kPrivateUse1, index}),
                      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host(std::move(host)) {}

  void set_current_seed(uint64_t seed) override { Locked()->set_current_seed(seed); }
  uint64_t current_seed() const override { return Locked()->current_seed(); }
  uint64_t seed() override { return Locked()->seed(); }
  void set_offset(uint64_t offset) override { Locked()->set_offset(offset); }
  uint64_t get_offset() const override { return Locked()->get_offset(); }
  void set_state(const c10::TensorImpl& state) override { Locked()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return Locked()->get_state(); }

  const at::Generator host;

 private:
  struct Lock {
    c10::GeneratorImpl* operator->() const { return generator; }

    c10::GeneratorImpl* generator;
    std::scoped_lock<std::mutex> held{generator->mutex_};
  };

  Lock Locked() const { return {host.unsafeGetGeneratorImpl()}; }
  GeneratorImpl* clone_impl() const override {
    return new DeviceGenerator(device().index(), host.clone());
  }
};

class DeviceHooks final : public at::PrivateUse1HooksInterface {
 public:
  DeviceHooks() {
    for (c10::DeviceIndex index = 0; index < guard_.deviceCount(); ++index) {
      generators_.push_back(
          at::make_generator<DeviceGenerator>(index, at::detail::getDefaultCPUGenerator()));
    }
  }

  const DeviceGuard& guard() const { return guard_; }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return guard_.deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return guard_.exchangeDevice({c10::kPrivateUse1, index}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generators_[Resolved({c10::kPrivateUse1, index}).index()];
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index, at::detail::createCPUGenerator());
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory(); }
  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    ResizeStorage(storage, size);
  }

 private:
  const DeviceGuard guard_;
  std::vector<at::Generator> generators_;
};

}  // namespace

c10::Device Resolved(c10::Device device) {
  const gw_framework_device& table = *registered_device.table;
  TORCH_CHECK(device.index() < table.count, "there is no ", device, ": the last one is ",
              table.name, ":", table.count - 1);
  return {c10::kPrivateUse1, device.has_index() ? device.index() : current_index};
}

at::Generator OnHost(const at::Generator& generator) {
  if (!generator.defined() || !generator.device().is_privateuseone()) return generator;
  return generator.get<DeviceGenerator>()->host;
}

void RegisterHooks() {
  auto* hooks = new DeviceHooks;
  c10::impl::registerDeviceGuard(c10::kPrivateUse1, &hooks->guard());
  at::RegisterPrivateUse1HooksInterface(hooks);
}

}  // namespace gangway::pytorch
