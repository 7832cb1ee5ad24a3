#include "shown_values.h"

#include <exception>
#include <optional>

#include "bridge/plugins/torch/carrier.h"
#include "bridge/plugins/torch/op.h"
#include "bridge/plugins/torch/storage.h"
#include "bridge/plugins/torch/tensors.h"
#include "bridge/plugins/torch/types.h"

namespace gangway::pytorch {
namespace {

using c10::TypeKind;

// The type inside any optionals and lists.
TypeKind ItemKind(const c10::Argument& parameter) {
  const c10::Type* type = parameter.real_type().get();
  while (type->kind() == TypeKind::OptionalType || type->kind() == TypeKind::ListType) {
    type = type->containedTypes()[0].get();
  }
  return type->kind();
}

bool IsUndefined(const c10::IValue& value) {
  return value.isNone() || (value.isTensor() && !value.toTensor().defined());
}

bool HasCopyOnWriteStorage(const at::Tensor& tensor) {
  return tensor.has_storage() && IsCopyOnWrite(tensor.storage());
}

// Later versions of PyTorch have no named tensors.
bool HasNames(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

// The plugin takes a dense tensor for its whole storage.
at::Tensor TensorOn(const c10::Storage& storage) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::computeDispatchKey(c10::kByte, c10::kStrided, storage.device()),
      caffe2::TypeMeta::Make<uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(storage.nbytes())});
  return tensor;
}

// The Python number that PyTorch made a tensor of, if it is one and Gangway has a value for it.
std::optional<c10::Scalar> NumberIn(const at::Tensor& tensor) {
  if (!tensor.unsafeGetTensorImpl()->is_wrapped_number() || !tensor.is_cpu() ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    return std::nullopt;
  }
  switch (tensor.scalar_type()) {
    case c10::kBool:
      return *tensor.const_data_ptr<bool>();
    case c10::kLong:
      return *tensor.const_data_ptr<int64_t>();
    case c10::kDouble:
      return *tensor.const_data_ptr<double>();
    case c10::kComplexDouble:
      return *tensor.const_data_ptr<c10::complex<double>>();
    default:
      return std::nullopt;
  }
}

// A dtype or a quantisation scheme, which on the stack is an integer.
c10::IValue EnumNamed(std::string_view name, TypeKind kind) {
  if (kind == TypeKind::ScalarTypeType) {
    if (const std::optional<c10::ScalarType> dtype = DtypeNamed(name)) return *dtype;
  } else {
    for (int i = 0; i < c10::COMPILE_TIME_NUM_QSCHEMES; ++i) {
      if (toString(static_cast<c10::QScheme>(i)) == name) return static_cast<c10::QScheme>(i);
    }
  }
  TORCH_CHECK(false, "an op returned ", name, ", which PyTorch does not have");
}

// Whether leaving the argument out would mean the same.
bool IsDefault(const c10::IValue& argument, const c10::Argument& parameter) {
  const std::optional<c10::IValue>& otherwise = parameter.default_value();
  if (!otherwise) return false;
  if (otherwise->isNone()) return IsUndefined(argument);
  if (otherwise->isInt()) return argument.isInt() && argument.toInt() == otherwise->toInt();
  return otherwise->isBool() && argument.isBool() && argument.toBool() == otherwise->toBool();
}

// To Gangway copy-on-write memory is read-only. PyTorch's user expects a write to copy it.
[[gnu::noinline]] void Unshare(gw_interceptor& runtime, const at::Tensor& tensor) {
  struct Write {
    const c10::Storage& storage;
    std::exception_ptr thrown;
  } write = {tensor.storage()};
  const auto run = [](void* context) {
    try {
      static_cast<Write*>(context)->storage.mutable_data();
    } catch (const std::exception&) {
      static_cast<Write*>(context)->thrown = std::current_exception();
    }
  };
  runtime.run_as_writer(&runtime, run, &write);
  if (write.thrown) std::rethrow_exception(write.thrown);
}

// One in memory that the call has allocated gets PyTorch's own storage of that memory.
at::Tensor ResultTensor(gw_handle* handle, gw_interceptor& runtime, gw_call_memory* memory,
                        bool wrapper) {
  // Autograd is about to mark it, and nobody else's tensor is to have that mark.
  at::Tensor tensor = wrapper ? *FromHandle(handle) : Alias(*FromHandle(handle));
  if (memory == nullptr || !tensor.has_storage() || HasCopyOnWriteStorage(tensor)) return tensor;
  if (gw_handle* own = runtime.storage_at(memory, tensor.storage().data())) {
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(FromHandle(own)->storage());
  }
  return tensor;
}

bool CanCross(const c10::IValue& argument, const c10::Argument& parameter) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (tensor.defined()) return !HasNames(tensor);
    return parameter.type()->kind() != TypeKind::TensorType &&
           *parameter.type() != *c10::ListType::ofTensors();
  }
  if (argument.isList()) {
    return std::ranges::all_of(argument.toListRef(),
                               [&](const c10::IValue& item) { return CanCross(item, parameter); });
  }
  return argument.isNone() || argument.isInt() || argument.isDouble() || argument.isBool() ||
         argument.isComplexDouble() || argument.isString() || argument.isDevice() ||
         argument.isGenerator() || argument.isStream() || argument.isStorage();
}

}  // namespace

bool CanCross(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!CanCross(arguments[i], schema.arguments()[i])) return false;
  }
  return true;
}

ShownValues::ShownValues(const std::vector<c10::Argument>& parameters,
                         c10::ArrayRef<c10::IValue> given, gw_interceptor* runtime)
    : runtime_(runtime) {
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::Argument& parameter = parameters[i];
    // Gangway has those ready.
    if (parameter.kwarg_only() && IsDefault(given[i], parameter)) continue;
    values_.push_back(Convert(given[i], parameter));
    names_.push_back(parameter.kwarg_only() ? parameter.name().c_str() : nullptr);
  }
}

gw_value ShownValues::Convert(const c10::IValue& argument, const c10::Argument& parameter) {
  if (IsUndefined(argument)) return {};
  if (argument.isTensor()) return ConvertTensor(argument.toTensor(), parameter);
  if (argument.isGenerator() || argument.isStream())
    return ConvertTensor(tensors_.emplace_front(CarrierOf(argument)), parameter);
  if (argument.isStorage())
    return ConvertTensor(tensors_.emplace_front(TensorOn(argument.toStorage())), parameter);
  if (argument.isList()) {
    std::vector<gw_value>& list = lists_.emplace_front();
    list.reserve(argument.toListRef().size());
    for (const c10::IValue& item : argument.toListRef()) list.push_back(Convert(item, parameter));
    return {GW_VALUE_LIST, {.list = {list.data(), list.size()}}};
  }
  if (argument.isString()) return TextValue(argument.toStringView());
  if (argument.isDevice()) {
    const c10::Device device = argument.toDevice();
    if (!device.is_cpu() && !IsOwn(device) && !(device.is_cuda() && device.has_index()))
      return TextValue(texts_.emplace_front(device.str()));
    return {GW_VALUE_DEVICE, {.device = ToDlpack(device)}};
  }
  if (!CanCross(argument, parameter)) return TextValue(texts_.emplace_front(argument.tagKind()));
  switch (argument.isInt() ? ItemKind(parameter) : TypeKind::NumberType) {  // An enum is one.
    case TypeKind::ScalarTypeType:
      return DtypeValue(argument.toScalarType());
    case TypeKind::LayoutType:
      return TextValue(kLayoutNames[argument.toInt() % std::size(kLayoutNames)]);
    case TypeKind::MemoryFormatType:
      return TextValue(kMemoryFormatNames[argument.toInt() % std::size(kMemoryFormatNames)]);
    default:
      return NumberValue(argument.toScalar());
  }
}

gw_value ShownValues::ConvertTensor(const at::Tensor& tensor, const c10::Argument& parameter) {
  if (IsWritten(parameter)) {
    if (runtime_ != nullptr && HasCopyOnWriteStorage(tensor)) Unshare(*runtime_, tensor);
  } else if (const std::optional<c10::Scalar> number = NumberIn(tensor)) {
    return NumberValue(*number);
  }
  DLTensor& described = described_.emplace_back(DLTensor{.device = ToDlpack(tensor.device())});
  if (const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
      runtime_ == nullptr && HasConcreteShape(tensor)) {
    described.ndim = static_cast<int32_t>(impl.sizes_default().size());
    described.shape = const_cast<int64_t*>(impl.sizes_default().data());
    if (OpaqueKind(tensor) == nullptr) {
      described.dtype = *ToDlpack(tensor.scalar_type());
      described.strides = const_cast<int64_t*>(impl.strides_default().data());
    }
  }
  return {GW_VALUE_TENSOR, {.tensor = {ToHandle(const_cast<at::Tensor*>(&tensor))}}};
}

c10::IValue FromResult(const gw_value& result, const c10::TypePtr& type, gw_interceptor& runtime,
                       gw_call_memory* memory, bool wrappers) {
  const auto& as = result.as;
  switch (result.kind) {
    case GW_VALUE_TENSOR:
      return ResultTensor(as.tensor.handle, runtime, memory, wrappers);
    case GW_VALUE_LIST: {
      const c10::TypePtr item_type = type->containedType(0);
      c10::impl::GenericList list(item_type);
      for (const gw_value& item : std::span(as.list.items, as.list.size))
        list.push_back(FromResult(item, item_type, runtime, memory, wrappers));
      return list;
    }
    case GW_VALUE_BOOL:
      return as.integer != 0;
    case GW_VALUE_INT:
      return as.integer;
    case GW_VALUE_FLOAT:
      return as.real;
    case GW_VALUE_COMPLEX:
      return c10::complex<double>(as.complex_parts[0], as.complex_parts[1]);
    case GW_VALUE_DTYPE:
      return ToTorch(as.dtype);
    case GW_VALUE_STRING: {
      const std::string text(as.string.data, as.string.size);
      const TypeKind kind = type->kind();
      const bool is_enum = kind == TypeKind::ScalarTypeType || kind == TypeKind::QSchemeType;
      return is_enum ? EnumNamed(text, kind) : c10::IValue(text);
    }
    default:
      return type->kind() == TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
  }
}

}  // namespace gangway::pytorch
