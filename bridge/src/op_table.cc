#include "op_table.h"

#include <algorithm>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "llvm/ADT/StringRef.h"

namespace gangway::internal {
namespace {

// Up to three of `names` that are a slip away from `name`, or are its overloads.
std::string Suggest(llvm::StringRef name, std::vector<std::string> names) {
  const unsigned limit = std::clamp<size_t>(name.size() / 4, 1, 4);
  std::vector<std::pair<unsigned, std::string>> near;
  for (std::string& other : names) {
    const llvm::StringRef candidate = other;
    unsigned distance =
        candidate.edit_distance_insensitive(name, /*AllowReplacements=*/true, limit);
    if (candidate.starts_with(name) && candidate.drop_front(name.size()).starts_with("."))
      distance = 0;
    if (candidate.ends_with(name) && !name.empty()) distance = std::min(distance, limit);
    if (distance <= limit) near.emplace_back(distance, std::move(other));
  }
  std::ranges::sort(near);
  near.erase(std::unique(near.begin(), near.end()), near.end());
  if (near.empty()) return "";
  near.resize(std::min<size_t>(near.size(), 3));
  const auto name_of = [](std::string* text, const auto& entry) { *text += entry.second; };
  return absl::StrCat(" Did you mean ", absl::StrJoin(near, " or ", name_of), "?");
}

}  // namespace

absl::Status OpTable::AddPlugin(const Ref<Plugin>& plugin,
                                absl::FunctionRef<absl::Status()> add_conversions) {
  const std::lock_guard lock(mutex_);
  for (const LoadedPlugin& loaded : plugins_) {
    if (loaded.plugin->type() == plugin->type() ||
        loaded.plugin->op_prefix() == plugin->op_prefix()) {
      return absl::AlreadyExistsError(absl::StrCat("plugin ", loaded.plugin->type().name(),
                                                   ", with the prefix ", loaded.plugin->op_prefix(),
                                                   ", is loaded already"));
    }
  }
  GW_RETURN_IF_ERROR(add_conversions());
  newest_plugin_.store(&plugins_.emplace_back(plugin, newest_plugin_.load()));
  ops_.ForEach([&](Op& op) {
    if (op.legacy.load() == nullptr) op.legacy.store(Ask(op.key).value_or(nullptr));
  });
  return absl::OkStatus();
}

std::vector<Ref<Plugin>> OpTable::plugins() {
  std::vector<Ref<Plugin>> plugins;
  const std::lock_guard lock(mutex_);
  std::ranges::transform(plugins_, std::back_inserter(plugins), &LoadedPlugin::plugin);
  return plugins;
}

absl::StatusOr<Ref<Plugin>> OpTable::FindPlugin(TensorType type) {
  if (const LoadedPlugin* loaded = FindLoaded(type)) return loaded->plugin;
  return absl::NotFoundError(
      absl::StrCat("plugin ", type.name(), " is not loaded. Load it with Runtime::LoadPlugin."));
}

absl::Status OpTable::AddKernel(std::string_view name, Kernel kernel, const KernelOptions& options,
                                std::optional<Arithmetic> builtin) {
  if (name.empty() || !kernel) return InvalidArgument("a kernel needs an op's name and a function");
  const std::lock_guard lock(mutex_);
  Op* op = ops_.Find(name);
  if (op != nullptr && op->kernels[options.on_gpu].load() != nullptr && !options.replace) {
    return absl::AlreadyExistsError(
        absl::StrCat(name, " has a kernel for ", options.on_gpu ? "GPUs" : "the host",
                     " already. Set KernelOptions::replace to take its place."));
  }
  if (op == nullptr) {
    const LegacyOp* legacy = Ask(name).value_or(nullptr);
    op = &ops_.Add(name, ledger_.Op(name), legacy);
  }
  op->kernels[options.on_gpu].store(
      &kernels_.emplace_back(std::move(kernel), options.writes, builtin));
  return absl::OkStatus();
}

// Only ops that exist get an entry, which keeps the table and the ledger bounded.
[[gnu::cold]] absl::StatusOr<const Op*> OpTable::Resolve(std::string_view name) {
  {
    const std::lock_guard lock(mutex_);
    if (const Op* op = ops_.Find(name)) return op;
    const absl::StatusOr<const LegacyOp*> legacy = Ask(name);
    if (legacy.ok()) return &ops_.Add(name, ledger_.Op(name), *legacy);
    if (!absl::IsNotFound(legacy.status())) return legacy.status();
  }
  return ExplainMissing(name);
}

const LoadedPlugin* OpTable::OwnerOf(std::string_view name) const {
  const LoadedPlugin* owner = nullptr;
  for (const LoadedPlugin& loaded : plugins_) {
    const std::string_view prefix = loaded.plugin->op_prefix();
    if (!name.starts_with(prefix)) continue;
    if (owner == nullptr || prefix.size() > owner->plugin->op_prefix().size()) owner = &loaded;
  }
  if (owner != nullptr) return owner;
  for (const LoadedPlugin& loaded : plugins_) {
    const auto owns = loaded.plugin->table().owns_op;
    if (owns != nullptr && owns(std::string(name).c_str()) != 0) return &loaded;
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
  const bool allowed = !policy_.fallback_ops || policy_.fallback_ops->contains(name);
  return &legacy_ops_.emplace_back(owner->plugin.get(), op, flags, allowed, owner->state.get(),
                                   owner);
}

std::vector<std::string> OpTable::AllNames() {
  std::vector<std::string> names;
  ops_.ForEach([&](const Op& op) { names.push_back(op.key); });
  for (const LoadedPlugin& loaded : plugins_) {
    const Plugin& lister = *loaded.plugin;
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
      info.native_on_host = op->kernels[0].load() != nullptr;
      info.native_on_gpu = op->kernels[1].load() != nullptr;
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
    if (policy_.fallback_ops && !policy_.fallback_ops->contains(name)) {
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
  prefixes.reserve(plugins_.size());
  for (const LoadedPlugin& loaded : plugins_) prefixes.push_back(loaded.plugin->op_prefix());
  const LoadedPlugin* owner = OwnerOf(name);
  const std::string cause =
      owner != nullptr ? absl::StrCat(owner->plugin->type().name(), " has no op ",
                                      absl::Utf8SafeCEscape(name), ".")
                       : absl::StrCat("no plugin owns the op ", absl::Utf8SafeCEscape(name),
                                      ". Load one with Runtime::LoadPlugin (",
                                      prefixes.empty() ? "none is loaded" : "loaded prefixes: ",
                                      absl::StrJoin(prefixes, " "), ").");
  return absl::NotFoundError(cause + Suggest(name, std::move(names)));
}

}  // namespace gangway::internal
