// An ATen op with its schema digested, so that a call looks at no types or names that it need not.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_OP_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_OP_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <string_view>
#include <vector>

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include "gangway/plugin_abi.h"
#include "gpus.h"
#include "guards.h"

namespace gangway::pytorch {

enum class Kind : uint8_t {
  kTensor,
  kInt,
  kFloat,
  kBool,
  kScalar,
  kString,
  kDtype,
  kDevice,
  kLayout,
  kMemoryFormat,
  kGenerator,
  kStream,
  kStorage,
  kObject,  // of a custom class
  kUnsupported,
};

// When the op's CUDA kernel is given a tensor on the host.
enum class HostUse : uint8_t { kNever, kAlways, kIfThere, kIfScalarThere };

// All that ordinary tensors need of the op's ADInplaceOrView kernel, which for a view takes as long
// as the op itself.
enum class Versioning : uint8_t { kLeftToPyTorch, kCountWrites, kShareWithSelf };

struct Parameter {
  const c10::Argument* schema = nullptr;
  Kind kind = Kind::kUnsupported;  // of the items, for a list
  bool optional = false;
  bool optional_items = false;
  c10::TypePtr item_type;  // null unless it is a list
  bool written = false;
  HostUse host_use = HostUse::kNever;
  // For a write that depends on a mode, the index of the bool parameter that turns it on.
  std::optional<size_t> written_if;
};

inline bool IsWritten(const c10::Argument& parameter) {
  return parameter.alias_info() != nullptr && parameter.alias_info()->isWrite();
}

// The argument that a result is, if the op writes it and returns it.
inline std::optional<size_t> WrittenAndReturned(const c10::FunctionSchema& schema,
                                                const c10::Argument& result) {
  if (!IsWritten(result)) return std::nullopt;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* other = schema.arguments()[i].alias_info();
    if (other != nullptr && other->beforeSets() == result.alias_info()->beforeSets()) return i;
  }
  return std::nullopt;
}

Parameter Digest(const c10::Argument& argument);

// Whether it is an ATen op that only calls others. Autograd expands it, except in inference mode.
bool IsComposite(const c10::OperatorHandle& op);

// A call's arguments in the order of its op's parameters, null where left out.
using Arguments = c10::SmallVector<const gw_value*, 16>;

// Matches positional and named arguments to parameters, without looking at their values.
Arguments Bind(const gw_call& call);

bool IsWritten(const Parameter& parameter, const Arguments& arguments);

// ---- In values.cc ----

// Pushes one value for each of the op's parameters: its argument, checked, or else its default.
// Returns whether every tensor IsOrdinary, and none is copy-on-write.
bool PushArguments(const Gpus& gpus, const gw_call& call, const Arguments& arguments,
                   c10::Stack& stack);

// Gives the results on `stack` to `sink`. No two handles, nor a handle and an argument, are the
// same TensorImpl.
// With `arguments`, a result that is a written one goes back as GW_VALUE_ARGUMENT.
void DeliverResults(const gw_op& op, const Arguments* arguments, c10::Stack& stack,
                    gw_result_sink* sink);

}  // namespace gangway::pytorch

struct gw_op {
  explicit gw_op(c10::OperatorHandle op);

  std::optional<size_t> IndexOf(std::string_view parameter) const {
    return schema.argumentIndexWithName(parameter);
  }

  // False if an extension has taken the op away or changed its schema since it was looked up.
  bool IsStillDefined() const { return is_aten || HasSameSchema(); }
  [[gnu::noinline]] bool HasSameSchema() const {
    return handle.hasSchema() && handle.schema() == schema;
  }

  c10::OperatorHandle handle;
  const c10::FunctionSchema schema;
  const bool is_aten;  // Any other may come and go.
  std::vector<gangway::pytorch::Parameter> parameters;
  size_t num_positional = 0;
  uint32_t flags = 0;                  // GW_OP_*
  std::optional<size_t> device_index;  // of a factory's `device` parameter
  std::vector<size_t> may_be_written;  // parameters
  gangway::pytorch::Versioning versioning = gangway::pytorch::Versioning::kLeftToPyTorch;
  bool takes_host_tensors = false;  // some parameter has a HostUse
  gangway::pytorch::Guard guard;
  // For each result, the parameter that the op writes and returns as it, if any.
  std::vector<std::optional<size_t>> returned;
};

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_OP_H_
