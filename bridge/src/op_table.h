// A runtime's plugins, and what it knows of each op name. Looking up a known name takes no lock.
#ifndef GANGWAY_BRIDGE_SRC_OP_TABLE_H_
#define GANGWAY_BRIDGE_SRC_OP_TABLE_H_

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "host_runtime/src/elementwise.h"
#include "loaded_plugin.h"
#include "registry/src/published_map.h"

namespace gangway::internal {

// Learns whether an op is quick enough to run on the thread that issues it.
class Pace {
 public:
  bool quick() const {
    return slow_runs_.load(std::memory_order_relaxed) < kSlow &&
           !grows_.load(std::memory_order_relaxed);
  }
  // For an op that has returned more bytes than it was given. Small inputs say nothing of how long
  // such an op takes, as with tf.Range.
  void NoteGrowth() { grows_.store(true, std::memory_order_relaxed); }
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
  std::optional<Arithmetic> builtin;  // set if this is all that it does
  mutable Pace pace;
};

struct LegacyOp {
  Plugin* plugin;
  const gw_op* op;
  uint32_t flags;  // GW_OP_*
  bool allowed;    // by the policy
  Storage* state;  // orders the plugin's stateful ops
  const LoadedPlugin* loaded;
  mutable Pace pace;
};

// What its pointers lead to never changes, and lives as long as the table.
struct Op {
  Op(std::string_view name, OpCounters& counters, const LegacyOp* legacy)
      : key(name), counters(counters), legacy(legacy) {}

  const std::string key;
  OpCounters& counters;
  std::array<std::atomic<const NativeKernel*>, 2> kernels{};  // for the host, then for GPUs
  std::atomic<const LegacyOp*> legacy;
};

class OpTable {
 public:
  OpTable(const Policy& policy, Ledger& ledger) : policy_(policy), ledger_(ledger) {}

  // Calls `add_conversions` unless the plugin clashes with one that is loaded.
  absl::Status AddPlugin(const Ref<Plugin>& plugin,
                         absl::FunctionRef<absl::Status()> add_conversions);
  std::vector<Ref<Plugin>> plugins();
  absl::StatusOr<Ref<Plugin>> FindPlugin(TensorType type);

  // Null if there is none. Takes no lock.
  const LoadedPlugin* FindLoaded(TensorType type) const {
    const LoadedPlugin* loaded = newest_plugin_.load(std::memory_order_acquire);
    while (loaded != nullptr && loaded->plugin->type() != type) loaded = loaded->older;
    return loaded;
  }

  absl::Status AddKernel(std::string_view name, Kernel kernel, const KernelOptions& options,
                         std::optional<Arithmetic> builtin = std::nullopt);

  absl::StatusOr<const Op*> Find(std::string_view name) {
    const Op* op = ops_.Find(name);
    return op != nullptr ? op : Resolve(name);
  }
  // Why no plugin has an op of this name.
  absl::Status ExplainMissing(std::string_view name);
  std::vector<OpInfo> List();

 private:
  absl::StatusOr<const Op*> Resolve(std::string_view name);
  // These need the lock.
  const LoadedPlugin* OwnerOf(std::string_view name) const;
  absl::StatusOr<const LegacyOp*> Ask(std::string_view name);
  // Those of the table's own ops and of all that the plugins list, unsorted and with repeats.
  std::vector<std::string> AllNames();

  const Policy& policy_;
  Ledger& ledger_;
  std::mutex mutex_;
  std::deque<LoadedPlugin> plugins_;
  std::atomic<const LoadedPlugin*> newest_plugin_{nullptr};
  std::deque<NativeKernel> kernels_;
  std::deque<LegacyOp> legacy_ops_;
  PublishedMap<Op> ops_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_OP_TABLE_H_
