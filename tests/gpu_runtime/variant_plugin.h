// What a test tells the variant plugin, as its PluginOptions::context. That plugin is the reference
// one under the name "variant" and the prefix "var.", with its behaviour on a GPU changed.
#ifndef GANGWAY_TESTS_GPU_RUNTIME_VARIANT_PLUGIN_H_
#define GANGWAY_TESTS_GPU_RUNTIME_VARIANT_PLUGIN_H_

#include "gangway/plugin_abi.h"

namespace gangway::test {

enum class Variant {
  // Correct:
  kUnchanged,
  kHiddenStream,
  kHiddenAndImmutable,  // as TensorFlow is
  // Broken:
  kNoWaitForInputs,    // its work does not wait for the caller's stream
  kNoWaitForResults,   // the caller's stream does not wait for its work
  kNoWaitInView,       // like TensorFlow, but it shows memory that is still being written
  kNoFence,            // like TensorFlow, but it claims to have finished with what it was lent
  kEarlyFree,          // a view does not keep its allocation alive
  kSwappedDevices,     // like TensorFlow, but it takes each GPU for the other
  kMislabelledResult,  // it says that its results are on the other GPU
};

struct VariantOptions {
  Variant variant;
  const gw_plugin* reference;
  // For each GPU, the CUstream that the plugin's work follows when it does not follow the caller's.
  void* streams[2];
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_GPU_RUNTIME_VARIANT_PLUGIN_H_
