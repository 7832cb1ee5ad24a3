// Dense tensors: a buffer, an offset, a dtype, a shape and strides. Copies share the buffer.
#ifndef GANGWAY_DENSE_TENSOR_H_
#define GANGWAY_DENSE_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gangway/buffer.h"
#include "gangway/dtype.h"
#include "gangway/layout.h"

namespace gangway {

// What dense tensors on the host and on a device have in common. Every element lies in the buffer.
class DenseTensor {
 public:
  // A view of `buffer` whose first element is `byte_offset` into it. A packed dtype must be
  // compact.
  static absl::StatusOr<DenseTensor> Create(Ref<Buffer> buffer, DType dtype, Layout layout,
                                            size_t byte_offset = 0);
  // Compact and uninitialised.
  static absl::StatusOr<DenseTensor> Allocate(DType dtype, Dims shape, Ref<Allocator> allocator,
                                              Stream* stream = nullptr);

  DType dtype() const { return dtype_; }
  Dims shape() const { return layout_.shape(); }
  Dims strides() const { return layout_.strides(); }
  const Layout& layout() const { return layout_; }
  int64_t num_elements() const { return layout_.num_elements(); }
  // What a compact copy would take.
  size_t size_bytes() const { return size_bytes_; }

  const Ref<Buffer>& buffer() const { return buffer_; }
  size_t byte_offset() const { return byte_offset_; }
  Device device() const { return buffer_->device(); }
  bool read_only() const { return buffer_->read_only(); }

  // The first element.
  const void* data() const { return static_cast<const char*>(buffer_->data()) + byte_offset_; }
  // For writing directly, while no op that uses the tensor is pending. Ask again before each write:
  // that is what tells Gangway that its cached copies are stale. Fails if the buffer is read-only,
  // or if an immutable runtime holds its bytes. For pinned or managed memory it waits for the
  // device work that uses it, which no report counts.
  absl::StatusOr<void*> MutableData() const;

  DenseTensor(internal::Trusted key, Ref<Buffer> buffer, DType dtype, Layout&& layout,
              size_t byte_offset, size_t size_bytes);

 private:
  Ref<Buffer> buffer_;
  Layout layout_;
  size_t byte_offset_;
  size_t size_bytes_;
  DType dtype_;
};

// A dense tensor that the host can address.
class DenseHostTensor : public DenseTensor {
 public:
  static constexpr std::string_view kTypeName = "dense_host";

  static absl::StatusOr<DenseHostTensor> Create(Ref<Buffer> buffer, DType dtype, Layout layout,
                                                size_t byte_offset = 0);
  static absl::StatusOr<DenseHostTensor> Allocate(DType dtype, Dims shape,
                                                  Ref<Allocator> allocator = HostAllocator());
  // Fails for device memory.
  static absl::StatusOr<DenseHostTensor> From(DenseTensor tensor);

  // Copies `values`, which are in row-major order.
  template <typename T>
  static absl::StatusOr<DenseHostTensor> FromValues(Dims shape, absl::Span<const T> values) {
    return FromBytes(kDTypeOf<T>, shape, values.data(), values.size() * sizeof(T));
  }
  static absl::StatusOr<DenseHostTensor> FromBytes(DType dtype, Dims shape, const void* bytes,
                                                   size_t size);

  // The elements in row-major order. Fails if T is not the dtype.
  template <typename T>
  absl::StatusOr<std::vector<T>> ToVector() const {
    std::vector<T> elements;
    absl::Status status = ReadAs(kDTypeOf<T>, [&] {
      std::vector<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>> values(num_elements());
      CopyTo(values.data());
      if constexpr (std::is_same_v<T, bool>) {
        elements.assign(values.begin(), values.end());
      } else {
        elements = std::move(values);
      }
    });
    if (!status.ok()) return status;
    return elements;
  }
  // Writes size_bytes() bytes: the elements in row-major order.
  void CopyTo(void* destination) const;

  // The host, even for managed memory, whose buffer belongs to a device.
  Device device() const { return Device::Cpu(); }

  template <typename Tensor>
  DenseHostTensor(internal::Trusted /*key*/, Tensor&& tensor)
      : DenseTensor(std::forward<Tensor>(tensor)) {}

 private:
  // Calls `read` if that is the dtype. Fails with what it throws.
  absl::Status ReadAs(DType wanted, absl::FunctionRef<void()> read) const;
};

}  // namespace gangway

#endif  // GANGWAY_DENSE_TENSOR_H_
