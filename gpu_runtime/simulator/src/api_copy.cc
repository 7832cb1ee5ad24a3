// Entry points that copy and fill memory.
//
// Whether a copy blocks follows "API synchronization behavior" in the driver's documentation.
#include <cuda.h>

#include <cstring>
#include <optional>
#include <vector>

#include "call.h"

namespace gangway::simulator {
namespace {

// One end of a copy, as the entry point's signature describes it.
struct Endpoint {
  enum class Side { kHost, kDevice, kEither };

  CUdeviceptr address;
  Side side;
  std::optional<CUcontext> context;  // that the caller says owns it
};

Endpoint Host(const void* pointer) {
  return {reinterpret_cast<CUdeviceptr>(pointer), Endpoint::Side::kHost};
}
Endpoint Device(CUdeviceptr address, std::optional<CUcontext> context = std::nullopt) {
  return {address, Endpoint::Side::kDevice, context};
}
Endpoint Either(CUdeviceptr address) { return {address, Endpoint::Side::kEither}; }

// Bytes that a call has been found entitled to.
struct Region {
  bool pageable() const { return allocation == nullptr; }
  bool Is(Allocation::Kind kind) const { return allocation && allocation->kind == kind; }
  bool on_host() const { return pageable() || Is(Allocation::Kind::kPinned); }

  // Records the access of an operation that is starting, and returns the region's first byte.
  std::shared_ptr<std::byte> Open(const OperationPtr& operation, gw_sim_access mode) const {
    if (pageable()) return {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(address)};
    const size_t offset = address - allocation->base;
    Driver::Get().memory.Record(*allocation, {operation, mode, {{offset, offset + size}}});
    std::shared_ptr<std::byte> bytes = Memory::Open(*allocation);
    std::byte* first = bytes.get() + offset;
    return {std::move(bytes), first};
  }

  std::shared_ptr<Allocation> allocation;
  CUdeviceptr address;
  size_t size;
};

Region Resolve(Call& call, const Endpoint& end, size_t size, const Stream& stream) {
  Require(end.address != 0);
  Region region{call.driver.memory.Find(end.address), end.address, size};
  if (region.pageable() && end.side != Endpoint::Side::kDevice) return region;

  const Allocation* allocation = region.allocation.get();
  const auto user = [&] { return call.name() + " on " + stream.name; };
  Reports& reports = call.driver.reports;
  if (allocation == nullptr || !allocation->Contains(end.address, size)) {
    reports.Fail(CUDA_ERROR_INVALID_VALUE, GW_SIM_OUT_OF_BOUNDS,
                 DescribeOutOfBounds(user(), allocation, end.address, size));
  }
  if (allocation->freed) {
    reports.Fail(CUDA_ERROR_INVALID_VALUE, GW_SIM_USE_AFTER_FREE,
                 DescribeUseAfterFree(user(), *allocation));
  }
  if (!region.Is(Allocation::Kind::kDevice)) return region;
  if (end.side == Endpoint::Side::kHost) {
    reports.Fail(CUDA_ERROR_INVALID_VALUE, GW_SIM_WRONG_DEVICE,
                 user() + " takes " + allocation->Describe() + " for host memory.");
  }
  if (end.context) {
    call.RequireSameContext(allocation->Describe(), allocation->device, "the context given for it",
                            call.GetContext(*end.context).device);
  }
  return region;
}

// `stream` is absent for the entry points without "Async" in their name.
void Copy(Call& call, const Endpoint& destination, const Endpoint& source, size_t size,
          std::optional<CUstream> stream = std::nullopt) {
  call.CurrentContext();
  CUstream handle = stream.value_or(nullptr);
  Stream* target = &call.HealthyStream(handle);
  if (size == 0) return;
  const Region to = Resolve(call, destination, size, *target);
  Region from = Resolve(call, source, size, *target);
  if (to.address != from.address && to.address < from.address + size &&
      from.address < to.address + size) {
    call.Fail(CUDA_ERROR_INVALID_VALUE, GW_SIM_RACE, "on ", target->name, " copies ", size,
              " bytes from ", Hex(from.address), " to ", Hex(to.address), ", which overlap");
  }

  // A pageable source is staged: the call returns once it has been read, before the bytes arrive.
  const bool staged = from.pageable() && !to.on_host();
  const bool device_to_device =
      from.Is(Allocation::Kind::kDevice) && to.Is(Allocation::Kind::kDevice);
  const bool blocks = stream ? to.pageable() || (to.on_host() && from.on_host())
                             : !device_to_device && !(staged && to.Is(Allocation::Kind::kDevice));
  if (blocks || staged) call.RequireNotCapturing(*target);
  std::shared_ptr<const std::vector<std::byte>> staging;
  if (staged) {
    if (!stream) {
      call.Wait(*target);
      target = &call.HealthyStream(handle);
    }
    const auto* bytes = reinterpret_cast<const std::byte*>(from.address);
    staging = std::make_shared<std::vector<std::byte>>(bytes, bytes + size);
    from.address = reinterpret_cast<CUdeviceptr>(staging->data());
  }

  const auto run = [to, from, staging](const OperationPtr& operation, Lock& lock) {
    const std::shared_ptr<std::byte> input = from.Open(operation, GW_SIM_READ);
    const std::shared_ptr<std::byte> output = to.Open(operation, GW_SIM_WRITE);
    const Unlocked unlocked(lock);
    std::memmove(output.get(), input.get(), to.size);
  };
  call.Enqueue(*target, {Task::Kind::kDevice, run});
  if (blocks) call.Wait(*target);
}

void Fill(Call& call, CUdeviceptr address, unsigned char value, size_t size,
          std::optional<CUstream> stream = std::nullopt) {
  call.CurrentContext();
  Stream& target = call.HealthyStream(stream.value_or(nullptr));
  if (size == 0) return;
  const Region to = Resolve(call, Device(address), size, target);
  if (!call.driver.CanAccess(target.device, *to.allocation, call.number())) {
    call.driver.reports.Fail(
        CUDA_ERROR_INVALID_VALUE, GW_SIM_WRONG_DEVICE,
        DescribeNoPeerAccess(call.name() + " on " + target.name, target.device, *to.allocation));
  }
  const auto run = [to, value](const OperationPtr& operation, Lock& lock) {
    const std::shared_ptr<std::byte> output = to.Open(operation, GW_SIM_WRITE);
    const Unlocked unlocked(lock);
    std::memset(output.get(), value, to.size);
  };
  call.Enqueue(target, {Task::Kind::kDevice, run});
  if (!stream && !to.Is(Allocation::Kind::kDevice)) call.Wait(target);
}

}  // namespace

extern "C" {

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t count) {
  return Enter([&](Call& call) { Copy(call, Either(dst), Either(src), count); });
}

CUresult cuMemcpyHtoD(CUdeviceptr dst, const void* src, size_t count) {
  return Enter([&](Call& call) { Copy(call, Device(dst), Host(src), count); });
}

CUresult cuMemcpyDtoH(void* dst, CUdeviceptr src, size_t count) {
  return Enter([&](Call& call) { Copy(call, Host(dst), Device(src), count); });
}

CUresult cuMemcpyDtoD(CUdeviceptr dst, CUdeviceptr src, size_t count) {
  return Enter([&](Call& call) { Copy(call, Device(dst), Device(src), count); });
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t count, CUstream stream) {
  return Enter([&](Call& call) { Copy(call, Either(dst), Either(src), count, stream); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, size_t count, CUstream stream) {
  return Enter([&](Call& call) { Copy(call, Device(dst), Host(src), count, stream); });
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, size_t count, CUstream stream) {
  return Enter([&](Call& call) { Copy(call, Host(dst), Device(src), count, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t count, CUstream stream) {
  return Enter([&](Call& call) { Copy(call, Device(dst), Device(src), count, stream); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dstContext, CUdeviceptr src,
                           CUcontext srcContext, size_t count, CUstream stream) {
  return Enter([&](Call& call) {
    Copy(call, Device(dst, dstContext), Device(src, srcContext), count, stream);
  });
}

CUresult cuMemsetD8(CUdeviceptr dst, unsigned char uc, size_t n) {
  return Enter([&](Call& call) { Fill(call, dst, uc, n); });
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char uc, size_t n, CUstream stream) {
  return Enter([&](Call& call) { Fill(call, dst, uc, n, stream); });
}

}  // extern "C"
}  // namespace gangway::simulator
