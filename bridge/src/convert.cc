#include "convert.h"

#include "eager.h"
#include "legacy_value.h"
#include "shortcuts/shortcuts.h"

namespace gangway {
namespace internal {
namespace {

absl::StatusOr<AnyTensor> ValueOf(const TensorHandle& handle, uint64_t number) {
  GW_ASSIGN_OR_RETURN(AnyTensor tensor, handle.state().Get(number));
  return Refresh(std::move(tensor));
}

// Whether the route only shares ordinary host memory, so that it cannot wait or take long.
bool IsInstant(Core& core, const AnyTensor& tensor, const Router::Request& request) {
  if (tensor.device().is_gpu() || tensor.box().traits().kind != MemoryKind::kPageable) return false;
  const auto hops = core.router().Plan(tensor, request);
  return hops.ok() &&
         std::ranges::none_of(*hops, [](const Hop& hop) { return hop.reason.has_value(); });
}

Async<AnyTensor> ConvertAt(Core& core, AnyTensor tensor, const Router::Request& request,
                           const CallOptions& options, std::source_location location) {
  const auto finish =
      [location](absl::StatusOr<Router::Converted> converted) -> absl::StatusOr<AnyTensor> {
    if (converted.ok()) return std::move(converted->tensor);
    return Annotate(converted.status(), IssuedAt("Convert", location));
  };
  Async<Router::Converted> converted = Convert(core, std::move(tensor), request, options);
  if (converted.IsReady()) return finish(std::move(converted).Await());
  Promise<AnyTensor> promise;
  Async<AnyTensor> result = promise.async();
  converted.OnReady(
      [finish, promise = std::move(promise)](
          const absl::StatusOr<Router::Converted>& ready) mutable { promise.Set(finish(ready)); });
  return result;
}

[[gnu::noinline]] absl::StatusOr<AnyTensor> GetInTurn(Core& core, const TensorHandle& tensor,
                                                      TensorType to, const CallOptions& options) {
  std::optional<AnyTensor> result;
  GW_RETURN_IF_ERROR(WithTensor(core, tensor, Access::kRead, [&](AnyTensor value) -> absl::Status {
    GW_ASSIGN_OR_RETURN(const Router::Request request, RequestFor(core, value, to, options));
    GW_ASSIGN_OR_RETURN(auto converted, ConvertNow(core, std::move(value), request, options));
    result = std::move(converted.tensor);
    const DenseTensor* memory = result->box().memory();
    if (memory == nullptr || result->device().is_gpu()) return absl::OkStatus();
    return core.Context(options, Device::Cpu()).WaitOnHost(*memory->buffer(), Access::kRead);
  }));
  return *std::move(result);
}

}  // namespace

Async<Router::Converted> Convert(Core& core, AnyTensor tensor, const Router::Request& request,
                                 const CallOptions& options) {
  LegacyValue* legacy = AsLegacy(tensor);
  if (legacy != nullptr && legacy->plugin().host().ledger != core.host.ledger) {
    if (!IsDense(legacy->dtype()) || legacy->lazy()) {
      return FailedPrecondition(
          tensor.Describe(), " belongs to the ", tensor.type().name(),
          " of another Runtime, and has no dense form to share. Convert it there first.");
    }
    if (legacy->NeedsWait())
      GW_RETURN_IF_ERROR(core.Context(options, tensor.device(), request.op).RecordHostSync());
    GW_ASSIGN_OR_RETURN(const DenseTensor* home, legacy->FindHome());
    GW_ASSIGN_OR_RETURN(tensor, OnDevice(*home, tensor.device()));
  }
  return core.router().Convert(std::move(tensor), request, options);
}

absl::StatusOr<Router::Converted> ConvertNow(Core& core, AnyTensor tensor, Router::Request request,
                                             const CallOptions& options) {
  request.awaited = true;
  if (!options.eager || core.gpu() == nullptr)
    return Convert(core, std::move(tensor), request, options).Await();
  GW_ASSIGN_OR_RETURN(auto converted, Convert(core, tensor, request, options).Await());
  if (!converted.copied) return converted;
  HandBack hand_back(core.Context(options, tensor.device()));
  GW_RETURN_IF_ERROR(hand_back.Add(tensor));
  GW_RETURN_IF_ERROR(hand_back.Finish());
  return converted;
}

absl::Status WithTensor(Core& core, const TensorHandle& handle, Access access,
                        absl::FunctionRef<absl::Status(AnyTensor)> use) {
  GW_RETURN_IF_ERROR(core.CheckProcess());
  const auto run = [&](uint64_t number) -> absl::Status {
    absl::StatusOr<AnyTensor> tensor = ValueOf(handle, number);
    if (tensor.ok()) return use(*std::move(tensor));
    NoteHeard(tensor.status());
    return tensor.status();
  };
  core.user_memory.BeforeUse(handle);
  if (handle.state().Allows(access)) return run(HandleState::kNow);
  Job::Spec spec = {
      .uses = {{handle.state().storage(), access, /*is_tensor=*/false}},
      .body = [&](Job& job) -> Async<Values> {
        GW_RETURN_IF_ERROR(run(job.number()));
        return Values();
      },
      .describe = [] { return "waiting for a tensor"; },
  };
  return Job::RunHere(core.scheduler, std::move(spec)).status();
}

}  // namespace internal

TensorHandle Runtime::Convert(const TensorHandle& tensor, TensorType to, const CallOptions& options,
                              Location location) {
  internal::Core& core = *core_;
  if (absl::Status own = core.CheckProcess(); !own.ok()) return absl::StatusOr<AnyTensor>(own);
  core.user_memory.BeforeUse(tensor);
  if (tensor.IsReady()) {
    absl::StatusOr<AnyTensor> value = internal::ValueOf(tensor, internal::HandleState::kNow);
    if (!value.ok()) return value;
    const auto request = internal::RequestFor(core, *value, to, options);
    if (request.ok() && internal::IsInstant(core, *value, *request)) {
      return internal::ConvertAt(core, *std::move(value), *request, options, location);
    }
  }
  if (const auto value = tensor.state().Latest(); value && internal::UserMemory::IsUsers(*value))
    core.user_memory.Expect();
  internal::Job::Spec spec = {
      .body = [&core, tensor, to = std::string(to.name()), options,
               location](internal::Job& job) -> Async<Values> {
        GW_ASSIGN_OR_RETURN(AnyTensor value, internal::ValueOf(tensor, job.number()));
        GW_ASSIGN_OR_RETURN(const auto request,
                            internal::RequestFor(core, value, TensorType(to), options));
        return internal::ConvertAt(core, std::move(value), request, options, location)
            .Then([](const AnyTensor& converted) { return Values{converted}; });
      },
      .describe = [location] { return internal::IssuedAt("Convert", location); },
  };
  spec.Add(core, tensor, Access::kRead);
  return internal::Job::Enqueue(core.scheduler, std::move(spec))[0];
}

absl::StatusOr<AnyTensor> Runtime::Get(const TensorHandle& tensor, TensorType to,
                                       const CallOptions& options) {
  if (auto shared = internal::TryPlainShare(*core_, tensor, to, options)) [[likely]] {
    return absl::StatusOr<AnyTensor>(absl::in_place, std::move(shared));
  }
  return internal::GetInTurn(*core_, tensor, to, options);
}

absl::StatusOr<AnyTensor> Runtime::Get(const DenseHostTensor& tensor, TensorType to,
                                       const CallOptions& options) {
  if (auto shared = internal::TryPlainShare(*core_, tensor, to, options)) [[likely]] {
    return absl::StatusOr<AnyTensor>(absl::in_place, std::move(shared));
  }
  return internal::GetInTurn(*core_, tensor, to, options);
}

template <>
absl::StatusOr<DenseHostTensor> Runtime::Get(const TensorHandle& tensor,
                                             const CallOptions& options) {
  if (const auto value = internal::TryPlainView(*core_, tensor, options)) [[likely]] {
    return absl::StatusOr<DenseHostTensor>(absl::in_place, internal::Trusted(), *value->memory());
  }
  GW_ASSIGN_OR_RETURN(const AnyTensor converted, Get(tensor, kTypeOf<DenseHostTensor>, options));
  if (const auto* typed = converted.As<DenseHostTensor>()) return *typed;
  return internal::InvalidArgument("two classes are named ", DenseHostTensor::kTypeName);
}

}  // namespace gangway
