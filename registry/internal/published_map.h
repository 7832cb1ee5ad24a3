// A grow-only hash table whose lookups take no lock and write no shared memory.
#ifndef GANGWAY_REGISTRY_INTERNAL_PUBLISHED_MAP_H_
#define GANGWAY_REGISTRY_INTERNAL_PUBLISHED_MAP_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <deque>
#include <string_view>
#include <utility>

#include "absl/hash/hash.h"

namespace gangway::internal {

// `Entry` has a `key` member that never changes. The caller serialises all but Find.
template <typename Entry>
class PublishedMap {
 public:
  template <typename Key>
  Entry* Find(const Key& key) const {
    const size_t hash = HashOf(key);
    Node* node = buckets_[hash % kNumBuckets].load(std::memory_order_acquire);
    while (node != nullptr && (node->hash != hash || node->entry.key != key)) node = node->next;
    return node != nullptr ? &node->entry : nullptr;
  }

  // Builds an entry in place, for a key that is not there. Calls `finish(Entry&)` before anyone can
  // find it.
  template <typename Finish, typename... Args>
  Entry& Add(Finish finish, Args&&... args) {
    Node& node = nodes_.emplace_back(std::forward<Args>(args)...);
    finish(node.entry);
    std::atomic<Node*>& bucket = buckets_[node.hash % kNumBuckets];
    node.next = bucket.load(std::memory_order_relaxed);
    bucket.store(&node, std::memory_order_release);
    return node.entry;
  }

  template <typename Visitor>
  void ForEach(Visitor visit) {
    for (Node& node : nodes_) visit(node.entry);
  }

 private:
  static constexpr size_t kNumBuckets = 1024;

  static size_t HashOf(std::string_view key) { return absl::HashOf(key); }
  static size_t HashOf(const auto& key)
    requires requires { key.Hash(); }
  {
    return key.Hash();
  }

  struct Node {
    template <typename... Args>
    explicit Node(Args&&... args) : entry(std::forward<Args>(args)...), hash(HashOf(entry.key)) {}

    Entry entry;
    size_t hash;
    Node* next = nullptr;
  };

  std::array<std::atomic<Node*>, kNumBuckets> buckets_{};
  std::deque<Node> nodes_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_PUBLISHED_MAP_H_
