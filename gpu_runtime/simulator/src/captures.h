// Stream capture: work that goes into a graph instead of running, and the calls that spoil it.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_CAPTURES_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_CAPTURES_H_

#include <cuda.h>

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "reports.h"
#include "scheduler.h"

namespace gangway::simulator {

// Its nodes are in the order of their calls, which is one that their dependencies allow.
struct Graph {
  struct Node {
    std::string name;
    Task task;
  };

  std::vector<Node> nodes;
};

struct Capture {
  uint64_t id = 0;
  const Stream* origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  CUgraph handle = nullptr;
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  // The streams that it has spread to, each with the nodes that its next one would follow.
  std::map<const Stream*, Clock> streams;
  bool invalidated = false;
};

// The captures in progress. `user` names the driver call. Each Require… fails that call, with a
// report, and invalidates the captures that it conflicts with.
class Captures {
 public:
  explicit Captures(Reports& reports) : reports_(reports) {}

  // Null if the stream is not capturing.
  std::shared_ptr<Capture> Of(const Stream& stream) const;
  // The capture that using the legacy default stream would depend on, or null.
  std::shared_ptr<Capture> ImplicitIn(const Stream& stream) const;

  void Add(std::shared_ptr<Capture> capture) { active_.push_back(std::move(capture)); }
  void Remove(const std::shared_ptr<Capture>& capture) { std::erase(active_, capture); }
  // For a stream that ends with its thread or its context. Its capture can never be ended.
  void RemoveWith(const Stream& stream) { Remove(Of(stream)); }
  bool IsActive(const std::shared_ptr<Capture>& capture) const;

  // For what cuda.h calls potentially unsafe, which depends on the thread's capture mode.
  void RequireSafe(const std::string& user, CUstreamCaptureMode thread_mode);
  void RequireNotCapturing(const std::string& user, const Stream& stream);
  void RequireNoneOn(const std::string& user, int device);
  [[noreturn]] void Break(Capture& capture, CUresult error, const std::string& what);

 private:
  Reports& reports_;
  std::vector<std::shared_ptr<Capture>> active_;
};

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_CAPTURES_H_
