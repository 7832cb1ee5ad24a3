// Native views, against a model that lists every element.
#include "gangway/views.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <random>

#include "tests/support/checks.h"

namespace gangway::test {
namespace {

using Index = std::vector<int64_t>;

int64_t Product(const Index& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

Index Unflatten(int64_t flat, const Index& shape) {
  Index index(shape.size());
  for (size_t dim = shape.size(); dim-- > 0; flat /= shape[dim]) index[dim] = flat % shape[dim];
  return index;
}

// The base holds 0, 1, 2 and so on, so each value is also its element's offset.
struct Listing {
  // The listing of `to` whose element at each index is this one's at `source(index)`.
  Listing Map(const Index& to, const std::function<Index(Index)>& source) const {
    Listing mapped = {to, {}};
    for (int64_t i = 0; i < Product(to); ++i) {
      const Index index = source(Unflatten(i, to));
      int64_t flat = 0;
      for (size_t dim = 0; dim < shape.size(); ++dim) flat = flat * shape[dim] + index[dim];
      mapped.values.push_back(values[flat]);
    }
    return mapped;
  }

  // Whether any strides give these offsets.
  bool IsStrided() const {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const Index index = Unflatten(i, shape);
      float offset = values[0];
      int64_t unit = 1;
      for (size_t dim = shape.size(); dim-- > 0; unit *= shape[dim]) {
        if (index[dim] != 0) offset += static_cast<float>(index[dim]) * (values[unit] - values[0]);
      }
      if (offset != values[i]) return false;
    }
    return true;
  }

  Index shape;
  Floats values;
};

// Takes one random view of both a tensor and its listing.
class RandomViewer {
 public:
  explicit RandomViewer(unsigned seed) : random_(seed) {}

  int64_t Pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

  void Step(DenseHostTensor& view, Listing& model) {
    const int64_t kind = Pick(0, model.shape.empty() ? 2 : 4);
    if (kind == 0) return Reshaped(view, model);
    if (kind == 1) return Permuted(view, model);
    if (kind == 2) return Broadcasted(view, model);
    const size_t dim = Pick(0, std::ssize(model.shape) - 1);
    kind == 3 ? Sliced(view, model, dim) : Unfolded(view, model, dim);
  }

  int reshapes_of_strided = 0;
  int reshapes_refused = 0;

 private:
  void Reshaped(DenseHostTensor& view, Listing& model) {
    Listing wanted = {{}, model.values};
    int64_t left = std::ssize(model.values);
    for (int tries = 0; tries < 4; ++tries) {
      const int64_t size = Pick(1, 6);
      if (left % size == 0) left /= wanted.shape.emplace_back(size);
    }
    wanted.shape.push_back(left);
    const absl::StatusOr<DenseHostTensor> reshaped = Reshape(view, wanted.shape);
    REQUIRE(reshaped.ok() == wanted.IsStrided());
    reshapes_refused += !reshaped.ok();
    if (!reshaped.ok()) return;
    reshapes_of_strided += !view.layout().is_compact();
    view = *reshaped;
    model = wanted;
  }

  void Permuted(DenseHostTensor& view, Listing& model) {
    Index order(model.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    Index shape;
    for (const int64_t dim : order) shape.push_back(model.shape[dim]);
    view = Ok(Permute(view, order));
    model = model.Map(shape, [&](const Index& index) {
      Index source(index.size());
      for (size_t dim = 0; dim < index.size(); ++dim) source[order[dim]] = index[dim];
      return source;
    });
  }

  void Broadcasted(DenseHostTensor& view, Listing& model) {
    const int64_t added = Pick(0, 1);
    Index shape(added, 2);
    for (const int64_t size : model.shape) shape.push_back(size == 1 ? Pick(1, 2) : size);
    view = Ok(Broadcast(view, shape));
    model = model.Map(shape, [&](Index index) {
      index.erase(index.begin(), index.begin() + added);
      for (size_t dim = 0; dim < index.size(); ++dim) index[dim] %= model.shape[dim];
      return index;
    });
  }

  void Sliced(DenseHostTensor& view, Listing& model, size_t dim) {
    const int64_t size = model.shape[dim];
    const int64_t step = Pick(1, 3) * (Pick(0, 1) == 0 ? 1 : -1);
    const int64_t start = size == 0 ? 0 : Pick(0, size - 1);
    const int64_t most = (step > 0 ? size - 1 - start : start) / std::abs(step) + 1;
    Index shape = model.shape;
    shape[dim] = size == 0 || Pick(0, 20) == 0 ? 0 : Pick((most + 1) / 2, most);
    view = Ok(Slice(view, dim, start, shape[dim], step));
    model = model.Map(shape, [&](Index index) {
      index[dim] = start + index[dim] * step;
      return index;
    });
  }

  void Unfolded(DenseHostTensor& view, Listing& model, size_t dim) {
    const int64_t size = std::min(Pick(1, 3), model.shape[dim]);
    const int64_t step = Pick(1, 3);
    Index shape = model.shape;
    shape[dim] = 0;
    for (int64_t start = 0; start + size <= model.shape[dim]; start += step) ++shape[dim];
    shape.push_back(size);
    view = Ok(Unfold(view, dim, size, step));
    model = model.Map(shape, [&](Index index) {
      index[dim] = index[dim] * step + index.back();
      return index;
    });
  }

  std::mt19937 random_;
};

TEST_CASE("random chains of views match the model, and a reshape fails only when it must") {
  RandomViewer viewer(1);
  for (int chain = 0; chain < 400; ++chain) {
    Index shape(viewer.Pick(0, 3));
    for (int64_t& size : shape) size = viewer.Pick(1, 4);
    const DenseHostTensor base = Iota(shape);
    DenseHostTensor view = base;
    Listing model = {shape, Ok(base.ToVector<float>())};
    for (int step = 0; step < 6 && model.values.size() < 100; ++step) {
      CAPTURE(chain, step, ToString(view.shape()), ToString(view.strides()));
      viewer.Step(view, model);
      REQUIRE(ToString(view.shape()) == ToString(model.shape));
      REQUIRE(view.ToVector<float>().value() == model.values);
      REQUIRE(view.buffer() == base.buffer());
    }
  }
  CHECK(viewer.reshapes_of_strided > 20);
  CHECK(viewer.reshapes_refused > 20);
}

TEST_CASE("a view keeps its base's memory, device and read-only flag") {
  const Releases releases;
  float never_touched[6];
  {
    const MemoryInfo info = {Device::Gpu(1), MemoryKind::kDevice, /*read_only=*/true};
    DenseTensor view =
        Ok(DenseTensor::Create(Ok(Buffer::Adopt(never_touched, 24, releases.Owner(), info)),
                               DType::kFloat32, Ok(Layout::Compact({6}))));
    view = Ok(Permute(Ok(Reshape(view, {2, 3})), {1, 0}));
    view = Ok(Unfold(Ok(Broadcast(Ok(Slice(view, 0, 1, 2)), {4, 2, 2})), 0, 2, 1));
    CHECK(view.data() == &never_touched[1]);
    CHECK((view.device() == Device::Gpu(1) && view.read_only()));
    CHECK(releases.count() == 0);
  }
  CHECK(releases.count() == 1);
}

TEST_CASE("a view that does not exist is an error that names the tensor") {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const DenseHostTensor base = Iota({2, 3});
  Fails(Reshape(base, {4}), {"reshape float32[2,3] on cpu:0", "number of elements"});
  Fails(Reshape(base, {-2, -3}), {"negative"});
  Fails(Reshape(Ok(Permute(base, {1, 0})), {6}), {"[1,3]", "Copy it first"});
  Fails(Slice(base, 2, 0, 1), {"no dimension 2"});
  for (const Index& range : std::vector<Index>{
           {3, 1, 1}, {-1, 1, 1}, {0, 4, 1}, {0, -1, 1}, {0, 1, 0}, {1, 3, -1}, {1, 2, kMost}}) {
    Fails(Slice(base, 1, range[0], range[1], range[2]), {"do not lie in dimension 1"});
  }
  for (const Index& order : std::vector<Index>{{0}, {0, 0}, {0, 2}, {-1, 0}, {0, 1, 1}}) {
    Fails(Permute(base, order), {"each dimension once"});
  }
  Fails(Broadcast(base, {3}), {"lower rank"});
  Fails(Broadcast(base, {4, 3}), {"only sizes of 1"});
  Fails(Broadcast(base, {kMost, 2, 3}), {"64 bits"});
  Fails(Unfold(base, 2, 1, 1), {"no dimension 2"});
  Fails(Unfold(base, 1, 4, 1), {"no windows of 4"});
  Fails(Unfold(base, 1, 2, 0), {"steps of 0"});
  Fails(Unfold(Ok(Broadcast(Pattern(DType::kInt8, {1}), {kMost})), 0, 0, 1), {"64 bits"});
  CHECK(Ok(Ok(Slice(base, 0, 1, 1, kMost)).ToVector<float>()) == Floats{3, 4, 5});
}

TEST_CASE("a view of a packed tensor is compact and starts on a byte") {
  const DenseHostTensor base = Pattern(DType::kInt4, {8});
  CHECK(BytesOf(Ok(Reshape(Ok(Slice(base, 0, 2, 4)), {2, 2}))) == BytesOf(base).substr(1, 2));
  Fails(Slice(base, 0, 1, 4), {"inside a byte"});
  Fails(Slice(base, 0, 0, 4, 2), {"packed"});
}

}  // namespace
}  // namespace gangway::test
