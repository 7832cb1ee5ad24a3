// Has an op write its results where the caller wants them, through its out= overload.
#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "dispatch.h"
#include "error.h"
#include "op.h"
#include "tensors.h"
#include "types.h"

namespace gangway::pytorch {
namespace {

// clang-format off
constexpr std::string_view kGiveBools[] = {
    "aten::eq", "aten::ne", "aten::lt", "aten::le", "aten::gt", "aten::ge", "aten::logical_and",
    "aten::logical_or", "aten::logical_not", "aten::logical_xor", "aten::all", "aten::any",
    "aten::signbit", "aten::isposinf", "aten::isneginf", "aten::isin"};
constexpr std::string_view kGiveIndices[] = {
    "aten::argmax", "aten::argmin", "aten::argsort", "aten::nonzero", "aten::bucketize",
    "aten::searchsorted", "aten::multinomial"};
// clang-format on

bool IsOutOverloadOf(const c10::FunctionSchema& out, const c10::FunctionSchema& functional) {
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type() && a.kwarg_only() == b.kwarg_only() &&
           !b.is_out() && a.default_value().has_value() == b.default_value().has_value();
  };
  const auto is_tensor_out = [](const c10::Argument& each) {
    return each.is_out() && each.type()->kind() == c10::TypeKind::TensorType;
  };
  const std::span<const c10::Argument> all = out.arguments();
  const size_t shared = functional.arguments().size();
  return all.size() == shared + functional.returns().size() && all.size() > shared &&
         std::ranges::equal(functional.arguments(), all.first(shared), same) &&
         std::ranges::all_of(all.subspan(shared), is_tensor_out);
}

// Null if there is none, or only one that PyTorch has generated, which copies.
const gw_op* OutOverloadOf(const gw_op& op) {
  static std::mutex mutex;
  static auto& known = *new std::map<const gw_op*, const gw_op*>;
  const std::scoped_lock lock(mutex);
  const auto [found, is_new] = known.try_emplace(&op);
  if (!is_new || !op.is_aten || (op.flags & (GW_OP_VIEW | GW_OP_WRITES)) != 0) return found->second;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto other = name.name == op.schema.name() ? dispatcher.findSchema(name) : std::nullopt;
    if (!other || other->hasTag(at::Tag::generated) || !IsOutOverloadOf(other->schema(), op.schema))
      continue;
    uint32_t flags = 0;
    found->second = FindOp(toString(name).c_str(), &flags);
  }
  return found->second;
}

std::span<const gw_value> ItemsOf(const gw_value& value) {
  if (value.kind != GW_VALUE_LIST) return {&value, 1};
  return {value.as.list.items, value.as.list.size};
}

size_t IndexOfInto(const gw_call& call) {
  const auto is_into = [](const char* name) {
    return name != nullptr && std::string_view(name) == "into";
  };
  return std::find_if(call.names, call.names + call.num_args, is_into) - call.names;
}

// An out= overload casts to its argument's dtype, or computes in it. So this says whether that is
// surely the dtype of the op's first result.
bool GivesDtype(const gw_call& call, c10::ScalarType dtype) {
  const std::string& name = call.op->schema.name();
  if (std::ranges::count(kGiveBools, name) != 0) return dtype == c10::kBool;
  if (std::ranges::count(kGiveIndices, name) != 0) return dtype == c10::kLong;
  if (!isFloatingType(dtype) && dtype != c10::kLong) return false;
  bool given = false;
  for (size_t i = 0; i < call.num_args; ++i) {
    for (const gw_value& item :
         i != IndexOfInto(call) ? ItemsOf(call.args[i]) : std::span<gw_value>()) {
      if (item.kind == GW_VALUE_DTYPE && ToTorch(item.as.dtype) != dtype) return false;
      if (item.kind != GW_VALUE_TENSOR) continue;
      const c10::ScalarType own = ToTorch(item.as.tensor.dtype);
      if (own != dtype && !isIntegralType(own, /*includeBool=*/true)) return false;
      given |= own == dtype;
    }
  }
  return given;
}

// The same elements, in a storage that ends where they do and cannot grow.
at::Tensor Confined(const at::Tensor& tensor) {
  at::Tensor confined = Alias(tensor);
  c10::TensorImpl& impl = *confined.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(
      c10::Storage({}, tensor.nbytes(), c10::DataPtr(tensor.mutable_data_ptr(), tensor.device())));
  impl.set_storage_offset(0);
  return confined;
}

// PyTorch warns just before it resizes an out=, while nothing has been written. This fails instead.
struct ResizeTrap : gw_error {
  static void Warn(gw_error* self, const char* message) {
    constexpr std::string_view kBeforeShape = "required output shape ";
    auto& trap = *static_cast<ResizeTrap*>(self);
    const std::string_view text = message;
    if (const size_t at = text.find(kBeforeShape); at != std::string_view::npos) {
      const std::string_view shape = text.substr(at + kBeforeShape.size());
      trap.sprung = true;
      Fail(GW_INVALID_ARGUMENT, "a result has the shape ", shape.substr(0, shape.find(']') + 1),
           ", and cannot go into a tensor of another");
    }
    if (trap.others != nullptr) return trap.others->set(trap.others, message);
    c10::WarningHandler().process(
        {c10::Warning::UserWarning(), {__func__, __FILE__, __LINE__}, message, true});
  }

  gw_error* others;
  bool sprung = false;
};

}  // namespace

bool TakesDestinations(const gw_call& call) {
  const std::span<const gw_value> into = ItemsOf(call.args[IndexOfInto(call)]);
  const gw_op* out = OutOverloadOf(*call.op);
  return out != nullptr && into.size() == call.op->returned.size() &&
         GivesDtype(call, ToTorch(into.front().as.tensor.dtype)) &&
         (call.device.device_type != kDLCUDA ||
          out->handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
}

[[gnu::noinline]] void ExecuteInto(const Gpus& gpus, const gw_call& call) {
  const gw_op& out = *OutOverloadOf(*call.op);
  const size_t index = IndexOfInto(call);
  const std::span<const gw_value> into = ItemsOf(call.args[index]);
  std::vector<gw_value> args(call.args, call.args + call.num_args);
  std::vector<const char*> names(call.names, call.names + call.num_args);
  args.erase(args.begin() + static_cast<ptrdiff_t>(index));
  names.erase(names.begin() + static_cast<ptrdiff_t>(index));
  std::vector<at::Tensor> confined(into.size());
  for (size_t i = 0; i < into.size(); ++i) {
    confined[i] = Confined(*FromHandle(into[i].as.tensor.handle));
    args.push_back(into[i]);
    args.back().as.tensor.handle = ToHandle(&confined[i]);
    names.push_back(out.parameters[call.op->parameters.size() + i].schema->name().c_str());
  }

  ResizeTrap trap = {{ResizeTrap::Warn}, call.warnings};
  gw_call rewritten = call;
  rewritten.op = &out;
  rewritten.args = args.data();
  rewritten.names = names.data();
  rewritten.num_args = args.size();
  rewritten.warnings = &trap;
  rewritten.flags = GW_CALL_TAKES_ARGUMENTS_BACK;
  gw_result_sink ignored = {[](gw_result_sink*, const gw_value* results, size_t count) {
    for (const gw_value& each : std::span(results, count)) {
      if (each.kind == GW_VALUE_TENSOR) delete FromHandle(each.as.tensor.handle);
    }
  }};
  try {
    Execute(gpus, rewritten, &ignored);
  } catch (...) {
    if (trap.sprung) *call.outcome = GW_OUTCOME_WROTE_NOTHING;
    throw;
  }

  for (size_t i = 0; i < into.size(); ++i) {
    const at::Tensor& destination = *FromHandle(into[i].as.tensor.handle);
    if (confined[i].sizes() != destination.sizes()) {
      Fail(GW_INVALID_ARGUMENT, "result ", i, " is ", Describe(confined[i]),
           ", and cannot go into ", Describe(destination));
    }
    if (confined[i].is_contiguous() && confined[i].const_data_ptr() == destination.const_data_ptr())
      continue;
    // A few kernels give their out= the layout that they like.
    const Gpus::Scope on_stream(gpus, ToTorch(call.device), call.stream);
    const OwnCalls own_calls;
    Confined(destination).copy_(confined[i].clone());
  }
  *call.outcome = GW_OUTCOME_KEPT_LAYOUTS;
}

}  // namespace gangway::pytorch
