// The extension module `gangway._native`. Its interface is described in gangway/_native.pyi.
#include <nanobind/stl/complex.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "binding.h"

namespace gangway::python {
namespace {

// A line of the binding would mean nothing to a Python caller, so errors name none.
constexpr Runtime::Location kNowhere;

// Only a kernel can count a host sync, so the report shows the package's own under this name.
constexpr std::string_view kWaitOp = "gangway::wait_for_gpu";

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

nb::list Execute(const Bridge& bridge, const std::string& op, const nb::list& positional,
                 const nb::dict& named, std::optional<size_t> num_pending, bool must_finish) {
  std::vector<Value> args;
  for (const nb::handle item : positional) args.push_back(ToValue(item));
  std::vector<Attr> attrs;
  for (const auto [name, item] : named)
    attrs.push_back({nb::cast<std::string>(name), ToValue(item)});

  // Dropping results can wait for the worker that made them, so that needs the GIL released too.
  const auto drop = [](Results* results) { WithoutGil([&] { return delete results, true; }); };
  const std::unique_ptr<Results, decltype(drop)> results(WithoutGil(
      [&] { return new Results(bridge.runtime->Execute(op, args, attrs, {}, kNowhere)); }));
  if (num_pending && !results->values().IsReady()) {
    return ToObjects(WithoutGil([&] {
      Values pending;
      for (size_t i = 0; i < *num_pending; ++i) pending.emplace_back((*results)[i]);
      return pending;
    }));
  }
  try {
    const Values values = Unwrap(Await(results->values()));
    if (!num_pending) return ToObjects(values);
    Values flat;
    for (size_t i = 0; i < *num_pending; ++i) flat.emplace_back((*results)[i]);
    return ToObjects(flat);
  } catch (const nb::python_error&) {
    WithoutGil([&] { return results->Cancel() || !must_finish || results->Await().ok(); });
    throw;
  }
}

AnyTensor Ready(const TensorHandle& tensor) {
  return Unwrap(Await(WithoutGil([&] { return tensor.Read(); })));
}

template <typename T>
T ReadyAs(const TensorHandle& tensor) {
  const AnyTensor ready = Ready(tensor);
  if (const T* typed = ready.As<T>()) return *typed;
  throw nb::type_error("the tensor has not been converted to that type");
}

TensorHandle Convert(const Bridge& bridge, const TensorHandle& tensor, const std::string& to,
                     std::optional<Device> device, std::optional<bool> copy) {
  const auto get = [tensor, to, options = OptionsFor(device, copy)](Runtime& runtime) {
    return runtime.Get(tensor, TensorType(to), options);
  };
  return Unwrap(bridge.Blocking(get), PyExc_BufferError);
}

void RecordHostSync(const Bridge& bridge) {
  Unwrap(WithoutGil([&] { return bridge.runtime->ExecuteSync(kWaitOp, {}, {}, {}, kNowhere); }));
}

void Synchronize(const Bridge& bridge) {
  RaiseIfWorkWasLost();
  const absl::Status status =
      bridge.Blocking([](Runtime& runtime) { return runtime.Synchronize(); });
  if (!status.ok()) Raise(status);
}

std::pair<std::string, std::vector<std::string>> Explain(const Bridge& bridge,
                                                         const TensorHandle& tensor,
                                                         const std::string& to,
                                                         std::optional<Device> device) {
  const AnyTensor ready = Ready(tensor);
  const auto explain = [&] {
    return bridge.runtime->registry().Explain(ready, TensorType(to),
                                              {.device = device, .copy = CopyPolicy::kIfNeeded});
  };
  const Plan plan = Unwrap(WithoutGil(explain), PyExc_BufferError);
  std::vector<std::string> reasons;
  for (const Plan::Step& step : plan.steps) {
    if (step.reason) reasons.emplace_back(Name(*step.reason));
  }
  return {plan.ToString(), std::move(reasons)};
}

void MakeBridge(Bridge* self, const std::optional<std::vector<std::string>>& fallback_ops,
                bool allow_copies, bool allow_host_syncs, bool allow_host_placement) {
  RuntimeOptions options = {.policy = {.allow_copies = allow_copies,
                                       .allow_host_syncs = allow_host_syncs,
                                       .allow_host_placement = allow_host_placement}};
  if (fallback_ops) options.policy.fallback_ops.emplace(fallback_ops->begin(), fallback_ops->end());
  // A machine without a driver has only the host, but a driver that was asked for must open.
  absl::StatusOr<Ref<Gpu>> gpu = WithoutGil([] { return Gpu::Open(); });
  const char* driver = std::getenv("GANGWAY_CUDA_DRIVER");
  if (gpu.ok() || (driver != nullptr && *driver != '\0'))
    options.gpu = Unwrap(std::move(gpu), PyExc_RuntimeError);
  new (self) Bridge{.runtime = MakeRuntime(options), .gpu = options.gpu};
  if (!self->gpu) return;
  const auto count = [](KernelCall& call) -> absl::StatusOr<Values> {
    GW_RETURN_IF_ERROR(call.context().RecordHostSync());
    return Values();
  };
  if (const absl::Status added = self->runtime->AddKernel(kWaitOp, count); !added.ok())
    Raise(added);
}

// The memory that a tensor is known to be in.
std::optional<std::pair<uintptr_t, uintptr_t>> Extent(const TensorHandle& tensor) {
  const AnyTensor ready = Ready(tensor);
  const DenseTensor* memory = ready.box().memory();
  if (memory == nullptr) return std::nullopt;
  const auto begin = reinterpret_cast<uintptr_t>(memory->buffer()->data());
  return std::pair(begin, begin + memory->buffer()->size());
}

std::optional<TensorHandle> View(const TensorHandle& base, ElementType element,
                                 const std::vector<int64_t>& shape,
                                 const std::vector<int64_t>& strides, uintptr_t address) {
  const Ref<Buffer> buffer = ReadyAs<DenseHostTensor>(base).buffer();
  const auto begin = reinterpret_cast<uintptr_t>(buffer->data());
  absl::StatusOr<DenseHostTensor> view = DenseHostTensor::Create(
      buffer, element.dtype, Unwrap(Layout::Strided(shape, strides)), address - begin);
  if (address < begin || !view.ok()) return std::nullopt;
  return TensorHandle(*std::move(view));
}

void BindValues(nb::module_& module) {
  const nb::class_<ElementType> element_type(module, "ElementType");
  nb::dict dtypes;
  for (const DType dtype : AllDTypes()) {
    if (IsDense(dtype)) dtypes[absl::StrCat(dtype).c_str()] = ElementType{dtype};
  }
  module.attr("dtypes") = dtypes;

  nb::class_<Device>(module, "Device")
      .def_prop_ro("is_gpu", &Device::is_gpu)
      .def_prop_ro("ordinal", &Device::ordinal)
      .def("__str__", &Device::ToString);

  nb::class_<TensorHandle>(module, "Handle")
      .def("is_ready", &TensorHandle::IsReady)
      .def("is_idle", [](const TensorHandle& self) { return self.state().Allows(Access::kWrite); })
      .def("is_read_only",
           [](const TensorHandle& self) {
             const AnyTensor ready = Ready(self);
             return WithoutGil([&] { return ready.box().traits().read_only; });
           })
      .def("type", [](const TensorHandle& self) { return std::string(Ready(self).type().name()); })
      .def("dtype", [](const TensorHandle& self) { return absl::StrCat(Ready(self).dtype()); })
      .def("device", [](const TensorHandle& self) { return Ready(self).device(); })
      .def("shape",
           [](const TensorHandle& self) {
             const AnyTensor ready = Ready(self);
             return std::vector<int64_t>(ready.shape().begin(), ready.shape().end());
           })
      .def("extent", Extent)
      .def("view", View)
      .def("strings",
           [](const TensorHandle& self) {
             const auto tensor = ReadyAs<StringHostTensor>(self);
             nb::list strings;
             for (const std::string& text : tensor.strings())
               strings.append(nb::bytes(text.data(), text.size()));
             return strings;
           })
      .def("borrow", [](const TensorHandle& self) {
        const auto tensor = ReadyAs<LegacyTensor>(self);
        return reinterpret_cast<uintptr_t>(Unwrap(WithoutGil([&] { return tensor.Borrow(); })));
      });

  module.def("from_strings", [](const std::vector<int64_t>& shape, const nb::list& items) {
    std::vector<std::string> strings;
    for (const nb::handle item : items) {
      const auto text = nb::cast<nb::bytes>(item);
      strings.emplace_back(text.c_str(), text.size());
    }
    return TensorHandle(Unwrap(StringHostTensor::Create(shape, std::move(strings))));
  });
}

void BindBridge(nb::class_<Bridge>& bridge) {
  bridge.def("__init__", MakeBridge, nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("capsule",
           [](const Bridge& self) { return nb::capsule(self.runtime.get(), "gangway.Runtime"); })
      .def_prop_ro("has_gpu", [](const Bridge& self) { return static_cast<bool>(self.gpu); })
      .def("load_plugin",
           [](const Bridge& self, const std::string& name, uintptr_t context) {
             const PluginOptions options = {.context = reinterpret_cast<void*>(context)};
             const absl::Status status =
                 WithoutGil([&] { return self.runtime->LoadPlugin(name, options); });
             if (!status.ok()) Raise(status, PyExc_RuntimeError);
           })
      .def("find_device",
           [](const Bridge& self, const std::string& name) {
             return Unwrap(self.runtime->FindDevice(name));
           })
      .def("stream",
           [](const Bridge& self, Device device) {
             return reinterpret_cast<uintptr_t>(Unwrap(self.runtime->stream(device))->native());
           })
      .def("adopt",
           [](const Bridge& self, const std::string& plugin, uintptr_t handle) {
             return Unwrap(WithoutGil([&] {
               return self.runtime->Adopt(TensorType(plugin), reinterpret_cast<void*>(handle));
             }));
           })
      .def("execute", Execute, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("convert", Convert, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("explain", Explain, nb::arg(), nb::arg(), nb::arg().none())
      .def("record_host_sync", RecordHostSync)
      .def("synchronize", Synchronize)
      .def("report", [](const Bridge& self, bool reset) {
        const Report report = reset ? self.runtime->ResetReport() : self.runtime->report();
        return std::pair(report.ToTable(), report.ToJson());
      });
}

}  // namespace
}  // namespace gangway::python

NB_MODULE(_native, module) {
  namespace python = gangway::python;
  // Tensors may be alive at exit.
  nanobind::set_leak_warnings(false);
  python::BindValues(module);
  nanobind::class_<python::Bridge> bridge(module, "Bridge");
  python::BindBridge(bridge);
  python::BindDLPack(module, bridge);
  module.def("shutdown", python::Shutdown);
}
