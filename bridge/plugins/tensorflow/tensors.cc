#include "tensors.h"

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "dtypes.h"

namespace gangway::tf {
namespace {

void ReadShape(TFE_TensorHandle* handle, std::span<int64_t> shape, const CallStatus& status) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    shape[dim] = TFE_TensorHandleDim(handle, static_cast<int>(dim), status);
    if (shape[dim] < 0) status.Check();
  }
}

// Waits for the tensor, and then for its device. TensorFlow would do it the other way round, and so
// miss work that an asynchronous executor had yet to queue.
void* FinishedBytes(TFE_TensorHandle* handle, const Device& holder, const CallStatus& status) {
  const auto restore = holder.driver.KeepContext();
  if (holder.is_gpu()) [[unlikely]] {
    TFE_TensorHandleGetStatus(handle, status);
    status.Check();
  }
  void* data = TFE_TensorHandleDevicePointer(handle, status);
  status.Check();
  return data;
}

// TensorFlow checks none of this. It reads out of bounds, or aborts in the first op.
void CheckLayout(const gw_memory& memory, int64_t size) {
  const DLTensor& tensor = memory.tensor;
  if (tensor.data == nullptr) Reject("its data is null");
  if (tensor.byte_offset > memory.allocation_size ||
      std::cmp_greater(size, memory.allocation_size - tensor.byte_offset)) {
    Reject("it needs ", size, " bytes from offset ", tensor.byte_offset,
           ", but its allocation has ", memory.allocation_size);
  }
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  if (address % kAlignment != 0) {
    Reject("its data is ", address % kAlignment, " bytes past a ", kAlignment,
           "-byte boundary. Copy it to aligned memory");
  }
  int64_t stride = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != stride) {
      Reject("it is not compact and row-major. Copy it to memory that is");
    }
    stride *= tensor.shape[dim];
  }
}

// TensorFlow keeps one pointer for a deallocator, and an owner is two. But nearly all owners have
// the same function, so the first one seen is kept here.
std::atomic<void (*)(void*)> usual_drop{nullptr};

bool IsUsual(void (*drop)(void*)) {
  void (*usual)(void*) = usual_drop.load(std::memory_order_relaxed);
  return drop != nullptr &&
         (usual != nullptr ? usual == drop : usual_drop.compare_exchange_strong(usual, drop));
}

// Takes `owner` only on success.
HandlePtr Adopt(const Context& context, const Device& device, TF_DataType type,
                std::span<const int64_t> shape, void* data, size_t size, gw_owner owner) {
  const CallStatus status;
  const auto rank = static_cast<int>(shape.size());
  // An empty name means the host. It spares TensorFlow a look-up, which is all that can fail.
  if (&device == &context.host() && IsUsual(owner.drop)) [[likely]] {
    const auto drop = [](void* /*data*/, size_t /*size*/, void* argument) {
      usual_drop.load(std::memory_order_relaxed)(argument);
    };
    return HandlePtr(TFE_NewTensorHandleFromDeviceMemory(
        context.get(), "", type, shape.data(), rank, data, size, drop, owner.context, status));
  }
  const auto deallocate = [](void* /*data*/, size_t /*size*/, void* argument) {
    const std::unique_ptr<gw_owner> held(static_cast<gw_owner*>(argument));
    if (held->drop != nullptr) held->drop(held->context);
  };
  // TensorFlow deallocates when it fails too, so the owner goes in afterwards.
  auto* held = new gw_owner{};
  HandlePtr handle(TFE_NewTensorHandleFromDeviceMemory(context.get(), device.name.c_str(), type,
                                                       shape.data(), rank, data, size, deallocate,
                                                       held, status));
  if (handle == nullptr) status.Throw();
  *held = owner;
  return handle;
}

uint32_t FormOf(TF_DataType type) {
  if (Describe(type).is_dense()) return GW_FORM_DENSE;
  return type == TF_STRING ? GW_FORM_STRINGS : GW_FORM_OPAQUE;
}

void DropHandle(void* handle) { TFE_DeleteTensorHandle(static_cast<TFE_TensorHandle*>(handle)); }

}  // namespace

int64_t ByteSize(std::span<const int64_t> shape, int64_t element_size) {
  if (shape.size() > kMaxRank) {
    Reject("rank ", shape.size(), " is above TensorFlow's limit of ", kMaxRank);
  }
  // In order, as TensorFlow does it: a zero does not excuse an overflow before it.
  int64_t size = 1;
  bool valid = true;
  for (const int64_t extent : shape) {
    valid = valid && extent >= 0 && !__builtin_mul_overflow(size, extent, &size);
  }
  if (valid && !__builtin_mul_overflow(size, element_size, &size)) return size;
  Reject("shape [", absl::StrJoin(shape, ","), "] is negative or too large");
}

Shape ShapeOf(TFE_TensorHandle* handle) {
  const CallStatus status;
  const int rank = TFE_TensorHandleNumDims(handle, status);
  status.Check();
  Shape shape(rank);
  ReadShape(handle, shape, status);
  return shape;
}

TF_DataType TypeOf(const gw_value& tensor) {
  const auto& [handle, form, dtype, rank] = tensor.as.tensor;
  if (handle != nullptr) return TFE_TensorHandleDataType(FromAbi(handle));
  if (form == GW_FORM_STRINGS) return TF_STRING;
  return form == GW_FORM_DENSE ? FindType(dtype).value_or(TF_NO_TYPE) : TF_NO_TYPE;
}

[[gnu::flatten]] HandlePtr Wrap(const Context& context, const gw_memory& memory) {
  const DLTensor& tensor = memory.tensor;
  const std::optional<TF_DataType> type = FindType(tensor.dtype);
  if (!type) {
    Reject("TensorFlow has no dtype with DLPack code ", +tensor.dtype.code, ", ",
           +tensor.dtype.bits, " bits and ", tensor.dtype.lanes, " lanes");
  }
  if (tensor.ndim < 0) Reject("rank ", tensor.ndim, " is negative");
  const std::span<const int64_t> shape(tensor.shape, tensor.ndim);
  const int64_t size = ByteSize(shape, tensor.dtype.bits / 8);
  const Device& device = context.DeviceAt(tensor.device);

  void* data = nullptr;
  if (size != 0) {
    CheckLayout(memory, size);
    data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  }
  return Adopt(context, device, *type, shape, data, size, memory.owner);
}

[[gnu::flatten]] void Inspect(const Context& context, TFE_TensorHandle* handle,
                              gw_tensor_info& info) {
  const Device& holder = context.HolderOf(handle);
  const TF_DataType type = TFE_TensorHandleDataType(handle);
  const DType& dtype = Describe(type);
  info.form = FormOf(type);
  info.flags = !holder.is_gpu() && context.LabelledGpu(handle) ? GW_TENSOR_HOST_RESIDENT : 0;
  info.dtype = dtype.dense;
  info.device = holder.place;
  info.storage_id = 0;
  info.opaque_kind = info.form == GW_FORM_OPAQUE ? dtype.name : nullptr;

  const CallStatus status;
  info.rank = TFE_TensorHandleNumDims(handle, status);
  if (info.rank < 0) status.Check();
  if (info.rank > info.shape_capacity) return;
  ReadShape(handle, std::span(info.shape, info.rank), status);
}

[[gnu::flatten]] void View(const Context& context, TFE_TensorHandle* handle, gw_memory& memory) {
  const DType& dtype = Describe(TFE_TensorHandleDataType(handle));
  if (!dtype.is_dense()) Reject("a ", dtype.name, " tensor has no dense form");
  // Inspect has refused any handle that is on none of the context's devices.
  const Device& holder = context.has_gpus() ? context.HolderOf(handle) : context.host();
  const CallStatus status;
  void* data = FinishedBytes(handle, holder, status);

  DLTensor& tensor = memory.tensor;
  tensor.ndim = TFE_TensorHandleNumDims(handle, status);
  if (tensor.ndim < 0) status.Check();
  ReadShape(handle, std::span(tensor.shape, tensor.ndim), status);
  // Unsigned, because the extents behind a zero may overflow, in strides that mean nothing.
  uint64_t count = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    tensor.strides[dim] = static_cast<int64_t>(count);
    count *= tensor.shape[dim];
  }
  if (data == nullptr && count != 0) {
    Fail(GW_FAILED_PRECONDITION, "the op that made this tensor gave it no value");
  }
  tensor.data = data;
  tensor.byte_offset = 0;
  tensor.device = holder.place;
  tensor.dtype = dtype.dense;
  memory.allocation_size = count * (dtype.dense.bits / 8);
  memory.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  // A handle never changes its buffer, and TensorFlow reuses none that a live handle refers to.
  memory.owner = {TFE_TensorHandleCopySharingTensor(handle, status), DropHandle};
}

HandlePtr MakeStrings(const Context& context, std::span<const int64_t> shape,
                      const gw_bytes* strings) {
  const int64_t size = ByteSize(shape, sizeof(TF_TString));
  const CallStatus status;
  // Unlike TF_AllocateTensor, this constructs the strings and later destroys them.
  const TensorPtr tensor(TFE_AllocateHostTensor(context.get(), TF_STRING, shape.data(),
                                                static_cast<int>(shape.size()), status));
  status.Check();
  // An empty tensor has no buffer, and asking for its data crashes.
  auto* elements = size == 0 ? nullptr : static_cast<TF_TString*>(TF_TensorData(tensor.get()));
  if (elements == nullptr && size != 0) {
    Fail(GW_RESOURCE_EXHAUSTED, "cannot allocate ", size, " bytes");
  }
  for (size_t i = 0; i < size / sizeof(TF_TString); ++i) {
    if (strings[i].size != 0) TF_StringCopy(&elements[i], strings[i].data, strings[i].size);
  }
  HandlePtr handle(TFE_NewTensorHandleFromTensor(context.get(), tensor.get(), status));
  status.Check();
  return handle;
}

void ReadStrings(const Context& context, TFE_TensorHandle* handle, gw_bytes_sink& sink) {
  if (const TF_DataType type = TFE_TensorHandleDataType(handle); type != TF_STRING) {
    Reject("a ", TypeName(type), " tensor does not hold strings");
  }
  const void* data = HostBytes(context, handle);
  const CallStatus status;
  const int64_t count = TFE_TensorHandleNumElements(handle, status);
  status.Check();
  for (const TF_TString& element : std::span(static_cast<const TF_TString*>(data), count)) {
    sink.add(&sink, {TF_StringGetDataPointer(&element), TF_StringGetSize(&element)});
  }
}

const void* HostBytes(const Context& context, TFE_TensorHandle* handle) {
  const Device& holder = context.HolderOf(handle);
  if (holder.is_gpu()) Reject("the tensor is on ", holder.name, ". Copy it to the host");
  // From 2.22, asking a handle for the address of strings aborts. This shares the handle's buffer.
  const CallStatus status;
  const TensorPtr tensor(TFE_TensorHandleResolve(handle, status));
  status.Check();
  return ByteSize(ShapeOf(handle), 1) != 0 ? TF_TensorData(tensor.get()) : nullptr;
}

HandlePtr Relabel(const Context& context, TFE_TensorHandle* handle, const Device& device) {
  if (!device.is_gpu()) return context.CopyTo(handle, device);
  Shape shape = ShapeOf(handle);
  Shape strides(shape.size());
  gw_memory memory = {.tensor = {.shape = shape.data(), .strides = strides.data()}};
  View(context, handle, memory);
  try {
    return Adopt(context, device, TFE_TensorHandleDataType(handle), shape, memory.tensor.data,
                 memory.allocation_size, memory.owner);
  } catch (...) {
    memory.owner.drop(memory.owner.context);
    throw;
  }
}

}  // namespace gangway::tf
