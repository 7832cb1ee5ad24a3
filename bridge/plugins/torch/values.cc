// Arguments and results, between the ABI's values and the dispatcher's.
#include <c10/core/GradMode.h>

#include <forward_list>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "carrier.h"
#include "error.h"
#include "op.h"
#include "storage.h"
#include "tensors.h"
#include "types.h"

namespace gangway::pytorch {
namespace {

// ---- Arguments ----------------------------------------------------------------------------------

std::string_view StringOf(const gw_value& value) {
  return {value.as.string.data, value.as.string.size};
}

std::optional<c10::Scalar> ScalarOf(const gw_value& value) {
  switch (value.kind) {
    case GW_VALUE_BOOL:
      return value.as.integer != 0;
    case GW_VALUE_INT:
      return value.as.integer;
    case GW_VALUE_FLOAT:
      return value.as.real;
    case GW_VALUE_COMPLEX:
      return c10::complex<double>(value.as.complex_parts[0], value.as.complex_parts[1]);
    default:
      return std::nullopt;
  }
}

std::string DescribeValue(const gw_value& value) {
  constexpr const char* kKinds[] = {
      "none",     "a tensor", "a bool",   "an integer", "a float", "a complex number",
      "a string", "a dtype",  "a device", "a list"};
  if (value.kind == GW_VALUE_STRING) return c10::str('"', StringOf(value), '"');
  return value.kind < std::size(kKinds) ? kKinds[value.kind] : "of an unknown kind";
}

// Converts the argument for one parameter.
class ArgumentReader {
 public:
  ArgumentReader(const Gpus& gpus, const Parameter& parameter, bool& all_ordinary)
      : gpus_(gpus), parameter_(parameter), all_ordinary_(all_ordinary) {}

  c10::IValue Read(const gw_value& value) const {
    if (value.kind == GW_VALUE_NONE && parameter_.optional) return {};
    return parameter_.item_type ? ReadList(value) : ReadItem(value);
  }

 private:
  template <typename... Parts>
  [[noreturn, gnu::noinline]] void Reject(gw_code code, const Parts&... cause) const {
    Fail(code, "argument '", parameter_.schema->name(), "' ", cause...);
  }

  [[noreturn, gnu::noinline]] void Expected(std::string_view wanted, const gw_value& value) const {
    Reject(GW_INVALID_ARGUMENT, "needs ", wanted, ", but was given ", DescribeValue(value));
  }

  [[gnu::noinline]] c10::IValue ReadList(const gw_value& value) const {
    c10::impl::GenericList list(parameter_.item_type);
    if (value.kind == GW_VALUE_LIST) {
      list.reserve(value.as.list.size);
      for (const gw_value& item : std::span(value.as.list.items, value.as.list.size)) {
        const bool absent = item.kind == GW_VALUE_NONE && parameter_.optional_items;
        list.push_back(absent ? c10::IValue() : ReadItem(item));
      }
    } else if (const std::optional<int32_t> size = parameter_.schema->N()) {
      list.resize(*size, ReadItem(value));  // One value stands for all of an int[2].
    } else {
      Expected("a list", value);
    }
    return list;
  }

  c10::IValue ReadItem(const gw_value& value) const {
    return parameter_.kind == Kind::kTensor ? ReadTensor(value) : ReadOther(value);
  }

  [[gnu::noinline]] c10::IValue ReadOther(const gw_value& value) const {
    switch (parameter_.kind) {
      case Kind::kInt:
        if (value.kind != GW_VALUE_INT) Expected("an integer", value);
        return value.as.integer;
      case Kind::kFloat:
        if (value.kind == GW_VALUE_INT) return static_cast<double>(value.as.integer);
        if (value.kind != GW_VALUE_FLOAT) Expected("a real number", value);
        return value.as.real;
      case Kind::kBool:
        if (value.kind != GW_VALUE_BOOL && value.kind != GW_VALUE_INT) Expected("a bool", value);
        return value.as.integer != 0;
      case Kind::kScalar:
        if (const std::optional<c10::Scalar> scalar = ScalarOf(value)) return *scalar;
        Expected("a number", value);
      case Kind::kString:
        if (value.kind != GW_VALUE_STRING) Expected("a string", value);
        return std::string(StringOf(value));
      case Kind::kDtype:
        return ReadDtype(value);
      case Kind::kDevice:
        return ReadDevice(value);
      case Kind::kLayout:
        return ReadChoice(kLayoutNames, value);
      case Kind::kMemoryFormat:
        return ReadChoice(kMemoryFormatNames, value);
      case Kind::kGenerator:
        return ReadCarried(value, &c10::IValue::isGenerator, "a generator in an opaque tensor");
      case Kind::kStream:
        return ReadCarried(value, &c10::IValue::isStream, "a stream in an opaque tensor");
      case Kind::kStorage:
        return ReadStorage(value);
      case Kind::kObject:
        return ReadObject(value);
      case Kind::kTensor:
      case Kind::kUnsupported:
        break;
    }
    Reject(GW_UNIMPLEMENTED, "has type ", parameter_.schema->real_type()->str(),
           ", which cannot cross the bridge. Leave it out, or use another overload.");
  }

  at::Tensor ReadTensor(const gw_value& value) const {
    if (value.kind == GW_VALUE_TENSOR) [[likely]] {
      const at::Tensor& tensor = *FromHandle(value.as.tensor.handle);
      const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
      if (IsOrdinary(impl) && !IsCopyOnWrite(impl.unsafe_storage())) return tensor;
      all_ordinary_ = false;
    }
    return CheckedTensor(value);
  }

  [[gnu::noinline]] at::Tensor CheckedTensor(const gw_value& value) const {
    if (value.kind != GW_VALUE_TENSOR) {
      const std::optional<c10::Scalar> scalar = ScalarOf(value);
      if (!scalar || parameter_.written) Expected("a tensor", value);
      return WrappedNumber(*scalar);
    }
    const at::Tensor& tensor = *FromHandle(value.as.tensor.handle);
    if (!tensor.defined()) Reject(GW_INVALID_ARGUMENT, "is an undefined tensor");
    if (!tensor.has_storage() && CarriedBy(tensor) != nullptr)
      Reject(GW_INVALID_ARGUMENT, "needs a tensor, but was given a generator, stream or object");
    if (tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr) RefuseAutograd(tensor);
    return tensor;
  }

  c10::IValue ReadCarried(const gw_value& value, bool (c10::IValue::*is_wanted)() const,
                          std::string_view wanted) const {
    if (value.kind != GW_VALUE_TENSOR) Expected(wanted, value);
    const c10::IValue* carried = CarriedBy(*FromHandle(value.as.tensor.handle));
    if (carried == nullptr || !(carried->*is_wanted)()) Expected(wanted, value);
    return *carried;
  }

  c10::IValue ReadObject(const gw_value& value) const {
    c10::TypePtr wanted = parameter_.schema->real_type();
    while (wanted->kind() != c10::TypeKind::ClassType) wanted = wanted->containedType(0);
    const std::string name = "a " + wanted->str();
    c10::IValue object = ReadCarried(value, &c10::IValue::isObject, name);
    if (!object.type()->isSubtypeOf(*wanted)) Expected(name, value);
    return object;
  }

  c10::Storage ReadStorage(const gw_value& value) const {
    if (value.kind != GW_VALUE_TENSOR || OpaqueKind(*FromHandle(value.as.tensor.handle)) != nullptr)
      Expected("a dense tensor, which stands for its storage", value);
    const c10::Storage& storage = FromHandle(value.as.tensor.handle)->storage();
    return IsPrivateReadOnly(storage) ? ShareCopyOnWrite(storage) : storage;
  }

  void RefuseAutograd(const at::Tensor& tensor) const {
    if (tensor.requires_grad() && c10::GradMode::is_enabled()) {
      Reject(GW_FAILED_PRECONDITION, "(", Describe(tensor),
             ") requires grad, but autograd does not cross the bridge. Detach it, or run under"
             " torch.no_grad() or inference mode.");
    }
    if (tensor._fw_grad(/*level=*/0).defined()) {
      Reject(GW_FAILED_PRECONDITION, "(", Describe(tensor),
             ") has a tangent, but autograd does not cross the bridge. Pass its primal.");
    }
  }

  c10::ScalarType ReadDtype(const gw_value& value) const {
    if (value.kind == GW_VALUE_DTYPE) return ToTorch(value.as.dtype);
    if (value.kind == GW_VALUE_STRING) {
      if (const std::optional<c10::ScalarType> dtype = DtypeNamed(StringOf(value))) return *dtype;
    }
    if (value.kind == GW_VALUE_INT && value.as.integer >= 0 &&
        value.as.integer < static_cast<int64_t>(c10::ScalarType::Undefined)) {
      return static_cast<c10::ScalarType>(value.as.integer);
    }
    Expected("a dtype", value);
  }

  c10::Device ReadDevice(const gw_value& value) const {
    if (value.kind != GW_VALUE_DEVICE && value.kind != GW_VALUE_STRING) Expected("a device", value);
    const c10::Device device = value.kind == GW_VALUE_DEVICE
                                   ? ToTorch(value.as.device)
                                   : c10::Device(std::string(StringOf(value)));
    gpus_.Check(device);
    return device.is_cpu() ? c10::Device(c10::kCPU) : device;
  }

  // On the stack an enum is an integer.
  int64_t ReadChoice(std::span<const std::string_view> names, const gw_value& value) const {
    for (int64_t i = 0; i < std::ssize(names); ++i) {
      if (value.kind == GW_VALUE_STRING && StringOf(value) == names[i]) return i;
      if (value.kind == GW_VALUE_INT && value.as.integer == i) return i;
    }
    std::string wanted = "one of";
    for (const std::string_view name : names) wanted += c10::str(" \"", name, '"');
    Expected(wanted, value);
  }

  const Gpus& gpus_;
  const Parameter& parameter_;
  bool& all_ordinary_;
};

// ---- Results ------------------------------------------------------------------------------------

// Converts results, and owns what the converted values point to.
class ResultWriter {
 public:
  gw_value Write(c10::IValue&& result, const c10::Argument& schema) {
    if (result.isTensor()) return WriteTensor(std::move(result).toTensor());
    switch (schema.real_type()->kind()) {
      case c10::TypeKind::ScalarTypeType:
        return DtypeValue(result.toScalarType());
      case c10::TypeKind::QSchemeType:
        return WriteString(toString(result.toQScheme()));
      default:
        return WriteValue(std::move(result));
    }
  }

  // Call it when the sink has taken the handles.
  void Disown() {
    for (std::unique_ptr<at::Tensor>& tensor : tensors_) std::ignore = tensor.release();
  }

 private:
  gw_value WriteString(std::string_view text) {
    const std::string& string = strings_.emplace_front(text);
    return {.kind = GW_VALUE_STRING, .as = {.string = {string.data(), string.size()}}};
  }

  gw_value WriteTensor(at::Tensor tensor) {
    if (!tensor.defined()) return {.kind = GW_VALUE_NONE};
    tensors_.push_back(OwnResult(std::move(tensor)));
    return {.kind = GW_VALUE_TENSOR, .as = {.tensor = {.handle = ToHandle(tensors_.back().get())}}};
  }

  gw_value WriteList(const c10::impl::GenericList& list) {
    std::vector<gw_value>& items = lists_.emplace_front();
    items.reserve(list.size());
    for (size_t i = 0; i < list.size(); ++i) items.push_back(WriteValue(list.extract(i)));
    return {.kind = GW_VALUE_LIST, .as = {.list = {items.data(), items.size()}}};
  }

  [[gnu::noinline]] gw_value WriteValue(c10::IValue value) {
    if (value.isNone()) return {.kind = GW_VALUE_NONE};
    if (value.isTensor()) return WriteTensor(std::move(value).toTensor());
    if (value.isList()) return WriteList(value.toList());
    if (value.isObject() || value.isGenerator() || value.isStream())
      return WriteTensor(CarrierOf(std::move(value)));
    if (value.isString()) return WriteString(value.toStringView());
    if (value.isBool()) return {.kind = GW_VALUE_BOOL, .as = {.integer = value.toBool() ? 1 : 0}};
    if (value.isInt() || value.isSymInt()) {
      return {.kind = GW_VALUE_INT, .as = {.integer = value.toSymInt().expect_int()}};
    }
    if (value.isDouble()) return {.kind = GW_VALUE_FLOAT, .as = {.real = value.toDouble()}};
    if (value.isComplexDouble()) {
      const c10::complex<double> number = value.toComplexDouble();
      return {.kind = GW_VALUE_COMPLEX, .as = {.complex_parts = {number.real(), number.imag()}}};
    }
    Fail(GW_UNIMPLEMENTED, "its result, of kind ", value.tagKind(), ", cannot cross the bridge");
  }

  c10::SmallVector<std::unique_ptr<at::Tensor>, 4> tensors_;
  std::forward_list<std::vector<gw_value>> lists_;
  std::forward_list<std::string> strings_;
};

// The argument that the op's `index`th result is, if it may go back as that. Else null.
const gw_value* WrittenArgument(const gw_op& op, const Arguments* arguments, size_t index,
                                const c10::IValue& result) {
  if (arguments == nullptr || !op.returned[index]) return nullptr;
  const gw_value* given = (*arguments)[*op.returned[index]];
  const bool same = given != nullptr && given->kind == GW_VALUE_TENSOR &&
                    given->as.tensor.form == GW_FORM_DENSE &&
                    result.toTensor().is_same(*FromHandle(given->as.tensor.handle));
  return same ? given : nullptr;
}

[[gnu::noinline]] void DeliverSeveral(const gw_op& op, const Arguments* arguments,
                                      c10::Stack& stack, gw_result_sink* sink) {
  const std::vector<c10::Argument>& schemas = op.schema.returns();
  ResultWriter writer;
  c10::SmallVector<gw_value, 4> results;
  for (size_t i = 0; i < schemas.size(); ++i) {
    if (const gw_value* given = WrittenArgument(op, arguments, i, stack.at(i))) {
      results.push_back({GW_VALUE_ARGUMENT, given->as});
    } else {
      results.push_back(writer.Write(std::exchange(stack[i], {}), schemas[i]));
    }
  }
  sink->set(sink, results.data(), results.size());
  writer.Disown();
}

}  // namespace

bool PushArguments(const Gpus& gpus, const gw_call& call, const Arguments& arguments,
                   c10::Stack& stack) {
  const gw_op& op = *call.op;
  bool all_ordinary = true;
  stack.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    if (arguments[i] != nullptr) {
      stack.push_back(ArgumentReader(gpus, parameter, all_ordinary).Read(*arguments[i]));
    } else if (const std::optional<c10::IValue>& otherwise = parameter.schema->default_value()) {
      stack.push_back(*otherwise);
    } else {
      Fail(GW_INVALID_ARGUMENT, "argument '", parameter.schema->name(),
           "' is missing. Its schema is ", op.schema);
    }
  }
  if (op.device_index && stack[*op.device_index].isNone()) {
    stack[*op.device_index] = ToTorch(call.device);
  }
  return all_ordinary;
}

void DeliverResults(const gw_op& op, const Arguments* arguments, c10::Stack& stack,
                    gw_result_sink* sink) {
  if (stack.size() != 1 || !stack[0].isTensor() || !stack[0].toTensor().defined())
    return DeliverSeveral(op, arguments, stack, sink);
  gw_value result = {GW_VALUE_TENSOR};
  if (const gw_value* given = WrittenArgument(op, arguments, 0, stack[0])) {
    result = {GW_VALUE_ARGUMENT, given->as};
  } else {
    result.as.tensor.handle = ToHandle(OwnResult(std::move(stack[0]).toTensor()).release());
  }
  sink->set(sink, &result, 1);
}

}  // namespace gangway::pytorch
