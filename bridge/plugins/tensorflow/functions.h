// Works out a registered function's effects from its body.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_FUNCTIONS_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_FUNCTIONS_H_

#include <memory>
#include <string>
#include <vector>

#include "catalog.h"

namespace gangway::tf {

// Reads `name` and every function that it can reach, recursive ones included. Where it cannot tell,
// it assumes the effect.
std::unique_ptr<Op> AnalyseFunction(Catalog& catalog, const std::string& name);

// Appends the name of each function that an attribute refers to.
void CollectFunctions(const AttrValue& value, std::vector<std::string>& names);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_FUNCTIONS_H_
