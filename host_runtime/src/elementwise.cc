#include "elementwise.h"

namespace gangway::internal {

[[gnu::noinline]] void RunLargeElementwise(const Cpu& cpu, ElementwiseOp op, const float* a,
                                           const float* b, float* out, int64_t count) {
  constexpr int64_t kSize = sizeof(float);
  if (op == ElementwiseOp::kRelu) b = a;
  // In place, each line has just been read anyway.
  const int64_t arrays = a == b ? 2 : 3;
  const bool streaming = count * kSize >= cpu.streaming_bytes / arrays && out != a && out != b;
  const auto kernel = streaming ? cpu.vectors->stream_elementwise : cpu.vectors->elementwise;
  cpu.team.ForEachRange(count, cpu.grain_bytes / kSize, [&](int64_t begin, int64_t end) {
    kernel(op, a + begin, b + begin, out + begin, end - begin);
    if (streaming) cpu.vectors->end_streaming();
  });
}

}  // namespace gangway::internal
