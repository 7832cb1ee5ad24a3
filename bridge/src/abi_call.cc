#include "abi_call.h"

namespace gangway::internal {
namespace {

size_t CountItems(const Value& value) {
  const auto* list = value.As<Value::List>();
  if (list == nullptr) return 0;
  size_t count = list->size();
  for (const Value& item : *list) count += CountItems(item);
  return count;
}

gw_value Text(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
  return {GW_VALUE_STRING, {.string = {text.data(), text.size()}}};
}

}  // namespace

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

AbiCall::AbiCall(const gw_op* op, absl::Span<const Value> args, absl::Span<const Attr> attrs,
                 const gw_thread_state* thread_state)
    : num_used_(args.size() + attrs.size()), names_(args.size(), nullptr) {
  size_t total = num_used_;
  for (const Value& arg : args) total += CountItems(arg);
  for (const Attr& attr : attrs) total += CountItems(attr.value);
  values_.resize(total);
  gw_value* next = values_.data();
  for (const Value& arg : args) Write(arg, *next++);
  for (const Attr& attr : attrs) {
    Write(attr.value, *next++);
    names_.push_back(attr.name.c_str());
  }
  call_ = {.struct_size = sizeof(call_),
           .op = op,
           .args = values_.data(),
           .names = names_.data(),
           .num_args = names_.size(),
           .thread_state = thread_state,
           .wrote_nothing = &wrote_nothing_};
}

void AbiCall::Write(const Value& value, gw_value& to) {
  if (value.As<TensorHandle>() != nullptr) {
    to.kind = GW_VALUE_TENSOR;
    tensors_.push_back(&to);
  } else if (const auto* list = value.As<Value::List>()) {
    gw_value* item = values_.data() + num_used_;
    num_used_ += list->size();
    to = {GW_VALUE_LIST, {.list = {item, list->size()}}};
    for (const Value& each : *list) Write(each, *item++);
  } else {
    to = ToAbiScalar(value);
  }
}

void AbiCall::SetTensor(size_t index, const AnyTensor& tensor, gw_handle* handle) {
  const std::optional<DLDataType> dense = ToDLPack(tensor.dtype());
  const uint32_t other = tensor.dtype() == DType::kString ? GW_FORM_STRINGS : GW_FORM_OPAQUE;
  tensors_[index]->as.tensor = {handle, dense ? uint32_t{GW_FORM_DENSE} : other,
                                dense.value_or(DLDataType{}),
                                static_cast<int32_t>(tensor.shape().size())};
}

const gw_call* AbiCall::On(Device device, void* stream) {
  call_.device = ToDLDevice(device);
  call_.stream = stream;
  return &call_;
}

AbiResults::AbiResults(Values& values)
    : gw_result_sink{[](gw_result_sink* sink, const gw_value* results, size_t count) {
        auto& self = *static_cast<AbiResults*>(sink);
        self.values_.reserve(count);
        for (size_t i = 0; i < count; ++i) self.Read(results[i], self.values_.emplace_back());
      }},
      values_(values) {}

void AbiResults::Read(const gw_value& from, Value& to) {
  if (from.kind != GW_VALUE_TENSOR) return ReadOther(from, to);
  tensors.push_back({&to, from.as.tensor.handle});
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
      status_.Update(absl::InternalError(
          absl::StrCat("its plugin returned a value of unknown kind ", from.kind)));
  }
}

size_t AbiResults::size_bytes() const {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.value->size_bytes();
  return bytes;
}

absl::Status AbiResults::Take(Plugin& plugin) {
  for (Tensor& tensor : tensors) {
    absl::StatusOr<Ref<LegacyValue>> taken = LegacyValue::Take(plugin, tensor.handle);
    status_.Update(taken.status());
    if (taken.ok()) tensor.value = *std::move(taken);
  }
  return status_;
}

}  // namespace gangway::internal
