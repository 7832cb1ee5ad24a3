// Finds things by the range of addresses that they cover. Not thread-safe.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_ADDRESS_INDEX_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_ADDRESS_INDEX_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>

namespace gangway::internal {

struct AddressRange {
  AddressRange(const void* data, size_t size)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + size) {}

  bool Contains(AddressRange other) const { return begin <= other.begin && other.end <= end; }
  bool Overlaps(AddressRange other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  uintptr_t begin;
  uintptr_t end;
};

// An interval tree, balanced as a treap. A search costs the logarithm of its size for each entry
// that it finds, however long or tangled the others are.
template <typename T>
class AddressIndex {
  struct Node;
  using Tree = std::unique_ptr<Node>;

 public:
  using Position = const Node*;

  // The range must not be empty for ForEachInCover.
  Position Add(AddressRange range, T item) {
    Tree node(new Node{range, std::move(item), ++added_, range.end});
    const Position position = node.get();
    auto [before, after] = Split(std::move(root_), *position);
    root_ = Join(Join(std::move(before), std::move(node)), std::move(after));
    return position;
  }

  [[gnu::noinline]] void Remove(Position position) { Erase(root_, *position); }

  // Calls `visit(AddressRange, const T&)` for each entry that overlaps `range`, until that returns
  // false.
  template <typename Visitor>
  void ForEachOverlap(AddressRange range, Visitor visit) const {
    if (range.begin != range.end) Search(root_.get(), range.end - 1, range.begin + 1, visit);
  }
  // The same for each that contains `range`.
  template <typename Visitor>
  void ForEachContaining(AddressRange range, Visitor visit) const {
    Search(root_.get(), range.begin, range.end, visit);
  }

  // Calls `visit(const T&)` for a few of the entries that overlap `range`. Each of the others that
  // does overlaps one of those.
  template <typename Visitor>
  void ForEachInCover(AddressRange range, Visitor visit) const {
    for (uintptr_t address = range.begin; address < range.end;) {
      const Node* next = Furthest(address);
      if (next == nullptr || next->range.end <= address) next = FirstAfter(address);
      if (next == nullptr || next->range.begin >= range.end) return;
      if (next->range.begin > address) next = Furthest(next->range.begin);
      visit(next->item);
      address = next->range.end;
    }
  }

 private:
  struct Node {
    auto key() const { return std::pair(range.begin, serial); }
    // A hash stands for a random number.
    uint64_t priority() const {
      const uint64_t spread = serial * 0x9e3779b97f4a7c15;
      return (spread ^ spread >> 32) * 0x9e3779b97f4a7c15;
    }
    void Update() { reach = std::max({range.end, Reach(left), Reach(right)}); }

    const AddressRange range;
    const T item;
    const uint64_t serial;
    uintptr_t reach;  // the highest end in its tree
    Tree left;
    Tree right;
  };

  static uintptr_t Reach(const Tree& tree) { return tree ? tree->reach : 0; }

  // The nodes before `at`, and the rest.
  static std::pair<Tree, Tree> Split(Tree tree, const Node& at) {
    if (!tree) return {};
    Tree other;
    if (tree->key() < at.key()) {
      std::tie(tree->right, other) = Split(std::move(tree->right), at);
      tree->Update();
      return {std::move(tree), std::move(other)};
    }
    std::tie(other, tree->left) = Split(std::move(tree->left), at);
    tree->Update();
    return {std::move(other), std::move(tree)};
  }

  static Tree Join(Tree before, Tree after) {
    if (!before || !after) return before ? std::move(before) : std::move(after);
    if (before->priority() > after->priority()) {
      before->right = Join(std::move(before->right), std::move(after));
      before->Update();
      return before;
    }
    after->left = Join(std::move(before), std::move(after->left));
    after->Update();
    return after;
  }

  static void Erase(Tree& tree, const Node& node) {
    if (tree.get() == &node) {
      tree = Join(std::move(tree->left), std::move(tree->right));
      return;
    }
    Erase(node.key() < tree->key() ? tree->left : tree->right, node);
    tree->Update();
  }

  // Visits those that begin at or before `begin` and end at or after `end`.
  template <typename Visitor>
  static bool Search(const Node* node, uintptr_t begin, uintptr_t end, Visitor& visit) {
    if (node == nullptr || node->reach < end) return true;
    if (!Search(node->left.get(), begin, end, visit)) return false;
    if (node->range.begin > begin) return true;
    return (node->range.end < end || visit(node->range, node->item)) &&
           Search(node->right.get(), begin, end, visit);
  }

  // Of those that begin at or before `address`, the one that ends last.
  const Node* Furthest(uintptr_t address) const {
    uintptr_t end = 0;
    for (const Node* node = root_.get(); node != nullptr;) {
      const bool counts = node->range.begin <= address;
      if (counts) end = std::max({end, node->range.end, Reach(node->left)});
      node = (counts ? node->right : node->left).get();
    }
    for (const Node* node = root_.get(); node != nullptr;) {
      if (node->range.begin <= address && node->range.end == end) return node;
      node = (node->range.begin > address || Reach(node->left) == end ? node->left : node->right)
                 .get();
    }
    return nullptr;
  }

  const Node* FirstAfter(uintptr_t address) const {
    const Node* first = nullptr;
    for (const Node* node = root_.get(); node != nullptr;) {
      if (node->range.begin > address) first = node;
      node = (first == node ? node->left : node->right).get();
    }
    return first;
  }

  Tree root_;
  uint64_t added_ = 0;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_ADDRESS_INDEX_H_
