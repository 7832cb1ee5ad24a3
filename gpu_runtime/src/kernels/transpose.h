// Copies between layouts that run along different dimensions. A block reads a tile into shared
// memory along the source's, and writes it out along the destination's, so that both are coalesced.
#ifndef GANGWAY_GPU_RUNTIME_SRC_KERNELS_TRANSPOSE_H_
#define GANGWAY_GPU_RUNTIME_SRC_KERNELS_TRANSPOSE_H_

#include "common.h"

namespace gangway::kernels {

// A tile as one side of the copy has it: in rows along that side's own dimension. The source's rows
// are the destination's columns.
struct TileSide {
  // Exact for the few units of a tile.
  GW_DEVICE int RowOf(int unit) const { return static_cast<int>(unit * reciprocal >> 32); }

  int64_t size;         // of the whole dimension
  int64_t unit_stride;  // in bytes
  int64_t row_stride;
  int64_t reciprocal;  // 2^32 / width, rounded up
  int width;           // units in a row
  bool wide;           // every 16 bytes of the tile, in this order, are one aligned vector here
};

struct TransposeArgs {
  const char* from;
  char* to;
  TileSide source;
  TileSide target;
  int swizzle;  // see Transpose::InShared
  Walk tiles;   // along the source's dimension, then the destination's, then the others
};

template <typename Unit>
struct Transpose {
  using Args = TransposeArgs;

  template <typename Block>
  GW_DEVICE static void Run(const Block& block, const Args& args) {
    const Walk::Point tile = args.tiles.At(block.index());
    const int across = Clipped(args.source, tile.inner);
    const int down = Clipped(args.target, tile.outer);
    block.Threads([&](int thread) {
      Read(block, args, {args.source, args.from + tile.from, across, down}, thread);
    });
    block.Barrier();
    block.Threads([&](int thread) {
      Write(block, args, {args.target, args.to + tile.to, down, across}, thread);
    });
  }

 private:
  static constexpr int kVectors = kSharedBytes / sizeof(Bytes16) / kBlockThreads;

  // The part of a tile that lies inside the tensor. Its units are numbered row by row.
  template <typename Byte>
  struct Part {
    GW_DEVICE int end() const { return rows * side.width; }
    GW_DEVICE bool Has(int i) const {
      return i < end() && i - side.RowOf(i) * side.width < columns;
    }
    GW_DEVICE Byte* At(int i) const {
      const int row = side.RowOf(i);
      return origin + row * side.row_stride + (i - row * side.width) * side.unit_stride;
    }

    const TileSide& side;
    Byte* origin;
    int columns;
    int rows;
  };

  GW_DEVICE static int Clipped(const TileSide& side, int64_t tile) {
    const int64_t left = side.size - tile * side.width;
    return left < side.width ? static_cast<int>(left) : side.width;
  }

  // The tile lies there in the source's order. Threads that write neighbouring vectors read rows
  // that are a multiple of all the banks apart, so every few rows have their vectors in another
  // order.
  template <typename T, typename Block>
  GW_DEVICE static T& InShared(const Block& block, const Args& args, int source_unit) {
    const int byte = source_unit * static_cast<int>(sizeof(Unit));
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(block.shared()) +
                                 (byte ^ (byte >> args.swizzle & 0x70)));
  }

  template <typename Block>
  GW_DEVICE static void Read(const Block& block, const Args& args, Part<const char> part,
                             int thread) {
    const auto read_unit = [&](int i) {
      if (!part.Has(i)) return;
      InShared<Unit>(block, args, i) = block.Load(reinterpret_cast<const Unit*>(part.At(i)));
    };
    if (!part.side.wide) {
      // All the loads of a turn come before its stores, to keep the memory busy.
      constexpr int kTurn = sizeof(Unit) < 8 ? 8 : 4;
      for (int first = thread; first < part.end(); first += kTurn * kBlockThreads) {
        Unit units[kTurn] = {};
        GW_UNROLL()
        for (int u = 0, i = first; u < kTurn; ++u, i += kBlockThreads) {
          if (part.Has(i)) units[u] = block.Load(reinterpret_cast<const Unit*>(part.At(i)));
        }
        GW_UNROLL()
        for (int u = 0, i = first; u < kTurn; ++u, i += kBlockThreads) {
          if (i < part.end()) InShared<Unit>(block, args, i) = units[u];
        }
      }
      return;
    }
    Bytes16 vectors[kVectors] = {};
    GW_UNROLL()
    for (int v = 0; v < kVectors; ++v) {
      const int i = (v * kBlockThreads + thread) * kLanes<Unit>;
      if (part.Has(i + kLanes<Unit> - 1))
        vectors[v] = block.Load(reinterpret_cast<const Bytes16*>(part.At(i)));
    }
    GW_UNROLL()
    for (int v = 0; v < kVectors; ++v) {
      const int i = (v * kBlockThreads + thread) * kLanes<Unit>;
      if (part.Has(i + kLanes<Unit> - 1)) {
        InShared<Bytes16>(block, args, i) = vectors[v];
      } else if (part.Has(i)) {
        GW_UNROLL(1)
        for (int lane = 0; lane < kLanes<Unit>; ++lane) read_unit(i + lane);
      }
    }
  }

  template <typename Block>
  GW_DEVICE static void Write(const Block& block, const Args& args, Part<char> part, int thread) {
    const int height = part.side.width;
    const int width = args.source.width;
    const auto write_unit = [&](int i) {
      if (!part.Has(i)) return;
      const int row = part.side.RowOf(i);
      block.Store(reinterpret_cast<Unit*>(part.At(i)),
                  InShared<Unit>(block, args, (i - row * height) * width + row));
    };
    if (!part.side.wide) {
      GW_UNROLL(4)
      for (int i = thread; i < part.end(); i += kBlockThreads) write_unit(i);
      return;
    }
    GW_UNROLL()
    for (int v = 0; v < kVectors; ++v) {
      const int i = (v * kBlockThreads + thread) * kLanes<Unit>;
      if (!part.Has(i)) continue;
      if (!part.Has(i + kLanes<Unit> - 1)) {
        GW_UNROLL(1)
        for (int lane = 0; lane < kLanes<Unit>; ++lane) write_unit(i + lane);
        continue;
      }
      const int row = part.side.RowOf(i);
      int source_unit = (i - row * height) * width + row;
      Bytes16 vector = {};
      GW_UNROLL()
      for (int lane = 0; lane < kLanes<Unit>; ++lane) {
        SetLane(vector, lane, InShared<Unit>(block, args, source_unit));
        source_unit += width;
        if (source_unit >= height * width) source_unit -= height * width - 1;  // the next column
      }
      block.Store(reinterpret_cast<Bytes16*>(part.At(i)), vector);
    }
  }
};

}  // namespace gangway::kernels

#endif  // GANGWAY_GPU_RUNTIME_SRC_KERNELS_TRANSPOSE_H_
