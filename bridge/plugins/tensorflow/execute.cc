#include "execute.h"

#include <algorithm>
#include <array>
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

// An attribute can ask for any number of results, and TensorFlow sizes arrays by it unchecked.
constexpr int kMaxResults = 1 << 16;

// These return their function's results. Where Tout disagrees, TensorFlow makes up empty ones.
constexpr auto kReturnTout = std::to_array<std::string_view>(
    {"Case", "If", "PartitionedCall", "StatefulPartitionedCall", "StatelessCase", "StatelessIf"});

void CheckTout(const Op& callee, const AttrValue& tout) {
  const auto& outputs = callee.def.output_arg;
  if (std::ranges::any_of(outputs, &OpDef::ArgDef::is_list)) return;
  const auto agree = [](const OpDef::ArgDef& output, const AttrValue::Item& type) {
    return !output.type_attr.empty() || output.type == type.integer;
  };
  if (std::ranges::equal(outputs, tout.items, agree)) return;
  Reject("attribute 'Tout' is ", Summarise(tout), ", which is not what '", callee.def.name,
         "' returns. List the types of its ", outputs.size(), " results");
}

void CountOutputs(const Op& op, std::span<const AttrValue> attrs, gw_prepared& prepared) {
  for (const OpDef::ArgDef& output : op.def.output_arg) {
    int64_t count = 1;
    if (output.is_list()) {
      const bool numbered = !output.number_attr.empty();
      const int attr = op.FindAttr(numbered ? output.number_attr : output.type_list_attr);
      if (attr < 0) Reject("output '", output.name, "' uses an undeclared attribute");
      count = numbered ? attrs[attr].items.at(0).integer : std::ssize(attrs[attr].items);
    }
    if (count < 0 || count > kMaxResults - prepared.num_results) {
      Reject("output '", output.name, "' would have ", count, " tensors. An op can have from 0 to ",
             kMaxResults, " results");
    }
    prepared.outputs.push_back({.count = static_cast<int>(count), .is_list = output.is_list()});
    prepared.num_results += static_cast<int>(count);
  }
}

auto OpaqueTypes(const gw_call& call) {
  decltype(gw_prepared::opaque_types) types;
  for (const gw_value& argument : std::span(call.args, call.num_args)) {
    for (const gw_value& item : Flatten(argument)) {
      if (item.kind == GW_VALUE_TENSOR && item.as.tensor.form == GW_FORM_OPAQUE) [[unlikely]] {
        types.push_back(TypeOf(item));
      }
    }
  }
  return types;
}

[[gnu::cold]] void PrepareOn(const Device& device, Catalog& catalog, const Op& op,
                             const gw_call& call, gw_prepared* prepared) {
  prepared->op = nullptr;
  prepared->device = &device;
  prepared->opaque_types = OpaqueTypes(call);
  prepared->outputs.clear();
  prepared->num_results = 0;
  const Arguments arguments = MatchArguments(op, call);
  const std::vector<AttrValue> attrs =
      ResolveAttributes(catalog, op, call, arguments, TensorAttrs::kRead);
  if (std::ranges::count(kReturnTout, op.def.name) != 0) {
    for (const Op* callee : FindCallees(catalog, op, call, arguments)) {
      CheckTout(*callee, attrs[op.FindAttr("Tout")]);
    }
  }

  prepared->inputs = arguments.inputs;
  CountOutputs(op, attrs, *prepared);
  OpPtr made = catalog.context().NewOp(op.def.name, device);

  // TensorFlow may point a function call at a copy that is specialised for its inputs' values.
  // And calls that are alike may differ in the contents of a tensor that an attribute holds.
  prepared->reusable = !op.is_function && !op.takes_functions;
  const CallStatus status;
  for (int i = 0; i < std::ssize(op.def.attr); ++i) {
    const AttrValue& value = attrs[i];
    const std::string& name = op.def.attr[i].name;
    if (value.Has(AttrValue::kTensor)) prepared->reusable = false;
    const std::string bytes = value.Encode();
    if (!std::in_range<int>(bytes.size())) Reject("attribute '", name, "' is too large");
    TFE_OpSetAttrValueProto(made.get(), name.c_str(), bytes.data(), bytes.size(), status);
    status.Check("attribute '", name, "': ");
  }
  prepared->op = std::move(made);
}

// TensorFlow treats two logical devices in one place as strangers, and Gangway cannot tell them
// apart. Gives `handle` under the name that an op on `device` expects, or null if it has it.
[[gnu::cold]] HandlePtr Align(const Context& context, TFE_TensorHandle* handle,
                              const Device& device) {
  const Device& holder = context.HolderOf(handle);
  const Device& expected = SamePlace(holder.place, device.place) ? device : context.host();
  if (&holder == &expected || !SamePlace(holder.place, expected.place) ||
      TFE_TensorHandleDataType(handle) == TF_RESOURCE) {
    return nullptr;
  }
  return Relabel(context, handle, expected);
}

[[gnu::noinline]] void CheckRanks(const Op& op, const gw_call& call, const gw_prepared& prepared,
                                  const CallStatus& status) {
  for (size_t i = 0; i < op.input_ranks.size(); ++i) {
    const int rank =
        TFE_TensorHandleNumDims(FromAbi(call.args[prepared.inputs[i]].as.tensor.handle), status);
    status.Check();
    if (rank == op.input_ranks[i]) continue;
    Reject("input '", op.def.input_arg[i].name, "' has rank ", rank, ". Reshape it to rank ",
           op.input_ranks[i]);
  }
}

void AddInputs(const Context& context, const Op& op, const gw_call& call, const Device& device,
               const gw_prepared& prepared, TFE_Op* to, const CallStatus& status) {
  if (!op.input_ranks.empty()) CheckRanks(op, call, prepared, status);
  for (const int index : prepared.inputs) {
    // One at a time even for a list: the attributes are set, so nothing is left to infer.
    for (const gw_value& item : Flatten(call.args[index])) {
      TFE_TensorHandle* handle = FromAbi(item.as.tensor.handle);
      if (handle == nullptr) Reject("argument ", index, " is a tensor with no handle");
      if (op.max_input_rank) [[unlikely]] {
        const int rank = TFE_TensorHandleNumDims(handle, status);
        status.Check();
        if (rank > *op.max_input_rank) {
          Reject("argument ", index, " has rank ", rank,
                 ", so the result could pass TensorFlow's limit of ", kMaxRank,
                 ". Reshape it to rank ", *op.max_input_rank, " or less");
        }
      }
      HandlePtr aligned;
      if (context.has_aliases()) [[unlikely]] {
        aligned = Align(context, handle, device);
      }
      TFE_OpAddInput(to, aligned ? aligned.get() : handle, status);
      status.Check();
    }
  }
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

  void Run(const Context& context, TFE_Op* op, const Device& device, const CallStatus& status) {
    int count = static_cast<int>(handles_.size());
    context.Execute(op, device, handles_.data(), &count, status);
    if (!status.ok()) {
      // TensorFlow has released what it made, and may have left the pointers behind.
      handles_.clear();
      status.Throw();
    }
    if (std::cmp_equal(count, handles_.size())) return;
    Fail(GW_FAILED_PRECONDITION, "it gave ", count, " results, but had ", handles_.size(),
         " when it was looked up. Register a changed function under a new name");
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

const Device& ChooseDevice(const Context& context, const gw_call& call) {
  if (context.devices().size() > 1) [[unlikely]] {
    if (const Device* resource = ResourceDevice(context, call)) return *resource;
  }
  return context.DeviceAt(call.device);
}

void Run(Catalog& catalog, const Op& op, const gw_call& call, gw_prepared& prepared,
         uint32_t& outcome, gw_result_sink& sink) {
  const Context& context = catalog.context();
  const Device& device = ChooseDevice(context, call);
  if (prepared.op == nullptr || prepared.device != &device ||
      (!prepared.opaque_types.empty() && prepared.opaque_types != OpaqueTypes(call))) [[unlikely]] {
    PrepareOn(device, catalog, op, call, &prepared);
  }
  // An op that still holds inputs would keep their memory alive, so it goes unless all goes well.
  OpPtr running = std::move(prepared.op);
  const CallStatus status;
  AddInputs(context, op, call, device, prepared, running.get(), status);
  // TensorFlow writes over an input only if it owns the memory and nothing else refers to it.
  if (call.release_args != nullptr) call.release_args(call.release_args_context);
  Results results(prepared.num_results);
  outcome = 0;
  results.Run(context, running.get(), device, status);
  results.Deliver(prepared.outputs, sink);
  // A run drops the op's inputs and keeps the rest, unless TensorFlow ran a rewritten op instead.
  if (prepared.reusable && TFE_OpGetFlatInputCount(running.get(), status) == 0)
    prepared.op = std::move(running);
}

[[gnu::noinline]] void RunUnprepared(Catalog& catalog, const Op& op, const gw_call& call,
                                     gw_result_sink& sink) {
  gw_prepared once;
  uint32_t ignored = 0;
  Run(catalog, op, call, once, ignored, sink);
}

}  // namespace

void Prepare(Catalog& catalog, const Op& op, const gw_call& call, gw_prepared& prepared) {
  PrepareOn(ChooseDevice(catalog.context(), call), catalog, op, call, &prepared);
}

void Execute(Catalog& catalog, const Op& op, const gw_call& call, gw_result_sink& sink) {
  if (call.struct_size <= offsetof(gw_call, prepared) || call.prepared == nullptr ||
      call.outcome == nullptr) {
    return RunUnprepared(catalog, op, call, sink);
  }
  Run(catalog, op, call, *call.prepared, *call.outcome = GW_OUTCOME_WROTE_NOTHING, sink);
}

}  // namespace gangway::tf
