#include "host_runtime/internal/memory/write_counters.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "gangway/ref.h"

namespace gangway::internal {

struct WriteCounters::State : ShortLived {
  struct Entry {
    Reference counter;
    Count count;
    size_t begin;
    size_t end;
  };

  std::map<const void*, Entry> entries;
  size_t sweep_at = 8;
};

WriteCounters::WriteCounters() = default;
WriteCounters::~WriteCounters() = default;

void WriteCounters::Add(Reference counter, Count count, size_t begin, size_t end) {
  const std::lock_guard lock(mutex_);
  if (!state_) state_ = std::make_unique<State>();
  used_.store(true, std::memory_order_release);
  auto& entries = state_->entries;
  if (entries.size() >= state_->sweep_at) {
    std::erase_if(entries, [](const auto& each) {
      return each.second.count(each.second.counter.get(), 0) == 0;
    });
    state_->sweep_at = 2 * entries.size() + 8;
  }
  const void* key = counter.get();
  State::Entry& entry =
      entries.try_emplace(key, std::move(counter), count, begin, end).first->second;
  entry.begin = std::min(entry.begin, begin);
  entry.end = std::max(entry.end, end);
}

[[gnu::noinline]] void WriteCounters::NoteWrite(size_t begin, size_t end, const void* except) {
  const std::lock_guard lock(mutex_);
  if (!state_) return;
  for (const auto& [key, entry] : state_->entries) {
    if (key != except && std::max(begin, entry.begin) < std::min(end, entry.end))
      entry.count(entry.counter.get(), 1);
  }
}

}  // namespace gangway::internal
