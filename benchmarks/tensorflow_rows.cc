// Gangway beside hand-written glue for TensorFlow. Both sides use one TensorFlow context.
#include <memory>

#include "rows.h"
#include "tensorflow/c/eager/c_api.h"
#include "tensorflow/c/eager/c_api_experimental.h"
#include "tensorflow/c/eager/dlpack.h"

namespace gangway::bench {
namespace {

// The glue as an expert would write it: it reuses its op and its status, and allocates nothing.
class Glue {
 public:
  Glue() {
    TFE_ContextOptions* options = TFE_NewContextOptions();
    context_ = TFE_NewContext(options, status_);
    TFE_DeleteContextOptions(options);
    Check();
    TFE_ContextSetRunEagerOpAsFunction(context_, 0, status_);
    op_ = TFE_NewOp(context_, "AddV2", status_);
    Check();
  }
  Glue(const Glue&) = delete;
  Glue& operator=(const Glue&) = delete;
  ~Glue() {
    TFE_DeleteOp(op_);
    TFE_DeleteContext(context_);
    TF_DeleteStatus(status_);
  }

  TFE_Context* context() const { return context_; }

  // Imports both, adds them, exports the sum, and gives its first element.
  float Add(const DenseHostTensor& a, const DenseHostTensor& b) {
    DLManagedTensor inputs[] = {Describe(a), Describe(b)};
    TFE_OpReset(op_, "AddV2", nullptr, status_);
    for (DLManagedTensor& input : inputs) {
      TFE_TensorHandle* handle = tensorflow::TFE_HandleFromDLPack(&input, status_, context_);
      Check();
      TFE_OpAddInput(op_, handle, status_);
      TFE_DeleteTensorHandle(handle);
    }
    TFE_TensorHandle* sum = nullptr;
    int count = 1;
    TFE_Execute(op_, &sum, &count, status_);
    Check();
    auto* exported = static_cast<DLManagedTensor*>(tensorflow::TFE_HandleToDLPack(sum, status_));
    Check();
    TFE_DeleteTensorHandle(sum);
    const float first = *static_cast<const float*>(exported->dl_tensor.data);
    exported->deleter(exported);
    return first;
  }

 private:
  static DLManagedTensor Describe(const DenseHostTensor& tensor) {
    return {.dl_tensor = {.data = const_cast<void*>(tensor.data()),
                          .device = {kDLCPU, 0},
                          .ndim = 1,
                          .dtype = {kDLFloat, 32, 1},
                          .shape = const_cast<int64_t*>(tensor.shape().data())},
            .deleter = [](DLManagedTensor* /*self*/) {}};
  }
  void Check() const { Expect(TF_GetCode(status_) == TF_OK, TF_Message(status_)); }

  TF_Status* status_ = TF_NewStatus();
  TFE_Context* context_;
  TFE_Op* op_;
};

struct TensorFlowBench {
  TensorFlowBench() { Must(runtime->LoadPlugin("tensorflow", {.context = glue.context()})); }

  float Add(absl::Span<const Value> args) const {
    const absl::StatusOr<Values> sum = runtime->ExecuteSync("tf.AddV2", args);
    Must(sum.status());
    const auto dense = runtime->Get<DenseHostTensor>(*sum->front().As<TensorHandle>());
    Must(dense.status());
    return *static_cast<const float*>(dense->data());
  }

  // To TensorFlow and back.
  void Share(const DenseHostTensor& tensor) const {
    const AnyTensor legacy = Must(runtime->Get(tensor, "tensorflow"));
    Expect(Must(runtime->Get<DenseHostTensor>(legacy)).data() == tensor.data(),
           "it was not shared");
  }

  Glue glue;
  std::unique_ptr<Runtime> runtime = Must(Runtime::Create({.builtin_kernels = false}));
};

}  // namespace

void AddTensorFlowRows(std::vector<Row>& rows) {
  const auto bench = std::make_shared<TensorFlowBench>();
  const DenseHostTensor a = Small(1);
  const DenseHostTensor b = Small(2);
  const auto glue = [=] { Expect(bench->glue.Add(a, b) == 3, "a wrong sum"); };
  // Both inputs get new handles, so that they cross each time, as they do in the glue.
  rows.push_back({"fallback_tensorflow", [=] { Expect(bench->Add({a, b}) == 3, "a wrong sum"); },
                  "DLPack glue", glue});
  // Handles that have crossed before have their wrappers cached.
  const auto again = [bench, x = TensorHandle(a), y = TensorHandle(b)] {
    Expect(bench->Add({x, y}) == 3, "a wrong sum");
  };
  rows.push_back({"fallback_tensorflow_again", again, "DLPack glue", glue});
  const DenseHostTensor huge = Must(DenseHostTensor::Allocate(DType::kFloat32, {int64_t{1} << 28}));
  rows.push_back(
      {"share_1gib", [=] { bench->Share(huge); }, "sharing 64 bytes", [=] { bench->Share(a); }});
}

}  // namespace gangway::bench
