#include "samples.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "gangway/elements.h"

namespace gangway::testing {
namespace {

absl::StatusOr<Layout> Arrange(Dims shape, Arrangement arrangement) {
  GW_ASSIGN_OR_RETURN(Layout compact, Layout::Compact(shape));
  std::vector<int64_t> strides(compact.strides().begin(), compact.strides().end());
  if (arrangement == Arrangement::kIdleStrides) {
    for (size_t i = 0; i < strides.size(); ++i) {
      if (shape[i] == 1 || compact.num_elements() == 0) strides[i] = i % 2 == 0 ? -7 : 77;
    }
  } else if (compact.num_elements() <= 1) {
    return compact;
  }
  int64_t column_major = 1;
  for (size_t i = 0; i < strides.size(); ++i) {
    if (arrangement == Arrangement::kTransposed) strides[i] = column_major;
    if (arrangement == Arrangement::kWithGaps) strides[i] *= 3;
    if (arrangement == Arrangement::kReversed) strides[i] *= -1;
    if (arrangement == Arrangement::kBroadcast && column_major == 1) strides[i] = 0;
    column_major *= shape[i];
  }
  return Layout::Strided(shape, strides);
}

std::string ElementText(const Element& element) {
  const auto text = [](auto value) {
    if constexpr (std::same_as<decltype(value), std::complex<double>>) {
      return absl::StrFormat("%.9g%+.9gi", value.real(), value.imag());
    } else if constexpr (std::same_as<decltype(value), double>) {
      return absl::StrFormat("%.9g", value);
    } else {
      return internal::Cat(value);
    }
  };
  return std::visit(text, element);
}

}  // namespace

std::vector<std::vector<int64_t>> SampleShapes() {
  return {{3, 5}, {13}, {2, 3, 4}, {}, {1}, {0}, {4, 0}, {1, 6}, {2, 1, 3, 1, 2, 2}, {33, 70}};
}

std::vector<Arrangement> Sample::OddArrangements() const {
  using enum Arrangement;
  std::vector<Arrangement> odd = {kOffset, kMisaligned, kReadOnly};
  const auto long_dims = std::ranges::count_if(shape, [](int64_t size) { return size > 1; });
  if (std::cmp_less(long_dims, shape.size())) odd.push_back(kIdleStrides);
  if (BitWidth(dtype) < 8 || long_dims == 0 || std::ranges::count(shape, 0) != 0) return odd;
  odd.push_back(kOneElementIn);
  odd.insert(odd.begin(), {kWithGaps, kReversed, kBroadcast});
  if (long_dims > 1) odd.insert(odd.begin(), kTransposed);
  return odd;
}

std::string_view Describe(Arrangement arrangement) {
  constexpr std::string_view kNames[] = {"compact",        "transposed",
                                         "with gaps",      "reversed",
                                         "broadcast",      "at an offset",
                                         "misaligned",     "read-only",
                                         "one element in", "with strides that mean nothing"};
  return kNames[static_cast<size_t>(arrangement)];
}

std::string Sample::Describe() const {
  std::string text = internal::Cat(dtype, ToString(shape), " on ", device);
  if (arrangement != Arrangement::kCompact)
    text += internal::Cat(", ", testing::Describe(arrangement));
  return text;
}

absl::StatusOr<Sample::Placement> Sample::Place() const {
  GW_ASSIGN_OR_RETURN(const Layout layout, Arrange(shape, arrangement));
  const int64_t bits = BitWidth(dtype);
  const int64_t span = std::max(layout.end_offset(), layout.num_elements()) - layout.begin_offset();
  if (span > INT32_MAX) return InvalidArgument("the shape ", ToString(shape), " is too large");
  // A reversed sample's first element is aligned too, or a type that needs that would get a copy.
  const int64_t before_first = -layout.begin_offset() * bits / 8;
  int64_t lead = -before_first & static_cast<int64_t>(Allocator::kAlignment - 1);
  if (arrangement == Arrangement::kOffset) lead = Allocator::kAlignment;
  if (arrangement == Arrangement::kMisaligned) lead = 1;
  if (arrangement == Arrangement::kOneElementIn) lead = bits / 8;
  return Placement{layout, lead, lead + before_first,
                   lead + std::max<int64_t>((span * bits + 7) / 8, 1)};
}

void FillElements(DType dtype, unsigned seed, absl::Span<uint8_t> bytes) {
  const uint8_t code = ToDLPack(dtype)->code;
  const bool is_integer = code == kDLInt || code == kDLUInt || code == kDLOpaqueHandle;
  const size_t size = std::max(BitWidth(dtype) / 8, 1);
  const size_t part_size = code == kDLComplex ? size / 2 : size;
  std::minstd_rand random(seed + 1);
  for (size_t i = 0; i < bytes.size(); ++i) {
    uint8_t byte = random() >> 8;
    if (dtype == DType::kBool) {
      byte &= 1;
    } else if (!is_integer && i % part_size == part_size - 1) {
      byte = size == 1 ? byte & 0x3f : (byte & 0x80) | 0x3f;  // the sign, and the exponent's top
    }
    bytes[i] = (i / size + seed) % 4 == 3 ? 0 : byte;
  }
}

// It reads each element by its index, so as not to rely on the copy that it may be checking.
absl::Status CompareElements(const DenseHostTensor& actual, const DenseHostTensor& expected,
                             double tolerance) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return InvalidArgument("its values are read as ", actual.dtype(), ToString(actual.shape()));
  }
  for (int64_t i = 0; i < expected.num_elements(); ++i) {
    GW_ASSIGN_OR_RETURN(const Element is, ReadElement(actual, i));
    GW_ASSIGN_OR_RETURN(const Element should_be, ReadElement(expected, i));
    const auto near = [&]<typename T>(T value) {
      if constexpr (std::integral<T>) {
        return value == std::get<T>(should_be);
      } else {
        return std::abs(value - std::get<T>(should_be)) <= tolerance;
      }
    };
    if (std::visit(near, is)) continue;
    return InvalidArgument("element ", i, " is ", ElementText(is), ", not ",
                           ElementText(should_be));
  }
  return absl::OkStatus();
}

}  // namespace gangway::testing
