#include "scheduler.h"

#include <thread>
#include <utility>

namespace gangway::simulator {
namespace {

constexpr uint32_t kDefaultMaxDelay = 20;                   // microseconds
constexpr std::chrono::milliseconds kWorkerIdleLimit{200};  // then its thread ends

thread_local bool on_worker_thread = false;

uint64_t LastFinished(const Stream& stream) {
  return stream.queue.empty() ? stream.issued : stream.queue.front().operation->tick - 1;
}

bool SynchroniseImplicitly(const Stream& a, const Stream& b) {
  using enum Stream::Kind;
  return a.device == b.device &&
         ((a.kind == kLegacy && b.kind == kBlocking) || (a.kind == kBlocking && b.kind == kLegacy));
}

}  // namespace

bool Scheduler::OnWorkerThread() { return on_worker_thread; }

std::shared_ptr<Stream> Scheduler::CreateStream(std::string name, int device, Stream::Kind kind) {
  auto stream = std::make_shared<Stream>();
  stream->name = std::move(name);
  stream->device = device;
  stream->kind = kind;
  // To keep clocks short, carry on from a retired stream that the host has seen finish. That adds
  // no order: all new work follows it anyway.
  for (std::shared_ptr<Stream>& old : streams_) {
    if (old->retired && old->queue.empty() && observed_[old->slot] == old->issued) {
      stream->slot = old->slot;
      stream->issued = old->issued;
      return old = stream;
    }
  }
  stream->slot = streams_.size();
  return streams_.emplace_back(stream);
}

void Scheduler::Retire(Stream& stream) {
  stream.retired = true;
  SetHeld(stream, false);  // nobody could release it later
  stream.wake.notify_one();
}

void Scheduler::SetHeld(Stream& stream, bool held) {
  stream.held = held;
  progress_.notify_all();
}

void Scheduler::ReleaseAll() {
  for (const auto& stream : streams_) SetHeld(*stream, false);
}

OperationPtr Scheduler::Enqueue(Stream& stream, const std::string& name, uint64_t call, Task task) {
  if (!stream.has_worker) {
    // Detached, so that nothing has to stop it at exit. The scheduler is never destroyed.
    std::thread([this, shared = streams_[stream.slot]] { Work(*shared); }).detach();
    stream.has_worker = true;
  }
  Clock clock = Frontier(stream);
  clock.Include(observed_);
  clock.Include(awaited_[stream.device]);
  task.operation = std::make_shared<Operation>(
      Operation{name + " on " + stream.name, call, stream.slot, stream.issued + 1, clock});
  if (task.kind != Task::Kind::kMarker) {
    task.delay = std::chrono::microseconds(random_() % (uint64_t{max_delay_} + 1));
  }
  clock.Include(stream.slot, stream.issued + 1);
  stream.queue.push_back(std::move(task));
  stream.clock = std::move(clock);
  ++stream.issued;
  stream.wake.notify_one();
  return stream.queue.back().operation;
}

OperationPtr Scheduler::HostOperation(const std::string& name, uint64_t call) const {
  return std::make_shared<Operation>(
      Operation{.name = name + " on the host", .call = call, .before = observed_});
}

Clock Scheduler::Frontier(const Stream& stream) const {
  Clock clock = stream.clock;
  for (const auto& other : streams_) {
    if (SynchroniseImplicitly(stream, *other)) clock.Include(other->clock);
  }
  return clock;
}

Clock Scheduler::Frontier(int device) const {
  Clock clock;
  for (const auto& stream : streams_) {
    if (stream->device == device) clock.Include(stream->clock);
  }
  return clock;
}

bool Scheduler::HasRun(const Clock& clock) const {
  for (size_t slot = 0; slot < clock.size(); ++slot) {
    if (LastFinished(*streams_[slot]) < clock[slot]) return false;
  }
  return true;
}

Clock Scheduler::SeenByAll() const {
  Clock seen = observed_;
  for (const auto& stream : streams_) {
    if (!stream->queue.empty()) seen.Intersect(stream->queue.front().operation->before);
  }
  return seen;
}

void Scheduler::Quiesce(Lock& lock) {
  ++quiescing_;
  progress_.wait(lock, [this] { return !device_work_running_; });
  --quiescing_;
  progress_.notify_all();
}

void Scheduler::Drain(Lock& lock, int device) {
  for (const auto& stream : streams_) {
    if (stream->device == device) SetHeld(*stream, false);
  }
  const Clock frontier = Frontier(device);
  progress_.wait(lock, [&] { return HasRun(frontier); });
  Observe(frontier);
}

void Scheduler::DropQueued(int device) {
  for (const auto& stream : streams_) {
    if (stream->device != device) continue;
    while (stream->queue.size() > (stream->running ? 1 : 0)) {
      if (stream->queue.back().drop) stream->queue.back().drop();
      stream->queue.pop_back();
    }
    // What the dropped tasks waited for on the other device is no longer this stream's business.
    stream->clock = Clock();
    stream->clock.Include(stream->slot, stream->issued);
    Observe(stream->clock);
  }
  progress_.notify_all();
}

bool Scheduler::IsIdle(int device) const {
  return std::ranges::all_of(streams_, [&](const auto& stream) {
    return stream->device != device || stream->queue.empty();
  });
}

bool Scheduler::WaitsFor(int device, int other) const {
  for (const auto& stream : streams_) {
    if (stream->device != device || stream->queue.empty()) continue;
    for (const auto& awaited : streams_) {
      if (awaited->device == other && stream->clock[awaited->slot] > LastFinished(*awaited)) {
        return true;
      }
    }
  }
  return false;
}

void Scheduler::SetDelays(uint64_t seed, uint32_t max_microseconds) {
  random_.seed(seed);
  max_delay_ = max_microseconds;
}

void Scheduler::ResetDelays() { SetDelays(0, kDefaultMaxDelay); }

void Scheduler::Work(Stream& stream) {
  on_worker_thread = true;
  Lock lock(mutex_);
  // The front task can be dropped during any wait, so each turn looks again.
  while (true) {
    stream.wake.wait_for(lock, kWorkerIdleLimit,
                         [&] { return !stream.queue.empty() || stream.retired; });
    if (stream.queue.empty()) break;
    if (const auto delay = std::exchange(stream.queue.front().delay, {}); delay.count() > 0) {
      const Unlocked unlocked(lock);
      std::this_thread::sleep_for(delay);
    } else if (CanStart(stream)) {
      RunFront(stream, lock);
    } else {
      progress_.wait(lock);
    }
  }
  stream.has_worker = false;
}

bool Scheduler::CanStart(const Stream& stream) const {
  const Task& task = stream.queue.front();
  if (task.kind == Task::Kind::kDevice && (device_work_running_ || quiescing_ > 0)) return false;
  return !stream.held && HasRun(task.operation->before);
}

void Scheduler::RunFront(Stream& stream, Lock& lock) {
  const Task& task = stream.queue.front();
  const bool on_device = task.kind == Task::Kind::kDevice;
  // cuda.h: the start of a host function is like synchronising an event recorded just before it.
  if (task.kind == Task::Kind::kHostFunction) Observe(task.operation->before);
  if (on_device) device_work_running_ = true;
  stream.running = true;
  if (task.run) task.run(task.operation, lock);
  stream.running = false;
  if (on_device) device_work_running_ = false;
  stream.queue.pop_front();
  progress_.notify_all();
}

}  // namespace gangway::simulator
