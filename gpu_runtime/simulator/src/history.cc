#include "history.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace gangway::simulator {
namespace {

std::optional<Range> FirstOverlap(const Ranges& a, const Ranges& b) {
  for (auto i = a.begin(), j = b.begin(); i != a.end() && j != b.end();) {
    const Range both{std::max(i->begin, j->begin), std::min(i->end, j->end)};
    if (both.begin < both.end) return both;
    ++(i->end < j->end ? i : j);
  }
  return std::nullopt;
}

Ranges Subtract(const Ranges& from, const Ranges& holes) {
  Ranges rest;
  auto hole = holes.begin();
  for (Range range : from) {
    for (; hole != holes.end() && hole->begin < range.end; ++hole) {
      if (hole->begin > range.begin) rest.push_back({range.begin, hole->begin});
      range.begin = std::max(range.begin, hole->end);
      if (hole->end > range.end) break;  // it may cut the next range too
    }
    if (range.begin < range.end) rest.push_back(range);
  }
  return rest;
}

}  // namespace

void Footprint::Mark(size_t offset, size_t size) {
  while (size > 0) {
    const size_t index = offset / kPageSize;
    const size_t within = offset % kPageSize;
    const size_t count = size < kPageSize - within ? size : kPageSize - within;
    if (index >= pages_.size()) pages_.resize(index + 1);
    std::unique_ptr<char[]>& page = pages_[index];
    if (!page) page = std::make_unique<char[]>(kPageSize);
    std::memset(page.get() + within, 1, count);
    offset += count;
    size -= count;
  }
}

Ranges Footprint::ToRanges() const {
  Ranges ranges;
  for (size_t index = 0; index < pages_.size(); ++index) {
    const char* page = pages_[index].get();
    if (page == nullptr) continue;
    const auto find = [page](char flag, size_t from) -> size_t {
      const void* found = std::memchr(page + from, flag, kPageSize - from);
      return found == nullptr ? kPageSize : static_cast<const char*>(found) - page;
    };
    for (size_t begin = find(1, 0); begin < kPageSize;) {
      const size_t end = find(0, begin);
      const Range range{index * kPageSize + begin, index * kPageSize + end};
      if (!ranges.empty() && ranges.back().end == range.begin) {
        ranges.back().end = range.end;
      } else {
        ranges.push_back(range);
      }
      begin = find(1, end);
    }
  }
  return ranges;
}

std::optional<History::Conflict> History::Record(Access access, const Clock& seen) {
  std::optional<Conflict> conflict;
  const bool writes = access.mode == GW_SIM_WRITE;
  for (Access& earlier : accesses_) {
    const std::optional<Range> overlap = FirstOverlap(earlier.ranges, access.ranges);
    if (!overlap) continue;
    const bool ordered =
        earlier.operation == access.operation || access.operation->Follows(*earlier.operation);
    const bool wrote = earlier.mode == GW_SIM_WRITE;
    if (!ordered && (writes || wrote) && !conflict) {
      conflict = Conflict{earlier.operation, earlier.mode, *overlap};
    }
    // Whatever would race with these bytes of `earlier` races with `access` too, unless the two
    // have just been reported.
    if (writes || (ordered && !wrote)) earlier.ranges = Subtract(earlier.ranges, access.ranges);
  }
  accesses_.push_back(std::move(access));
  std::erase_if(accesses_, [&](const Access& kept) {
    return kept.ranges.empty() || kept.operation->IsIn(seen);
  });
  return conflict;
}

}  // namespace gangway::simulator
