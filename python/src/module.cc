// The extension module `gangway._native`. Its interface is described in gangway/_native.pyi.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "binding.h"
#include "gangway/gpu_tensor.h"
#include "gangway/torch_dispatch.h"
#include "remedies.h"
#include "tensor.h"

namespace gangway::python {
namespace {

template <typename T>
T ReadyAs(const TensorHandle& tensor) {
  const AnyTensor ready = Ready(tensor);
  if (const T* typed = ready.As<T>()) return *typed;
  throw nb::type_error("the tensor has not been converted to that type");
}

bool AwaitIsReadOnly(const TensorHandle& tensor) {
  const AnyTensor ready = Ready(tensor);
  return WithoutGil([&] { return FrontEnd::IsReadOnly(ready); });
}

// Whether the tensor is idle and in ordinary host memory, so that converting it waits for nothing.
bool IsAtHand(const TensorHandle& tensor) {
  const std::optional<AnyTensor> value = FrontEnd::Latest(tensor);
  if (!value || !value->device().is_host() || !FrontEnd::IsIdle(tensor)) return false;
  const DenseTensor* memory = FrontEnd::KnownMemory(*value);
  return memory == nullptr || memory->buffer()->memory_kind() == MemoryKind::kPageable;
}

TensorHandle Convert(const Bridge& bridge, const TensorHandle& tensor, std::string_view to,
                     std::optional<Device> device, std::optional<bool> copy) {
  return bridge.Get(tensor, TensorType(to), OptionsFor(device, copy));
}

uintptr_t Borrow(const AnyTensor& tensor) {
  const auto* legacy = tensor.As<LegacyTensor>();
  if (legacy == nullptr) throw nb::type_error("the tensor is not in a framework");
  return reinterpret_cast<uintptr_t>(Unwrap(WithoutGil([&] { return legacy->Borrow(); })));
}

nb::object HandOut(const Bridge& bridge, nb::handle object, std::string_view to,
                   std::optional<Device> device, std::optional<bool> copy, nb::handle wrap) {
  const TensorHandle* own = HandleOf(object);
  const TensorHandle& tensor = own != nullptr ? *own : nb::cast<const TensorHandle&>(object);
  if (copy != true && TensorType(to) == kTorch) bridge.PrepareToHandOut(tensor);
  const AnyTensor converted = bridge.Get(tensor, TensorType(to), OptionsFor(device, copy));
  IssueWarnings();
  return wrap(Borrow(converted));
}

void RecordCopy(const Bridge& bridge, const std::string& what, std::string_view reason,
                size_t bytes) {
  using enum CopyReason;
  const CopyReason why =
      reason == Name(kCast) ? kCast : (reason == Name(kPacked) ? kPacked : kFormat);
  const absl::Status allowed = FrontEnd(*bridge.runtime).RecordCopy(why, bytes);
  RaiseIfError(internal::Annotate(allowed, "cannot ", what), PyExc_BufferError);
}

void Synchronize(const Bridge& bridge) {
  RaiseIfError(bridge.Blocking(SynchronizeOutsideCapture));
  IssueWarnings();
}

std::pair<std::string, std::vector<std::string>> Explain(const Bridge& bridge,
                                                         const TensorHandle& tensor,
                                                         const std::string& to,
                                                         std::optional<Device> device) {
  const AnyTensor ready = Ready(tensor);
  const auto explain = [&] {
    return FrontEnd(*bridge.runtime)
        .Explain(ready, TensorType(to),
                 {.device = device, .copy = CopyPolicy::kIfNeeded, .eager = true});
  };
  const Plan plan = Unwrap(WithoutGil(explain), PyExc_BufferError);
  std::vector<std::string> reasons;
  for (const Plan::Step& step : plan.steps) {
    if (step.reason) reasons.emplace_back(Name(*step.reason));
  }
  return {plan.ToString(), std::move(reasons)};
}

void MakeBridge(Bridge* self, const std::optional<std::vector<std::string>>& fallback_ops,
                bool allow_copies, bool allow_host_syncs, bool allow_host_placement,
                const nb::bytes& trace_path, size_t max_pending_ops, size_t max_pending_bytes,
                bool verify, const std::map<std::string, std::pair<double, double>>& tolerances,
                const std::vector<std::string>& force_fallback) {
  RuntimeOptions options = {.policy = {.allow_copies = allow_copies,
                                       .allow_host_syncs = allow_host_syncs,
                                       .allow_host_placement = allow_host_placement}};
  options.max_pending_ops = max_pending_ops;
  options.max_pending_bytes = max_pending_bytes;
  options.trace_path.assign(trace_path.c_str(), trace_path.size());
  if (fallback_ops) options.policy.fallback_ops.emplace(fallback_ops->begin(), fallback_ops->end());
  options.verify = verify;
  for (const auto& [name, tolerance] : tolerances) {
    const std::optional<DType> dtype = DTypeNamed(name);
    if (!dtype)
      Raise(internal::InvalidArgument("a tolerance is for ", name, ", which is no dtype"));
    options.tolerances[*dtype] = {tolerance.first, tolerance.second};
  }
  options.force_fallback = force_fallback;
  options.gpu = OpenGpu();
  new (self) Bridge{MakeRuntime(options), options.gpu, allow_copies};
  RaiseIfError(AddRecoding(self->runtime->registry()));
}

DenseTensor ReadyDense(const TensorHandle& tensor) {
  const AnyTensor ready = Ready(tensor);
  if (const DenseTensor* memory = FrontEnd::KnownMemory(ready)) return *memory;
  throw nb::type_error("the tensor has not been converted to a dense one");
}

std::optional<TensorHandle> View(const TensorHandle& base, ElementType element,
                                 const std::vector<int64_t>& shape,
                                 const std::vector<int64_t>& strides,
                                 std::optional<uintptr_t> first) {
  const DenseTensor dense = ReadyDense(base);
  const Ref<Buffer>& buffer = dense.buffer();
  const uintptr_t address = first.value_or(reinterpret_cast<uintptr_t>(dense.data()));
  const auto begin = reinterpret_cast<uintptr_t>(buffer->data());
  absl::StatusOr<DenseTensor> view = DenseTensor::Create(
      buffer, element.dtype, Unwrap(Layout::Strided(shape, strides)), address - begin);
  if (address < begin || !view.ok()) return std::nullopt;
  if (Ready(base).device().is_gpu()) return Unwrap(DenseGpuTensor::From(*std::move(view)));
  if (Ready(base).device().is_added()) return Unwrap(DenseDeviceTensor::From(*std::move(view)));
  return Unwrap(DenseHostTensor::From(*std::move(view)));
}

nb::object ToBytes(const TensorHandle& tensor) {
  const auto dense = ReadyAs<DenseHostTensor>(tensor);
  nb::object bytes =
      Checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(dense.size_bytes())));
  dense.CopyTo(PyBytes_AsString(bytes.ptr()));
  return bytes;
}

void BindValues(nb::module_& module) {
  nb::class_<ElementType>(module, "ElementType").def_prop_ro("bits", [](ElementType self) {
    return BitWidth(self.dtype);
  });
  nb::dict dtypes;
  for (const DType dtype : AllDTypes()) {
    if (IsDense(dtype)) dtypes[internal::Cat(dtype).c_str()] = ElementType{dtype};
  }
  module.attr("dtypes") = dtypes;
  module.attr("float4_pair") = ElementType{DType::kFloat4E2M1Fn, 2};

  nb::class_<Device>(module, "Device")
      .def_prop_ro("is_host", &Device::is_host)
      .def_prop_ro("kind", &Device::kind)
      .def_prop_ro("dense_type",
                   [](Device self) {
                     if (self.is_host()) return DenseHostTensor::kTypeName;
                     return self.is_gpu() ? DenseGpuTensor::kTypeName
                                          : DenseDeviceTensor::kTypeName;
                   })
      .def_prop_ro("is_gpu", &Device::is_gpu)
      .def_prop_ro("ordinal", &Device::ordinal)
      .def("__str__", &Device::ToString);

  nb::class_<TensorHandle>(module, "Handle")
      .def("is_ready", &TensorHandle::IsReady)
      .def("is_opaque", [](const TensorHandle& self) { return AwaitDType(self) == DType::kOpaque; })
      .def("is_read_only", AwaitIsReadOnly)
      .def("type", [](const TensorHandle& self) { return std::string(Ready(self).type().name()); })
      .def("dtype", [](const TensorHandle& self) { return internal::Cat(Ready(self).dtype()); })
      .def("device", [](const TensorHandle& self) { return Ready(self).device(); })
      .def("shape", AwaitShape)
      .def("size_bytes", [](const TensorHandle& self) { return Ready(self).size_bytes(); })
      .def("address",
           [](const TensorHandle& self) {
             return reinterpret_cast<uintptr_t>(ReadyDense(self).data());
           })
      .def("strides",
           [](const TensorHandle& self) {
             const DenseTensor dense = ReadyDense(self);
             return std::vector<int64_t>(dense.strides().begin(), dense.strides().end());
           })
      .def("to_bytes", ToBytes)
      .def("view", View, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("strings",
           [](const TensorHandle& self) {
             const auto tensor = ReadyAs<StringHostTensor>(self);
             nb::list strings;
             for (const std::string& text : tensor.strings())
               strings.append(nb::bytes(text.data(), text.size()));
             return strings;
           })
      .def("borrow", [](const TensorHandle& self) { return Borrow(Ready(self)); });

  module.def("from_strings", [](const std::vector<int64_t>& shape, const nb::list& items) {
    std::vector<std::string> strings;
    for (const nb::handle item : items) {
      const auto text = nb::cast<nb::bytes>(item);
      strings.emplace_back(text.c_str(), text.size());
    }
    return TensorHandle(Unwrap(StringHostTensor::Create(shape, std::move(strings))));
  });
}

void BindDispatch(nb::module_& module) {
  nb::class_<TorchDispatch>(module, "TorchDispatch").def_prop_ro("key", &TorchDispatch::key);
  // Python's blocks need not end in order, so it does the nesting itself.
  const auto set = [](const TorchDispatch* dispatch) {
    thread_local std::optional<TorchDispatch::Scope> scope;
    scope.reset();
    if (dispatch != nullptr) scope.emplace(*dispatch);
  };
  module.def("set_dispatch", set, nb::arg().none());
}

void BindBridge(nb::class_<Bridge>& bridge) {
  bridge
      .def("__init__", MakeBridge, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def_prop_ro("is_inherited",
                   [](const Bridge& self) { return !self.runtime->FindDevice("cpu").ok(); })
      .def_ro("allows_copies", &Bridge::allows_copies)
      .def("torch_dispatch",
           [](const Bridge& self) {
             return Unwrap(TorchDispatch::Create(*self.runtime, InPythonTerms), PyExc_RuntimeError);
           })
      .def("register_torch_device",
           [](const Bridge& self, const std::string& name, const std::string& kind) {
             const absl::Status status =
                 RegisterTorchDevice(*self.runtime, name, kind, InPythonTerms);
             RaiseIfError(status, absl::IsInvalidArgument(status) ? nullptr : PyExc_RuntimeError);
           })
      .def("devices", [](const Bridge& self) { return self.runtime->ListDevices(); })
      .def("load_plugin",
           [](Bridge& self, const std::string& name, uintptr_t context) {
             if (std::ranges::count(self.plugins, name) != 0) return;
             const PluginOptions options = {.context = reinterpret_cast<void*>(context)};
             const absl::Status status =
                 WithoutGil([&] { return self.runtime->LoadPlugin(name, options); });
             // Another thread may have got there first.
             if (!absl::IsAlreadyExists(status)) RaiseIfError(status, PyExc_RuntimeError);
             self.plugins.push_back(name);
           })
      .def("use_torch",
           [](Bridge& self, const nb::capsule& objects) {
             self.torch = static_cast<TorchObjects*>(objects.data(TorchObjects::kCapsuleName));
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
                             return self.runtime->Adopt(TensorType(plugin),
                                                        reinterpret_cast<void*>(handle));
                           }),
                           PyExc_BufferError);
           })
      .def("adopt_torch",
           [](nb::handle self, nb::handle tensor, bool itself) {
             return MakeTensor(self, nb::inst_ptr<Bridge>(self)->AdoptTorch(tensor, itself));
           })
      .def("hand_out", HandOut, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def("convert", Convert, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("explain", Explain, nb::arg(), nb::arg(), nb::arg().none())
      .def("record_copy", RecordCopy)
      .def("synchronize", Synchronize)
      .def("report", [](const Bridge& self, bool reset) {
        const Report report = reset ? self.runtime->ResetReport() : self.runtime->report();
        return std::pair(report.ToTable(), report.ToJson());
      });
}

}  // namespace

TensorHandle Bridge::AdoptTorch(nb::handle tensor, bool itself) const {
  if (!torch->is_tensor(tensor.ptr())) throw nb::type_error("expected a torch.Tensor");
  std::unique_ptr<void, void (*)(void*)> handle(torch->new_handle(tensor.ptr(), itself),
                                                torch->delete_handle);
  if (!handle) throw nb::python_error();
  const auto adopt = [&] { return runtime->Adopt(kTorch, handle.get(), {.eager = true}); };
  // On the host it takes no lock, so no worker can be in its way.
  TensorHandle adopted =
      Unwrap(torch->is_on_host(handle.get()) ? adopt() : WithoutGil(adopt), PyExc_BufferError);
  static_cast<void>(handle.release());
  return adopted;
}

void Bridge::PrepareToHandOut(const TensorHandle& tensor) const {
  if (!FrontEnd::IsIdle(tensor)) {
    if (AwaitIsReadOnly(tensor)) return;
    Ready(tensor, Access::kWrite);
  }
  if (!FrontEnd::MayBeHeld(tensor)) return;
  const auto move = [tensor](Runtime& runtime) { return FrontEnd(runtime).MoveIfHeld(tensor); };
  RaiseIfError(Converting(tensor, move), PyExc_BufferError);
}

AnyTensor Bridge::Get(const TensorHandle& tensor, TensorType to, const CallOptions& options) const {
  if (options.device.value_or(Device::Cpu()).is_host() && IsAtHand(tensor))
    return Unwrap(WithoutGil([&] { return runtime->Get(tensor, to, options); }), PyExc_BufferError);
  const auto get = [tensor, to = std::string(to.name()), options](Runtime& runtime) {
    return runtime.Get(tensor, TensorType(to), options);
  };
  return Unwrap(Converting(tensor, get), PyExc_BufferError);
}

AnyTensor Ready(const TensorHandle& tensor, Access access) {
  AnyTensor ready = Unwrap(Await(WithoutGil([&] { return FrontEnd::When(tensor, access); })));
  IssueWarnings();
  return ready;
}

std::vector<int64_t> AwaitShape(const TensorHandle& tensor) {
  const AnyTensor ready = Ready(tensor);
  return {ready.shape().begin(), ready.shape().end()};
}

DType AwaitDType(const TensorHandle& tensor) {
  const std::optional<AnyTensor> value = FrontEnd::Latest(tensor);
  return (value ? *value : Ready(tensor)).dtype();
}

bool IsOpaque(const TensorHandle& tensor) {
  const std::optional<AnyTensor> value = FrontEnd::Latest(tensor);
  return value && value->dtype() == DType::kOpaque;
}

}  // namespace gangway::python

NB_MODULE(_native, module) {
  namespace python = gangway::python;
  // Tensors may be alive at exit.
  nanobind::set_leak_warnings(false);
  python::BindValues(module);
  nanobind::class_<python::Bridge> bridge(module, "Bridge");
  python::BindBridge(bridge);
  python::BindDispatch(module);
  python::BindDLPack(module, bridge);
  python::BindKernels(bridge);
  python::BindOps(bridge);
  python::BindRecoding(bridge);
  python::BindTensor(module);
  module.def("shutdown", python::Shutdown);
}
