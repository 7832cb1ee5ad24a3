// Entry points that capture streams into graphs, and launch those.
#include <cuda.h>

#include <utility>

#include "call.h"

namespace gangway::simulator {
namespace {

CUstreamCaptureStatus StatusOf(Call& call, const Stream& stream) {
  Require(!call.driver.captures.ImplicitIn(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  const auto capture = call.driver.captures.Of(stream);
  if (!capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                              : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Enter([&](Call&) {
    Require(Out(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
    std::swap(*mode, ThisThread().capture_mode);
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return Enter([&](Call& call) {
    const Stream& origin = call.HealthyStream(stream);
    Require(origin.kind != Stream::Kind::kLegacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    Require(!call.driver.captures.Of(origin), CUDA_ERROR_ILLEGAL_STATE);
    const auto capture = std::make_shared<Capture>(
        Capture{call.number(), &origin, mode, std::this_thread::get_id()});
    capture->streams[&origin];
    capture->handle = call.driver.graphs.Add(capture->graph, origin.device, call.number());
    call.driver.captures.Add(capture);
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return Enter([&](Call& call) {
    const Stream& origin = call.GetStream(stream);
    Captures& captures = call.driver.captures;
    const auto capture = captures.Of(origin);
    Require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    Require(capture->origin == &origin, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    Out(graph) = nullptr;
    captures.Remove(capture);
    const Clock& joined = capture->streams.at(&origin);
    for (const auto& [other, nodes] : capture->streams) {
      if (joined[other->slot] == nodes[other->slot]) continue;
      call.driver.graphs.Remove(capture->handle, call.name());
      captures.Break(*capture, CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
                     other->name + " has captured work that nothing waits for");
    }
    if (capture->invalidated) {
      call.driver.graphs.Remove(capture->handle, call.name());
      throw Failure{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
    }
    *graph = capture->handle;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return Enter([&](Call& call) { Out(status) = StatusOf(call, call.GetStream(stream)); });
}

// Nodes have no handles, so there are never any dependencies to show.
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** dependencies,
                                const CUgraphEdgeData** edge, size_t* num) {
  return Enter([&](Call& call) {
    const Stream& target = call.GetStream(stream);
    Out(status) = StatusOf(call, target);
    const auto capture = call.driver.captures.Of(target);
    if (!capture) return;
    if (id != nullptr) *id = capture->id;
    if (graph != nullptr) *graph = capture->handle;
    if (dependencies != nullptr) *dependencies = nullptr;
    if (edge != nullptr) *edge = nullptr;
    if (num != nullptr) *num = 0;
  });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* num) {
  return Enter([&](Call& call) {
    const size_t count = call.driver.graphs.Get(graph, call.name()).object->nodes.size();
    if (nodes != nullptr) call.Unsupported("asks for the handles of nodes");
    Out(num) = count;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* exec, CUgraph graph, unsigned long long) {
  return Enter([&](Call& call) {
    const auto entry = call.driver.graphs.Get(graph, call.name());
    CUgraphExec& result = Out(exec);
    result = call.driver.executables.Add(std::make_shared<Graph>(*entry.object), entry.device,
                                         call.number());
  });
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  return Enter([&](Call& call) {
    const auto entry = call.driver.executables.Get(exec, call.name());
    Stream& target = call.HealthyStream(stream);
    for (const Graph::Node& node : entry.object->nodes) {
      call.Enqueue(target, node.task, node.name + ", replayed by ");
    }
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return Enter([&](Call& call) { call.driver.graphs.Remove(graph, call.name()); });
}

CUresult cuGraphExecDestroy(CUgraphExec exec) {
  return Enter([&](Call& call) { call.driver.executables.Remove(exec, call.name()); });
}

}  // extern "C"
}  // namespace gangway::simulator
