// How a thread rounds, and whether it flushes denormals. Work that moves to another thread takes
// that along, or its bits would depend on where it ran.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_FLOAT_MODE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_FLOAT_MODE_H_

#include <pmmintrin.h>

#include <cstdint>

namespace gangway::internal {

class FloatMode {
 public:
  static FloatMode OfThisThread() { return FloatMode(_mm_getcsr() & kBits); }
  // Rounds to nearest, and takes denormal inputs and results for zero.
  static FloatMode Flushing() { return FloatMode(_MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }

  // Sets this thread's mode while it lives.
  class Scope {
   public:
    explicit Scope(FloatMode mode)
        : before_(OfThisThread().bits_), changed_(mode.bits_ != before_) {
      if (changed_) Set(mode.bits_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (changed_) Set(before_);
    }

   private:
    static void Set(uint32_t bits) { _mm_setcsr((_mm_getcsr() & ~kBits) | bits); }

    const uint32_t before_;
    const bool changed_;
  };

 private:
  static constexpr uint32_t kBits = _MM_ROUND_MASK | _MM_FLUSH_ZERO_MASK | _MM_DENORMALS_ZERO_MASK;

  explicit FloatMode(uint32_t bits) : bits_(bits) {}

  uint32_t bits_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_FLOAT_MODE_H_
