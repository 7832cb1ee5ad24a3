#include "op.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <string>

#include "dispatch.h"
#include "error.h"
#include "tensors.h"

namespace gangway::pytorch {
namespace {

// ---- What schemas leave out. Names have no prefix, and stand for every overload. ---------------

struct HiddenWrite {
  std::string_view op;
  std::array<std::string_view, 2> parameters;
  std::string_view only_if;  // a bool parameter, or empty for always
};

constexpr std::array<std::string_view, 2> kRunningStatistics = {"running_mean", "running_var"};

constexpr HiddenWrite kHiddenWrites[] = {
    {"batch_norm", kRunningStatistics, "training"},
    {"native_batch_norm", kRunningStatistics, "training"},
    {"_batch_norm_impl_index", kRunningStatistics, "training"},
    {"cudnn_batch_norm", kRunningStatistics, "training"},
    {"miopen_batch_norm", kRunningStatistics, "training"},
    {"instance_norm", kRunningStatistics, "use_input_stats"},
    {"batch_norm_update_stats", kRunningStatistics},
    {"batch_norm_gather_stats", kRunningStatistics},
    {"batch_norm_gather_stats_with_counts", kRunningStatistics},
    {"_cudnn_rnn", {"dropout_state"}, "train"},
    {"miopen_rnn", {"dropout_state"}, "train"},
    {"_cudnn_rnn_flatten_weight", {"weight_arr"}},
};

// Tensors that a CUDA kernel reads on the host. So it does any called batch_sizes.
struct HostArguments {
  std::string_view op;
  std::array<std::string_view, 3> parameters;
};

constexpr HostArguments kHostArguments[] = {
    {"_pack_padded_sequence", {"lengths"}},
    {"tensor_split", {"tensor_indices_or_sections"}},
    {"_foreach_addcdiv", {"scalars"}},
    {"_foreach_addcdiv_", {"scalars"}},
    {"_foreach_addcmul", {"scalars"}},
    {"_foreach_addcmul_", {"scalars"}},
    {"_nested_from_padded", {"cpu_nested_shape_example"}},
    {"_nested_view_from_buffer", {"nested_size", "nested_strides", "offsets"}},
    {"_nested_view_from_buffer_copy", {"nested_size", "nested_strides", "offsets"}},
    {"_reshape_from_tensor", {"shape"}},
};

// The same, but only if they are on the host already. Their kernels take them from either side.
constexpr HostArguments kEitherSideArguments[] = {
    {"_cudnn_ctc_loss", {"targets", "input_lengths", "target_lengths"}},
    {"_efficient_attention_backward", {"philox_seed", "philox_offset"}},
    {"_scaled_dot_product_efficient_attention_backward", {"philox_seed", "philox_offset"}},
};

// clang-format off

// Their results alias an argument, though the schema does not say so. After `set_` and `set_data`,
// `self` aliases the source.
constexpr std::string_view kHiddenViews[] = {
    "_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "atleast_1d",
    "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "align_as", "align_tensors",
    "unflatten_dense_tensors", "data", "set_", "set_data"};

// The schema declares an alias, but they return their argument only when there is nothing to do.
constexpr std::string_view kAccidentalViews[] = {
    "to", "contiguous", "resolve_conj", "resolve_neg", "pin_memory", "coalesce",
    "_autocast_to_full_precision", "_autocast_to_reduced_precision"};

// Stateful without being random.
constexpr std::string_view kStateful[] = {
    "_print", "from_file", "_cufft_clear_plan_cache", "_cufft_get_plan_cache_size",
    "_cufft_get_plan_cache_max_size", "_cufft_set_plan_cache_max_size"};

constexpr std::string_view kUninitialised[] = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
    "resize", "resize_", "resize_as", "resize_as_"};

constexpr std::string_view kTakeHostScalars[] = {
    "add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "eq", "ne", "lt", "le", "gt", "ge"};

// clang-format on

template <size_t N>
bool Contains(const std::string_view (&names)[N], std::string_view name) {
  return std::ranges::count(names, name) != 0;
}

// ---- Schemas ------------------------------------------------------------------------------------

Kind KindOf(const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::TensorType:
      return Kind::kTensor;
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return Kind::kInt;
    case c10::TypeKind::FloatType:
    case c10::TypeKind::SymFloatType:
      return Kind::kFloat;
    case c10::TypeKind::BoolType:
    case c10::TypeKind::SymBoolType:
      return Kind::kBool;
    case c10::TypeKind::NumberType:
      return Kind::kScalar;
    case c10::TypeKind::StringType:
      return Kind::kString;
    case c10::TypeKind::ScalarTypeType:
      return Kind::kDtype;
    case c10::TypeKind::DeviceObjType:
      return Kind::kDevice;
    case c10::TypeKind::LayoutType:
      return Kind::kLayout;
    case c10::TypeKind::MemoryFormatType:
      return Kind::kMemoryFormat;
    case c10::TypeKind::GeneratorType:
      return Kind::kGenerator;
    case c10::TypeKind::StreamObjType:
      return Kind::kStream;
    case c10::TypeKind::StorageType:
      return Kind::kStorage;
    case c10::TypeKind::ClassType:
      return Kind::kObject;
    default:
      return Kind::kUnsupported;
  }
}

// Replaces `type` by what it contains if it is of the given kind.
bool Unwrap(c10::TypePtr& type, c10::TypeKind kind) {
  if (type->kind() != kind) return false;
  type = type->containedType(0);
  return true;
}

bool IsView(const c10::FunctionSchema& schema, std::string_view name) {
  const auto& arguments = schema.arguments();
  if (Contains(kHiddenViews, name)) return std::ranges::none_of(arguments, &c10::Argument::is_out);
  return !Contains(kAccidentalViews, name) &&
         std::ranges::any_of(arguments, [](const c10::Argument& argument) {
           return argument.alias_info() != nullptr && !argument.alias_info()->isWrite();
         });
}

HostUse HostUseOf(std::string_view op, std::string_view parameter, size_t position) {
  const auto names_it = [&](const HostArguments& entry) {
    return entry.op == op && std::ranges::count(entry.parameters, parameter) != 0;
  };
  if (parameter == "batch_sizes" || std::ranges::any_of(kHostArguments, names_it))
    return HostUse::kAlways;
  if (std::ranges::any_of(kEitherSideArguments, names_it)) return HostUse::kIfThere;
  // Only the second operand, so that the first keeps the op on the GPU.
  return position == 1 && Contains(kTakeHostScalars, op) ? HostUse::kIfScalarThere
                                                         : HostUse::kNever;
}

bool StaysOnHost(HostUse use, const gw_value& argument) {
  if (use == HostUse::kNever || argument.kind != GW_VALUE_TENSOR) return false;
  if (use == HostUse::kAlways) return true;
  if (argument.as.tensor.handle == nullptr) return false;
  const at::Tensor& tensor = *FromHandle(argument.as.tensor.handle);
  return OpaqueKind(tensor) == nullptr && tensor.is_cpu() &&
         (use == HostUse::kIfThere || tensor.dim() == 0);
}

c10::OperatorHandle LookUp(std::string_view full_name) {
  const size_t dot = std::min(full_name.find('.'), full_name.size());
  const std::string name(full_name.substr(0, dot));
  std::string overload(full_name.substr(std::min(dot + 1, full_name.size())));
  if (overload == "default") overload.clear();
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  if (auto op = dispatcher.findSchema({name, overload})) {
    // Its entry must stay, even if its library goes.
    std::ignore = new c10::RegistrationHandleRAII(dispatcher.registerName(op->operator_name()));
    return *op;
  }
  std::vector<std::string> overloads;
  for (const c10::OperatorName& other : dispatcher.getAllOpNames()) {
    if (other.name == name && dispatcher.findSchema(other)) overloads.push_back(toString(other));
  }
  if (overloads.empty()) Fail(GW_NOT_FOUND, "PyTorch has no op ", full_name);
  std::ranges::sort(overloads);
  Fail(GW_NOT_FOUND, "PyTorch has no op ", full_name, ". Its overloads are ",
       c10::Join(", ", overloads));
}

}  // namespace

Parameter Digest(const c10::Argument& argument) {
  Parameter parameter{.schema = &argument};
  c10::TypePtr type = argument.real_type();
  parameter.optional = Unwrap(type, c10::TypeKind::OptionalType);
  if (Unwrap(type, c10::TypeKind::ListType)) {
    // Kernels take a list of plain integers for SymInt[].
    parameter.item_type = KindOf(*type) == Kind::kInt ? c10::TypePtr(c10::IntType::get()) : type;
    parameter.optional_items = Unwrap(type, c10::TypeKind::OptionalType);
  }
  parameter.kind = KindOf(*type);
  parameter.written = IsWritten(argument);
  return parameter;
}

bool IsComposite(const c10::OperatorHandle& op) {
  return op.schema().name().starts_with(kOpPrefix) &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

const gw_op* FindOp(const char* name, uint32_t* flags) {
  static std::mutex mutex;
  // Never destroyed: workers may still run ops while the process exits.
  static auto& ops = *new std::map<std::string, gw_op, std::less<>>;
  const std::scoped_lock lock(mutex);
  auto found = ops.find(name);
  if (found != ops.end() && !found->second.IsStillDefined()) {
    std::ignore = new auto(ops.extract(found));  // Runtimes may refer to it.
    found = ops.end();
  }
  if (found == ops.end()) found = ops.try_emplace(name, LookUp(name)).first;
  *flags = found->second.flags;
  return &found->second;
}

void ListOps(gw_bytes_sink* sink) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& op : dispatcher.getAllOpNames()) {
    if (!dispatcher.findSchema(op)) continue;
    const std::string name = toString(op);
    sink->add(sink, {name.data(), name.size()});
  }
}

Arguments Bind(const gw_call& call) {
  const gw_op& op = *call.op;
  Arguments arguments;
  arguments.resize_for_overwrite(op.parameters.size());
  for (const gw_value*& argument : arguments) argument = nullptr;
  for (size_t i = 0; i < call.num_args; ++i) {
    const char* name = call.names != nullptr ? call.names[i] : nullptr;
    if (name == nullptr && i >= op.num_positional) {
      Fail(GW_INVALID_ARGUMENT, "too many positional arguments: it takes ", op.num_positional,
           ". Its schema is ", op.schema);
    }
    const std::optional<size_t> index = name != nullptr ? op.IndexOf(name) : i;
    if (!index) {
      if (HasFlag(call, GW_CALL_INTO) && std::string_view(name) == "into") continue;
      Fail(GW_INVALID_ARGUMENT, "there is no argument '", name, "'. Its schema is ", op.schema);
    }
    if (arguments[*index] != nullptr) {
      Fail(GW_INVALID_ARGUMENT, "argument '", op.parameters[*index].schema->name(),
           "' is given twice");
    }
    arguments[*index] = &call.args[i];
  }
  return arguments;
}

bool IsWritten(const Parameter& parameter, const Arguments& arguments) {
  if (!parameter.written_if) return parameter.written;
  const gw_value* mode = arguments[*parameter.written_if];
  const bool off = mode != nullptr && (mode->kind == GW_VALUE_BOOL || mode->kind == GW_VALUE_INT) &&
                   mode->as.integer == 0;
  return !off;
}

void Effects(const gw_call& call, uint8_t* arg_flags) {
  const Arguments arguments = Bind(call);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] != nullptr && IsWritten(call.op->parameters[i], arguments)) {
      arg_flags[arguments[i] - call.args] = GW_ARG_WRITTEN;
    }
  }
}

void Place(const gw_call& call, uint8_t* arg_flags) {
  const gw_op& op = *call.op;
  if (!op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA)) {
    Fail(GW_UNIMPLEMENTED, "PyTorch has no CUDA kernel for it");
  }
  if (!op.takes_host_tensors) return;
  const Arguments arguments = Bind(call);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] != nullptr && StaysOnHost(op.parameters[i].host_use, *arguments[i]))
      arg_flags[arguments[i] - call.args] = GW_ARG_ON_HOST;
  }
}

}  // namespace gangway::pytorch

gw_op::gw_op(c10::OperatorHandle op)
    : handle(std::move(op)),
      schema(handle.schema()),
      is_aten(schema.name().starts_with(gangway::pytorch::kOpPrefix)) {
  namespace pytorch = gangway::pytorch;
  // The tables know ATen's ops alone.
  const std::string_view name =
      std::string_view(schema.name()).substr(is_aten ? sizeof(pytorch::kOpPrefix) - 1 : 0);

  for (const c10::Argument& argument : schema.arguments()) {
    parameters.push_back(pytorch::Digest(argument));
    parameters.back().host_use = pytorch::HostUseOf(name, argument.name(), parameters.size() - 1);
    takes_host_tensors |= parameters.back().host_use != pytorch::HostUse::kNever;
    if (!argument.kwarg_only()) ++num_positional;
  }
  for (const pytorch::HiddenWrite& write : pytorch::kHiddenWrites) {
    if (write.op != name) continue;
    for (std::string_view written : write.parameters) {
      const std::optional<size_t> index = IndexOf(written);
      if (!index) continue;
      parameters[*index].written = true;
      parameters[*index].written_if = IndexOf(write.only_if);
    }
  }

  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].written) may_be_written.push_back(i);
  }
  if (!may_be_written.empty()) flags |= GW_OP_WRITES;
  if (std::ranges::none_of(parameters,
                           [](const auto& each) { return each.written_if.has_value(); }))
    flags |= GW_OP_FIXED_EFFECTS;
  // After t_ or resize_, callers rely on the tensor still aliasing what it did.
  if (pytorch::IsView(schema, name) || handle.hasTag(at::Tag::inplace_view)) flags |= GW_OP_VIEW;
  // An extension's op may do anything, and its schema need not say so. Nor does that of an op that
  // has nothing to show, such as an assertion.
  if (!is_aten || (schema.returns().empty() && (flags & GW_OP_WRITES) == 0) ||
      handle.hasTag(at::Tag::nondeterministic_seeded) ||
      std::ranges::count(parameters, pytorch::Kind::kGenerator, &pytorch::Parameter::kind) != 0 ||
      pytorch::Contains(pytorch::kStateful, name)) {
    flags |= GW_OP_STATEFUL;
  }
  if (pytorch::IsComposite(handle)) flags |= GW_OP_COMPOSITE;
  if (pytorch::Contains(pytorch::kUninitialised, name)) flags |= GW_OP_UNINITIALISED;
  // An op that takes a tensor, such as ones_like, follows that tensor's device by itself.
  if (std::ranges::count(parameters, pytorch::Kind::kTensor, &pytorch::Parameter::kind) == 0) {
    device_index = IndexOf("device");
  }
  guard = pytorch::GuardFor(name);
  for (const c10::Argument& result : schema.returns())
    returned.push_back(pytorch::WrittenAndReturned(schema, result));

  // PyTorch generates that kernel alike for all such ops, but for those that change a layout.
  if (!is_aten || !handle.hasKernelForDispatchKey(c10::DispatchKey::ADInplaceOrView)) return;
  const auto is_returned = [&](size_t i) { return std::ranges::count(returned, i) == 1; };
  const uint32_t effects = flags & (GW_OP_VIEW | GW_OP_WRITES);
  if (effects == GW_OP_WRITES && std::ranges::all_of(may_be_written, is_returned))
    versioning = pytorch::Versioning::kCountWrites;
  if (effects == GW_OP_VIEW && schema.arguments()[0].type()->kind() == c10::TypeKind::TensorType)
    versioning = pytorch::Versioning::kShareWithSelf;
}
