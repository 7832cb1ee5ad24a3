#include "dispatch.h"

#include "host_runtime/internal/base/float_mode.h"

namespace gangway::internal {
namespace {

using Patience = Invocation::Patience;

[[gnu::noinline]] absl::Status AskWhatIsWritten(Core& core, const Chains& chains, Call& call) {
  const size_t count = call.args.size() + call.attrs.size();
  for (const NativeKernel* kernel : chains.kernels) {
    if (kernel == nullptr) continue;
    for (const size_t argument : kernel->writes) {
      if (argument < call.args.size()) call.written.Add(argument);
      if (call.schema == nullptr || argument >= call.schema->num_positional()) continue;
      const auto* named =
          std::ranges::find(call.attrs, call.schema->parameters()[argument].name, &Attr::name);
      if (named != call.attrs.end())
        call.written.Add(call.args.size() + (named - call.attrs.begin()));
    }
  }
  if (call.Is(GW_OP_WRITES)) {
    const AbiCall abi(call.legacy->op, call.args, call.attrs, Device::Cpu());
    AbiCall::Flags flags(count);
    GW_RETURN_IF_ERROR(call.legacy->plugin().Call(&gw_plugin::effects, &abi, flags.data()));
    for (size_t argument = 0; argument < count; ++argument) {
      if ((flags[argument] & GW_ARG_WRITTEN) != 0) call.written.Add(argument);
    }
  }
  if (!call.Is(GW_OP_WRITES) || call.Is(GW_OP_FIXED_EFFECTS)) core.ops.Remember(chains, call);
  return absl::OkStatus();
}

absl::Status FindWhatIsWritten(Core& core, const Chains& chains, Call& call) {
  for (const Chains::Signature* known = chains.newest_signature.load(std::memory_order_acquire);
       known != nullptr; known = known->older) {
    if (known->num_args == call.args.size() &&
        std::ranges::equal(known->names, call.attrs, {}, {}, &Attr::name)) {
      call.written = known->written;
      return absl::OkStatus();
    }
  }
  return AskWhatIsWritten(core, chains, call);
}

// No plugin knows of that attribute.
[[gnu::noinline]] absl::Status FindWhatIsWrittenWithInto(Core& core, const Chains& chains,
                                                         Call& call, const Attr* into) {
  const size_t index = call.args.size() + (into - call.attrs.begin());
  std::vector<Attr> others(call.attrs.begin(), into);
  others.insert(others.end(), into + 1, call.attrs.end());
  if (std::ranges::count(others, std::string_view(kInto), &Attr::name) != 0)
    return InvalidArgument("argument '", kInto, "' is given twice");
  Call without = call;
  without.attrs = others;
  if (chains.may_write) GW_RETURN_IF_ERROR(FindWhatIsWritten(core, chains, without));
  for (size_t i = 0; i < call.args.size() + call.attrs.size(); ++i) {
    if (i == index || without.Writes(i < index ? i : i - 1)) call.written.Add(i);
  }
  call.has_into = true;
  return absl::OkStatus();
}

size_t CountFixed(absl::Span<const Attr> attrs) {
  bool has_tensor = false;
  for (const Attr& attr : attrs)
    ForEachTensor(attr.value, [&](const TensorHandle& /*tensor*/) { has_tensor = true; });
  return has_tensor ? 0 : attrs.size();
}

// A job for the call, less its body. `state` is how it claims its plugin's state.
Job::Spec SpecFor(Core& core, const Call& call, Access state) {
  Job::Spec spec = {.has_effects = call.has_effects()};
  call.ForEachTensor(
      [&](const TensorHandle& tensor, size_t /*argument*/) { core.user_memory.BeforeUse(tensor); });
  std::vector<Ref<AccessOrder>> written;
  call.ForEachTensor([&](const TensorHandle& tensor, size_t argument) {
    AccessOrder* order =
        spec.Add(core.user_memory, tensor, call.Writes(argument) ? Access::kWrite : Access::kRead);
    if (call.Writes(argument)) written.push_back(Ref<AccessOrder>::Share(order));
  });
  if (call.Is(GW_OP_STATEFUL))
    spec.uses.push_back({call.legacy->loaded->state.get(), state, /*is_tensor=*/false});
  if (!written.empty()) {
    spec.on_failure = [written = std::move(written)](const Ref<Failure>& failure) {
      for (const Ref<AccessOrder>& order : written) order->Poison(failure);
    };
  }
  spec.describe = [op = call.name, location = call.location] { return IssuedAt(op, location); };
  return spec;
}

absl::StatusOr<Values> RunJob(Core& core, const Chains& chains, const Call& call, Job& job) {
  Invocation invocation(core, call, &job, Patience::kAny);
  Values results;
  const absl::Status status = invocation.Run(chains.For(call), results);
  job.Spare(!invocation.writing());
  GW_RETURN_IF_ERROR(status);
  return results;
}

// A call that outlives its caller's arguments, and runs on another thread.
class QueuedCall {
 public:
  QueuedCall(Call call, Binding* binding)
      : binding_(Ref<Binding>::Share(binding)),
        args_(call.args.begin(), call.args.end()),
        attrs_(call.attrs.begin(), call.attrs.end()),
        options_(*call.options),
        call_(std::move(call)) {
    call_.args = args_;
    call_.attrs = attrs_;
    call_.options = &options_;
    if (call_.legacy != nullptr && plugin().table().capture_thread_state != nullptr) {
      call_.thread_state = thread_state_ = plugin().table().capture_thread_state(plugin().legacy());
    }
  }
  QueuedCall(const QueuedCall&) = delete;
  QueuedCall& operator=(const QueuedCall&) = delete;
  ~QueuedCall() {
    if (thread_state_ != nullptr)
      plugin().table().release_thread_state(plugin().legacy(), thread_state_);
  }

  absl::StatusOr<Values> Run(Core& core, const Chains& chains, Job& job) const {
    const FloatMode::Scope as_issued(float_mode_);
    return RunJob(core, chains, call_, job);
  }

 private:
  Plugin& plugin() const { return call_.legacy->plugin(); }

  const Ref<Binding> binding_;  // which has the prepared ops
  const absl::InlinedVector<Value, 3> args_;
  const std::vector<Attr> attrs_;
  const CallOptions options_;
  Call call_;
  const FloatMode float_mode_ = FloatMode::OfThisThread();
  gw_thread_state* thread_state_ = nullptr;
};

[[gnu::noinline]] Results Enqueue(Core& core, const Chains& chains, Call& call, Binding* binding) {
  Job::Spec spec = SpecFor(core, call, Access::kWrite);
  spec.body = [&core, &chains, queued = std::make_unique<QueuedCall>(std::move(call), binding)](
                  Job& job) { return Async<Values>(queued->Run(core, chains, job)); };
  return Job::Enqueue(core.scheduler, std::move(spec));
}

[[gnu::noinline]] absl::StatusOr<Values> WaitAndRun(Core& core, const Chains& chains,
                                                    const Call& call) {
  // Two calls that have not returned are in no order, unless one is inside the other.
  const bool concurrent = call.Is(GW_OP_STATEFUL) && call.legacy->plugin().concurrent_state();
  Job::Spec spec = SpecFor(core, call, concurrent ? Access::kRead : Access::kWrite);
  spec.body = [&](Job& job) { return Async<Values>(RunJob(core, chains, call, job)); };
  return Job::RunHere(core.scheduler, std::move(spec));
}

// For an op that has failed as it was issued. A write's error must reach someone, as a job's would.
[[gnu::cold, gnu::noinline]] absl::Status NoteFailure(Core& core, const Invocation& invocation,
                                                      const absl::Status& error) {
  const Call& call = invocation.call;
  if (!call.has_effects()) return error;
  const Ref<Failure> failure =
      core.scheduler->NoteFailure(error, IssuedAt(call.name, call.location));
  for (const Operand& operand : invocation.operands) {
    if (operand.written && invocation.writing())
      operand.handle->order(&core.scheduler->sequencer())->Poison(failure);
  }
  return failure->error();
}

}  // namespace

Binding::Binding(Core& core, const Op& op, absl::Span<const Attr> attrs, CallOptions options)
    : core(core),
      op(op),
      attrs(attrs.begin(), attrs.end()),
      options(std::move(options)),
      prepared(CountFixed(attrs)) {}

absl::Status CheckNames(absl::Span<const Attr> attrs) {
  for (const Attr& attr : attrs) {
    if (attr.name.empty() || std::ranges::count(attr.name, '\0') != 0)
      return InvalidArgument("an attribute's name is empty, or has a NUL byte in it");
  }
  return absl::OkStatus();
}

absl::StatusOr<const Chains*> Resolve(Core& core, const Op& op, Call& call) {
  const Chains* chains = op.chains.load(std::memory_order_acquire);
  call.name = op.key;
  call.counters = &op.counters;
  call.legacy = chains->legacy;
  if (call.prepared == nullptr) call.prepared = &op.prepared;
  call.schema = call.legacy != nullptr ? call.legacy->schema.get() : nullptr;
  if (call.lacks_args) return chains;
  call.has_numbers =
      call.schema != nullptr && call.schema->makes_tensors() && HasNumbersForTensors(call);
  for (const Attr& attr : call.attrs) {
    if (attr.name != std::string_view(kInto)) [[likely]]
      continue;
    // An op may have a parameter of its own by that name.
    if (call.schema != nullptr && call.schema->Find(kInto) != nullptr) break;
    GW_RETURN_IF_ERROR(FindWhatIsWrittenWithInto(core, *chains, call, &attr));
    return chains;
  }
  if (chains->may_write) GW_RETURN_IF_ERROR(FindWhatIsWritten(core, *chains, call));
  return chains;
}

[[gnu::cold, gnu::noinline]] Results Refuse(Core& core, std::string_view op, const Call& call,
                                            const absl::Status& cause) {
  const std::string issued = IssuedAt(op, call.location);
  absl::Status error = Annotate(cause, issued);
  if (core.CheckProcess().ok()) error = core.scheduler->NoteFailure(error, issued)->error();
  return {Trusted(), std::move(error)};
}

[[gnu::flatten, gnu::noinline]] Results Issue(Core& core, const Op& op, Call& call,
                                              Binding* binding) {
  const absl::StatusOr<const Chains*> chains = Resolve(core, op, call);
  if (!chains.ok()) return Refuse(core, op.key, call, chains.status());
  if (!call.Is(GW_OP_STATEFUL)) {
    Invocation invocation(core, call, nullptr, Patience::kOnlyIfQuick);
    absl::StatusOr<Values> results(absl::in_place);
    if (const absl::Status status = invocation.Run((*chains)->For(call), *results); !status.ok())
      results = NoteFailure(core, invocation, status);
    if (!invocation.deferred()) return {Trusted(), std::move(results)};
  }
  return Enqueue(core, **chains, call, binding);
}

[[gnu::flatten, gnu::noinline]] absl::StatusOr<Values> RunInTurn(Core& core, const Op& op,
                                                                 Call& call) {
  absl::StatusOr<Values> results(absl::in_place);
  const absl::StatusOr<const Chains*> chains = Resolve(core, op, call);
  if (!chains.ok()) [[unlikely]] {
    results = Annotate(chains.status(), IssuedAt(op.key, call.location));
    return results;
  }
  // An eager caller has no stateful op pending, and a job's claims would keep its kernel from using
  // the arguments' handles.
  bool needs_job =
      call.Is(GW_OP_STATEFUL) && !(call.options->eager && (*chains)->reaches_users_kernel);
  if (!needs_job) {
    Invocation invocation(core, call, nullptr, Patience::kAny);
    if (absl::Status status = invocation.Run((*chains)->For(call), *results); !status.ok()) {
      NoteHeard(status);
      results = std::move(status);
    }
    needs_job = invocation.deferred();
  }
  if (needs_job) results = WaitAndRun(core, **chains, call);
  return results;
}

}  // namespace gangway::internal
