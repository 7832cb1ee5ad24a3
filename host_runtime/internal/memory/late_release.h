// How memory that a driver knows, but that no stream has used, is given back off the thread that
// dropped it. That thread may be in a CUDA host function.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_LATE_RELEASE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_LATE_RELEASE_H_

#include <atomic>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "gangway/stream.h"

namespace gangway::internal {

using LateRelease = absl::AnyInvocable<void(absl::Status) &&>;

inline void ReleaseHere(LateRelease release) { std::move(release)(absl::OkStatus()); }

// Runs a release where it may call the driver. Until a driver has been opened, that is anywhere.
inline constinit std::atomic<void (*)(LateRelease)> release_elsewhere{&ReleaseHere};

// A stream may be an embedder's, and may throw. Memory waits on these calls, so an exception is
// reported and the job is still done.
absl::Status GuardedSynchronize(Stream& stream);
void GuardedWhenDone(Stream& stream, Events events, LateRelease callback);

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_LATE_RELEASE_H_
