// The reference runtime's one kernel. The host, the GPU and the simulator all run this body.
#ifndef GANGWAY_BRIDGE_PLUGINS_REFERENCE_ELEMENTWISE_H_
#define GANGWAY_BRIDGE_PLUGINS_REFERENCE_ELEMENTWISE_H_

#include <cstdint>

#ifdef __CUDACC__
#define REF_HOST_DEVICE __host__ __device__
#else
#define REF_HOST_DEVICE
#endif

namespace reference {

// Computes out = a + b or, if `b` has no data, out = a * scale + shift.
struct Elementwise {
  static constexpr int32_t kMaxRank = 8;

  struct Operand {
    float* data;
    int64_t strides[kMaxRank];
  };

  // Computes the elements `first`, `first + step` and so on. It goes through `memory` for each
  // load and store, so that the simulator can check them.
  template <typename Memory>
  REF_HOST_DEVICE void Run(const Memory& memory, int64_t first, int64_t step) const {
    for (int64_t i = first; i < count; i += step) {
      const float x = memory.Load(Locate(a, i));
      const float y = b.data != nullptr ? x + memory.Load(Locate(b, i)) : Scale(x) + shift;
      memory.Store(Locate(out, i), y);
    }
  }

  REF_HOST_DEVICE float* Locate(const Operand& operand, int64_t index) const {
    float* element = operand.data;
    for (int32_t i = rank - 1; i > 0; --i) {
      element += index % shape[i] * operand.strides[i];
      index /= shape[i];
    }
    return element + index * operand.strides[0];
  }

  // Rounds the product, so that every device gives the same bits. On the host, the build's
  // -ffp-contract=off does that.
  REF_HOST_DEVICE float Scale(float x) const {
#ifdef __CUDA_ARCH__
    return __fmul_rn(x, scale);
#else
    return x * scale;
#endif
  }

  int64_t count;
  int32_t rank;
  int64_t shape[kMaxRank];
  Operand out, a, b;
  float scale, shift;
};

struct PlainMemory {
  REF_HOST_DEVICE float Load(const float* address) const { return *address; }
  REF_HOST_DEVICE void Store(float* address, float value) const { *address = value; }
};

}  // namespace reference

#endif  // GANGWAY_BRIDGE_PLUGINS_REFERENCE_ELEMENTWISE_H_
