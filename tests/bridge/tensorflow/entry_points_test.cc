// The plugin declares TensorFlow's C API for itself. This holds that to TensorFlow's own headers.
#include "bridge/plugins/tensorflow/entry_points.h"

#include <type_traits>

#include "tensorflow/c/c_api_experimental.h"
#include "tensorflow/c/eager/c_api_experimental.h"
#include "tensorflow/c/tf_tstring.h"

#define GW_CHECK(result, name, parameters) \
  static_assert(std::is_same_v<decltype(name), result parameters>);
GW_TENSORFLOW_ENTRY_POINTS(GW_CHECK)
#undef GW_CHECK

static_assert(sizeof(TF_TString) == 24 && sizeof(TF_Buffer) == 24);
