// The type-erased, possibly pending tensor that ops take and return.
#ifndef GANGWAY_TENSOR_HANDLE_H_
#define GANGWAY_TENSOR_HANDLE_H_

#include <utility>

#include "absl/status/statusor.h"
#include "gangway/any_tensor.h"
#include "gangway/async.h"

namespace gangway {

namespace internal {

class HandleState;

template <TensorLike T>
absl::StatusOr<T> Unboxed(const absl::StatusOr<AnyTensor>& tensor) {
  if (!tensor.ok()) return tensor.status();
  if (const T* typed = tensor->As<T>()) return *typed;
  return tensor->IsNot(Trusted(), kTypeOf<T>);
}

}  // namespace internal

// Copies are the same tensor: a write through one, or a change of shape, shows in all. Handles are
// thread-safe, but two threads have no issue order, so they must not race a write with another use.
// One that has been moved from may only be assigned to or destroyed.
class TensorHandle {
 public:
  // An error, until it is assigned to.
  TensorHandle();
  TensorHandle(AnyTensor tensor);
  template <typename T>
    requires TensorLike<std::remove_cvref_t<T>>
  TensorHandle(T&& tensor) : TensorHandle(AnyTensor(std::forward<T>(tensor))) {}
  // An error becomes the handle's, and reaches whatever depends on it.
  template <std::convertible_to<AnyTensor> T>
  TensorHandle(absl::StatusOr<T> tensor)
      : TensorHandle(Async<AnyTensor>(absl::StatusOr<AnyTensor>(std::move(tensor)))) {}
  TensorHandle(const Async<AnyTensor>& tensor);
  template <TensorLike T>
  TensorHandle(const Async<T>& tensor)
      : TensorHandle(tensor.Then([](const T& ready) { return AnyTensor(ready); })) {}

  // Whether Await would return at once.
  bool IsReady() const;

  // The tensor as it is after every write issued so far. A GPU tensor is ready once its work is
  // queued: use it through Stream::Submit.
  Async<AnyTensor> Read() const;
  absl::StatusOr<AnyTensor> Await() const;

  // A checked view: fails if the tensor is not a T. Runtime::Get converts instead.
  template <TensorLike T>
  absl::StatusOr<T> Await() const {
    return internal::Unboxed<T>(Await());
  }

  // For the library's own use.
  explicit TensorHandle(Ref<internal::HandleState> state);
  internal::HandleState& state() const;
  // Read, once no op issued so far stands in the way of `access`.
  Async<AnyTensor> When(internal::Trusted key, Access access) const;

 private:
  Ref<RefCounted> state_;
};

static_assert(sizeof(TensorHandle) == sizeof(void*));

}  // namespace gangway

#endif  // GANGWAY_TENSOR_HANDLE_H_
