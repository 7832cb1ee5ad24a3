#include "lender.h"

#include <algorithm>
#include <set>
#include <utility>

#include "host_runtime/internal/base/fork.h"

namespace gangway::internal {
namespace {

// Set while this thread fences returned loans, which it cannot wait for.
thread_local bool fencing = false;

}  // namespace

// Of memory for a GPU.
struct Lender::Loan : ShortLived {
  std::shared_ptr<Lender> lender;
  Ref<Allocation> allocation;
  Device device;
  bool hidden_stream;
  Freeze freeze;  // lasts until the device is done, which may be after `indexed`
  std::unique_ptr<FrozenIndex::Loan> indexed;
};

Lender::Lender(Plugin& plugin)
    : host_(plugin.host()),
      counters_(host_.ledger->Conversion(Cat(plugin.type().name(), "_release"),
                                         plugin.type().name(), DenseGpuTensor::kTypeName)),
      plugin_(&plugin) {
  std::ranges::generate(frozen_, FrozenIndex::Make);
}

Lender::~Lender() = default;

gw_owner Lender::Lend(const Ref<Allocation>& allocation, Device device) {
  if (device.is_gpu()) [[unlikely]] {
    return LendToGpu(allocation, device);
  }
  if (plugin_->immutable()) {
    return {new FrozenIndex::Loan(allocation, *frozen_[ThisShard()]),
            [](void* loan) { delete static_cast<FrozenIndex::Loan*>(loan); }};
  }
  return {Ref<Allocation>(allocation).Release(),
          [](void* lent) { Ref<Allocation>::Adopt(static_cast<Allocation*>(lent)); }};
}

[[gnu::noinline]] gw_owner Lender::LendToGpu(const Ref<Allocation>& allocation, Device device) {
  auto* loan = new Loan{{}, shared_from_this(), allocation, device, !plugin_->takes_stream()};
  if (plugin_->immutable()) {
    loan->freeze = Freeze(allocation);
    loan->indexed = std::make_unique<FrozenIndex::Loan>(allocation, *frozen_[ThisShard()]);
  }
  return {loan, [](void* context) {
            std::unique_ptr<Loan> returned(static_cast<Loan*>(context));
            returned->indexed = nullptr;
            const std::shared_ptr<Lender> lender = std::move(returned->lender);
            lender->Return(std::move(returned));
          }};
}

void Lender::FollowUsers(Allocation& allocation, Device device, Access access) {
  const auto live_plugin = [weak = weak_from_this()] {
    const std::shared_ptr<Lender> self = weak.lock();
    return self ? self->LivePlugin() : nullptr;
  };
  const auto mark = [live_plugin, device](const Stream* consumer) -> absl::StatusOr<Ref<Event>> {
    const Ref<Plugin> plugin = live_plugin();
    if (!plugin) return Ref<Event>();
    if (consumer != nullptr && consumer->device() == device) {
      GW_RETURN_IF_ERROR(plugin->Call(&gw_plugin::fence, ToDLDevice(device), consumer->native()));
      return Ref<Event>();
    }
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, plugin->host().devices->StreamOf(device));
    return plugin->FenceInto(*stream);
  };
  const auto follow = [live_plugin, device](Stream& stream) {
    const Ref<Plugin> plugin = live_plugin();
    if (!plugin) return absl::OkStatus();
    return plugin->Call(&gw_plugin::follow, ToDLDevice(device), stream.native());
  };
  allocation.AddOutsider({this, access, mark, follow});
}

template <typename Predicate>
Ref<Allocation> Lender::FindFrozen(AddressRange range, Predicate accept) {
  for (const FrozenIndex::Owner& index : frozen_) {
    if (Ref<Allocation> found = index->Find(range, accept)) return found;
  }
  return nullptr;
}

[[gnu::noinline]] Ref<Allocation> Lender::Find(AddressRange range) {
  return FindFrozen(range, [&](AddressRange covered) { return covered.Contains(range); });
}

bool Lender::Holds(AddressRange range) {
  return FindFrozen(range, [](AddressRange /*covered*/) { return true; }) != nullptr;
}

// The caller may be a CUDA host function, so all that calls the driver happens on another thread.
[[gnu::noinline]] void Lender::Return(std::unique_ptr<Loan> loan) {
  if (made_.inherited()) return Abandon(std::move(loan));
  if (loan->allocation->size() == 0) return;
  if (!loan->hidden_stream) {
    if (!loan->allocation->borrowed()) return;
    return host_.devices->gpu()->TakeBack(loan->device, loan->allocation, nullptr);
  }
  std::unique_lock lock(mutex_);
  if (plugin_ == nullptr) {
    lock.unlock();
    return host_.devices->gpu()->Defer([self = shared_from_this(), loan = std::move(loan)] {
      self->WaitFor(nullptr, loan->device);
    });
  }
  ++num_returned_;
  returned_.push_back(std::move(loan));
  if (std::exchange(draining_, true)) return;
  fencer_->Submit([self = shared_from_this()] { self->FenceReturned(); });
}

void Lender::WaitFor(const Plugin* plugin, Device device) {
  counters_.RecordHostSync(nullptr);
  if (plugin != nullptr) {
    const absl::Status fenced = plugin->WaitFor(device);
    if (fenced.ok()) return;
    host_.devices->gpu()->ReportBackgroundError(fenced);
  }
  host_.devices->gpu()->WaitForDevice(device).IgnoreError();
}

// It takes no reference to the plugin, which would then outlive its last user, and perhaps the
// embedder's context. ForgetPlugin waits for this instead.
void Lender::FenceReturned() {
  fencing = true;
  std::unique_lock lock(mutex_);
  while (!returned_.empty()) {
    std::vector<std::unique_ptr<Loan>> loans = std::exchange(returned_, {});
    const Plugin* plugin = plugin_;
    lock.unlock();
    std::set<Device> devices;
    for (const std::unique_ptr<Loan>& loan : loans) devices.insert(loan->device);
    for (const Device device : devices) WaitFor(plugin, device);
    const size_t count = loans.size();
    loans.clear();
    lock.lock();
    num_fenced_ += count;
    fenced_.notify_all();
  }
  draining_ = false;
}

void Lender::Flush() {
  if (fencing || made_.inherited()) return;
  std::unique_lock lock(mutex_);
  const uint64_t due = num_returned_;
  fenced_.wait(lock, [&] { return num_fenced_ >= due; });
}

void Lender::ForgetPlugin() {
  if (made_.inherited()) {  // The fencer may have held the lock at the fork.
    plugin_ = nullptr;
    return;
  }
  Flush();
  std::shared_ptr<WorkQueue> fencer;  // finishes its work as it goes, after the lock
  const std::lock_guard lock(mutex_);
  plugin_ = nullptr;
  fencer.swap(fencer_);
}

Ref<Plugin> Lender::LivePlugin() {
  const std::lock_guard lock(mutex_);
  return plugin_ != nullptr ? ShareIfAlive(plugin_) : nullptr;
}

}  // namespace gangway::internal
