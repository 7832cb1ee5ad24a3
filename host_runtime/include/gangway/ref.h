// Intrusive reference counting: one word per reference, and no separate control block.
#ifndef GANGWAY_REF_H_
#define GANGWAY_REF_H_

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

// An installed Gangway has it.
#if __has_include("gangway/abseil_check.h")
#include "gangway/abseil_check.h"
#endif

namespace gangway {

template <typename T>
class Ref;

namespace internal {

// No member is public whose signature names something in gangway::internal. This argument marks the
// library's own members that would otherwise name nothing there, such as unchecked constructors.
struct Trusted {
  explicit Trusted() = default;
};

template <typename T>
Ref<T> ShareIfAlive(T* object);

void* AllocateBlock(size_t size);
void FreeBlock(void* block, size_t size) noexcept;

// Base of small objects that come and go with every op.
struct ShortLived {
  static void* operator new(size_t size) { return AllocateBlock(size); }
  static void operator delete(void* block, size_t size) { FreeBlock(block, size); }
  static void* operator new(size_t /*size*/, void* place) noexcept { return place; }
  static void* operator new(size_t size, std::align_val_t alignment) {
    return ::operator new(size, alignment);
  }
  static void operator delete(void* block, size_t /*size*/, std::align_val_t alignment) {
    ::operator delete(block, alignment);
  }
};

}  // namespace internal

// Base of objects that are held by Ref. A new object has one reference.
class RefCounted : public internal::ShortLived {
 public:
  RefCounted(const RefCounted&) = delete;
  RefCounted& operator=(const RefCounted&) = delete;

  // Whether the caller's reference is the only one.
  bool IsUnique() const { return count_.load(std::memory_order_acquire) == 1; }

 protected:
  RefCounted() = default;
  virtual ~RefCounted() = default;

 private:
  template <typename T>
  friend class Ref;
  template <typename T>
  friend Ref<T> internal::ShareIfAlive(T* object);

  mutable std::atomic<uint32_t> count_{1};
};

template <typename T>
class Ref {
 public:
  Ref() = default;
  Ref(std::nullptr_t) {}
  Ref(const Ref& other) : Ref(Share(other.get())) {}
  Ref(Ref&& other) noexcept : object_(other.Release()) {}
  template <typename U>
    requires std::convertible_to<U*, T*>
  Ref(Ref<U> other) : object_(other.Release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    const RefCounted* counted = object_;
    if (counted != nullptr && counted->count_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      delete counted;
    }
  }

  // Takes over a reference that the caller owns.
  static Ref Adopt(T* object) {
    Ref ref;
    ref.object_ = object;
    return ref;
  }
  // Adds a reference to a live object.
  static Ref Share(T* object) {
    if (object != nullptr) object->RefCounted::count_.fetch_add(1, std::memory_order_relaxed);
    return Adopt(object);
  }
  // Gives the reference to the caller.
  [[nodiscard]] T* Release() { return std::exchange(object_, nullptr); }

  T* get() const { return object_; }
  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }
  friend bool operator==(const Ref&, const Ref&) = default;

 private:
  T* object_ = nullptr;
};

template <typename T, typename... Args>
inline Ref<T> MakeRef(Args&&... args) {
  return Ref<T>::Adopt(new T(std::forward<Args>(args)...));
}

// Like Ref::Share, but gives null if the object's destructor has been entered. The caller must keep
// that destructor from finishing.
template <typename T>
Ref<T> internal::ShareIfAlive(T* object) {
  std::atomic<uint32_t>& count = object->RefCounted::count_;
  for (uint32_t seen = count.load(); seen != 0;) {
    if (count.compare_exchange_weak(seen, seen + 1)) return Ref<T>::Adopt(object);
  }
  return nullptr;
}

}  // namespace gangway

#endif  // GANGWAY_REF_H_
