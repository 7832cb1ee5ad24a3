// Runtime::Convert and Runtime::Get.
#include "bridge/src/dispatch/core.h"
#include "bridge/src/handlers/convert.h"
#include "bridge/src/handlers/eager.h"

namespace gangway {
namespace internal {
namespace {

// Whether the route only shares ordinary host memory, so that it cannot wait or take long.
bool IsInstant(Core& core, const AnyTensor& tensor, const Router::Request& request) {
  if (!tensor.device().is_host() || tensor.box().traits().kind != MemoryKind::kPageable)
    return false;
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

// Whether a plugin's share of `source` can be given to one user after another. What they make of it
// must not outlast their use: an immutable runtime's copies on other devices would miss an
// outsider's write, and a mutable one's copy-on-write would be kept.
bool MayGiveAgain(const DenseTensor* source, const LegacyValue* share) {
  if (source == nullptr || share == nullptr || !share->device().is_host()) return false;
  const Buffer& buffer = *source->buffer();
  if (buffer.allocation()->on_device() || buffer.device().is_added()) return false;
  return share->plugin().immutable() ? !buffer.allocation()->exposed()
                                     : !buffer.read_only() && !share->user_held();
}

// Replaces `value`, which is ready, with its conversion. `handle` has it, or is null.
[[gnu::flatten, gnu::noinline]] absl::Status GetNow(Core& core, HandleState* handle,
                                                    AnyTensor& value, TensorType to,
                                                    const CallOptions& options) {
  GW_ASSIGN_OR_RETURN(Router::Request request, RequestFor(core, value, to, options));
  const bool caches = handle != nullptr && value.box().kind() == TensorBox::Kind::kDenseHost &&
                      to != value.type() && request.copy != CopyPolicy::kAlways && !request.device;
  const DenseTensor* source = value.box().memory();
  const auto is_spare = [&](const HandleState::Conversion& cached) {
    const LegacyValue* share = AsLegacy(cached.tensor);
    return cached.for_users && cached.tensor.type() == to && MayGiveAgain(source, share) &&
           share->plugin().host().ledger == core.host.ledger &&
           (share->plugin().immutable() || share->IsUnique());
  };
  if (auto cached = caches ? handle->FindConversion(is_spare) : std::nullopt) {
    value = std::move(cached->tensor);
    AsLegacy(value)->plugin().lend_row().RecordShare(value.size_bytes(), nullptr);
    return absl::OkStatus();
  }

  Router::Converted converted = {caches ? value : std::move(value), false};
  GW_RETURN_IF_ERROR(ConvertForCaller(core, converted, request, options));
  if (caches && !converted.copied && MayGiveAgain(source, AsLegacy(converted.tensor)))
    handle->CacheConversion({converted.tensor, /*copied=*/false, /*for_users=*/true}, source);
  value = std::move(converted.tensor);
  const DenseTensor* memory = value.box().memory();
  if (memory == nullptr || !value.device().is_host() ||
      !memory->buffer()->allocation()->on_device())
    return absl::OkStatus();
  return core.Context(options, Device::Cpu()).WaitOnHost(*memory->buffer(), Access::kRead);
}

}  // namespace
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
  spec.Add(core.user_memory, tensor, Access::kRead);
  return internal::Job::Enqueue(core.scheduler, std::move(spec))[0];
}

[[gnu::flatten, gnu::noinline]] absl::StatusOr<AnyTensor> Runtime::Get(const TensorHandle& tensor,
                                                                       TensorType to,
                                                                       const CallOptions& options) {
  std::optional<AnyTensor> result;
  GW_RETURN_IF_ERROR(internal::WithTensor(*core_, tensor, Access::kRead, [&](AnyTensor value) {
    return internal::GetNow(*core_, &tensor.state(), result.emplace(std::move(value)), to, options);
  }));
  return *std::move(result);
}

[[gnu::flatten]] absl::StatusOr<AnyTensor> Runtime::Get(const DenseHostTensor& tensor,
                                                        TensorType to, const CallOptions& options) {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  internal::AccessOrder* order = tensor.buffer()->state().order.Get();
  if (order != nullptr && !order->Readable()) return Get(TensorHandle(tensor), to, options);
  AnyTensor value = tensor;
  GW_RETURN_IF_ERROR(internal::GetNow(*core_, nullptr, value, to, options));
  return value;
}

}  // namespace gangway
