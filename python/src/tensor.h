// The native base class of gangway.Tensor. All of this needs the GIL.
#ifndef GANGWAY_PYTHON_SRC_TENSOR_H_
#define GANGWAY_PYTHON_SRC_TENSOR_H_

#include "binding.h"

namespace gangway::python {

// `bridge` is the Python object of a Bridge.
nb::object MakeTensor(nb::handle bridge, TensorHandle handle);

// Null unless it is a gangway.Tensor, and of no subclass.
const TensorHandle* HandleOf(nb::handle object);

void BindTensor(nb::module_& module);

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_TENSOR_H_
