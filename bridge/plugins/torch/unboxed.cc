#include "unboxed.h"

#include <tuple>
#include <utility>

#include "op.h"
#include "storage.h"
#include "tensors.h"

namespace gangway::pytorch {
namespace {

bool IsOrdinaryArgument(const gw_call& call, size_t index) {
  const gw_value& value = call.args[index];
  if (value.kind != GW_VALUE_TENSOR || (call.names != nullptr && call.names[index] != nullptr))
    return false;
  const c10::TensorImpl& impl = *FromHandle(value.as.tensor.handle)->unsafeGetTensorImpl();
  return IsOrdinary(impl) && !IsCopyOnWrite(impl.unsafe_storage());
}

template <size_t>
using TensorParameter = const at::Tensor&;

// Its op takes a tensor for each of `kTensors`, and then perhaps a Scalar that has a default.
template <typename Tensors, typename... Scalar>
class TypedCall;

template <size_t... kTensors, typename... Scalar>
class TypedCall<std::index_sequence<kTensors...>, Scalar...> final : public UnboxedCall {
  using Function = at::Tensor(TensorParameter<kTensors>..., const Scalar&...);
  static constexpr size_t kNumTensors = sizeof...(kTensors);

 public:
  static bool Fits(const gw_op& op) {
    if (op.parameters.size() != kNumTensors + sizeof...(Scalar) || op.num_positional < kNumTensors)
      return false;
    for (size_t i = 0; i < op.parameters.size(); ++i) {
      const Parameter& parameter = op.parameters[i];
      if (parameter.optional || parameter.item_type ||
          parameter.kind != (i < kNumTensors ? Kind::kTensor : Kind::kScalar) ||
          (i >= kNumTensors && !parameter.schema->default_value())) {
        return false;
      }
    }
    return true;
  }

  // Throws if the op's kernels were registered with another C++ signature.
  explicit TypedCall(const gw_op& op)
      : handle_(op.handle.typed<Function>()),
        default_(op.parameters.back().schema->default_value()->template to<Scalar>()...) {}

  bool Try(const gw_call& call, gw_result_sink* sink) const override {
    if (call.num_args != kNumTensors || call.device.device_type != kDLCPU ||
        call.thread_state != nullptr || !(IsOrdinaryArgument(call, kTensors) && ...)) {
      return false;
    }
    const OwnCalls below_autograd(c10::autograd_dispatch_keyset);  // no argument needs it
    at::Tensor result = handle_.call(*FromHandle(call.args[kTensors].as.tensor.handle)...,
                                     std::get<Scalar>(default_)...);
    gw_value value = {.kind = GW_VALUE_NONE};
    if (result.defined()) {
      value = {GW_VALUE_TENSOR, {.tensor = {ToHandle(OwnResult(std::move(result)).release())}}};
    }
    sink->set(sink, &value, 1);
    return true;
  }

 private:
  c10::TypedOperatorHandle<Function> handle_;
  std::tuple<Scalar...> default_;
};

template <size_t kNumTensors, typename... Scalar>
std::unique_ptr<UnboxedCall> CallIfFits(const gw_op& op) {
  using Candidate = TypedCall<std::make_index_sequence<kNumTensors>, Scalar...>;
  try {
    return Candidate::Fits(op) ? std::make_unique<Candidate>(op) : nullptr;
  } catch (const c10::Error&) {
    return nullptr;
  }
}

}  // namespace

std::unique_ptr<UnboxedCall> UnboxedCall::For(const gw_op& op) {
  const std::vector<c10::Argument>& returns = op.handle.schema().returns();
  if (op.flags != 0 || op.guard.before != nullptr || op.guard.after != nullptr ||
      returns.size() != 1 || returns[0].real_type()->kind() != c10::TypeKind::TensorType) {
    return nullptr;
  }
  for (const auto candidate : {CallIfFits<1>, CallIfFits<2>, CallIfFits<2, c10::Scalar>}) {
    if (std::unique_ptr<UnboxedCall> call = candidate(op)) return call;
  }
  return nullptr;
}

}  // namespace gangway::pytorch
