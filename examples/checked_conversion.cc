// An engine's own matrix shares memory with Gangway in both directions, and both are put to the
// test.
#include <array>
#include <memory>

#include "gangway/conversion_check.h"
#include "support.h"

namespace gw = gangway;

struct Matrix {
  static constexpr std::string_view kTypeName = "matrix";
  gw::DType dtype() const { return gw::DType::kFloat32; }
  gw::Dims shape() const { return size; }
  gw::Device device() const { return gw::Device::Cpu(); }
  std::array<int64_t, 2> size;
  std::shared_ptr<const float> elements;  // row-major, and never written
};

absl::StatusOr<Matrix> ToMatrix(const gw::DenseHostTensor& dense, const gw::ConversionContext&) {
  if (dense.shape().size() != 2) return absl::InvalidArgumentError("a matrix has rank 2");
  const auto owner = std::make_shared<gw::DenseHostTensor>(dense);
  return Matrix{{dense.shape()[0], dense.shape()[1]},
                {owner, static_cast<const float*>(dense.data())}};
}

absl::StatusOr<gw::DenseHostTensor> FromMatrix(const Matrix& matrix, const gw::ConversionContext&) {
  const auto buffer = gw::Buffer::Adopt(const_cast<float*>(matrix.elements.get()),
                                        matrix.size[0] * matrix.size[1] * sizeof(float),
                                        matrix.elements, {.read_only = true});
  if (!buffer.ok()) return buffer.status();
  return gw::DenseHostTensor::Create(*buffer, matrix.dtype(), *gw::Layout::Compact(matrix.size));
}

int main() {
  const auto runtime = OrExit(gw::Runtime::Create());
  gw::Registry& registry = runtime->registry();
  // Without `compact`, ToMatrix would be given strided tensors, and the check would fail.
  OrExit(registry.AddType<Matrix>(
      {.dtypes = {{gw::DType::kFloat32}}, .aligned_elements = true, .compact = true}));
  OrExit(registry.Add("to_matrix", gw::Cost::kShare, ToMatrix));
  OrExit(registry.Add("from_matrix", gw::Cost::kShare, FromMatrix));

  for (const char* name : {"to_matrix", "from_matrix"}) {
    const gw::ConversionCheck check = OrExit(gw::CheckConversion(*runtime, name));
    std::cout << name << ":\n" << check.ToString();
    if (check.failed()) return 1;
  }

  const auto ones = std::make_shared<float[]>(4, 1.0F);
  const gw::TensorHandle x = gw::AnyTensor(Matrix{{2, 2}, {ones, ones.get()}});
  const Matrix sum = OrExit(runtime->Get<Matrix>(runtime->Execute("tf.AddV2", {x, x})[0]));
  std::cout << *sum.elements << '\n';  // 2
  return *sum.elements == 2 ? 0 : 1;
}
