#include "driver.h"

namespace gangway::simulator {
namespace {

bool IsOwnedByContext(const Allocation& allocation, int device) {
  return !allocation.freed && !allocation.pool && allocation.device == device;
}

void ForEachOwnedTable(auto& driver, const auto& visit) {
  const auto each = [&](auto&... tables) { (visit(tables), ...); };
  each(driver.streams, driver.events, driver.modules, driver.functions, driver.graphs,
       driver.executables, driver.physical);
}

}  // namespace

Driver& Driver::Get() {
  static Driver* const driver = new Driver;
  return *driver;
}

Driver::Driver() {
  for (int device = 0; device < kDeviceCount; ++device) {
    contexts[device].device = device;
    contexts[device].default_pool =
        pools.Add(std::make_shared<Pool>(Pool{device, {}, pools.next()}), device, 0);
  }
}

Context* Driver::FindContext(CUcontext handle) {
  for (Context& context : contexts) {
    if (context.handle() == handle) return &context;
  }
  return nullptr;
}

bool Driver::CanAccess(int device, const Allocation& allocation, uint64_t call) const {
  if (allocation.kind != Allocation::Kind::kDevice || allocation.device == device) return true;
  const Grants& grants =
      allocation.pool ? allocation.pool->grants : contexts[allocation.device].peers;
  return grants[device] != 0 && grants[device] < call;
}

void Driver::Poison(Context& context, CUresult error) {
  if (context.error != CUDA_SUCCESS) return;
  context.error = *context.error_for_waits = error;
  // Work that waits for what is dropped would otherwise run, and succeed, on unwritten memory.
  for (Context& other : contexts) {
    if (scheduler.WaitsFor(other.device, context.device)) Poison(other, error);
  }
  scheduler.DropQueued(context.device);
}

void Driver::ClearPoison(Context& context) {
  if (context.error == CUDA_SUCCESS) return;
  context.error_for_waits = std::make_shared<CUresult>(CUDA_SUCCESS);
  context.error = CUDA_SUCCESS;
}

void Driver::Destroy(Context& context, Lock& lock, const std::string& caller, uint64_t call) {
  const int device = context.device;
  scheduler.Drain(lock, device);
  if (context.references > 0) return;  // another thread retained it meanwhile

  const bool poisoned = context.error != CUDA_SUCCESS;
  if (!poisoned) {
    for (const std::string& object : ListOwned(device)) abandoned_.push_back(object);
  }
  const OperationPtr release = scheduler.HostOperation(caller, call);
  std::vector<std::shared_ptr<Allocation>> owned;
  for (const auto& [base, allocation] : memory.allocations()) {
    if (IsOwnedByContext(*allocation, device)) owned.push_back(allocation);
  }
  for (const auto& allocation : owned) {
    allocation->freed = release;
    allocation->unchecked = poisoned;
    memory.Release(*allocation);
  }

  const auto retire = [&](Stream& stream) {
    captures.RemoveWith(stream);
    scheduler.Retire(stream);
  };
  for (const auto& [number, entry] : streams.entries()) {
    if (entry.device == device) retire(*entry.object);
  }
  for (const auto& [thread, stream] : context.default_streams) retire(*stream);
  context.default_streams.clear();
  ForEachOwnedTable(*this, [&](auto& table) { table.RemoveAll(device); });
  context.peers = {};
  for (Context& other : contexts) other.peers[device] = 0;
  ClearPoison(context);
}

std::vector<std::string> Driver::ListOwned(int device) const {
  std::vector<std::string> owned;
  for (const auto& [base, allocation] : memory.allocations()) {
    if (IsOwnedByContext(*allocation, device) && allocation->allocated->call > calls_at_reset) {
      owned.push_back(allocation->Describe());
    }
  }
  ForEachOwnedTable(*this, [&](auto& table) { table.ListLive(device, calls_at_reset, owned); });
  return owned;
}

size_t Driver::CheckLeaks() {
  std::vector<std::string> leaks = abandoned_;
  for (const auto& [base, allocation] : memory.allocations()) {
    if (!allocation->freed && allocation->pool && allocation->allocated->call > calls_at_reset) {
      leaks.push_back(allocation->Describe());
    }
  }
  for (const Context& context : contexts) {
    for (const std::string& object : ListOwned(context.device)) leaks.push_back(object);
    pools.ListLive(context.device, calls_at_reset, leaks);
    if (context.references > context.inherited_references) {
      leaks.push_back(StrCat("a reference to the primary context of device ", context.device));
    }
  }
  for (const std::string& leak : leaks) reports.Add(GW_SIM_LEAK, leak + " was never given back.");
  return leaks.size();
}

void Driver::Reset() {
  for (Context& context : contexts) {
    ClearPoison(context);
    context.inherited_references = context.references;
  }
  scheduler.ResetDelays();
  memory.ResetCapacities();
  reports.Clear();
  abandoned_.clear();
  peer_access_offered = true;
  calls_at_reset = calls;
  calls_by_name.clear();
  injected = {};
  skipped.clear();
  version = kDriverVersion;
}

}  // namespace gangway::simulator
