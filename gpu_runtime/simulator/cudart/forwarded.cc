// The runtime API's calls on memory, streams, events and graphs, which are the driver's.
#include "front.h"

namespace gangway::cudart {
namespace {

// Unlike the driver's, these frees are documented to wait for the device.
template <typename Pointer>
CUresult WaitAndFree(CUresult (*free)(Pointer), Pointer pointer) {
  const CUresult waited = pointer != Pointer() ? cuCtxSynchronize() : CUDA_SUCCESS;
  return waited == CUDA_SUCCESS ? free(pointer) : waited;
}

// And these succeed for no bytes.
template <typename Function, typename Pointer, typename... Args>
cudaError_t Allocate(Function allocate, Pointer* out, size_t size, Args... args) {
  if (size != 0 || out == nullptr) return Run(allocate, out, size, args...);
  *out = {};
  return cudaSuccess;
}

}  // namespace

extern "C" {

// ---- Memory -------------------------------------------------------------------------------------

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return Allocate(cuMemAlloc, AddressOut(devPtr), size);
}
cudaError_t cudaMallocManaged(void** devPtr, size_t size, unsigned flags) {
  return Allocate(cuMemAllocManaged, AddressOut(devPtr), size, flags);
}
cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t hStream) {
  return Run(cuMemAllocAsync, AddressOut(devPtr), size, hStream);
}
cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
  return Allocate(cuMemHostAlloc, pHost, size, flags);
}
cudaError_t cudaMallocHost(void** ptr, size_t size) { return cudaHostAlloc(ptr, size, 0); }
cudaError_t cudaFree(void* devPtr) {
  return Run(WaitAndFree<CUdeviceptr>, cuMemFree, Address(devPtr));
}
cudaError_t cudaFreeHost(void* ptr) { return Run(WaitAndFree<void*>, cuMemFreeHost, ptr); }
cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
  return Run(cuMemFreeAsync, Address(devPtr), hStream);
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return Run(cuMemGetInfo, free, total); }

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* memPool, int device) {
  return Run(cuDeviceGetDefaultMemPool, memPool, device);
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  return Run(cuMemPoolGetAttribute, memPool, static_cast<CUmemPool_attribute>(attr), value);
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  return Run(cuMemPoolSetAttribute, memPool, static_cast<CUmemPool_attribute>(attr), value);
}
cudaError_t cudaMemPoolSetAccess(cudaMemPool_t memPool, const cudaMemAccessDesc* descList,
                                 size_t count) {
  return Run(cuMemPoolSetAccess, memPool, reinterpret_cast<const CUmemAccessDesc*>(descList),
             count);
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep) {
  return Run(cuMemPoolTrimTo, memPool, minBytesToKeep);
}

// The addresses say which way a copy goes.
cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/) {
  return Run(cuMemcpy, Address(dst), Address(src), count);
}
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return Run(cuMemcpyAsync, Address(dst), Address(src), count, stream);
}
cudaError_t cudaMemcpyPeerAsync(void* dst, int /*dstDevice*/, const void* src, int /*srcDevice*/,
                                size_t count, cudaStream_t stream) {
  return cudaMemcpyAsync(dst, src, count, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return Run(cuMemsetD8, Address(devPtr), static_cast<unsigned char>(value), count);
}
cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return Run(cuMemsetD8Async, Address(devPtr), static_cast<unsigned char>(value), count, stream);
}

// ---- Streams and events -------------------------------------------------------------------------

cudaError_t cudaDeviceSynchronize() { return Run(cuCtxSynchronize); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return Run(cuStreamCreate, pStream, flags);
}
cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(pStream, flags);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Run(cuStreamDestroy, stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return Run(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Run(cuStreamSynchronize, stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return Run(cuStreamWaitEvent, stream, event, flags);
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  return Run(cuLaunchHostFunc, stream, fn, userData);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return Run(cuEventCreate, event, flags);
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Run(cuEventDestroy, event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Run(cuEventRecord, event, stream);
}
// The one flag matters only to a graph's outside waiters.
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return Run(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return Run(cuEventSynchronize, event); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return Run(cuEventElapsedTime, ms, start, end);
}

// ---- Graphs -------------------------------------------------------------------------------------

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return Ask(cuThreadExchangeStreamCaptureMode, reinterpret_cast<CUstreamCaptureMode*>(mode));
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return Run(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return Run(cuStreamEndCapture, stream, pGraph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return Run(cuStreamIsCapturing, stream, reinterpret_cast<CUstreamCaptureStatus*>(pCaptureStatus));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* captureStatus,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edgeData, size_t* numDependencies) {
  return Run(cuStreamGetCaptureInfo, stream,
             reinterpret_cast<CUstreamCaptureStatus*>(captureStatus),
             reinterpret_cast<cuuint64_t*>(id), graph, dependencies,
             reinterpret_cast<const CUgraphEdgeData**>(edgeData), numDependencies);
}
// Only CUDA 12 has it.
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                        unsigned long long* id, cudaGraph_t* graph,
                                        const cudaGraphNode_t** dependencies, size_t* count) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph, dependencies, nullptr, count);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* numNodes) {
  return Run(cuGraphGetNodes, graph, nodes, numNodes);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
  return Run(cuGraphInstantiateWithFlags, pGraphExec, graph, flags);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(pGraphExec, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return Run(cuGraphLaunch, graphExec, stream);
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Run(cuGraphDestroy, graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return Run(cuGraphExecDestroy, graphExec);
}

// Each attribute is a number of bytes in graphs' own pool, and the simulator has no such pool.
cudaError_t cudaDeviceGetGraphMemAttribute(int /*device*/, cudaGraphMemAttributeType /*attr*/,
                                           void* value) {
  if (value == nullptr) return Finish(CUDA_ERROR_INVALID_VALUE);
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceSetGraphMemAttribute(int /*device*/, cudaGraphMemAttributeType /*attr*/,
                                           void* /*value*/) {
  return cudaSuccess;
}

}  // extern "C"
}  // namespace gangway::cudart
