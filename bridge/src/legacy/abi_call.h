// An op's arguments and results, to and from the plugin ABI.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_ABI_CALL_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_ABI_CALL_H_

#include <array>
#include <forward_list>
#include <vector>

#include "gangway/value.h"
#include "legacy_value.h"
#include "llvm/ADT/SmallVector.h"
#include "plugin_set.h"

namespace gangway::internal {

// A gw_call over borrowed arguments. Its tensors start out blank.
class AbiCall : public gw_call {
 public:
  // One byte of GW_ARG_* for each argument, positional ones first.
  using Flags = llvm::SmallVector<uint8_t, 16>;

  AbiCall(const gw_op* op, absl::Span<const Value> args, absl::Span<const Attr> attrs,
          Device device);
  AbiCall(const AbiCall&) = delete;
  AbiCall& operator=(const AbiCall&) = delete;

  // These fill in the `index`th tensor, counting through lists.
  void DescribeTensor(size_t index, const AnyTensor& tensor);
  gw_handle* handle(size_t index) const { return tensors_[index]->as.tensor.handle; }
  void SetHandle(size_t index, gw_handle* handle) { tensors_[index]->as.tensor.handle = handle; }

 private:
  void Write(const Value& value, gw_value& to);
  void WriteOther(const Value& value, gw_value& to);

  llvm::SmallVector<gw_value, 8> values_;
  // The items of their lists.
  std::array<gw_value, 8> few_items_;
  size_t num_items_ = 0;
  std::forward_list<std::vector<gw_value>> many_items_;
  llvm::SmallVector<const char*, 8> names_;
  llvm::SmallVector<gw_value*, 4> tensors_;
};

// Receives what `execute` returns.
class AbiResults : private gw_result_sink {
 public:
  struct Tensor {
    // It holds none, which needs no destroying.
    void Fill(AnyTensor tensor) const { std::construct_at(slot, std::move(tensor)); }

    Value* slot;  // among the values, and none until the caller fills it
    gw_handle* handle;
    bool is_argument;        // see GW_VALUE_ARGUMENT
    Ref<LegacyValue> value;  // null for an argument
  };

  explicit AbiResults(Values& values);
  AbiResults(const AbiResults&) = delete;
  AbiResults& operator=(const AbiResults&) = delete;

  gw_result_sink* sink() { return this; }
  // Takes every handle that the sink was given, even if it fails. Call it after every `execute`.
  // `loaded` is the plugin's, and only makes that quicker.
  absl::Status Take(Plugin& plugin, const LoadedPlugin* loaded = nullptr);
  // Of all the tensors, once they are taken.
  size_t size_bytes() const { return size_bytes_; }

  llvm::SmallVector<Tensor, 2> tensors;

 private:
  static void Set(gw_result_sink* sink, const gw_value* results, size_t count);
  [[gnu::noinline]] void Reserve(size_t count) { values_.reserve(count); }
  void Read(const gw_value& from, Value& to);
  void ReadOther(const gw_value& from, Value& to);

  Values& values_;
  size_t size_bytes_ = 0;
  absl::Status status_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_ABI_CALL_H_
