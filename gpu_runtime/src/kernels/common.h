// What the kernels share: wide accesses, and positions in strided memory found with no division.
#ifndef GANGWAY_GPU_RUNTIME_SRC_KERNELS_COMMON_H_
#define GANGWAY_GPU_RUNTIME_SRC_KERNELS_COMMON_H_

#include <cstdint>

#ifdef __CUDACC__
#define GW_DEVICE __device__ __forceinline__
#define GW_PRAGMA(text) _Pragma(#text)
#define GW_UNROLL(...) GW_PRAGMA(unroll __VA_ARGS__)
#else
#define GW_DEVICE inline
#define GW_UNROLL(...)
#endif

namespace gangway::kernels {

inline constexpr int kBlockThreads = 256;
inline constexpr int kSharedBytes = 16384;

// The widest access that a thread can make.
struct alignas(16) Bytes16 {
  uint32_t words[4];
};

template <typename Unit>
inline constexpr int kLanes = 16 / sizeof(Unit);

// `vector` must be zero there.
template <typename Unit>
GW_DEVICE void SetLane(Bytes16& vector, int lane, Unit value) {
  if constexpr (sizeof(Unit) == 16) {
    vector = value;
  } else if constexpr (sizeof(Unit) == 8) {
    vector.words[2 * lane] = static_cast<uint32_t>(value);
    vector.words[2 * lane + 1] = static_cast<uint32_t>(value >> 32);
  } else {
    constexpr int kPerWord = 4 / sizeof(Unit);
    vector.words[lane / kPerWord] |= uint32_t{value} << (lane % kPerWord * (32 / kPerWord));
  }
}

// Divides a number below 2^63 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  static Divisor Of(int64_t value) {
    const auto wide = static_cast<unsigned __int128>(value);
    int shift = 0;
    while (uint64_t{1} << shift < wide) ++shift;
    return {value, static_cast<uint64_t>((((uint64_t{1} << shift) - wide) << 64) / wide + 1),
            shift};
  }

  GW_DEVICE int64_t Divide(int64_t number) const {
    const auto n = static_cast<uint64_t>(number);
#ifdef __CUDACC__
    const uint64_t high = __umul64hi(n, multiplier);
#else
    const auto high = static_cast<uint64_t>(static_cast<unsigned __int128>(n) * multiplier >> 64);
#endif
    return static_cast<int64_t>((high + n) >> shift);
  }

  int64_t value;
  uint64_t multiplier;
  int shift;
};

// Numbers the points of a box in row-major order, and finds each in the two sides of a copy.
struct Walk {
  // Dimensions of size 1 are dropped, so a tensor whose size fits 63 bits has fewer than this.
  static constexpr int kMaxRank = 64;

  struct Dimension {
    Divisor size;
    int64_t from_stride;  // in bytes
    int64_t to_stride;
  };
  struct Point {
    int64_t from;
    int64_t to;
    int64_t inner;  // its positions in the first two of `dims`
    int64_t outer;
  };

  GW_DEVICE Point At(int64_t number) const {
    Point point = {};
    const auto step = [&](const Dimension& dim) {
      const int64_t rest = dim.size.Divide(number);
      const int64_t position = number - rest * dim.size.value;
      point.from += position * dim.from_stride;
      point.to += position * dim.to_stride;
      number = rest;
      return position;
    };
    point.inner = step(dims[0]);
    point.outer = step(dims[1]);
    GW_UNROLL(1)
    for (int dim = 2; dim < rank; ++dim) step(dims[dim]);
    return point;
  }

  int rank;                  // at least 2
  Dimension dims[kMaxRank];  // innermost first
};

}  // namespace gangway::kernels

#endif  // GANGWAY_GPU_RUNTIME_SRC_KERNELS_COMMON_H_
