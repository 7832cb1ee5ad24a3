// Where every session gets its results and its scratch memory.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_ALLOCATOR_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_ALLOCATOR_H_

#include "library.h"

namespace gangway::onnx {

// ONNX Runtime's arena would keep its peak for ever, and malloc has the kernel clear the pages of
// each large block anew. So this keeps the last few large blocks. It lives as long as the process.
OrtAllocator* ReusingAllocator();

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_ALLOCATOR_H_
