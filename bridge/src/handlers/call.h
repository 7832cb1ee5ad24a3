// An op as it was issued, with all that has been looked up for it.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_CALL_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_CALL_H_

#include <algorithm>
#include <atomic>
#include <memory>
#include <set>
#include <source_location>

#include "bridge/src/legacy/prepared_ops.h"
#include "bridge/src/legacy/schema.h"
#include "services.h"

namespace gangway::internal {

// Learns whether a handler is quick enough to run on the thread that issues its op.
class CostEstimate {
 public:
  bool quick() const {
    return slow_runs_.load(std::memory_order_relaxed) < kSlow &&
           !grows_.load(std::memory_order_relaxed);
  }
  // For an op that has returned more bytes than it was given. Small inputs say nothing of how long
  // such an op takes, as with tf.Range.
  void NoteGrowth() {
    if (!grows_.load(std::memory_order_relaxed)) grows_.store(true, std::memory_order_relaxed);
  }
  void Note(uint64_t ns) {
    // Handing an op to a worker costs several microseconds, and hides nothing shorter than this.
    constexpr uint64_t kQuickNs = 50'000;
    const int before = slow_runs_.load(std::memory_order_relaxed);
    const int after = ns < kQuickNs ? 0 : std::min(before + 1, kSlow);
    if (after != before) slow_runs_.store(after, std::memory_order_relaxed);
  }

 private:
  static constexpr int kSlow = 2;  // one slow run may be a thread that lost its core

  std::atomic<int> slow_runs_{kSlow};
  std::atomic<bool> grows_{false};
};

struct NativeKernel {
  Kernel function;
  std::vector<size_t> writes;
  bool is_builtin = false;
  mutable CostEstimate cost;
};

// An op in its plugin.
struct LegacyOp {
  Plugin& plugin() const { return *loaded->plugin; }

  const LoadedPlugin* loaded;
  const gw_op* op;
  uint32_t flags;                        // GW_OP_*
  std::unique_ptr<const Schema> schema;  // may be null
  mutable CostEstimate cost;
};

// Some of a call's arguments, by position. Attributes count on from the arguments.
class ArgumentSet {
 public:
  bool empty() const { return first_ == 0 && !rest_; }
  bool Has(size_t argument) const {
    return argument < kBits ? (first_ >> argument & 1) != 0 : rest_ && rest_->contains(argument);
  }
  // Not once it has been copied.
  void Add(size_t argument) {
    if (argument < kBits) return void(first_ |= uint64_t{1} << argument);
    if (!rest_) rest_ = std::make_shared<std::set<size_t>>();
    rest_->insert(argument);
  }

 private:
  static constexpr size_t kBits = 64;

  uint64_t first_ = 0;
  std::shared_ptr<std::set<size_t>> rest_;
};

// Runs a call in place of its plugin, as the framework's own kernel does for an intercepted one.
class Original {
 public:
  // Gives the results unless that is null. Whoever made the call has them in any case.
  virtual absl::Status Run(Values* results) = 0;
  // The call's signature, before it has run, if it has a `signature_hash`.
  virtual std::string Signature(const Schema* /*schema*/) { return ""; }

 protected:
  ~Original() = default;
};

// Borrows everything.
struct Call {
  // Calls `visit(const TensorHandle&, size_t argument)`. Attributes count on from the arguments.
  template <typename Visitor>
  void ForEachTensor(Visitor visit) const {
    for (size_t i = 0; i < args.size() + attrs.size(); ++i) {
      internal::ForEachTensor(argument(i), [&](const TensorHandle& tensor) { visit(tensor, i); });
    }
  }
  const Value& argument(size_t i) const {
    return i < args.size() ? args[i] : attrs[i - args.size()].value;
  }
  bool writes() const { return !written.empty(); }
  bool Writes(size_t argument) const { return written.Has(argument); }
  bool Is(uint32_t flag) const { return legacy != nullptr && (legacy->flags & flag) != 0; }
  bool has_effects() const { return writes() || Is(GW_OP_STATEFUL); }
  // Whether it must be rewritten before an ordinary handler can take it.
  bool needs_rewriting() const { return has_into || has_numbers; }

  absl::Span<const Value> args;
  absl::Span<const Attr> attrs;
  const CallOptions* options;
  std::source_location location;
  bool args_given_up = false;  // the caller will not use them again

  std::string_view name;
  OpCounters* counters = nullptr;
  const LegacyOp* legacy = nullptr;  // null if no plugin has the op
  const Schema* schema = nullptr;    // may be null
  PreparedOps* prepared = nullptr;
  ArgumentSet written;

  const gw_thread_state* thread_state = nullptr;  // null on the thread that issued it
  Original* original = nullptr;
  // Where a kernel may make its results: see kInto. May be null.
  const std::vector<DenseTensor>* destinations = nullptr;
  // See gw_interception.
  uint64_t signature_hash = 0;
  bool tiny = false;
  bool lacks_args = false;
  bool has_into = false;
  bool has_numbers = false;    // for a parameter with GW_PARAMETER_MAKES_TENSOR
  bool wants_results = false;  // of `original`
  bool may_fall_back = false;  // whatever the policy lists
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_CALL_H_
