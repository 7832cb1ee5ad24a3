// Copies between any two layouts, in the order of the destination. That reads well too, unless the
// source runs along another dimension: see transpose.h.
#ifndef GANGWAY_GPU_RUNTIME_SRC_KERNELS_GATHER_H_
#define GANGWAY_GPU_RUNTIME_SRC_KERNELS_GATHER_H_

#include "common.h"

namespace gangway::kernels {

// Copies units `first` to `first + count` of the walk. Pointers and strides are multiples of a
// unit.
struct GatherArgs {
  static constexpr int kVectors = 2;  // for each thread
  static constexpr int kBlockBytes = kVectors * sizeof(Bytes16) * kBlockThreads;

  const char* from;
  char* to;
  int64_t first;
  int64_t count;
  bool wide;  // the destination is compact, and unit `first` of it is 16-byte aligned
  Walk walk;
};

template <typename Unit>
struct Gather {
  using Args = GatherArgs;

  template <typename Block>
  GW_DEVICE static void Run(const Block& block, const Args& args) {
    const int64_t done = block.index() * kBlockUnits;
    const int count =
        args.count - done < kBlockUnits ? static_cast<int>(args.count - done) : kBlockUnits;
    const int64_t first = args.first + done;
    block.Threads([&](int thread) {
      if (args.wide) return CopyVectors(block, args, first, count, thread);
      GW_UNROLL(2)
      for (int i = thread; i < count; i += kBlockThreads) CopyUnit(block, args, first + i);
    });
  }

 private:
  static constexpr int kBlockUnits = Args::kBlockBytes / sizeof(Unit);

  template <typename Block>
  GW_DEVICE static void CopyUnit(const Block& block, const Args& args, int64_t number) {
    const Walk::Point point = args.walk.At(number);
    block.Store(reinterpret_cast<Unit*>(args.to + point.to),
                block.Load(reinterpret_cast<const Unit*>(args.from + point.from)));
  }

  // Finds only the first unit of each vector, and steps to the others.
  template <typename Block>
  GW_DEVICE static void CopyVectors(const Block& block, const Args& args, int64_t first, int count,
                                    int thread) {
    const Walk::Dimension& inner = args.walk.dims[0];
    const Walk::Dimension& outer = args.walk.dims[1];
    const int64_t to_next_row = outer.from_stride - (inner.size.value - 1) * inner.from_stride;
    Bytes16 vectors[Args::kVectors] = {};
    Bytes16* targets[Args::kVectors] = {};
    GW_UNROLL()
    for (int v = 0; v < Args::kVectors; ++v) {
      const int i = (v * kBlockThreads + thread) * kLanes<Unit>;
      if (i >= count) continue;
      const Walk::Point point = args.walk.At(first + i);
      const int64_t left_in_plane =
          (outer.size.value - point.outer) * inner.size.value - point.inner;
      if (i + kLanes<Unit> > count || left_in_plane < kLanes<Unit>) {
        GW_UNROLL(1)
        for (int lane = 0; lane < kLanes<Unit> && i + lane < count; ++lane) {
          CopyUnit(block, args, first + i + lane);
        }
        continue;
      }
      const char* from = args.from + point.from;
      int left_in_row = AtMostLanes(inner.size.value - point.inner);
      GW_UNROLL()
      for (int lane = 0; lane < kLanes<Unit>; ++lane) {
        SetLane(vectors[v], lane, block.Load(reinterpret_cast<const Unit*>(from)));
        const bool row_ends = --left_in_row == 0;
        from += row_ends ? to_next_row : inner.from_stride;
        if (row_ends) left_in_row = AtMostLanes(inner.size.value);
      }
      targets[v] = reinterpret_cast<Bytes16*>(args.to + point.to);
    }
    GW_UNROLL()
    for (int v = 0; v < Args::kVectors; ++v) {
      if (targets[v] != nullptr) block.Store(targets[v], vectors[v]);
    }
  }

  GW_DEVICE static int AtMostLanes(int64_t count) {
    return count < kLanes<Unit> ? static_cast<int>(count) : kLanes<Unit>;
  }
};

}  // namespace gangway::kernels

#endif  // GANGWAY_GPU_RUNTIME_SRC_KERNELS_GATHER_H_
