#include "op_table.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "bridge/src/checks/verify.h"
#include "core.h"
#include "interceptor.h"
#include "llvm/ADT/StringRef.h"

namespace gangway::internal {
namespace {

// A few of `names` that are a slip away from `name`, or are its overloads.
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
  // All of an op's overloads, since any may be the one.
  const size_t overloads = std::ranges::count(near, 0U, &std::pair<unsigned, std::string>::first);
  near.resize(std::min(near.size(), std::clamp<size_t>(overloads, 3, 12)));
  const auto name_of = [](std::string* text, const auto& entry) { *text += entry.second; };
  return Cat(" Did you mean ", absl::StrJoin(near, " or ", name_of), "?");
}

std::string Because(const absl::Status& cause) {
  const std::string_view why = ReasonForDeclining(cause).value_or(MessageOf(cause));
  return why.empty() ? "" : Cat(" (", why, ")");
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

std::vector<std::string> NamesIn(const Plugin& plugin) {
  return CollectBytes([&](gw_bytes_sink* sink) { plugin.table().list_ops(plugin.legacy(), sink); });
}

// For devices of that one's kind. `refusal` takes the place of the host, unless it is null.
Handler::Pointer InPlugin(const LegacyOp& op, Device like, const Handler::Pointer& refusal) {
  if (like.is_added()) return refusal ? refusal : OnHostViews(FallbackOnHost(op));
  return FallbackOnDevice(op, refusal ? refusal : FallbackOnHost(op));
}

bool IsPattern(std::string_view name) { return name.find_first_of("*?[") != std::string::npos; }

}  // namespace

std::string_view CanonicalName(std::string_view name) {
  for (const std::string_view suffix : {".default", "."}) {
    if (name.ends_with(suffix) && Contains(name, "::"))
      return name.substr(0, name.size() - suffix.size());
  }
  return name;
}

absl::Status OpTable::AddPlugin(const Ref<Plugin>& plugin) {
  const std::lock_guard lock(mutex_);
  absl::Status named;
  ops_.ForEach([&](const Op& op) {
    const Chains& chains = *op.chains.load();
    if (chains.reaches_users_kernel && chains.legacy == nullptr)
      named.Update(Annotate(CheckName(*plugin, op.key), "a kernel has been added for ", op.key));
  });
  for (const std::string& name : core_.forced_to_fall_back) {
    if (!IsPattern(name))
      named.Update(Annotate(CheckName(*plugin, name), "force_fallback has ", name));
  }
  GW_RETURN_IF_ERROR(named);
  GW_RETURN_IF_ERROR(core_.plugins.Add(plugin, core_.registry));
  ops_.ForEach([&](const Op& op) {
    if (op.chains.load()->reaches_users_kernel) with_users_kernels_.insert(OwnerOf(op.key));
  });
  ops_.ForEach([&](Op& op) {
    const Chains& chains = *op.chains.load();
    if (chains.legacy != nullptr) return;
    if (const auto legacy = Ask(op.key); legacy.ok()) Link(op, chains.kernels, *legacy);
  });
  return absl::OkStatus();
}

// Any other name may be that of an op of the user's own, or of one that an extension will define.
absl::Status OpTable::CheckName(const Plugin& plugin, std::string_view name) const {
  const LoadedPlugin* owner = OwnerOf(name);
  if (!name.starts_with(plugin.op_prefix()) ||
      (owner != nullptr && name.starts_with(owner->plugin->op_prefix()) &&
       owner->plugin->op_prefix().size() > plugin.op_prefix().size())) {
    return absl::OkStatus();
  }
  const gw_op* op = nullptr;
  uint32_t flags = 0;
  const bool lacks =
      absl::IsNotFound(plugin.Call(&gw_plugin::find_op, std::string(name).c_str(), &op, &flags));
  return lacks ? WhyMissing(name, &plugin, NamesIn(plugin)) : absl::OkStatus();
}

absl::Status OpTable::CheckKernel(const NewKernel& kernel) {
  if (kernel.op.empty() || kernel.op.find('\0') != std::string::npos || !kernel.function)
    return InvalidArgument("a kernel needs an op's name and a function");
  if (const LoadedPlugin* owner = OwnerOf(kernel.op))
    GW_RETURN_IF_ERROR(Annotate(CheckName(*owner->plugin, kernel.op), "cannot add a kernel"));
  const Device device = kernel.device();
  if (kernel.options.on_gpu && !device.is_gpu())
    return InvalidArgument("the kernel for ", kernel.op, " is both on_gpu and for ", device.kind());
  const Op* op = ops_.Find(std::string_view(kernel.op));
  const NativeKernel* old =
      op != nullptr ? op->chains.load()->KernelFor(device.kind_number()) : nullptr;
  if (old == nullptr || old->is_builtin || kernel.options.replace) return absl::OkStatus();
  return absl::AlreadyExistsError(
      Cat(kernel.op, " has a kernel for ",
          device.is_added() ? device.kind() : (device.is_gpu() ? "GPUs" : "the host"),
          " already. Set KernelOptions::replace to take its place."));
}

absl::Status OpTable::AddKernels(std::vector<NewKernel> added,
                                 absl::FunctionRef<absl::Status()> with_them) {
  const std::lock_guard lock(mutex_);
  std::set<std::pair<std::string_view, Device>> distinct;
  for (NewKernel& kernel : added) {
    kernel.op = std::string(CanonicalName(kernel.op));
    GW_RETURN_IF_ERROR(CheckKernel(kernel));
    if (!distinct.emplace(kernel.op, kernel.device()).second)
      return absl::AlreadyExistsError(Cat("there are two kernels for ", kernel.op));
  }
  GW_RETURN_IF_ERROR(with_them());
  for (NewKernel& kernel : added) {
    Op* op = ops_.Find(std::string_view(kernel.op));
    if (op == nullptr) op = &Add(kernel.op, Ask(kernel.op).value_or(nullptr));
    const Chains& chains = *op->chains.load();
    Chains::Kernels kernels = chains.kernels;
    const uint32_t kind = kernel.device().kind_number();
    kernels.resize(std::max<size_t>(kernels.size(), kind + 2));
    kernels[kind] = &kernels_.emplace_back(std::move(kernel.function), kernel.options.writes,
                                           kernel.is_builtin);
    if (kernel.is_builtin) kernels_.back().cost.Note(0);  // known to be quick
    Link(*op, kernels, chains.legacy);
    if (kernel.is_builtin || !with_users_kernels_.insert(OwnerOf(kernel.op)).second) continue;
    LinkAgain([](const Chains& each) {
      return each.legacy != nullptr && (each.legacy->flags & GW_OP_COMPOSITE) != 0;
    });
  }
  return absl::OkStatus();
}

void OpTable::PrepareToCapture() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(captures_, true)) LinkAgain([](const Chains& /*each*/) { return true; });
}

void OpTable::LinkAgain(absl::FunctionRef<bool(const Chains&)> which) {
  ops_.ForEach([&](Op& op) {
    const Chains& chains = *op.chains.load();
    if (which(chains)) Link(op, chains.kernels, chains.legacy);
  });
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
  name = CanonicalName(name);
  if (const Op* op = ops_.Find(name)) return op;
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
  return ops_.Add([&](Op& op) { Link(op, Chains::Kernels(3), legacy); }, name,
                  core_.host.ledger->Op(name));
}

[[gnu::cold]] void OpTable::Link(Op& op, Chains::Kernels kernels, const LegacyOp* legacy) {
  Chains& chains = chains_.emplace_back();
  chains.kernels = std::move(kernels);
  chains.legacy = legacy;
  chains.may_write = legacy != nullptr && (legacy->flags & GW_OP_WRITES) != 0;
  chains.needs_arguments = core_.tracer != nullptr;
  const bool forced = std::ranges::any_of(core_.forced_to_fall_back, [&](const std::string& each) {
    return fnmatch(each.c_str(), op.key.c_str(), FNM_NOESCAPE) == 0;
  });
  const std::shared_ptr<Interceptor> parts = forced ? nullptr : InterceptorFor(op.key, legacy);
  for (const NativeKernel* kernel : chains.kernels) {
    const Device like = Device::Numbered(chains.first.size(), 0);
    Handler::Pointer chain = Fallbacks(op.key, legacy, like);
    // No framework has an added device in its plugin, to take the op apart on.
    const bool in_parts = parts && !like.is_added();
    if (in_parts) chain = InParts(parts, chain);
    Handler::Pointer checked;
    if (kernel != nullptr && forced) {
      chain = Declining("force_fallback names it", chain);
    } else if (kernel != nullptr) {
      if (legacy != nullptr && (core_.verifies || captures_))
        checked = Verified(*kernel, InPlugin(*legacy, like, nullptr), chain);
      chain = checked && core_.verifies ? checked : WithKernel(*kernel, chain);
      chains.needs_arguments = true;
    }
    // Its parts are counted and saved instead.
    if (kernel != nullptr || !in_parts) {
      if (captures_) chain = core_.capture.Saving(checked ? checked : chain, chain);
      chain = Tallied(chain);
    }
    if (core_.tracer) chain = Traced(chain);
    chains.first.push_back(chain.get());
    chains.owned.push_back(WithDestinations(legacy != nullptr && !in_parts && !like.is_added(),
                                            WithNumbersAsTensors(chain)));
    chains.rewriting.push_back(chains.owned.back().get());
    chains.may_write |= kernel != nullptr && !kernel->writes.empty();
    chains.reaches_users_kernel |= parts || (kernel != nullptr && !kernel->is_builtin);
  }
  op.chains.store(&chains, std::memory_order_release);
}

bool OpTable::MayFallBack(std::string_view name) const {
  return !core_.policy.fallback_ops || core_.policy.fallback_ops->contains(name);
}

Handler::Pointer OpTable::Fallbacks(std::string_view name, const LegacyOp* legacy, Device like) {
  if (legacy == nullptr) {
    return Refusal([this](const Invocation& invocation) {
      return Annotate(ExplainMissing(invocation.call.name), WhyNotNative(invocation),
                      ", and it cannot fall back");
    });
  }
  Handler::Pointer chain =
      InPlugin(*legacy, like, core_.policy.allow_host_placement ? nullptr : Refusal(HostForbidden));
  return MayFallBack(name) ? chain : Forbidden(FallbackForbidden, chain);
}

std::shared_ptr<Interceptor> OpTable::InterceptorFor(std::string_view name,
                                                     const LegacyOp* legacy) {
  if (legacy == nullptr || (legacy->flags & GW_OP_COMPOSITE) == 0 ||
      !with_users_kernels_.contains(legacy->loaded)) {
    return nullptr;
  }
  // The parts of an op that may fall back may do so too. If another extension is in the way, the op
  // falls back whole, as the report will show.
  const bool may_fall_back = MayFallBack(name);
  const auto [known, is_new] = interceptors_.try_emplace({legacy->loaded, may_fall_back});
  if (is_new) {
    known->second = Interceptor::Create(core_, legacy->plugin(), {.may_fall_back = may_fall_back})
                        .value_or(nullptr);
  }
  return known->second;
}

const LoadedPlugin* OpTable::OwnerOf(std::string_view name) const {
  const LoadedPlugin* owner = nullptr;
  for (const LoadedPlugin* loaded : core_.plugins.All()) {
    const std::string_view prefix = loaded->plugin->op_prefix();
    if (!name.starts_with(prefix)) continue;
    if (owner == nullptr || prefix.size() > owner->plugin->op_prefix().size()) owner = loaded;
  }
  if (owner != nullptr) return owner;
  for (const LoadedPlugin* loaded : core_.plugins.All()) {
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
  GW_ASSIGN_OR_RETURN(auto schema, Schema::Of(*owner->plugin, op));
  return &legacy_ops_.emplace_back(owner, op, flags, std::move(schema));
}

std::vector<std::string> OpTable::AllNames() {
  std::vector<std::string> names;
  ops_.ForEach([&](const Op& op) { names.push_back(op.key); });
  for (const LoadedPlugin* loaded : core_.plugins.All())
    std::ranges::move(NamesIn(*loaded->plugin), std::back_inserter(names));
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
      const Chains::Kernels& kernels = op->chains.load()->kernels;
      info.native_on_host = kernels[Device::kHost] != nullptr;
      info.native_on_gpu = kernels[Device::kGpu] != nullptr;
      for (uint32_t kind = Device::kGpu + 1; kind < kernels.size(); ++kind) {
        if (kernels[kind] != nullptr)
          info.native_on_added.emplace_back(Device::Numbered(kind, 0).kind());
      }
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
    if (!MayFallBack(name))
      info.fallback.Update(FailedPrecondition("it is not in Policy::fallback_ops"));
  }
  return listed;
}

absl::Status OpTable::ExplainMissing(std::string_view name) {
  const std::lock_guard lock(mutex_);
  const LoadedPlugin* owner = OwnerOf(name);
  return WhyMissing(name, owner != nullptr ? owner->plugin.get() : nullptr, AllNames());
}

// `names` are those to suggest.
absl::Status OpTable::WhyMissing(std::string_view name, const Plugin* owner,
                                 std::vector<std::string> names) const {
  std::erase(names, name);
  std::vector<std::string_view> prefixes;
  for (const LoadedPlugin* loaded : core_.plugins.All())
    prefixes.push_back(loaded->plugin->op_prefix());
  const std::string cause =
      owner != nullptr
          ? Cat(owner->type().name(), " has no op ", absl::Utf8SafeCEscape(ToAbseil(name)), ".")
          : Cat("no plugin owns the op ", absl::Utf8SafeCEscape(ToAbseil(name)),
                ". Load one with Runtime::LoadPlugin (",
                prefixes.empty() ? "none is loaded" : "loaded prefixes: ", Join(prefixes, " "),
                ").");
  return absl::NotFoundError(cause + Suggest(name, std::move(names)));
}

}  // namespace gangway::internal
