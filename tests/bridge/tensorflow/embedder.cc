#include "tests/bridge/tensorflow/embedder.h"

#include <algorithm>

#include "tensorflow/c/c_api.h"
#include "tensorflow/c/eager/c_api_experimental.h"

namespace gangway::test {
namespace {

// The status argument of a C API call. It is checked at the end of the expression.
class Checked {
 public:
  Checked() = default;
  Checked(const Checked&) = delete;
  Checked& operator=(const Checked&) = delete;
  ~Checked() {
    if (TF_GetCode(status_) != TF_OK) FAIL_CHECK("TensorFlow says: " << TF_Message(status_));
    TF_DeleteStatus(status_);
  }
  operator TF_Status*() const { return status_; }

 private:
  TF_Status* status_ = TF_NewStatus();
};

template <typename T>
auto Own(T* object, void (*destroy)(T*)) {
  REQUIRE(object != nullptr);
  return std::unique_ptr<T, void (*)(T*)>(object, destroy);
}

TF_DataType TfType(DType dtype) {
  return std::ranges::find(kTensorFlowDTypes, dtype, &std::pair<DType, TF_DataType>::first)->second;
}

std::string FullName(const std::string& device) {
  return "/job:localhost/replica:0/task:0/device:" + device;
}

TFE_Context* NewContext(bool async) {
  const auto options = Own(TFE_NewContextOptions(), TFE_DeleteContextOptions);
  TFE_ContextOptionsSetAsync(options.get(), async ? 1 : 0);
  return TFE_NewContext(options.get(), Checked());
}

template <typename Entry>
Entry Named(const std::vector<Entry>& entries, std::string_view name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found != entries.end() ? *found : Entry();
}

}  // namespace

Embedder::Embedder(bool async) : context_(Own(NewContext(async), TFE_DeleteContext)) {}

std::unique_ptr<Runtime> Embedder::Connect(RuntimeOptions options) const {
  std::unique_ptr<Runtime> runtime = MakeRuntime({}, std::move(options));
  Ok(runtime->LoadPlugin("tensorflow", {.context = context()}));
  return runtime;
}

TfHandle Embedder::Wrap(const DenseTensor& tensor, std::shared_ptr<void> owner,
                        const char* device) const {
  using Held = std::pair<Ref<Buffer>, std::shared_ptr<void>>;
  return Own(
      TFE_NewTensorHandleFromDeviceMemory(
          context(), FullName(device).c_str(), TfType(tensor.dtype()), tensor.shape().data(),
          static_cast<int>(tensor.shape().size()), const_cast<void*>(tensor.data()),
          tensor.size_bytes(), [](void*, size_t, void* held) { delete static_cast<Held*>(held); },
          new Held(tensor.buffer(), std::move(owner)), Checked()),
      TFE_DeleteTensorHandle);
}

TfHandle Embedder::CopyTo(TFE_TensorHandle* handle, const char* device) const {
  return Own(TFE_TensorHandleCopyToDevice(handle, context(), FullName(device).c_str(), Checked()),
             TFE_DeleteTensorHandle);
}

TfHandle Embedder::Run(const char* op, const std::vector<TFE_TensorHandle*>& inputs,
                       const char* device) const {
  const auto call = Own(TFE_NewOp(context(), op, Checked()), TFE_DeleteOp);
  TFE_OpSetDevice(call.get(), FullName(device).c_str(), Checked());
  for (TFE_TensorHandle* input : inputs) TFE_OpAddInput(call.get(), input, Checked());
  TFE_TensorHandle* result = nullptr;
  int count = 1;
  TFE_Execute(call.get(), &result, &count, Checked());
  return Own(result, TFE_DeleteTensorHandle);
}

void Embedder::AddFunction(const char* name, const std::vector<DType>& arguments,
                           const std::vector<Node>& nodes,
                           const std::vector<size_t>& results) const {
  const auto graph = Own(TF_NewGraph(), TF_DeleteGraph);
  std::vector<TF_Output> values;
  const auto start = [&](const char* op) {
    return TF_NewOperation(graph.get(), op, ("v" + std::to_string(values.size())).c_str());
  };
  const auto finish = [&](TF_OperationDescription* description) {
    values.push_back({TF_FinishOperation(description, Checked()), 0});
    REQUIRE(values.back().oper != nullptr);
  };
  for (const DType dtype : arguments) {
    TF_OperationDescription* argument = start("Placeholder");
    TF_SetAttrType(argument, "dtype", TfType(dtype));
    finish(argument);
  }
  for (const Node& node : nodes) {
    TF_OperationDescription* description = start(node.op);
    for (const size_t input : node.inputs) TF_AddInput(description, values[input]);
    finish(description);
  }
  std::vector<TF_Output> outputs;
  outputs.reserve(results.size());
  for (const size_t result : results) outputs.push_back(values[result]);
  const auto function =
      Own(TF_GraphToFunction(graph.get(), name, 0, -1, nullptr, static_cast<int>(arguments.size()),
                             values.data(), static_cast<int>(outputs.size()), outputs.data(),
                             nullptr, nullptr, nullptr, Checked()),
          TF_DeleteFunction);
  TFE_ContextAddFunction(context(), function.get(), Checked());
}

const void* AddressOf(TFE_TensorHandle* handle) {
  return TFE_TensorHandleDevicePointer(handle, Checked());
}

DenseHostTensor Seen(TFE_TensorHandle* handle) {
  const auto tensor = Own(TFE_TensorHandleResolve(handle, Checked()), TF_DeleteTensor);
  std::vector<int64_t> shape(TF_NumDims(tensor.get()));
  for (int dim = 0; dim < std::ssize(shape); ++dim) shape[dim] = TF_Dim(tensor.get(), dim);
  const DType dtype = std::ranges::find(kTensorFlowDTypes, TF_TensorType(tensor.get()),
                                        &std::pair<DType, TF_DataType>::second)
                          ->first;
  if (TF_TensorElementCount(tensor.get()) == 0) return Ok(DenseHostTensor::Allocate(dtype, shape));
  return Ok(DenseHostTensor::FromBytes(dtype, shape, TF_TensorData(tensor.get()),
                                       TF_TensorByteSize(tensor.get())));
}

std::string LabelOf(TFE_TensorHandle* handle) {
  const std::string name = TFE_TensorHandleDeviceName(handle, Checked());
  return name.substr(name.rfind("device:") + std::string_view("device:").size());
}

TensorHandle Adopt(Runtime& runtime, TfHandle handle, Where where) {
  return Ok(runtime.Adopt("tensorflow", handle.release()), where);
}

LegacyTensor InTensorFlow(Runtime& runtime, const TensorHandle& tensor, const CallOptions& options,
                          Where where) {
  const AnyTensor converted = Ok(runtime.Get(tensor, "tensorflow", options), where);
  REQUIRE(converted.As<LegacyTensor>() != nullptr);
  return *converted.As<LegacyTensor>();
}

TFE_TensorHandle* Borrow(const LegacyTensor& tensor) {
  return static_cast<TFE_TensorHandle*>(Ok(tensor.Borrow()));
}

TfHandle Retain(const LegacyTensor& tensor) {
  return Own(TFE_TensorHandleCopySharingTensor(Borrow(tensor), Checked()), TFE_DeleteTensorHandle);
}

TensorHandle NewResource(Runtime& runtime, const TensorHandle& value, const CallOptions& options) {
  static int count = 0;
  const AnyTensor ready = Ok(value.Await());
  TensorHandle resource = runtime.Execute("tf.VarHandleOp", {},
                                          {{"dtype", ready.dtype()},
                                           {"shape", ready.shape()},
                                           {"shared_name", "variable" + std::to_string(++count)}},
                                          options)[0];
  Ok(runtime.ExecuteSync("tf.AssignVariableOp", {resource, value}));
  return resource;
}

TensorHandle ReadResource(Runtime& runtime, const TensorHandle& resource) {
  return runtime.Execute("tf.ReadVariableOp", {resource}, {{"dtype", DType::kFloat32}})[0];
}

Report::Op OpIn(const Report& report, std::string_view name) { return Named(report.ops, name); }

Report::Conversion ConversionIn(const Report& report, std::string_view name) {
  return Named(report.conversions, name);
}

}  // namespace gangway::test
