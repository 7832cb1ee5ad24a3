// Simulated memory, and the checks on each access and free.
//
// Every allocation reserves address space of its own, with a guard page after it, and keeps it for
// a long while after its free. So a stale or stray pointer names the allocation that it came from.
// A device allocation's addresses are never mapped: its bytes live elsewhere.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_ALLOCATIONS_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_ALLOCATIONS_H_

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "history.h"
#include "operation.h"
#include "reports.h"
#include "scheduler.h"

namespace gangway::simulator {

// For each device, the call that gave it access to some memory, or 0.
using Grants = std::array<uint64_t, kDeviceCount>;

// It only keeps the books: freed addresses are never used again.
struct Pool {
  void Take(size_t size) {
    reserved = std::max(reserved, used += size);
    most_used = std::max(most_used, used);
    most_reserved = std::max(most_reserved, reserved);
  }
  void Trim(uint64_t keep) { reserved = std::max(used, std::min(reserved, keep)); }

  int device = 0;
  Grants grants = {};
  CUmemoryPool handle = nullptr;
  uint64_t used = 0;
  uint64_t most_used = 0;
  uint64_t most_reserved = 0;
  uint64_t reserved = 0;   // that, and the freed memory that it keeps
  uint64_t threshold = 0;  // what `reserved` is trimmed to at a synchronisation
};

struct Allocation {
  enum class Kind { kDevice, kPinned, kManaged };

  bool Contains(CUdeviceptr address, size_t count) const {
    return address >= base && count <= size && address - base <= size - count;
  }
  // "the 64-byte device 0 buffer at 0x7f00 from cuMemAlloc (call 3) on the host"
  std::string Describe() const;

  Kind kind = Kind::kDevice;
  int device = 0;
  CUdeviceptr base = 0;
  size_t size = 0;
  std::shared_ptr<Pool> pool;  // null unless stream-ordered
  // For a reservation of cuMemAddressReserve: what is mapped at each offset.
  struct Mapping {
    size_t size;
    std::shared_ptr<void> charge;
  };
  std::optional<std::map<size_t, Mapping>> mappings;

  OperationPtr allocated;
  OperationPtr freed;      // set when the free is issued
  bool unchecked = false;  // freed after a context error, when nothing can be ordered any more
  History history;

  std::shared_ptr<std::byte> reservation;
  std::shared_ptr<std::byte> bytes;  // null once the free has run
};

class Memory {
 public:
  Memory(Reports& reports, const Scheduler& scheduler) : reports_(reports), scheduler_(scheduler) {
    ResetCapacities();
  }

  // Makes an allocation that nothing knows of until `Add`. `credit` bytes of those in use are taken
  // to be free. Throws a Failure when out of memory.
  std::shared_ptr<Allocation> Create(Allocation::Kind kind, int device, size_t size,
                                     size_t credit = 0) const;
  // The same for addresses with no memory mapped to them yet.
  static std::shared_ptr<Allocation> CreateUnmapped(size_t size);
  // Counts `size` bytes as in use for as long as the result lives. Throws as Create does.
  std::shared_ptr<void> Charge(int device, size_t size);
  void Add(const std::shared_ptr<Allocation>& allocation, OperationPtr allocated);

  // The allocation, live or freed, whose address space holds `address`. Null for other memory.
  std::shared_ptr<Allocation> Find(CUdeviceptr address) const;

  // The bytes for an operation that is starting. They stay valid while the result is held. After a
  // free they are scratch, so a reported mistake cannot crash the process.
  static std::shared_ptr<std::byte> Open(const Allocation& allocation);

  // Checks and remembers an access as it runs.
  void Record(Allocation& allocation, Access access);

  // Checks that the bytes can be taken away now, by the operation `unmap`.
  void CheckUnmap(Allocation& allocation, Range range, const OperationPtr& unmap);

  // Runs the free in `allocation.freed`.
  void Release(Allocation& allocation);

  const std::map<CUdeviceptr, std::shared_ptr<Allocation>>& allocations() const { return all_; }

  size_t capacity(int device) const { return capacity_[device]; }
  size_t Available(int device, size_t credit = 0) const;
  void SetCapacity(int device, size_t bytes) { capacity_[device] = bytes; }
  void ResetCapacities();

 private:
  void CheckAllocatedBefore(const Allocation& allocation, const Operation& user);
  void ReportEarlyFree(const Allocation& allocation, const Operation& free, const Operation& user);

  Reports& reports_;
  const Scheduler& scheduler_;
  std::map<CUdeviceptr, std::shared_ptr<Allocation>> all_;
  std::deque<CUdeviceptr> quarantine_;  // released allocations, oldest first
  size_t quarantined_bytes_ = 0;
  std::array<size_t, kDeviceCount> capacity_ = {};
  std::array<size_t, kDeviceCount> used_ = {};
};

// Messages that copies and kernels share. `allocation` is what Find gave for `address`.
std::string DescribeOutOfBounds(const std::string& user, const Allocation* allocation,
                                CUdeviceptr address, size_t size);
std::string DescribeUseAfterFree(const std::string& user, const Allocation& allocation);
std::string DescribeNoPeerAccess(const std::string& user, int device, const Allocation& allocation);

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_ALLOCATIONS_H_
