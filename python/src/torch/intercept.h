// Sends a thread's ATen ops through a Runtime.
#ifndef GANGWAY_PYTHON_SRC_TORCH_INTERCEPT_H_
#define GANGWAY_PYTHON_SRC_TORCH_INTERCEPT_H_

#include <Python.h>
// Python's header must come first.
#include <c10/core/DispatchKey.h>

#include "../interception.h"

namespace gangway::python {

// Call it first. Gives the key that a thread switches on. Throws c10::Error if another extension
// has that.
c10::DispatchKey RegisterInterception();

// With null, the thread's ops run as they always do.
void InterceptThisThread(Interception* interception);

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_TORCH_INTERCEPT_H_
