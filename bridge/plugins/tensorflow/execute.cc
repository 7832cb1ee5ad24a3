#include "execute.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "attributes.h"
#include "binding.h"
#include "dtypes.h"
#include "tensors.h"

namespace gangway::tf {
namespace {

using tensorflow::AttrValue;
using tensorflow::OpDef;

// An attribute can ask for any number of results, and TensorFlow sizes arrays by it unchecked.
constexpr int kMaxResults = 1 << 16;

// These return their function's results. Where Tout disagrees, TensorFlow makes up empty ones.
constexpr auto kReturnTout = std::to_array<std::string_view>(
    {"Case", "If", "PartitionedCall", "StatefulPartitionedCall", "StatelessCase", "StatelessIf"});

absl::Status CheckTout(const Op& callee, const AttrValue& tout) {
  const auto& outputs = callee.def.output_arg();
  if (std::ranges::any_of(outputs, IsList)) return absl::OkStatus();
  const auto agree = [](const OpDef::ArgDef& output, int type) {
    return !output.type_attr().empty() || output.type() == type;
  };
  if (std::ranges::equal(outputs, tout.list().type(), agree)) return absl::OkStatus();
  return Invalid("attribute 'Tout' is ", Summarise(tout), ", which is not what '",
                 callee.def.name(), "' returns. List the types of its ", outputs.size(),
                 " results");
}

absl::Status CountOutputs(const Op& op, std::span<const AttrValue> attrs, gw_prepared& prepared) {
  for (const OpDef::ArgDef& output : op.def.output_arg()) {
    int64_t count = 1;
    if (IsList(output)) {
      const bool numbered = !output.number_attr().empty();
      const int attr = op.FindAttr(numbered ? output.number_attr() : output.type_list_attr());
      if (attr < 0) return Invalid("output '", output.name(), "' uses an undeclared attribute");
      count = numbered ? attrs[attr].i() : attrs[attr].list().type_size();
    }
    if (count < 0 || count > kMaxResults - prepared.num_results) {
      return Invalid("output '", output.name(), "' would have ", count,
                     " tensors. An op can have from 0 to ", kMaxResults, " results");
    }
    prepared.outputs.push_back({.count = static_cast<int>(count), .is_list = IsList(output)});
    prepared.num_results += static_cast<int>(count);
  }
  return absl::OkStatus();
}

auto OpaqueTypes(const gw_call& call) {
  decltype(gw_prepared::opaque_types) types;
  for (const gw_value& argument : std::span(call.args, call.num_args)) {
    for (const gw_value& item : Flatten(argument)) {
      if (item.kind == GW_VALUE_TENSOR && item.as.tensor.form == GW_FORM_OPAQUE) [[unlikely]] {
        types.push_back(static_cast<TF_DataType>(TypeOf(item)));
      }
    }
  }
  return types;
}

[[gnu::cold]] absl::Status PrepareOn(const Device& device, Catalog& catalog, const Op& op,
                                     const gw_call& call, gw_prepared* prepared) {
  prepared->op = nullptr;
  prepared->device = &device;
  prepared->opaque_types = OpaqueTypes(call);
  prepared->outputs.clear();
  prepared->num_results = 0;
  const absl::StatusOr<Arguments> arguments = MatchArguments(op, call);
  if (!arguments.ok()) return arguments.status();
  const absl::StatusOr<std::vector<AttrValue>> attrs =
      ResolveAttributes(catalog, op, call, *arguments, TensorAttrs::kRead);
  if (!attrs.ok()) return attrs.status();
  if (std::ranges::count(kReturnTout, op.def.name()) != 0) {
    const absl::StatusOr<std::vector<const Op*>> callees =
        FindCallees(catalog, op, call, *arguments);
    if (!callees.ok()) return callees.status();
    for (const Op* callee : *callees) {
      GW_TF_RETURN_IF_ERROR(CheckTout(*callee, (*attrs)[op.FindAttr("Tout")]));
    }
  }

  prepared->inputs = arguments->inputs;
  GW_TF_RETURN_IF_ERROR(CountOutputs(op, *attrs, *prepared));
  absl::StatusOr<OpPtr> made = catalog.context().NewOp(op.def.name(), device);
  if (!made.ok()) return made.status();

  // TensorFlow may point a function call at a copy that is specialised for its inputs' values.
  // And calls that are alike may differ in the contents of a tensor that an attribute holds.
  prepared->reusable = !op.is_function && !op.takes_functions;
  const CallStatus status;
  std::string bytes;
  for (int i = 0; i < op.def.attr_size(); ++i) {
    const AttrValue& value = (*attrs)[i];
    const std::string& name = op.def.attr(i).name();
    if (value.has_tensor() || value.list().tensor_size() != 0) prepared->reusable = false;
    if (!value.SerializeToString(&bytes)) return Invalid("attribute '", name, "' is too large");
    TFE_OpSetAttrValueProto(made->get(), name.c_str(), bytes.data(), bytes.size(), status);
    GW_TF_RETURN_IF_ERROR(Prefix(status.Get(), "attribute '", name, "': "));
  }
  prepared->op = *std::move(made);
  return absl::OkStatus();
}

// TensorFlow treats two logical devices in one place as strangers, and Gangway cannot tell them
// apart. Gives `handle` under the name that an op on `device` expects, or null if it has it.
[[gnu::cold]] absl::StatusOr<HandlePtr> Align(const Context& context, TFE_TensorHandle* handle,
                                              const Device& device) {
  const absl::StatusOr<const Device*> holder = context.HolderOf(handle);
  if (!holder.ok()) return holder.status();
  const Device& expected = SamePlace((*holder)->place, device.place) ? device : context.host();
  if (*holder == &expected || !SamePlace((*holder)->place, expected.place) ||
      TFE_TensorHandleDataType(handle) == TF_RESOURCE) {
    return nullptr;
  }
  return Relabel(context, handle, expected);
}

[[gnu::noinline]] absl::Status CheckRanks(const Op& op, const gw_call& call,
                                          const gw_prepared& prepared, const CallStatus& status) {
  for (size_t i = 0; i < op.input_ranks.size(); ++i) {
    const int rank =
        TFE_TensorHandleNumDims(FromAbi(call.args[prepared.inputs[i]].as.tensor.handle), status);
    GW_TF_RETURN_IF_ERROR(status.Get());
    if (rank == op.input_ranks[i]) continue;
    return Invalid("input '", op.def.input_arg(static_cast<int>(i)).name(), "' has rank ", rank,
                   ". Reshape it to rank ", op.input_ranks[i]);
  }
  return absl::OkStatus();
}

absl::Status AddInputs(const Context& context, const Op& op, const gw_call& call,
                       const Device& device, const gw_prepared& prepared, TFE_Op* to,
                       const CallStatus& status) {
  if (!op.input_ranks.empty()) GW_TF_RETURN_IF_ERROR(CheckRanks(op, call, prepared, status));
  for (const int index : prepared.inputs) {
    // One at a time even for a list: the attributes are set, so nothing is left to infer.
    for (const gw_value& item : Flatten(call.args[index])) {
      TFE_TensorHandle* handle = FromAbi(item.as.tensor.handle);
      if (handle == nullptr) return Invalid("argument ", index, " is a tensor with no handle");
      if (op.max_input_rank) [[unlikely]] {
        const int rank = TFE_TensorHandleNumDims(handle, status);
        GW_TF_RETURN_IF_ERROR(status.Get());
        if (rank > *op.max_input_rank) {
          return Invalid("argument ", index, " has rank ", rank,
                         ", so the result could pass TensorFlow's limit of ", kMaxRank,
                         ". Reshape it to rank ", *op.max_input_rank, " or less");
        }
      }
      HandlePtr aligned;
      if (context.has_aliases()) [[unlikely]] {
        absl::StatusOr<HandlePtr> relabelled = Align(context, handle, device);
        if (!relabelled.ok()) return relabelled.status();
        aligned = *std::move(relabelled);
      }
      TFE_OpAddInput(to, aligned ? aligned.get() : handle, status);
      GW_TF_RETURN_IF_ERROR(status.Get());
    }
  }
  return absl::OkStatus();
}

// Holds an op's results until the sink takes them.
class Results {
 public:
  explicit Results(int count) : handles_(count) {}
  Results(const Results&) = delete;
  Results& operator=(const Results&) = delete;
  ~Results() {
    for (TFE_TensorHandle* handle : handles_) TFE_DeleteTensorHandle(handle);
  }

  absl::Status Run(TFE_Op* op, const CallStatus& status) {
    int count = static_cast<int>(handles_.size());
    TFE_Execute(op, handles_.data(), &count, status);
    if (!status.ok()) {
      // TensorFlow has released what it made, and may have left the pointers behind.
      handles_.clear();
      return status.Get();
    }
    if (std::cmp_equal(count, handles_.size())) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("it gave ", count, " results, but had ", handles_.size(),
                     " when it was looked up. Register a changed function under a new name"));
  }

  void Deliver(std::span<const gw_prepared::Output> outputs, gw_result_sink& sink) {
    if (outputs.size() != 1 || outputs[0].is_list) return DeliverSeveral(outputs, sink);
    const gw_value only = {.kind = GW_VALUE_TENSOR, .as = {.tensor = {ToAbi(handles_[0])}}};
    handles_.clear();
    sink.set(&sink, &only, 1);
  }

 private:
  [[gnu::noinline]] void DeliverSeveral(std::span<const gw_prepared::Output> outputs,
                                        gw_result_sink& sink) {
    absl::InlinedVector<gw_value, 4> tensors;
    for (TFE_TensorHandle* handle : handles_) {
      tensors.push_back({.kind = GW_VALUE_TENSOR, .as = {.tensor = {ToAbi(handle)}}});
    }
    absl::InlinedVector<gw_value, 4> values;
    const gw_value* next = tensors.data();
    for (const auto& [count, is_list] : outputs) {
      values.push_back(is_list ? gw_value{.kind = GW_VALUE_LIST,
                                          .as = {.list = {next, static_cast<size_t>(count)}}}
                               : *next);
      next += count;
    }
    handles_.clear();
    sink.set(&sink, values.data(), values.size());
  }

  absl::InlinedVector<TFE_TensorHandle*, 4> handles_;
};

absl::StatusOr<const Device*> ChooseDevice(const Context& context, const gw_call& call) {
  if (context.devices().size() > 1) [[unlikely]] {
    absl::StatusOr<const Device*> resource = ResourceDevice(context, call);
    if (!resource.ok() || *resource != nullptr) return resource;
  }
  return context.DeviceAt(call.device);
}

absl::Status Run(Catalog& catalog, const Op& op, const gw_call& call, gw_prepared& prepared,
                 uint32_t& outcome, gw_result_sink& sink) {
  const Context& context = catalog.context();
  const absl::StatusOr<const Device*> device = ChooseDevice(context, call);
  if (!device.ok()) return device.status();
  if (prepared.op == nullptr || prepared.device != *device ||
      (!prepared.opaque_types.empty() && prepared.opaque_types != OpaqueTypes(call))) [[unlikely]] {
    GW_TF_RETURN_IF_ERROR(PrepareOn(**device, catalog, op, call, &prepared));
  }
  // An op that still holds inputs would keep their memory alive, so it goes unless all goes well.
  OpPtr running = std::move(prepared.op);
  const CallStatus status;
  GW_TF_RETURN_IF_ERROR(AddInputs(context, op, call, **device, prepared, running.get(), status));
  // TensorFlow writes over an input only if it owns the memory and nothing else refers to it.
  if (call.release_args != nullptr) call.release_args(call.release_args_context);
  Results results(prepared.num_results);
  outcome = 0;
  {
    const Context::ExecutionScope scope(context, **device);
    GW_TF_RETURN_IF_ERROR(results.Run(running.get(), status));
  }
  results.Deliver(prepared.outputs, sink);
  // A run drops the op's inputs and keeps the rest, unless TensorFlow ran a rewritten op instead.
  if (prepared.reusable && TFE_OpGetFlatInputCount(running.get(), status) == 0)
    prepared.op = std::move(running);
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status RunUnprepared(Catalog& catalog, const Op& op, const gw_call& call,
                                             gw_result_sink& sink) {
  gw_prepared once;
  uint32_t ignored = 0;
  return Run(catalog, op, call, once, ignored, sink);
}

}  // namespace

absl::Status Prepare(Catalog& catalog, const Op& op, const gw_call& call, gw_prepared& prepared) {
  const absl::StatusOr<const Device*> device = ChooseDevice(catalog.context(), call);
  return device.ok() ? PrepareOn(**device, catalog, op, call, &prepared) : device.status();
}

absl::Status Execute(Catalog& catalog, const Op& op, const gw_call& call, gw_result_sink& sink) {
  if (call.struct_size <= offsetof(gw_call, prepared) || call.prepared == nullptr ||
      call.outcome == nullptr) {
    return RunUnprepared(catalog, op, call, sink);
  }
  return Run(catalog, op, call, *call.prepared, *call.outcome = GW_OUTCOME_WROTE_NOTHING, sink);
}

}  // namespace gangway::tf
