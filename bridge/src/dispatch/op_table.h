// What a runtime knows of each op name. Looking up a known name takes no lock.
#ifndef GANGWAY_BRIDGE_SRC_DISPATCH_OP_TABLE_H_
#define GANGWAY_BRIDGE_SRC_DISPATCH_OP_TABLE_H_

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "bridge/src/handlers/handler.h"
#include "registry/internal/published_map.h"

namespace gangway::internal {

// How an op runs, until a kernel or a plugin is added for it. Lives as long as the table.
struct Chains {
  // The arguments that a call writes, for an op whose plugin says that its names alone decide.
  struct Signature {
    size_t num_args;
    std::vector<std::string> names;
    ArgumentSet written;
    const Signature* older;
  };

  std::array<const NativeKernel*, 2> kernels{};  // for the host, then for GPUs
  const LegacyOp* legacy = nullptr;
  std::array<Handler::Pointer, 2> owned;
  std::array<const Handler*, 2> first{};
  bool may_write = false;
  bool only_falls_back = false;  // no handler comes before the plugin's
  mutable std::atomic<const Signature*> newest_signature{nullptr};
};

struct Op {
  Op(std::string_view name, OpCounters& counters) : key(name), counters(counters) {}

  const std::string key;
  OpCounters& counters;
  std::atomic<const Chains*> chains{nullptr};
  mutable PreparedOps prepared;  // for calls by name
};

class OpTable {
 public:
  explicit OpTable(Services& services) : services_(services) {}

  absl::Status AddPlugin(const Ref<Plugin>& plugin);
  absl::StatusOr<const NativeKernel*> AddKernel(std::string_view name, Kernel kernel,
                                                const KernelOptions& options);

  absl::StatusOr<const Op*> Find(std::string_view name) {
    const Op* op = ops_.Find(name);
    return op != nullptr ? op : Resolve(name);
  }
  // Null unless Find has found it before.
  const Op* FindKnown(std::string_view name) const { return ops_.Find(name); }
  // Keeps what `call` writes, for the next with its signature.
  void Remember(const Chains& chains, const Call& call);
  std::vector<OpInfo> List();

 private:
  absl::StatusOr<const Op*> Resolve(std::string_view name);
  // Why no plugin has an op of this name.
  absl::Status ExplainMissing(std::string_view name);

  // These need the lock.
  Op& Add(std::string_view name, const LegacyOp* legacy);
  void Link(Op& op, const std::array<const NativeKernel*, 2>& kernels, const LegacyOp* legacy);
  Handler::Pointer Fallbacks(std::string_view name, const LegacyOp* legacy);
  const LoadedPlugin* OwnerOf(std::string_view name) const;
  absl::StatusOr<const LegacyOp*> Ask(std::string_view name);
  // Those of the table's own ops and of all that the plugins list, unsorted and with repeats.
  std::vector<std::string> AllNames();

  Services& services_;
  std::mutex mutex_;
  std::deque<NativeKernel> kernels_;
  std::deque<LegacyOp> legacy_ops_;
  std::deque<Chains> chains_;
  std::deque<Chains::Signature> signatures_;
  PublishedMap<Op> ops_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_DISPATCH_OP_TABLE_H_
