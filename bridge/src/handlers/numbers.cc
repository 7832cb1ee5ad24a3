// Makes tensors of the numbers, strings and lists of them that a caller gives in place of tensors.
#include <algorithm>
#include <map>

#include "gangway/elements.h"
#include "handler.h"

namespace gangway::internal {
namespace {

bool IsTensor(const Value& value) { return value.As<TensorHandle>() != nullptr; }

bool StaysAsItIs(const Parameter& parameter, const Value& value) {
  return IsTensor(value) ||
         (parameter.Is(GW_PARAMETER_OPTIONAL) && value.As<Value::None>() != nullptr);
}

// The values that each stand for one tensor.
template <typename MaybeConstValue>
absl::Span<MaybeConstValue> TensorsOf(const Parameter& parameter, MaybeConstValue& value) {
  if (!parameter.Is(GW_PARAMETER_MAKES_TENSOR)) return {};
  if (!parameter.Is(GW_PARAMETER_LIST)) return {&value, 1};
  auto* list = value.template As<Value::List>();
  return list != nullptr ? absl::MakeSpan(*list) : absl::Span<MaybeConstValue>();
}

// Null for an argument that the schema does not have.
const Parameter* ParameterFor(const Call& call, size_t argument) {
  if (argument >= call.args.size())
    return call.schema->Find(call.attrs[argument - call.args.size()].name);
  return argument < call.schema->num_positional() ? &call.schema->parameters()[argument] : nullptr;
}

// The elements of nested lists, in row-major order.
struct Literal {
  absl::Status Read(const Value& value, size_t depth = 0) {
    const auto* list = value.As<Value::List>();
    const bool is_first = elements.empty() && strings.empty() && depth == shape.size();
    if (list != nullptr && is_first) shape.push_back(std::ssize(*list));
    if (list != nullptr ? depth >= shape.size() || shape[depth] != std::ssize(*list)
                        : depth != shape.size()) {
      return InvalidArgument("its lists differ in length or depth");
    }
    if (list == nullptr) return ReadItem(value);
    for (const Value& item : *list) GW_RETURN_IF_ERROR(Read(item, depth + 1));
    return absl::OkStatus();
  }

  absl::Status ReadItem(const Value& value) {
    if (const auto* text = value.As<std::string>()) {
      strings.push_back(*text);
    } else if (const auto* flag = value.As<bool>()) {
      elements.emplace_back(*flag);
    } else if (const auto* integer = value.As<int64_t>()) {
      elements.emplace_back(*integer);
    } else if (const auto* real = value.As<double>()) {
      elements.emplace_back(*real);
    } else if (const auto* complex = value.As<std::complex<double>>()) {
      elements.emplace_back(*complex);
    } else {
      return InvalidArgument("it needs a tensor, or numbers or strings to make one of");
    }
    return absl::OkStatus();
  }

  // As TensorFlow chooses.
  DType NaturalDType() const {
    const auto has = [&]<typename T>(T /*kind*/) {
      return std::ranges::any_of(
          elements, [](const Element& each) { return std::holds_alternative<T>(each); });
    };
    if (has(std::complex<double>())) return DType::kComplex128;
    if (has(0.0) || elements.empty()) return DType::kFloat32;
    if (has(false)) return DType::kBool;
    return FromElements(DType::kInt32, shape, elements).ok() ? DType::kInt32 : DType::kInt64;
  }

  // `hint` counts only if it can hold the elements.
  absl::StatusOr<AnyTensor> Make(std::optional<DType> dtype, std::optional<DType> hint) const {
    if (!strings.empty() && !elements.empty()) return InvalidArgument("it has numbers and strings");
    if (!strings.empty() || (dtype == DType::kString && elements.empty()))
      return StringHostTensor::Create(shape, strings);
    if (!dtype && hint && FromElements(*hint, shape, elements).ok()) dtype = hint;
    return FromElements(dtype ? *dtype : NaturalDType(), shape, elements);
  }

  std::vector<int64_t> shape;
  std::vector<Element> elements;
  std::vector<std::string> strings;
};

std::optional<DType> DTypeIn(const Value& value) {
  if (const auto* name = value.As<std::string>()) return DTypeNamed(*name);
  return value.As<DType>() != nullptr ? std::optional(*value.As<DType>()) : std::nullopt;
}

// `shared` is the dtype of the parameter's peers, which this may set.
absl::Status Replace(const Schema& schema, const Parameter& parameter, std::optional<DType>& shared,
                     Value& value) {
  const Parameter* source = schema.Find(parameter.dtype_from);
  const auto hint =
      source != nullptr && source->otherwise ? DTypeIn(*source->otherwise) : std::nullopt;
  Literal literal;
  GW_RETURN_IF_ERROR(literal.Read(value));
  GW_ASSIGN_OR_RETURN(AnyTensor tensor,
                      literal.Make(parameter.dtype ? parameter.dtype : shared, hint));
  if (source != nullptr) shared = tensor.dtype();
  value = std::move(tensor);
  return absl::OkStatus();
}

absl::Status RunWithTensors(Invocation& invocation, const Handler& next, Values& results) {
  const Call& call = invocation.call;
  if (invocation.Defer(/*quick=*/false)) return absl::OkStatus();
  // By the name of the parameter that they follow: what the caller has said, or a tensor has.
  std::map<std::string_view, std::optional<DType>> dtypes;
  for (const Attr& attr : call.attrs) dtypes[attr.name] = DTypeIn(attr.value);
  for (const Operand& operand : invocation.operands) {
    const Parameter* parameter = ParameterFor(call, operand.argument);
    if (parameter != nullptr && !parameter->dtype_from.empty() && !dtypes[parameter->dtype_from])
      dtypes[parameter->dtype_from] = operand.tensor.dtype();
  }

  std::vector<Value> args(call.args.begin(), call.args.end());
  std::vector<Attr> attrs(call.attrs.begin(), call.attrs.end());
  for (size_t i = 0; i < args.size() + attrs.size(); ++i) {
    const Parameter* parameter = ParameterFor(call, i);
    if (parameter == nullptr) continue;
    for (Value& value :
         TensorsOf(*parameter, i < args.size() ? args[i] : attrs[i - args.size()].value)) {
      if (StaysAsItIs(*parameter, value)) continue;
      GW_RETURN_IF_ERROR(
          Annotate(Replace(*call.schema, *parameter, dtypes[parameter->dtype_from], value),
                   "input '", parameter->name, "'"));
    }
  }
  Call inner = call;
  inner.args = args;
  inner.attrs = attrs;
  inner.has_numbers = false;
  return invocation.RunInstead(std::move(inner), next, results);
}

[[gnu::noinline]] bool HasNumbersIn(const Call& call, size_t argument) {
  const Parameter* parameter = ParameterFor(call, argument);
  return parameter != nullptr &&
         !std::ranges::all_of(TensorsOf(*parameter, call.argument(argument)),
                              [&](const Value& each) { return StaysAsItIs(*parameter, each); });
}

}  // namespace

bool HasNumbersForTensors(const Call& call) {
  const bool has_named_inputs = call.args.size() < call.schema->num_positional();
  for (size_t i = 0; i < call.args.size() + (has_named_inputs ? call.attrs.size() : 0); ++i) {
    if (!IsTensor(call.argument(i)) && HasNumbersIn(call, i)) return true;
  }
  return false;
}

Handler::Pointer WithNumbersAsTensors(const Handler::Pointer& next) {
  return HandlerOf([next](Invocation& invocation, Values& results) {
    return invocation.call.has_numbers ? RunWithTensors(invocation, *next, results)
                                       : next->Run(invocation, results);
  });
}

}  // namespace gangway::internal
