#include "direct.h"

#include <array>

namespace gangway::testing {
namespace {

struct ResultSink : gw_result_sink {
  ResultSink()
      : gw_result_sink{[](gw_result_sink* self, const gw_value* values, size_t count) {
          ++static_cast<ResultSink*>(self)->calls;
          static_cast<ResultSink*>(self)->results.assign(values, values + count);
        }} {}

  int calls = 0;
  std::vector<gw_value> results;
};

}  // namespace

gw_memory MemoryOf(const DenseTensor& tensor, Drops& drops) {
  return {
      .struct_size = sizeof(gw_memory),
      .tensor = {.data = const_cast<void*>(tensor.buffer()->data()),
                 .device = {kDLCPU, 0},
                 .ndim = static_cast<int32_t>(tensor.shape().size()),
                 .dtype = *ToDLPack(tensor.dtype()),
                 .shape = const_cast<int64_t*>(tensor.shape().data()),
                 .strides = const_cast<int64_t*>(tensor.strides().data()),
                 .byte_offset = tensor.byte_offset()},
      .allocation_size = tensor.buffer()->size(),
      .flags = tensor.read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
      .owner = drops.AbiOwner(),
  };
}

gw_value Argument(const Handle& handle) {
  return {.kind = GW_VALUE_TENSOR, .as = {.tensor = {.handle = handle.get()}}};
}

gw_call CallOf(const gw_op* op, absl::Span<const gw_value> args) {
  static constexpr std::array<const char*, 4> kPositional{};
  return {sizeof(gw_call), op, args.data(), kPositional.data(), args.size(), {kDLCPU, 0}};
}

absl::Status Direct::StatusOf(std::string_view name, gw_code code, const AbiError& error) {
  if (code == GW_OK) return absl::OkStatus();
  Expect(code > GW_OK && code <= GW_UNAUTHENTICATED, name, " returned ", code, ", not a gw_code");
  Expect(!error.message.empty(), name, " failed with code ", code, ", and did not say why");
  return {static_cast<absl::StatusCode>(code), internal::Cat(name, " failed: ", error.message)};
}

Handle Direct::Own(gw_handle* handle) const {
  Expect(handle != nullptr, "a call succeeded, and gave a null handle");
  return {handle, [this](gw_handle* last) { instance->table.release(instance->legacy, last); }};
}

Handle Direct::Retain(const Handle& handle) const {
  return Own(instance->table.retain(instance->legacy, handle.get()));
}

Handle Direct::Wrap(const gw_memory& memory) const {
  gw_handle* handle = nullptr;
  Ok(Call("wrap", &gw_plugin::wrap, &memory, &handle));
  return Own(handle);
}

gw_tensor_info Direct::Inspect(const Handle& handle, absl::Span<int64_t> shape) const {
  gw_tensor_info info = {.struct_size = sizeof(info),
                         .shape_capacity = static_cast<int32_t>(shape.size()),
                         .shape = shape.data()};
  Ok(Call("inspect", &gw_plugin::inspect, handle.get(), &info));
  Expect(info.rank >= 0, "inspect gave the rank ", info.rank);
  return info;
}

DenseHostTensor Direct::View(const Handle& handle) const {
  std::vector<int64_t> shape(Inspect(handle).rank);
  std::vector<int64_t> strides(shape.size());
  gw_memory memory = {.struct_size = sizeof(memory),
                      .tensor = {.shape = shape.data(), .strides = strides.data()}};
  Ok(Call("view", &gw_plugin::view, handle.get(), &memory));
  const std::optional<DType> dtype = DTypeFromDLPack(memory.tensor.dtype);
  Expect(dtype.has_value(), "view gave a dtype that DLPack lacks");
  Expect(memory.tensor.device.device_type == kDLCPU, "view puts a host tensor on another device");
  Expect(std::cmp_equal(memory.tensor.ndim, shape.size()), "view and inspect give different ranks");
  std::shared_ptr<void> owner;
  if (memory.owner.drop != nullptr) owner = {memory.owner.context, memory.owner.drop};
  const MemoryInfo info = {.read_only = (memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0};
  absl::StatusOr<DenseHostTensor> view = DenseHostTensor::Create(
      Ok(Buffer::Adopt(memory.tensor.data, memory.allocation_size, std::move(owner), info)), *dtype,
      Ok(Layout::Strided(shape, strides)), memory.tensor.byte_offset);
  Expect(view.ok(), "view described the memory wrongly: ", internal::MessageOf(view.status()));
  return *std::move(view);
}

Direct::FoundOp Direct::Find(const char* name) const {
  FoundOp found;
  Ok(Call("find_op", &gw_plugin::find_op, name, &found.op, &found.flags));
  return found;
}

absl::StatusOr<Handle> Direct::Execute(const char* name, absl::Span<const gw_value> args,
                                       const gw_thread_state* state, Handle* releasable) const {
  gw_call call = CallOf(Find(name).op, args);
  call.thread_state = state;
  if (releasable != nullptr) {
    call.release_args = [](void* handle) { static_cast<Handle*>(handle)->reset(); };
    call.release_args_context = releasable;
  }
  ResultSink sink;
  if (absl::Status status = Call("execute", &gw_plugin::execute, &call, &sink); !status.ok()) {
    Expect(sink.calls == 0, name, " failed, and gave results too");
    return status;
  }
  Expect(sink.calls == 1, name, " called its result sink ", sink.calls, " times, not once");
  Expect(sink.results.size() == 1 && sink.results[0].kind == GW_VALUE_TENSOR, name,
         " should return one tensor");
  return Own(sink.results[0].as.tensor.handle);
}

}  // namespace gangway::testing
