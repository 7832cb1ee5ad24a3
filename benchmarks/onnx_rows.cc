// A small ONNX op by fallback, beside a session of that one node which is called by hand.
#include <dlfcn.h>

#include GANGWAY_ONNX_HEADER

#include <memory>

#include "gangway/sdk/wire.h"
#include "rows.h"
#include "small_work.h"

namespace gangway::bench {
namespace {

using sdk::wire::Encode;

// c = Sub(a, b), for float32.
std::string OneNode() {
  const auto declare = [](std::string_view name) {
    return Encode(1, name) + Encode(2, Encode(1, Encode(1, 1)));
  };
  const std::string node = Encode(1, "a") + Encode(1, "b") + Encode(2, "c") + Encode(4, "Sub");
  const std::string graph = Encode(1, node) + Encode(2, "g") + Encode(11, declare("a")) +
                            Encode(11, declare("b")) + Encode(12, declare("c"));
  return Encode(1, 8) + Encode(8, Encode(2, 14)) + Encode(7, graph);
}

// It keeps its session and its binding. Each call binds its inputs' memory, and takes a new result.
class Peer {
 public:
  Peer() {
    OrtEnv* env = nullptr;
    OrtSessionOptions* options = nullptr;
    const std::string model = OneNode();
    Ok(api_.CreateEnv(ORT_LOGGING_LEVEL_WARNING, "peer", &env));
    Ok(api_.CreateSessionOptions(&options));
    Ok(api_.CreateSessionFromArray(env, model.data(), model.size(), options, &session_));
    Ok(api_.CreateIoBinding(session_, &binding_));
    Ok(api_.CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &host_));
    Ok(api_.GetAllocatorWithDefaultOptions(&allocator_));
    Ok(api_.CreateRunOptions(&run_options_));
  }

  float Sub(const DenseTensor& a, const DenseTensor& b) const {
    Bind("a", a);
    Bind("b", b);
    Ok(api_.BindOutputToDevice(binding_, "c", host_));
    Ok(api_.RunWithBinding(session_, run_options_, binding_));
    OrtValue** results = nullptr;
    size_t count = 0;
    void* data = nullptr;
    Ok(api_.GetBoundOutputValues(binding_, allocator_, &results, &count));
    Ok(api_.GetTensorMutableData(results[0], &data));
    const float first = *static_cast<float*>(data);
    api_.ReleaseValue(results[0]);
    allocator_->Free(allocator_, static_cast<void*>(results));
    return first;
  }

 private:
  static void Ok(const OrtStatus* status) { Expect(status == nullptr, "ONNX Runtime failed"); }

  void Bind(const char* name, const DenseTensor& tensor) const {
    OrtValue* value = nullptr;
    Ok(api_.CreateTensorWithDataAsOrtValue(
        host_, const_cast<void*>(tensor.data()), tensor.size_bytes(), tensor.shape().data(),
        tensor.shape().size(), ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value));
    Ok(api_.BindInput(binding_, name, value));
    api_.ReleaseValue(value);
  }

  // The one that the plugin has loaded.
  const OrtApi& api_ = *reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(
      dlopen("libonnxruntime.so.1", RTLD_NOW | RTLD_NOLOAD), "OrtGetApiBase"))()
                            ->GetApi(19);
  OrtSession* session_ = nullptr;
  OrtIoBinding* binding_ = nullptr;
  OrtMemoryInfo* host_ = nullptr;
  OrtAllocator* allocator_ = nullptr;
  OrtRunOptions* run_options_ = nullptr;
};

Contest FallBackToOnnx() {
  const std::shared_ptr<Runtime> runtime = Must(Runtime::Create());
  Must(runtime->LoadPlugin("onnx"));
  const DenseHostTensor a = Small(3);
  const DenseHostTensor b = Small(1);
  return {[=] { ExpectSum(*runtime, "onnx.Sub", {a, b}, 2); },
          [=, peer = Peer()] { Expect(peer.Sub(a, b) == 2, "it is wrong"); }};
}

}  // namespace

std::vector<Row> OnnxRows() {
  return {{"fallback_onnx", "a one-node session with IoBinding", FallBackToOnnx}};
}

}  // namespace gangway::bench
