// As library.h, for PyTorch's plugin.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
