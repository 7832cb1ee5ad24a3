// TensorFlow as an embedder holds it: a context, handles and functions, through the C API alone.
#ifndef GANGWAY_TESTS_BRIDGE_TENSORFLOW_EMBEDDER_H_
#define GANGWAY_TESTS_BRIDGE_TENSORFLOW_EMBEDDER_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tensorflow/c/eager/c_api.h"
#include "tests/support/runtimes.h"

namespace gangway::test {

// Every dtype that TensorFlow holds as dense memory.
inline constexpr std::pair<DType, TF_DataType> kTensorFlowDTypes[] = {
    {DType::kBool, TF_BOOL},
    {DType::kInt8, TF_INT8},
    {DType::kInt16, TF_INT16},
    {DType::kInt32, TF_INT32},
    {DType::kInt64, TF_INT64},
    {DType::kUInt8, TF_UINT8},
    {DType::kUInt16, TF_UINT16},
    {DType::kUInt32, TF_UINT32},
    {DType::kUInt64, TF_UINT64},
    {DType::kFloat8E4M3B11Fnuz, TF_FLOAT8_E4M3B11FNUZ},
    {DType::kFloat8E4M3Fn, TF_FLOAT8_E4M3FN},
    {DType::kFloat8E4M3Fnuz, TF_FLOAT8_E4M3FNUZ},
    {DType::kFloat8E5M2, TF_FLOAT8_E5M2},
    {DType::kFloat8E5M2Fnuz, TF_FLOAT8_E5M2FNUZ},
    {DType::kBFloat16, TF_BFLOAT16},
    {DType::kFloat16, TF_HALF},
    {DType::kFloat32, TF_FLOAT},
    {DType::kFloat64, TF_DOUBLE},
    {DType::kComplex64, TF_COMPLEX64},
    {DType::kComplex128, TF_COMPLEX128},
};

using TfHandle = std::unique_ptr<TFE_TensorHandle, decltype(&TFE_DeleteTensorHandle)>;

// One op of a function. It names its inputs by number: the function's arguments, then the first
// result of each earlier node.
struct Node {
  const char* op;
  std::vector<size_t> inputs;
};

// Owns a TFE_Context with TensorFlow's default settings. It must outlive the runtimes that use it.
class Embedder {
 public:
  explicit Embedder(bool async = false);

  TFE_Context* context() const { return context_.get(); }
  // A runtime whose TensorFlow plugin uses this context.
  std::unique_ptr<Runtime> Connect(RuntimeOptions options = {}) const;

  // A handle over the memory of a compact tensor on `device`. It keeps `owner` and the buffer.
  TfHandle Wrap(const DenseTensor& tensor, std::shared_ptr<void> owner = nullptr,
                const char* device = "CPU:0") const;
  TfHandle CopyTo(TFE_TensorHandle* handle, const char* device) const;
  // Runs an op with one result and no attributes but those that TensorFlow infers.
  TfHandle Run(const char* op, const std::vector<TFE_TensorHandle*>& inputs,
               const char* device = "CPU:0") const;
  // Registers a function that returns the values numbered `results`.
  void AddFunction(const char* name, const std::vector<DType>& arguments,
                   const std::vector<Node>& nodes, const std::vector<size_t>& results) const;

 private:
  std::unique_ptr<TFE_Context, decltype(&TFE_DeleteContext)> context_;
};

// What TensorFlow itself says of a handle. Seen copies the value to the host.
const void* AddressOf(TFE_TensorHandle* handle);
DenseHostTensor Seen(TFE_TensorHandle* handle);
std::string LabelOf(TFE_TensorHandle* handle);

// Adopts `handle`, which then belongs to the result.
TensorHandle Adopt(Runtime& runtime, TfHandle handle, Where where = Where::current());
// The tensor in TensorFlow, and its handle there.
LegacyTensor InTensorFlow(Runtime& runtime, const TensorHandle& tensor,
                          const CallOptions& options = {}, Where where = Where::current());
TFE_TensorHandle* Borrow(const LegacyTensor& tensor);
// A reference of the embedder's own.
TfHandle Retain(const LegacyTensor& tensor);

// A resource variable that holds `value`, and a read of it.
TensorHandle NewResource(Runtime& runtime, const TensorHandle& value,
                         const CallOptions& options = {});
TensorHandle ReadResource(Runtime& runtime, const TensorHandle& resource);

// A report's entry for an op or a conversion, or zeros.
Report::Op OpIn(const Report& report, std::string_view name);
Report::Conversion ConversionIn(const Report& report, std::string_view name);

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_TENSORFLOW_EMBEDDER_H_
