// ONNX Runtime's values, and their types.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_VALUES_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_VALUES_H_

#include <atomic>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/sdk/owner.h"
#include "library.h"

namespace gangway::onnx {

struct Unreference {
  void operator()(gw_handle* handle) const;
};
using Handle = std::unique_ptr<gw_handle, Unreference>;
Handle Share(gw_handle* handle);

struct ElementType {
  ONNXTensorElementDataType ToCreate() const {
    return static_cast<ONNXTensorElementDataType>(ort.creates_by_api_numbers ? api_number : number);
  }

  int number;  // in TensorProto.DataType
  std::string_view name;
  DLDataType dtype;         // zero for strings
  int api_number = number;  // The C API has the later ones in another order.
};
inline constexpr int kStrings = ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;
std::span<const ElementType> ElementTypes();
// These fail if ONNX has no such type.
const ElementType& ElementTypeOf(DLDataType dtype);
const ElementType& ElementTypeNumbered(int number);

}  // namespace gangway::onnx

// A tensor, or an opaque value: an optional, or an empty sequence. An embedder who borrows one
// finds its OrtValue* at the start.
struct gw_handle {
  size_t size() const;
  size_t size_bytes() const { return (size() * element->dtype.bits + 7) / 8; }
  bool is_dense() const { return element != nullptr && element->number != gangway::onnx::kStrings; }

  gangway::onnx::Owned<OrtValue> value;
  const gangway::onnx::ElementType* element = nullptr;  // null if it is opaque
  std::vector<int64_t> shape;
  void* data = nullptr;
  bool read_only = false;
  std::string opaque_type;                   // a TypeProto
  std::vector<gangway::onnx::Handle> parts;  // whose memory an opaque value may be using
  gangway::sdk::Owner owner;
  std::atomic<int> references = 1;
};

namespace gangway::onnx {

inline constexpr int32_t kMaxRank = 64;

Handle Wrap(const gw_memory& memory);
Handle AdoptTensor(Owned<OrtValue> value);
void Inspect(const gw_handle& handle, gw_tensor_info& info);
void View(gw_handle& handle, gw_memory& memory);
Handle MakeStrings(std::span<const int64_t> shape, const gw_bytes* strings);
std::vector<std::string> ReadStrings(const gw_handle& handle);

// Serialized TypeProtos. A tensor's has a shape only if it is given one.
std::string TensorType(int element, const std::vector<int64_t>* shape = nullptr);
std::string SequenceType(std::string_view item);
std::string MapType(int key, std::string_view value);
std::string EncodeType(const OrtTypeInfo* type);

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_VALUES_H_
