// Moves tensors in and out of TensorFlow handles. plugin_abi.h gives each function's contract.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_TENSORS_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_TENSORS_H_

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "c_api.h"
#include "context.h"

namespace gangway::tf {

// TensorFlow aborts on a tensor beyond either of these.
inline constexpr int kAlignment = 64;
inline constexpr int kMaxRank = 254;

using Shape = absl::InlinedVector<int64_t, 6>;

// The size in bytes of a compact tensor. Fails if TensorFlow cannot have that shape.
int64_t ByteSize(std::span<const int64_t> shape, int64_t element_size);
Shape ShapeOf(TFE_TensorHandle* handle);
// The type of a tensor argument, with or without a handle. Zero if TensorFlow lacks it.
TF_DataType TypeOf(const gw_value& tensor);

HandlePtr Wrap(const Context& context, const gw_memory& memory);
void Inspect(const Context& context, TFE_TensorHandle* handle, gw_tensor_info& info);
void View(const Context& context, TFE_TensorHandle* handle, gw_memory& memory);

HandlePtr MakeStrings(const Context& context, std::span<const int64_t> shape,
                      const gw_bytes* strings);
void ReadStrings(const Context& context, TFE_TensorHandle* handle, gw_bytes_sink& sink);

// The address of a handle's bytes. Fails, and does not download them, if they are on a GPU.
const void* HostBytes(const Context& context, TFE_TensorHandle* handle);

// A handle to the same bytes on `device`, another logical device in the same place.
HandlePtr Relabel(const Context& context, TFE_TensorHandle* handle, const Device& device);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_TENSORS_H_
