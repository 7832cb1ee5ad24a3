#include "prepared_ops.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace gangway::internal {
namespace {

constexpr size_t kMostKept = 32;
constexpr size_t kMaxKeyWords = 1024;

[[gnu::noinline]] void AddToKey(std::string_view bytes, PreparedOp::Key& key) {
  key.push_back(bytes.size());
  const size_t start = key.size();
  const size_t size = std::min(bytes.size(), kMaxKeyWords * sizeof(uint64_t));
  key.resize(start + (size + sizeof(uint64_t) - 1) / sizeof(uint64_t));
  if (size != 0) std::memcpy(&key[start], bytes.data(), size);
}

// Each value's kind comes first, and each length before its items, so no two calls read the same.
void AddToKey(const gw_value& value, PreparedOp::Key& key);

[[gnu::noinline]] void AddOtherToKey(const gw_value& value, PreparedOp::Key& key) {
  key.push_back(value.kind);
  switch (value.kind) {
    case GW_VALUE_BOOL:
    case GW_VALUE_INT:
      return key.push_back(value.as.integer);
    case GW_VALUE_FLOAT:
      return key.push_back(std::bit_cast<uint64_t>(value.as.real));
    case GW_VALUE_COMPLEX:
      for (const double part : value.as.complex_parts) key.push_back(std::bit_cast<uint64_t>(part));
      return;
    case GW_VALUE_DTYPE:
      return key.push_back(std::bit_cast<uint32_t>(value.as.dtype));
    case GW_VALUE_DEVICE:
      return key.push_back(std::bit_cast<uint64_t>(value.as.device));
    case GW_VALUE_STRING:
      return AddToKey({value.as.string.data, value.as.string.size}, key);
    case GW_VALUE_LIST:
      key.push_back(value.as.list.size);
      for (size_t i = 0; i < value.as.list.size && key.size() <= kMaxKeyWords; ++i)
        AddToKey(value.as.list.items[i], key);
      return;
    default:
      return;
  }
}

void AddToKey(const gw_value& value, PreparedOp::Key& key) {
  if (value.kind != GW_VALUE_TENSOR) return AddOtherToKey(value, key);
  key.push_back(uint64_t{std::bit_cast<uint32_t>(value.as.tensor.dtype)} << 32 |
                value.as.tensor.form << 8 | GW_VALUE_TENSOR);
}

}  // namespace

[[gnu::noinline]] PreparedOp::~PreparedOp() {
  if (prepared != nullptr && !plugin->inherited())
    plugin->table().release_prepared(plugin->legacy(), prepared);
}

[[gnu::flatten, gnu::noinline]] std::unique_ptr<PreparedOp> PreparedOps::Take(
    const Ref<Plugin>& plugin, const gw_call& call) {
  constexpr uint64_t kNamed = 0xff;  // no value's kind
  PreparedOp::Key key = {std::bit_cast<uint64_t>(call.device)};
  for (size_t i = 0; i < call.num_args - num_fixed_; ++i) {
    if (call.names[i] != nullptr) {
      key.push_back(kNamed);
      AddToKey(call.names[i], key);
    }
    AddToKey(call.args[i], key);
  }
  std::unique_ptr<PreparedOp> newest(newest_.exchange(nullptr));
  if (newest != nullptr && newest->key == key) [[likely]] {
    return newest;
  }
  if (newest != nullptr) Shelve(std::move(newest));
  return TakeOlder(plugin, key);
}

[[gnu::noinline]] void PreparedOps::Return(std::unique_ptr<PreparedOp> op) {
  if (op->key.empty()) return;
  op.reset(newest_.exchange(op.release()));
  if (op != nullptr) Shelve(std::move(op));
}

[[gnu::noinline]] std::unique_ptr<PreparedOp> PreparedOps::TakeOlder(const Ref<Plugin>& plugin,
                                                                     PreparedOp::Key& key) {
  if (key.size() > kMaxKeyWords) key.clear();
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(older_.rbegin(), older_.rend(),
                                  [&](const auto& each) { return each->key == key; });
  if (found == older_.rend()) return std::make_unique<PreparedOp>(plugin, std::move(key));
  std::unique_ptr<PreparedOp> op = std::move(*found);
  older_.erase(std::next(found).base());
  return op;
}

[[gnu::noinline]] void PreparedOps::Shelve(std::unique_ptr<PreparedOp> op) {
  std::unique_ptr<PreparedOp> oldest;  // dropped after the lock
  const std::lock_guard lock(mutex_);
  older_.push_back(std::move(op));
  if (older_.size() < kMostKept) return;
  oldest = std::move(older_.front());
  older_.erase(older_.begin());
}

}  // namespace gangway::internal
