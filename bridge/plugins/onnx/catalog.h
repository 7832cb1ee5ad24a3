// The ops. ONNX Runtime's C API gives no schemas, so those of ONNX's own ops come from a table, and
// any other op is called as it is given.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_CATALOG_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_CATALOG_H_

#include <string>
#include <string_view>
#include <vector>

#include "gangway/plugin_abi.h"

namespace gangway::onnx {

// tools/onnx_ops.py explains these, and writes the table.
struct Input {
  const char* name;
  const char* type;  // its constraint, or null if it need not be a tensor
  int element;       // for numbers that are given in its place, or 0 to follow `type`
  char arity;
  int input_since;  // the opset before which it was an attribute, or 0
};

struct Attribute {
  const char* name;
  char kind;
  char use;
  const char* otherwise;
};

struct Schema {
  std::string_view name;
  int same_since;
  int outputs;  // 0 for a list of them
  bool gives_tensors;
  std::initializer_list<Input> inputs;
  std::initializer_list<Attribute> attributes;
};

}  // namespace gangway::onnx

struct gw_op {
  explicit gw_op(std::string_view name);

  bool Is(std::string_view standard) const { return domain.empty() && type == standard; }
  bool is_random() const;
  bool gives_list() const { return schema != nullptr && schema->outputs == 0; }
  // Of an attribute, or 0 if the table does not say.
  char KindOf(std::string_view attribute) const;

  std::string domain;
  std::string type;
  const gangway::onnx::Schema* schema = nullptr;
};

namespace gangway::onnx {

inline constexpr char kOpPrefix[] = "onnx.";

// Fails if this ONNX Runtime lacks it. It lives as long as the process.
const gw_op& FindOp(std::string_view name);
// Those of the table that it has.
std::vector<std::string> ListOps();
void DescribeOp(const gw_op& op, gw_schema_sink* sink);

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_CATALOG_H_
