// A saved call, and the JSON of capture.json. docs/porting.md gives the format.
#ifndef GANGWAY_BRIDGE_SRC_CHECKS_CAPTURED_CALL_H_
#define GANGWAY_BRIDGE_SRC_CHECKS_CAPTURED_CALL_H_

#include <string>
#include <string_view>
#include <vector>

#include "outcome.h"

namespace gangway::internal {

// A file of a capture, which has a tensor's elements in row-major order.
struct SavedTensor {
  std::string file;
  DType dtype = DType::kOpaque;
  std::vector<int64_t> shape;
};

// Stands for a tensor among a saved call's arguments.
struct SavedArgument {
  static constexpr std::string_view kTypeName = "saved_argument";
  DType dtype() const { return saved.dtype; }
  Dims shape() const { return saved.shape; }
  Device device() const { return Device::Cpu(); }

  SavedTensor saved;
  std::vector<int64_t> strides;
  uint64_t storage = 0;
  uint64_t offset = 0;
};

struct CapturedCall {
  struct Argument {
    std::string name;
    bool named = false;
    bool written = false;
    Value value;
  };
  // A result, or an argument that the op has written.
  struct Effect {
    Observation seen;  // with no tensor
    std::optional<SavedTensor> tensor;
  };

  // Calls `visit(const SavedTensor&)`.
  template <typename Visitor>
  void ForEachFile(Visitor visit) const {
    for (const Argument& argument : arguments) {
      ForEachTensor(argument.value, [&](const TensorHandle& handle) { visit(Of(handle).saved); });
    }
    for (const Effect& effect : effects) {
      if (effect.tensor) visit(*effect.tensor);
    }
  }
  static const SavedArgument& Of(const TensorHandle& handle) {
    return *handle.state().Latest()->As<SavedArgument>();
  }

  std::string op;
  std::string signature;
  bool on_gpu = false;
  uint64_t ns = 0;
  Strictness strictness;
  std::vector<uint64_t> storage_sizes;
  std::vector<Argument> arguments;  // the positional ones first
  std::vector<Effect> effects;
};

std::string ToJson(absl::Span<const CapturedCall> calls);
// Its errors say what is wrong with "it".
absl::StatusOr<std::vector<CapturedCall>> CallsFromJson(std::string_view text);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CHECKS_CAPTURED_CALL_H_
