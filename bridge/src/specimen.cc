#include "specimen.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "absl/strings/str_format.h"
#include "gangway/elements.h"

namespace gangway::internal {
namespace {

// Large in every floating-point type, so that no tolerance hides it.
constexpr int kSpoiltByte = 0x5b;

absl::StatusOr<Layout> Arrange(Dims shape, Arrangement arrangement) {
  GW_ASSIGN_OR_RETURN(Layout compact, Layout::Compact(shape));
  std::vector<int64_t> strides(compact.strides().begin(), compact.strides().end());
  if (compact.num_elements() <= 1) return compact;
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

// Random elements, a quarter of them zero. Floating-point ones lie between -2 and 2.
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

void* BytesToWrite(const DenseTensor& tensor) { return const_cast<void*>(tensor.buffer()->data()); }

std::string ElementText(const Element& element) {
  const auto text = [](auto value) {
    if constexpr (std::same_as<decltype(value), std::complex<double>>) {
      return absl::StrFormat("%.9g%+.9gi", value.real(), value.imag());
    } else if constexpr (std::same_as<decltype(value), double>) {
      return absl::StrFormat("%.9g", value);
    } else {
      return absl::StrCat(value);
    }
  };
  return std::visit(text, element);
}

}  // namespace

[[gnu::cold]] std::vector<Arrangement> Sample::OddArrangements() const {
  using enum Arrangement;
  std::vector<Arrangement> odd = {kOffset, kMisaligned, kReadOnly};
  const auto long_dims = std::ranges::count_if(shape, [](int64_t size) { return size > 1; });
  if (BitWidth(dtype) < 8 || long_dims == 0 || std::ranges::count(shape, 0) != 0) return odd;
  odd.insert(odd.begin(), {kWithGaps, kReversed, kBroadcast});
  if (long_dims > 1) odd.insert(odd.begin(), kTransposed);
  return odd;
}

std::string_view Describe(Arrangement arrangement) {
  constexpr std::string_view kNames[] = {"compact",   "transposed",   "with gaps",  "reversed",
                                         "broadcast", "at an offset", "misaligned", "read-only"};
  return kNames[static_cast<size_t>(arrangement)];
}

[[gnu::cold]] std::string Sample::Describe() const {
  std::string text = absl::StrCat(dtype, ToString(shape), " on ", device);
  if (arrangement != Arrangement::kPlain)
    absl::StrAppend(&text, ", ", internal::Describe(arrangement));
  return text;
}

[[gnu::cold]] absl::StatusOr<Specimen> Specimen::Create(Runtime& runtime, const Sample& sample,
                                                        const Ref<Allocator>& allocator) {
  GW_ASSIGN_OR_RETURN(const Layout layout, Arrange(sample.shape, sample.arrangement));
  const int64_t bits = BitWidth(sample.dtype);
  const int64_t span = std::max(layout.end_offset(), layout.num_elements()) - layout.begin_offset();
  if (span > INT32_MAX)
    return InvalidArgument("the shape ", ToString(sample.shape), " is too large");
  // A reversed sample's first element is aligned too, or a type that needs that would get a copy.
  const int64_t before_first = -layout.begin_offset() * bits / 8;
  int64_t lead = -before_first & static_cast<int64_t>(Allocator::kAlignment - 1);
  if (sample.arrangement == Arrangement::kOffset) lead = Allocator::kAlignment;
  if (sample.arrangement == Arrangement::kMisaligned) lead = 1;
  const int64_t size = lead + std::max<int64_t>((span * bits + 7) / 8, 1);

  GW_ASSIGN_OR_RETURN(const auto bytes, DenseHostTensor::Allocate(DType::kUInt8, {size}));
  const auto all = absl::MakeSpan(static_cast<uint8_t*>(BytesToWrite(bytes)), size);
  std::ranges::fill(all, kSpoiltByte);
  FillElements(sample.dtype, sample.seed, all.subspan(lead));
  GW_ASSIGN_OR_RETURN(DenseHostTensor values, DenseHostTensor::Create(bytes.buffer(), sample.dtype,
                                                                      layout, lead + before_first));
  if (sample.device.is_gpu()) {
    GW_ASSIGN_OR_RETURN(
        DenseGpuTensor block,
        runtime.Get<DenseGpuTensor>(bytes, {.device = sample.device, .copy = CopyPolicy::kAlways}));
    GW_RETURN_IF_ERROR(runtime.Synchronize());
    return Specimen(sample, std::move(values), std::move(block));
  }
  GW_ASSIGN_OR_RETURN(DenseHostTensor block,
                      DenseHostTensor::Allocate(DType::kUInt8, {size}, allocator));
  std::memcpy(BytesToWrite(block), all.data(), size);
  return Specimen(sample, std::move(values), std::move(block));
}

[[gnu::cold]] absl::StatusOr<DenseTensor> Specimen::Lend() const {
  const DenseTensor& block = shared_->block;
  const auto give_back = [shared = shared_, spoil = on_host()](void* data) {
    if (spoil) std::memset(data, kSpoiltByte, shared->block.size_bytes());
    shared->given_back = true;
  };
  GW_ASSIGN_OR_RETURN(Ref<Buffer> buffer,
                      Buffer::Adopt(BytesToWrite(block), block.size_bytes(),
                                    std::shared_ptr<void>(BytesToWrite(block), give_back),
                                    {block.device(), block.buffer()->memory_kind(), read_only_}));
  return DenseTensor::Create(std::move(buffer), values_.dtype(), values_.layout(),
                             values_.byte_offset());
}

bool Specimen::Contains(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) -
             reinterpret_cast<uintptr_t>(shared_->block.data()) <=
         shared_->block.size_bytes();
}

bool Specimen::Intact() const {
  const DenseTensor& block = shared_->block;
  return std::memcmp(block.data(), values_.buffer()->data(), block.size_bytes()) == 0;
}

void Specimen::Overwrite(const Specimen& other) const {
  const DenseTensor& block = shared_->block;
  std::memcpy(BytesToWrite(block), other.values_.buffer()->data(), block.size_bytes());
}

absl::StatusOr<void*> WatchedAllocator::Allocate(size_t size, Stream* stream) {
  if (calls_++ >= first_failure_) {
    return absl::ResourceExhaustedError("out of memory, as the check pretends");
  }
  GW_ASSIGN_OR_RETURN(void* data, inner_->Allocate(size, stream));
  if (!info().device.is_gpu()) std::memset(data, kSpoiltByte, size);
  ++live_;
  return data;
}

void WatchedAllocator::Deallocate(void* data, size_t size, Stream* stream) {
  inner_->Deallocate(data, size, stream);
  --live_;
}

// It reads each element by its index, so as not to rely on the copy that it may be checking.
[[gnu::cold]] absl::Status CompareElements(const DenseHostTensor& actual,
                                           const DenseHostTensor& expected, double tolerance) {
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

}  // namespace gangway::internal
