// Entry points that allocate, free and describe memory.
#include <cuda.h>

#include <cstring>

#include "call.h"

namespace gangway::simulator {
namespace {

using Kind = Allocation::Kind;

CUdeviceptr Allocate(Call& call, Kind kind, size_t size) {
  const int device = call.HealthyContext().device;
  Require(size > 0);
  call.RequireSafe();
  const std::shared_ptr<Allocation> allocation = call.driver.memory.Create(kind, device, size);
  call.driver.memory.Add(allocation, call.HostOperation());
  return allocation->base;
}

CUdeviceptr AllocateAsync(Call& call, size_t size, CUmemoryPool handle, Stream& stream) {
  const std::shared_ptr<Pool> pool = call.driver.pools.Get(handle, call.name()).object;
  if (size == 0) return 0;
  call.RequireNotCapturing(stream);
  call.RequireSafe();
  const std::shared_ptr<Allocation> allocation = call.driver.memory.Create(
      Kind::kDevice, pool->device, size, stream.pending_free_bytes[pool->device]);
  allocation->pool = pool;
  call.driver.memory.Add(allocation, call.Enqueue(stream, {}));
  return allocation->base;
}

// The live allocation that starts at `address`, if it is of one of the kinds that the call frees.
std::shared_ptr<Allocation> FindToFree(Call& call, CUdeviceptr address,
                                       std::initializer_list<Kind> kinds) {
  const auto fail = [&](gw_sim_report_kind kind, const auto&... what) {
    call.Fail(CUDA_ERROR_INVALID_VALUE, kind, "frees ", what...);
  };
  std::shared_ptr<Allocation> allocation = call.driver.memory.Find(address);
  if (!allocation) {
    fail(GW_SIM_INVALID_FREE, Hex(address), ", which the driver did not allocate");
  } else if (allocation->base != address) {
    fail(GW_SIM_INVALID_FREE, Hex(address), ", which is not the start of ", allocation->Describe());
  } else if (allocation->freed) {
    fail(GW_SIM_DOUBLE_FREE, allocation->Describe(), ", which was already freed by ",
         allocation->freed->name);
  } else if (allocation->mappings) {
    fail(GW_SIM_INVALID_FREE, allocation->Describe(), ", which needs cuMemAddressFree");
  } else if (std::ranges::find(kinds, allocation->kind) == kinds.end()) {
    fail(GW_SIM_INVALID_FREE, allocation->Describe(), ", which needs ",
         allocation->kind == Kind::kPinned ? "cuMemFreeHost" : "cuMemFree");
  }
  return allocation;
}

// Hardware may wait for the device here, but cuda.h does not promise to, so the simulator does not.
CUresult FreeNow(Call& call, Allocation& allocation, int calling_device) {
  allocation.freed = call.HostOperation();
  allocation.unchecked =
      call.Health(calling_device) != CUDA_SUCCESS || call.Health(allocation.device) != CUDA_SUCCESS;
  call.driver.memory.Release(allocation);
  return call.Health(calling_device);
}

CUresult Free(Call& call, CUdeviceptr address, std::initializer_list<Kind> kinds) {
  const int device = call.CurrentContext().device;
  if (address == 0) return call.Health(device);
  call.RequireSafe();
  return FreeNow(call, *FindToFree(call, address, kinds), device);
}

// The live allocation that holds the byte at `address`, or null.
std::shared_ptr<Allocation> FindLive(Call& call, CUdeviceptr address) {
  std::shared_ptr<Allocation> allocation = call.driver.memory.Find(address);
  return allocation && !allocation->freed && allocation->Contains(address, 1) ? allocation
                                                                              : nullptr;
}

// `allocation` is null for memory that the driver does not know, which gets empty values.
void GetPointerAttribute(Call& call, const Allocation* allocation, CUdeviceptr address,
                         CUpointer_attribute attribute, void* out) {
  const auto put = [out](auto value) {
    if (out == nullptr) throw Failure{CUDA_ERROR_INVALID_VALUE};
    std::memcpy(out, &value, sizeof value);
  };
  const bool known = allocation != nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:  // pool memory belongs to none
      return put(reinterpret_cast<uintptr_t>(known && !allocation->pool
                                                 ? call.driver.contexts[allocation->device].handle()
                                                 : nullptr));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (!known) return put(0U);
      return put(allocation->kind == Kind::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return put(known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return put(known && allocation->kind != Kind::kDevice ? address : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put(known ? allocation->allocated->call : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(known && allocation->kind == Kind::kManaged ? 1U : 0U);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(known ? allocation->device : int{CU_DEVICE_INVALID});
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(known ? allocation->base : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(known ? allocation->size : 0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put(reinterpret_cast<uintptr_t>(known && allocation->pool ? allocation->pool->handle
                                                                       : nullptr));
    default:
      call.Unsupported("asks for pointer attribute ", attribute, ", which the simulator lacks");
  }
}

}  // namespace

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return Enter([&](Call& call) {
    const int device = call.HealthyContext().device;
    if (free != nullptr) *free = call.driver.memory.Available(device);
    if (total != nullptr) *total = call.driver.memory.capacity(device);
  });
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t size) {
  return Make(dptr, [&](Call& call) { return Allocate(call, Kind::kDevice, size); });
}

CUresult cuMemAllocManaged(CUdeviceptr* dptr, size_t size, unsigned flags) {
  return Make(dptr, [&](Call& call) {
    Require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    return Allocate(call, Kind::kManaged, size);
  });
}

CUresult cuMemHostAlloc(void** pp, size_t size, unsigned flags) {
  return Make(pp, [&](Call& call) {
    Require(flags <=
            (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED));
    return reinterpret_cast<void*>(Allocate(call, Kind::kPinned, size));
  });
}

CUresult cuMemAllocHost(void** pp, size_t size) {
  return Make(
      pp, [&](Call& call) { return reinterpret_cast<void*>(Allocate(call, Kind::kPinned, size)); });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return Enter([&](Call& call) { return Free(call, dptr, {Kind::kDevice, Kind::kManaged}); });
}

CUresult cuMemFreeHost(void* pointer) {
  return Enter([&](Call& call) {
    return Free(call, reinterpret_cast<CUdeviceptr>(pointer), {Kind::kPinned});
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* dptr, size_t size, CUstream stream) {
  return Make(dptr, [&](Call& call) {
    Stream& target = call.HealthyStream(stream);
    return AllocateAsync(call, size, call.driver.contexts[target.device].default_pool, target);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* dptr, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  return Make(dptr, [&](Call& call) {
    return AllocateAsync(call, size, pool, call.HealthyStream(stream));
  });
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream stream) {
  return Enter([&](Call& call) {
    Stream& target = call.GetStream(stream);
    if (dptr == 0) return call.Health(target.device);
    call.RequireNotCapturing(target);
    call.RequireSafe();
    const std::shared_ptr<Allocation> allocation = FindToFree(call, dptr, {Kind::kDevice});
    if (call.Health(target.device) != CUDA_SUCCESS)
      return FreeNow(call, *allocation, target.device);

    size_t& pending = target.pending_free_bytes[allocation->device];
    const auto release = [&memory = call.driver.memory, &pending, allocation] {
      pending -= allocation->size;
      memory.Release(*allocation);
    };
    const auto drop = [allocation, release] {
      allocation->unchecked = true;
      release();
    };
    allocation->freed = call.Enqueue(
        target, {.run = [release](const OperationPtr&, Lock&) { release(); }, .drop = drop});
    allocation->unchecked = call.Health(allocation->device) != CUDA_SUCCESS;
    pending += allocation->size;
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return Enter([&](Call& call) {
    Require(IsDevice(device), CUDA_ERROR_INVALID_DEVICE);
    Out(pool) = call.driver.contexts[device].default_pool;
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* props) {
  return Make(pool, [&](Call& call) {
    Require(Out(props).allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    const int device = call.DeviceAt(props->location);
    if (props->maxSize != 0) call.Unsupported("sets maxSize. Use gw_sim_cap_memory instead");
    auto& pools = call.driver.pools;
    return pools.Add(std::make_shared<Pool>(Pool{device, {}, pools.next()}), device, call.number());
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return Enter([&](Call& call) {
    for (const Context& context : call.driver.contexts) Require(pool != context.default_pool);
    call.driver.pools.Remove(pool, call.name());
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return Enter([&](Call& call) {
    Pool& target = *call.driver.pools.Get(pool, call.name()).object;
    Require(value != nullptr && attribute >= CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES &&
            attribute <= CU_MEMPOOL_ATTR_USED_MEM_HIGH &&
            attribute != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT &&
            attribute != CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
      target.threshold = *static_cast<const cuuint64_t*>(value);
    }
    if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) target.most_used = target.used;
    if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) target.most_reserved = target.reserved;
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return Enter([&](Call& call) {
    const Pool& target = *call.driver.pools.Get(pool, call.name()).object;
    cuuint64_t& result = Out(static_cast<cuuint64_t*>(value));
    switch (attribute) {
      case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
        return void(result = target.threshold);
      case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
        return void(result = target.reserved);
      case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
        return void(result = target.most_reserved);
      case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
        return void(result = target.used);
      case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
        return void(result = target.most_used);
      default:
        call.Unsupported("asks for pool attribute ", attribute);
    }
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t minBytesToKeep) {
  return Enter(
      [&](Call& call) { call.driver.pools.Get(pool, call.name()).object->Trim(minBytesToKeep); });
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* map, size_t count) {
  return Enter([&](Call& call) {
    Pool& target = *call.driver.pools.Get(pool, call.name()).object;
    Grants grants = target.grants;
    for (size_t i = 0; i < count; ++i) {
      const CUmemAccessDesc& request = (&Out(map))[i];
      const int device = call.DeviceAt(request.location);
      if (request.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) {
        Require(device != target.device, CUDA_ERROR_INVALID_DEVICE);
        grants[device] = 0;
        continue;
      }
      Require(request.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
      Require(device == target.device || call.driver.peer_access_offered,
              CUDA_ERROR_INVALID_DEVICE);
      if (grants[device] == 0) grants[device] = call.number();
    }
    target.grants = grants;
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr ptr) {
  return Enter([&](Call& call) {
    const std::shared_ptr<Allocation> allocation = FindLive(call, ptr);
    Require(allocation != nullptr);
    Require(attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || allocation->kind != Kind::kDevice);
    GetPointerAttribute(call, allocation.get(), ptr, attribute, data);
  });
}

CUresult cuPointerGetAttributes(unsigned num, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr ptr) {
  return Enter([&](Call& call) {
    Require(attributes != nullptr && data != nullptr);
    const std::shared_ptr<Allocation> allocation = FindLive(call, ptr);
    for (unsigned i = 0; i < num; ++i) {
      GetPointerAttribute(call, allocation.get(), ptr, attributes[i], data[i]);
    }
  });
}

}  // extern "C"
}  // namespace gangway::simulator
