// Tensor types are an open set. AnyTensor holds a ready tensor of any of them.
#ifndef GANGWAY_ANY_TENSOR_H_
#define GANGWAY_ANY_TENSOR_H_

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "gangway/dense_tensor.h"

namespace gangway {

// Names a tensor type: "dense_host", "tensorflow", or one of your own. Borrows the name.
class TensorType {
 public:
  constexpr TensorType(std::string_view name) : name_(name) {
    for (const char c : name) id_ = (id_ ^ static_cast<uint8_t>(c)) * 0x100000001b3;  // FNV-1a
  }
  constexpr TensorType(const char* name) : TensorType(std::string_view(name)) {}

  constexpr std::string_view name() const { return name_; }
  // A registry refuses two names with one id.
  constexpr uint64_t id() const { return id_; }
  friend constexpr bool operator==(TensorType a, TensorType b) { return a.id_ == b.id_; }

 private:
  std::string_view name_;
  uint64_t id_ = 0xcbf29ce484222325;
};

// A tensor type is a copyable class with a name, `static constexpr std::string_view kTypeName`, and
// these accessors. `shape()` refers to memory that the tensor keeps. It may also have
// `size_t size_bytes()`, for the report, if its size is not that of a dense tensor. Each is called
// once, when an AnyTensor is made of the tensor, and what it throws goes to whoever makes that.
template <typename T>
concept TensorLike = requires(const T& tensor) {
  { tensor.dtype() } -> std::same_as<DType>;
  { tensor.shape() } -> std::convertible_to<Dims>;
  { tensor.device() } -> std::same_as<Device>;
  T::kTypeName;
};

template <TensorLike T>
inline constexpr TensorType kTypeOf = TensorType(T::kTypeName);

namespace internal {

// What decides whether a tensor's memory can be shared. The defaults are those of a fresh copy.
struct MemoryTraits {
  uint8_t address = 0;  // the low bits of the first element's
  MemoryKind kind = MemoryKind::kPageable;
  Device owner;  // of the buffer: for managed memory, its GPU
  bool compact = true;
  bool negative_strides = false;
  bool read_only = false;
  bool lazy = false;           // the memory does not hold the values yet
  bool host_resident = false;  // labelled as on a GPU, but on the host

  static MemoryTraits Fresh(Device device) {
    return {.kind = device.is_gpu() ? MemoryKind::kDevice : MemoryKind::kPageable, .owner = device};
  }
  static MemoryTraits Of(const DenseTensor& tensor);
};

size_t DenseSizeBytes(DType dtype, Dims shape);

// How the library sees a T. Specialised for legacy tensors, whose type is known only at run time.
template <typename T>
struct TensorModel {
  static TensorType Type(const T& /*tensor*/) { return kTypeOf<T>; }
  static const DenseTensor* Memory(const T& tensor) {
    if constexpr (std::derived_from<T, DenseTensor>) return &tensor;
    return nullptr;
  }
  static Storage* GetStorage(const T& tensor, Sequencer* sequencer) {
    const DenseTensor* memory = Memory(tensor);
    return memory != nullptr ? memory->buffer()->storage().Get(sequencer) : nullptr;
  }
};

class TensorBox : public RefCounted {
 public:
  virtual Dims shape() const = 0;
  virtual size_t size_bytes() const = 0;
  // The dense memory that the tensor is known to be made of, or null.
  virtual const DenseTensor* memory() const = 0;
  virtual MemoryTraits traits() const = 0;
  // What orders access to that memory. See StorageSlot::Get.
  virtual Storage* storage(Sequencer* sequencer) const = 0;

  const TensorType type;
  const Device device;
  const DType dtype;
  const bool named_by_class;  // whether `type` is the class's kTypeName

 protected:
  TensorBox(TensorType type, Device device, DType dtype, bool named_by_class)
      : type(type), device(device), dtype(dtype), named_by_class(named_by_class) {}
};

// A tensor's shape and size, read as they are needed.
template <typename T>
struct Extent {
  Extent(const T& /*tensor*/, DType /*dtype*/) {}
  Dims shape(const T& tensor) const { return tensor.shape(); }
  size_t size_bytes(const T& tensor) const { return tensor.size_bytes(); }
};

// An embedder's accessors may throw, so the library never calls them later.
template <typename T>
  requires(!std::string_view(T::kTypeName).empty() && !std::same_as<T, DenseHostTensor>)
struct Extent<T> {
  Extent(const T& tensor, DType dtype) : dims(tensor.shape()) {
    if constexpr (requires { tensor.size_bytes(); }) {
      bytes = tensor.size_bytes();
    } else {
      bytes = DenseSizeBytes(dtype, dims);
    }
  }
  Dims shape(const T& /*tensor*/) const { return dims; }
  size_t size_bytes(const T& /*tensor*/) const { return bytes; }

  Dims dims;
  size_t bytes;
};

template <typename T>
class TypedBox final : public TensorBox {
 public:
  template <typename Source>
    requires std::same_as<std::remove_cvref_t<Source>, T>
  explicit TypedBox(Source&& value)
      : TensorBox(TensorModel<T>::Type(value), value.device(), value.dtype(),
                  !std::string_view(T::kTypeName).empty()),
        tensor(std::forward<Source>(value)),
        extent(tensor, dtype) {}

  Dims shape() const override { return extent.shape(tensor); }
  size_t size_bytes() const override { return extent.size_bytes(tensor); }
  const DenseTensor* memory() const override { return TensorModel<T>::Memory(tensor); }
  MemoryTraits traits() const override {
    if constexpr (requires { TensorModel<T>::Traits(tensor); }) {
      return TensorModel<T>::Traits(tensor);
    } else {
      return memory() != nullptr ? MemoryTraits::Of(*memory()) : MemoryTraits::Fresh(device);
    }
  }
  Storage* storage(Sequencer* sequencer) const override {
    return TensorModel<T>::GetStorage(tensor, sequencer);
  }

  const T tensor;
  [[no_unique_address]] const Extent<T> extent;
};

}  // namespace internal

// Copies share the tensor.
class AnyTensor {
 public:
  template <typename T>
    requires TensorLike<std::remove_cvref_t<T>>
  AnyTensor(T&& tensor)
      : box_(MakeRef<internal::TypedBox<std::remove_cvref_t<T>>>(std::forward<T>(tensor))) {}

  TensorType type() const { return box_->type; }
  DType dtype() const { return box_->dtype; }
  Dims shape() const { return box_->shape(); }
  Device device() const { return box_->device; }
  size_t size_bytes() const { return box_->size_bytes(); }

  // Null if the tensor is not a T.
  template <TensorLike T>
  const T* As() const {
    const internal::TensorBox& box = *box_;
    // Telling two classes apart compares their names, so rule most out by something cheaper.
    if (std::string_view(T::kTypeName).empty() ? box.named_by_class : box.type != kTypeOf<T>)
      return nullptr;
    if (typeid(box) != typeid(internal::TypedBox<T>)) return nullptr;
    return &static_cast<const internal::TypedBox<T>&>(box).tensor;
  }

  // "float32[2,3] on cpu:0".
  std::string Describe() const;

  // For the library's own use.
  const internal::TensorBox& box() const { return *box_; }

 private:
  Ref<const internal::TensorBox> box_;
};

static_assert(sizeof(AnyTensor) == sizeof(void*));

}  // namespace gangway

#endif  // GANGWAY_ANY_TENSOR_H_
