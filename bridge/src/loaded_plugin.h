// What a runtime keeps for each plugin that it has loaded.
#ifndef GANGWAY_BRIDGE_SRC_LOADED_PLUGIN_H_
#define GANGWAY_BRIDGE_SRC_LOADED_PLUGIN_H_

#include <array>
#include <atomic>

#include "host_runtime/src/shards.h"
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
  const LoadedPlugin* const older;                                    // the one loaded before it
  const Ref<Storage> state = MakeRef<Storage>(MakeRef<Sequencer>());  // orders its stateful ops
  // For each dtype, the kinds of plain memory that the planner has been seen to share in one step.
  mutable std::array<std::atomic<uint64_t>, static_cast<size_t>(DType::kOpaque)> known_to_share{};

 private:
  struct alignas(kCacheLine) Holder final : RefCounted {
    explicit Holder(Ref<Plugin> plugin) : plugin(std::move(plugin)) {}
    const Ref<Plugin> plugin;
  };

  std::array<Ref<Holder>, kNumShards> holders_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LOADED_PLUGIN_H_
