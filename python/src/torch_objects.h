// How gangway._native, which does not link PyTorch, reads and makes its tensors without a Python
// call. gangway._aten fills the table. A handle is the PyTorch plugin's. All need the GIL.
#ifndef GANGWAY_PYTHON_SRC_TORCH_OBJECTS_H_
#define GANGWAY_PYTHON_SRC_TORCH_OBJECTS_H_

#include <Python.h>

namespace c10 {
struct TensorImpl;
}

namespace gangway::python {

struct TorchObjects {
  static constexpr const char* kCapsuleName = "gangway.TorchObjects";

  // What is inside a plain tensor, or null for any other object. A plain tensor is a dense one on
  // the host, of no subclass, whose gradient nothing is asking for.
  c10::TensorImpl* (*borrow_plain)(PyObject* object);
  // A reference to a new alias, which has a shape of its own and no gradient.
  c10::TensorImpl* (*alias)(c10::TensorImpl* tensor);
  void (*release)(c10::TensorImpl* tensor);
  void* (*new_handle)(c10::TensorImpl* tensor);
  void (*delete_handle)(void* handle);
  // A new reference to a torch.Tensor that is such an alias, or null with an exception set.
  PyObject* (*wrap)(void* handle);
  // Gives a copy-on-write tensor memory of its own, as a write does. It may throw, and needs no
  // GIL.
  void (*unshare)(void* handle);
};

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_TORCH_OBJECTS_H_
