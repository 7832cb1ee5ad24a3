// Each op that autocast knows on the host is cast in the same way on the device.
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <span>

#include "device.h"

// From ATen/autocast_mode.h, which includes the declaration of every op.
namespace at::autocast {
TORCH_API c10::ScalarType get_autocast_dtype(c10::DeviceType device_type);
TORCH_API Tensor cached_cast(c10::ScalarType to_type, const Tensor& arg,
                             c10::DeviceType device_type);
}  // namespace at::autocast

namespace gangway::pytorch {
namespace {

constexpr c10::DispatchKey kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;

// The rest run in float32.
// clang-format off
constexpr std::string_view kInLowPrecision[] = {
    "addbmm", "addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_tbc",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linalg_vecdot", "linear", "matmul",
    "mkldnn_rnn_layer", "mm", "prelu", "scaled_dot_product_attention", "_convolution",
    "_native_multi_head_attention"};
constexpr std::string_view kInWidestGiven[] = {"cat", "index_copy", "stack"};
// clang-format on

enum class Precision : uint8_t { kLow, kWidestGiven, kFull };

bool HasFloat32(const c10::IValue& value) {
  if (value.isTensorList()) return std::ranges::any_of(value.toListRef(), HasFloat32);
  return value.isTensor() && value.toTensor().is_privateuseone() &&
         value.toTensor().scalar_type() == c10::kFloat;
}

void Cast(c10::IValue& value, c10::ScalarType dtype) {
  const auto cast = [&](const at::Tensor& tensor) {
    return at::autocast::cached_cast(dtype, tensor, c10::kPrivateUse1);
  };
  if (value.isTensor()) {
    value = cast(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<at::Tensor> list;
    for (const c10::IValue& item : value.toListRef()) list.push_back(cast(item.toTensor()));
    value = std::move(list);
  }
}

template <Precision kPrecision>
void Autocast(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kAutocastKey);
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  const bool full = kPrecision == Precision::kFull || (kPrecision == Precision::kWidestGiven &&
                                                       std::ranges::any_of(arguments, HasFloat32));
  for (c10::IValue& each : arguments)
    Cast(each, full ? c10::kFloat : at::autocast::get_autocast_dtype(c10::kPrivateUse1));
  op.callBoxed(stack);
}

c10::KernelFunction AutocastKernel(std::string_view name) {
  using c10::KernelFunction;
  name.remove_prefix(name.find("::") + 2);
  if (std::ranges::count(kInLowPrecision, name) != 0)
    return KernelFunction::makeFromBoxedFunction<&Autocast<Precision::kLow>>();
  if (std::ranges::count(kInWidestGiven, name) != 0)
    return KernelFunction::makeFromBoxedFunction<&Autocast<Precision::kWidestGiven>>();
  return KernelFunction::makeFromBoxedFunction<&Autocast<Precision::kFull>>();
}

}  // namespace

void RegisterAutocast() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  if (!dispatcher.hasBackendFallbackForDispatchKey(kAutocastKey)) {
    registrations.push_back(dispatcher.registerFallback(
        kAutocastKey, c10::KernelFunction::makeFallthrough(), "gangway"));
  }
  for (const c10::OperatorName& name :
       dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::AutocastCPU)) {
    if (!name.name.starts_with("aten::")) continue;
    registrations.push_back(dispatcher.registerImpl(name, kAutocastKey, AutocastKernel(name.name),
                                                    std::nullopt, nullptr, "gangway"));
  }
}

}  // namespace gangway::pytorch
