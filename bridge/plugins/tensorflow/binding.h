// Matches a call's arguments to an op's inputs and attributes, as tf.raw_ops does.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_BINDING_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_BINDING_H_

#include <vector>

#include "absl/container/inlined_vector.h"
#include "catalog.h"

namespace gangway::tf {

// For each input and attribute of an op, in its definition's order, the index of its argument.
struct Arguments {
  static constexpr int kAbsent = -1;

  absl::InlinedVector<int, 4> inputs;
  absl::InlinedVector<int, 8> attrs;  // or kAbsent
};

// Looks only at names, so it serves before any tensor exists. Every input must be present.
Arguments MatchArguments(const Op& op, const gw_call& call);

// Whether to read the attributes that hold tensors. Before a run, those may not be on the host yet.
enum class TensorAttrs { kRead, kSkip };

// Gives every attribute's value, in the definition's order: inferred from the inputs, else as
// given, else the default. Checks the inputs' kinds and types on the way.
std::vector<AttrValue> ResolveAttributes(Catalog& catalog, const Op& op, const gw_call& call,
                                         const Arguments& arguments, TensorAttrs tensor_attrs);

// The ops and functions that a call's attributes name.
std::vector<const Op*> FindCallees(Catalog& catalog, const Op& op, const gw_call& call,
                                   const Arguments& arguments);

// The device of the call's resources, a GPU before the host. Null if it has none.
const Device* ResourceDevice(const Context& context, const gw_call& call);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_BINDING_H_
