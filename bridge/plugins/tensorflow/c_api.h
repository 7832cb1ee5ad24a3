// TensorFlow's C API with owning pointers, and failures thrown as the SDK's errors.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_C_API_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_C_API_H_

#include <memory>
#include <string>
#include <string_view>

#include "gangway/sdk/error.h"
#include "library.h"

namespace gangway::tf {

using sdk::Cat;
using sdk::Fail;

template <auto& kDelete>
struct Deleter {
  void operator()(auto* object) const { kDelete(object); }
};

using BufferPtr = std::unique_ptr<TF_Buffer, Deleter<TF_DeleteBuffer>>;
using HandlePtr = std::unique_ptr<TFE_TensorHandle, Deleter<TFE_DeleteTensorHandle>>;
using OpPtr = std::unique_ptr<TFE_Op, Deleter<TFE_DeleteOp>>;
using TensorPtr = std::unique_ptr<TF_Tensor, Deleter<TF_DeleteTensor>>;

// The status argument of a C API call. It borrows the thread's one TF_Status, so it allocates
// nothing. Test it after each call that can fail, since the next call overwrites it.
class CallStatus {
 public:
  CallStatus();
  CallStatus(const CallStatus&) = delete;
  CallStatus& operator=(const CallStatus&) = delete;
  ~CallStatus();

  operator TF_Status*() const { return status_; }

  bool ok() const { return TF_GetCode(status_) == TF_OK; }
  // Fails if the last call did, with `prefix` in front of its message.
  void Check(const auto&... prefix) const {
    if (!ok()) [[unlikely]]
      Throw(prefix...);
  }
  // The same, for a call that is known to have failed.
  [[noreturn, gnu::cold, gnu::noinline]] void Throw(const auto&... prefix) const {
    Fail(TF_GetCode(status_), prefix..., Message());
  }

 private:
  std::string Message() const;  // on one line

  struct Spare;

  Spare* spare_;
  TF_Status* status_;
};

inline TFE_TensorHandle* FromAbi(gw_handle* handle) {
  return reinterpret_cast<TFE_TensorHandle*>(handle);
}
inline gw_handle* ToAbi(TFE_TensorHandle* handle) { return reinterpret_cast<gw_handle*>(handle); }
inline std::string_view ToView(gw_bytes bytes) { return {bytes.data, bytes.size}; }
inline std::string_view ToView(const TF_Buffer& buffer) {
  return {static_cast<const char*>(buffer.data), buffer.length};
}

[[noreturn, gnu::cold, gnu::noinline]] void Reject(const auto&... cause) {
  Fail(GW_INVALID_ARGUMENT, cause...);
}

// Runs `body`, and puts `prefix` in front of the message if it fails.
auto WithPrefix(const auto& body, const auto&... prefix) {
  try {
    return body();
  } catch (const sdk::Error& failure) {
    Fail(failure.code(), prefix..., failure.what());
  }
}

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_C_API_H_
