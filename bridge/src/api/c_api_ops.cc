// The C API's ops and results.
#include "bridge/src/legacy/abi.h"
#include "c_objects.h"

using gangway::internal::CallFromC;
using gangway::internal::Cleared;

namespace gangway::internal {
namespace {

// Bounds the recursion, even for a list that contains itself.
constexpr int kMaxListDepth = 32;

}  // namespace

absl::StatusOr<Value> FromOperand(const gw_operand& operand, int depth) {
  const auto& as = operand.as;
  switch (operand.kind) {
    case GW_OPERAND_NONE:
      return Value();
    case GW_OPERAND_TENSOR:
      if (as.tensor == nullptr) return InvalidArgument("its tensor is null");
      return Value(as.tensor->handle);
    case GW_OPERAND_BOOL:
      return Value(as.integer != 0);
    case GW_OPERAND_INT:
      return Value(as.integer);
    case GW_OPERAND_FLOAT:
      return Value(as.real);
    case GW_OPERAND_COMPLEX:
      return Value(std::complex(as.complex_parts[0], as.complex_parts[1]));
    case GW_OPERAND_STRING:
      if (as.string.data == nullptr && as.string.size != 0)
        return InvalidArgument("its string is null");
      return Value(std::string_view(as.string.data, as.string.size));
    case GW_OPERAND_DTYPE: {
      GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(as.dtype));
      return Value(dtype);
    }
    case GW_OPERAND_DEVICE: {
      GW_ASSIGN_OR_RETURN(const Device device, FromDLDevice(as.device));
      return Value(device);
    }
    case GW_OPERAND_LIST: {
      if (as.list.items == nullptr && as.list.size != 0) return InvalidArgument("its list is null");
      if (depth == kMaxListDepth)
        return InvalidArgument("its lists nest more than ", kMaxListDepth, " deep");
      Value::List list(as.list.size);
      for (size_t i = 0; i < list.size(); ++i) {
        GW_ASSIGN_OR_RETURN(list[i], FromOperand(as.list.items[i], depth + 1));
      }
      return Value(std::move(list));
    }
    default:
      return InvalidArgument("its kind, ", operand.kind, ", is not a GW_OPERAND_*");
  }
}

gw_operand Operands::Add(const Value& value) {
  if (const auto* tensor = value.As<TensorHandle>())
    return {nullptr, GW_OPERAND_TENSOR, {.tensor = &tensors_.emplace_front(*tensor)}};
  if (const auto* flag = value.As<bool>())
    return {nullptr, GW_OPERAND_BOOL, {.integer = *flag ? 1 : 0}};
  if (const auto* integer = value.As<int64_t>())
    return {nullptr, GW_OPERAND_INT, {.integer = *integer}};
  if (const auto* real = value.As<double>()) return {nullptr, GW_OPERAND_FLOAT, {.real = *real}};
  if (const auto* complex = value.As<std::complex<double>>()) {
    return {nullptr, GW_OPERAND_COMPLEX, {.complex_parts = {complex->real(), complex->imag()}}};
  }
  if (const auto* text = value.As<std::string>())
    return {nullptr, GW_OPERAND_STRING, {.string = {text->data(), text->size()}}};
  if (const auto* dtype = value.As<DType>()) {
    if (const auto dense = ToDLPack(*dtype)) return {nullptr, GW_OPERAND_DTYPE, {.dtype = *dense}};
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
    return {nullptr, GW_OPERAND_STRING, {.string = {Name(*dtype).data(), Name(*dtype).size()}}};
  }
  if (const auto* device = value.As<Device>())
    return {nullptr, GW_OPERAND_DEVICE, {.device = ToDLDevice(*device)}};
  if (const auto* list = value.As<Value::List>())
    return {nullptr, GW_OPERAND_LIST, {.list = {AddAll(*list), list->size()}}};
  return {};
}

const gw_operand* Operands::AddAll(absl::Span<const Value> values) {
  std::vector<gw_operand>& operands = lists_.emplace_front();
  for (const Value& value : values) operands.push_back(Add(value));
  return operands.data();
}

namespace {

struct CallFromOperands {
  absl::Status Read(std::string_view op, const gw_operand* operands, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      absl::StatusOr<Value> value = FromOperand(operands[i], 0);
      if (!value.ok()) return Annotate(value.status(), "argument ", i, " of ", op);
      operands[i].name != nullptr ? named.push_back({operands[i].name, *std::move(value)})
                                  : positional.push_back(*std::move(value));
    }
    return absl::OkStatus();
  }

  absl::InlinedVector<Value, 4> positional;
  std::vector<Attr> named;
};

// A place in this file would tell the caller nothing.
constexpr std::source_location kUnknownPlace;

// For CallFromC: an array may be null only if it is empty.
const void* UnlessEmpty(const void* items, size_t count) { return count != 0 ? items : ""; }

}  // namespace
}  // namespace gangway::internal

using gangway::internal::kUnknownPlace;
using gangway::internal::UnlessEmpty;

gw_status* gw_execute(gw_runtime* runtime, const char* op, const gw_operand* args, size_t num_args,
                      const gw_call_options* options, gw_results** results) {
  const auto execute = [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto settings, gangway::internal::FromC(options));
    gangway::internal::CallFromOperands call;
    GW_RETURN_IF_ERROR(call.Read(op, args, num_args));
    *results = new gw_results(
        runtime->runtime->Execute(op, call.positional, call.named, settings, kUnknownPlace));
    return absl::OkStatus();
  };
  return CallFromC(__func__, {runtime, op, UnlessEmpty(args, num_args), Cleared(results)}, execute);
}

gw_status* gw_bind(gw_runtime* runtime, const char* op, const gw_operand* attrs, size_t num_attrs,
                   const gw_call_options* options, gw_bound_op** bound) {
  const auto bind = [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto settings, gangway::internal::FromC(options));
    gangway::internal::CallFromOperands call;
    GW_RETURN_IF_ERROR(call.Read(op, attrs, num_attrs));
    if (!call.positional.empty()) {
      return gangway::internal::InvalidArgument("an attribute of ", op,
                                                " has no name. Pass it to gw_bound_op_execute.");
    }
    GW_ASSIGN_OR_RETURN(gangway::BoundOp found, runtime->runtime->Bind(op, call.named, settings));
    *bound = new gw_bound_op{std::move(found), op};
    return absl::OkStatus();
  };
  return CallFromC(__func__, {runtime, op, UnlessEmpty(attrs, num_attrs), Cleared(bound)}, bind);
}

gw_status* gw_bound_op_execute(const gw_bound_op* bound, const gw_operand* args, size_t num_args,
                               gw_results** results) {
  return CallFromC(__func__, {bound, UnlessEmpty(args, num_args), Cleared(results)}, [&] {
    gangway::internal::CallFromOperands call;
    GW_RETURN_IF_ERROR(call.Read(bound->name, args, num_args));
    *results = new gw_results(bound->op(call.positional, call.named, kUnknownPlace));
    return absl::OkStatus();
  });
}

void gw_bound_op_release(gw_bound_op* bound) { delete bound; }

gw_status* gw_results_tensor(const gw_results* results, size_t index, gw_tensor** tensor) {
  return CallFromC(__func__, {results, Cleared(tensor)}, [&] {
    *tensor = new gw_tensor(results->results[index]);
    return absl::OkStatus();
  });
}

gw_status* gw_results_wait(gw_results* results, const gw_operand** values, size_t* count) {
  Cleared(values);
  Cleared(count);
  return CallFromC(__func__, {results}, [&]() -> absl::Status {
    if ((values == nullptr) != (count == nullptr))
      return absl::InvalidArgumentError("pass both `values` and `count`, or neither");
    const absl::StatusOr<gangway::Values>& ready = results->results.values().Await();
    if (!ready.ok() || values == nullptr) return ready.status();
    std::call_once(results->exported, [&] { results->values = results->operands.AddAll(*ready); });
    *values = results->values;
    *count = ready->size();
    return absl::OkStatus();
  });
}

int gw_results_cancel(const gw_results* results) {
  return results != nullptr && results->results.Cancel() ? 1 : 0;
}

void gw_results_release(gw_results* results) { delete results; }
