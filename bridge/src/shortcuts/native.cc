// A built-in kernel on small host tensors.
#include "plain.h"
#include "shortcuts.h"

namespace gangway::internal {
namespace {

// Null unless it is small, compact, aligned float32.
Ref<TensorBox> PlainFloats(const Value& argument) {
  Ref<TensorBox> found;
  const auto* handle = argument.As<TensorHandle>();
  if (handle == nullptr) return found;
  handle->state().Peek([&](TensorBox& value, absl::Span<const HandleState::Form> /*forms*/) {
    const DenseTensor* dense = AsDenseHost(value);
    if (dense == nullptr || dense->dtype() != DType::kFloat32 || !dense->layout().is_compact() ||
        dense->size_bytes() > kSmallBytes / 2 || !IsPlain(*dense) ||
        reinterpret_cast<uintptr_t>(dense->data()) % sizeof(float) != 0) [[unlikely]] {
      return false;
    }
    found = Ref<TensorBox>::Share(&value);
    return true;
  });
  return found;
}

}  // namespace

[[gnu::flatten]] bool TryPlainNative(Core& core, const Call& call, Values& values) {
  const std::optional<Arithmetic> op = call.kernels[0]->builtin;
  if (!op || call.options->allocator || call.args.size() != (IsUnary(op->op) ? 1 : 2))
      [[unlikely]] {
    return false;
  }
  const Ref<TensorBox> first = PlainFloats(call.args.front());
  const Ref<TensorBox> last = PlainFloats(call.args.back());
  if (!first || !last) [[unlikely]] {
    return false;
  }
  const DenseTensor& a = *AsDenseHost(*first);
  const DenseTensor& b = *AsDenseHost(*last);
  if (a.shape() != b.shape()) [[unlikely]] {
    return false;
  }

  const Environment& environment = core.router().environment();
  OpCounters& counters = call.op->counters;
  const SampledTimer timer(counters.native_calls, counters.native_ns);
  absl::StatusOr<Ref<Buffer>> buffer = Buffer::Allocate(a.size_bytes(), environment.host_allocator);
  if (!buffer.ok()) [[unlikely]] {
    return false;
  }
  op->Run(environment.cpu, static_cast<const float*>(a.data()), static_cast<const float*>(b.data()),
          static_cast<float*>(const_cast<void*>((*buffer)->data())), a.num_elements());
  values.emplace_back(
      DenseHostTensor(Trusted(), DenseTensor(Trusted(), *std::move(buffer), a.dtype(), a.shape(),
                                             a.num_elements(), 0, a.size_bytes())));
  counters.native_calls.Add();
  return true;
}

}  // namespace gangway::internal
