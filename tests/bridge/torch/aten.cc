#include "tests/bridge/torch/aten.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"

// From ATen/autocast_mode.h, which includes the declaration of every op.
namespace at::autocast {
TORCH_API void set_autocast_enabled(c10::DeviceType device_type, bool enabled);
}

namespace gangway::test {
namespace {

using DTypePair = std::pair<DType, c10::ScalarType>;
constexpr DTypePair kDTypePairs[] = {
    {DType::kBool, c10::kBool},
    {DType::kInt8, c10::kChar},
    {DType::kInt16, c10::kShort},
    {DType::kInt32, c10::kInt},
    {DType::kInt64, c10::kLong},
    {DType::kUInt8, c10::kByte},
    {DType::kBFloat16, c10::kBFloat16},
    {DType::kFloat16, c10::kHalf},
    {DType::kFloat32, c10::kFloat},
    {DType::kFloat64, c10::kDouble},
    {DType::kComplex64, c10::kComplexFloat},
    {DType::kComplex128, c10::kComplexDouble},
};

c10::ScalarType ToAten(DType dtype) {
  const DTypePair* found = std::ranges::find(kDTypePairs, dtype, &DTypePair::first);
  TORCH_CHECK(found != std::end(kDTypePairs), "add ", Name(dtype), " to kDTypePairs");
  return found->second;
}

at::Tensor& Real(const std::shared_ptr<void>& tensor) {
  return *static_cast<at::Tensor*>(tensor.get());
}

c10::IValue ToIValue(const Value& value, c10::TypePtr type) {
  if (value.As<Value::None>() != nullptr) return {};
  if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0);
  if (const auto* handle = value.As<TensorHandle>()) {
    const std::unique_ptr<at::Tensor> tensor(
        static_cast<at::Tensor*>(handle->Await<Aten>().value().NewHandle()));
    return *tensor;
  }
  if (const auto* items = value.As<Value::List>()) {
    c10::impl::GenericList list(type->containedType(0));
    for (const Value& item : *items) list.push_back(ToIValue(item, type->containedType(0)));
    return list;
  }
  if (const auto* text = value.As<std::string>()) return *text;
  if (const auto* dtype = value.As<DType>()) return ToAten(*dtype);
  c10::Scalar number;
  if (const auto* flag = value.As<bool>()) number = *flag;
  if (const auto* integer = value.As<int64_t>()) number = *integer;
  if (const auto* real = value.As<double>()) number = *real;
  if (type->kind() != c10::TypeKind::TensorType) return number;
  at::Tensor wrapped = at::detail::scalar_tensor_static(number, number.type(), c10::kCPU);
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

void CollectTensors(c10::IValue value, std::vector<Aten>& tensors) {
  if (value.isTensor()) {
    tensors.push_back(Aten::Behind(&value.toTensor()));
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) CollectTensors(item, tensors);
  }
}

}  // namespace

Aten Aten::CopyOf(const DenseHostTensor& tensor) {
  at::Tensor copy = at::empty({tensor.shape().data(), tensor.shape().size()},
                              at::TensorOptions(ToAten(tensor.dtype())));
  tensor.CopyTo(copy.mutable_data_ptr());
  return Behind(&copy);
}

Aten Aten::Behind(void* handle) {
  return Aten(std::make_shared<at::Tensor>(*static_cast<at::Tensor*>(handle)));
}

void* Aten::NewHandle() const { return new at::Tensor(Real(tensor_)); }

DType Aten::dtype() const {
  const DTypePair* found =
      std::ranges::find(kDTypePairs, Real(tensor_).scalar_type(), &DTypePair::second);
  return found != std::end(kDTypePairs) ? found->first : DType::kOpaque;
}

Dims Aten::shape() const { return {Real(tensor_).sizes().data(), Real(tensor_).sizes().size()}; }
Dims Aten::strides() const { return {Real(tensor_).strides().data(), shape().size()}; }
int64_t Aten::storage_offset() const { return Real(tensor_).storage_offset(); }
const void* Aten::data() const { return Real(tensor_).const_data_ptr(); }
const void* Aten::storage() const { return Real(tensor_).storage().unsafeGetStorageImpl(); }
size_t Aten::storage_bytes() const { return Real(tensor_).storage().nbytes(); }
size_t Aten::use_count() const { return Real(tensor_).use_count(); }
int64_t Aten::version() const { return Real(tensor_)._version(); }
bool Aten::is_lazy() const { return Real(tensor_).is_conj() || Real(tensor_).is_neg(); }
bool Aten::is_inference() const { return Real(tensor_).is_inference(); }
void Aten::RequireGrad() const { Real(tensor_).set_requires_grad(true); }

DenseHostTensor Aten::ToHost() const {
  const at::Tensor compact = Real(tensor_).clone(c10::MemoryFormat::Contiguous);
  return DenseHostTensor::FromBytes(dtype(), shape(), compact.const_data_ptr(), compact.nbytes())
      .value();
}

absl::StatusOr<std::vector<Aten>> Plain(std::string_view op, absl::Span<const Value> args,
                                        absl::Span<const Attr> attrs) {
  const size_t dot = op.find('.');
  const std::string name(op.substr(0, dot));
  const std::string overload(dot != std::string_view::npos ? op.substr(dot + 1) : "");
  const c10::OperatorHandle handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  c10::Stack stack;
  for (const c10::Argument& parameter : handle.schema().arguments()) {
    const Attr* named = std::ranges::find(attrs, parameter.name(), &Attr::name);
    if (stack.size() < args.size()) {
      stack.push_back(ToIValue(args[stack.size()], parameter.type()));
    } else if (named != attrs.end()) {
      stack.push_back(ToIValue(named->value, parameter.type()));
    } else {
      stack.push_back(parameter.default_value().value());
    }
  }
  try {
    handle.callBoxed(stack);
  } catch (const c10::Error& error) {
    return absl::InvalidArgumentError(error.what_without_backtrace());
  }
  std::vector<Aten> tensors;
  for (c10::IValue& result : stack) CollectTensors(std::move(result), tensors);
  return tensors;
}

Aten CumulativeSum(Runtime& runtime, const Aten& tensor) {
  const std::unique_ptr<at::Tensor> owned(static_cast<at::Tensor*>(tensor.NewHandle()));
  const at::Tensor& yours = *owned;

  const TensorHandle x = runtime.Adopt("torch", new at::Tensor(yours)).value();
  const TensorHandle y = runtime.Execute("aten::cumsum", {x, 0})[0];
  const AnyTensor result = runtime.Get(y, "torch").value();
  at::Tensor back = *static_cast<at::Tensor*>(result.As<LegacyTensor>()->Borrow().value());
  return Aten::Behind(&back);
}

void SeedAten(uint64_t seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(seed);
}

void SetDefaultDtype(DType dtype) {
  c10::set_default_dtype(caffe2::TypeMeta::fromScalarType(ToAten(dtype)));
}

void InMode(AtenMode mode, const std::function<void()>& body) {
  const c10::InferenceMode inference(mode == AtenMode::kInference);
  const c10::AutoGradMode grad(mode == AtenMode::kAutocastToBFloat16);
  at::autocast::set_autocast_enabled(c10::kCPU, mode == AtenMode::kAutocastToBFloat16);
  const absl::Cleanup restore = [] { at::autocast::set_autocast_enabled(c10::kCPU, false); };
  body();
}

}  // namespace gangway::test
