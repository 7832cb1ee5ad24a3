#include "schema.h"

#include <algorithm>
#include <cstring>

#include "abi_call.h"

namespace gangway::internal {
namespace {

uint32_t KindOf(const Value& value) {
  if (value.As<TensorHandle>() != nullptr) return GW_VALUE_TENSOR;
  if (value.As<int64_t>() != nullptr) return GW_VALUE_INT;
  if (value.As<Value::List>() != nullptr) return GW_VALUE_LIST;
  if (value.As<bool>() != nullptr) return GW_VALUE_BOOL;
  if (value.As<double>() != nullptr) return GW_VALUE_FLOAT;
  if (value.As<std::complex<double>>() != nullptr) return GW_VALUE_COMPLEX;
  if (value.As<std::string>() != nullptr) return GW_VALUE_STRING;
  if (value.As<DType>() != nullptr) return GW_VALUE_DTYPE;
  return value.As<Device>() != nullptr ? GW_VALUE_DEVICE : GW_VALUE_NONE;
}

std::string_view KindName(uint32_t kind) {
  constexpr std::string_view kNames[] = {"none",     "a tensor", "a bool",  "an integer", "a float",
                                         "a number", "a string", "a dtype", "a device",   "a list"};
  return kind < std::size(kNames) ? kNames[kind] : "a value";
}

std::string Wanted(const Parameter& parameter) {
  const std::string_view item = KindName(parameter.kind);
  return parameter.Is(GW_PARAMETER_LIST) ? Cat("a list in which each item is ", item) : Cat(item);
}

bool IsNumber(uint32_t kind) { return kind >= GW_VALUE_BOOL && kind <= GW_VALUE_COMPLEX; }

// Whether a kernel can be given the value as it is, for the parameter or for one of its items.
bool FitsItem(const Parameter& parameter, const Value& value) {
  const uint32_t kind = KindOf(value);
  if (kind == parameter.kind || parameter.kind == GW_VALUE_NONE) return true;
  if (kind == GW_VALUE_NONE) return parameter.Is(GW_PARAMETER_OPTIONAL);
  if (parameter.kind == GW_VALUE_TENSOR || parameter.kind == GW_VALUE_COMPLEX)
    return IsNumber(kind);
  // What Gangway has no value for goes by its name.
  return kind == GW_VALUE_STRING &&
         (parameter.kind == GW_VALUE_DEVICE ||
          (parameter.kind == GW_VALUE_DTYPE && !DTypeNamed(*value.As<std::string>())));
}

[[gnu::noinline]] bool Fits(const Parameter& parameter, const Value& value) {
  if (!parameter.Is(GW_PARAMETER_LIST)) return FitsItem(parameter, value);
  const auto* list = value.As<Value::List>();
  if (list == nullptr) return KindOf(value) == GW_VALUE_NONE && parameter.Is(GW_PARAMETER_OPTIONAL);
  return std::ranges::all_of(*list, [&](const Value& item) { return FitsItem(parameter, item); });
}

bool IsTensorFor(const Parameter& parameter, const Value& value) {
  return value.As<TensorHandle>() != nullptr && parameter.kind == GW_VALUE_TENSOR &&
         !parameter.Is(GW_PARAMETER_LIST);
}

// The usual spelling of a value.
Value Respell(const Parameter& parameter, const Value& value) {
  if (const auto* list = value.As<Value::List>()) {
    Value::List items;
    for (const Value& item : *list) items.push_back(Respell(parameter, item));
    return items;
  }
  if (const auto* integer = value.As<int64_t>()) {
    if (parameter.kind == GW_VALUE_FLOAT) return static_cast<double>(*integer);
    if (parameter.kind == GW_VALUE_BOOL) return *integer != 0;
    if (*integer >= 0 && std::cmp_less(*integer, parameter.choices.size()))
      return Respell(parameter, parameter.choices[*integer]);
  }
  const auto* text = parameter.kind == GW_VALUE_DTYPE ? value.As<std::string>() : nullptr;
  const std::optional<DType> dtype = text != nullptr ? DTypeNamed(*text) : std::nullopt;
  return dtype ? Value(*dtype) : value;
}

// `given` is null for an argument that was left out.
absl::StatusOr<Value> BindOne(const Parameter& parameter, const Value* given) {
  const bool is_none = given != nullptr && KindOf(*given) == GW_VALUE_NONE;
  // None is the default of a TensorFlow attribute, whatever that is.
  const bool wants_default =
      given == nullptr || (is_none && parameter.Is(GW_PARAMETER_NAMED) && !Fits(parameter, *given));
  if (wants_default && parameter.otherwise) return *parameter.otherwise;
  if (given == nullptr) return InvalidArgument("argument '", parameter.name, "' is missing");
  Value value = Respell(parameter, *given);
  if (parameter.length != 0 && !is_none && value.As<Value::List>() == nullptr)
    value = Value::List(parameter.length, value);
  if (Fits(parameter, value)) return value;
  return InvalidArgument("argument '", parameter.name, "' needs ", Wanted(parameter));
}

Values ValuesOf(const gw_value* values, size_t count) {
  Values read;
  AbiResults reader(read);
  if (values != nullptr) reader.sink()->set(reader.sink(), values, count);
  return read;
}

Parameter ReadParameter(const gw_parameter& described) {
  gw_parameter given{};
  std::memcpy(&given, &described, std::min(described.struct_size, sizeof(given)));
  Parameter parameter = {.name = given.name != nullptr ? given.name : "",
                         .kind = given.kind,
                         .flags = given.flags,
                         .length = given.length,
                         .choices = ValuesOf(given.choices, given.num_choices),
                         .dtype = DTypeFromDLPack(given.dtype),
                         .dtype_from = given.dtype_from != nullptr ? given.dtype_from : "",
                         .least = given.least};
  if (given.otherwise != nullptr)
    parameter.otherwise = Respell(parameter, ValuesOf(given.otherwise, 1).front());
  return parameter;
}

bool IsResult(const Parameter& result, const Value& value, bool one_of_several) {
  const auto is_item = [&](const Value& item) {
    const uint32_t kind = KindOf(item);
    // PyTorch leaves out the gradients that were not asked for.
    if (result.kind == GW_VALUE_TENSOR && kind != GW_VALUE_TENSOR)
      return kind == GW_VALUE_NONE && (one_of_several || result.Is(GW_PARAMETER_OPTIONAL));
    return FitsItem(result, item);
  };
  if (!result.Is(GW_PARAMETER_LIST)) return is_item(value);
  const auto* list = value.As<Value::List>();
  return list != nullptr ? std::ranges::all_of(*list, is_item) : Fits(result, value);
}

[[gnu::noinline]] absl::Status CheckEachResult(const std::vector<Parameter>& wanted,
                                               const Values& results) {
  if (results.size() != wanted.size()) {
    return absl::InternalError(Cat("its native kernel returned ", results.size(),
                                   results.size() == 1 ? " result" : " results",
                                   ", and its schema has ", wanted.size()));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (IsResult(wanted[i], results[i], wanted.size() > 1)) continue;
    return absl::InternalError(Cat("its native kernel returned ", KindName(KindOf(results[i])),
                                   " as result ", i, ", and its schema has ", Wanted(wanted[i])));
  }
  return absl::OkStatus();
}

}  // namespace

[[gnu::cold]] absl::StatusOr<std::unique_ptr<Schema>> Schema::Of(const Plugin& plugin,
                                                                 const gw_op* op) {
  if (plugin.table().describe_op == nullptr) return nullptr;
  struct Sink : gw_schema_sink {
    std::vector<Parameter> parameters;
    std::vector<Parameter> results;
  } sink;
  sink.add_parameter = [](gw_schema_sink* self, const gw_parameter* parameter) {
    static_cast<Sink*>(self)->parameters.push_back(ReadParameter(*parameter));
  };
  sink.add_result = [](gw_schema_sink* self, const gw_parameter* result) {
    static_cast<Sink*>(self)->results.push_back(ReadParameter(*result));
  };
  const absl::Status status =
      plugin.Call(&gw_plugin::describe_op, op, static_cast<gw_schema_sink*>(&sink));
  if (absl::IsUnimplemented(status)) return nullptr;
  GW_RETURN_IF_ERROR(status);
  return std::make_unique<Schema>(std::move(sink.parameters), std::move(sink.results));
}

[[gnu::cold]] Schema::Schema(std::vector<Parameter> parameters,
                             std::optional<std::vector<Parameter>> results)
    : parameters_(std::move(parameters)),
      results_(std::move(results)),
      default_attrs_(std::in_place) {
  std::ranges::stable_sort(parameters_, {}, [](const Parameter& each) {
    return std::pair(each.Is(GW_PARAMETER_INFERRED), each.Is(GW_PARAMETER_NAMED));
  });
  for (const Parameter& each : parameters_) {
    if (each.Is(GW_PARAMETER_INFERRED)) break;
    ++num_given_;
    makes_tensors_ |= each.Is(GW_PARAMETER_MAKES_TENSOR);
    if (!each.Is(GW_PARAMETER_NAMED)) {
      ++num_positional_;
    } else if (!each.otherwise) {
      default_attrs_.reset();
    } else if (default_attrs_) {
      default_attrs_->push_back({each.name, *each.otherwise});
    }
  }
}

const Parameter* Schema::Find(std::string_view name) const {
  const auto found = std::ranges::find(parameters_, name, &Parameter::name);
  return found != parameters_.end() ? &*found : nullptr;
}

absl::Status Schema::CheckResults(const Values& results) const {
  if (!results_ || (results.size() == 1 && results_->size() == 1 &&
                    IsTensorFor(results_->front(), results[0]))) {
    return absl::OkStatus();
  }
  return CheckEachResult(*results_, results);
}

absl::Status BoundArguments::Bind(const Schema* schema, absl::Span<const Value> given_args,
                                  absl::Span<const Attr> given_attrs) {
  args = given_args;
  attrs = given_attrs;
  if (schema == nullptr) return absl::OkStatus();
  bool fit = args.size() == schema->num_positional_ && attrs.empty() && schema->default_attrs_;
  for (size_t i = 0; fit && i < args.size(); ++i)
    fit = IsTensorFor(schema->parameters_[i], args[i]) || Fits(schema->parameters_[i], args[i]);
  if (!fit) return Rearrange(*schema);
  attrs = *schema->default_attrs_;
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status BoundArguments::Rearrange(const Schema& schema) {
  const size_t count = schema.num_positional_;
  const bool is_spread = count != 0 && args.size() >= count &&
                         schema.parameters_[count - 1].Is(GW_PARAMETER_VARIADIC) &&
                         (args.size() > count || args.back().As<Value::List>() == nullptr);
  if (args.size() > count && !is_spread)
    return InvalidArgument("it takes ", count, " positional arguments");
  absl::InlinedVector<const Value*, 16> given(schema.parameters_.size());
  for (size_t i = 0; i < std::min(args.size(), count); ++i) given[i] = &args[i];
  const Value gathered = is_spread ? Value::List(args.begin() + count - 1, args.end()) : Value();
  if (is_spread) given[count - 1] = &gathered;
  for (const Attr& attr : attrs) {
    const Parameter* parameter = schema.Find(attr.name);
    if (parameter == nullptr) return InvalidArgument("there is no argument '", attr.name, "'");
    if (std::exchange(given[parameter - schema.parameters_.data()], &attr.value) != nullptr)
      return InvalidArgument("argument '", attr.name, "' is given twice");
  }
  owned_ = std::make_unique<Owned>();
  for (size_t i = 0; i < schema.num_given_; ++i) {
    GW_ASSIGN_OR_RETURN(Value value, BindOne(schema.parameters_[i], given[i]));
    i < schema.num_positional_
        ? owned_->args.push_back(std::move(value))
        : owned_->attrs.push_back({schema.parameters_[i].name, std::move(value)});
  }
  args = owned_->args;
  for (const Attr& attr : std::exchange(attrs, owned_->attrs))
    GW_RETURN_IF_ERROR(CheckInferred(schema, attr));
  return absl::OkStatus();
}

// A kernel is not given such an attribute, and so could not refuse a dtype that is not the inputs'.
absl::Status BoundArguments::CheckInferred(const Schema& schema, const Attr& given) const {
  const Parameter& named = *schema.Find(given.name);
  const Value value = named.Is(GW_PARAMETER_INFERRED) ? Respell(named, given.value) : Value();
  if (const auto* version = value.As<int64_t>();
      version != nullptr && named.least != 0 && *version < named.least)
    return InvalidArgument("the op had another meaning before ", given.name, " ", named.least);
  for (size_t i = 0; i < args.size() && value.As<DType>() != nullptr; ++i) {
    const auto* handle = args[i].As<TensorHandle>();
    const auto tensor = handle != nullptr ? handle->state().Latest() : std::nullopt;
    if (tensor && schema.parameters_[i].dtype_from == given.name &&
        tensor->dtype() != *value.As<DType>()) {
      return InvalidArgument("attribute '", given.name, "' is not the dtype of its inputs");
    }
  }
  return absl::OkStatus();
}

bool SameValue(const Value& a, const Value& b) {
  if (KindOf(a) != KindOf(b) || KindOf(a) == GW_VALUE_TENSOR) return false;
  if (const auto* list = a.As<Value::List>())
    return std::ranges::equal(*list, *b.As<Value::List>(), SameValue);
  const auto same = [&]<typename... T>() {
    return ((a.As<T>() == nullptr || *a.As<T>() == *b.As<T>()) && ...);
  };
  return same.operator()<bool, int64_t, double, std::complex<double>, std::string, DType, Device>();
}

}  // namespace gangway::internal
