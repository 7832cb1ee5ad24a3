// Finds ONNX Runtime, and holds what the process has one of.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_LIBRARY_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_LIBRARY_H_

#include GANGWAY_ONNX_HEADER

#include <memory>
#include <optional>
#include <string_view>

#include "gangway/sdk/error.h"

namespace gangway::onnx {

using sdk::Cat;
using sdk::Fail;

// Set once LoadOnnxRuntime has returned. They are never released, since tensors may outlive all
// else.
struct Library {
  const OrtApi* api;
  const char* version;
  OrtEnv* env;
  OrtSessionOptions* options;  // for every session
  OrtRunOptions* run_options;
  OrtMemoryInfo* host;
  OrtAllocator* allocator;
  // Before 1.31 it makes a tensor by ONNX's number for its type, and describes one by its own.
  bool creates_by_api_numbers;
};
inline constinit Library ort = {};

// All sessions share one pool of `threads`, so only the first call can choose that.
void LoadOnnxRuntime(std::optional<int> threads);

// ONNX Runtime's arena would keep its peak for ever, and malloc has the kernel clear the pages of
// each large block anew. So this keeps the last few large blocks. It lives as long as the process.
OrtAllocator* ReusingAllocator();

// Takes the status.
[[noreturn]] void Throw(OrtStatus* status);
inline void Check(OrtStatus* status) {
  if (status != nullptr) [[unlikely]] {
    Throw(status);
  }
}

inline bool Says(const sdk::Error& error, std::string_view text) {
  return std::string_view(error.what()).find(text) != std::string_view::npos;
}

// Calls a function of the API, and gives what that leaves in its last argument.
template <typename Result, typename Function, typename... Args>
Result Get(Function function, Args... args) {
  Result result{};
  Check(function(args..., &result));
  return result;
}

struct Release {
  void operator()(OrtValue* value) const { ort.api->ReleaseValue(value); }
  void operator()(OrtSession* session) const { ort.api->ReleaseSession(session); }
  void operator()(OrtTypeInfo* type) const { ort.api->ReleaseTypeInfo(type); }
  void operator()(OrtTensorTypeAndShapeInfo* info) const {
    ort.api->ReleaseTensorTypeAndShapeInfo(info);
  }
};
template <typename T>
using Owned = std::unique_ptr<T, Release>;

template <typename T, typename Function, typename... Args>
Owned<T> Make(Function function, Args... args) {
  return Owned<T>(Get<T*>(function, args...));
}

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_LIBRARY_H_
