// How the library calls the public virtual functions of a stream, which may be an embedder's and
// may throw. Memory waits on these calls, so an exception is reported and the job is still done.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_GUARDED_STREAM_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_GUARDED_STREAM_H_

#include "gangway/stream.h"
#include "late_release.h"

namespace gangway::internal {

absl::Status GuardedSynchronize(Stream& stream);
void GuardedWhenDone(Stream& stream, Events events, LateRelease callback);

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_GUARDED_STREAM_H_
