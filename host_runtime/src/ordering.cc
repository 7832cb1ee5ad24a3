#include "gangway/internal/ordering.h"

#include <algorithm>
#include <vector>

#include "gangway/async.h"

namespace gangway::internal {
namespace {

// Drops a chain of owning links one at a time, where nested destructors could overflow the stack.
template <typename T>
void DropChain(std::atomic<T*>& first, std::atomic<T*> T::* link) {
  auto next = Ref<T>::Adopt(first.load(std::memory_order_relaxed));
  while (next && next->IsUnique()) next = Ref<T>::Adopt((next.get()->*link).exchange(nullptr));
}

template <typename T>
T* EndOfChain(T* node, std::atomic<T*> T::* link) {
  while (T* next = (node->*link).load(std::memory_order_acquire)) node = next;
  return node;
}

}  // namespace

Sequencer::~Sequencer() { DropChain(joined_, &Sequencer::joined_); }

Sequencer* Sequencer::Root() { return EndOfChain(this, &Sequencer::joined_); }

Sequencer::Lock::Lock(Sequencer& sequencer) : root_(sequencer.Root()), lock_(root_->mutex_) {
  while (root_->joined_.load(std::memory_order_acquire) != nullptr) {
    lock_.unlock();
    root_ = root_->Root();
    lock_ = std::unique_lock(root_->mutex_);
  }
}

void Sequencer::Join(Sequencer& older, Sequencer& newer) {
  while (true) {
    Sequencer* kept = older.Root();
    Sequencer* joining = newer.Root();
    if (kept == joining) return;
    const std::scoped_lock lock(kept->mutex_, joining->mutex_);
    if (kept->joined_.load() != nullptr || joining->joined_.load() != nullptr) continue;
    // The busier one stays the root, which keeps chains short.
    if (kept->last_number_ < joining->last_number_) std::swap(kept, joining);
    joining->joined_.store(Ref<Sequencer>::Share(kept).Release(), std::memory_order_release);
    return;
  }
}

Storage::~Storage() { DropChain(merged_into_, &Storage::merged_into_); }

Storage& Storage::Root() { return *EndOfChain(this, &Storage::merged_into_); }

bool Storage::Allows(Access access) {
  const Storage& root = Root();
  return !(access == Access::kWrite ? root.claimed_ : root.blocked_)
              .load(std::memory_order_acquire);
}

absl::Status Storage::PoisonBefore(uint64_t number) {
  if (!poisoned()) return absl::OkStatus();
  const Sequencer::Lock lock(*sequencer_);
  const Storage& root = Root();
  return root.poison_number_ < number ? root.poison_ : absl::OkStatus();
}

void Storage::Poison(const absl::Status& error, uint64_t number) {
  const Sequencer::Lock lock(*sequencer_);
  Storage& root = Root();
  if (!root.poison_.ok() && root.poison_number_ < number) return;
  root.poison_ = error;
  root.poison_number_ = number;
  root.poisoned_.store(true, std::memory_order_release);
}

void Storage::Heal() {
  const Sequencer::Lock lock(*sequencer_);
  Storage& root = Root();
  root.poison_ = absl::OkStatus();
  root.poisoned_.store(false, std::memory_order_release);
}

void Storage::Absorb(Storage& other) {
  if (&other == this) return;
  claims_.merge(other.claims_);
  blockers_.merge(other.blockers_);
  waiting_.merge(other.waiting_);
  if (!other.poison_.ok() && (poison_.ok() || other.poison_number_ < poison_number_)) {
    poison_ = other.poison_;
    poison_number_ = other.poison_number_;
    poisoned_.store(true, std::memory_order_release);
  }
  claimed_.store(true, std::memory_order_release);
  blocked_.store(true, std::memory_order_release);  // until the next Grant
  other.merged_into_.store(Ref<Storage>::Share(this).Release(), std::memory_order_release);
}

void Storage::Grant(ReadyTasks& ready) {
  while (!waiting_.empty()) {
    const auto [number, waiter] = *waiting_.begin();
    const std::multiset<uint64_t>& rivals = waiter.access == Access::kWrite ? claims_ : blockers_;
    if (!rivals.empty() && *rivals.begin() < number) break;
    waiting_.erase(waiting_.begin());
    if (--waiter.task->num_waiting_ == 0) ready.push_back(std::move(waiter.task->self_));
  }
  claimed_.store(!claims_.empty(), std::memory_order_release);
  blocked_.store(!blockers_.empty(), std::memory_order_release);
}

Storage* StorageSlot::Make(Sequencer& sequencer) {
  return Offer(MakeRef<Storage>(Ref<Sequencer>::Share(&sequencer)).get());
}

Storage* StorageSlot::Offer(Storage* storage) {
  auto offered = Ref<Storage>::Share(storage);
  Storage* held = nullptr;
  return storage_.compare_exchange_strong(held, storage) ? offered.Release() : held;
}

void Task::Issue(absl::Span<const Use> uses) {
  for (const Use& use : uses) Sequencer::Join(use.storage->sequencer(), *sequencer_);
  Storage::ReadyTasks ready;
  {
    Sequencer::Lock lock(*sequencer_);
    number_ = lock.NextNumber();
    self_ = Ref<Task>::Share(this);
    num_waiting_ = uses.size();
    if (uses.empty()) ready.push_back(std::move(self_));
    bool writes_tensor = false;
    for (const Use& use : uses) {
      Storage& storage = use.storage->Root();
      const bool writes = use.access == Access::kWrite;
      writes_tensor |= writes && use.is_tensor;
      claims_.push_back({Ref<Storage>::Share(&storage), writes, use.is_tensor});
      storage.claims_.insert(storage.claims_.end(), number_);
      if (writes) storage.blockers_.insert(storage.blockers_.end(), number_);
      storage.waiting_.insert(storage.waiting_.end(), {number_, {this, use.access}});
      storage.Grant(ready);
    }
    if (writes_tensor) BlockReadersOfPossibleAliases();
  }
  Start(ready);
}

// What this task writes may be a pending result, which may alias its producer's inputs, and so on
// back. Until each producer has finished and the truth is known, later readers of those inputs must
// wait. Each task is visited at most once in its life.
void Task::BlockReadersOfPossibleAliases() {
  std::vector<Task*> tasks = {this};
  while (!tasks.empty()) {
    Task* task = tasks.back();
    tasks.pop_back();
    if (std::exchange(task->blocks_readers_, true)) continue;
    for (Claim& claim : task->claims_) {
      if (!claim.is_tensor) continue;
      Storage& storage = claim.storage->Root();
      if (storage.producer_ != nullptr) tasks.push_back(storage.producer_);
      if (std::exchange(claim.blocks, true)) continue;
      storage.blockers_.insert(task->number_);
      storage.blocked_.store(true, std::memory_order_release);
    }
  }
}

Ref<Storage> Task::AddResult() {
  auto storage = MakeRef<Storage>(sequencer_);
  storage->claims_.insert(number_);
  storage->blockers_.insert(number_);
  storage->producer_ = this;
  storage->claimed_ = storage->blocked_ = true;
  const Sequencer::Lock lock(*sequencer_);
  claims_.push_back({storage, /*blocks=*/true, /*is_tensor=*/true});
  return storage;
}

void Task::Finish(absl::Span<const Alias> aliases) {
  for (const Alias& alias : aliases) Sequencer::Join(alias.actual->sequencer(), *sequencer_);
  Storage::ReadyTasks ready;
  decltype(claims_) claims;
  Ref<Task> self;
  {
    const Sequencer::Lock lock(*sequencer_);
    self = std::move(self_);
    claims.swap(claims_);
    for (const Alias& alias : aliases) alias.actual->Root().Absorb(alias.claimed->Root());
    for (const Claim& claim : claims) {
      if (claim.storage->producer_ == this) claim.storage->producer_ = nullptr;
      Storage& storage = claim.storage->Root();
      storage.claims_.erase(storage.claims_.find(number_));
      if (claim.blocks) storage.blockers_.erase(storage.blockers_.find(number_));
      for (auto [it, end] = storage.waiting_.equal_range(number_); it != end;) {
        it = it->second.task == this ? storage.waiting_.erase(it) : std::next(it);
      }
    }
    for (const Claim& claim : claims) claim.storage->Root().Grant(ready);
  }
  Start(ready);
}

void Task::Start(Storage::ReadyTasks& ready) {
  const auto start = [](Ref<Task>& task) { RunFlat([task = std::move(task)] { task->Ready(); }); };
  if (ready.empty()) return;
  if (ready.size() == 1) return start(ready[0]);
  // All are queued before any runs, so that one may wait for another.
  RunFlat([start, ready = std::move(ready)]() mutable { std::ranges::for_each(ready, start); });
}

}  // namespace gangway::internal
