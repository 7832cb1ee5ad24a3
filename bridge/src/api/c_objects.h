// What the C API's opaque pointers point to, and how its functions read options and report errors.
#ifndef GANGWAY_BRIDGE_SRC_API_C_OBJECTS_H_
#define GANGWAY_BRIDGE_SRC_API_C_OBJECTS_H_

#include <forward_list>
#include <mutex>
#include <string>
#include <vector>

#include "gangway/c_api.h"
#include "gangway/runtime.h"
#include "host_runtime/internal/base/status.h"

struct gw_status {
  gw_code code;
  std::string message;
};

struct gw_runtime {
  std::unique_ptr<gangway::Runtime> runtime;
};

struct gw_tensor {
  // A legacy handle that has been given out, and the value that it stands for.
  struct Borrowed {
    gangway::AnyTensor source;
    const void* data;  // of that value then, if it was known
    gangway::AnyTensor legacy;
    bool reusable;  // false for a copy of memory that may be written
  };

  const gangway::TensorHandle handle;
  std::mutex mutex;
  std::vector<Borrowed> borrowed;  // the latest for each plugin
};

struct gw_bound_op {
  const gangway::BoundOp op;
  const std::string name;
};

namespace gangway::internal {

// Values as C sees them. It borrows their strings.
class Operands {
 public:
  gw_operand Add(const Value& value);
  const gw_operand* AddAll(absl::Span<const Value> values);

 private:
  std::forward_list<std::vector<gw_operand>> lists_;
  std::forward_list<gw_tensor> tensors_;
};

absl::StatusOr<Value> FromOperand(const gw_operand& operand, int depth = 0);

}  // namespace gangway::internal

struct gw_results {
  const gangway::Results results;
  // The values as C sees them, made by the first wait that asks for them.
  std::once_flag exported;
  const gw_operand* values = nullptr;
  gangway::internal::Operands operands;
};

namespace gangway::internal {

// Null gives the defaults.
absl::StatusOr<RuntimeOptions> FromC(const gw_runtime_options* options);
absl::StatusOr<PluginOptions> FromC(const gw_plugin_options* options);
absl::StatusOr<CallOptions> FromC(const gw_call_options* options);

// The error, with its remedy as a C caller would apply it.
gw_status ToC(const absl::Status& error);

// Runs the body of a C function, unless one of the pointers that it needs is null.
template <typename Body>
gw_status* CallFromC(const char* function, std::initializer_list<const void*> required, Body body) {
  absl::Status status;
  for (const void* pointer : required) {
    if (pointer == nullptr) status = InvalidArgument(function, " was given a null pointer");
  }
  if (status.ok()) status = Guarded<absl::Status>(body);
  if (status.ok()) return nullptr;
  return new gw_status(ToC(status));
}

// Makes an output null, if there is somewhere to put it.
template <typename T>
T* Cleared(T* output) {
  if (output != nullptr) *output = {};
  return output;
}

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_API_C_OBJECTS_H_
