// Entry points for initialisation, devices and contexts.
#include <cuda.h>

#include <cstdio>

#include "call.h"

namespace gangway::simulator {
namespace {

Context& PrimaryContext(Call& call, CUdevice device) {
  Require(IsDevice(device), CUDA_ERROR_INVALID_DEVICE);
  return call.driver.contexts[device];
}

Context& GivenOrCurrent(Call& call, CUcontext handle) {
  return handle == nullptr ? call.CurrentContext() : call.GetContext(handle);
}

void Push(Context& context) {
  ThreadState& thread = ThisThread();
  Require(thread.depth < ThreadState::kMaxDepth, CUDA_ERROR_OUT_OF_MEMORY);
  thread.stack[thread.depth++] = &context;
}

// Few multiprocessors keep grids small. A feature that is not listed is absent.
int Attribute(CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return kMaxBlockThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return kMaxBlockZ;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return kMaxGridX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return kMaxGridYZ;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 8;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
      return 2;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return device + 1;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return 1;
    default:
      Require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
      return 0;
  }
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) {
  return Enter([&](Call& call) {
    Require(flags == 0);
    call.driver.initialised = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return Enter([&](Call& call) { Out(version) = call.driver.version; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Enter([&](Call& call) { Out(device) = PrimaryContext(call, ordinal).device; });
}

CUresult cuDeviceGetCount(int* count) {
  return Enter([&](Call&) { Out(count) = kDeviceCount; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return Enter([&](Call&) {
    Require(IsDevice(device), CUDA_ERROR_INVALID_DEVICE);
    Require(length > 0);
    std::snprintf(&Out(name), length, "Gangway simulated GPU %d", device);
  });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attribute, CUdevice device) {
  return Enter([&](Call&) {
    Require(IsDevice(device), CUDA_ERROR_INVALID_DEVICE);
    Out(pi) = Attribute(attribute, device);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return Enter([&](Call& call) {
    Require(IsDevice(device), CUDA_ERROR_INVALID_DEVICE);
    Out(bytes) = call.driver.memory.capacity(device);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return Enter([&](Call& call) {
    Require(IsDevice(device) && IsDevice(peer), CUDA_ERROR_INVALID_DEVICE);
    Out(can) = device != peer && call.driver.peer_access_offered ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* ctx, CUdevice device) {
  return Enter([&](Call& call) {
    Context& context = PrimaryContext(call, device);
    Out(ctx) = context.handle();
    ++context.references;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return Enter([&](Call& call) {
    Context& context = PrimaryContext(call, device);
    if (context.references == 0) {
      call.Fail(CUDA_ERROR_INVALID_CONTEXT, GW_SIM_DOUBLE_FREE,
                "releases the primary context of device ", device, ", which nobody has retained");
    }
    --context.references;
    context.inherited_references = std::min(context.inherited_references, context.references);
    if (context.references == 0)
      call.driver.Destroy(context, call.lock(), call.name(), call.number());
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return Enter([&](Call& call) {
    Out(active) = PrimaryContext(call, device).references > 0 ? 1 : 0;
    Out(flags) = 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  return Enter([&](Call& call) { Push(call.GetContext(ctx)); });
}

CUresult cuCtxPopCurrent(CUcontext* ctx) {
  return Enter([&](Call& call) {
    ThreadState& thread = ThisThread();
    if (thread.depth == 0) {
      call.Fail(CUDA_ERROR_INVALID_CONTEXT, GW_SIM_WRONG_CONTEXT,
                "has no context to pop on this thread");
    }
    if (ctx != nullptr) *ctx = thread.current()->handle();
    --thread.depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  return Enter([&](Call& call) {
    // A thread may restore the context that it found, even one that has been released since.
    Context* context = call.driver.FindContext(ctx);
    Require(ctx == nullptr || context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
    if (ThisThread().depth > 0) --ThisThread().depth;
    if (context != nullptr) Push(*context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* ctx) {
  return Enter([&](Call&) {
    Context* context = ThisThread().current();
    Out(ctx) = context == nullptr ? nullptr : context->handle();
  });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext ctx) {
  return Enter([&](Call& call) {
    // Programs call this to learn whether there is a context, so having none is no mistake.
    Require(ctx != nullptr || ThisThread().current() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
    Out(device) = GivenOrCurrent(call, ctx).device;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxSynchronize_v2(CUcontext ctx) {
  return Enter([&](Call& call) {
    const int device = GivenOrCurrent(call, ctx).device;
    call.driver.captures.RequireNoneOn(call.name(), device);
    call.Wait(call.driver.scheduler.Frontier(device), device);
  });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return Enter([&](Call& call) {
    const int device = call.HealthyContext().device;
    Context& owner = call.GetContext(peer);
    Require(flags == 0);
    Require(owner.device != device, CUDA_ERROR_INVALID_CONTEXT);
    Require(call.driver.peer_access_offered, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    Require(owner.peers[device] == 0, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    owner.peers[device] = call.number();
  });
}

}  // extern "C"
}  // namespace gangway::simulator
