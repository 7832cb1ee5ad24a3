// Native kernels: your runtime's own implementations of ops that would otherwise fall back.
#ifndef GANGWAY_KERNEL_H_
#define GANGWAY_KERNEL_H_

#include <cstddef>
#include <functional>
#include <vector>

#include "absl/types/span.h"
#include "gangway/context.h"
#include "gangway/value.h"

namespace gangway {

// One call, valid until the kernel returns. Reach its tensors through these methods, not through
// their handles, which are ordered after this very op.
class KernelCall {
 public:
  virtual absl::Span<const Value> args() const = 0;
  virtual absl::Span<const Attr> attrs() const = 0;
  // The device to run on, with its stream and allocator.
  virtual const ConversionContext& context() const = 0;

  // A tensor argument as it is, in whatever type. Look before converting, so that declining is
  // free.
  virtual absl::StatusOr<AnyTensor> Peek(const Value& tensor) const = 0;
  // A tensor argument as a dense tensor on the call's device. A host tensor is ready to touch. One
  // that the op writes is the caller's own memory, never a copy.
  virtual absl::StatusOr<DenseTensor> Dense(const Value& tensor) = 0;

 protected:
  ~KernelCall() = default;
};

// What a kernel returns, before it has written anything, to let the call fall back. Any other
// error fails the op, except one from Dense about an argument that cannot be written where it is.
inline absl::Status Decline() { return {absl::StatusCode::kUnimplemented, ""}; }

// Called on any thread, concurrently.
using Kernel = std::function<absl::StatusOr<Values>(KernelCall&)>;

struct KernelOptions {
  bool on_gpu = false;  // on every GPU, instead of the host
  // The positional arguments that it writes. Those that the op's plugin names need no mention. It
  // is not given a call that lacks one of them.
  std::vector<size_t> writes;
  // Takes the place of the op's kernel for that kind of device.
  bool replace = false;
};

}  // namespace gangway

#endif  // GANGWAY_KERNEL_H_
