// The built-in float32 ops.
#ifndef GANGWAY_GPU_RUNTIME_SRC_KERNELS_ELEMENTWISE_H_
#define GANGWAY_GPU_RUNTIME_SRC_KERNELS_ELEMENTWISE_H_

#include "common.h"

namespace gangway::kernels {

struct Add {
  static constexpr bool kBinary = true;
  GW_DEVICE static float Apply(float a, float b) { return a + b; }
};

struct Mul {
  static constexpr bool kBinary = true;
  GW_DEVICE static float Apply(float a, float b) { return a * b; }
};

struct Relu {
  static constexpr bool kBinary = false;
  GW_DEVICE static float Apply(float a, float /*unused*/) { return a < 0 ? 0 : a; }
};

template <int kCount>
struct alignas(kCount * sizeof(float)) Floats {
  float lanes[kCount];
};

struct ElementwiseArgs {
  // A thread loads this many items before it stores any, to keep the memory busy.
  static constexpr int kItems = 4;
  static constexpr int kBlockItems = kItems * kBlockThreads;

  const float* a;
  const float* b;   // equal to `a` for a unary op
  float* out;       // may equal `a` or `b`
  int64_t vectors;  // leading groups of four that are 16-byte aligned in all three
  int64_t scalars;  // that follow them

  bool flushes = false;        // takes denormal inputs and results for zero
  int64_t unsigned_zeros = 0;  // leading elements in which a result of -0 becomes +0
};

template <typename Op>
struct Elementwise {
  using Args = ElementwiseArgs;

  template <typename Block>
  GW_DEVICE static void Run(const Block& block, const Args& args) {
    Pass<4>(block, args, 0, args.vectors);
    Pass<1>(block, args, args.vectors * 4, args.scalars);
  }

 private:
  GW_DEVICE static float Compute(const Args& args, int64_t index, float a, float b) {
    const float least = args.flushes ? 0x1p-126F : 0;
    const auto flush = [least](float x) { return x > -least && x < least ? x * 0 : x; };
    const float result = flush(Op::Apply(flush(a), flush(b)));
    return !Op::kBinary && index < args.unsigned_zeros && result == 0 ? 0 : result;
  }

  template <int kWidth, typename Block>
  GW_DEVICE static void Pass(const Block& block, const Args& args, int64_t start, int64_t count) {
    using Item = Floats<kWidth>;
    const int64_t first = block.index() * Args::kBlockItems;
    if (first >= count) return;
    const auto* a = reinterpret_cast<const Item*>(args.a + start) + first;
    const auto* b = reinterpret_cast<const Item*>(args.b + start) + first;
    auto* out = reinterpret_cast<Item*>(args.out + start) + first;
    block.Threads([&](int thread) {
      Item x[Args::kItems];
      Item y[Args::kItems];
      GW_UNROLL()
      for (int item = 0, i = thread; item < Args::kItems; ++item, i += kBlockThreads) {
        if (i >= count - first) continue;
        x[item] = block.Load(a + i);
        y[item] = Op::kBinary ? block.Load(b + i) : x[item];
      }
      GW_UNROLL()
      for (int item = 0, i = thread; item < Args::kItems; ++item, i += kBlockThreads) {
        if (i >= count - first) continue;
        for (int lane = 0; lane < kWidth; ++lane) {
          const int64_t index = start + (first + i) * kWidth + lane;
          x[item].lanes[lane] = Compute(args, index, x[item].lanes[lane], y[item].lanes[lane]);
        }
        block.Store(out + i, x[item]);
      }
    });
  }
};

}  // namespace gangway::kernels

#endif  // GANGWAY_GPU_RUNTIME_SRC_KERNELS_ELEMENTWISE_H_
