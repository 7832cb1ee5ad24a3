#include "unheard.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "host_runtime/internal/base/status.h"

namespace gangway::internal {

// An error that came from an input names another op.
absl::Status UnheardFailures::Entry::Describe() const {
  const absl::Status& error = failure->error();
  const std::string_view name = std::string_view(op).substr(0, op.find(' '));
  if (MessageOf(error).starts_with(name)) return error;
  return Annotate(error, op, " did not run");
}

void UnheardFailures::Add(Ref<Failure> failure, std::string op) {
  constexpr size_t kMost = 1024;
  std::optional<Entry> oldest;
  {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const Entry& entry) { return entry.failure->heard(); });
      sweep_at_ = std::min(2 * entries_.size(), kMost);
    }
    entries_.push_back({std::move(failure), std::move(op)});
    if (entries_.size() <= kMost) return;
    oldest = std::move(entries_.front());
    entries_.pop_front();
  }
  oldest->failure->MarkHeard();
  Report(*oldest);
}

std::deque<UnheardFailures::Entry> UnheardFailures::TakeAll() {
  std::unique_lock lock(mutex_);
  std::deque<Entry> entries = std::exchange(entries_, {});
  lock.unlock();
  std::erase_if(entries, [](const Entry& entry) { return entry.failure->heard(); });
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return entry.failure->number(); });
  for (const Entry& entry : entries) entry.failure->MarkHeard();
  return entries;
}

absl::Status UnheardFailures::Take() {
  const std::deque<Entry> entries = TakeAll();
  if (entries.empty()) return absl::OkStatus();
  absl::Status first = entries.front().Describe();
  if (entries.size() == 1) return first;
  return Annotate(first, entries.size(), " writes or stateful ops have failed. The first");
}

void UnheardFailures::Report() {
  for (const Entry& entry : TakeAll()) Report(entry);
}

void UnheardFailures::Report(const Entry& entry) const {
  const absl::Status error = entry.Describe();
  if (!handler_ || !GuardedInBackground("RuntimeOptions::on_error", [&] { handler_(error); }))
    PrintBackgroundError(error);
}

}  // namespace gangway::internal
