#include "gangway/dense_tensor.h"

#include "host_runtime/internal/memory/buffer_state.h"
#include "llvm/Support/MathExtras.h"

namespace gangway {
namespace {

using internal::InvalidArgument;
using internal::Trusted;

// Rounds the total up, not each element.
absl::StatusOr<int64_t> BytesOf(int64_t count, DType dtype, Dims shape) {
  const int64_t bits = BitWidth(dtype);
  if (bits == 0) return InvalidArgument("a dense tensor cannot hold ", dtype, " values");
  int64_t bytes = 0;
  if (llvm::MulOverflow(count / 8, bits, bytes) ||
      llvm::AddOverflow(bytes, count < 0 ? count % 8 * bits / 8 : (count % 8 * bits + 7) / 8,
                        bytes)) {
    return InvalidArgument(dtype, ToString(shape), " spans more bytes than 64 bits count");
  }
  return bytes;
}

[[gnu::cold, gnu::noinline]] absl::Status Outside(const Buffer& buffer, DType dtype,
                                                  const Layout& layout, size_t byte_offset) {
  return absl::OutOfRangeError(internal::Cat(
      dtype, ToString(layout.shape()), " with strides ", ToString(layout.strides()), " at byte ",
      byte_offset, " does not fit in a buffer of ", buffer.size(), " bytes"));
}

}  // namespace

DenseTensor::DenseTensor(Trusted /*key*/, Ref<Buffer> buffer, DType dtype, Layout&& layout,
                         size_t byte_offset, size_t size_bytes)
    : buffer_(std::move(buffer)),
      layout_(std::move(layout)),
      byte_offset_(byte_offset),
      size_bytes_(size_bytes),
      dtype_(dtype) {}

absl::StatusOr<DenseTensor> DenseTensor::Create(Ref<Buffer> buffer, DType dtype, Layout layout,
                                                size_t byte_offset) {
  if (!buffer) return InvalidArgument("a dense tensor needs a buffer");
  GW_ASSIGN_OR_RETURN(const int64_t size, BytesOf(layout.num_elements(), dtype, layout.shape()));
  int64_t begin = 0;
  int64_t end = size;
  if (!layout.is_compact()) {
    if (BitWidth(dtype) < 8) {
      return InvalidArgument(dtype, ToString(layout.shape()),
                             " is packed, so it cannot have strides ", ToString(layout.strides()),
                             ". Make it compact.");
    }
    GW_ASSIGN_OR_RETURN(begin, BytesOf(layout.begin_offset(), dtype, layout.shape()));
    GW_ASSIGN_OR_RETURN(end, BytesOf(layout.end_offset(), dtype, layout.shape()));
  }
  if (byte_offset > buffer->size() || -static_cast<size_t>(begin) > byte_offset ||
      static_cast<size_t>(end) > buffer->size() - byte_offset) {
    return Outside(*buffer, dtype, layout, byte_offset);
  }
  return absl::StatusOr<DenseTensor>(absl::in_place, Trusted(), std::move(buffer), dtype,
                                     std::move(layout), byte_offset, size);
}

[[gnu::flatten]] absl::StatusOr<DenseTensor> DenseTensor::Allocate(DType dtype, Dims shape,
                                                                   Ref<Allocator> allocator,
                                                                   Stream* stream) {
  absl::StatusOr<Layout> layout = Layout::Compact(shape);
  GW_RETURN_IF_ERROR(layout.status());
  GW_ASSIGN_OR_RETURN(const int64_t size, BytesOf(layout->num_elements(), dtype, shape));
  GW_ASSIGN_OR_RETURN(Ref<Buffer> buffer, Buffer::Allocate(size, std::move(allocator), stream));
  return absl::StatusOr<DenseTensor>(absl::in_place, Trusted(), std::move(buffer), dtype,
                                     *std::move(layout), 0, size);
}

absl::StatusOr<void*> DenseTensor::MutableData() const {
  if (buffer_->allocation()->mirror() != nullptr) return DenseHostTensor::From(*this).status();
  if (!read_only()) buffer_->state().conversion_holders.NoteWrite();
  if (read_only() || buffer_->allocation()->frozen()) {
    return internal::FailedPrecondition(
        "cannot write ", dtype_, ToString(shape()), " on ", device(), ": ",
        read_only() ? "it is read-only. Write to a copy."
                    : "an immutable runtime holds its bytes. Write through an op, or to a copy.");
  }
  if (buffer_->memory_kind() != MemoryKind::kDevice) {
    // An upload of pinned memory is finished, as an op, while the device has yet to read it.
    GW_ASSIGN_OR_RETURN(const Events users,
                        buffer_->allocation()->Conflicts(Access::kWrite, nullptr));
    for (const Ref<Event>& user : users) GW_RETURN_IF_ERROR(user->Wait());
  }
  buffer_->state().write_counters.NoteWrite();
  return const_cast<void*>(data());
}

absl::StatusOr<DenseHostTensor> DenseHostTensor::From(DenseTensor tensor) {
  if (tensor.buffer()->memory_kind() == MemoryKind::kDevice) {
    return InvalidArgument("the host cannot address ", tensor.dtype(), ToString(tensor.shape()),
                           " on ", tensor.device(), ". Convert it to dense_host.");
  }
  return absl::StatusOr<DenseHostTensor>(absl::in_place, Trusted(), std::move(tensor));
}

absl::StatusOr<DenseHostTensor> DenseHostTensor::Create(Ref<Buffer> buffer, DType dtype,
                                                        Layout layout, size_t byte_offset) {
  GW_ASSIGN_OR_RETURN(DenseTensor tensor, DenseTensor::Create(std::move(buffer), dtype,
                                                              std::move(layout), byte_offset));
  return From(std::move(tensor));
}

absl::StatusOr<DenseHostTensor> DenseHostTensor::Allocate(DType dtype, Dims shape,
                                                          Ref<Allocator> allocator) {
  GW_ASSIGN_OR_RETURN(DenseTensor tensor,
                      DenseTensor::Allocate(dtype, shape, std::move(allocator)));
  return From(std::move(tensor));
}

absl::StatusOr<DenseHostTensor> DenseHostTensor::FromBytes(DType dtype, Dims shape,
                                                           const void* bytes, size_t size) {
  GW_ASSIGN_OR_RETURN(DenseHostTensor tensor, Allocate(dtype, shape));
  if (size != tensor.size_bytes()) {
    return InvalidArgument(dtype, ToString(shape), " takes ", tensor.size_bytes(), " bytes, but ",
                           size, " were given");
  }
  if (size != 0) std::memcpy(const_cast<void*>(tensor.data()), bytes, size);
  return tensor;
}

absl::Status DenseHostTensor::ReadAs(DType wanted, absl::FunctionRef<void()> read) const {
  if (dtype() != wanted)
    return internal::InvalidArgument("cannot read a ", dtype(), " tensor as ", wanted);
  return internal::Guarded<absl::Status>([&] { return read(), absl::OkStatus(); });
}

}  // namespace gangway
