// A generator, a stream or an object of a custom class crosses the bridge inside an opaque tensor.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_CARRIER_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_CARRIER_H_

#include <ATen/OpaqueTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <utility>

namespace gangway::pytorch {

inline at::Tensor CarrierOf(c10::IValue object) {
  return at::detail::make_tensor<at::OpaqueTensorImpl<c10::IValue>>(
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<uint8_t>(), c10::kCPU,
      std::move(object), c10::IntArrayRef());
}

// Null for any other tensor.
inline const c10::IValue* CarriedBy(const at::Tensor& tensor) {
  const auto* carrier =
      dynamic_cast<at::OpaqueTensorImpl<c10::IValue>*>(tensor.unsafeGetTensorImpl());
  return carrier != nullptr ? &carrier->opaque_handle() : nullptr;
}

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_CARRIER_H_
