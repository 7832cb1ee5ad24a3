// Native kernels: your runtime's own implementations of ops that would otherwise fall back.
#ifndef GANGWAY_KERNEL_H_
#define GANGWAY_KERNEL_H_

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "gangway/context.h"
#include "gangway/value.h"

namespace gangway {

// One call, valid until the kernel returns. Reach its tensors through these methods, not through
// their handles, which are ordered after this very op.
class KernelCall {
 public:
  // The arguments in the order of the op's schema, with defaults filled in, however the caller gave
  // them: first those that can be positional, then those that must be named. TensorFlow's
  // attributes that follow from the inputs, such as T, are left out. If no plugin has a schema for
  // the op, they are as the caller gave them.
  virtual absl::Span<const Value> args() const = 0;
  virtual absl::Span<const Attr> attrs() const = 0;
  // The name of one of args(), or nothing without a schema.
  virtual std::string_view name(size_t position) const = 0;
  // Any of them by name. None if there is no such argument.
  const Value& operator[](std::string_view wanted) const;

  // The device to run on, with its stream and allocator.
  virtual const ConversionContext& context() const = 0;

  // A tensor argument as it is, in whatever type. Look before converting, so that declining is
  // free.
  virtual absl::StatusOr<AnyTensor> Peek(const Value& tensor) const = 0;
  // A tensor argument as a dense tensor on the call's device. A host tensor is ready to touch, and
  // so is one on an added device, for work that is queued before the kernel returns. One
  // that the op writes is the caller's own memory, never a copy.
  virtual absl::StatusOr<DenseTensor> Dense(const Value& tensor) = 0;
  // The same for any type, such as your own.
  virtual absl::StatusOr<AnyTensor> Convert(const Value& tensor, TensorType to) = 0;
  // Whether the op writes a tensor argument.
  virtual bool Writes(const Value& tensor) const = 0;

  // Compact memory for the `index`th tensor that the kernel will return: where the caller wants it,
  // if that fits, and else new memory on the call's device.
  virtual absl::StatusOr<DenseTensor> Output(size_t index, DType dtype, Dims shape) = 0;

 protected:
  ~KernelCall() = default;
};

// Returns one value for each result in the op's schema, or Decline() to let the call fall back. Any
// other error fails the op, except one from Dense or Convert about an argument that cannot be
// written where it is. If it runs its own op on its thread, that call falls back.
// Called on any thread, concurrently, and perhaps twice for a call that it declines.
using Kernel = std::function<absl::StatusOr<Values>(KernelCall&)>;

struct KernelOptions {
  bool on_gpu = false;  // on every GPU, instead of the host
  // The positional arguments that it writes. Those that the op's plugin names need no mention. It
  // is not given a call that lacks one of them.
  std::vector<size_t> writes;
  // Takes the place of a kernel that was added before. Gangway's own give way in any case.
  bool replace = false;
  // The name of an added kind of device, for a kernel that runs on each of those.
  std::string device;
};

// An element may differ from the expected one by `absolute + relative * scale`. The scale is the
// larger of the expected magnitude and the median one in its row, since a sum that cancels keeps
// the rounding of its terms.
struct Tolerance {
  double relative = 0;
  double absolute = 0;
};

}  // namespace gangway

#endif  // GANGWAY_KERNEL_H_
