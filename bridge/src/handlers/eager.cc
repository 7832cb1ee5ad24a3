#include "eager.h"

namespace gangway::internal {

[[gnu::noinline]] bool IsWritableOutside(const AnyTensor& tensor) {
  // An eager caller's tensor is adopted without a look at its memory.
  LegacyValue* legacy = AsLegacy(tensor);
  if (legacy != nullptr && legacy->user_held() && IsDense(legacy->dtype()))
    legacy->FindMemory().IgnoreError();
  const DenseTensor* memory = tensor.box().memory();
  return memory != nullptr && memory->buffer()->size() != 0 &&
         memory->buffer()->state().writable_outside();
}

absl::StatusOr<bool> KeepsWritableMemory(LegacyValue& result) {
  if (!IsDense(result.dtype()) || result.size_bytes() == 0) return false;
  GW_ASSIGN_OR_RETURN(const DenseTensor* memory, result.FindMemory());
  return memory->buffer()->allocation()->exposed();
}

[[gnu::noinline]] absl::Status RequireCopy(const AnyTensor& tensor, Router::Request& request) {
  if (request.copy == CopyPolicy::kNever) {
    return FailedPrecondition(
        request.to.name(), " would keep ", tensor.Describe(),
        ", which its owner may write (writable), and this runtime forbids copies. If nothing will "
        "write it, convert it first with CopyPolicy::kNever.");
  }
  request.copy = CopyPolicy::kAlways;
  request.always_reason = CopyReason::kWritable;
  return absl::OkStatus();
}

absl::StatusOr<Router::Request> RequestFor(Services& services, const AnyTensor& tensor,
                                           TensorType to, const CallOptions& options) {
  Router::Request request = services.router().RequestFor(to, options);
  if (!options.eager || options.copy.value_or(CopyPolicy::kIfNeeded) != CopyPolicy::kIfNeeded)
    return request;
  const LoadedPlugin* destination = services.plugins.Find(to);
  if (destination == nullptr || !destination->plugin->immutable() || !IsWritableOutside(tensor))
    return request;
  GW_RETURN_IF_ERROR(services.router().Plan(tensor, request).status());
  GW_RETURN_IF_ERROR(RequireCopy(tensor, request));
  return request;
}

absl::Status HandBack::Add(const AnyTensor& tensor) {
  const LegacyValue* legacy = AsLegacy(tensor);
  const DenseTensor* memory = tensor.box().memory();
  const Buffer* buffer = memory != nullptr   ? memory->buffer().get()
                         : legacy != nullptr ? legacy->tracker()
                                             : nullptr;
  if (buffer == nullptr || !buffer->allocation()->on_device()) return absl::OkStatus();
  if (!buffer->state().writable_outside() && (legacy == nullptr || !legacy->user_held()))
    return absl::OkStatus();
  if (buffer->allocation()->mirror() != nullptr) return absl::OkStatus();  // Its users ask for it.
  if (!tensor.device().is_gpu()) return context_.WaitOnHost(*buffer, Access::kWrite);
  GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context_.stream(tensor.device()));
  for (const Ref<Event>& use : buffer->allocation()->UsesOff(*stream))
    GW_RETURN_IF_ERROR(stream->WaitFor(*use));
  for (Allocation::Outsider& outsider : buffer->allocation()->outsiders())
    outsiders_[{tensor.device(), outsider.key}] = std::move(outsider.follow);
  return absl::OkStatus();
}

absl::Status HandBack::Finish() {
  for (const auto& [key, follow] : outsiders_) {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context_.stream(key.first));
    GW_RETURN_IF_ERROR(follow(*stream));
  }
  return absl::OkStatus();
}

}  // namespace gangway::internal
