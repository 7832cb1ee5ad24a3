// An op's arguments and results, to and from the plugin ABI.
#ifndef GANGWAY_BRIDGE_SRC_ABI_CALL_H_
#define GANGWAY_BRIDGE_SRC_ABI_CALL_H_

#include <utility>

#include "gangway/value.h"
#include "legacy_value.h"

namespace gangway::internal {

// For any value but a tensor or a list. Borrows a string.
gw_value ToAbiScalar(const Value& value);

// A gw_call over borrowed arguments. Its tensors start out blank.
class AbiCall {
 public:
  // One byte of GW_ARG_* for each argument, positional ones first.
  using Flags = absl::InlinedVector<uint8_t, 16>;

  AbiCall(const gw_op* op, absl::Span<const Value> args, absl::Span<const Attr> attrs,
          const gw_thread_state* thread_state);
  AbiCall(const AbiCall&) = delete;
  AbiCall& operator=(const AbiCall&) = delete;

  // Fills in the `index`th tensor, counting through lists. `handle` may be null.
  void SetTensor(size_t index, const AnyTensor& tensor, gw_handle* handle);
  void SetWarnings(gw_error* warnings) { call_.warnings = warnings; }
  const gw_call* On(Device device, void* stream = nullptr);
  // See gw_call.
  bool wrote_nothing() const { return wrote_nothing_ != 0; }

 private:
  void Write(const Value& value, gw_value& to);

  gw_call call_;
  absl::InlinedVector<gw_value, 8> values_;  // the arguments, then the items of their lists
  size_t num_used_;
  uint8_t wrote_nothing_ = 0;
  absl::InlinedVector<const char*, 8> names_;
  absl::InlinedVector<gw_value*, 4> tensors_;
};

// Receives what `execute` returns.
class AbiResults : private gw_result_sink {
 public:
  struct Tensor {
    Value* slot;  // among the values, and none until the caller fills it
    gw_handle* handle;
    Ref<LegacyValue> value;
  };

  explicit AbiResults(Values& values);
  AbiResults(const AbiResults&) = delete;
  AbiResults& operator=(const AbiResults&) = delete;

  gw_result_sink* sink() { return this; }
  // Takes every handle that the sink was given, even if it fails. Call it after every `execute`.
  absl::Status Take(Plugin& plugin);
  // Of all the tensors, once they are taken.
  size_t size_bytes() const;

  absl::InlinedVector<Tensor, 2> tensors;

 private:
  void Read(const gw_value& from, Value& to);
  void ReadOther(const gw_value& from, Value& to);

  Values& values_;
  absl::Status status_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_ABI_CALL_H_
