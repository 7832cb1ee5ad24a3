#include "plugin_set.h"

#include "registry/internal/router.h"

namespace gangway::internal {

absl::Status PluginSet::Add(const Ref<Plugin>& plugin, Registry& registry) {
  const LoadedPlugin* rival = FindIf([&](const LoadedPlugin& each) {
    return each.plugin->type() == plugin->type() || each.plugin->op_prefix() == plugin->op_prefix();
  });
  if (rival != nullptr) {
    return absl::AlreadyExistsError(Cat("plugin ", rival->plugin->type().name(),
                                        ", with the prefix ", rival->plugin->op_prefix(),
                                        ", is loaded already"));
  }
  GW_RETURN_IF_ERROR(
      registry.router().AddOwnType(plugin->type(), typeid(LegacyTensor), plugin->requirements()));
  const LoadedPlugin& loaded = plugins_.emplace_back(plugin, newest_.load());
  GW_RETURN_IF_ERROR(AddLegacyConversions(registry, loaded));
  newest_.store(&loaded, std::memory_order_release);
  return absl::OkStatus();
}

std::vector<const LoadedPlugin*> PluginSet::All() const {
  std::vector<const LoadedPlugin*> all;
  for (const LoadedPlugin* each = newest_.load(); each != nullptr; each = each->older)
    all.insert(all.begin(), each);
  return all;
}

}  // namespace gangway::internal
