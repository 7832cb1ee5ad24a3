#include "planning.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "attributes.h"
#include "binding.h"
#include "kernels.h"
#include "tensors.h"

namespace gangway::tf {
namespace {

using tensorflow::AttrValue;
using tensorflow::KernelDef;

// Like a function, these take each input where its dtype lives, whatever their kernels declare.
constexpr auto kCallOps = std::to_array<std::string_view>(
    {"PartitionedCall", "StatefulPartitionedCall", "StatelessWhile", "SymbolicGradient", "While"});

absl::Status NoKernel(const Op& op, std::span<const AttrValue> attrs) {
  std::string types;
  for (int i = 0; i < op.def.attr_size(); ++i) {
    if (attrs[i].has_type()) {
      absl::StrAppend(&types, types.empty() ? " with " : ", ", op.def.attr(i).name(), " = ",
                      Summarise(attrs[i]));
    }
  }
  return absl::UnimplementedError(absl::StrCat("TensorFlow has no GPU kernel for it", types));
}

// Whether an input must be on the host for a run on a GPU. `kernel` is null for a function.
absl::StatusOr<bool> NeedsHost(const Op& op, const KernelDef* kernel, const std::string& input,
                               const gw_value& value) {
  const bool declared =
      kernel != nullptr && std::ranges::count(kernel->host_memory_arg(), input) != 0;
  const bool by_dtype = op.is_function || op.takes_functions;
  bool host = false;
  bool device = false;
  for (const gw_value& item : Flatten(value)) {
    const TF_DataType type = TypeOf(item);
    if (type == TF_RESOURCE) continue;  // It stays where it is.
    const bool function_int32 = by_dtype && type == TF_INT32 && !declared;
    if (function_int32 && !op.is_function && std::ranges::count(kCallOps, op.def.name()) == 0) {
      // The kernel would take it on the device, and hand it to a function that reads the host.
      return absl::UnimplementedError(
          absl::StrCat("input '", input, "' passes an int32 to a function"));
    }
    (declared || function_int32 || type == TF_STRING ? host : device) = true;
  }
  if (host && device) {
    return absl::UnimplementedError(
        absl::StrCat("input '", input, "' mixes tensors that a GPU takes in host memory (int32 or ",
                     "string) with others"));
  }
  return host;
}

// `pinned` says that a resource holds the call on a GPU, so a function runs there whatever is in
// it.
absl::Status PlaceOnGpu(Catalog& catalog, const Op& op, const gw_call& call, bool pinned,
                        std::span<uint8_t> flags) {
  const absl::StatusOr<Arguments> arguments = MatchArguments(op, call);
  if (!arguments.ok()) return arguments.status();

  // A tensor attribute is read on the host.
  for (const int index : arguments->attrs) {
    if (index == Arguments::kAbsent) continue;
    const std::span<const gw_value> items = Flatten(call.args[index]);
    if (!items.empty() && items[0].kind == GW_VALUE_TENSOR) flags[index] |= GW_ARG_ON_HOST;
  }
  const absl::StatusOr<std::vector<AttrValue>> attrs =
      ResolveAttributes(catalog, op, call, *arguments, TensorAttrs::kSkip);
  if (!attrs.ok()) return attrs.status();

  absl::StatusOr<std::vector<const Op*>> bodies = FindCallees(catalog, op, call, *arguments);
  if (!bodies.ok()) return bodies.status();
  if (op.is_function) bodies->push_back(&op);
  for (const Op* body : *bodies) {
    // TensorFlow would split it between devices, with transfers that nobody counts.
    if (body->is_function && !body->body_runs_on_gpu && !pinned) {
      return absl::UnimplementedError(
          absl::StrCat("an op in function '", body->def.name(), "' has no GPU kernel"));
    }
  }

  const KernelDef* kernel = nullptr;
  if (!op.is_function) {
    kernel = MatchKernel(op.gpu_kernels, [&](const std::string& name) {
      const int attr = op.FindAttr(name);
      return attr < 0 ? nullptr : &(*attrs)[attr];
    });
    if (kernel == nullptr) return NoKernel(op, *attrs);
  }
  for (int input = 0; input < op.def.input_arg_size(); ++input) {
    const int index = arguments->inputs[input];
    const absl::StatusOr<bool> on_host =
        NeedsHost(op, kernel, op.def.input_arg(input).name(), call.args[index]);
    if (!on_host.ok()) return on_host.status();
    if (*on_host) flags[index] |= GW_ARG_ON_HOST;
  }
  return absl::OkStatus();
}

// Whether Gangway would put some argument in the memory of the call's GPU.
bool UsesDeviceMemory(const gw_call& call, std::span<const uint8_t> flags) {
  for (size_t i = 0; i < call.num_args; ++i) {
    if ((flags[i] & GW_ARG_ON_HOST) != 0) continue;
    for (const gw_value& item : Flatten(call.args[i])) {
      if (item.kind == GW_VALUE_TENSOR && TypeOf(item) != TF_RESOURCE) return true;
    }
  }
  return false;
}

}  // namespace

absl::Status Effects(Catalog& catalog, const Op& op, const gw_call& call,
                     std::span<uint8_t> flags) {
  const absl::StatusOr<Arguments> arguments = MatchArguments(op, call);
  if (!arguments.ok()) return arguments.status();
  const absl::StatusOr<std::vector<const Op*>> callees = FindCallees(catalog, op, call, *arguments);
  if (!callees.ok()) return callees.status();
  // Each op has its own way to pass inputs to its functions, so any input may be the written one.
  const bool callee_writes =
      std::ranges::any_of(*callees, [](const Op* callee) { return !callee->written.empty(); });
  for (size_t input = 0; input < arguments->inputs.size(); ++input) {
    if (callee_writes || (!op.written.empty() && op.written[input])) {
      flags[arguments->inputs[input]] |= GW_ARG_WRITTEN;
    }
  }
  return absl::OkStatus();
}

absl::Status Place(Catalog& catalog, const Op& op, const gw_call& call, std::span<uint8_t> flags) {
  const Context& context = catalog.context();
  const absl::StatusOr<const Device*> resource = ResourceDevice(context, call);
  if (!resource.ok()) return resource.status();

  if (*resource == nullptr) {
    const absl::StatusOr<const Device*> device = context.DeviceAt(call.device);
    if (!device.ok()) return absl::UnimplementedError(device.status().message());
    return PlaceOnGpu(catalog, op, call, /*pinned=*/false, flags);
  }

  const Device& holder = **resource;
  if (!holder.is_gpu()) return absl::UnimplementedError("its resource is on the host");
  absl::Status status = PlaceOnGpu(catalog, op, call, /*pinned=*/true, flags);
  if (absl::IsUnimplemented(status)) {
    return absl::FailedPreconditionError(absl::StrCat("its resource is on ", holder.name, ", but ",
                                                      status.message(),
                                                      ". Create the resource on the host"));
  }
  if (status.ok() && !SamePlace(holder.place, call.device) && UsesDeviceMemory(call, flags)) {
    return Invalid("its resource is on CUDA device ", holder.place.device_id, ", not ",
                   call.device.device_id, ". Run the op there");
  }
  return status;
}

}  // namespace gangway::tf
