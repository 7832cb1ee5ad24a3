// The dense tensors that PyTorch's opaque ones are made of, read without calling any op.
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>

#include <memory>
#include <tuple>
#include <vector>

#include "storage.h"
#include "tensors.h"

namespace gangway::pytorch {
namespace {

std::vector<at::Tensor> PartsOf(const at::Tensor& tensor) {
  // A subclass may claim a layout without having its representation.
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (const auto* coo = dynamic_cast<at::SparseTensorImpl*>(impl)) {
    return {coo->indices(), coo->values()};
  }
  if (const auto* csr = dynamic_cast<at::SparseCsrTensorImpl*>(impl)) {
    return {csr->compressed_indices(), csr->plain_indices(), csr->values()};
  }
  if (const auto* nested = dynamic_cast<at::native::NestedTensorImpl*>(impl)) {
    return {nested->get_unsafe_storage_as_tensor(), nested->get_nested_sizes(),
            nested->get_nested_strides(), nested->get_storage_offsets()};
  }
  if (auto* quantised = dynamic_cast<at::QTensorImpl*>(impl)) {
    const at::QuantizerPtr quantiser = quantised->quantizer();
    if (const auto* channels = dynamic_cast<at::PerChannelAffineQuantizer*>(quantiser.get())) {
      return {channels->scales(), channels->zero_points()};
    }
  }
  return {};
}

}  // namespace

void NoteBorrow(const at::Tensor& tensor) {
  if (!IsOrdinary(*tensor.unsafeGetTensorImpl())) {
    for (const at::Tensor& part : PartsOf(tensor)) NoteBorrow(part);
  }
  if (!tensor.has_storage()) return;
  MarkHeldByUser(tensor.storage());
  if (!tensor.is_cuda()) return;
  // Its block belongs to the stream that it was allocated on, which may be Gangway's.
  const c10::impl::DeviceGuardImplInterface* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
  if (const c10::DataPtr& data = DataOf(tensor.storage());
      data.get() != nullptr && data.get_deleter() == c10::GetAllocator(c10::kCUDA)->raw_deleter()) {
    cuda->recordDataPtrOnStream(data, cuda->getStream(tensor.device()));
  }
}

void Parts(const at::Tensor& tensor, gw_result_sink* sink) {
  std::vector<std::unique_ptr<at::Tensor>> handles;
  std::vector<gw_value> values;
  for (at::Tensor& part : PartsOf(tensor)) {
    handles.push_back(std::make_unique<at::Tensor>(std::move(part)));
    values.push_back({.kind = GW_VALUE_TENSOR, .as = {.tensor = {ToHandle(handles.back().get())}}});
  }
  sink->set(sink, values.data(), values.size());
  for (std::unique_ptr<at::Tensor>& handle : handles) std::ignore = handle.release();
}

}  // namespace gangway::pytorch
