// Entry points that reserve addresses and map memory to them, as PyTorch's expandable segments do.
#include <cuda.h>

#include "call.h"

namespace gangway::simulator {
namespace {

constexpr size_t kGranularity = size_t{2} << 20;

bool IsWhole(size_t bytes) { return bytes != 0 && bytes % kGranularity == 0; }

std::shared_ptr<Allocation> FindReservation(Call& call, CUdeviceptr address, size_t size) {
  std::shared_ptr<Allocation> found = call.driver.memory.Find(address);
  Require(found && found->mappings && !found->freed && found->Contains(address, size) &&
          IsWhole(size));
  return found;
}

}  // namespace

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return Enter([&](Call&) { Out(granularity) = kGranularity; });
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*addr*/, unsigned long long flags) {
  return Make(ptr, [&](Call& call) {
    Require(IsWhole(size) && flags == 0);
    const std::shared_ptr<Allocation> reservation = Memory::CreateUnmapped(size);
    call.driver.memory.Add(reservation, call.HostOperation());
    return reservation->base;
  });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  return Enter([&](Call& call) {
    const std::shared_ptr<Allocation> reservation = FindReservation(call, ptr, size);
    Require(size == reservation->size && reservation->mappings->empty());
    reservation->freed = call.HostOperation();
    call.driver.memory.Release(*reservation);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  return Make(handle, [&](Call& call) {
    const int device = call.DeviceAt(Out(prop).location);
    Require(IsWhole(size) && flags == 0);
    auto memory = std::make_shared<PhysicalMemory>(size, call.driver.memory.Charge(device, size));
    return reinterpret_cast<uintptr_t>(
        call.driver.physical.Add(std::move(memory), device, call.number()));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return Enter([&](Call& call) {
    call.driver.physical.Remove(reinterpret_cast<void*>(handle), call.name());
  });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return Enter([&](Call& call) {
    const auto memory = call.driver.physical.Get(reinterpret_cast<void*>(handle), call.name());
    const std::shared_ptr<Allocation> reservation = FindReservation(call, ptr, size);
    Require(offset == 0 && flags == 0 && size == memory.object->size);
    if (memory.object->charge.use_count() > 1) call.Unsupported("maps memory to a second address");
    auto& mappings = *reservation->mappings;
    Require(mappings.try_emplace(ptr - reservation->base, size, memory.object->charge).second);
    reservation->device = memory.device;
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  return Enter([&](Call& call) {
    const std::shared_ptr<Allocation> reservation = FindReservation(call, ptr, size);
    const size_t begin = ptr - reservation->base;
    auto& mappings = *reservation->mappings;
    Require(mappings.contains(begin));
    call.driver.memory.CheckUnmap(*reservation, {begin, begin + size}, call.HostOperation());
    mappings.erase(mappings.find(begin), mappings.lower_bound(begin + size));
  });
}

// Mapped memory is open to its own device, and to that one's peers.
CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  return Enter([&](Call& call) {
    FindReservation(call, ptr, size);
    for (size_t i = 0; i < count; ++i) call.DeviceAt((&Out(desc))[i].location);
  });
}

}  // extern "C"
}  // namespace gangway::simulator
