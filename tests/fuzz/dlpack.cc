// The DLPack importer shares exactly the elements that a tensor describes, or refuses it. Either
// way the deleter runs once.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <list>
#include <optional>
#include <vector>

#include "gangway/simulator.h"
#include "tests/fuzz/fuzz.h"

namespace gangway::fuzz {
namespace {

constexpr int64_t kBlockBytes = 2048;

uint8_t ByteAt(int64_t position) { return position * 37 % 251; }

// Memory that a producer may point to.
struct Block {
  DenseTensor bytes;
  DLDevice label;
};

std::vector<Block> MakeBlocks(const Subject& subject) {
  std::array<uint8_t, kBlockBytes> bytes{};
  for (int64_t i = 0; i < kBlockBytes; ++i) bytes[i] = ByteAt(i);
  const DenseHostTensor host = Must(DenseHostTensor::FromValues<uint8_t>({kBlockBytes}, bytes));
  const auto copy_in = [&](const Ref<Allocator>& allocator) {
    DenseTensor copy = Must(DenseTensor::Allocate(DType::kUInt8, {kBlockBytes}, allocator));
    host.CopyTo(Must(copy.MutableData()));
    return copy;
  };
  std::vector<Block> blocks = {
      {host, {kDLCPU, 0}},
      {copy_in(Must(subject.gpu->PinnedAllocator())), {kDLCUDAHost, 0}},
      {copy_in(Must(subject.gpu->ManagedAllocator(Device::Gpu(1)))), {kDLCUDAManaged, 0}},
      {Must(subject.runtime->Get<DenseGpuTensor>(host, {.device = Device::Gpu(1)})), {kDLCUDA, 1}},
  };
  Expect(subject.runtime->Synchronize().ok(), "cannot upload");
  return blocks;
}

// A producer's tensor, valid but for the fields that the input chooses to spoil.
class Offer {
 public:
  Offer(Input& input, const std::vector<Block>& blocks)
      : block_(blocks[std::max(input.ConsumeIntegralInRange(0, 31) - 28, 0)]) {
    const auto spoil = [&] { return input.ConsumeIntegral<uint8_t>() >= 248; };
    const int rank =
        spoil() ? input.ConsumeIntegralInRange(0, 260) : input.ConsumeIntegralInRange(0, 4);
    shape_.resize(rank);
    strides_.resize(rank);
    for (int dim = 0; dim < rank; ++dim) {
      shape_[dim] = input.remaining_bytes() != 0 ? Integer(input) : 1;
      strides_[dim] = Integer(input);
    }
    const DType dtype =
        AllDTypes()[input.ConsumeIntegralInRange<size_t>(0, AllDTypes().size() - 1)];
    tensor_ = {
        .data = reinterpret_cast<void*>(base() + input.ConsumeIntegralInRange<int>(0, kBlockBytes)),
        .device = block_.label,
        .ndim = rank,
        .dtype = ToDLPack(dtype).value_or(DLDataType{}),
        .shape = shape_.data(),
        .strides = input.ConsumeBool() ? strides_.data() : nullptr,
        .byte_offset = static_cast<uint64_t>(Integer(input)),
    };
    if (spoil()) tensor_.data = reinterpret_cast<void*>(Integer(input));
    if (spoil())
      tensor_.device.device_type = static_cast<DLDeviceType>(input.ConsumeIntegral<int8_t>());
    if (spoil()) tensor_.device.device_id = static_cast<int32_t>(Integer(input));
    if (spoil()) tensor_.ndim = std::min(static_cast<int32_t>(Integer(input)), rank);
    if (spoil()) tensor_.dtype.code = input.ConsumeIntegral<uint8_t>();
    if (spoil()) tensor_.dtype.bits = input.ConsumeIntegral<uint8_t>();
    if (spoil()) tensor_.dtype.lanes = static_cast<uint16_t>(Integer(input));
    if (spoil()) tensor_.shape = nullptr;
    versioned_ = input.ConsumeBool();
    if (versioned_ && spoil()) version_ = static_cast<uint32_t>(Integer(input));
    if (versioned_) flags_ = Integer(input);
    has_deleter_ = !spoil();
  }

  // The headers are on the heap, so that a use after the deleter shows.
  absl::StatusOr<TensorHandle> ImportInto(Runtime& runtime) {
    if (versioned_) {
      header_.reset(
          new DLManagedTensorVersioned{{version_, 0},
                                       this,
                                       has_deleter_ ? &Delete<DLManagedTensorVersioned> : nullptr,
                                       flags_,
                                       tensor_});
      return runtime.FromDLPack(header_.get());
    }
    old_header_.reset(
        new DLManagedTensor{tensor_, this, has_deleter_ ? &Delete<DLManagedTensor> : nullptr});
    return runtime.FromUnversionedDLPack(old_header_.get());
  }

  // Where each element starts in the block, in bits. Nothing unless the tensor is sound, lies in
  // the block, and is small.
  std::optional<std::vector<int64_t>> Positions() const {
    const int64_t bits = tensor_.dtype.bits;
    if (version_ != 1 || tensor_.ndim < 0 || std::cmp_greater(tensor_.ndim, Layout::kMaxRank) ||
        (tensor_.shape == nullptr && tensor_.ndim != 0) || !DTypeFromDLPack(tensor_.dtype) ||
        tensor_.device.device_type != block_.label.device_type ||
        tensor_.device.device_id != block_.label.device_id ||
        (bits < 8 && (tensor_.strides != nullptr ||
                      (flags_ & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0))) {
      return std::nullopt;
    }
    const uint64_t start = reinterpret_cast<uintptr_t>(tensor_.data) - base();
    if (start > kBlockBytes || tensor_.byte_offset > kBlockBytes) return std::nullopt;
    std::vector<int64_t> positions = {static_cast<int64_t>(start + tensor_.byte_offset) * 8};
    int64_t count = 1;
    for (int dim = tensor_.ndim - 1; dim >= 0; --dim) {
      const int64_t size = shape_[dim];
      const int64_t stride = size <= 1 ? 0 : tensor_.strides != nullptr ? strides_[dim] : count;
      if (size < 0 || size > kBlockBytes / count || stride < -kBlockBytes || stride > kBlockBytes)
        return std::nullopt;
      count *= std::max<int64_t>(size, 1);
      std::vector<int64_t> wider;
      for (int64_t i = 0; i < size; ++i) {
        for (const int64_t inner : positions) wider.push_back(inner + i * stride * bits);
      }
      positions = std::move(wider);
    }
    const auto inside = [&](int64_t bit) { return bit >= 0 && bit + bits <= kBlockBytes * 8; };
    return std::ranges::all_of(positions, inside) ? std::optional(positions) : std::nullopt;
  }

  void CheckDescription(const AnyTensor& imported) const {
    Expect(imported.dtype() == DTypeFromDLPack(tensor_.dtype), "the dtype differs");
    Expect(imported.shape() == Dims(shape_.data(), tensor_.ndim), "the shape differs");
    const DenseTensor* dense = imported.As<DenseHostTensor>();
    if (dense == nullptr) dense = imported.As<DenseGpuTensor>();
    Expect(dense->read_only() == (!versioned_ || (flags_ & DLPACK_FLAG_BITMASK_READ_ONLY) != 0),
           "read-only is lost");
    Expect(dense->num_elements() == 0 ||
               reinterpret_cast<uintptr_t>(dense->data()) ==
                   reinterpret_cast<uintptr_t>(tensor_.data) + tensor_.byte_offset,
           "the memory is not shared");
  }

  bool on_plain_host() const { return tensor_.device.device_type == kDLCPU; }
  void CheckDeleted() const {
    Expect(deleted_ == int{has_deleter_}, "the deleter did not run once");
  }

 private:
  template <typename Header>
  static void Delete(Header* header) {
    Offer& self = *static_cast<Offer*>(header->manager_ctx);
    self.header_ = nullptr;
    self.old_header_ = nullptr;
    ++self.deleted_;
  }

  uintptr_t base() const { return reinterpret_cast<uintptr_t>(block_.bytes.data()); }

  const Block& block_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  DLTensor tensor_{};
  bool versioned_ = false;
  uint32_t version_ = 1;
  uint64_t flags_ = 0;
  bool has_deleter_ = false;
  std::unique_ptr<DLManagedTensorVersioned> header_;
  std::unique_ptr<DLManagedTensor> old_header_;
  std::atomic<int> deleted_ = 0;
};

void CheckElements(Runtime& runtime, const TensorHandle& tensor,
                   const std::vector<int64_t>& positions) {
  const auto host = Must(runtime.Get<DenseHostTensor>(tensor, {.copy = CopyPolicy::kAlways}));
  const auto* bytes = static_cast<const uint8_t*>(host.data());
  const int width = BitWidth(host.dtype());
  const int step = width < 8 ? 1 : 8;
  const int mask = (1 << step) - 1;
  int64_t at = 0;
  for (const int64_t position : positions) {
    for (int64_t from = position; from < position + width; from += step, at += step) {
      Expect((bytes[at / 8] >> at % 8 & mask) == (ByteAt(from / 8) >> from % 8 & mask),
             "an element differs");
    }
  }
}

// The tensor after a trip that the input chooses.
TensorHandle Travel(Input& input, Runtime& runtime, const TensorHandle& tensor) {
  switch (input.ConsumeIntegralInRange(0, 3)) {
    case 1:
      return Must(runtime.FromDLPack(Must(runtime.ToDLPack(tensor))));
    case 2:
      return Must(runtime.FromUnversionedDLPack(Must(runtime.ToUnversionedDLPack(tensor))));
    case 3:
      // It lacks a dtype, and the highest ranks.
      if (const auto lent = runtime.Get(tensor, "reference"); lent.ok()) return *lent;
      [[fallthrough]];
    default:
      return tensor;
  }
}

}  // namespace

Target DLPackTarget() {
  const auto subject = std::make_shared<Subject>();
  return [subject, blocks = MakeBlocks(*subject)](Input& input) {
    Runtime& runtime = *subject->runtime;
    std::list<Offer> offers;
    std::vector<TensorHandle> imports;  // they may overlap
    for (int count = input.ConsumeIntegralInRange(1, 3); count > 0; --count) {
      Offer& offer = offers.emplace_back(input, blocks);
      const absl::StatusOr<TensorHandle> imported = offer.ImportInto(runtime);
      const std::optional<std::vector<int64_t>> positions = offer.Positions();
      if (!imported.ok()) {
        Expect(!positions, imported.status().message());
        continue;
      }
      imports.push_back(*imported);
      offer.CheckDescription(Must(imported->Await()));
      if (positions) {
        CheckElements(runtime, Travel(input, runtime, *imported), *positions);
      } else if (const auto exported = runtime.ToDLPack(*imported); exported.ok()) {
        (*exported)->deleter(*exported);  // sharing reads no element, so it is safe
      }
    }
    const bool accepted = !imports.empty();
    imports.clear();
    if (!std::ranges::all_of(offers, &Offer::on_plain_host))
      Expect(runtime.Synchronize().ok(), "a device has failed");
    for (const Offer& offer : offers) offer.CheckDeleted();
    if (gw_sim_report report; gw_sim_take_report(&report)) Expect(false, report.message);
    return accepted;
  };
}

}  // namespace gangway::fuzz
