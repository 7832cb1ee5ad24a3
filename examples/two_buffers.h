// A tensor type that a device stores in another shape than its logical one, and in two buffers.
// The library has no special case for it: four conversions give it uploads, copies and variables.
#ifndef GANGWAY_EXAMPLES_TWO_BUFFERS_H_
#define GANGWAY_EXAMPLES_TWO_BUFFERS_H_

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "gangway/runtime.h"

namespace example {

using gangway::ConversionContext;
using gangway::DenseGpuTensor;
using gangway::DenseHostTensor;
using Shape = std::vector<int64_t>;

// Gives the shape that the device stores a logical shape in. Elements keep their row-major order,
// and any room that is left over is zero.
using Representation = std::function<Shape(gangway::Dims)>;
inline Shape Identity(gangway::Dims shape) { return {shape.begin(), shape.end()}; }

// Complex numbers as two planes on a GPU, each in the stored shape.
struct PlanarTensor {
  static constexpr std::string_view kTypeName = "planar";

  gangway::DType dtype() const { return gangway::DType::kComplex64; }
  gangway::Dims shape() const { return logical_shape; }
  gangway::Device device() const { return real.device(); }
  size_t size_bytes() const { return real.size_bytes() + imag.size_bytes(); }

  Shape logical_shape;
  DenseGpuTensor real;
  DenseGpuTensor imag;
};

// The conversions move each plane with the registry's own, so they never wait for the device.
class Planar {
 public:
  static absl::Status Register(gangway::Registry& registry,
                               Representation representation = Identity) {
    using gangway::Cost;
    const Planar self(registry, std::move(representation));
    const auto upload = [self](const DenseHostTensor& tensor, Context context) {
      return self.Upload(tensor, context);
    };
    const auto download = [self](const PlanarTensor& tensor, Context context) {
      return self.Download(tensor, context);
    };
    const auto copy = [self](const PlanarTensor& tensor, Context context) {
      return self.Copy(tensor.logical_shape, tensor.real, tensor.imag, context);
    };
    absl::Status status = registry.AddType<PlanarTensor>(
        {.memory_kinds = {gangway::MemoryKind::kDevice}, .dtypes = {{gangway::DType::kComplex64}}});
    status.Update(registry.Add("planar_upload", Cost::kTransfer, upload));
    status.Update(registry.Add("planar_download", Cost::kTransfer, download));
    status.Update(registry.Add("planar_copy", Cost::kCopy, copy));
    status.Update(registry.Add("planar_between_gpus", Cost::kTransfer, copy));
    return status;
  }

 private:
  using Context = const ConversionContext&;
  using AnyTensor = gangway::AnyTensor;
  using Complex = std::complex<float>;

  Planar(gangway::Registry& registry, Representation representation)
      : registry_(&registry), representation_(std::move(representation)) {}

  // Copies both planes to the context's device as `Dense` tensors, and gives them to `combine`.
  template <typename Dense, typename Combine>
  auto Move(const AnyTensor& real, const AnyTensor& imag, Context context,
            const Combine& combine) const {
    const gangway::CallOptions options = {.device = context.device(),
                                          .copy = gangway::CopyPolicy::kAlways,
                                          .stream = context.stream().value_or(nullptr)};
    const auto first = registry_->Convert(real, gangway::kTypeOf<Dense>, options);
    const auto second = registry_->Convert(imag, gangway::kTypeOf<Dense>, options);
    return first.Then([=](const AnyTensor& re) {
      return second.Then(
          [=](const AnyTensor& im) { return combine(*re.As<Dense>(), *im.As<Dense>()); });
    });
  }

  gangway::Async<PlanarTensor> Copy(const Shape& shape, const AnyTensor& real,
                                    const AnyTensor& imag, Context context) const {
    return Move<DenseGpuTensor>(real, imag, context,
                                [shape](const DenseGpuTensor& re, const DenseGpuTensor& im) {
                                  return PlanarTensor{shape, re, im};
                                });
  }

  gangway::Async<PlanarTensor> Upload(const DenseHostTensor& tensor, Context context) const {
    const Shape stored = representation_(tensor.shape());
    const auto layout = gangway::Layout::Compact(stored);
    if (!layout.ok()) return layout.status();
    if (layout->num_elements() < tensor.num_elements())
      return absl::InvalidArgumentError("its stored shape is too small");
    const auto values = tensor.ToVector<Complex>();
    if (!values.ok()) return values.status();
    std::vector<float> re(layout->num_elements());
    std::vector<float> im(layout->num_elements());
    std::ranges::transform(*values, re.begin(), [](Complex z) { return z.real(); });
    std::ranges::transform(*values, im.begin(), [](Complex z) { return z.imag(); });
    const auto real = DenseHostTensor::FromValues<float>(stored, re);
    const auto imag = DenseHostTensor::FromValues<float>(stored, im);
    if (!real.ok() || !imag.ok()) return real.ok() ? imag.status() : real.status();
    return Copy(Identity(tensor.shape()), *real, *imag, context);
  }

  gangway::Async<DenseHostTensor> Download(const PlanarTensor& tensor, Context context) const {
    const auto interleave = [shape = tensor.logical_shape](const DenseHostTensor& real,
                                                           const DenseHostTensor& imag) {
      const std::vector<float> re = *real.ToVector<float>();
      const std::vector<float> im = *imag.ToVector<float>();
      std::vector<Complex> values(gangway::Layout::Compact(shape)->num_elements());
      for (size_t i = 0; i < values.size(); ++i) values[i] = {re[i], im[i]};
      return DenseHostTensor::FromValues<Complex>(shape, values);
    };
    return Move<DenseHostTensor>(tensor.real, tensor.imag, context, interleave);
  }

  gangway::Registry* registry_;
  Representation representation_;
};

}  // namespace example

#endif  // GANGWAY_EXAMPLES_TWO_BUFFERS_H_
