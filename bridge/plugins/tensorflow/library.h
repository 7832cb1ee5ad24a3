// TensorFlow's C API, found at run time. The plugin is built with no header or library of
// TensorFlow's, so one build serves every version.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_LIBRARY_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_LIBRARY_H_

#include <cstddef>
#include <cstdint>

#include "entry_points.h"

struct TF_DeviceList;
struct TF_Graph;
struct TF_Status;
struct TF_Tensor;
struct TFE_Context;
struct TFE_ContextOptions;
struct TFE_Executor;
struct TFE_Op;
struct TFE_TensorHandle;

struct TF_Buffer {
  const void* data;
  size_t length;
  void (*data_deallocator)(void* data, size_t length);
};

struct TF_TString {
  uint64_t opaque[3];
};

// Each has only the members that the plugin names.
enum TF_Code : int { TF_OK = 0 };
enum TFE_ContextDevicePlacementPolicy : int { TFE_DEVICE_PLACEMENT_EXPLICIT = 0 };
enum TF_DataType : int {
  TF_NO_TYPE = 0,
  TF_FLOAT = 1,
  TF_DOUBLE = 2,
  TF_INT32 = 3,
  TF_STRING = 7,
  TF_HALF = 19,
  TF_RESOURCE = 20,
  TF_VARIANT = 21,
};

namespace gangway::tf {

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GW_DECLARE(result, name, parameters) inline result(*name) parameters = nullptr;
GW_TENSORFLOW_ENTRY_POINTS(GW_DECLARE)
#undef GW_DECLARE

// Sets those, from the first TensorFlow of these: the one in the process, the one in the folder
// GANGWAY_TENSORFLOW_DIR, the one on the loader's search path. GW_UNAVAILABLE if there is none.
void LoadTensorFlow();

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_LIBRARY_H_
