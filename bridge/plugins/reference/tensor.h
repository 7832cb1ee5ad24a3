// The reference runtime's tensors: strided views of shared allocations.
#ifndef GANGWAY_BRIDGE_PLUGINS_REFERENCE_TENSOR_H_
#define GANGWAY_BRIDGE_PLUGINS_REFERENCE_TENSOR_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "gangway/sdk/error.h"
#include "gangway/sdk/owner.h"

namespace reference {

using gangway::sdk::Fail;

inline constexpr int32_t kMaxRank = 254;
inline constexpr DLDevice kHost = {kDLCPU, 0};
inline constexpr DLDataType kFloat32 = {kDLFloat, 32, 1};

inline bool operator==(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}
inline bool operator==(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

// "cpu:0" or "cuda:N".
std::string DeviceName(DLDevice device);

// Every dtype that a dense tensor can have.
std::span<const DLDataType> Dtypes();

// Memory of ours or of Gangway's. It never moves, so holding it pins the bytes.
struct Allocation {
  ~Allocation() {
    if (free) free();
  }

  DLDevice device = kHost;
  std::byte* data = nullptr;
  size_t size = 0;
  bool read_only = false;
  std::vector<std::string> strings;  // the elements of a string tensor, in place of `data`
  std::function<void()> free;        // if it is ours
  gangway::sdk::Owner owner;         // if it is Gangway's
};

std::shared_ptr<Allocation> AllocateOnHost(size_t size);

struct Tensor {
  // A row-major tensor that has no allocation yet. Fails if the shape is invalid.
  static Tensor Compact(DLDataType dtype, std::span<const int64_t> shape);
  // Copies `strings`, one for each element.
  static Tensor FromStrings(std::span<const int64_t> shape, const gw_bytes* strings);
  // Checks `memory` and points at it. Does not take its owner.
  static Tensor Over(const gw_memory& memory);

  int32_t rank() const { return static_cast<int32_t>(shape.size()); }
  bool has_strings() const { return dtype.code == kDLOpaqueHandle; }
  std::byte* data() const { return allocation->data + offset; }
  int64_t NumElements() const;
  // The bytes from the start of the first element to the end of the last.
  int64_t Extent() const;
  // How many elements past the first one the `index`th in row-major order lies.
  int64_t Locate(int64_t index) const;

  std::shared_ptr<Allocation> allocation;
  int64_t offset = 0;  // In bytes. A string counts as one byte, which makes this its index.
  DLDataType dtype = {};
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

// Prints "float32[2, 3] on cpu:0".
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace reference

struct gw_handle {
  const reference::Tensor tensor;
  std::atomic<int64_t> references = 1;
};

#endif  // GANGWAY_BRIDGE_PLUGINS_REFERENCE_TENSOR_H_
