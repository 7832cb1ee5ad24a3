// TensorFlow's C API with owning pointers and absl::Status.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_C_API_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_C_API_H_

#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gangway/plugin_abi.h"
#include "tensorflow/c/eager/c_api.h"
#include "tensorflow/c/eager/c_api_experimental.h"

#define GW_TF_RETURN_IF_ERROR(expression)                                \
  do {                                                                   \
    if (absl::Status failure = (expression); !failure.ok()) [[unlikely]] \
      return failure;                                                    \
  } while (false)

namespace gangway::tf {

template <auto kDelete>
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
  // The outcome of the last call, with its message on one line.
  absl::Status Get() const { return ok() ? absl::OkStatus() : Failure(); }

 private:
  [[gnu::cold]] absl::Status Failure() const;

  struct Spare;

  Spare* spare_;
  TF_Status* status_;
};

inline TFE_TensorHandle* FromAbi(gw_handle* handle) {
  return reinterpret_cast<TFE_TensorHandle*>(handle);
}
inline gw_handle* ToAbi(TFE_TensorHandle* handle) { return reinterpret_cast<gw_handle*>(handle); }
inline std::string_view ToView(gw_bytes bytes) { return {bytes.data, bytes.size}; }

template <typename... Pieces>
[[gnu::cold, gnu::noinline]] absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// Puts `pieces` in front of a failure's message.
template <typename... Pieces>
absl::Status Prefix(const absl::Status& status, const Pieces&... pieces) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(pieces..., status.message())};
}

template <typename Message>
absl::Status Parse(const TF_Buffer& buffer, Message& message) {
  if (message.ParseFromArray(buffer.data, static_cast<int>(buffer.length))) return absl::OkStatus();
  return absl::InternalError("TensorFlow returned a definition that does not parse");
}

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_C_API_H_
