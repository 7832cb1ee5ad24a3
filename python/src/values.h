// An op's arguments and results, from and to Python's objects.
#ifndef GANGWAY_PYTHON_SRC_VALUES_H_
#define GANGWAY_PYTHON_SRC_VALUES_H_

#include <string>
#include <string_view>
#include <vector>

#include "binding.h"

namespace gangway::python {

// A call as Python made it. Attributes count on from the arguments.
class Call {
 public:
  // `lower(op, object)` is asked about each object that is not known here. See Bridge.execute.
  Call(const Bridge& bridge, nb::handle op, nb::handle positional, const nb::dict& named,
       nb::handle lower);

  // Calls `visit(const TensorHandle&, size_t argument)`.
  template <typename Visit>
  void ForEachTensor(Visit visit) const {
    for (size_t i = 0; i < args.size() + attrs.size(); ++i)
      Walk(i < args.size() ? args[i] : attrs[i - args.size()].value, i, visit);
  }

  // Raise BufferError if a write will not reach the caller's object, or has not.
  void CheckWrites(const FrontEnd::Effects& effects);
  void CheckShapes() const;

  std::string_view op;
  absl::InlinedVector<Value, 4> args;
  std::vector<Attr> attrs;

 private:
  // A tensor that the library has only in part: as a copy, or without the right to reshape it.
  struct Limited {
    size_t argument;
    TensorHandle tensor;
    nb::object refusal;  // text that is empty if it may be written, or a function that gives that
    std::vector<int64_t> shape;
  };

  template <typename Visit>
  static void Walk(const Value& value, size_t argument, Visit& visit) {
    if (const auto* tensor = value.As<TensorHandle>()) return visit(*tensor, argument);
    if (const auto* items = value.As<Value::List>()) {
      for (const Value& item : *items) Walk(item, argument, visit);
    }
  }
  Value ToValue(nb::handle object, size_t argument);

  const Bridge& bridge_;
  const nb::handle op_object_;
  const nb::handle lower_;
  std::vector<Limited> limited_;
};

// A Tensor of `bridge`, a scalar, None, or a list of them.
nb::object ToObject(nb::handle bridge, Value value);

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_VALUES_H_
