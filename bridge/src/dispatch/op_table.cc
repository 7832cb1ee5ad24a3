#include "op_table.h"

#include <algorithm>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "llvm/ADT/StringRef.h"

namespace gangway::internal {
namespace {

// Up to three of `names` that are a slip away from `name`, or are its overloads.
std::string Suggest(std::string_view name, std::vector<std::string> names) {
  const unsigned limit = std::clamp<size_t>(name.size() / 4, 1, 4);
  std::vector<std::pair<unsigned, std::string>> near;
  const std::string lower = llvm::StringRef(name).lower();
  for (std::string& other : names) {
    unsigned distance = llvm::StringRef(llvm::StringRef(other).lower())
                            .edit_distance(lower, /*AllowReplacements=*/true, limit);
    if (other.starts_with(Cat(name, "."))) distance = 0;
    if (other.ends_with(name) && !name.empty()) distance = std::min(distance, limit);
    if (distance <= limit) near.emplace_back(distance, std::move(other));
  }
  std::ranges::sort(near);
  near.erase(std::unique(near.begin(), near.end()), near.end());
  if (near.empty()) return "";
  near.resize(std::min<size_t>(near.size(), 3));
  const auto name_of = [](std::string* text, const auto& entry) { *text += entry.second; };
  return Cat(" Did you mean ", absl::StrJoin(near, " or ", name_of), "?");
}

std::string Because(const absl::Status& cause) {
  return cause.message().empty() ? "" : Cat(" (", cause.message(), ")");
}

std::string WhyNotNative(const Invocation& invocation) {
  if (invocation.kernel_declined.ok())
    return Cat("it has no native kernel for ", invocation.device);
  return "its native kernel declined it" + Because(invocation.kernel_declined);
}

absl::Status FallbackForbidden(const Invocation& invocation) {
  return FailedPrecondition(
      WhyNotNative(invocation),
      ", and the policy forbids its fallback. Add a kernel, or add it to Policy::fallback_ops.");
}

absl::Status HostForbidden(const Invocation& invocation) {
  return FailedPrecondition(invocation.call.legacy->plugin().type().name(),
                            " has no kernel for it on ", invocation.device,
                            Because(invocation.device_declined),
                            ", and the policy forbids running it on the host. Add a kernel, or set "
                            "Policy::allow_host_placement.");
}

}  // namespace

absl::Status OpTable::AddPlugin(const Ref<Plugin>& plugin) {
  const std::lock_guard lock(mutex_);
  GW_RETURN_IF_ERROR(services_.plugins.Add(plugin, services_.registry));
  ops_.ForEach([&](Op& op) {
    const Chains& chains = *op.chains.load();
    if (chains.legacy != nullptr) return;
    if (const auto legacy = Ask(op.key); legacy.ok()) Link(op, chains.kernels, *legacy);
  });
  return absl::OkStatus();
}

absl::StatusOr<const NativeKernel*> OpTable::AddKernel(std::string_view name, Kernel kernel,
                                                       const KernelOptions& options) {
  if (name.empty() || !kernel) return InvalidArgument("a kernel needs an op's name and a function");
  const std::lock_guard lock(mutex_);
  Op* op = ops_.Find(name);
  if (op == nullptr) op = &Add(name, Ask(name).value_or(nullptr));
  const Chains& chains = *op->chains.load();
  std::array<const NativeKernel*, 2> kernels = chains.kernels;
  if (kernels[options.on_gpu] != nullptr && !options.replace) {
    return absl::AlreadyExistsError(Cat(name, " has a kernel for ",
                                        options.on_gpu ? "GPUs" : "the host",
                                        " already. Set KernelOptions::replace to take its place."));
  }
  kernels[options.on_gpu] = &kernels_.emplace_back(std::move(kernel), options.writes);
  Link(*op, kernels, chains.legacy);
  return kernels[options.on_gpu];
}

void OpTable::Remember(const Chains& chains, const Call& call) {
  constexpr int kMostSignatures = 16;
  const std::lock_guard lock(mutex_);
  const Chains::Signature* newest = chains.newest_signature.load();
  int count = 0;
  for (const Chains::Signature* each = newest; each != nullptr; each = each->older) ++count;
  if (count == kMostSignatures) return;
  std::vector<std::string> names;
  std::ranges::transform(call.attrs, std::back_inserter(names), &Attr::name);
  chains.newest_signature.store(
      &signatures_.emplace_back(call.args.size(), std::move(names), call.written, newest));
}

// Only ops that exist get an entry, which keeps the table and the ledger bounded.
[[gnu::cold, gnu::noinline]] absl::StatusOr<const Op*> OpTable::Resolve(std::string_view name) {
  {
    const std::lock_guard lock(mutex_);
    if (const Op* op = ops_.Find(name)) return op;
    const absl::StatusOr<const LegacyOp*> legacy = Ask(name);
    if (legacy.ok()) return &Add(name, *legacy);
    if (!absl::IsNotFound(legacy.status())) return legacy.status();
  }
  return ExplainMissing(name);
}

Op& OpTable::Add(std::string_view name, const LegacyOp* legacy) {
  // Other threads can find it as soon as it is in the table.
  return ops_.Add([&](Op& op) { Link(op, {}, legacy); }, name, services_.host.ledger->Op(name));
}

void OpTable::Link(Op& op, const std::array<const NativeKernel*, 2>& kernels,
                   const LegacyOp* legacy) {
  Chains& chains = chains_.emplace_back();
  chains.kernels = kernels;
  chains.legacy = legacy;
  chains.may_write = legacy != nullptr && (legacy->flags & GW_OP_WRITES) != 0;
  chains.only_falls_back = kernels[0] == nullptr && kernels[1] == nullptr && !services_.tracer;
  for (size_t i = 0; i < kernels.size(); ++i) {
    Handler::Pointer& chain = chains.owned[i] = Fallbacks(op.key, legacy);
    if (kernels[i] != nullptr) chain = WithKernel(*kernels[i], std::move(chain));
    if (services_.tracer) chain = Traced(std::move(chain));
    chains.first[i] = chain.get();
    chains.may_write |= kernels[i] != nullptr && !kernels[i]->writes.empty();
  }
  op.chains.store(&chains, std::memory_order_release);
}

Handler::Pointer OpTable::Fallbacks(std::string_view name, const LegacyOp* legacy) {
  const Policy& policy = services_.policy;
  if (legacy == nullptr) {
    return Refusal([this](const Invocation& invocation) {
      return Annotate(ExplainMissing(invocation.call.name), WhyNotNative(invocation),
                      ", and it cannot fall back");
    });
  }
  if (policy.fallback_ops && !policy.fallback_ops->contains(name))
    return Refusal(FallbackForbidden);
  return FallbackOnDevice(
      *legacy, policy.allow_host_placement ? FallbackOnHost(*legacy) : Refusal(HostForbidden));
}

const LoadedPlugin* OpTable::OwnerOf(std::string_view name) const {
  const LoadedPlugin* owner = nullptr;
  for (const LoadedPlugin* loaded : services_.plugins.All()) {
    const std::string_view prefix = loaded->plugin->op_prefix();
    if (!name.starts_with(prefix)) continue;
    if (owner == nullptr || prefix.size() > owner->plugin->op_prefix().size()) owner = loaded;
  }
  if (owner != nullptr) return owner;
  for (const LoadedPlugin* loaded : services_.plugins.All()) {
    const auto owns = loaded->plugin->table().owns_op;
    if (owns != nullptr && owns(std::string(name).c_str()) != 0) return loaded;
  }
  return nullptr;
}

absl::StatusOr<const LegacyOp*> OpTable::Ask(std::string_view name) {
  const LoadedPlugin* owner = OwnerOf(name);
  if (owner == nullptr || name.find('\0') != std::string_view::npos) return absl::NotFoundError("");
  const gw_op* op = nullptr;
  uint32_t flags = 0;
  GW_RETURN_IF_ERROR(
      owner->plugin->Call(&gw_plugin::find_op, std::string(name).c_str(), &op, &flags));
  if ((flags & GW_OP_WRITES) != 0 && owner->plugin->table().effects == nullptr) {
    return absl::InternalError("its plugin says that it writes, but has no `effects` to say what");
  }
  return &legacy_ops_.emplace_back(owner, op, flags);
}

std::vector<std::string> OpTable::AllNames() {
  std::vector<std::string> names;
  ops_.ForEach([&](const Op& op) { names.push_back(op.key); });
  for (const LoadedPlugin* loaded : services_.plugins.All()) {
    const Plugin& lister = *loaded->plugin;
    std::ranges::move(
        CollectBytes([&](gw_bytes_sink* sink) { lister.table().list_ops(lister.legacy(), sink); }),
        std::back_inserter(names));
  }
  return names;
}

// Adds no op to the table or the ledger.
[[gnu::cold]] std::vector<OpInfo> OpTable::List() {
  const std::lock_guard lock(mutex_);
  const std::vector<std::string> names = AllNames();
  std::vector<OpInfo> listed;
  for (const std::string& name : std::set(names.begin(), names.end())) {
    OpInfo& info = listed.emplace_back(name);
    if (const Op* op = ops_.Find(std::string_view(name))) {
      info.native_on_host = op->chains.load()->kernels[0] != nullptr;
      info.native_on_gpu = op->chains.load()->kernels[1] != nullptr;
    }
    const LoadedPlugin* owner = OwnerOf(name);
    if (owner == nullptr) {
      info.fallback = absl::NotFoundError("no loaded plugin owns it");
      continue;
    }
    info.plugin = owner->plugin->type().name();
    const gw_op* op = nullptr;
    uint32_t flags = 0;
    info.fallback = owner->plugin->Call(&gw_plugin::find_op, name.c_str(), &op, &flags);
    if (services_.policy.fallback_ops && !services_.policy.fallback_ops->contains(name)) {
      info.fallback.Update(FailedPrecondition("it is not in Policy::fallback_ops"));
    }
  }
  return listed;
}

absl::Status OpTable::ExplainMissing(std::string_view name) {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> names = AllNames();
  std::erase(names, name);
  std::vector<std::string_view> prefixes;
  for (const LoadedPlugin* loaded : services_.plugins.All())
    prefixes.push_back(loaded->plugin->op_prefix());
  const LoadedPlugin* owner = OwnerOf(name);
  const std::string cause =
      owner != nullptr
          ? Cat(owner->plugin->type().name(), " has no op ", absl::Utf8SafeCEscape(ToAbseil(name)),
                ".")
          : Cat("no plugin owns the op ", absl::Utf8SafeCEscape(ToAbseil(name)),
                ". Load one with Runtime::LoadPlugin (",
                prefixes.empty() ? "none is loaded" : "loaded prefixes: ", Join(prefixes, " "),
                ").");
  return absl::NotFoundError(cause + Suggest(name, std::move(names)));
}

}  // namespace gangway::internal
