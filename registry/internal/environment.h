// What a registry is given by the runtime that it belongs to.
#ifndef GANGWAY_REGISTRY_INTERNAL_ENVIRONMENT_H_
#define GANGWAY_REGISTRY_INTERNAL_ENVIRONMENT_H_

#include <functional>
#include <memory>

#include "devices.h"
#include "gangway/allocator.h"
#include "gangway/any_tensor.h"
#include "gangway/stream.h"
#include "host_runtime/internal/base/trace.h"
#include "host_runtime/internal/kernels/cpu.h"
#include "ledger.h"

namespace gangway::internal {

struct Environment {
  // Shared with plugins, whose tensors may outlive the runtime.
  std::shared_ptr<Ledger> ledger = std::make_shared<Ledger>();
  Tracer* tracer = nullptr;
  bool allow_copies = true;
  bool allow_host_syncs = true;
  Ref<Allocator> host_allocator = HostAllocator();
  Cpu cpu;

  std::shared_ptr<DeviceTable> devices = std::make_shared<DeviceTable>();
  // Blocks until no hidden stream keeps memory that its runtime has let go of. May be empty.
  std::function<void()> flush_loans;
  // Told of each conversion that has shared a tensor's memory. May be empty.
  std::function<void(const AnyTensor& source, const AnyTensor& result)> on_share;
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_ENVIRONMENT_H_
