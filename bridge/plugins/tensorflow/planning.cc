// What Gangway asks about a call before it runs: which arguments it writes, and where it can run.
#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "attributes.h"
#include "binding.h"
#include "execute.h"
#include "tensors.h"

namespace gangway::tf {
namespace {

// Like a function, these take each input where its dtype lives, whatever their kernels declare.
constexpr auto kCallOps = std::to_array<std::string_view>(
    {"PartitionedCall", "StatefulPartitionedCall", "StatelessWhile", "SymbolicGradient", "While"});

[[noreturn]] void NoKernel(const Op& op, std::span<const AttrValue> attrs) {
  std::string types;
  for (int i = 0; i < std::ssize(op.def.attr); ++i) {
    if (attrs[i].Is(AttrValue::kType)) {
      types +=
          Cat(types.empty() ? " with " : ", ", op.def.attr[i].name, " = ", Summarise(attrs[i]));
    }
  }
  Fail(GW_UNIMPLEMENTED, "TensorFlow has no GPU kernel for it", types);
}

// Whether an input must be on the host for a run on a GPU. `kernel` is null for a function.
bool NeedsHost(const Op& op, const KernelDef* kernel, const std::string& input,
               const gw_value& value) {
  const bool declared =
      kernel != nullptr && std::ranges::count(kernel->host_memory_arg, input) != 0;
  const bool by_dtype = op.is_function || op.takes_functions;
  bool host = false;
  bool device = false;
  for (const gw_value& item : Flatten(value)) {
    const TF_DataType type = TypeOf(item);
    if (type == TF_RESOURCE) continue;  // It stays where it is.
    const bool function_int32 = by_dtype && type == TF_INT32 && !declared;
    if (function_int32 && !op.is_function && std::ranges::count(kCallOps, op.def.name) == 0) {
      // The kernel would take it on the device, and hand it to a function that reads the host.
      Fail(GW_UNIMPLEMENTED, "input '", input, "' passes an int32 to a function");
    }
    (declared || function_int32 || type == TF_STRING ? host : device) = true;
  }
  if (host && device) {
    Fail(GW_UNIMPLEMENTED, "input '", input,
         "' mixes tensors that a GPU takes in host memory (int32 or string) with others");
  }
  return host;
}

// `pinned` says that a resource holds the call on a GPU, so a function runs there whatever is in
// it.
void PlaceOnGpu(Catalog& catalog, const Op& op, const gw_call& call, bool pinned,
                std::span<uint8_t> flags) {
  const Arguments arguments = MatchArguments(op, call);

  // A tensor attribute is read on the host.
  for (const int index : arguments.attrs) {
    if (index == Arguments::kAbsent) continue;
    const std::span<const gw_value> items = Flatten(call.args[index]);
    if (!items.empty() && items[0].kind == GW_VALUE_TENSOR) flags[index] |= GW_ARG_ON_HOST;
  }
  const std::vector<AttrValue> attrs =
      ResolveAttributes(catalog, op, call, arguments, TensorAttrs::kSkip);

  std::vector<const Op*> bodies = FindCallees(catalog, op, call, arguments);
  if (op.is_function) bodies.push_back(&op);
  for (const Op* body : bodies) {
    // TensorFlow would split it between devices, with transfers that nobody counts.
    if (body->is_function && !body->body_runs_on_gpu && !pinned) {
      Fail(GW_UNIMPLEMENTED, "an op in function '", body->def.name, "' has no GPU kernel");
    }
  }

  const KernelDef* kernel = nullptr;
  if (!op.is_function) {
    kernel = MatchKernel(op, [&](const std::string& name) {
      const int attr = op.FindAttr(name);
      return attr < 0 ? nullptr : &attrs[attr];
    });
    if (kernel == nullptr) NoKernel(op, attrs);
  }
  for (int input = 0; input < std::ssize(op.def.input_arg); ++input) {
    const int index = arguments.inputs[input];
    if (NeedsHost(op, kernel, op.def.input_arg[input].name, call.args[index]))
      flags[index] |= GW_ARG_ON_HOST;
  }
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

void Effects(Catalog& catalog, const Op& op, const gw_call& call, std::span<uint8_t> flags) {
  const Arguments arguments = MatchArguments(op, call);
  const std::vector<const Op*> callees = FindCallees(catalog, op, call, arguments);
  // Each op has its own way to pass inputs to its functions, so any input may be the written one.
  const bool callee_writes =
      std::ranges::any_of(callees, [](const Op* callee) { return !callee->written.empty(); });
  for (size_t input = 0; input < arguments.inputs.size(); ++input) {
    if (callee_writes || (!op.written.empty() && op.written[input])) {
      flags[arguments.inputs[input]] |= GW_ARG_WRITTEN;
    }
  }
}

void Place(Catalog& catalog, const Op& op, const gw_call& call, std::span<uint8_t> flags) {
  const Context& context = catalog.context();
  const Device* holder = ResourceDevice(context, call);
  if (holder == nullptr) {
    try {
      context.DeviceAt(call.device);
    } catch (const sdk::Error& failure) {
      Fail(GW_UNIMPLEMENTED, failure.what());
    }
    return PlaceOnGpu(catalog, op, call, /*pinned=*/false, flags);
  }

  if (!holder->is_gpu()) Fail(GW_UNIMPLEMENTED, "its resource is on the host");
  try {
    PlaceOnGpu(catalog, op, call, /*pinned=*/true, flags);
  } catch (const sdk::Error& failure) {
    if (failure.code() != GW_UNIMPLEMENTED) throw;
    Fail(GW_FAILED_PRECONDITION, "its resource is on ", holder->name, ", but ", failure.what(),
         ". Create the resource on the host");
  }
  if (!SamePlace(holder->place, call.device) && UsesDeviceMemory(call, flags)) {
    Reject("its resource is on CUDA device ", holder->place.device_id, ", not ",
           call.device.device_id, ". Run the op there");
  }
}

}  // namespace gangway::tf
