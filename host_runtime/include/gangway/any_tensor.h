// Tensor types are an open set. AnyTensor holds a ready tensor of any of them.
#ifndef GANGWAY_ANY_TENSOR_H_
#define GANGWAY_ANY_TENSOR_H_

#include <atomic>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <variant>
#include <vector>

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
//
// It may also have `std::vector<DenseTensor> buffers()`: all the memory that holds its values, as
// tensors of any dtype and shape. Ops then write it, order it and cache its conversions as they do
// a dense tensor's.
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

class AccessOrder;
class Sequencer;

// Where a buffer or a tensor keeps its place in the order of ops, which is made when first needed.
class OrderSlot {
 public:
  OrderSlot() = default;
  OrderSlot(const OrderSlot&) = delete;
  OrderSlot& operator=(const OrderSlot&) = delete;
  ~OrderSlot() {
    if (AccessOrder* order = order_.load(std::memory_order_relaxed)) Drop(order);
  }

  // Makes the order if there is none and `sequencer` is not null.
  AccessOrder* Get(Sequencer* sequencer = nullptr) {
    AccessOrder* order = order_.load(std::memory_order_acquire);
    return order != nullptr || sequencer == nullptr ? order : Make(*sequencer);
  }
  // Fills the slot if it is empty. Returns what it holds.
  AccessOrder* Offer(AccessOrder* order);

 private:
  static void Drop(AccessOrder* order);
  AccessOrder* Make(Sequencer& sequencer);

  std::atomic<AccessOrder*> order_{nullptr};
};

// What decides whether a tensor's memory can be shared. The defaults are those of a fresh copy.
struct MemoryTraits {
  uint8_t address = 0;  // the low bits of the first element's
  MemoryKind kind = MemoryKind::kPageable;
  Device owner;  // of the buffer: for managed memory, its device
  bool compact = true;
  bool negative_strides = false;
  bool read_only = false;
  bool lazy = false;           // the memory does not hold the values yet
  bool host_resident = false;  // labelled as on a GPU, but on the host

  static MemoryTraits Fresh(Device device) {
    return {.kind = device.is_host() ? MemoryKind::kPageable : MemoryKind::kDevice,
            .owner = device};
  }
  static MemoryTraits Of(const DenseTensor& tensor);
};

size_t DenseSizeBytes(DType dtype, Dims shape);

class TensorBox : public RefCounted {
 public:
  // The classes that ops meet most, which are told apart without comparing type information.
  enum class Kind : uint8_t { kOther, kDenseHost, kLegacy };

  Kind kind() const { return kind_; }
  TensorType type() const { return type_; }
  Device device() const { return device_; }
  DType dtype() const { return dtype_; }
  Dims shape() const { return shape_; }
  size_t size_bytes() const { return size_bytes_; }
  // The dense memory that the tensor is known to be made of, or null.
  const DenseTensor* memory() const { return memory_.load(std::memory_order_acquire); }
  // What a tensor of a user's type has said that it is made of.
  virtual absl::Span<const DenseTensor> buffers() const { return {}; }
  virtual MemoryTraits traits() = 0;
  // What orders access to that memory. See OrderSlot::Get.
  AccessOrder* order(Sequencer* sequencer);
  // Gives it that order if it has none, and returns the one that it has.
  AccessOrder* OfferOrder(AccessOrder* order);
  // A newer description of a tensor that its owner has changed behind Gangway's back, or null.
  virtual absl::StatusOr<Ref<TensorBox>> Changed() { return Ref<TensorBox>(); }

 protected:
  TensorBox(Kind kind, TensorType type) : kind_(kind), type_(type) {}

  // Called before anyone else has the box. The derived class keeps the shape.
  void Describe(DType dtype, Device device, Dims shape, size_t size_bytes) {
    dtype_ = dtype;
    device_ = device;
    shape_ = shape;
    size_bytes_ = size_bytes;
  }
  virtual AccessOrder* MakeOrder(Sequencer& sequencer) { return own_order_.Get(&sequencer); }

  std::atomic<const DenseTensor*> memory_{nullptr};
  OrderSlot own_order_;  // while there is no memory

 private:
  const Kind kind_;
  DType dtype_ = DType::kOpaque;
  Device device_;
  const TensorType type_;
  Dims shape_;
  size_t size_bytes_ = 0;
};

// Gives a new box and all its buffers one order.
void OrderWithBuffers(TensorBox& box);

// It calls T's accessors only when it is made, since an embedder's may throw.
template <typename T>
class TypedBox final : public TensorBox {
  static constexpr Kind kKind = std::same_as<T, DenseHostTensor> ? Kind::kDenseHost : Kind::kOther;
  static constexpr bool kHasBuffers = requires(const T& tensor) {
    { tensor.buffers() } -> std::convertible_to<std::vector<DenseTensor>>;
  };

 public:
  template <typename Source>
    requires std::same_as<std::remove_cvref_t<Source>, T>
  explicit TypedBox(Source&& value)
      : TensorBox(kKind, kTypeOf<T>), tensor(std::forward<Source>(value)) {
    if constexpr (std::derived_from<T, DenseTensor>)
      memory_.store(&tensor, std::memory_order_relaxed);
    if constexpr (requires { tensor.size_bytes(); }) {
      Describe(tensor.dtype(), tensor.device(), tensor.shape(), tensor.size_bytes());
    } else {
      Describe(tensor.dtype(), tensor.device(), tensor.shape(),
               DenseSizeBytes(tensor.dtype(), tensor.shape()));
    }
    if constexpr (kHasBuffers) {
      buffers_ = tensor.buffers();
      OrderWithBuffers(*this);
    }
  }

  static bool Is(const TensorBox& box) {
    if constexpr (kKind != Kind::kOther) return box.kind() == kKind;
    // Telling two classes apart compares their names, so rule most out by something cheaper.
    return box.type() == kTypeOf<T> && typeid(box) == typeid(TypedBox);
  }

  absl::Span<const DenseTensor> buffers() const override {
    if constexpr (kHasBuffers) return buffers_;
    return {};
  }
  MemoryTraits traits() override {
    return memory() != nullptr ? MemoryTraits::Of(*memory()) : MemoryTraits::Fresh(device());
  }

  const T tensor;

 private:
  [[no_unique_address]] std::conditional_t<kHasBuffers, std::vector<DenseTensor>, std::monostate>
      buffers_;
};

// How a T gets into a box and out again. Specialised for legacy tensors, which are boxes already.
template <typename T>
struct Boxing {
  template <typename Source>
  static Ref<TensorBox> Box(Source&& tensor) {
    return MakeRef<TypedBox<T>>(std::forward<Source>(tensor));
  }
  // Null if it holds another class.
  static const T* Unbox(const TensorBox& box) {
    return TypedBox<T>::Is(box) ? &static_cast<const TypedBox<T>&>(box).tensor : nullptr;
  }
};

}  // namespace internal

// Copies share the tensor.
class AnyTensor {
 public:
  template <typename T>
    requires TensorLike<std::remove_cvref_t<T>>
  AnyTensor(T&& tensor)
      : box_(internal::Boxing<std::remove_cvref_t<T>>::Box(std::forward<T>(tensor))) {}

  TensorType type() const { return box_->type(); }
  DType dtype() const { return box_->dtype(); }
  Dims shape() const { return box_->shape(); }
  Device device() const { return box_->device(); }
  size_t size_bytes() const { return box_->size_bytes(); }

  // Null if the tensor is not a T.
  template <TensorLike T>
  const T* As() const {
    return internal::Boxing<T>::Unbox(*box_);
  }

  // "float32[2,3] on cpu:0".
  std::string Describe() const;

  // For the library's own use.
  explicit AnyTensor(Ref<internal::TensorBox> box) : box_(std::move(box)) {}
  internal::TensorBox& box() const { return *box_; }
  // The error for when As has given null.
  absl::Status IsNot(internal::Trusted key, TensorType wanted) const;

 private:
  Ref<internal::TensorBox> box_;
};

static_assert(sizeof(AnyTensor) == sizeof(void*));

}  // namespace gangway

#endif  // GANGWAY_ANY_TENSOR_H_
