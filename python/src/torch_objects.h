// What gangway._native, which does not link PyTorch, needs of it. gangway._aten fills the table.
// Another compiler builds that, so no exception crosses. A handle is the PyTorch plugin's.
#ifndef GANGWAY_PYTHON_SRC_TORCH_OBJECTS_H_
#define GANGWAY_PYTHON_SRC_TORCH_OBJECTS_H_

#include <Python.h>

#include "gangway/plugin_abi.h"

namespace gangway::python {

struct TorchObjects {
  static constexpr const char* kCapsuleName = "gangway.TorchObjects";

  // These need the GIL. Null is returned with an exception set.
  bool (*is_tensor)(PyObject* object);
  // With `itself`, an op's change of shape shows in the caller's object. Refuses what autograd is
  // recording.
  void* (*new_handle)(PyObject* tensor, bool itself);
  bool (*is_on_host)(void* handle);
  void (*delete_handle)(void* handle);

  // False while a setting of the whole process, which a pending op would read too late, is changed.
  bool (*has_default_settings)();

  // Gives a copy-on-write tensor memory of its own, as a write does.
  gw_code (*unshare)(void* handle, gw_error* error);
};

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_TORCH_OBJECTS_H_
