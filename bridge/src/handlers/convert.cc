#include "convert.h"

#include "eager.h"

namespace gangway::internal {
namespace {

// Another runtime's instance of a plugin has the same type, but its handles are not ours.
bool IsOfAnotherRuntime(const Services& services, const AnyTensor& tensor) {
  const LegacyValue* legacy = AsLegacy(tensor);
  return legacy != nullptr && legacy->plugin().host().ledger != services.host.ledger;
}

[[gnu::noinline]] absl::Status TakeOver(Services& services, AnyTensor& tensor,
                                        const Router::Request& request,
                                        const CallOptions& options) {
  LegacyValue& legacy = *AsLegacy(tensor);
  if (!IsDense(legacy.dtype()) || legacy.lazy()) {
    return FailedPrecondition(
        tensor.Describe(), " belongs to the ", tensor.type().name(),
        " of another Runtime, and has no dense form to share. Convert it there first.");
  }
  if (legacy.NeedsWait())
    GW_RETURN_IF_ERROR(services.Context(options, tensor.device(), request.op).RecordHostSync());
  GW_ASSIGN_OR_RETURN(const DenseTensor* memory, legacy.FindMemory());
  GW_ASSIGN_OR_RETURN(tensor, OnDevice(*memory, tensor.device()));
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status ConvertAndHandBack(Services& services, Router::Converted& tensor,
                                                  Router::Request& request,
                                                  const CallOptions& options) {
  const AnyTensor source = tensor.tensor;
  GW_RETURN_IF_ERROR(ConvertNow(services, tensor, request, options));
  if (!tensor.copied) return absl::OkStatus();
  HandBack hand_back(services.Context(options, source.device()));
  GW_RETURN_IF_ERROR(hand_back.Add(source));
  return hand_back.Finish();
}

}  // namespace

Async<Router::Converted> Convert(Services& services, AnyTensor tensor,
                                 const Router::Request& request, const CallOptions& options) {
  if (IsOfAnotherRuntime(services, tensor))
    GW_RETURN_IF_ERROR(TakeOver(services, tensor, request, options));
  return services.router().Convert(std::move(tensor), request, options);
}

absl::Status ConvertNow(Services& services, Router::Converted& tensor, Router::Request& request,
                        const CallOptions& options) {
  if (IsOfAnotherRuntime(services, tensor.tensor)) [[unlikely]] {
    GW_RETURN_IF_ERROR(TakeOver(services, tensor.tensor, request, options));
  }
  return services.router().ConvertNow(tensor, request, options);
}

absl::Status ConvertForCaller(Services& services, Router::Converted& tensor,
                              Router::Request& request, const CallOptions& options) {
  const bool hands_back = options.eager && !services.host.devices->only_host();
  if (hands_back) return ConvertAndHandBack(services, tensor, request, options);
  return ConvertNow(services, tensor, request, options);
}

absl::StatusOr<AnyTensor> ValueOf(const TensorHandle& handle, uint64_t number) {
  GW_ASSIGN_OR_RETURN(AnyTensor tensor, handle.state().Get(number));
  return Refresh(std::move(tensor));
}

[[gnu::noinline]] absl::Status WithTensorInTurn(Services& services, const TensorHandle& handle,
                                                Access access,
                                                absl::FunctionRef<absl::Status(AnyTensor)> use) {
  const auto run = [&](uint64_t number) -> absl::Status {
    absl::StatusOr<AnyTensor> tensor = ValueOf(handle, number);
    if (tensor.ok()) return use(*std::move(tensor));
    NoteHeard(tensor.status());
    return tensor.status();
  };
  if (handle.state().Allows(access)) return run(HandleState::kNow);
  Job::Spec spec = {
      .uses = {{handle.state().order(), access, /*is_tensor=*/false}},
      .body = [&](Job& job) -> Async<Values> {
        GW_RETURN_IF_ERROR(run(job.number()));
        return Values();
      },
      .describe = [] { return "waiting for a tensor"; },
  };
  return Job::RunHere(services.scheduler, std::move(spec)).status();
}

}  // namespace gangway::internal
