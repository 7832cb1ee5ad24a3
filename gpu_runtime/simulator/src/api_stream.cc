// Entry points for streams, events and host functions.
#include <cuda.h>

#include "call.h"

namespace gangway::simulator {
namespace {

// For a query or a wait, which a captured event cannot answer.
const Clock& RecordedClock(Call& call, const Event& event) {
  if (!event.capture) return event.clock;
  Require(call.driver.captures.IsActive(event.capture), CUDA_ERROR_CAPTURED_EVENT);
  call.driver.captures.Break(*event.capture, CUDA_ERROR_CAPTURED_EVENT,
                             call.name() + " asks about a captured event");
}

// Spreads the event's capture to the stream.
void JoinCapture(Call& call, const Stream& stream, const Event& event) {
  Captures& captures = call.driver.captures;
  const std::shared_ptr<Capture> own = captures.Of(stream);
  if (own && own != event.capture) {
    captures.Break(*own, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                   call.name() + " waits for work outside the graph");
  }
  Require(captures.IsActive(event.capture));
  if (stream.kind == Stream::Kind::kLegacy) {
    captures.Break(*event.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                   call.name() + " makes " + stream.name + " wait for a captured event");
  }
  event.capture->streams[&stream].Include(event.clock);
}

}  // namespace

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return Enter([&](Call& call) {
    const int device = call.HealthyContext().device;
    Require(stream != nullptr && flags <= CU_STREAM_NON_BLOCKING);
    auto& streams = call.driver.streams;
    const auto kind =
        flags == CU_STREAM_DEFAULT ? Stream::Kind::kBlocking : Stream::Kind::kNonBlocking;
    Out(stream) = streams.Add(
        call.driver.scheduler.CreateStream(streams.Describe(streams.next()), device, kind), device,
        call.number());
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Enter([&](Call& call) {
    if (const auto* live = call.driver.streams.Find(stream))
      call.RequireNotCapturing(*live->object);
    const auto entry = call.driver.streams.Remove(stream, call.name());
    call.driver.scheduler.Retire(*entry.object);
    return call.Health(entry.device);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return Enter([&](Call& call) {
    const Stream& target = call.GetStream(stream);
    call.RequireNotCapturing(target);
    call.Wait(target);
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return Enter([&](Call& call) {
    const Stream& target = call.GetStream(stream);
    call.RequireNotCapturing(target);
    return call.Query(call.driver.scheduler.Frontier(target), target.device);
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return Enter([&](Call& call) {
    Stream& target = call.HealthyStream(stream);
    const auto awaited = call.driver.events.Get(event, call.name());
    call.RequireHealthy(awaited.device);
    Require(flags == CU_EVENT_WAIT_DEFAULT);
    if (awaited.object->capture || call.driver.captures.Of(target)) {
      return JoinCapture(call, target, *awaited.object);
    }
    call.RequireNotCapturing(target);
    target.clock.Include(awaited.object->clock);
    call.Enqueue(target, {});
  });
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext* ctx, CUgreenCtx* pGreenCtx) {
  return Enter([&](Call& call) {
    Out(ctx) = call.driver.contexts[call.GetStream(stream).device].handle();
    if (pGreenCtx != nullptr) *pGreenCtx = nullptr;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* ctx) {
  return cuStreamGetCtx_v2(stream, ctx, nullptr);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn fn, void* data) {
  return Enter([&](Call& call) {
    Stream& target = call.HealthyStream(stream);
    Require(fn != nullptr);
    call.Enqueue(target, {Task::Kind::kHostFunction, [fn, data](const OperationPtr&, Lock& lock) {
                            const Unlocked unlocked(lock);
                            fn(data);
                          }});
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return Enter([&](Call& call) {
    const int device = call.HealthyContext().device;
    const bool timed = (flags & CU_EVENT_DISABLE_TIMING) == 0;
    Require(event != nullptr);
    Require(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS));
    Require(!timed || (flags & CU_EVENT_INTERPROCESS) == 0);
    Out(event) =
        call.driver.events.Add(std::make_shared<Event>(Event{timed}), device, call.number());
  });
}

CUresult cuEventDestroy(CUevent event) {
  return Enter([&](Call& call) {
    return call.Health(call.driver.events.Remove(event, call.name()).device);
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return Enter([&](Call& call) {
    const auto entry = call.driver.events.Get(event, call.name());
    Stream& target = call.HealthyStream(stream);
    call.RequireSameContext(call.driver.events.Describe(event), entry.device, target.name,
                            target.device);
    if (auto capture = call.driver.captures.Of(target)) {
      *entry.object = {entry.object->timed, capture->streams.at(&target), nullptr, capture};
      return;
    }
    const auto time = entry.object->timed ? std::make_shared<Event::Time>() : nullptr;
    call.Enqueue(target, {.run = [time](const OperationPtr&, Lock&) {
                   if (time) *time = std::chrono::steady_clock::now();
                 }});
    *entry.object = {entry.object->timed, target.clock, time};
  });
}

CUresult cuCtxRecordEvent(CUcontext ctx, CUevent event) {
  return Enter([&](Call& call) {
    const auto entry = call.driver.events.Get(event, call.name());
    const int device = call.GetContext(ctx).device;
    call.RequireHealthy(device);
    call.RequireSameContext(call.driver.events.Describe(event), entry.device, "its context",
                            device);
    call.driver.captures.RequireNoneOn(call.name(), device);
    *entry.object = {entry.object->timed, call.driver.scheduler.Frontier(device)};
  });
}

CUresult cuCtxWaitEvent(CUcontext ctx, CUevent event) {
  return Enter([&](Call& call) {
    const auto awaited = call.driver.events.Get(event, call.name());
    const int device = call.GetContext(ctx).device;
    call.RequireHealthy(device);
    call.driver.captures.RequireNoneOn(call.name(), device);
    call.driver.scheduler.HoldBack(device, RecordedClock(call, *awaited.object));
  });
}

CUresult cuEventQuery(CUevent event) {
  return Enter([&](Call& call) {
    const auto entry = call.driver.events.Get(event, call.name());
    return call.Query(RecordedClock(call, *entry.object), entry.device);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return Enter([&](Call& call) {
    const auto entry = call.driver.events.Get(event, call.name());
    // A copy, since a record during the wait does not extend it.
    const Clock recorded = RecordedClock(call, *entry.object);
    call.Wait(recorded, entry.device);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return Enter([&](Call& call) {
    const auto first = call.driver.events.Get(start, call.name());
    const auto last = call.driver.events.Get(end, call.name());
    call.RequireSameContext("its start event", first.device, "its end event", last.device);
    Require(first.object->time && last.object->time, CUDA_ERROR_INVALID_HANDLE);
    Clock both = first.object->clock;
    both.Include(last.object->clock);
    const CUresult result = call.Query(both, first.device);
    if (result == CUDA_SUCCESS) {
      const auto elapsed = *last.object->time - *first.object->time;
      Out(milliseconds) = std::chrono::duration<float, std::milli>(elapsed).count();
    }
    return result;
  });
}

// CUDA 12.8 gave this entry point a new symbol with the same signature. Export the old one too.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}

}  // extern "C"
}  // namespace gangway::simulator
