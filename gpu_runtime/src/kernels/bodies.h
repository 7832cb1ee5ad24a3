// What one thread of each GPU kernel does. nvcc compiles these for hardware (kernels.cu) and the
// simulator calls them per thread, so both run the same code.
//
// A body reaches memory only through its `Thread`, which provides:
//   int64_t index() const;   this thread's number in the whole grid
//   int64_t count() const;   the number of threads in the grid
//   T Load(const T*) const;  and  void Store(T*, T) const;
#ifndef GANGWAY_GPU_RUNTIME_SRC_KERNELS_BODIES_H_
#define GANGWAY_GPU_RUNTIME_SRC_KERNELS_BODIES_H_

#include <cstdint>

#ifdef __CUDACC__
#define GW_HOST_DEVICE __host__ __device__
#else
#define GW_HOST_DEVICE
#endif

// Calls X(symbol, body) for every kernel. Each takes its body's `Args` as its one parameter.
#define GW_FOR_EACH_KERNEL(X)                                           \
  X(gw_add_f32, gangway::kernels::Elementwise<gangway::kernels::Add>)   \
  X(gw_mul_f32, gangway::kernels::Elementwise<gangway::kernels::Mul>)   \
  X(gw_relu_f32, gangway::kernels::Elementwise<gangway::kernels::Relu>) \
  X(gw_strided_copy, gangway::kernels::StridedCopy)

namespace gangway::kernels {

struct Add {
  static constexpr bool kBinary = true;
  GW_HOST_DEVICE static float Apply(float a, float b) { return a + b; }
};

struct Mul {
  static constexpr bool kBinary = true;
  GW_HOST_DEVICE static float Apply(float a, float b) { return a * b; }
};

struct Relu {
  static constexpr bool kBinary = false;
  GW_HOST_DEVICE static float Apply(float a, float /*unused*/) { return a < 0 ? 0 : a; }
};

struct alignas(16) Float4 {
  float lanes[4];
};

struct ElementwiseArgs {
  const float* a;
  const float* b;  // equal to `a` for a unary op
  float* out;      // may equal `a` or `b`
  int64_t count;
  int64_t vectors;  // how many leading groups of four are 16-byte aligned in all three
};

template <typename Op>
struct Elementwise {
  using Args = ElementwiseArgs;

  template <typename Thread>
  GW_HOST_DEVICE static void Run(const Thread& thread, const Args& args) {
    for (int64_t i = thread.index(); i < args.vectors; i += thread.count()) {
      Float4 a = thread.Load(reinterpret_cast<const Float4*>(args.a) + i);
      const Float4 b = Op::kBinary ? thread.Load(reinterpret_cast<const Float4*>(args.b) + i) : a;
      for (int lane = 0; lane < 4; ++lane) a.lanes[lane] = Op::Apply(a.lanes[lane], b.lanes[lane]);
      thread.Store(reinterpret_cast<Float4*>(args.out) + i, a);
    }
    for (int64_t i = args.vectors * 4 + thread.index(); i < args.count; i += thread.count()) {
      const float a = thread.Load(args.a + i);
      thread.Store(args.out + i, Op::Apply(a, Op::kBinary ? thread.Load(args.b + i) : a));
    }
  }
};

struct StridedCopy {
  // Dimensions of size 1 are dropped, so a tensor whose size fits 63 bits has fewer than this.
  static constexpr int kMaxRank = 64;

  // Copies units `first` to `first + count`, numbered in row-major order. Strides are in bytes.
  struct Args {
    const char* from;
    char* to;
    int64_t first;
    int64_t count;
    int32_t unit;  // 1, 2, 4, 8 or 16 bytes; both pointers and all strides are multiples of it
    int32_t rank;
    int64_t shape[kMaxRank];
    int64_t from_strides[kMaxRank];
    int64_t to_strides[kMaxRank];
  };

  template <typename Thread>
  GW_HOST_DEVICE static void Run(const Thread& thread, const Args& args) {
    switch (args.unit) {
      case 1:
        return Copy<uint8_t>(thread, args);
      case 2:
        return Copy<uint16_t>(thread, args);
      case 4:
        return Copy<uint32_t>(thread, args);
      case 8:
        return Copy<uint64_t>(thread, args);
      default:
        return Copy<Bytes16>(thread, args);
    }
  }

 private:
  struct alignas(16) Bytes16 {
    uint64_t halves[2];
  };

  template <typename Unit, typename Thread>
  GW_HOST_DEVICE static void Copy(const Thread& thread, const Args& args) {
    for (int64_t i = thread.index(); i < args.count; i += thread.count()) {
      int64_t rest = args.first + i;
      int64_t from = 0;
      int64_t to = 0;
      for (int dim = args.rank - 1; dim >= 0; --dim) {
        const int64_t outer = dim == 0 ? 0 : rest / args.shape[dim];
        const int64_t position = rest - outer * args.shape[dim];
        from += position * args.from_strides[dim];
        to += position * args.to_strides[dim];
        rest = outer;
      }
      thread.Store(reinterpret_cast<Unit*>(args.to + to),
                   thread.Load(reinterpret_cast<const Unit*>(args.from + from)));
    }
  }
};

}  // namespace gangway::kernels

#endif  // GANGWAY_GPU_RUNTIME_SRC_KERNELS_BODIES_H_
