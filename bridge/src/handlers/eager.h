// What CallOptions::eager adds to a call, whose caller may write shared memory as soon as it
// returns.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_EAGER_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_EAGER_H_

#include "bridge/src/legacy/legacy_value.h"
#include "services.h"

namespace gangway::internal {

// Whether someone outside Gangway may write the tensor's bytes.
bool IsWritableOutside(const AnyTensor& tensor);
// Whether a dense result of an immutable runtime is made of such bytes.
absl::StatusOr<bool> KeepsWritableMemory(LegacyValue& result);

// Has `request` give an immutable runtime a copy of `tensor`. Fails if copies are forbidden.
absl::Status RequireCopy(const AnyTensor& tensor, Router::Request& request);
// Router::RequestFor, for a conversion whose result the caller gets.
absl::StatusOr<Router::Request> RequestFor(Services& services, const AnyTensor& tensor,
                                           TensorType to, const CallOptions& options);

// Has whoever else can write the tensors wait for the device work that Gangway has queued on them.
class HandBack {
 public:
  explicit HandBack(ConversionContext context) : context_(std::move(context)) {}

  absl::Status Add(const AnyTensor& tensor);
  absl::Status Finish();

 private:
  const ConversionContext context_;
  std::map<std::pair<Device, const void*>, decltype(Allocation::Outsider::follow)> outsiders_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_EAGER_H_
