// TensorFlow's dtypes: their names, and which of them DLPack can describe.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DTYPES_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DTYPES_H_

#include <optional>
#include <span>
#include <string_view>

#include "dlpack/dlpack.h"
#include "library.h"

namespace gangway::tf {

struct DType {
  const char* name;  // as in tf.dtypes
  DLDataType dense;  // zeroed if there is no dense form

  constexpr bool is_dense() const { return dense.lanes != 0; }
};

// A type that this table lacks is "unknown", and has no dense form.
const DType& Describe(TF_DataType type);
inline const char* TypeName(int64_t type) { return Describe(static_cast<TF_DataType>(type)).name; }

std::optional<TF_DataType> FindType(DLDataType dtype);
// Also accepts "float", "double" and "half", which op definitions use.
std::optional<TF_DataType> FindType(std::string_view name);

std::span<const DLDataType> DenseTypes();

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DTYPES_H_
