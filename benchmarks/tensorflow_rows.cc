// Gangway beside hand-written glue for TensorFlow. Both sides use one TensorFlow context.
#include <array>
#include <memory>

#include "rows.h"
#include "small_work.h"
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

  void Import(const DenseHostTensor& tensor) {
    DLManagedTensor managed = Describe(tensor);
    TFE_TensorHandle* handle = tensorflow::TFE_HandleFromDLPack(&managed, status_, context_);
    Check();
    TFE_DeleteTensorHandle(handle);
  }

  // Adds `step` to `start`, `count` times over, and gives the first element.
  float Chain(TFE_TensorHandle* start, TFE_TensorHandle* step, int count) {
    TFE_TensorHandle* sum = start;
    for (int i = 0; i < count; ++i) {
      TFE_OpReset(op_, "AddV2", nullptr, status_);
      TFE_OpAddInput(op_, sum, status_);
      TFE_OpAddInput(op_, step, status_);
      if (sum != start) TFE_DeleteTensorHandle(sum);
      int results = 1;
      TFE_Execute(op_, &sum, &results, status_);
      Check();
    }
    const float first = *static_cast<const float*>(TFE_TensorHandleDevicePointer(sum, status_));
    TFE_DeleteTensorHandle(sum);
    return first;
  }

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
  void Check() const { Expect(TF_GetCode(status_) == TF_OK, TF_Message(status_)); }

  TF_Status* status_ = TF_NewStatus();
  TFE_Context* context_;
  TFE_Op* op_;
};

struct TensorFlowBench {
  TensorFlowBench() {
    Must(runtime->LoadPlugin("tensorflow", {.context = glue.context()}));
    ExpectShared(*runtime, "tensorflow");
  }

  Glue glue;
  std::unique_ptr<Runtime> runtime = Must(Runtime::Create({.builtin_kernels = false}));
  DenseHostTensor one = Small(1);
  DenseHostTensor two = Small(2);
};

Contest ShareToTensorFlow() {
  const auto bench = std::make_shared<TensorFlowBench>();
  return {[=] { Share(*bench->runtime, bench->one, "tensorflow"); },
          [=] { bench->glue.Import(bench->one); }};
}

Contest ShareGibibyte() {
  const auto bench = std::make_shared<TensorFlowBench>();
  const auto there_and_back = [bench](const DenseHostTensor& tensor) {
    return [bench, tensor] {
      const AnyTensor legacy = Must(bench->runtime->Get(tensor, "tensorflow"));
      Expect(Must(bench->runtime->Get<DenseHostTensor>(legacy)).data() == tensor.data(),
             "it was not shared");
    };
  };
  return {there_and_back(Must(DenseHostTensor::Allocate(DType::kFloat32, {int64_t{1} << 28}))),
          there_and_back(bench->one)};
}

Contest FallBackToTensorFlow() {
  const auto bench = std::make_shared<TensorFlowBench>();
  // Both inputs get new handles, so that they cross each time, as they do in the glue.
  return {[=] { ExpectSum(*bench->runtime, "tf.AddV2", {bench->one, bench->two}, 3); },
          [=] { Expect(bench->glue.Add(bench->one, bench->two) == 3, "a wrong sum"); }};
}

Contest FallBackAgainToTensorFlow() {
  const auto bench = std::make_shared<TensorFlowBench>();
  const std::array<Value, 2> kept = {bench->one, bench->two};
  return {[=] { ExpectSum(*bench->runtime, "tf.AddV2", kept, 3); },
          [=] { Expect(bench->glue.Add(bench->one, bench->two) == 3, "a wrong sum"); }};
}

Contest ChainInTensorFlow() {
  const auto bench = std::make_shared<TensorFlowBench>();
  const AnyTensor legacy = Must(bench->runtime->Get(bench->one, "tensorflow"));
  auto* one = static_cast<TFE_TensorHandle*>(Must(legacy.As<LegacyTensor>()->Borrow()));
  return {[=] { Chain(*bench->runtime, "tf.AddV2", bench->one, kChainLength); },
          [bench, legacy, one] {
            Expect(bench->glue.Chain(one, one, kChainLength) == kChainLength + 1, "a wrong sum");
          }};
}

}  // namespace

std::vector<Row> TensorFlowRows() {
  return {
      {"share_to_tensorflow", "TFE_HandleFromDLPack", ShareToTensorFlow},
      {"share_1gib", "sharing 64 bytes", ShareGibibyte},
      {"fallback_tensorflow", "DLPack glue", FallBackToTensorFlow},
      {"fallback_tensorflow_again", "DLPack glue", FallBackAgainToTensorFlow},
      {"chain_tensorflow", "the bare C API loop", ChainInTensorFlow},
  };
}

}  // namespace gangway::bench
