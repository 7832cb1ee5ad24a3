// A plugin that forwards to the reference plugin's table, and differs as variant_plugin.h says.
#include "variant_plugin.h"

#include <cuda.h>

#include <atomic>
#include <memory>
#include <string>

using gangway::test::Variant;

struct gw_legacy : gangway::test::VariantOptions {
  bool hidden() const { return variant == Variant::kHiddenStream || immutable(); }
  bool immutable() const {
    return variant == Variant::kHiddenAndImmutable || variant == Variant::kNoWaitInView ||
           variant == Variant::kNoFence || variant == Variant::kSwappedDevices;
  }

  gw_legacy* inner = nullptr;
  std::atomic<bool> has_results = false;
  decltype(&cuStreamSynchronize) synchronize = nullptr;
};

namespace {

template <auto kMember, typename... Args>
auto Forward(gw_legacy* self, Args... args) {
  return (self->reference->*kMember)(self->inner, args...);
}

void SwapIf(bool swap, DLDevice& device) {
  if (swap && device.device_type == kDLCUDA) device.device_id ^= 1;
}

bool Mislabels(const gw_legacy* self) {
  return self->variant == Variant::kSwappedDevices ||
         (self->variant == Variant::kMislabelledResult && self->has_results);
}

gw_code Create(const gw_create_args* args, gw_legacy** out, gw_legacy_info* info, gw_error* error) {
  auto self =
      std::make_unique<gw_legacy>(*static_cast<gangway::test::VariantOptions*>(args->context));
  gw_create_args plain = *args;
  plain.context = nullptr;
  if (const gw_code code = self->reference->create(&plain, &self->inner, info, error)) return code;
  if (auto* find = reinterpret_cast<decltype(&cuGetProcAddress)>(args->cuda_get_proc_address))
    find("cuStreamSynchronize", reinterpret_cast<void**>(&self->synchronize), 12000, 0, nullptr);
  if (self->hidden()) info->flags &= ~GW_LEGACY_TAKES_STREAM;
  if (self->immutable()) info->flags |= GW_LEGACY_IMMUTABLE;
  *out = self.release();
  return GW_OK;
}

void Destroy(gw_legacy* self) {
  self->reference->destroy(self->inner);
  delete self;
}

gw_code Wait(gw_legacy* self, DLDevice device, gw_error* error) {
  if (device.device_type != kDLCUDA) return GW_OK;
  void* stream = self->streams[device.device_id];
  if (const gw_code code = Forward<&gw_plugin::fence>(self, device, stream, error)) return code;
  if (self->synchronize(static_cast<CUstream>(stream)) == CUDA_SUCCESS) return GW_OK;
  error->set(error, "cannot wait for the stream");
  return GW_INTERNAL;
}

gw_code Wrap(gw_legacy* self, const gw_memory* memory, gw_handle** handle, gw_error* error) {
  gw_memory changed = *memory;
  SwapIf(self->variant == Variant::kSwappedDevices, changed.tensor.device);
  return Forward<&gw_plugin::wrap>(self, &changed, handle, error);
}

gw_code Inspect(gw_legacy* self, gw_handle* handle, gw_tensor_info* info, gw_error* error) {
  const gw_code code = Forward<&gw_plugin::inspect>(self, handle, info, error);
  if (self->immutable()) info->storage_id = 0;
  SwapIf(Mislabels(self), info->device);
  return code;
}

gw_code View(gw_legacy* self, gw_handle* handle, gw_memory* memory, gw_error* error) {
  if (self->hidden() && self->variant != Variant::kNoWaitInView) {
    gw_tensor_info info = {.struct_size = sizeof(info)};
    Forward<&gw_plugin::inspect>(self, handle, &info, error);
    if (const gw_code code = Wait(self, info.device, error)) return code;
  }
  if (const gw_code code = Forward<&gw_plugin::view>(self, handle, memory, error)) return code;
  if (self->variant == Variant::kEarlyFree) {
    memory->owner.drop(memory->owner.context);
    memory->owner = {nullptr, [](void*) {}};
  }
  SwapIf(Mislabels(self), memory->tensor.device);
  return GW_OK;
}

gw_code FindOp(gw_legacy* self, const char* name, const gw_op** op, uint32_t* flags,
               gw_error* error) {
  const std::string renamed = std::string(name).replace(0, 3, "ref");
  return Forward<&gw_plugin::find_op>(self, renamed.c_str(), op, flags, error);
}

gw_code Execute(gw_legacy* self, const gw_call* call, gw_result_sink* results, gw_error* error) {
  self->has_results = true;
  gw_call changed = *call;
  SwapIf(self->variant == Variant::kSwappedDevices, changed.device);
  const bool on_gpu = call->device.device_type == kDLCUDA;
  const bool no_wait_before = on_gpu && self->variant == Variant::kNoWaitForInputs;
  const bool no_wait_after = on_gpu && self->variant == Variant::kNoWaitForResults;
  if (no_wait_before || no_wait_after || (on_gpu && self->hidden())) {
    changed.stream = self->streams[changed.device.device_id];
  }
  if (no_wait_after) Forward<&gw_plugin::follow>(self, call->device, call->stream, error);
  const gw_code code = Forward<&gw_plugin::execute>(self, &changed, results, error);
  if (no_wait_before) Forward<&gw_plugin::fence>(self, call->device, call->stream, error);
  return code;
}

gw_code Fence(gw_legacy* self, DLDevice device, void* stream, gw_error* error) {
  if (self->variant == Variant::kNoFence) return GW_OK;
  SwapIf(self->variant == Variant::kSwappedDevices, device);
  return self->hidden() ? Wait(self, device, error)
                        : Forward<&gw_plugin::fence>(self, device, stream, error);
}

constexpr gw_plugin kPlugin = {
    .struct_size = sizeof(gw_plugin),
    .abi_version = GW_PLUGIN_ABI_VERSION,
    .name = "variant",
    .op_prefix = "var.",
    .create = Create,
    .destroy = Destroy,
    .wrap = Wrap,
    .inspect = Inspect,
    .view = View,
    .retain = Forward<&gw_plugin::retain>,
    .release = Forward<&gw_plugin::release>,
    .make_strings = Forward<&gw_plugin::make_strings>,
    .read_strings = Forward<&gw_plugin::read_strings>,
    .find_op = FindOp,
    .list_ops = [](gw_legacy*, gw_bytes_sink*) {},
    .effects = Forward<&gw_plugin::effects>,
    .place = Forward<&gw_plugin::place>,
    .execute = Execute,
    .fence = Fence,
    .follow = Forward<&gw_plugin::follow>,
};

}  // namespace

const gw_plugin* gw_get_plugin() { return &kPlugin; }
