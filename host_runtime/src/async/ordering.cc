#include "host_runtime/internal/async/ordering.h"

#include <algorithm>
#include <set>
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

void EraseClaim(Claims::Tasks& tasks, Task& task) {
  auto claim = tasks.lower_bound(task.number());
  while (claim->second != &task) ++claim;
  tasks.erase(claim);
}

}  // namespace

Sequencer::~Sequencer() { DropChain(joined_, &Sequencer::joined_); }

Sequencer* Sequencer::Root() { return EndOfChain(this, &Sequencer::joined_); }

// A thread of the parent may have held it, to change orders that are now lost anyway.
std::mutex& Sequencer::mutex() {
  if (mutex_made_.inherited()) [[unlikely]] {
    static std::mutex renewing;
    const std::lock_guard lock(renewing);
    if (mutex_made_.inherited()) std::construct_at(&mutex_);
    mutex_made_.Renew();
  }
  return mutex_;
}

Sequencer::Lock::Lock(Sequencer& sequencer) : root_(sequencer.Root()), lock_(root_->mutex()) {
  while (root_->joined_.load(std::memory_order_acquire) != nullptr) {
    lock_.unlock();
    root_ = root_->Root();
    lock_ = std::unique_lock(root_->mutex());
  }
}

void Sequencer::Join(Sequencer& older, Sequencer& newer) {
  while (true) {
    Sequencer* kept = older.Root();
    Sequencer* joining = newer.Root();
    if (kept == joining) return;
    const std::scoped_lock lock(kept->mutex(), joining->mutex());
    if (kept->joined_.load() != nullptr || joining->joined_.load() != nullptr) continue;
    // The busier one stays the root, which keeps chains short.
    if (kept->last_number_ < joining->last_number_) std::swap(kept, joining);
    joining->joined_.store(Ref<Sequencer>::Share(kept).Release(), std::memory_order_release);
    return;
  }
}

void Claims::Add(Task& task, Access access) {
  all.emplace_hint(all.end(), task.number(), &task);
  if (access == Access::kWrite) blockers.emplace_hint(blockers.end(), task.number(), &task);
  waiting.emplace_hint(waiting.end(), task.number(), Waiter{&task, access});
}

void Claims::AddProducer(Task& task) {
  all.emplace(task.number(), &task);
  blockers.emplace(task.number(), &task);
}

void Claims::Remove(Task& task, bool blocks) {
  EraseClaim(all, task);
  if (blocks) EraseClaim(blockers, task);
  for (auto [it, end] = waiting.equal_range(task.number()); it != end;)
    it = it->second.task == &task ? waiting.erase(it) : std::next(it);
}

void Claims::Merge(Claims& other) {
  if (all.size() < other.all.size()) std::swap(*this, other);
  all.merge(other.all);
  blockers.merge(other.blockers);
  waiting.merge(other.waiting);
}

template <typename Granted>
void Claims::Grant(Granted granted) {
  while (!waiting.empty()) {
    const auto [number, waiter] = *waiting.begin();
    const Tasks& rivals = Rivals(waiter.access);
    if (!rivals.empty() && rivals.begin()->first < number) break;
    waiting.erase(waiting.begin());
    granted(*waiter.task);
  }
}

AccessOrder::~AccessOrder() { DropChain(merged_into_, &AccessOrder::merged_into_); }

AccessOrder& AccessOrder::Root() { return *EndOfChain(this, &AccessOrder::merged_into_); }

bool AccessOrder::Allows(Access access) {
  const AccessOrder& root = Root();
  return !(access == Access::kWrite ? root.claimed_ : root.blocked_)
              .load(std::memory_order_acquire);
}

bool AccessOrder::lost() {
  const AccessOrder& root = Root();
  return root.claimed_.load(std::memory_order_acquire) && root.last_claimed_.inherited();
}

absl::Status AccessOrder::PoisonFor(uint64_t number) {
  if (!poisoned()) return absl::OkStatus();
  std::vector<Ref<Failure>> over;  // dropped after the lock
  const Sequencer::Lock lock(*sequencer_);
  AccessOrder& root = Root();
  const uint64_t oldest = root.claims_.all.empty() ? UINT64_MAX : root.claims_.all.begin()->first;
  const Failure* earliest = nullptr;
  for (Ref<Failure>& failure : root.poisons_) {
    if (failure->Concerns(number) && (!earliest || failure->number() < earliest->number()))
      earliest = failure.get();
    if (failure->heard() && failure->heard_at() < oldest) over.push_back(std::move(failure));
  }
  std::erase(root.poisons_, nullptr);
  root.poisoned_.store(!root.poisons_.empty(), std::memory_order_release);
  return earliest != nullptr ? earliest->error() : absl::OkStatus();
}

void AccessOrder::Poison(Ref<Failure> failure) {
  const Sequencer::Lock lock(*sequencer_);
  AccessOrder& root = Root();
  if (root.poisons_.empty() || root.poisons_.back() != failure)
    root.poisons_.push_back(std::move(failure));
  root.poisoned_.store(true, std::memory_order_release);
}

// It comes before any change to the claims, so that a child forked midway finds the order lost.
void AccessOrder::MarkClaimed() {
  last_claimed_.Renew();
  claimed_.store(true, std::memory_order_release);
}

Claims& AccessOrder::stalled() {
  if (!stalled_) stalled_ = std::make_unique<Claims>();
  return *stalled_;
}

// The taller tree takes the other in. So an order that outlives many aliases keeps none of them.
void AccessOrder::Merge(AccessOrder& first, AccessOrder& second) {
  if (&first == &second) return;
  AccessOrder& kept = first.height_ >= second.height_ ? first : second;
  AccessOrder& other = &kept == &first ? second : first;
  kept.height_ += kept.height_ == other.height_ ? 1 : 0;
  kept.MarkClaimed();
  kept.claims_.Merge(other.claims_);
  if (other.stalled_ && !other.stalled_->all.empty()) kept.stalled().Merge(*other.stalled_);
  for (Ref<Failure>& failure : std::exchange(other.poisons_, {}))
    kept.poisons_.push_back(std::move(failure));
  kept.poisoned_.store(!kept.poisons_.empty(), std::memory_order_release);
  kept.blocked_.store(true, std::memory_order_release);  // until the next Grant
  other.merged_into_.store(Ref<AccessOrder>::Share(&kept).Release(), std::memory_order_release);
}

void AccessOrder::Grant(ReadyTasks& ready) {
  claims_.Grant([&](Task& task) {
    if (--task.num_waiting_ == 0) ready.push_back(std::move(task.self_));
  });
  claimed_.store(!claims_.all.empty(), std::memory_order_release);
  blocked_.store(!claims_.blockers.empty(), std::memory_order_release);
}

void OrderSlot::Drop(AccessOrder* order) { Ref<AccessOrder>::Adopt(order); }

AccessOrder* OrderSlot::Make(Sequencer& sequencer) {
  return Offer(MakeRef<AccessOrder>(Ref<Sequencer>::Share(&sequencer)).get());
}

AccessOrder* OrderSlot::Offer(AccessOrder* order) {
  auto offered = Ref<AccessOrder>::Share(order);
  AccessOrder* held = nullptr;
  return order_.compare_exchange_strong(held, order) ? offered.Release() : held;
}

void Task::Issue(absl::Span<const Use> uses) {
  for (const Use& use : uses) Sequencer::Join(use.order->sequencer(), *sequencer_);
  AccessOrder::ReadyTasks ready;
  {
    Sequencer::Lock lock(*sequencer_);
    number_ = lock.NextNumber();
    self_ = Ref<Task>::Share(this);
    num_waiting_ = uses.size();
    if (uses.empty()) ready.push_back(std::move(self_));
    bool writes_tensor = false;
    for (const Use& use : uses) {
      AccessOrder& order = use.order->Root();
      const bool writes = use.access == Access::kWrite;
      writes_tensor |= writes && use.is_tensor;
      stalled_ |= order.stalled_ && !order.stalled_->Rivals(use.access).empty();
      claims_.push_back({Ref<AccessOrder>::Share(&order), writes, use.is_tensor, writes});
      order.MarkClaimed();
      order.claims_.Add(*this, use.access);
      order.Grant(ready);
    }
    stalled_ ? Stall(uses) : Runnable();
    if (writes_tensor) BlockReadersOfPossibleAliases();
  }
  Start(ready);
}

void Task::IssueAsPromise() {
  Sequencer::Lock lock(*sequencer_);
  number_ = lock.NextNumber();
  stalled_ = true;
}

void Task::Stall(absl::Span<const Use> uses) {
  num_stalls_ = uses.size();
  for (const Use& use : uses) {
    Claims& stalled = use.order->Root().stalled();
    stalled.Add(*this, use.access);
    stalled.Grant([](Task& task) { --task.num_stalls_; });
  }
}

// Takes this task out of the stalled ones, and then all that were stalled only through it.
void Task::Unstall() {
  absl::InlinedVector<Task*, 4> tasks = {this};
  while (!tasks.empty()) {
    Task& task = *tasks.back();
    tasks.pop_back();
    task.stalled_ = false;
    for (const Claim& claim : task.claims_)
      claim.order->Root().stalled_->Remove(task, claim.blocks);
    for (const Claim& claim : task.claims_) {
      claim.order->Root().stalled_->Grant([&](Task& next) {
        if (--next.num_stalls_ != 0) return;
        next.Runnable();
        tasks.push_back(&next);
      });
    }
  }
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
      AccessOrder& order = claim.order->Root();
      if (order.producer_ != nullptr) tasks.push_back(order.producer_);
      if (std::exchange(claim.blocks, true)) continue;
      order.claims_.blockers.emplace(task->number_, task);
      if (task->stalled_) order.stalled_->blockers.emplace(task->number_, task);
      order.blocked_.store(true, std::memory_order_release);
    }
  }
}

Ref<AccessOrder> Task::AddResult() {
  auto order = MakeRef<AccessOrder>(sequencer_);
  order->claims_.AddProducer(*this);
  order->producer_ = this;
  order->claimed_ = order->blocked_ = true;
  const Sequencer::Lock lock(*sequencer_);
  if (stalled_) order->stalled().AddProducer(*this);
  claims_.push_back({order, /*blocks=*/true, /*is_tensor=*/true, /*writes=*/false});
  return order;
}

void Task::Finish(absl::Span<const Alias> aliases) {
  for (const Alias& alias : aliases) Sequencer::Join(alias.actual->sequencer(), *sequencer_);
  AccessOrder::ReadyTasks ready;
  decltype(claims_) claims;
  Ref<Task> self;
  {
    const Sequencer::Lock lock(*sequencer_);
    self = std::move(self_);
    for (const Alias& alias : aliases)
      AccessOrder::Merge(alias.actual->Root(), alias.claimed->Root());
    if (stalled_) Unstall();
    claims.swap(claims_);
    for (const Claim& claim : claims) {
      if (claim.order->producer_ == this) claim.order->producer_ = nullptr;
      claim.order->Root().claims_.Remove(*this, claim.blocks);
    }
    for (const Claim& claim : claims) claim.order->Root().Grant(ready);
  }
  Start(ready);
}

bool Task::Holds(const Use& use) const {
  const Sequencer::Lock lock(*sequencer_);
  return num_waiting_ == 0 && std::ranges::any_of(claims_, [&](const Claim& claim) {
           return &claim.order->Root() == &use.order->Root() && claim.order->producer_ != this &&
                  (claim.writes || use.access == Access::kRead);
         });
}

Task* Task::SetAwaited(Task* task) {
  if (task != nullptr) Sequencer::Join(*task->sequencer_, *sequencer_);
  const Sequencer::Lock lock(*sequencer_);
  return std::exchange(awaited_, task);
}

std::vector<Ref<Task>> Task::Prerequisites(absl::Span<Task* const> tasks) {
  std::vector<Ref<Task>> found;
  if (tasks.empty()) return found;
  std::set<Task*> seen;
  const auto add = [&](Task* task) {
    if (task != nullptr && seen.insert(task).second) found.push_back(Ref<Task>::Share(task));
  };
  std::map<const Claims::Tasks*, uint64_t> added_below;  // so that no claim is visited twice
  const Sequencer::Lock lock(*tasks.front()->sequencer_);
  std::ranges::for_each(tasks, add);
  for (size_t next = 0; next < found.size();) {
    const Task& task = *found[next++];
    add(task.awaited_);
    for (const Claim& claim : task.claims_) {
      const Claims& claims = claim.order->Root().claims_;
      for (auto [it, end] = claims.waiting.equal_range(task.number_); it != end; ++it) {
        if (it->second.task != &task) continue;
        const Claims::Tasks& rivals = claims.Rivals(it->second.access);
        uint64_t& from = added_below[&rivals];
        for (auto rival = rivals.lower_bound(from);
             rival != rivals.end() && rival->first < task.number_; ++rival) {
          add(rival->second);
        }
        from = std::max(from, task.number_);
      }
    }
  }
  std::ranges::sort(found, {}, [](const Ref<Task>& task) { return task->number_; });
  return found;
}

void Task::Start(AccessOrder::ReadyTasks& ready) {
  const auto start = [](Ref<Task>& task) { RunFlat([task = std::move(task)] { task->Ready(); }); };
  if (ready.empty()) return;
  if (ready.size() == 1) return start(ready[0]);
  // All are queued before any runs, so that one may wait for another.
  RunFlat([start, ready = std::move(ready)]() mutable { std::ranges::for_each(ready, start); });
}

}  // namespace gangway::internal
