// Runs ops for Python: their arguments, their results, and waiting for them.
#include <nanobind/stl/complex.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>
#include <vector>

#include "binding.h"
#include "tensor.h"

namespace gangway::python {
namespace {

Value ToValue(nb::handle object) {
  if (nb::isinstance<TensorHandle>(object)) return nb::cast<TensorHandle>(object);
  if (object.is_none()) return {};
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
  if (!PyList_Check(object.ptr())) {
    throw nb::type_error(
        absl::StrCat("an op cannot take a ", nb::inst_name(object).c_str()).c_str());
  }
  Value::List list;
  for (const nb::handle item : object) list.push_back(ToValue(item));
  return list;
}

nb::list ToObjects(absl::Span<const Value> values) {
  nb::list list;
  for (const Value& value : values) {
    const auto add = [&]<typename... T>() {
      return ((value.As<T>() != nullptr && (list.append(*value.As<T>()), true)) || ...);
    };
    if (add.operator()<TensorHandle, bool, int64_t, double, std::complex<double>, std::string>())
      continue;
    if (const auto* items = value.As<Value::List>()) {
      list.append(ToObjects(*items));
    } else if (const auto* dtype = value.As<DType>()) {
      list.append(absl::StrCat(*dtype));
    } else if (const auto* device = value.As<Device>()) {
      list.append(device->ToString());
    } else {
      list.append(nb::none());
    }
  }
  return list;
}

// With `num_pending`, returns that many tensors without waiting, and raises only an error that is
// known already. With `must_finish`, an op that has started ends before a signal's exception.
Values Run(const Bridge& bridge, std::string_view op, absl::Span<const Value> args,
           absl::Span<const Attr> attrs, std::optional<size_t> num_pending, bool must_finish) {
  if (bridge.gpu) RefuseCapture();
  AdoptAll();
  // Dropping results can wait for the worker that made them, so that needs the GIL released too.
  const auto drop = [](Results* results) { WithoutGil([&] { return delete results, true; }); };
  std::unique_ptr<Results, decltype(drop)> awaited;
  absl::StatusOr<Values> values = WithoutGil([&]() -> absl::StatusOr<Values> {
    Results results = bridge.runtime->Execute(op, args, attrs, {}, kNowhere);
    const bool ready = results.values().IsReady();
    if (!num_pending) {
      if (ready) return results.Await();
      awaited.reset(new Results(std::move(results)));
      return Values();
    }
    if (ready) GW_RETURN_IF_ERROR(results.Await().status());
    Values tensors;
    for (size_t i = 0; i < *num_pending; ++i) tensors.emplace_back(results[i]);
    return tensors;
  });
  if (!awaited) return Unwrap(std::move(values));
  try {
    return Unwrap(Await(awaited->values()));
  } catch (const nb::python_error&) {
    WithoutGil([&] { return awaited->Cancel() || !must_finish || awaited->Await().ok(); });
    throw;
  }
}

nb::list Execute(const Bridge& bridge, std::string_view op, const nb::list& positional,
                 const nb::dict& named, std::optional<size_t> num_pending, bool must_finish) {
  std::vector<Value> args;
  for (const nb::handle item : positional) args.push_back(ToValue(item));
  std::vector<Attr> attrs;
  for (const auto [name, item] : named)
    attrs.push_back({nb::cast<std::string>(name), ToValue(item)});
  return ToObjects(Run(bridge, op, args, attrs, num_pending, must_finish));
}

// Whether a result may lie in the memory of any of the arguments. Dispatch finds the memory of a
// dense alias and of its base, unless they are in an immutable runtime.
bool Overlaps(const Bridge& bridge, const TensorHandle& result,
              absl::Span<const TensorHandle> arguments, bool immutable) {
  AnyTensor own = Unwrap(Await(result.Read()));
  // PyTorch's opaque tensors may be made of dense ones. TensorFlow's have been given copies.
  if (!IsDense(own.dtype())) return !immutable;
  const bool on_gpu = own.device().is_gpu();
  return std::ranges::any_of(arguments, [&](const TensorHandle& argument) {
    const AnyTensor other = Unwrap(Await(argument.Read()));
    if (other.device().is_gpu() != on_gpu) return false;
    if (!IsDense(other.dtype())) return true;
    if (!immutable && KnownMemory(own) == nullptr) return false;
    if (KnownMemory(other) == nullptr) return immutable;
    if (KnownMemory(own) == nullptr)
      own = bridge.Get(result, on_gpu ? kTypeOf<DenseGpuTensor> : kTypeOf<DenseHostTensor>);
    const Buffer& a = *KnownMemory(own)->buffer();
    const Buffer& b = *KnownMemory(other)->buffer();
    const auto begin = [](const Buffer& each) { return reinterpret_cast<uintptr_t>(each.data()); };
    return begin(a) < begin(b) + b.size() && begin(b) < begin(a) + a.size();
  });
}

// The memory of a tensor that has just been adopted, which another framework needs nothing else of.
// That spares the op a second look at a tensor that the caller cannot have changed.
TensorHandle AsDense(const TensorHandle& adopted) {
  const Async<AnyTensor> read = adopted.Read();
  if (!read.IsReady()) return adopted;
  const absl::StatusOr<AnyTensor>& value = read.Await();
  const DenseTensor* memory = value.ok() ? KnownMemory(*value) : nullptr;
  return memory != nullptr ? TensorHandle(DenseHostTensor::From(*memory)) : adopted;
}

nb::object ExecutePlain(nb::handle self, std::string_view op, const nb::tuple& given,
                        bool immutable) {
  const Bridge& bridge = *nb::inst_ptr<Bridge>(self);
  absl::InlinedVector<Value, 4> args;
  absl::InlinedVector<TensorHandle, 4> borrowed;
  for (const nb::handle item : given) {
    if (IsPlainTensor(item)) {
      args.emplace_back(HandleOf(item));
    } else if (c10::TensorImpl* raw = bridge.BorrowPlain(item)) {
      const TensorHandle& adopted = borrowed.emplace_back(bridge.AdoptPlain(raw));
      args.emplace_back(immutable ? AsDense(adopted) : adopted);
    } else {
      return nb::not_implemented();
    }
  }
  const bool waits = !borrowed.empty();
  // A Tensor could take the op to a GPU, whose use of borrowed memory has to be waited for.
  if (waits && bridge.gpu && borrowed.size() != args.size()) return nb::not_implemented();
  Values values = Run(bridge, op, args, {}, waits ? std::nullopt : std::optional<size_t>(1), false);
  TensorHandle* result = values.size() == 1 ? values[0].As<TensorHandle>() : nullptr;
  if (result == nullptr) return nb::none();
  if (waits && Overlaps(bridge, *result, borrowed, immutable)) return nb::cast(std::move(*result));
  return MakeTensor(self, std::move(*result));
}

}  // namespace

void BindOps(nb::class_<Bridge>& bridge) {
  bridge.def("execute", Execute, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("execute_plain", ExecutePlain)
      .def("overlaps", [](const Bridge& self, const TensorHandle& result,
                          const std::vector<TensorHandle>& arguments,
                          bool immutable) { return Overlaps(self, result, arguments, immutable); });
}

}  // namespace gangway::python
