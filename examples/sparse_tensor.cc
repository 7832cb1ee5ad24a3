// A tensor type of your own needs one conversion. Gangway plans the rest of each route.
#include "gangway/elements.h"
#include "gangway/runtime.h"
#include "support.h"

namespace gw = gangway;

struct SparseVector {
  static constexpr std::string_view kTypeName = "sparse";
  gw::DType dtype() const { return gw::DType::kFloat32; }
  gw::Dims shape() const { return {&size, 1}; }
  gw::Device device() const { return gw::Device::Cpu(); }
  int64_t size;
  std::map<int64_t, float> nonzeros;
};

auto ToDense(const SparseVector& sparse, const gw::ConversionContext&) {
  std::vector<float> values(sparse.size);
  for (const auto& [index, value] : sparse.nonzeros) values.at(index) = value;
  return gw::DenseHostTensor::FromValues<float>(sparse.shape(), values);
}

int main() {
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", 0);
  const auto rt = OrExit(gw::Runtime::Create({.gpu = OpenGpu()}));
  OrExit(rt->LoadPlugin("tensorflow"));
  OrExit(rt->registry().Add("sparse_to_dense", gw::Cost::kCopy, ToDense));

  const SparseVector x = {.size = 6, .nonzeros = {{1, 3}, {4, -2}}};
  std::cout << "To TensorFlow:\n" << OrExit(rt->registry().Explain(x, "tensorflow")).ToString();
  std::cout << "To the GPU:\n" << OrExit(rt->registry().Explain(x, "dense_gpu")).ToString();

  auto sums = rt->Execute("tf.Cumsum", {x, gw::DenseHostTensor::FromValues<int>({}, {0})});
  auto relu = rt->Execute("tf.Relu", {x}, {}, {.device = gw::Device::Gpu(0)});
  std::cout << "Cumsum in TensorFlow: " << ToString(OrExit(rt->Get(sums[0], "dense_host"))) << '\n';
  std::cout << "Relu on the GPU: " << ToString(OrExit(rt->Get(relu[0], "dense_host"))) << '\n';
}
