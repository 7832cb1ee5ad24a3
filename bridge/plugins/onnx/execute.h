// Runs a call.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_EXECUTE_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_EXECUTE_H_

#include "sessions.h"

struct gw_prepared {
  explicit gw_prepared(const gw_call& call) : binding(call) {}

  const gangway::onnx::Binding binding;
  std::shared_ptr<const gangway::onnx::Session> session;  // if one does for every call
  bool needs_shapes = false;
  // Room for one call's.
  std::vector<const char*> names;
  std::vector<const OrtValue*> inputs;
  std::vector<OrtValue*> outputs;
};

namespace gangway::onnx {

void Execute(const gw_call& call, gw_prepared& prepared, gw_result_sink* sink);

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_EXECUTE_H_
