// How memory that a driver knows, but that no stream has used, is given back off the thread that
// dropped it. That thread may be in a CUDA host function.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_LATE_RELEASE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_LATE_RELEASE_H_

#include <atomic>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"

namespace gangway::internal {

using LateRelease = absl::AnyInvocable<void(absl::Status) &&>;

inline void ReleaseHere(LateRelease release) { std::move(release)(absl::OkStatus()); }

// Runs a release where it may call the driver. Until a driver has been opened, that is anywhere.
inline constinit std::atomic<void (*)(LateRelease)> release_elsewhere{&ReleaseHere};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_LATE_RELEASE_H_
