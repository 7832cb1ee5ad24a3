// What a registry is given by the runtime that it belongs to.
#ifndef GANGWAY_REGISTRY_INTERNAL_ENVIRONMENT_H_
#define GANGWAY_REGISTRY_INTERNAL_ENVIRONMENT_H_

#include <functional>
#include <memory>
#include <vector>

#include "gangway/allocator.h"
#include "gangway/any_tensor.h"
#include "gangway/stream.h"
#include "host_runtime/internal/base/trace.h"
#include "host_runtime/internal/kernels/cpu.h"
#include "ledger.h"

namespace gangway::internal {

// Says what is wrong with a device that does not exist.
absl::Status CheckDevice(Device device, int num_gpus);

struct Environment {
  struct GpuResources {
    Ref<Stream> stream;
    Ref<Allocator> allocator;
  };

  absl::Status Check(Device device) const { return CheckDevice(device, num_gpus); }

  // Shared with plugins, whose tensors may outlive the runtime.
  std::shared_ptr<Ledger> ledger = std::make_shared<Ledger>();
  Tracer* tracer = nullptr;
  bool allow_copies = true;
  bool allow_host_syncs = true;
  Ref<Allocator> host_allocator = HostAllocator();
  Cpu cpu;

  int num_gpus = 0;
  // The defaults for a GPU that exists, made on first use.
  std::function<absl::StatusOr<GpuResources>(Device)> gpu_resources;
  // Blocks until memory that waits only for device work has been given back.
  std::function<void()> reclaim;
  // The same for memory that waits for no device work.
  std::function<void()> reclaim_ready;
  // Told of each conversion that has shared a tensor's memory. May be empty.
  std::function<void(const AnyTensor& source, const AnyTensor& result)> on_share;
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_ENVIRONMENT_H_
