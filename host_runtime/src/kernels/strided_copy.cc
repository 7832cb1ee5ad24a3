// Copies between any two layouts on the host, in tiles that suit the cache.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>
#include <numeric>
#include <utility>

#include "host_runtime/internal/kernels/copy_plan.h"

namespace gangway::internal {
namespace {

// A copy as a nest of loops around a tile, whose columns are the destination's innermost dimension.
// Its rows are the source's innermost, so that both sides use all of each line that they touch.
class TiledCopy {
 public:
  TiledCopy(const Cpu& cpu, const char* from, char* to, CopyDimensions dims, int64_t element)
      : cpu_(cpu), whole_{.from = from, .to = to, .element = element}, loops_(std::move(dims)) {
    Simplify();
    ChooseTile();
    ChooseStores();
  }

  void Run() const {
    int64_t tiles = 1;
    for (const CopyDimension& loop : loops_) tiles *= loop.size;
    if (overlapping_ || bytes_ <= cpu_.grain_bytes) return CopyTiles(0, tiles);
    const int64_t grain = std::max<int64_t>(tiles / (bytes_ / cpu_.grain_bytes), 1);
    cpu_.team.ForEachRange(tiles, grain,
                           [&](int64_t begin, int64_t end) { CopyTiles(begin, end); });
  }

 private:
  // A transposed tile fits the second cache. Each of its rows and columns costs a TLB miss, so they
  // are as long as that allows. Any other tile fits the first cache.
  static constexpr int64_t kTransposedTileBytes = 128 << 10;
  static constexpr int64_t kTileBytes = 16 << 10;
  static constexpr int64_t kColumnBytes = 1024;
  // A transposition fills a line of each row at once, and those must stay in the first cache.
  static constexpr int64_t kMostRows = 256;
  // So few elements take less time to copy than a tile takes to set up.
  static constexpr int64_t kTinyTile = 32;
  // Rows that are a multiple of this apart share a few of the cache's sets.
  static constexpr int64_t kCrowdedStride = 4 * kCacheLineBytes;

  struct alignas(kCacheLineBytes) Line {
    char bytes[kCacheLineBytes];
  };

  void Reverse(CopyDimension& dim) {
    whole_.from += (dim.size - 1) * dim.from_stride;
    whole_.to += (dim.size - 1) * dim.to_stride;
    dim = {dim.size, -dim.from_stride, -dim.to_stride};
  }

  // Puts the dimensions in the destination's order, innermost first, and merges what it can.
  void Simplify() {
    for (CopyDimension& dim : loops_) {
      if (dim.to_stride < 0) Reverse(dim);
    }
    std::ranges::sort(loops_, {}, &CopyDimension::to_stride);
    CopyDimensions merged = {{whole_.element, 1, 1}};
    int64_t extent = whole_.element;
    bytes_ = bytes_read_ = whole_.element;
    for (const CopyDimension& dim : loops_) {
      if (dim.size == 1) continue;
      overlapping_ |= dim.to_stride < extent;
      extent += (dim.size - 1) * dim.to_stride;
      bytes_ *= dim.size;
      if (dim.from_stride != 0) bytes_read_ *= dim.size;
      AppendMerged(merged, dim);
    }
    // A short run of bytes is copied as one element, and a long one as a row.
    const bool as_element = merged[0].size <= kLargestElement;
    whole_.element = as_element ? merged[0].size : 1;
    loops_.assign(merged.begin() + (as_element ? 1 : 0), merged.end());
    while (loops_.size() < 2) loops_.push_back({1, 0, 0});
  }

  // Turns the two dimensions of the tile into loops over tiles.
  void ChooseTile() {
    const int64_t element = whole_.element;
    // Reading one place again and again costs nothing, wherever that loop is.
    const auto reach = [](const CopyDimension& dim) {
      return dim.from_stride == 0 ? INT64_MAX : std::abs(dim.from_stride);
    };
    const auto nearest = std::ranges::min_element(loops_.begin() + 1, loops_.end(), {}, reach);
    transposed_ = reach(*nearest) < std::abs(loops_[0].from_stride);
    // Whole runs are read in the source's order. Otherwise the destination's order is kept.
    if (transposed_ || loops_[0].from_stride == element) row_loop_ = nearest - loops_.begin();
    // A batch of tiny matrices is copied along the batch.
    if (const int64_t matrix = loops_[0].size * loops_[row_loop_].size; matrix <= kTinyTile) {
      const auto batch =
          std::ranges::find_if(loops_, [&](const CopyDimension& dim) { return dim.size > matrix; });
      if (batch != loops_.end()) {
        row_loop_ = batch - loops_.begin();
        transposed_ = false;
      }
    }
    if (transposed_ && nearest->from_stride < 0) Reverse(*nearest);
    const CopyDimension columns = whole_.columns = loops_[0];
    const CopyDimension rows = whole_.rows = loops_[row_loop_];

    const int64_t area = (transposed_ ? kTransposedTileBytes : kTileBytes) / element;
    // A dimension that is cut, is cut between cache lines.
    const auto fit = [&](int64_t size, int64_t most) {
      const int64_t line = kCacheLineBytes / std::gcd(element, kCacheLineBytes);
      if (size <= most) return size;
      return most >= line ? most / line * line : most;
    };
    if (transposed_) tile_rows_ = fit(rows.size, std::min(kColumnBytes / element, kMostRows));
    tile_columns_ = fit(columns.size, area / tile_rows_);
    // Rows of a few lines end before a prefetch along them can help, so keep them in the first
    // cache.
    const int64_t row_bytes = tile_columns_ * element;
    const bool stubby = row_bytes >= kCacheLineBytes && row_bytes < kColumnBytes / 2;
    tile_rows_ = fit(rows.size, stubby ? kTileBytes / row_bytes : area / tile_columns_);
    const auto in_steps = [](const CopyDimension& dim, int64_t step) -> CopyDimension {
      return {(dim.size + step - 1) / step, dim.from_stride * step, dim.to_stride * step};
    };
    loops_[0] = in_steps(columns, tile_columns_);
    loops_[row_loop_] = in_steps(rows, tile_rows_);
  }

  // Decides whether to stream, and whether to put each tile together in a stage first.
  void ChooseStores() {
    if (whole_.columns.to_stride != whole_.element) return;
    const int64_t stride = whole_.rows.to_stride;
    const int64_t row_bytes = tile_columns_ * whole_.element;
    const bool contiguous = whole_.columns.from_stride == whole_.element;
    const int64_t run = !contiguous && stride == row_bytes ? row_bytes * tile_rows_ : row_bytes;
    const bool whole_lines =
        (reinterpret_cast<uintptr_t>(whole_.to) | stride | run) % kCacheLineBytes == 0;
    streaming_ =
        bytes_ >= cpu_.streaming_bytes - bytes_read_ && (whole_lines || run >= 4 * kCacheLineBytes);
    // Written a little at a time, many crowded rows would evict each other.
    const bool crowded = transposed_ && tile_rows_ > 8 && stride % kCrowdedStride == 0 &&
                         row_bytes >= kCacheLineBytes && bytes_ > kTileBytes;
    staged_ = !contiguous && (streaming_ || crowded);
  }

  // Tiles are numbered in the order of the loops.
  void CopyTiles(int64_t begin, int64_t end) const {
    std::unique_ptr<Line[]> stage;  // without one, the copy is only slower
    if (staged_) {
      const int64_t size = tile_rows_ * (tile_columns_ * whole_.element + Padding());
      stage.reset(new (std::nothrow) Line[size / kCacheLineBytes + 1]);
    }
    const auto direct = streaming_ && !staged_ ? cpu_.vectors->stream_rows : cpu_.vectors->copy;

    std::array<int64_t, 64> index;  // each merged dimension at least doubles the bytes
    std::fill_n(index.begin(), loops_.size(), 0);
    Tile tile = whole_;
    const auto step = [&](size_t loop, int64_t by) {
      index[loop] += by;
      tile.from += by * loops_[loop].from_stride;
      tile.to += by * loops_[loop].to_stride;
    };
    for (int64_t loop = 0, rest = begin; rest != 0; rest /= loops_[loop++].size) {
      step(loop, rest % loops_[loop].size);
    }
    while (true) {
      tile.columns.size = std::min(tile_columns_, whole_.columns.size - index[0] * tile_columns_);
      tile.rows.size = std::min(tile_rows_, whole_.rows.size - index[row_loop_] * tile_rows_);
      stage ? CopyThrough(reinterpret_cast<char*>(stage.get()), tile) : direct(tile);
      if (++begin == end) break;
      size_t loop = 0;
      for (; index[loop] + 1 == loops_[loop].size; ++loop) step(loop, -index[loop]);
      step(loop, 1);
    }
    if (streaming_) cpu_.vectors->end_streaming();
  }

  // What keeps the stage's own rows from being crowded.
  int64_t Padding() const {
    return tile_columns_ * whole_.element % kCrowdedStride == 0 ? kCacheLineBytes : 0;
  }

  void CopyThrough(char* stage, const Tile& tile) const {
    const int64_t row_bytes = tile.columns.size * tile.element;
    const int64_t pitch = row_bytes + Padding();
    Tile in = tile;
    in.to = stage;
    in.rows.to_stride = pitch;
    cpu_.vectors->copy(in);

    Tile out = {stage, tile.to, {tile.rows.size, pitch, tile.rows.to_stride}, {row_bytes, 1, 1}, 1};
    if (pitch == row_bytes && tile.rows.to_stride == row_bytes) {
      out.columns.size *= std::exchange(out.rows.size, 1);
    }
    (streaming_ ? cpu_.vectors->stream_rows : cpu_.vectors->copy)(out);
  }

  const Cpu& cpu_;
  Tile whole_;            // the first tile, were it not cut to size
  CopyDimensions loops_;  // innermost first: that one is over columns
  size_t row_loop_ = 1;
  int64_t tile_rows_ = 1;
  int64_t tile_columns_ = 1;
  int64_t bytes_ = 0;
  int64_t bytes_read_ = 0;
  bool overlapping_ = false;  // two elements of the destination may share bytes
  bool transposed_ = false;   // the source's rows are closer together than its columns
  bool streaming_ = false;
  bool staged_ = false;
};

}  // namespace

void CopyStrided(const Cpu& cpu, const char* from, char* to, CopyDimensions dims, int64_t element) {
  TiledCopy(cpu, from, to, std::move(dims), element).Run();
}

}  // namespace gangway::internal
