// The plugins that a runtime has loaded. Reading takes no lock.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_SET_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_SET_H_

#include <array>
#include <atomic>
#include <deque>

#include "gangway/registry.h"
#include "host_runtime/internal/async/ordering.h"
#include "host_runtime/internal/base/shards.h"
#include "plugin.h"

namespace gangway::internal {

class LoadedPlugin {
 public:
  LoadedPlugin(const Ref<Plugin>& plugin, const LoadedPlugin* older)
      : plugin(plugin), older(older) {
    for (Ref<Holder>& holder : holders_) holder = MakeRef<Holder>(plugin);
  }

  // A reference that is not counted where other threads count theirs.
  PluginRef Share() const { return {*plugin, *holders_[ThisShard()]}; }

  const Ref<Plugin> plugin;
  const LoadedPlugin* const older;  // the one loaded before it
  // Orders its stateful ops.
  const Ref<AccessOrder> state = MakeRef<AccessOrder>(MakeRef<Sequencer>());

 private:
  struct alignas(kCacheLine) Holder final : RefCounted {
    explicit Holder(Ref<Plugin> plugin) : plugin(std::move(plugin)) {}
    const Ref<Plugin> plugin;
  };

  std::array<Ref<Holder>, kNumShards> holders_;
};

class PluginSet {
 public:
  // Also adds the plugin's conversions to `registry`. The caller serialises calls.
  absl::Status Add(const Ref<Plugin>& plugin, Registry& registry);

  // The newest for which `accept(const LoadedPlugin&)` is true, or null.
  template <typename Predicate>
  const LoadedPlugin* FindIf(Predicate accept) const {
    const LoadedPlugin* loaded = newest_.load(std::memory_order_acquire);
    while (loaded != nullptr && !accept(*loaded)) loaded = loaded->older;
    return loaded;
  }
  const LoadedPlugin* Find(TensorType type) const {
    return FindIf([type](const LoadedPlugin& each) { return each.plugin->type() == type; });
  }
  // In order of loading.
  std::vector<const LoadedPlugin*> All() const;

 private:
  std::deque<LoadedPlugin> plugins_;
  std::atomic<const LoadedPlugin*> newest_{nullptr};
};

// ---- In legacy_conversions.cc ----

// Adds the plugin's tensor type, with its requirements, and the conversions to and from it.
absl::Status AddLegacyConversions(Registry& registry, const LoadedPlugin& loaded);

// For a framework that has been given added devices as its own.
absl::Status AddDeviceConversions(Registry& registry, const LoadedPlugin& loaded,
                                  absl::Span<const Device> devices);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_SET_H_
