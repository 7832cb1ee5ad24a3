#include "kernels.h"

#include <cstring>
#include <utility>

#include "driver.h"
#include "kernels/bodies.h"

namespace gangway::simulator {
namespace {

// A launch while it runs. Only the first access to each allocation takes the driver's lock.
class Execution : public gw_sim_thread {
 public:
  Execution(OperationPtr operation, int device, int64_t threads)
      : gw_sim_thread{0, threads, &Access}, operation_(std::move(operation)), device_(device) {}

  CUresult fault() const { return fault_; }

  // Hands the accesses to the checker. Needs the lock.
  void Record(Memory& memory) const {
    for (const auto& buffer : buffers_) {
      for (const gw_sim_access mode : {GW_SIM_READ, GW_SIM_WRITE}) {
        memory.Record(*buffer->allocation, {operation_, mode, buffer->touched[mode].ToRanges()});
      }
    }
  }

 private:
  // The first three repeat the others, so that an access is cheap even without inlining.
  struct Buffer {
    CUdeviceptr base;
    size_t size;
    std::byte* data;
    Buffer* next;
    std::shared_ptr<Allocation> allocation;
    std::shared_ptr<std::byte> bytes;
    Footprint touched[2];  // by gw_sim_access
  };

  static void* Access(const gw_sim_thread* thread, const void* pointer, size_t size,
                      size_t alignment, gw_sim_access mode) {
    auto& self = *static_cast<Execution*>(const_cast<gw_sim_thread*>(thread));
    if (self.fault_ != CUDA_SUCCESS) return nullptr;
    if (size == 0) return &self.nothing_;
    const auto address = reinterpret_cast<CUdeviceptr>(pointer);
    Buffer* buffer = self.newest_;
    while (buffer != nullptr &&
           (size > buffer->size || address - buffer->base > buffer->size - size)) {
      buffer = buffer->next;
    }
    if (buffer == nullptr) buffer = self.Open(address, size);
    if (buffer == nullptr) return nullptr;
    const size_t offset = address - buffer->base;
    if (alignment > 1 && address % alignment != 0) {
      self.Misaligned(*buffer->allocation, offset, alignment);
      return nullptr;
    }
    buffer->touched[mode == GW_SIM_READ ? GW_SIM_READ : GW_SIM_WRITE].Mark(offset, size);
    return buffer->data + offset;
  }

  // Returns null after a fault.
  Buffer* Open(CUdeviceptr address, size_t size) {
    Driver& driver = Driver::Get();
    const Lock lock(driver.mutex);
    const std::shared_ptr<Allocation> allocation = driver.memory.Find(address);
    if (!allocation || !allocation->Contains(address, size)) {
      driver.reports.Add(GW_SIM_OUT_OF_BOUNDS,
                         DescribeOutOfBounds(operation_->name, allocation.get(), address, size));
    } else if (!driver.CanAccess(device_, *allocation, operation_->call)) {
      driver.reports.Add(GW_SIM_WRONG_DEVICE,
                         DescribeNoPeerAccess(operation_->name, device_, *allocation));
    } else {
      const std::shared_ptr<std::byte> bytes = Memory::Open(*allocation);
      buffers_.push_back(std::make_unique<Buffer>(
          Buffer{allocation->base, allocation->size, bytes.get(), newest_, allocation, bytes}));
      return newest_ = buffers_.back().get();
    }
    fault_ = CUDA_ERROR_ILLEGAL_ADDRESS;
    return nullptr;
  }

  void Misaligned(const Allocation& allocation, size_t offset, size_t alignment) {
    Driver& driver = Driver::Get();
    const Lock lock(driver.mutex);
    driver.reports.Add(GW_SIM_MISALIGNED,
                       StrCat(operation_->name, " accesses a value aligned to ", alignment,
                              " bytes at offset ", offset, " of ", allocation.Describe(), "."));
    fault_ = CUDA_ERROR_MISALIGNED_ADDRESS;
  }

  OperationPtr operation_;
  int device_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  Buffer* newest_ = nullptr;  // the head of a list through `buffers_`
  CUresult fault_ = CUDA_SUCCESS;
  std::byte nothing_{};  // where an empty access points
};

// The `Block` of bodies.h, all of whose work its first thread does. After a fault, loads give zero
// and stores do nothing.
class CheckedBlock {
 public:
  explicit CheckedBlock(const gw_sim_thread* thread) : thread_(thread) {}

  int64_t index() const { return thread_->index / kernels::kBlockThreads; }
  template <typename Function>
  void Threads(const Function& function) const {
    for (int thread = 0; thread < kernels::kBlockThreads; ++thread) function(thread);
  }
  void Barrier() const {}
  // Kernels run one at a time.
  kernels::Bytes16* shared() const {
    static kernels::Bytes16 memory[kernels::kSharedBytes / sizeof(kernels::Bytes16)];
    return memory;
  }

  template <typename T>
  T Load(const T* address) const {
    T value{};
    const void* from = thread_->access(thread_, address, sizeof(T), alignof(T), GW_SIM_READ);
    if (from != nullptr) std::memcpy(&value, from, sizeof(T));
    return value;
  }

  template <typename T>
  void Store(T* address, T value) const {
    void* to = thread_->access(thread_, address, sizeof(T), alignof(T), GW_SIM_WRITE);
    if (to != nullptr) std::memcpy(to, &value, sizeof(T));
  }

 private:
  const gw_sim_thread* thread_;
};

template <typename Body>
void AddBuiltIn(KernelMap& kernels, const char* name) {
  using Args = typename Body::Args;
  const gw_sim_kernel_body body = [](const gw_sim_thread* thread, const void* const* params) {
    if (thread->index % kernels::kBlockThreads != 0) return;
    Body::Run(CheckedBlock(thread), *static_cast<const Args*>(params[0]));
  };
  kernels[name] = std::make_shared<Kernel>(Kernel{name, body, {sizeof(Args)}});
}

}  // namespace

KernelMap BuiltInKernels() {
  KernelMap built_in;
#define GW_ADD_BUILT_IN(symbol, Body) AddBuiltIn<Body>(built_in, #symbol);
  GW_FOR_EACH_KERNEL(GW_ADD_BUILT_IN)
#undef GW_ADD_BUILT_IN
  return built_in;
}

Task Launch(const Kernel& kernel, int device, int64_t threads, void* const* params) {
  // Aligned enough for any parameter, tensor maps included.
  struct alignas(128) Block {
    std::byte bytes[128];
  };
  const auto copies = std::make_shared<std::vector<std::vector<Block>>>();
  std::vector<const void*> pointers(kernel.param_sizes.size());
  for (size_t i = 0; i < pointers.size(); ++i) {
    Require(params != nullptr && params[i] != nullptr);
    const size_t size = kernel.param_sizes[i];
    Block* copy = copies->emplace_back((size + sizeof(Block) - 1) / sizeof(Block)).data();
    pointers[i] = std::memcpy(copy, params[i], size);
  }
  const auto run = [body = kernel.body, device, threads, copies, pointers](
                       const OperationPtr& operation, Lock& lock) {
    const void* const* copied = pointers.data();
    Execution execution(operation, device, threads);
    {
      const Unlocked unlocked(lock);
      for (; execution.index < threads && execution.fault() == CUDA_SUCCESS; ++execution.index) {
        body(&execution, copied);
      }
    }
    Driver& driver = Driver::Get();
    execution.Record(driver.memory);
    if (execution.fault() != CUDA_SUCCESS)
      driver.Poison(driver.contexts[device], execution.fault());
  };
  return {Task::Kind::kDevice, run};
}

}  // namespace gangway::simulator
