// Runs ops for Python: their arguments, their results, and waiting for them.
#include <nanobind/stl/complex.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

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

// A call as Python made it. Attributes count on from the arguments.
struct Call {
  template <typename Visit>
  void ForEachTensor(Visit visit) const {
    for (size_t i = 0; i < args.size() + attrs.size(); ++i)
      Walk(i < args.size() ? args[i] : attrs[i - args.size()].value, i, visit);
  }
  template <typename Visit>
  static void Walk(const Value& value, size_t argument, Visit& visit) {
    if (const auto* tensor = value.As<TensorHandle>()) visit(*tensor, argument);
    if (const auto* items = value.As<Value::List>()) {
      for (const Value& item : *items) Walk(item, argument, visit);
    }
  }

  std::string_view op;
  absl::Span<const Value> args;
  absl::Span<const Attr> attrs;
};

FrontEnd::Effects EffectsOf(const Bridge& bridge, const Call& call) {
  return Unwrap(WithoutGil(
      [&] { return FrontEnd(*bridge.runtime).EffectsOf(call.op, call.args, call.attrs); }));
}

// Waits until the op could start. A signal meanwhile leaves it unissued.
void AwaitArguments(const Call& call, const FrontEnd::Effects& effects) {
  call.ForEachTensor([&](const TensorHandle& tensor, size_t argument) {
    // After an op such as set_, the caller may be able to write what it has only read.
    const bool exclusive = effects.Writes(argument) || (effects.aliases && effects.writes());
    if (!(exclusive ? IsIdle(tensor) : tensor.IsReady()))
      Ready(tensor, exclusive ? Access::kWrite : Access::kRead);
  });
}

// Runs the op on this thread, as its framework would.
Values RunHere(const Bridge& bridge, const Call& call, const FrontEnd::Effects& effects) {
  AwaitArguments(call, effects);
  const auto unshare = [&](const TensorHandle& tensor, size_t argument) {
    if (!effects.Writes(argument) || effects.aliases || bridge.torch == nullptr) return;
    const absl::StatusOr<AnyTensor> value = tensor.Read().Await();
    if (!value.ok() || value->type() != kTorch) return;
    if (void* handle = FrontEnd::CopyOnWriteHandle(*value))
      FrontEnd(*bridge.runtime).RunAsWriter([&] { bridge.torch->unshare(handle); });
  };
  return Unwrap(WithoutGil([&] {
    call.ForEachTensor(unshare);
    return bridge.runtime->ExecuteSync(call.op, call.args, call.attrs, {.eager = true}, kNowhere);
  }));
}

// For an op that may wait for ever, such as a dequeue. A signal leaves it to finish alone.
Values RunBlocking(const Bridge& bridge, const Call& call, const FrontEnd::Effects& effects) {
  struct Owned {
    ~Owned() {
      if (!result.ok()) FrontEnd(*runtime).NoteUnheard(result.status(), op);
    }

    std::shared_ptr<Runtime> runtime;
    std::string op;
    std::vector<Value> args;
    std::vector<Attr> attrs;
    absl::StatusOr<Values> result = Values();
  };
  AwaitArguments(call, effects);
  const auto owned = std::make_shared<Owned>(bridge.runtime, std::string(call.op),
                                             std::vector(call.args.begin(), call.args.end()),
                                             std::vector(call.attrs.begin(), call.attrs.end()));
  RunAside([owned] {
    owned->result = owned->runtime->ExecuteSync(owned->op, owned->args, owned->attrs,
                                                {.eager = true}, kNowhere);
  });
  return Unwrap(std::exchange(owned->result, Values()));
}

// With `num_pending`, returns that many tensors without waiting, and raises only an error that is
// known already. Otherwise it waits, and a signal leaves the op to finish alone.
Values RunPure(const Bridge& bridge, const Call& call, std::optional<size_t> num_pending) {
  // Dropping results can wait for the worker that made them, so that needs the GIL released too.
  const auto drop = [](Results* results) { WithoutGil([&] { return delete results, true; }); };
  std::unique_ptr<Results, decltype(drop)> awaited;
  absl::StatusOr<Values> values = WithoutGil([&]() -> absl::StatusOr<Values> {
    Results results =
        bridge.runtime->Execute(call.op, call.args, call.attrs, {.eager = true}, kNowhere);
    if (results.values().IsReady()) return results.Await();
    Values tensors;
    for (size_t i = 0; i < num_pending.value_or(0); ++i) tensors.emplace_back(results[i]);
    if (!num_pending) awaited.reset(new Results(std::move(results)));
    return tensors;
  });
  if (!awaited) return Unwrap(std::move(values));
  try {
    return Unwrap(Await(awaited->values()));
  } catch (const nb::python_error&) {
    WithoutGil([&] { return awaited->Cancel(); });
    throw;
  }
}

// The one rule: only a pure op on memory that the caller cannot write may be left pending.
Values Run(const Bridge& bridge, const Call& call, std::optional<size_t> num_pending) {
  if (bridge.gpu) RefuseCapture();
  const FrontEnd::Effects effects = EffectsOf(bridge, call);
  // Only this thread knows the caller's current stream, and what op it may be inside.
  bool here = FrontEnd::InsideOp();
  bool has_tensors = false;
  call.ForEachTensor([&](const TensorHandle& tensor, size_t /*argument*/) {
    const std::optional<Device> writable = FrontEnd::WhereWritable(tensor);
    if (writable) num_pending.reset();
    here = here || (writable && writable->is_gpu());
    has_tensors = true;
  });
  if (!has_tensors) num_pending.reset();
  Values values;
  if (!here && !effects.any()) {
    values = RunPure(bridge, call, num_pending);
  } else if (!here && effects.blocks && !effects.writes()) {
    values = RunBlocking(bridge, call, effects);
  } else {
    values = RunHere(bridge, call, effects);
  }
  IssueWarnings();
  return values;
}

// Owns the values of a call.
struct ConvertedCall {
  ConvertedCall(std::string_view op, const nb::list& positional, const nb::dict& named) : op(op) {
    for (const nb::handle item : positional) args.push_back(ToValue(item));
    for (const auto [name, item] : named)
      attrs.push_back({nb::cast<std::string>(name), ToValue(item)});
  }
  Call call() const { return {op, args, attrs}; }

  std::string_view op;
  std::vector<Value> args;
  std::vector<Attr> attrs;
};

void Flatten(absl::Span<const Value> values, Values& flat) {
  for (const Value& value : values) {
    const auto* items = value.As<Value::List>();
    items != nullptr ? Flatten(*items, flat) : flat.push_back(value);
  }
}

nb::list Execute(const Bridge& bridge, std::string_view op, const nb::list& positional,
                 const nb::dict& named, std::optional<size_t> num_results) {
  const Values values = Run(bridge, ConvertedCall(op, positional, named).call(), num_results);
  if (!num_results) return ToObjects(values);
  Values flat;
  Flatten(values, flat);
  return ToObjects(flat);
}

std::vector<size_t> Written(const Bridge& bridge, std::string_view op, const nb::list& positional,
                            const nb::dict& named) {
  const FrontEnd::Effects effects = EffectsOf(bridge, ConvertedCall(op, positional, named).call());
  std::vector<size_t> written;
  for (size_t argument = 0; argument < effects.written.size(); ++argument) {
    if (effects.Writes(argument)) written.push_back(argument);
  }
  return written;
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
  for (const nb::handle item : given) {
    if (IsPlainTensor(item) && !IsOpaque(HandleOf(item))) {
      args.emplace_back(HandleOf(item));
    } else if (c10::TensorImpl* raw = bridge.BorrowPlain(item)) {
      TensorHandle adopted = bridge.AdoptPlain(raw);
      args.emplace_back(immutable ? AsDense(adopted) : std::move(adopted));
    } else {
      return nb::not_implemented();
    }
  }
  Values values = Run(bridge, {op, args}, 1);
  TensorHandle* result = values.size() == 1 ? values[0].As<TensorHandle>() : nullptr;
  return result != nullptr ? MakeTensor(self, std::move(*result)) : nb::none();
}

}  // namespace

void BindOps(nb::class_<Bridge>& bridge) {
  bridge.def("execute", Execute, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("execute_plain", ExecutePlain)
      .def("written", Written);
}

}  // namespace gangway::python
