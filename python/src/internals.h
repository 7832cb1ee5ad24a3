// All that the bindings ask of the library beyond its public interface.
#ifndef GANGWAY_PYTHON_SRC_INTERNALS_H_
#define GANGWAY_PYTHON_SRC_INTERNALS_H_

#include "gangway/tensor_handle.h"

namespace gangway::python {

// Whether no pending op reads or writes the tensor.
inline bool IsIdle(const TensorHandle& tensor) { return tensor.state().Allows(Access::kWrite); }

// The tensor, once no op issued so far stands in the way of `access`.
inline Async<AnyTensor> Turn(const TensorHandle& tensor, Access access) {
  return tensor.When(internal::Trusted(), access);
}

inline bool IsReadOnly(const AnyTensor& tensor) { return tensor.box().traits().read_only; }

// The dense memory that the tensor is known to be made of, or null.
inline const DenseTensor* KnownMemory(const AnyTensor& tensor) { return tensor.box().memory(); }

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_INTERNALS_H_
