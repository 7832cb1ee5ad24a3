#include "values.h"

#include <nanobind/stl/complex.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "tensor.h"

namespace gangway::python {
namespace {

std::optional<Value> ToScalar(nb::handle object) {
  if (object.is_none()) return Value();
  if (PyBool_Check(object.ptr())) return object.is(Py_True);
  if (PyLong_Check(object.ptr())) {
    const int64_t number = PyLong_AsLongLong(object.ptr());
    if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    return number;
  }
  if (PyFloat_Check(object.ptr())) return nb::cast<double>(object);
  if (PyComplex_Check(object.ptr())) return nb::cast<std::complex<double>>(object);
  if (nb::bytes text; nb::try_cast(object, text)) return std::string(text.c_str(), text.size());
  if (std::string text; nb::try_cast(object, text)) return text;
  if (nb::isinstance<ElementType>(object)) return nb::cast<ElementType>(object).dtype;
  if (nb::isinstance<Device>(object)) return nb::cast<Device>(object);
  return std::nullopt;
}

std::string AsTuple(const std::vector<int64_t>& shape) {
  return internal::Cat("(", internal::Join(shape, ", "), shape.size() == 1 ? ",)" : ")");
}

}  // namespace

Call::Call(const Bridge& bridge, nb::handle op, nb::handle positional, const nb::dict& named,
           nb::handle lower)
    : op(nb::cast<std::string_view>(op)), bridge_(bridge), op_object_(op), lower_(lower) {
  for (const nb::handle item : nb::tuple(positional)) args.push_back(ToValue(item, args.size()));
  for (const auto [name, item] : named)
    attrs.push_back({nb::cast<std::string>(name), ToValue(item, args.size() + attrs.size())});
}

Value Call::ToValue(nb::handle object, size_t argument) {
  // An opaque one may be of a narrow dtype, which only Python knows.
  if (const TensorHandle* tensor = HandleOf(object)) {
    if (!IsOpaque(*tensor)) return *tensor;
  } else if (bridge_.torch != nullptr && bridge_.torch->is_tensor(object.ptr())) {
    if (TensorHandle own = bridge_.AdoptTorch(object, /*itself=*/true); !IsOpaque(own)) return own;
  } else if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    Value::List list;
    for (const nb::handle item : object) list.push_back(ToValue(item, argument));
    return list;
  } else if (std::optional<Value> scalar = ToScalar(object)) {
    return *std::move(scalar);
  }

  const nb::object lowered = lower_(op_object_, object);
  if (!PyTuple_Check(lowered.ptr())) {
    if (std::optional<Value> scalar = ToScalar(lowered)) return *std::move(scalar);
    throw nb::type_error(
        internal::Cat("an op cannot take a ", nb::inst_name(object).c_str()).c_str());
  }
  auto tensor = nb::cast<TensorHandle>(lowered[0]);
  if (!lowered[1].is_none()) limited_.push_back({argument, tensor, lowered[1]});
  return tensor;
}

void Call::CheckWrites(const FrontEnd::Effects& effects) {
  std::erase_if(limited_, [&](const Limited& each) { return !effects.Writes(each.argument); });
  for (Limited& each : limited_) {
    const auto refusal = nb::cast<std::string>(
        nb::isinstance<nb::str>(each.refusal) ? each.refusal : each.refusal());
    if (!refusal.empty())
      Raise(internal::FailedPrecondition(op, " cannot write ", refusal), PyExc_BufferError);
    each.shape = AwaitShape(each.tensor);
  }
}

void Call::CheckShapes() const {
  for (const Limited& each : limited_) {
    const std::vector<int64_t> shape = AwaitShape(each.tensor);
    if (shape == each.shape) continue;
    Raise(internal::FailedPrecondition(op, " changed the shape of an array from ",
                                       AsTuple(each.shape), " to ", AsTuple(shape),
                                       ", and it cannot follow. Pass one of that shape, or a "
                                       "PyTorch or Gangway tensor."),
          PyExc_BufferError);
  }
}

nb::object ToObject(nb::handle bridge, Value value) {
  if (auto* tensor = value.As<TensorHandle>()) return MakeTensor(bridge, std::move(*tensor));
  if (auto* items = value.As<Value::List>()) {
    nb::list list;
    for (Value& item : *items) list.append(ToObject(bridge, std::move(item)));
    return list;
  }
  if (const auto* dtype = value.As<DType>()) return nb::cast(internal::Cat(*dtype));
  if (const auto* device = value.As<Device>()) return nb::cast(device->ToString());
  if (const auto* truth = value.As<bool>()) return nb::cast(*truth);
  if (const auto* number = value.As<int64_t>()) return nb::cast(*number);
  if (const auto* number = value.As<double>()) return nb::cast(*number);
  if (const auto* number = value.As<std::complex<double>>()) return nb::cast(*number);
  if (const auto* text = value.As<std::string>()) {
    if (PyObject* decoded = PyUnicode_FromStringAndSize(text->data(), std::ssize(*text)))
      return nb::steal(decoded);
    PyErr_Clear();
    return nb::bytes(text->data(), text->size());
  }
  return nb::none();
}

}  // namespace gangway::python
