#include "abi_call.h"

namespace gangway::internal {
namespace {

gw_value Text(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
  return {GW_VALUE_STRING, {.string = {text.data(), text.size()}}};
}

// Borrows a string.
gw_value ToAbiScalar(const Value& value) {
  if (const auto* integer = value.As<int64_t>()) return {GW_VALUE_INT, {.integer = *integer}};
  if (const auto* flag = value.As<bool>()) return {GW_VALUE_BOOL, {.integer = *flag ? 1 : 0}};
  if (const auto* real = value.As<double>()) return {GW_VALUE_FLOAT, {.real = *real}};
  if (const auto* complex = value.As<std::complex<double>>())
    return {GW_VALUE_COMPLEX, {.complex_parts = {complex->real(), complex->imag()}}};
  if (const auto* text = value.As<std::string>()) return Text(*text);
  if (const auto* dtype = value.As<DType>()) {
    const std::optional<DLDataType> dense = ToDLPack(*dtype);
    return dense ? gw_value{GW_VALUE_DTYPE, {.dtype = *dense}} : Text(Name(*dtype));
  }
  if (const auto* device = value.As<Device>())
    return {GW_VALUE_DEVICE, {.device = ToDLDevice(*device)}};
  return {};
}

}  // namespace

AbiCall::AbiCall(const gw_op* op, absl::Span<const Value> args, absl::Span<const Attr> attrs,
                 Device device)
    : gw_call{.struct_size = sizeof(gw_call),
              .op = op,
              .args = nullptr,
              .names = nullptr,
              .num_args = args.size() + attrs.size(),
              .device = ToDLDevice(device)} {
  values_.resize_for_overwrite(num_args);
  names_.resize_for_overwrite(num_args);
  this->args = values_.data();
  names = names_.data();
  gw_value* value = values_.data();
  const char** name = names_.data();
  for (const Value& arg : args) {
    Write(arg, *value++);
    *name++ = nullptr;
  }
  for (const Attr& attr : attrs) {
    Write(attr.value, *value++);
    *name++ = attr.name.c_str();
  }
}

void AbiCall::Write(const Value& value, gw_value& to) {
  if (value.As<TensorHandle>() == nullptr) return WriteOther(value, to);
  to.kind = GW_VALUE_TENSOR;
  to.as.tensor = {};
  tensors_.push_back(&to);
}

[[gnu::noinline]] void AbiCall::WriteOther(const Value& value, gw_value& to) {
  const auto* list = value.As<Value::List>();
  if (list == nullptr) return void(to = ToAbiScalar(value));
  const bool fits = list->size() <= few_items_.size() - num_items_;
  gw_value* item = fits ? few_items_.data() + std::exchange(num_items_, num_items_ + list->size())
                        : many_items_.emplace_front(list->size()).data();
  to = {GW_VALUE_LIST, {.list = {item, list->size()}}};
  for (const Value& each : *list) Write(each, *item++);
}

void AbiCall::DescribeTensor(size_t index, const AnyTensor& tensor) {
  const std::optional<DLDataType> dense = ToDLPack(tensor.dtype());
  const uint32_t other = tensor.dtype() == DType::kString ? GW_FORM_STRINGS : GW_FORM_OPAQUE;
  auto& described = tensors_[index]->as.tensor;
  described.form = dense ? uint32_t{GW_FORM_DENSE} : other;
  described.dtype = dense.value_or(DLDataType{});
  described.rank = static_cast<int32_t>(tensor.shape().size());
}

AbiResults::AbiResults(Values& values) : gw_result_sink{&Set}, values_(values) {}

[[gnu::flatten]] void AbiResults::Set(gw_result_sink* sink, const gw_value* results, size_t count) {
  auto& self = *static_cast<AbiResults*>(sink);
  if (count > 1) [[unlikely]] {
    self.Reserve(count);
  }
  for (size_t i = 0; i < count; ++i) self.Read(results[i], self.values_.emplace_back());
}

void AbiResults::Read(const gw_value& from, Value& to) {
  if (from.kind != GW_VALUE_TENSOR && from.kind != GW_VALUE_ARGUMENT) return ReadOther(from, to);
  tensors.push_back({&to, from.as.tensor.handle, from.kind == GW_VALUE_ARGUMENT});
}

[[gnu::noinline]] void AbiResults::ReadOther(const gw_value& from, Value& to) {
  const auto store = [&](const auto& known) {
    if (known.ok()) to = *known;
    status_.Update(known.status());
  };
  switch (from.kind) {
    case GW_VALUE_NONE:
      break;
    case GW_VALUE_BOOL:
      to = from.as.integer != 0;
      break;
    case GW_VALUE_INT:
      to = from.as.integer;
      break;
    case GW_VALUE_FLOAT:
      to = from.as.real;
      break;
    case GW_VALUE_COMPLEX:
      to = std::complex(from.as.complex_parts[0], from.as.complex_parts[1]);
      break;
    case GW_VALUE_STRING:
      to = std::string_view(from.as.string.data, from.as.string.size);
      break;
    case GW_VALUE_DTYPE:
      store(FromDLDataType(from.as.dtype));
      break;
    case GW_VALUE_DEVICE:
      store(FromDLDevice(from.as.device));
      break;
    case GW_VALUE_LIST:
      to = Value::List(from.as.list.size);
      for (size_t i = 0; i < from.as.list.size; ++i)
        Read(from.as.list.items[i], (*to.As<Value::List>())[i]);
      break;
    default:
      status_.Update(
          absl::InternalError(Cat("its plugin returned a value of unknown kind ", from.kind)));
  }
}

absl::Status AbiResults::Take(Plugin& plugin, const LoadedPlugin* loaded) {
  for (Tensor& tensor : tensors) {
    if (tensor.is_argument) continue;
    absl::StatusOr<Ref<LegacyValue>> taken =
        LegacyValue::Take(loaded != nullptr ? loaded->Share() : plugin, tensor.handle);
    if (!taken.ok()) [[unlikely]] {
      status_.Update(taken.status());
      continue;
    }
    tensor.value = *std::move(taken);
    size_bytes_ += tensor.value->size_bytes();
  }
  return status_;
}

}  // namespace gangway::internal
