// Copies one tile, with the instruction set that vector_kernels.cc is being compiled for.
#if defined(GANGWAY_HOST_RUNTIME_SRC_VECTOR_COPY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef GANGWAY_HOST_RUNTIME_SRC_VECTOR_COPY_INL_H_
#undef GANGWAY_HOST_RUNTIME_SRC_VECTOR_COPY_INL_H_
#else
#define GANGWAY_HOST_RUNTIME_SRC_VECTOR_COPY_INL_H_
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "host_runtime/internal/kernels/vector_kernels.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gangway::internal::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// The bytes within which an interleaving instruction works.
inline constexpr int64_t kBlockBytes = 16;
inline constexpr auto kVectorBytes = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<uint8_t>()));

template <typename D>
HWY_INLINE hn::Vec<D> Read(D d, const char* from) {
  return hn::BitCast(
      d, hn::LoadU(hn::Repartition<uint8_t, D>(), reinterpret_cast<const uint8_t*>(from)));
}

template <typename V>
HWY_INLINE void Write(V vector, char* to) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, reinterpret_cast<uint8_t*>(to));
}

// The address need not be valid.
HWY_INLINE void Prefetch(const char* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// A store has to read its line first, and the processor does not look far enough ahead for that.
inline constexpr int64_t kWriteAheadBytes = 2048;

// Fills a tile's rows, which are contiguous and at least a vector long. `reader_of(source_row)`
// gives a function from an offset in the row to the vector that goes there.
template <typename ReaderOf>
HWY_INLINE void WriteRows(const Tile& tile, ReaderOf reader_of) {
  const auto [from, to, rows, columns, element] = tile;
  const int64_t size = columns.size * element;
  const int64_t ahead =
      size > kWriteAheadBytes ? kWriteAheadBytes : kWriteAheadBytes / size * rows.to_stride;
  for (int64_t row = 0; row < rows.size; ++row) {
    const auto read = reader_of(from + row * rows.from_stride);
    char* target = to + row * rows.to_stride;
    int64_t at = 0;
    for (; at + kCacheLineBytes <= size; at += kCacheLineBytes) {
      Prefetch(target, at + ahead);
#pragma GCC unroll 4
      for (int64_t part = at; part < at + kCacheLineBytes; part += kVectorBytes)
        Write(read(part), target + part);
    }
    // The last vector moves back to fit.
    for (; at < size; at += kVectorBytes) {
      const int64_t part = std::min(at, size - kVectorBytes);
      Write(read(part), target + part);
    }
  }
}

// ---- An element at a time ----

// Moves an element of kWidth bytes, or one of up to twice that as two parts that overlap.
template <int64_t kWidth, bool kExact>
HWY_NOINLINE void MoveElements(const Tile& tile) {
  const auto [from, to, rows, columns, element] = tile;
  for (int64_t row = 0; row < rows.size; ++row) {
    const char* source = from + row * rows.from_stride;
    char* target = to + row * rows.to_stride;
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns.size; ++column) {
      const char* in = source + column * columns.from_stride;
      char* out = target + column * columns.to_stride;
      std::memcpy(out, in, kWidth);
      if (!kExact) std::memcpy(out + element - kWidth, in + element - kWidth, kWidth);
    }
  }
}

inline void CopyElements(Tile tile) {
  // The inner loop takes the shorter steps, unless that would make it too short to be worth one.
  constexpr int64_t kShort = 8;
  const auto step = [](const CopyDimension& dim) {
    return std::abs(dim.from_stride) + std::abs(dim.to_stride);
  };
  if (std::min(tile.rows.size, tile.columns.size) < kShort ? tile.rows.size > tile.columns.size
                                                           : step(tile.rows) < step(tile.columns)) {
    std::swap(tile.rows, tile.columns);
  }
  const int64_t size = tile.element;
  if (size == 1) return MoveElements<1, true>(tile);
  if (size == 2) return MoveElements<2, true>(tile);
  if (size == 3) return MoveElements<2, false>(tile);
  if (size == 4) return MoveElements<4, true>(tile);
  if (size < 8) return MoveElements<4, false>(tile);
  if (size == 8) return MoveElements<8, true>(tile);
  if (size < 16) return MoveElements<8, false>(tile);
  if (size == 16) return MoveElements<16, true>(tile);
  if (size <= 32) return MoveElements<16, false>(tile);
  if (size <= 64) return MoveElements<32, false>(tile);
  MoveElements<64, false>(tile);
}

// Copies the columns from `first` on, which were too few for a vector.
inline void CopyLastColumns(Tile tile, int64_t first) {
  if (first == tile.columns.size) return;
  tile.from += first * tile.columns.from_stride;
  tile.to += first * tile.columns.to_stride;
  tile.columns.size -= first;
  CopyElements(tile);
}

// ---- A vector at a time. The destination's rows are contiguous. ----

// For a source whose columns are contiguous. It takes a vector from each of a few columns, and
// transposes the squares of one block a side that they make.
template <int64_t kElement, typename D>
HWY_NOINLINE void Transpose(D d, const Tile& tile) {
  constexpr int64_t kSide = kBlockBytes / kElement;
  constexpr auto kBlocks = static_cast<int64_t>(sizeof(hn::Vec<D>)) / kBlockBytes;
  constexpr int64_t kRows = kBlocks * kSide;
  // Each column is too short a run for the hardware to see the next one coming.
  constexpr int64_t kAhead = std::max<int64_t>(kSide, 8);
  const auto [from, to, rows, columns, element] = tile;
  // The last step each way moves back to fit, and so copies some elements again.
  for (int64_t next_column = 0; next_column < columns.size; next_column += kSide) {
    const int64_t column = std::min(next_column, columns.size - kSide);
    for (int64_t next_row = 0; next_row < rows.size; next_row += kRows) {
      const int64_t row = std::min(next_row, rows.size - kRows);
      const char* source = from + column * columns.from_stride + row * kElement;
      char* target = to + row * rows.to_stride + column * kElement;
      if (next_row * kElement % kCacheLineBytes == 0) {
#pragma GCC unroll 16
        for (int64_t i = 0; i < kSide; ++i) Prefetch(source, (i + kAhead) * columns.from_stride);
      }
      // Nor can it follow so many rows.
      if (next_column * kElement % kCacheLineBytes == 0) {
#pragma GCC unroll 16
        for (int64_t i = 0; i < kRows; ++i)
          Prefetch(target, i * rows.to_stride + 2 * kCacheLineBytes);
      }
      hn::Vec<D> lines[kSide];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kSide; ++i) lines[i] = Read(d, source + i * columns.from_stride);
#pragma GCC unroll 4
      for (int64_t round = 1; round < kSide; round *= 2) {
        hn::Vec<D> shuffled[kSide];
#pragma GCC unroll 8
        for (int64_t i = 0; i < kSide / 2; ++i) {
          shuffled[2 * i] = hn::InterleaveLower(d, lines[i], lines[i + kSide / 2]);
          shuffled[2 * i + 1] = hn::InterleaveUpper(d, lines[i], lines[i + kSide / 2]);
        }
#pragma GCC unroll 16
        for (int64_t i = 0; i < kSide; ++i) lines[i] = shuffled[i];
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < kSide; ++i) {
        if constexpr (kBlocks == 2) {
          const hn::Half<D> half;
          Write(hn::LowerHalf(half, lines[i]), target + i * rows.to_stride);
          Write(hn::UpperHalf(half, lines[i]), target + (kSide + i) * rows.to_stride);
        } else {
          Write(lines[i], target + i * rows.to_stride);
        }
      }
    }
  }
}

// Planes to pixels: the columns are kChannels planes, and the destination is all one run.
template <typename T, int64_t kChannels>
HWY_NOINLINE void Interleave(const Tile& tile) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kLanes = kVectorBytes / kSize;
  const auto [from, to, rows, columns, element] = tile;
  const int64_t plane = columns.from_stride;
  for (int64_t next_row = 0; next_row < rows.size; next_row += kLanes) {
    const int64_t row = std::min(next_row, rows.size - kLanes);
    const char* in = from + row * kSize;
    auto* out = reinterpret_cast<T*>(to + row * kChannels * kSize);
    const auto first = Read(d, in);
    const auto second = Read(d, in + plane);
    if constexpr (kChannels == 2) {
      hn::StoreInterleaved2(first, second, d, out);
    } else if constexpr (kChannels == 3) {
      hn::StoreInterleaved3(first, second, Read(d, in + 2 * plane), d, out);
    } else {
      hn::StoreInterleaved4(first, second, Read(d, in + 2 * plane), Read(d, in + 3 * plane), d,
                            out);
    }
  }
}

// The same, for elements that fill a block.
template <int64_t kChannels>
HWY_NOINLINE void InterleaveBlocks(const Tile& tile) {
  const auto [from, to, rows, columns, element] = tile;
  for (int64_t row = 0; row < rows.size; ++row) {
#pragma GCC unroll 4
    for (int64_t column = 0; column < kChannels; ++column) {
      std::memcpy(to + row * rows.to_stride + column * kBlockBytes,
                  from + row * kBlockBytes + column * columns.from_stride, kBlockBytes);
    }
  }
}

// Pixels to planes: the columns are pixels of kChannels, and the rows are the first few channels.
template <typename T, int64_t kChannels>
HWY_NOINLINE void Deinterleave(const Tile& tile) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kLanes = kVectorBytes / kSize;
  const auto [from, to, rows, columns, element] = tile;
  // The channels that are left out of the last pixel may lie past the buffer's end.
  const int64_t whole = rows.size == kChannels ? columns.size : columns.size - 1;
  int64_t column = 0;
  for (; column + kLanes <= whole; column += kLanes) {
    const auto* in = reinterpret_cast<const T*>(from + column * kChannels * kSize);
    hn::Vec<decltype(d)> planes[kChannels];
    if constexpr (kChannels == 2) {
      hn::LoadInterleaved2(d, in, planes[0], planes[1]);
    } else if constexpr (kChannels == 3) {
      hn::LoadInterleaved3(d, in, planes[0], planes[1], planes[2]);
    } else {
      hn::LoadInterleaved4(d, in, planes[0], planes[1], planes[2], planes[3]);
    }
#pragma GCC unroll 4
    for (int64_t row = 0; row < kChannels; ++row) {
      if (row < rows.size) Write(planes[row], to + row * rows.to_stride + column * kSize);
    }
  }
  CopyLastColumns(tile, column);
}

template <typename T>
HWY_INLINE auto ReadReversed(const char* from) {
  if constexpr (sizeof(T) == 1) {  // Highway 1.0 does not reverse bytes.
    const auto pairs = ReadReversed<uint16_t>(from);
    return hn::Or(hn::ShiftLeft<8>(pairs), hn::ShiftRight<8>(pairs));
  } else {
    return hn::Reverse(hn::ScalableTag<T>(), Read(hn::ScalableTag<T>(), from));
  }
}

// For rows that the source holds backwards, or that repeat one element.
template <typename T>
HWY_NOINLINE void ReverseOrFill(const Tile& tile) {
  if (tile.columns.from_stride != 0) {
    return WriteRows(tile, [](const char* row) {
      return [=](int64_t at)
                 HWY_ATTR { return ReadReversed<T>(row + sizeof(T) - kVectorBytes - at); };
    });
  }
  WriteRows(tile, [](const char* row) {
    T only;
    std::memcpy(&only, row, sizeof(T));
    return [=](int64_t /*at*/) HWY_ATTR { return hn::Set(hn::ScalableTag<T>(), only); };
  });
}

template <typename T>
void CopyLanes(const Tile& tile) {
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kLanes = kVectorBytes / kSize;
  constexpr void (*kInterleave[])(const Tile&) = {Interleave<T, 2>, Interleave<T, 3>,
                                                  Interleave<T, 4>};
  constexpr void (*kDeinterleave[])(const Tile&) = {Deinterleave<T, 2>, Deinterleave<T, 3>,
                                                    Deinterleave<T, 4>};
  const auto is_channels = [](int64_t count) { return count >= 2 && count <= 4; };
  const CopyDimension& rows = tile.rows;
  const CopyDimension& columns = tile.columns;
  const bool transposed = rows.from_stride == kSize;

  if (columns.size >= kLanes) {
    if (columns.from_stride == 0 || columns.from_stride == -kSize) return ReverseOrFill<T>(tile);
    const int64_t step = columns.from_stride % kSize == 0 ? columns.from_stride / kSize : 0;
    if (is_channels(step)) {
      if (transposed && rows.size <= step) return kDeinterleave[step - 2](tile);
      for (int64_t row = 0; row < rows.size; ++row) {
        kDeinterleave[step - 2]({tile.from + row * rows.from_stride,
                                 tile.to + row * rows.to_stride,
                                 {1, 0, 0},
                                 columns,
                                 kSize});
      }
      return;
    }
  }
  if (transposed && rows.size >= kLanes && is_channels(columns.size) &&
      rows.to_stride == columns.size * kSize) {
    return kInterleave[columns.size - 2](tile);
  }
  if (transposed && std::min(rows.size, columns.size) * kSize >= kBlockBytes) {
    if (rows.size >= kLanes)
      return Transpose<kSize>(hn::CappedTag<T, 2 * kBlockBytes / kSize>(), tile);
    return Transpose<kSize>(hn::Full128<T>(), tile);
  }
  CopyElements(tile);
}

// For rows that are contiguous on both sides.
inline void CopyRows(const Tile& tile) {
  const int64_t size = tile.columns.size * tile.element;
  if (size < kVectorBytes) return CopyElements({tile.from, tile.to, {1, 0, 0}, tile.rows, size});
  WriteRows(tile, [](const char* row) {
    return [=](int64_t at) HWY_ATTR { return Read(hn::ScalableTag<uint8_t>(), row + at); };
  });
}

inline void CopyTile(const Tile& tile) {
  if (tile.columns.to_stride != tile.element) return CopyElements(tile);
  if (tile.columns.from_stride == tile.element) return CopyRows(tile);
  if (tile.element == 1) return CopyLanes<uint8_t>(tile);
  if (tile.element == 2) return CopyLanes<uint16_t>(tile);
  if (tile.element == 4) return CopyLanes<uint32_t>(tile);
  if (tile.element == 8) return CopyLanes<uint64_t>(tile);
  if (tile.element == kBlockBytes && tile.rows.from_stride == kBlockBytes) {
    if (tile.columns.size == 2) return InterleaveBlocks<2>(tile);
    if (tile.columns.size == 3) return InterleaveBlocks<3>(tile);
    if (tile.columns.size == 4) return InterleaveBlocks<4>(tile);
    return Transpose<kBlockBytes>(hn::Full128<uint64_t>(), tile);
  }
  CopyElements(tile);
}

inline void StreamRows(const Tile& tile) {
  const hn::ScalableTag<uint8_t> d;
  const auto [from, to, rows, columns, element] = tile;
  const int64_t size = columns.size * element;
  for (int64_t row = 0; row < rows.size; ++row) {
    const char* source = from + row * rows.from_stride;
    char* target = to + row * rows.to_stride;
    // Only whole lines stream: a part of one would have to be merged in memory.
    const auto to_line =
        static_cast<int64_t>(-reinterpret_cast<uintptr_t>(target) % kCacheLineBytes);
    int64_t at = std::min(size, to_line);
    if (at != 0) std::memcpy(target, source, at);
    for (; at + kCacheLineBytes <= size; at += kCacheLineBytes) {
#pragma GCC unroll 4
      for (int64_t part = 0; part < kCacheLineBytes; part += kVectorBytes) {
        hn::Stream(Read(d, source + at + part), d, reinterpret_cast<uint8_t*>(target + at + part));
      }
    }
    if (at != size) std::memcpy(target + at, source + at, size - at);
  }
}

}  // namespace gangway::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // GANGWAY_HOST_RUNTIME_SRC_VECTOR_COPY_INL_H_
