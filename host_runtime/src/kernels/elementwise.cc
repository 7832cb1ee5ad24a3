#include "host_runtime/internal/kernels/elementwise.h"

#include "host_runtime/internal/base/float_mode.h"

namespace gangway::internal {

[[gnu::noinline]] void RunLargeElementwise(const Cpu& cpu, ElementwiseOp op, const float* a,
                                           const float* b, float* out, int64_t count) {
  constexpr int64_t kSize = sizeof(float);
  if (IsUnary(op)) b = a;
  // In place, each line has just been read anyway.
  const int64_t arrays = a == b ? 2 : 3;
  const bool streaming = count * kSize >= cpu.streaming_bytes / arrays && out != a && out != b;
  const auto kernel = streaming ? cpu.vectors->stream_elementwise : cpu.vectors->elementwise;
  const FloatMode mode = FloatMode::OfThisThread();
  cpu.team.ForEachRange(count, cpu.grain_bytes / kSize, [&](int64_t begin, int64_t end) {
    const FloatMode::Scope as_the_caller(mode);
    kernel(op, a + begin, b + begin, out + begin, end - begin);
    if (streaming) cpu.vectors->end_streaming();
  });
}

[[gnu::noinline]] void RunAsTensorFlow(const Cpu& cpu, ElementwiseOp op, const float* a,
                                       const float* b, float* out, int64_t count) {
  const FloatMode::Scope flushing(FloatMode::Flushing());
  const int64_t whole = UnsignedZeros(op, count);
  if (whole != 0) RunElementwise(cpu, ElementwiseOp::kPositivePart, a, b, out, whole);
  RunElementwise(cpu, op, a + whole, b + whole, out + whole, count - whole);
}

}  // namespace gangway::internal
