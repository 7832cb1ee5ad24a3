#include "values.h"

#include <optional>
#include <string>

#include "bridge/internal/front_end.h"
#include "bridge/plugins/torch/carrier.h"
#include "bridge/plugins/torch/schema.h"
#include "bridge/plugins/torch/storage.h"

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

// A dtype that Gangway lacks, or packs where PyTorch does not, goes by PyTorch's name for it.
Value ToDtype(c10::ScalarType type) {
  std::string name(c10::getDtypeNames(type).first);
  for (const DType dtype : AllDTypes()) {
    if (Name(dtype) == name && BitWidth(dtype) >= 8) return dtype;
  }
  return name;
}

Value ToDevice(c10::Device device) {
  if (device.is_cpu()) return Device::Cpu();
  if (device.is_cuda() && device.has_index()) return Device::Gpu(device.index());
  return device.str();
}

const char* LayoutName(c10::Layout layout) {
  constexpr std::pair<c10::Layout, const char*> kNames[] = {
      {c10::kSparse, "sparse_coo"},    {c10::kSparseCsr, "sparse_csr"},
      {c10::kSparseCsc, "sparse_csc"}, {c10::kSparseBsr, "sparse_bsr"},
      {c10::kSparseBsc, "sparse_bsc"}, {c10::kMkldnn, "mkldnn"},
      {c10::kJagged, "jagged"}};
  for (const auto& [named, name] : kNames) {
    if (named == layout) return name;
  }
  return "strided";
}

const char* MemoryFormatName(c10::MemoryFormat format) {
  if (format == c10::MemoryFormat::ChannelsLast) return "channels_last";
  if (format == c10::MemoryFormat::ChannelsLast3d) return "channels_last_3d";
  return format == c10::MemoryFormat::Preserve ? "preserve_format" : "contiguous_format";
}

// The Python number that PyTorch made a tensor of, if it is one and Gangway has a value for it.
std::optional<Value> NumberIn(const at::Tensor& tensor) {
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
      return std::complex<double>(*tensor.const_data_ptr<c10::complex<double>>());
    default:
      return std::nullopt;
  }
}

// The member of one of PyTorch's enums that has this name.
template <typename Enum, typename NameOf>
Enum Named(std::string_view name, Enum end, NameOf name_of) {
  for (int i = 0; i < static_cast<int>(end); ++i) {
    if (name_of(static_cast<Enum>(i)) == name) return static_cast<Enum>(i);
  }
  TORCH_CHECK(false, "an op returned ", name, ", which PyTorch does not have");
}

c10::ScalarType ScalarTypeNamed(std::string_view name) {
  return Named(name, c10::ScalarType::Undefined,
               [](c10::ScalarType type) { return std::string(c10::getDtypeNames(type).first); });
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

bool IsDefault(const c10::IValue& argument, const c10::Argument& parameter) {
  const std::optional<c10::IValue>& otherwise = parameter.default_value();
  if (!otherwise) return false;
  if (otherwise->isNone()) return IsUndefined(argument);
  if (otherwise->isInt()) return argument.isInt() && argument.toInt() == otherwise->toInt();
  return otherwise->isBool() && argument.isBool() && argument.toBool() == otherwise->toBool();
}

Value Crossing::ToValue(const c10::IValue& argument, const c10::Argument& parameter) const {
  if (IsUndefined(argument)) return {};
  if (argument.isTensor()) return ToTensor(argument.toTensor(), parameter);
  if (argument.isGenerator() || argument.isStream())
    return ToTensor(CarrierOf(argument), parameter);
  if (argument.isStorage()) return ToTensor(TensorOn(argument.toStorage()), parameter);
  if (argument.isList()) {
    Value::List list;
    list.reserve(argument.toListRef().size());
    for (const c10::IValue& item : argument.toListRef()) list.push_back(ToValue(item, parameter));
    return list;
  }
  if (argument.isBool()) return argument.toBool();
  if (argument.isDouble()) return argument.toDouble();
  if (argument.isComplexDouble()) return std::complex<double>(argument.toComplexDouble());
  if (argument.isString()) return argument.toStringView();
  if (argument.isDevice()) return ToDevice(argument.toDevice());
  switch (ItemKind(parameter)) {  // On the stack, an enum is an integer.
    case TypeKind::ScalarTypeType:
      return ToDtype(argument.toScalarType());
    case TypeKind::LayoutType:
      return LayoutName(argument.toLayout());
    case TypeKind::MemoryFormatType:
      return MemoryFormatName(argument.toMemoryFormat());
    default:
      return argument.toInt();
  }
}

Value Crossing::ToTensor(const at::Tensor& tensor, const c10::Argument& parameter) const {
  if (IsWritten(parameter)) {
    // To Gangway such memory is read-only. PyTorch's user expects a write to copy it.
    if (HasCopyOnWriteStorage(tensor))
      FrontEnd(interception_.runtime()).RunAsWriter([&] { tensor.storage().mutable_data(); });
  } else if (std::optional<Value> number = NumberIn(tensor)) {
    return *std::move(number);
  }
  return Adopt(interception_, tensor);
}

c10::IValue Crossing::FromValue(const Value& result, const c10::TypePtr& type) const {
  if (const auto* tensor = result.As<TensorHandle>()) return FromTensor(*tensor);
  if (const auto* items = result.As<Value::List>()) {
    const c10::TypePtr item_type = type->containedType(0);
    c10::impl::GenericList list(item_type);
    for (const Value& item : *items) list.push_back(FromValue(item, item_type));
    return list;
  }
  if (const auto* truth = result.As<bool>()) return *truth;
  if (const auto* number = result.As<int64_t>()) return *number;
  if (const auto* number = result.As<double>()) return *number;
  if (const auto* number = result.As<std::complex<double>>()) return c10::complex<double>(*number);
  if (const auto* dtype = result.As<DType>()) return ScalarTypeNamed(Name(*dtype));
  if (const auto* text = result.As<std::string>()) {
    if (type->kind() == TypeKind::ScalarTypeType) return ScalarTypeNamed(*text);
    if (type->kind() != TypeKind::QSchemeType) return *text;
    return Named(*text, c10::QScheme::COMPILE_TIME_NUM_QSCHEMES,
                 [](c10::QScheme scheme) { return toString(scheme); });
  }
  return type->kind() == TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
}

at::Tensor Crossing::FromTensor(const TensorHandle& handle) const {
  const AnyTensor result = interception_.OrThrow(interception_.runtime().Get(handle, kTorchType));
  const Device device = result.device();
  const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(device.ordinal()));
  const CallOptions options =
      device.is_gpu() ? InterceptedOn(interception_, gpu) : CallOptions{.intercepted = true};
  at::Tensor tensor =
      *static_cast<at::Tensor*>(interception_.OrThrow(result.As<LegacyTensor>()->Borrow(options)));
  if (allocator_ != nullptr && tensor.has_storage() && !HasCopyOnWriteStorage(tensor)) {
    if (c10::Storage own = allocator_->StorageAt(tensor.storage().data()))
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(own));
  }
  return tensor;
}

}  // namespace gangway::pytorch
