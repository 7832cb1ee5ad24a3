// Issues ops: finds out what each reads and writes, and runs it at once or gives it a job.
#include "host_runtime/src/float_mode.h"
#include "invocation.h"
#include "shortcuts/shortcuts.h"

namespace gangway {
namespace internal {
namespace {

[[gnu::noinline]] absl::Status FindEffects(Call& call) {
  const auto mark = [&](size_t argument) {
    call.effects.resize(call.args.size() + call.attrs.size());
    call.effects[argument] |= GW_ARG_WRITTEN;
  };
  for (const NativeKernel* kernel : call.kernels) {
    if (kernel == nullptr) continue;
    for (const size_t argument : kernel->writes) {
      if (argument < call.args.size()) mark(argument);
    }
  }
  if (call.legacy == nullptr || (call.legacy->flags & GW_OP_WRITES) == 0) return absl::OkStatus();
  AbiCall abi(call.legacy->op, call.args, call.attrs, nullptr);
  AbiCall::Flags flags(call.args.size() + call.attrs.size());
  GW_RETURN_IF_ERROR(
      call.legacy->plugin->Call(&gw_plugin::effects, abi.On(Device::Cpu()), flags.data()));
  for (size_t argument = 0; argument < flags.size(); ++argument) {
    if ((flags[argument] & GW_ARG_WRITTEN) != 0) mark(argument);
  }
  return absl::OkStatus();
}

bool MayWrite(const Call& call) {
  const auto writes = [](const NativeKernel* kernel) {
    return kernel != nullptr && !kernel->writes.empty();
  };
  return (call.legacy != nullptr && (call.legacy->flags & GW_OP_WRITES) != 0) ||
         std::ranges::any_of(call.kernels, writes);
}

absl::Status Resolve(Core& core, std::string_view name, Call& call, bool shortcuts) {
  if (!shortcuts) [[unlikely]] {
    GW_RETURN_IF_ERROR(core.CheckProcess());
  }
  GW_ASSIGN_OR_RETURN(call.op, core.ops.Find(name));
  call.kernels = {call.op->kernels[0].load(std::memory_order_acquire),
                  call.op->kernels[1].load(std::memory_order_acquire)};
  call.legacy = call.op->legacy.load(std::memory_order_acquire);
  for (const Attr& attr : call.attrs) {
    if (attr.name.empty() || attr.name.find('\0') != std::string::npos) {
      return InvalidArgument("an attribute's name is empty, or has a NUL byte in it");
    }
  }
  return MayWrite(call) ? FindEffects(call) : absl::OkStatus();
}

// For a call that Resolve has refused. An op that is not known may well have been a write.
[[gnu::cold, gnu::noinline]] absl::Status Refuse(Core& core, std::string_view op, const Call& call,
                                                 const absl::Status& cause) {
  absl::Status error = Annotate(cause, IssuedAt(op, call.location));
  const bool pure = call.op != nullptr && !MayWrite(call) && !call.stateful();
  if (pure || !core.CheckProcess().ok()) return error;
  return core.scheduler->NoteRefusal(error, IssuedAt(op, call.location));
}

// Whether the op could run now without taking a place in the order.
bool NeedsNoTurn(Core& core, const Call& call) {
  bool free = !call.has_effects();
  call.ForEachTensor([&](const TensorHandle& tensor, size_t /*argument*/) {
    core.user_memory.BeforeUse(tensor);
    free = free && tensor.IsReady();
  });
  return free;
}

// A job for the call, less its body. `state` is how it claims its plugin's state.
Job::Spec SpecFor(Core& core, const Call& call, Access state) {
  Job::Spec spec = {.has_effects = call.has_effects()};
  std::vector<Ref<Storage>> written;
  call.ForEachTensor([&](const TensorHandle& tensor, size_t argument) {
    Storage* storage =
        spec.Add(core, tensor, call.Writes(argument) ? Access::kWrite : Access::kRead);
    if (call.Writes(argument)) written.push_back(Ref<Storage>::Share(storage));
  });
  if (call.stateful()) spec.uses.push_back({call.legacy->state, state, /*is_tensor=*/false});
  if (!written.empty()) {
    spec.on_failure = [written = std::move(written)](const Ref<Failure>& failure) {
      for (const Ref<Storage>& storage : written) storage->Poison(failure);
    };
  }
  spec.describe = [op = call.op, location = call.location] { return IssuedAt(op->key, location); };
  return spec;
}

// A call that outlives its caller's arguments, and runs on another thread.
class QueuedCall {
 public:
  explicit QueuedCall(Call call)
      : args_(call.args.begin(), call.args.end()),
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

  absl::StatusOr<Values> Run(Core& core, Job& job) const {
    const FloatMode::Scope as_issued(float_mode_);
    return Invocation(core, call_, &job).Run();
  }

 private:
  Plugin& plugin() const { return *call_.legacy->plugin; }

  const absl::InlinedVector<Value, 3> args_;
  const std::vector<Attr> attrs_;
  const CallOptions options_;
  Call call_;
  const FloatMode float_mode_ = FloatMode::OfThisThread();
  gw_thread_state* thread_state_ = nullptr;
};

[[gnu::noinline]] Results Issue(Core& core, Call& call) {
  if (NeedsNoTurn(core, call)) {
    if (auto values = Invocation(core, call, nullptr).RunIfQuick())
      return {Trusted(), *std::move(values)};
  }
  Job::Spec spec = SpecFor(core, call, Access::kWrite);
  spec.body = [&core, queued = std::make_unique<QueuedCall>(std::move(call))](Job& job) {
    return Async<Values>(queued->Run(core, job));
  };
  return Job::Enqueue(core.scheduler, std::move(spec));
}

[[gnu::noinline]] absl::StatusOr<Values> RunInTurn(Core& core, const Call& call) {
  if (NeedsNoTurn(core, call)) {
    absl::StatusOr<Values> values = Invocation(core, call, nullptr).Run();
    if (!values.ok()) NoteHeard(values.status());
    return values;
  }
  // Two calls that have not returned are in no order, unless one is inside the other.
  const bool concurrent = call.stateful() && call.legacy->plugin->concurrent_state();
  Job::Spec spec = SpecFor(core, call, concurrent ? Access::kRead : Access::kWrite);
  spec.body = [&](Job& job) { return Async<Values>(Invocation(core, call, &job).Run()); };
  return Job::RunHere(core.scheduler, std::move(spec));
}

[[gnu::always_inline]] inline Results Execute(Core& core, std::string_view op, Call& call) {
  const bool shortcuts = core.AllowsShortcuts();
  if (const absl::Status status = Resolve(core, op, call, shortcuts); !status.ok())
    return {Trusted(), Refuse(core, op, call, status)};
  absl::StatusOr<Values> values(absl::in_place);
  if (shortcuts && TryShortcut(core, call, Patience::kOnlyIfQuick, values))
    return {Trusted(), std::move(values)};
  return Issue(core, call);
}

[[gnu::always_inline]] inline absl::StatusOr<Values> ExecuteSync(Core& core, std::string_view op,
                                                                 Call& call) {
  absl::StatusOr<Values> values(absl::in_place);
  const bool shortcuts = core.AllowsShortcuts();
  if (const absl::Status status = Resolve(core, op, call, shortcuts); !status.ok()) {
    values = Annotate(status, IssuedAt(op, call.location));
  } else if (!shortcuts || !TryShortcut(core, call, Patience::kAny, values)) {
    values = RunInTurn(core, call);
  }
  return values;
}

}  // namespace

absl::Status Resolve(Core& core, std::string_view name, Call& call) {
  return Resolve(core, name, call, /*shortcuts=*/false);
}

}  // namespace internal

Results Runtime::Execute(std::string_view op, absl::Span<const Value> args,
                         absl::Span<const Attr> attrs, const CallOptions& options,
                         Location location) {
  internal::Call call(args, attrs, options, location);
  return internal::Execute(*core_, op, call);
}

Results Runtime::Execute(std::string_view op, std::initializer_list<Value>&& args,
                         absl::Span<const Attr> attrs, const CallOptions& options,
                         Location location) {
  internal::Call call(args, attrs, options, location);
  call.args_given_up = true;
  return internal::Execute(*core_, op, call);
}

absl::StatusOr<Values> Runtime::ExecuteSync(std::string_view op, absl::Span<const Value> args,
                                            absl::Span<const Attr> attrs,
                                            const CallOptions& options, Location location) {
  internal::Call call(args, attrs, options, location);
  return internal::ExecuteSync(*core_, op, call);
}

absl::StatusOr<Values> Runtime::ExecuteSync(std::string_view op,
                                            std::initializer_list<Value>&& args,
                                            absl::Span<const Attr> attrs,
                                            const CallOptions& options, Location location) {
  internal::Call call(args, attrs, options, location);
  call.args_given_up = true;
  return internal::ExecuteSync(*core_, op, call);
}

}  // namespace gangway
