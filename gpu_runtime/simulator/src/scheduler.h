// Streams: what each queued operation must follow, and the threads that run them.
//
// Like all of the simulator's state, this is guarded by the driver's one mutex.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_SCHEDULER_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_SCHEDULER_H_

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "operation.h"

namespace gangway::simulator {

using Lock = std::unique_lock<std::mutex>;

// Gives up a held lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

struct Task {
  enum class Kind {
    kMarker,  // takes no time
    // Device work runs one task at a time, so a race in the program under test is only a report,
    // never a data race in the simulator.
    kDevice,
    kHostFunction,
  };

  Kind kind = Kind::kMarker;
  std::function<void(const OperationPtr&, Lock&)> run;  // may be empty, and may unlock meanwhile
  std::function<void()> drop;  // called instead of `run` after a context error; may be empty

  // Set by the scheduler.
  OperationPtr operation;
  std::chrono::microseconds delay{0};
};

struct Stream {
  // How it synchronises with its device's legacy default stream.
  enum class Kind { kLegacy, kBlocking, kNonBlocking };

  std::string name;
  int device = 0;
  Kind kind = Kind::kNonBlocking;
  size_t pending_free_bytes[kDeviceCount] = {};  // what its queued frees will give back

  // The scheduler's own.
  size_t slot = 0;
  uint64_t issued = 0;     // the tick of its last operation
  Clock clock;             // its operations, and all that they follow
  std::deque<Task> queue;  // a task stays at the front while it runs
  std::condition_variable wake;
  bool has_worker = false;
  bool running = false;
  bool held = false;
  bool retired = false;
};

class Scheduler {
 public:
  explicit Scheduler(std::mutex& mutex) : mutex_(mutex) { ResetDelays(); }

  // Whether the caller is a host function or a kernel's body.
  static bool OnWorkerThread();

  std::shared_ptr<Stream> CreateStream(std::string name, int device, Stream::Kind kind);

  // The stream takes no more work, but finishes what it has.
  void Retire(Stream& stream);
  void SetHeld(Stream& stream, bool held);
  void ReleaseAll();

  OperationPtr Enqueue(Stream& stream, const std::string& name, uint64_t call, Task task);
  OperationPtr HostOperation(const std::string& name, uint64_t call) const;

  // What a wait for the stream, or for the whole device, covers.
  Clock Frontier(const Stream& stream) const;
  Clock Frontier(int device) const;

  bool HasRun(const Clock& clock) const;

  // The host has seen `clock` finish, so all that it queues from now on follows it.
  void Observe(const Clock& clock) { observed_.Include(clock); }

  // All that is queued on the device from now on follows `clock`.
  void HoldBack(int device, const Clock& clock) { awaited_[device].Include(clock); }
  // The operations that every running, queued and future one follows.
  Clock SeenByAll() const;

  // `done` is tested whenever a task ends or is dropped.
  void WaitUntil(Lock& lock, const std::function<bool()>& done) { progress_.wait(lock, done); }

  // Returns with no device work running. None starts before `lock` is given up.
  void Quiesce(Lock& lock);

  // Releases the device's held streams, waits for its queued work, and observes it.
  void Drain(Lock& lock, int device);

  // Drops the device's tasks that have not started. Its past can race with nothing after this.
  void DropQueued(int device);
  bool IsIdle(int device) const;
  // Whether a task queued on `device` waits for one of `other` that has not finished.
  bool WaitsFor(int device, int other) const;

  void SetDelays(uint64_t seed, uint32_t max_microseconds);
  void ResetDelays();

 private:
  void Work(Stream& stream);
  bool CanStart(const Stream& stream) const;
  void RunFront(Stream& stream, Lock& lock);

  std::mutex& mutex_;
  std::condition_variable progress_;
  std::vector<std::shared_ptr<Stream>> streams_;  // by slot
  Clock observed_;
  Clock awaited_[kDeviceCount];
  bool device_work_running_ = false;
  int quiescing_ = 0;
  std::mt19937_64 random_;
  uint32_t max_delay_ = 0;
};

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_SCHEDULER_H_
