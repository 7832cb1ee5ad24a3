// What a runtime knows of each op name. Looking up a known name takes no lock.
#ifndef GANGWAY_BRIDGE_SRC_DISPATCH_OP_TABLE_H_
#define GANGWAY_BRIDGE_SRC_DISPATCH_OP_TABLE_H_

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "bridge/src/handlers/handler.h"
#include "registry/internal/published_map.h"

namespace gangway::internal {

struct Core;
class Interceptor;

// "aten::relu" for "aten::relu.default", which is the only second name that an op can have.
std::string_view CanonicalName(std::string_view name);

// How an op runs, until a kernel or a plugin is added for it. Lives as long as the table.
struct Chains {
  // The arguments that a call writes, for an op whose plugin says that its names alone decide.
  struct Signature {
    size_t num_args;
    std::vector<std::string> names;
    ArgumentSet written;
    const Signature* older;
  };

  // Each of these is by the number of a kind of device. There is one for the host, one for GPUs,
  // and a last one with no kernel, which serves all the kinds that come after it.
  template <typename T>
  using ByKind = absl::InlinedVector<T, 3>;
  using Kernels = ByKind<const NativeKernel*>;

  absl::Span<const Handler* const> For(const Call& call) const {
    return call.needs_rewriting() ? rewriting : first;
  }
  const NativeKernel* KernelFor(uint32_t kind) const {
    return kind < kernels.size() ? kernels[kind] : nullptr;
  }

  Kernels kernels;
  const LegacyOp* legacy = nullptr;
  ByKind<Handler::Pointer> owned;
  ByKind<const Handler*> first;
  ByKind<const Handler*> rewriting;  // these come before the first
  bool may_write = false;
  bool needs_arguments = false;       // some handler looks at the tensors, even with no capture
  bool reaches_users_kernel = false;  // or may, through its parts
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
  struct NewKernel {
    // Of the kind that it is for.
    Device device() const {
      if (!options.device.empty()) return Device::Of(options.device);
      return options.on_gpu ? Device::Gpu(0) : Device::Cpu();
    }

    std::string op;
    Kernel function;
    KernelOptions options;
    bool is_builtin = false;
  };

  explicit OpTable(Core& core) : core_(core) {}

  absl::Status AddPlugin(const Ref<Plugin>& plugin);
  // Adds all or none. Once they are known to be good, `with_them` may still refuse them.
  absl::Status AddKernels(
      std::vector<NewKernel> added,
      absl::FunctionRef<absl::Status()> with_them = [] { return absl::OkStatus(); });
  // From now on each op has the handler that saves calls.
  void PrepareToCapture();

  absl::StatusOr<const Op*> Find(std::string_view name) {
    const Op* op = ops_.Find(name);
    return op != nullptr ? op : Resolve(name);
  }
  // Null unless Find has found it before.
  const Op* FindKnown(std::string_view name) const { return ops_.Find(CanonicalName(name)); }
  // Keeps what `call` writes, for the next with its signature.
  void Remember(const Chains& chains, const Call& call);
  std::vector<OpInfo> List();

 private:
  absl::StatusOr<const Op*> Resolve(std::string_view name);
  absl::Status ExplainMissing(std::string_view name);

  // These need the lock.
  absl::Status WhyMissing(std::string_view name, const Plugin* owner,
                          std::vector<std::string> names) const;
  absl::Status CheckName(const Plugin& plugin, std::string_view name) const;
  absl::Status CheckKernel(const NewKernel& kernel);
  Op& Add(std::string_view name, const LegacyOp* legacy);
  void Link(Op& op, Chains::Kernels kernels, const LegacyOp* legacy);
  void LinkAgain(absl::FunctionRef<bool(const Chains&)> which);
  Handler::Pointer Fallbacks(std::string_view name, const LegacyOp* legacy, Device like);
  // Null unless the op is to be taken apart, so that its parts can reach the user's kernels.
  std::shared_ptr<Interceptor> InterceptorFor(std::string_view name, const LegacyOp* legacy);
  bool MayFallBack(std::string_view name) const;
  const LoadedPlugin* OwnerOf(std::string_view name) const;
  absl::StatusOr<const LegacyOp*> Ask(std::string_view name);
  // Those of the table's own ops and of all that the plugins list, unsorted and with repeats.
  std::vector<std::string> AllNames();

  Core& core_;
  std::mutex mutex_;
  bool captures_ = false;
  std::set<const LoadedPlugin*> with_users_kernels_;
  std::map<std::pair<const LoadedPlugin*, bool>, std::shared_ptr<Interceptor>> interceptors_;
  std::deque<NativeKernel> kernels_;
  std::deque<LegacyOp> legacy_ops_;
  std::deque<Chains> chains_;
  std::deque<Chains::Signature> signatures_;
  PublishedMap<Op> ops_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_DISPATCH_OP_TABLE_H_
