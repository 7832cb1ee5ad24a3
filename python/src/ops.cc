// Runs ops for Python, and decides which of them to wait for.
#include <string>
#include <vector>

#include "tensor.h"
#include "values.h"

namespace gangway::python {
namespace {

FrontEnd::Effects EffectsOf(const Bridge& bridge, const Call& call) {
  const FrontEnd front_end(*bridge.runtime);
  if (front_end.IsPure(call.op) &&
      std::ranges::count(call.attrs, std::string_view(kInto), &Attr::name) == 0)
    return {};
  return Unwrap(WithoutGil([&] { return front_end.EffectsOf(call.op, call.args, call.attrs); }));
}

// Waits until the op could start. A signal meanwhile leaves it unissued.
void AwaitArguments(const Call& call, const FrontEnd::Effects& effects) {
  call.ForEachTensor([&](const TensorHandle& tensor, size_t argument) {
    // After an op such as set_, the caller may be able to write what it has only read.
    const bool exclusive = effects.Writes(argument) || (effects.aliases && effects.writes());
    if (!(exclusive ? FrontEnd::IsIdle(tensor) : tensor.IsReady()))
      Ready(tensor, exclusive ? Access::kWrite : Access::kRead);
  });
}

absl::Status Unshare(const Bridge& bridge, void* handle) {
  struct Failure : gw_error {
    absl::Status status;
  } failure = {{[](gw_error* self, const char* message) {
    static_cast<Failure*>(self)->status = absl::UnknownError(message);
  }}};
  FrontEnd(*bridge.runtime).RunAsWriter([&] { bridge.torch->unshare(handle, &failure); });
  return failure.status;
}

// Runs the op on this thread, as its framework would.
Values RunHere(const Bridge& bridge, const Call& call, const FrontEnd::Effects& effects) {
  AwaitArguments(call, effects);
  absl::Status unshared;
  const auto unshare = [&](const TensorHandle& tensor, size_t argument) {
    if (!effects.Writes(argument) || effects.aliases || bridge.torch == nullptr) return;
    const absl::StatusOr<AnyTensor> value = tensor.Read().Await();
    if (!value.ok() || value->type() != kTorch) return;
    if (void* handle = FrontEnd::CopyOnWriteHandle(*value))
      unshared.Update(Unshare(bridge, handle));
  };
  return Unwrap(WithoutGil([&]() -> absl::StatusOr<Values> {
    call.ForEachTensor(unshare);
    GW_RETURN_IF_ERROR(unshared);
    return bridge.runtime->ExecuteSync(call.op, call.args, call.attrs, {.eager = true}, kNowhere);
  }));
}

// For an op that may wait for ever, such as a dequeue. A signal leaves it to finish alone.
Values RunBlocking(const Bridge& bridge, const Call& call, const FrontEnd::Effects& effects) {
  struct Owned {
    ~Owned() {
      if (!result.ok()) FrontEnd(*runtime).NoteUnheard(result.status(), op);
    }

    std::shared_ptr<Runtime> runtime;
    std::string op;
    std::vector<Value> args;
    std::vector<Attr> attrs;
    absl::StatusOr<Values> result = Values();
  };
  AwaitArguments(call, effects);
  const auto owned = std::make_shared<Owned>(bridge.runtime, std::string(call.op),
                                             std::vector(call.args.begin(), call.args.end()),
                                             std::vector(call.attrs.begin(), call.attrs.end()));
  RunAside([owned] {
    owned->result = owned->runtime->ExecuteSync(owned->op, owned->args, owned->attrs,
                                                {.eager = true}, kNowhere);
  });
  return Unwrap(std::exchange(owned->result, Values()));
}

// With `num_pending`, returns that many tensors without waiting, and raises only an error that is
// known already. Otherwise it waits, and a signal leaves the op to finish alone.
Values RunPure(const Bridge& bridge, const Call& call, std::optional<size_t> num_pending) {
  // Dropping results can wait for the worker that made them, so that needs the GIL released too.
  const auto drop = [](Results* results) { WithoutGil([&] { return delete results, true; }); };
  std::unique_ptr<Results, decltype(drop)> awaited;
  absl::StatusOr<Values> values = WithoutGil([&]() -> absl::StatusOr<Values> {
    Results results =
        bridge.runtime->Execute(call.op, call.args, call.attrs, {.eager = true}, kNowhere);
    if (results.values().IsReady()) return results.Await();
    Values tensors;
    for (size_t i = 0; i < num_pending.value_or(0); ++i) tensors.emplace_back(results[i]);
    if (!num_pending) awaited.reset(new Results(std::move(results)));
    return tensors;
  });
  if (!awaited) return Unwrap(std::move(values));
  try {
    return Unwrap(Await(awaited->values()));
  } catch (const nb::python_error&) {
    WithoutGil([&] { return awaited->Cancel(); });
    throw;
  }
}

// The one rule: only a pure op on memory that the caller cannot write may be left pending.
Values Run(const Bridge& bridge, Call& call, std::optional<size_t> num_pending, bool here) {
  if (bridge.gpu) RefuseCapture();
  const FrontEnd::Effects effects = EffectsOf(bridge, call);
  call.CheckWrites(effects);
  // Only this thread knows the caller's current stream, and what op it may be inside.
  here |= FrontEnd::InsideOp();
  // Nor may a worker wait for the GIL, and any composite op may reach a kernel in Python.
  if (!bridge.python_kernels.empty())
    here |= !effects.blocks || bridge.python_kernels.contains(call.op);
  bool has_tensors = false;
  call.ForEachTensor([&](const TensorHandle& tensor, size_t /*argument*/) {
    const std::optional<Device> writable = FrontEnd::WhereWritable(tensor);
    if (writable) num_pending.reset();
    here = here || (writable && writable->is_gpu());
    has_tensors = true;
  });
  if (!has_tensors) num_pending.reset();
  if (num_pending && bridge.torch != nullptr && !bridge.torch->has_default_settings())
    num_pending.reset();
  Values values;
  if (!here && !effects.any()) {
    values = RunPure(bridge, call, num_pending);
  } else if (!here && effects.blocks && !effects.writes()) {
    values = RunBlocking(bridge, call, effects);
  } else {
    values = RunHere(bridge, call, effects);
  }
  call.CheckShapes();
  IssueWarnings();
  return values;
}

// How many tensors there are in results that are laid out so. See Bridge.execute.
std::optional<size_t> CountTensors(nb::handle layout) {
  if (layout.is_none()) return std::nullopt;
  size_t count = 0;
  for (const nb::handle length : nb::borrow<nb::list>(layout))
    count += length.is_none() ? 1 : nb::cast<size_t>(length);
  return count;
}

// Pending tensors come one after another, where the op itself would give lists.
Values Grouped(Values tensors, const nb::list& layout) {
  Values results;
  auto next = std::make_move_iterator(tensors.begin());
  for (const nb::handle length : layout) {
    const auto first =
        std::exchange(next, next + (length.is_none() ? 1 : nb::cast<ssize_t>(length)));
    results.push_back(length.is_none() ? *first : Value::List(first, next));
  }
  return results;
}

nb::object Execute(nb::handle self, nb::handle op, nb::handle positional, const nb::dict& named,
                   nb::handle layout, nb::handle lower, bool here) {
  const Bridge& bridge = *nb::inst_ptr<Bridge>(self);
  Call call(bridge, op, positional, named, lower);
  const std::optional<size_t> count = CountTensors(layout);
  Values values = Run(bridge, call, count, here);
  const auto is_tensor = [](const Value& value) { return value.As<TensorHandle>() != nullptr; };
  const auto is_list = [](nb::handle length) { return !length.is_none(); };
  if (count == values.size() && std::ranges::all_of(values, is_tensor)) {
    const auto lengths = nb::borrow<nb::list>(layout);
    if (std::any_of(lengths.begin(), lengths.end(), is_list))
      values = Grouped(std::move(values), lengths);
  }
  if (values.size() <= 1) return values.empty() ? nb::none() : ToObject(self, std::move(values[0]));
  return nb::tuple(ToObject(self, Value::List(values.begin(), values.end())));
}

}  // namespace

void BindOps(nb::class_<Bridge>& bridge) {
  bridge.def("execute", Execute, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg() = false);
}

}  // namespace gangway::python
