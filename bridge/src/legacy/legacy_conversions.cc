// The conversions between a legacy runtime and Gangway's own tensor types.
#include "legacy_value.h"
#include "plugin_set.h"
#include "registry/internal/router.h"

namespace gangway::internal {
namespace {

template <typename Dense>
auto Lend(const LoadedPlugin& loaded) {
  return [&loaded](const Dense& tensor,
                   const ConversionContext& context) -> absl::StatusOr<LegacyTensor> {
    GW_ASSIGN_OR_RETURN(Ref<LegacyValue> value, LegacyValue::Wrap(loaded.Share(), tensor, context));
    return LegacyTensor(std::move(value));
  };
}

template <typename Dense>
[[gnu::flatten]] absl::StatusOr<Dense> View(const LegacyTensor& tensor,
                                            const ConversionContext& context) {
  if (tensor.value().NeedsWait()) GW_RETURN_IF_ERROR(context.RecordHostSync());
  GW_ASSIGN_OR_RETURN(const DenseTensor* memory, tensor.value().FindMemory());
  return Dense::From(*memory);
}

auto MakeStrings(const Ref<Plugin>& plugin) {
  return [plugin](const StringHostTensor& tensor,
                  const ConversionContext& /*context*/) -> absl::StatusOr<LegacyTensor> {
    std::vector<gw_bytes> strings;
    strings.reserve(tensor.strings().size());
    for (const std::string& string : tensor.strings())
      strings.push_back({string.data(), string.size()});
    gw_handle* handle = nullptr;
    GW_RETURN_IF_ERROR(plugin->Call(&gw_plugin::make_strings, tensor.shape().data(),
                                    static_cast<int32_t>(tensor.shape().size()), strings.data(),
                                    &handle));
    GW_ASSIGN_OR_RETURN(Ref<LegacyValue> value, LegacyValue::Take(*plugin, handle));
    value->set_string_bytes(tensor.size_bytes());
    return LegacyTensor(std::move(value));
  };
}

absl::StatusOr<StringHostTensor> ReadStrings(const LegacyTensor& tensor,
                                             const ConversionContext& /*context*/) {
  absl::Status status;
  std::vector<std::string> strings = CollectBytes([&](gw_bytes_sink* sink) {
    status = tensor.value().plugin().Call(&gw_plugin::read_strings, tensor.value().handle(), sink);
  });
  GW_RETURN_IF_ERROR(status);
  auto read = StringHostTensor::Create(tensor.shape(), std::move(strings));
  if (!read.ok()) return tensor.value().plugin().Broken(read.status());
  return read;
}

absl::Status ResolveLazy(const AnyTensor& tensor, const ConversionContext& context,
                         Produced& result) {
  const LegacyValue& lazy = *AsLegacy(tensor);
  Plugin& plugin = lazy.plugin();
  Ref<LegacyValue> resolved;
  const auto resolve = [&](void* stream) -> absl::Status {
    gw_handle* handle = nullptr;
    GW_RETURN_IF_ERROR(plugin.Call(&gw_plugin::resolve, lazy.handle(), stream, &handle));
    GW_ASSIGN_OR_RETURN(resolved, LegacyValue::Take(plugin, handle));
    return absl::OkStatus();
  };
  if (tensor.device().is_gpu() && plugin.takes_stream()) {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
    GW_ASSIGN_OR_RETURN(const Ref<Event> event,
                        stream->Submit({{lazy.tracker(), Access::kRead}},
                                       [&] { return resolve(stream->native()); }));
    GW_RETURN_IF_ERROR(resolved->Track(event));
  } else {
    GW_RETURN_IF_ERROR(resolve(nullptr));
  }
  return result.Set(LegacyTensor(std::move(resolved)));
}

}  // namespace

absl::Status AddDeviceConversions(Registry& registry, const LoadedPlugin& loaded,
                                  absl::Span<const Device> devices) {
  const TensorType type = loaded.plugin->type();
  GW_RETURN_IF_ERROR(registry.router().Edit([&](Graph& graph) {
    for (const Device device : devices) graph.AddDevice(type, device);
    return absl::OkStatus();
  }));
  const auto lend = [&loaded](const DenseDeviceTensor& tensor,
                              const ConversionContext& context) -> absl::StatusOr<LegacyTensor> {
    const Mirror* mirror = tensor.buffer()->allocation()->mirror();
    if (tensor.read_only() || tensor.buffer()->allocation()->frozen())
      return Decline("it is read-only, or an immutable runtime holds its bytes");
    if (mirror != nullptr && mirror->foreign) return Decline("someone else has its handle");
    return Lend<DenseDeviceTensor>(loaded)(tensor, context);
  };
  GW_RETURN_IF_ERROR(
      registry.Add(Cat("device_to_", type.name()), Cost::kShare, lend, {.to = type}));
  return registry.Add(Cat(type.name(), "_to_device"), Cost::kShare, View<DenseDeviceTensor>,
                      {.from = type});
}

absl::Status AddLegacyConversions(Registry& registry, const LoadedPlugin& loaded) {
  const Ref<Plugin>& plugin = loaded.plugin;
  const TensorType type = plugin->type();
  const auto into = [&](std::string_view from, Cost cost, auto function) {
    return registry.Add(Cat(from, "_to_", type.name()), cost, std::move(function), {.to = type});
  };
  const auto out_of = [&](std::string_view to, Cost cost, auto function) {
    return registry.Add(Cat(type.name(), "_to_", to), cost, std::move(function), {.from = type});
  };
  GW_RETURN_IF_ERROR(into("host", Cost::kShare, Lend<DenseHostTensor>(loaded)));
  GW_RETURN_IF_ERROR(out_of("host", Cost::kShare, View<DenseHostTensor>));
  GW_RETURN_IF_ERROR(into("gpu", Cost::kShare, Lend<DenseGpuTensor>(loaded)));
  GW_RETURN_IF_ERROR(out_of("gpu", Cost::kShare, View<DenseGpuTensor>));
  if (plugin->table().make_strings != nullptr) {
    GW_RETURN_IF_ERROR(into("strings", Cost::kCopy, MakeStrings(plugin)));
    GW_RETURN_IF_ERROR(out_of("strings", Cost::kCopy, ReadStrings));
  }
  if (plugin->table().resolve == nullptr) return absl::OkStatus();
  const std::string name = Cat("resolve_in_", type.name());
  ConversionCounters& counters = plugin->host().ledger->Conversion(name, type.name(), type.name());
  return registry.router().Edit([&](Graph& graph) {
    const TypeNode* node = graph.Find(type.id());
    return graph.AddEdge(
        {name, Cost::kCopy, node, node, ResolveLazy, &counters, /*resolves_lazy=*/true},
        /*replace=*/false);
  });
}

}  // namespace gangway::internal
