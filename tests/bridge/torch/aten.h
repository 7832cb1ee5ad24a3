// PyTorch as its own users see it, with no Gangway in between. ATen's headers are slow to compile,
// so tests reach it only through this.
#ifndef GANGWAY_TESTS_BRIDGE_TORCH_ATEN_H_
#define GANGWAY_TESTS_BRIDGE_TORCH_ATEN_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "gangway/runtime.h"

namespace gangway::test {

// An at::Tensor on the host. Copies are the same tensor. It fits in a Value so that Plain and
// Runtime::Execute take alike arguments, but no runtime converts it.
class Aten {
 public:
  static constexpr std::string_view kTypeName = "plain_aten";

  // A compact copy in PyTorch's memory.
  static Aten CopyOf(const DenseHostTensor& tensor);
  // Another reference to the tensor behind one of the plugin's C handles.
  static Aten Behind(void* handle);
  // A C handle to this tensor, for Runtime::Adopt to take.
  void* NewHandle() const;

  DType dtype() const;
  Dims shape() const;
  Device device() const { return Device::Cpu(); }
  Dims strides() const;
  int64_t storage_offset() const;
  const void* data() const;
  // Equal for tensors that alias.
  const void* storage() const;
  size_t storage_bytes() const;
  // How many references there are to the tensor itself.
  size_t use_count() const;
  int64_t version() const;
  bool is_lazy() const;
  bool is_inference() const;

  // A compact copy of the values, in Gangway's memory.
  DenseHostTensor ToHost() const;
  void RequireGrad() const;

 private:
  explicit Aten(std::shared_ptr<void> tensor) : tensor_(std::move(tensor)) {}

  std::shared_ptr<void> tensor_;
};

// Calls the boxed dispatcher, and gives the tensors among the results. All tensors are Atens.
absl::StatusOr<std::vector<Aten>> Plain(std::string_view op, absl::Span<const Value> args,
                                        absl::Span<const Attr> attrs = {});

// The snippet of docs/torch.md.
Aten CumulativeSum(Runtime& runtime, const Aten& tensor);

void SeedAten(uint64_t seed);
void SetDefaultDtype(DType dtype);

enum class AtenMode { kNoGrad, kInference, kAutocastToBFloat16 };
// Runs `body` with the mode on for this thread.
void InMode(AtenMode mode, const std::function<void()>& body);

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_TORCH_ATEN_H_
