// ONNX Runtime runs only whole models, so each kind of call gets a session of one node.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_SESSIONS_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_SESSIONS_H_

#include <memory>
#include <string>
#include <vector>

#include "binding.h"
#include "values.h"

namespace gangway::onnx {

// It may run on several threads at once.
struct Session {
  struct Output {
    std::string name;
    ONNXType kind;
    std::string type;  // a TypeProto
  };

  Owned<OrtSession> session;
  std::vector<Output> outputs;
  std::vector<const char*> output_names;
  // Whether it will do for every call of its kind, unless Binding::varies.
  bool is_general = true;
};

// The last few hundred are kept, for the whole process. With `has_shapes` it is for just these
// inputs' shapes, which the graph of an op, or the function that defines it, may need to know.
std::shared_ptr<const Session> SessionFor(const gw_call& call, const Binding& binding,
                                          bool has_shapes);
// Whether such a session has the value built in: a few integers that its graph takes from outside.
bool IsPartOfShapes(const Place& place, const gw_value& value);
bool IsRegistered(const gw_op& op);

inline bool TakesMap(const gw_op& op) {
  return op.domain == "ai.onnx.ml" && (op.type == "DictVectorizer" || op.type == "CastMap");
}

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_SESSIONS_H_
