// Sharing a host tensor with a plugin, and a plugin's tensor with the host.
#include <array>

#include "bridge/src/lender.h"
#include "plain.h"
#include "shortcuts.h"

namespace gangway::internal {
namespace {

bool MayShare(const Core& core, const CallOptions& options) {
  return core.AllowsShortcuts() && !options.device && options.copy != CopyPolicy::kAlways;
}

bool MayLend(const Core& core, const LoadedPlugin* to, const CallOptions& options) {
  return to != nullptr && MayShare(core, options) && !(options.eager && to->plugin->immutable());
}

// A user who holds a tensor of a mutable runtime can change it, so nobody else is given that one.
bool CanGiveAgain(const HandleState::Form& form, const Plugin& plugin) {
  const LegacyValue* value = form.for_users ? AsLegacy(form.tensor) : nullptr;
  return value != nullptr && &value->plugin() == &plugin &&
         (plugin.immutable() || (value->IsUnique() && !value->is_volatile()));
}

// What users make of the form must not outlast their use of it. An immutable runtime's copies on
// other devices would miss an outsider's write, and a mutable one's copy-on-write would be kept.
bool MayKeep(const Buffer& buffer, const Plugin& plugin) {
  return plugin.immutable() ? !buffer.allocation()->exposed() : !buffer.read_only();
}

// LegacyValue::FindHome, for a result that is compact and has memory of its own.
bool TryFreshHome(LegacyValue& value) {
  constexpr size_t kMaxRank = 5;
  const Dims shape = value.shape();
  if (shape.size() > kMaxRank || BitWidth(value.dtype()) % 8 != 0) [[unlikely]] {
    return false;
  }
  std::array<int64_t, kMaxRank> sizes;
  std::array<int64_t, kMaxRank> strides;
  gw_memory memory = {.struct_size = sizeof(memory),
                      .tensor = {.shape = sizes.data(), .strides = strides.data()}};
  const Plugin& plugin = value.plugin();
  if (!plugin.Try(&gw_plugin::view, value.handle(), &memory)) [[unlikely]] {
    return false;
  }
  ViewOwner owner = {value.plugin_ref(), ForeignOwner(memory.owner)};
  if (!Shows(memory.tensor, value.dtype(), shape.size(), Device::Cpu())) [[unlikely]] {
    return false;
  }

  int64_t count = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] <= 0 || sizes[dim] != shape[dim] || strides[dim] != count ||
        __builtin_mul_overflow(count, shape[dim], &count)) [[unlikely]] {
      return false;
    }
  }
  size_t bytes = 0;
  const size_t offset = memory.tensor.byte_offset;
  const AddressRange allocation(memory.tensor.data, memory.allocation_size);
  if (__builtin_mul_overflow(count, BitWidth(value.dtype()) / 8, &bytes) || allocation.begin == 0 ||
      allocation.end < allocation.begin || offset > memory.allocation_size ||
      bytes > memory.allocation_size - offset ||
      (plugin.immutable() && plugin.lender().Holds(allocation))) [[unlikely]] {
    return false;
  }

  const bool read_only = plugin.immutable() || (memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  auto adopted = MakeRef<Allocation>(
      MakeRef<OneShotAllocator<ViewOwner>>(memory.tensor.data, memory.allocation_size,
                                           std::move(owner), MemoryInfo{.read_only = read_only}),
      Allocation::Source{.foreign = true}, memory.tensor.data, memory.allocation_size, nullptr);
  adopted->set_exposed(false);  // only Gangway holds the handle
  value.SetHome(Trusted(), MakeRef<Buffer>(std::move(adopted), read_only), value.dtype(), shape,
                count, offset, bytes);
  return true;
}

// Null if it takes more than a share, or fails.
Ref<TensorBox> LendOnce(Core& core, const LoadedPlugin& loaded, const DenseHostTensor& dense) {
  if (!TakesOneShare(core, loaded, dense)) [[unlikely]] {
    return nullptr;
  }
  ConversionCounters& row = loaded.plugin->lend_row();
  const SampledTimer timer(row.calls, row.ns);
  gw_handle* lent = loaded.plugin->TryWrap(dense);
  if (lent == nullptr) [[unlikely]] {
    return nullptr;
  }
  return LegacyValue::TakeWrapper(loaded.Share(), lent, dense, Device::Cpu()).value_or(nullptr);
}

}  // namespace

[[gnu::flatten]] Ref<TensorBox> TryPlainShare(Core& core, const DenseHostTensor& tensor,
                                              TensorType to, const CallOptions& options) {
  const LoadedPlugin* loaded = core.ops.FindLoaded(to);
  Storage* ordered = tensor.buffer()->storage().Get();
  if (!MayLend(core, loaded, options) || !IsPlain(tensor) ||
      (ordered != nullptr && !ordered->Readable())) {
    return nullptr;
  }
  Ref<TensorBox> shared = LendOnce(core, *loaded, tensor);
  if (shared) loaded->plugin->lend_row().RecordShare(tensor.size_bytes(), nullptr);
  return shared;
}

[[gnu::flatten]] Ref<TensorBox> TryPlainShare(Core& core, const TensorHandle& handle, TensorType to,
                                              const CallOptions& options) {
  const LoadedPlugin* loaded = core.ops.FindLoaded(to);
  if (!MayLend(core, loaded, options) || !core.router().pristine()) [[unlikely]] {
    return nullptr;
  }
  const Plugin& plugin = *loaded->plugin;
  Ref<TensorBox> source;
  Ref<TensorBox> shared;
  size_t bytes = 0;
  const auto look = [&](TensorBox& value, absl::Span<const HandleState::Form> forms) {
    const DenseTensor* dense = AsDenseHost(value);
    if (dense == nullptr || !IsPlain(*dense)) [[unlikely]] {
      return false;
    }
    bytes = dense->size_bytes();
    for (const HandleState::Form& form : forms) {
      if (!CanGiveAgain(form, plugin) || !MayKeep(*dense->buffer(), plugin)) continue;
      shared = Ref<TensorBox>::Share(&form.tensor.box());
      return true;
    }
    source = Ref<TensorBox>::Share(&value);
    return true;
  };
  if (!handle.state().Peek(look)) [[unlikely]] {
    return nullptr;
  }

  if (source) {
    const DenseHostTensor& dense = *AsDenseHost(*source);
    shared = LendOnce(core, *loaded, dense);
    if (!shared) [[unlikely]] {
      return nullptr;
    }
    if (MayKeep(*dense.buffer(), plugin)) {
      handle.state().AddForm({AnyTensor(shared), /*copied=*/false, /*for_users=*/true},
                             dense.buffer());
    }
  }
  plugin.lend_row().RecordShare(bytes, nullptr);
  return shared;
}

[[gnu::flatten]] Ref<TensorBox> TryPlainView(Core& core, const TensorHandle& handle,
                                             const CallOptions& options) {
  Ref<TensorBox> value;
  const auto look = [&](TensorBox& box, absl::Span<const HandleState::Form> /*forms*/) {
    value = Ref<TensorBox>::Share(&box);
    return true;
  };
  if (!MayShare(core, options) || !handle.state().Peek(look)) [[unlikely]] {
    return nullptr;
  }
  if (const DenseTensor* dense = AsDenseHost(*value))
    return IsPlain(*dense) ? std::move(value) : nullptr;
  LegacyValue* legacy = AsLegacy(*value);
  if (legacy == nullptr || !IsPlain(*legacy) ||
      legacy->plugin().host().ledger != core.host.ledger || !core.router().pristine()) {
    return nullptr;
  }
  ConversionCounters& row = legacy->plugin().view_row();
  const SampledTimer timer(row.calls, row.ns);
  if (legacy->home() == nullptr && !TryFreshHome(*legacy) && !legacy->FindHome().ok())
      [[unlikely]] {
    return nullptr;
  }
  if (!IsPlain(*legacy->home())) [[unlikely]] {
    return nullptr;
  }
  row.RecordShare(legacy->home()->size_bytes(), nullptr);
  return value;
}

}  // namespace gangway::internal
