// The reference plugin: a small eager runtime behind Gangway's plugin ABI, with all that the
// skeleton leaves out: strides, writes, strings and GPUs. This file is the ABI's side of it. The
// other files stand for the framework that a real plugin would call.
#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gangway/plugin_abi.h"
#include "gpu.h"
#include "ops.h"
#include "tensor.h"

struct gw_legacy {
  std::vector<std::shared_ptr<reference::Gpu>> gpus;
  std::atomic<int64_t> counter = 0;

  // What gw_legacy_info points to.
  std::vector<DLDevice> devices;
  std::vector<std::string> device_names;
  std::vector<const char*> device_name_pointers;
};

namespace reference {
namespace {

using gangway::sdk::Guarded;

// ---- The runtime --------------------------------------------------------------------------------

gw_code Create(const gw_create_args* args, gw_legacy** out, gw_legacy_info* info, gw_error* error) {
  return Guarded(error, [&] {
    if (args->num_options != 0) {
      Fail(GW_INVALID_ARGUMENT, "unknown option '", args->option_keys[0],
           "': the reference plugin has no options");
    }
    if (args->context != nullptr) {
      Fail(GW_INVALID_ARGUMENT, "the reference plugin has no context to adopt. Pass null.");
    }
    auto legacy = std::make_unique<gw_legacy>();
    legacy->gpus = FindGpus(args->cuda_get_proc_address);
    legacy->devices.push_back(kHost);
    for (int32_t i = 0; std::cmp_less(i, legacy->gpus.size()); ++i) {
      legacy->devices.push_back({kDLCUDA, i});
    }
    for (DLDevice device : legacy->devices) legacy->device_names.push_back(DeviceName(device));
    for (const std::string& name : legacy->device_names) {
      legacy->device_name_pointers.push_back(name.c_str());
    }

    info->flags = GW_LEGACY_TAKES_STREAM | GW_LEGACY_STRIDED | GW_LEGACY_READ_ONLY;
    info->alignment = 1;
    info->dtypes = Dtypes().data();
    info->num_dtypes = Dtypes().size();
    info->devices = legacy->devices.data();
    info->device_names = legacy->device_name_pointers.data();
    info->num_devices = legacy->devices.size();
    info->max_rank = kMaxRank;
    *out = legacy.release();
  });
}

void CheckDevice(const gw_legacy& legacy, DLDevice device) {
  if (std::ranges::none_of(legacy.devices, [&](DLDevice known) { return known == device; })) {
    Fail(GW_INVALID_ARGUMENT, "the reference runtime has no device of DLPack type ",
         static_cast<int>(device.device_type), " and id ", device.device_id,
         ". It has the host and ", legacy.gpus.size(), " GPUs.");
  }
}

// Null for the host.
Gpu* GpuOf(const gw_legacy& legacy, DLDevice device) {
  CheckDevice(legacy, device);
  return device == kHost ? nullptr : legacy.gpus[device.device_id].get();
}

// ---- Tensors ------------------------------------------------------------------------------------

gw_code Wrap(gw_legacy* legacy, const gw_memory* memory, gw_handle** handle, gw_error* error) {
  return Guarded(error, [&] {
    CheckDevice(*legacy, memory->tensor.device);
    *handle = new gw_handle{Tensor::Over(*memory)};
    (*handle)->tensor.allocation->owner.Take(memory->owner);
  });
}

gw_code Inspect(gw_legacy* /*legacy*/, gw_handle* handle, gw_tensor_info* info,
                gw_error* /*error*/) {
  const Tensor& tensor = handle->tensor;
  info->form = tensor.has_strings() ? GW_FORM_STRINGS : GW_FORM_DENSE;
  if (!tensor.has_strings()) info->dtype = tensor.dtype;
  info->device = tensor.allocation->device;
  info->rank = tensor.rank();
  if (info->rank <= info->shape_capacity) std::ranges::copy(tensor.shape, info->shape);
  info->storage_id = reinterpret_cast<uintptr_t>(tensor.allocation.get());
  if (handle->references == 1 && tensor.allocation.use_count() == 1)
    info->flags = GW_TENSOR_UNALIASED;
  return GW_OK;
}

gw_code View(gw_legacy* /*legacy*/, gw_handle* handle, gw_memory* memory, gw_error* error) {
  return Guarded(error, [&] {
    const Tensor& tensor = handle->tensor;
    if (tensor.has_strings()) Fail(GW_INVALID_ARGUMENT, tensor, " has no dense form");
    memory->tensor.data = tensor.allocation->data;
    memory->tensor.byte_offset = tensor.offset;
    memory->tensor.device = tensor.allocation->device;
    memory->tensor.dtype = tensor.dtype;
    memory->tensor.ndim = tensor.rank();
    std::ranges::copy(tensor.shape, memory->tensor.shape);
    std::ranges::copy(tensor.strides, memory->tensor.strides);
    memory->allocation_size = tensor.allocation->size;
    memory->flags = tensor.allocation->read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
    memory->owner = gangway::sdk::MakeOwner(tensor.allocation);
  });
}

gw_handle* Retain(gw_legacy* /*legacy*/, gw_handle* handle) {
  ++handle->references;
  return handle;
}

// Our stream has no work left on wrapped memory by now: Gangway releases a GPU handle only after
// the stream that it gave to `execute` has passed the op.
void Release(gw_legacy* /*legacy*/, gw_handle* handle) {
  if (--handle->references == 0) delete handle;
}

gw_code MakeStrings(gw_legacy* /*legacy*/, const int64_t* shape, int32_t rank,
                    const gw_bytes* strings, gw_handle** handle, gw_error* error) {
  return Guarded(error, [&] {
    if (rank < 0) Fail(GW_INVALID_ARGUMENT, "rank ", rank, " is negative");
    *handle = new gw_handle{Tensor::FromStrings({shape, static_cast<size_t>(rank)}, strings)};
  });
}

gw_code ReadStrings(gw_legacy* /*legacy*/, gw_handle* handle, gw_bytes_sink* sink,
                    gw_error* error) {
  return Guarded(error, [&] {
    const Tensor& tensor = handle->tensor;
    if (!tensor.has_strings()) Fail(GW_INVALID_ARGUMENT, tensor, " does not hold strings");
    for (int64_t i = 0, count = tensor.NumElements(); i < count; ++i) {
      const std::string& string = tensor.allocation->strings[tensor.offset + tensor.Locate(i)];
      sink->add(sink, {string.data(), string.size()});
    }
  });
}

// ---- Ops ----------------------------------------------------------------------------------------

gw_code FindOp(gw_legacy* /*legacy*/, const char* name, const gw_op** op, uint32_t* flags,
               gw_error* error) {
  return Guarded(error, [&] {
    const auto found = std::ranges::find(Ops(), name, &gw_op::name);
    if (found == Ops().end()) Fail(GW_NOT_FOUND, "the reference runtime has no op ", name);
    *op = &*found;
    *flags = found->flags;
  });
}

void ListOps(gw_legacy* /*legacy*/, gw_bytes_sink* sink) {
  for (const gw_op& op : Ops()) sink->add(sink, {op.name.data(), op.name.size()});
}

gw_code Effects(gw_legacy* /*legacy*/, const gw_call* call, uint8_t* arg_flags, gw_error* error) {
  return Guarded(error, [&] {
    const gw_value* first = Bind(*call)[0];
    if ((call->op->flags & GW_OP_WRITES) != 0 && first != nullptr) {
      arg_flags[first - call->args] = GW_ARG_WRITTEN;
    }
  });
}

gw_code Place(gw_legacy* /*legacy*/, const gw_call* call, uint8_t* /*arg_flags*/, gw_error* error) {
  const auto is_strings = [](const gw_value& value) {
    return value.kind == GW_VALUE_TENSOR && value.as.tensor.form == GW_FORM_STRINGS;
  };
  if (call->op->host_only || std::any_of(call->args, call->args + call->num_args, is_strings)) {
    error->set(error, "it has no GPU kernel");
    return GW_UNIMPLEMENTED;
  }
  return GW_OK;
}

gw_value TensorValue(gw_handle* handle) {
  return {.kind = GW_VALUE_TENSOR, .as = {.tensor = {.handle = handle}}};
}

void Deliver(Tensor tensor, gw_result_sink* sink) {
  const gw_value value = TensorValue(new gw_handle{std::move(tensor)});
  sink->set(sink, &value, 1);
}

void Deliver(std::vector<Tensor> tensors, gw_result_sink* sink) {
  // All allocation comes first, so that running out of memory leaks no handle.
  std::vector<gw_value> items(tensors.size());
  std::vector<std::unique_ptr<gw_handle>> handles;
  handles.reserve(tensors.size());
  for (Tensor& tensor : tensors) handles.emplace_back(new gw_handle{std::move(tensor)});
  for (size_t i = 0; i < items.size(); ++i) items[i] = TensorValue(handles[i].release());
  const gw_value list = {.kind = GW_VALUE_LIST, .as = {.list = {items.data(), items.size()}}};
  sink->set(sink, &list, 1);
}

void Deliver(int64_t integer, gw_result_sink* sink) {
  const gw_value value = {.kind = GW_VALUE_INT, .as = {.integer = integer}};
  sink->set(sink, &value, 1);
}

gw_code Execute(gw_legacy* legacy, const gw_call* call, gw_result_sink* results, gw_error* error) {
  return Guarded(error, [&] {
    Gpu* gpu = GpuOf(*legacy, call->device);
    if (gpu != nullptr && call->op->host_only) {
      Fail(GW_UNIMPLEMENTED, "it has no GPU kernel. Run it on the host.");
    }
    std::visit([&](auto result) { Deliver(std::move(result), results); },
               call->op->run({*call, Bind(*call), gpu, legacy->counter}));
  });
}

// ---- Stream order -------------------------------------------------------------------------------

gw_code Fence(gw_legacy* legacy, DLDevice device, void* stream, gw_error* error) {
  return Guarded(error, [&] {
    if (Gpu* gpu = GpuOf(*legacy, device)) gpu->Fence(stream);
  });
}

gw_code Follow(gw_legacy* legacy, DLDevice device, void* stream, gw_error* error) {
  return Guarded(error, [&] {
    if (Gpu* gpu = GpuOf(*legacy, device)) gpu->Follow(stream);
  });
}

constexpr gw_plugin kPlugin = {
    .struct_size = sizeof(gw_plugin),
    .abi_version = GW_PLUGIN_ABI_VERSION,
    .name = "reference",
    .op_prefix = "ref.",
    .create = Create,
    .destroy = [](gw_legacy* legacy) { delete legacy; },
    .wrap = Wrap,
    .inspect = Inspect,
    .view = View,
    .retain = Retain,
    .release = Release,
    .make_strings = MakeStrings,
    .read_strings = ReadStrings,
    .find_op = FindOp,
    .list_ops = ListOps,
    .effects = Effects,
    .place = Place,
    .execute = Execute,
    .fence = Fence,
    .follow = Follow,
};

}  // namespace
}  // namespace reference

const gw_plugin* gw_get_plugin() { return &reference::kPlugin; }
