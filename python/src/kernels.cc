// Kernels that are written in Python or come from a library, and capturing the calls for them.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "values.h"

namespace gangway::python {
namespace {

std::string PathOf(const nb::bytes& path) { return {path.c_str(), path.size()}; }

// Calls a gangway._kernels.Kernel. Its Runtime keeps that, where the collector can see it.
class PythonKernel {
 public:
  explicit PythonKernel(nb::handle kernel)
      : weak_(nb::weakref(kernel).release().ptr(),
              [](PyObject* weak) { ReleaseWithGil([weak] { Py_DECREF(weak); }); }) {}

  absl::StatusOr<Values> operator()(KernelCall& call) const {
    // Python gets the handles themselves, so this is what says that they will be written.
    absl::Status writable;
    const auto note_write = [&](const auto& self, const Value& value) -> void {
      if (const auto* list = value.As<Value::List>()) {
        for (const Value& item : *list) self(self, item);
      } else if (value.As<TensorHandle>() != nullptr && call.Writes(value) &&
                 IsDense(call.Peek(value)->dtype())) {
        writable.Update(call.Dense(value).status());
      }
    };
    for (const Value& each : call.args()) note_write(note_write, each);
    for (const Attr& each : call.attrs()) note_write(note_write, each.value);
    GW_RETURN_IF_ERROR(writable);

    const nb::gil_scoped_acquire gil;
    try {
      return Run(call);
    } catch (const nb::python_error& error) {
      // The kernel catches the rest itself. This one has to get past the framework's own frames.
      if (!error.matches(PyExc_KeyboardInterrupt)) return absl::UnknownError(error.what());
      PyErr_SetInterrupt();
      return absl::CancelledError("its kernel was interrupted");
    }
  }

 private:
  absl::StatusOr<Values> Run(KernelCall& call) const {
    const nb::object kernel = nb::handle(weak_.get())();
    if (kernel.is_none()) return Decline("its runtime is gone");
    const nb::object bridge = kernel.attr("bridge");
    nb::dict arguments;
    for (size_t i = 0; i < call.args().size(); ++i) {
      const nb::object name =
          call.name(i).empty() ? nb::cast(i) : nb::cast(std::string(call.name(i)));
      arguments[name] = ToObject(bridge, call.args()[i]);
    }
    for (const Attr& attr : call.attrs())
      arguments[attr.name.c_str()] = ToObject(bridge, attr.value);

    const auto answer = nb::cast<nb::tuple>(kernel(arguments));
    const auto kind = nb::cast<std::string>(answer[0]);
    if (kind == "declined") return Decline(nb::cast<std::string>(answer[1]));
    if (kind == "failed") return absl::UnknownError(nb::cast<std::string>(answer[1]));
    const nb::object op = kernel.attr("op");
    const nb::object lower = kernel.attr("lower");
    Call results(*nb::inst_ptr<Bridge>(bridge), op, answer[1], nb::dict(), lower);
    return Values(std::make_move_iterator(results.args.begin()),
                  std::make_move_iterator(results.args.end()));
  }

  std::shared_ptr<PyObject> weak_;
};

void AddKernel(Bridge& bridge, const std::string& op, nb::handle kernel, const std::string& device,
               bool replace) {
  const Kernel function = PythonKernel(kernel);
  const absl::Status added = WithoutGil([&] {
    return bridge.runtime->AddKernel(op, function, {.replace = replace, .device = device});
  });
  RaiseIfError(added, absl::IsAlreadyExists(added) ? PyExc_ValueError : nullptr);
  bridge.python_kernels.insert(op);
}

std::vector<std::string> LoadKernels(const Bridge& bridge, const nb::bytes& path) {
  return Unwrap(WithoutGil([&, path = PathOf(path)] { return bridge.runtime->LoadKernels(path); }));
}

void StartCapture(const Bridge& bridge, const nb::bytes& folder, size_t calls_per_signature,
                  size_t signatures_per_op) {
  RaiseIfError(bridge.Blocking([=, folder = PathOf(folder)](Runtime& runtime) {
    return runtime.StartCapture(folder, {calls_per_signature, signatures_per_op});
  }));
}

}  // namespace

void BindKernels(nb::class_<Bridge>& bridge) {
  bridge.def("add_kernel", AddKernel)
      .def("tensor_depths_of_results",
           [](const Bridge& self, const std::string& op) {
             return Unwrap(
                 WithoutGil([&] { return FrontEnd(*self.runtime).TensorDepthsOfResults(op); }));
           })
      .def("load_kernels", LoadKernels)
      .def("start_capture", StartCapture)
      .def("finish_capture", [](const Bridge& self) {
        RaiseIfError(self.Blocking([](Runtime& runtime) { return runtime.FinishCapture(); }));
      });
}

}  // namespace gangway::python
