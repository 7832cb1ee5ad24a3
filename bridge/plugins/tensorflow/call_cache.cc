#include "call_cache.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <span>
#include <string_view>
#include <utility>

#include "tensors.h"

namespace gangway::tf {
namespace {

constexpr size_t kCallsPerOp = 32;
constexpr size_t kMaxKeyWords = 1024;

[[gnu::noinline]] bool AddBytes(std::string_view bytes, CallKey& key) {
  if (bytes.size() > kMaxKeyWords * sizeof(uint64_t)) return false;
  key.push_back(bytes.size());
  if (bytes.empty()) return true;
  const size_t start = key.size();
  key.resize(start + (bytes.size() + sizeof(uint64_t) - 1) / sizeof(uint64_t));
  std::memcpy(&key[start], bytes.data(), bytes.size());
  return true;
}

// Each value's kind comes first, and each length before its items, so no two calls read the same.
[[gnu::noinline]] bool AddValue(const gw_value& value, CallKey& key) {
  if (key.size() > kMaxKeyWords) return false;
  key.push_back(value.kind);
  switch (value.kind) {
    case GW_VALUE_NONE:
      return true;
    case GW_VALUE_TENSOR:
      key.push_back(TypeOf(value));
      return true;
    case GW_VALUE_BOOL:
    case GW_VALUE_INT:
      key.push_back(value.as.integer);
      return true;
    case GW_VALUE_FLOAT:
      key.push_back(std::bit_cast<uint64_t>(value.as.real));
      return true;
    case GW_VALUE_DTYPE:
      key.push_back(std::bit_cast<uint32_t>(value.as.dtype));
      return true;
    case GW_VALUE_STRING:
      return AddBytes(ToView(value.as.string), key);
    case GW_VALUE_LIST:
      key.push_back(value.as.list.size);
      for (const gw_value& item : std::span(value.as.list.items, value.as.list.size)) {
        if (!AddValue(item, key)) return false;
      }
      return true;
    default:
      return false;
  }
}

}  // namespace

bool MakeKey(const gw_call& call, const Device& device, CallKey& key) {
  key.push_back(reinterpret_cast<uintptr_t>(&device));
  for (size_t i = 0; i < call.num_args; ++i) {
    const char* name = call.names == nullptr ? nullptr : call.names[i];
    // The commonest argument takes one word, which no other can start with.
    if (name == nullptr && call.args[i].kind == GW_VALUE_TENSOR) [[likely]] {
      key.push_back(2 + uint64_t{TypeOf(call.args[i])});
      continue;
    }
    key.push_back(name == nullptr ? 0 : 1);
    if ((name != nullptr && !AddBytes(name, key)) || !AddValue(call.args[i], key)) return false;
  }
  return true;
}

PreparedCallPool::~PreparedCallPool() { delete newest_.load(); }

std::unique_ptr<PreparedCall> PreparedCallPool::Take(const CallKey& key) {
  std::unique_ptr<PreparedCall> newest(newest_.exchange(nullptr));
  if (newest != nullptr && newest->key == key) [[likely]] {
    return newest;
  }
  if (newest != nullptr) Shelve(std::move(newest));
  return TakeOlder(key);
}

void PreparedCallPool::Return(std::unique_ptr<PreparedCall> call) {
  call.reset(newest_.exchange(call.release()));
  if (call != nullptr) Shelve(std::move(call));
}

[[gnu::noinline]] std::unique_ptr<PreparedCall> PreparedCallPool::TakeOlder(const CallKey& key) {
  const std::scoped_lock lock(mutex_);
  for (auto slot = idle_.rbegin(); slot != idle_.rend(); ++slot) {
    if ((*slot)->key != key) continue;
    std::unique_ptr<PreparedCall> call = std::move(*slot);
    idle_.erase(std::next(slot).base());
    return call;
  }
  return nullptr;
}

[[gnu::noinline]] void PreparedCallPool::Shelve(std::unique_ptr<PreparedCall> call) {
  const std::scoped_lock lock(mutex_);
  if (idle_.size() == kCallsPerOp) idle_.erase(idle_.begin());
  idle_.push_back(std::move(call));
}

bool PlacementCache::Find(const CallKey& key, absl::Status& status, std::span<uint8_t> flags) {
  const std::scoped_lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, key, &Entry::key);
  if (entry == entries_.end()) return false;
  status = entry->status;
  std::ranges::copy(entry->flags, flags.begin());
  return true;
}

void PlacementCache::Add(CallKey key, const absl::Status& status, std::span<const uint8_t> flags) {
  const std::scoped_lock lock(mutex_);
  if (entries_.size() == kCallsPerOp) entries_.erase(entries_.begin());
  entries_.push_back({std::move(key), status, {flags.begin(), flags.end()}});
}

}  // namespace gangway::tf
