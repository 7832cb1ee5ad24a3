// An op's definition, as gw_plugin::describe_op gives it.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DESCRIBE_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DESCRIBE_H_

#include "definitions.h"
#include "gangway/plugin_abi.h"

namespace gangway::tf {

void DescribeOp(const OpDef& def, gw_schema_sink* sink);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DESCRIBE_H_
