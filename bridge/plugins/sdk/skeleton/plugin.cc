// The least that a plugin needs, to start yours from. Its "framework" has immutable, compact
// float32 tensors on the host, and two ops. gangway/plugin_abi.h says what each function must do.
#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "gangway/sdk/error.h"
#include "gangway/sdk/owner.h"

// ---- Replace these with your framework's context, tensor and op ----

struct gw_legacy {};

struct Tensor {
  size_t size() const {
    return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  }

  std::shared_ptr<const float> data;
  std::vector<int64_t> shape;
};

struct gw_handle : Tensor {
  std::atomic<int> references = 1;
};

struct gw_op {
  std::string_view name;
  size_t num_inputs;
  Tensor (*run)(const std::vector<Tensor>& inputs);
};

namespace {

using gangway::sdk::Fail;
using gangway::sdk::Guarded;

constexpr DLDataType kFloat32 = {kDLFloat, 32, 1};
constexpr DLDevice kHost = {kDLCPU, 0};
constexpr const char* kHostName = "cpu";
constexpr int32_t kMaxRank = 8;

Tensor Add(const std::vector<Tensor>& inputs) {
  const Tensor& a = inputs[0];
  const Tensor& b = inputs[1];
  if (a.shape != b.shape) Fail(GW_INVALID_ARGUMENT, "the shapes differ. Broadcast one first.");
  const auto sum = std::make_shared<float[]>(a.size());
  std::transform(a.data.get(), a.data.get() + a.size(), b.data.get(), sum.get(), std::plus());
  return {{sum, sum.get()}, a.shape};
}

constexpr gw_op kOps[] = {
    {"my.Identity", 1, [](const std::vector<Tensor>& inputs) { return inputs[0]; }},
    {"my.Add", 2, Add},
};

// ---- The ABI ----

gw_code Create(const gw_create_args* args, gw_legacy** out, gw_legacy_info* info, gw_error* error) {
  return Guarded(error, [&] {
    if (args->num_options != 0) Fail(GW_INVALID_ARGUMENT, "unknown option ", args->option_keys[0]);
    // Gangway copies, on the record, any tensor that is not like this.
    info->flags = GW_LEGACY_IMMUTABLE | GW_LEGACY_READ_ONLY;
    info->alignment = alignof(float);
    info->dtypes = &kFloat32;
    info->num_dtypes = 1;
    info->devices = &kHost;
    info->device_names = &kHostName;
    info->num_devices = 1;
    info->max_rank = kMaxRank;
    *out = new gw_legacy;
  });
}

gw_code Wrap(gw_legacy* /*legacy*/, const gw_memory* memory, gw_handle** out, gw_error* error) {
  return Guarded(error, [&] {
    const DLTensor& tensor = memory->tensor;
    if (tensor.dtype.code != kDLFloat || tensor.dtype.bits != 32 || tensor.dtype.lanes != 1 ||
        tensor.device.device_type != kDLCPU || tensor.ndim < 0 || tensor.ndim > kMaxRank) {
      Fail(GW_INVALID_ARGUMENT, "it takes only float32 tensors on the host, up to rank ", kMaxRank);
    }
    size_t size = sizeof(float);
    for (const int64_t dim : std::span(tensor.shape, tensor.ndim)) {
      if (dim < 0 || __builtin_mul_overflow(size, dim, &size))
        Fail(GW_INVALID_ARGUMENT, "its shape is negative or too large");
    }
    if (size != 0 && (tensor.data == nullptr || tensor.byte_offset > memory->allocation_size ||
                      size > memory->allocation_size - tensor.byte_offset)) {
      Fail(GW_INVALID_ARGUMENT, "it lies outside its allocation");
    }
    const auto owner = std::make_shared<gangway::sdk::Owner>();
    const char* first = static_cast<const char*>(tensor.data) + tensor.byte_offset;
    *out = new gw_handle{{{owner, reinterpret_cast<const float*>(first)},
                          {tensor.shape, tensor.shape + tensor.ndim}}};
    owner->Take(memory->owner);
  });
}

gw_code Inspect(gw_legacy* /*legacy*/, gw_handle* handle, gw_tensor_info* info,
                gw_error* /*error*/) {
  info->form = GW_FORM_DENSE;
  info->dtype = kFloat32;
  info->device = kHost;
  info->rank = static_cast<int32_t>(handle->shape.size());
  if (info->rank <= info->shape_capacity) std::ranges::copy(handle->shape, info->shape);
  return GW_OK;
}

gw_code View(gw_legacy* /*legacy*/, gw_handle* handle, gw_memory* memory, gw_error* error) {
  return Guarded(error, [&] {
    DLTensor& tensor = memory->tensor;
    tensor.data = const_cast<float*>(handle->data.get());
    tensor.device = kHost;
    tensor.dtype = kFloat32;
    tensor.ndim = static_cast<int32_t>(handle->shape.size());
    for (int64_t dim = tensor.ndim - 1, stride = 1; dim >= 0; stride *= tensor.shape[dim--]) {
      tensor.shape[dim] = handle->shape[dim];
      tensor.strides[dim] = stride;
    }
    memory->allocation_size = handle->size() * sizeof(float);
    memory->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    memory->owner = gangway::sdk::MakeOwner(handle->data);
  });
}

gw_handle* Retain(gw_legacy* /*legacy*/, gw_handle* handle) {
  ++handle->references;
  return handle;
}

void Release(gw_legacy* /*legacy*/, gw_handle* handle) {
  if (--handle->references == 0) delete handle;
}

gw_code FindOp(gw_legacy* /*legacy*/, const char* name, const gw_op** op, uint32_t* flags,
               gw_error* error) {
  return Guarded(error, [&] {
    const gw_op* found = std::ranges::find(kOps, name, &gw_op::name);
    if (found == std::end(kOps)) Fail(GW_NOT_FOUND, "there is no op ", name);
    *op = found;
    *flags = 0;  // GW_OP_*, for an op that writes or is stateful
  });
}

void ListOps(gw_legacy* /*legacy*/, gw_bytes_sink* sink) {
  for (const gw_op& op : kOps) sink->add(sink, {op.name.data(), op.name.size()});
}

gw_code Execute(gw_legacy* /*legacy*/, const gw_call* call, gw_result_sink* sink, gw_error* error) {
  return Guarded(error, [&] {
    std::vector<Tensor> inputs;
    for (size_t i = 0; i < call->num_args; ++i) {
      if (call->names[i] != nullptr) Fail(GW_INVALID_ARGUMENT, "it has no ", call->names[i]);
      if (call->args[i].kind == GW_VALUE_TENSOR) inputs.push_back(*call->args[i].as.tensor.handle);
    }
    if (inputs.size() != call->num_args || inputs.size() != call->op->num_inputs)
      Fail(GW_INVALID_ARGUMENT, "it takes ", call->op->num_inputs, " tensors, by position");
    const gw_value result = {GW_VALUE_TENSOR, {.tensor = {new gw_handle{call->op->run(inputs)}}}};
    sink->set(sink, &result, 1);
  });
}

constexpr gw_plugin kPlugin = {
    .struct_size = sizeof(gw_plugin),
    .abi_version = GW_PLUGIN_ABI_VERSION,
    .name = "mine",
    .op_prefix = "my.",
    .create = Create,
    .destroy = [](gw_legacy* legacy) { delete legacy; },
    .wrap = Wrap,
    .inspect = Inspect,
    .view = View,
    .retain = Retain,
    .release = Release,
    .find_op = FindOp,
    .list_ops = ListOps,
    .execute = Execute,
};

}  // namespace

const gw_plugin* gw_get_plugin() { return &kPlugin; }
