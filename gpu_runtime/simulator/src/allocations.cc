#include "allocations.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>
#include <utility>

namespace gangway::simulator {
namespace {

constexpr size_t kGiB = size_t{1} << 30;
constexpr size_t kDefaultCapacity = 8 * kGiB;
constexpr size_t kMaxAllocation = 256 * kGiB;
constexpr size_t kMaxQuarantined = 8192;
constexpr size_t kMaxQuarantinedBytes = 32 * kGiB;
constexpr std::align_val_t kAlignment{256};
constexpr int kMapFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

size_t RoundToPages(size_t size) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return (size + page - 1) / page * page;
}

size_t ReservedSize(size_t size) { return RoundToPages(size) + RoundToPages(1); }

std::shared_ptr<std::byte> Reserve(size_t size) {
  const size_t reserved = ReservedSize(size);
  void* base = mmap(nullptr, reserved, PROT_NONE, kMapFlags, -1, 0);
  Require(base != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return {static_cast<std::byte*>(base), [reserved](std::byte* data) { munmap(data, reserved); }};
}

// An allocation that has no bytes yet.
std::shared_ptr<Allocation> WithAddresses(size_t size) {
  Require(size <= kMaxAllocation, CUDA_ERROR_OUT_OF_MEMORY);
  auto allocation = std::make_shared<Allocation>();
  allocation->size = size;
  allocation->reservation = Reserve(size);
  allocation->base = reinterpret_cast<CUdeviceptr>(allocation->reservation.get());
  return allocation;
}

// Makes a reservation usable by the host, for as long as the result lives.
std::shared_ptr<std::byte> Commit(const std::shared_ptr<std::byte>& reservation, size_t size) {
  Require(mprotect(reservation.get(), size, PROT_READ | PROT_WRITE) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  return {reservation.get(), [reservation, size](std::byte* data) {
            static_cast<void>(mmap(data, size, PROT_NONE, kMapFlags | MAP_FIXED, -1, 0));
          }};
}

std::shared_ptr<std::byte> NewBytes(size_t size) {
  return {static_cast<std::byte*>(operator new(size, kAlignment)),
          [](std::byte* data) { operator delete(data, kAlignment); }};
}

// Makes unwritten floats NaN. It stops early, so that a huge buffer costs only what is used of it.
void Scribble(std::byte* bytes, size_t size) {
  std::memset(bytes, 0xff, std::min(size, size_t{4} << 20));
}

const char* Verb(gw_sim_access mode) { return mode == GW_SIM_WRITE ? " writes" : " reads"; }

bool IsMapped(const Allocation& allocation, Range range) {
  if (!allocation.mappings) return true;
  auto next = allocation.mappings->upper_bound(range.begin);
  if (next != allocation.mappings->begin()) --next;
  for (; next != allocation.mappings->end() && next->first <= range.begin; ++next) {
    range.begin = std::max(range.begin, next->first + next->second.size);
    if (range.begin >= range.end) return true;
  }
  return false;
}

// What it counts against its device's capacity.
size_t Charged(const Allocation& allocation) {
  return allocation.kind == Allocation::Kind::kDevice && !allocation.mappings ? allocation.size : 0;
}

}  // namespace

std::string Allocation::Describe() const {
  const std::string where = kind == Kind::kDevice   ? StrCat("device ", device)
                            : kind == Kind::kPinned ? "pinned"
                                                    : "managed";
  return StrCat("the ", size, "-byte ", where, " buffer at ", Hex(base), " from ", allocated->name);
}

std::shared_ptr<Allocation> Memory::Create(Allocation::Kind kind, int device, size_t size,
                                           size_t credit) const {
  const bool on_device = kind == Allocation::Kind::kDevice;
  Require(!on_device || size <= Available(device, credit), CUDA_ERROR_OUT_OF_MEMORY);
  std::shared_ptr<Allocation> allocation = WithAddresses(size);
  allocation->kind = kind;
  allocation->device = device;
  allocation->bytes = on_device ? NewBytes(size) : Commit(allocation->reservation, size);
  Scribble(allocation->bytes.get(), size);
  return allocation;
}

std::shared_ptr<Allocation> Memory::CreateUnmapped(size_t size) {
  std::shared_ptr<Allocation> allocation = WithAddresses(size);
  allocation->mappings.emplace();
  allocation->bytes = Commit(Reserve(size), size);
  return allocation;
}

std::shared_ptr<void> Memory::Charge(int device, size_t size) {
  Require(size <= Available(device), CUDA_ERROR_OUT_OF_MEMORY);
  used_[device] += size;
  return {&used_[device], [size](size_t* used) { *used -= size; }};
}

void Memory::Add(const std::shared_ptr<Allocation>& allocation, OperationPtr allocated) {
  allocation->allocated = std::move(allocated);
  all_.emplace(allocation->base, allocation);
  used_[allocation->device] += Charged(*allocation);
  if (allocation->pool) allocation->pool->Take(allocation->size);
}

std::shared_ptr<Allocation> Memory::Find(CUdeviceptr address) const {
  const auto after = all_.upper_bound(address);
  if (after == all_.begin()) return nullptr;
  const std::shared_ptr<Allocation>& found = std::prev(after)->second;
  return address - found->base < ReservedSize(found->size) ? found : nullptr;
}

std::shared_ptr<std::byte> Memory::Open(const Allocation& allocation) {
  if (allocation.bytes) return allocation.bytes;
  std::shared_ptr<std::byte> scratch = NewBytes(allocation.size);
  Scribble(scratch.get(), allocation.size);
  return scratch;
}

void Memory::Record(Allocation& allocation, Access access) {
  if (access.ranges.empty()) return;
  const OperationPtr user = access.operation;
  const gw_sim_access mode = access.mode;
  if (allocation.freed && allocation.freed->call < user->call) {
    reports_.Add(GW_SIM_USE_AFTER_FREE, DescribeUseAfterFree(user->name, allocation));
    return;
  }
  if (!allocation.bytes) {  // the free has overtaken this access
    ReportEarlyFree(allocation, *allocation.freed, *user);
    return;
  }
  for (const Range range : access.ranges) {
    if (IsMapped(allocation, range)) continue;
    reports_.Add(GW_SIM_USE_AFTER_FREE,
                 StrCat(user->name, " uses offset ", range.begin, " of ", allocation.Describe(),
                        ", where nothing is mapped."));
    return;
  }
  CheckAllocatedBefore(allocation, *user);
  if (const auto other = allocation.history.Record(std::move(access), scheduler_.SeenByAll())) {
    // Name the two in the order of their calls, whichever ran first.
    std::string first = other->operation->name + Verb(other->mode);
    std::string second = user->name + Verb(mode);
    if (user->call < other->operation->call) first.swap(second);
    reports_.Add(
        GW_SIM_RACE,
        StrCat(
            first, ", and ", second, ", bytes [", other->overlap.begin, ", ", other->overlap.end,
            ") of ", allocation.Describe(),
            ". Nothing orders them: make the second wait for an event recorded after the first."));
  }
}

// Taking bytes away conflicts with whatever a write of them would.
void Memory::CheckUnmap(Allocation& allocation, Range range, const OperationPtr& unmap) {
  if (const auto other = allocation.history.Record({unmap, GW_SIM_WRITE, {range}}, Clock())) {
    ReportEarlyFree(allocation, *unmap, *other->operation);
  }
}

void Memory::Release(Allocation& allocation) {
  if (allocation.freed->tick != 0 && !allocation.unchecked) {
    CheckAllocatedBefore(allocation, *allocation.freed);
  }
  CheckUnmap(allocation, {0, allocation.size}, allocation.freed);
  allocation.history = History();
  allocation.bytes = nullptr;
  used_[allocation.device] -= Charged(allocation);
  if (allocation.pool) allocation.pool->used -= allocation.size;
  if (allocation.mappings) allocation.mappings->clear();

  while (quarantine_.size() >= kMaxQuarantined || quarantined_bytes_ > kMaxQuarantinedBytes) {
    quarantined_bytes_ -= all_.extract(quarantine_.front()).mapped()->size;
    quarantine_.pop_front();
  }
  quarantine_.push_back(allocation.base);
  quarantined_bytes_ += allocation.size;
}

size_t Memory::Available(int device, size_t credit) const {
  return capacity_[device] - std::min(capacity_[device], used_[device] - credit);
}

void Memory::ResetCapacities() { capacity_.fill(kDefaultCapacity); }

void Memory::CheckAllocatedBefore(const Allocation& allocation, const Operation& user) {
  if (user.Follows(*allocation.allocated)) return;
  reports_.Add(GW_SIM_USE_BEFORE_ALLOC,
               user.name + " uses " + allocation.Describe() +
                   ", but is not ordered after that allocation. Make it wait for an event recorded "
                   "after the allocation.");
}

void Memory::ReportEarlyFree(const Allocation& allocation, const Operation& free,
                             const Operation& user) {
  if (allocation.unchecked) return;
  reports_.Add(GW_SIM_EARLY_FREE, free.name + " frees " + allocation.Describe() +
                                      ", but is not ordered after its use by " + user.name +
                                      ". Wait for that work first.");
}

std::string DescribeOutOfBounds(const std::string& user, const Allocation* allocation,
                                CUdeviceptr address, size_t size) {
  const std::string what = StrCat(user, " accesses ", size, " bytes at ");
  if (allocation == nullptr) {
    return what + Hex(address) + ", which is not device, pinned or managed memory.";
  }
  return StrCat(what, "offset ", address - allocation->base, " of ", allocation->Describe(), ".");
}

std::string DescribeUseAfterFree(const std::string& user, const Allocation& allocation) {
  return user + " uses " + allocation.Describe() + ", which was freed by " +
         allocation.freed->name + ".";
}

std::string DescribeNoPeerAccess(const std::string& user, int device,
                                 const Allocation& allocation) {
  return StrCat(user, " runs on device ", device, ", which has no access to ",
                allocation.Describe(), ". Copy the data, or call ",
                allocation.pool ? "cuMemPoolSetAccess" : "cuCtxEnablePeerAccess", " first.");
}

}  // namespace gangway::simulator
