#include "driver.h"

#include "elementwise.h"
#include "gangway/sdk/cuda_loader.h"
#include "gangway/simulator.h"

namespace reference {
namespace {

// Device memory as one simulated thread sees it. After a fault it touches nothing more.
class SimulatedMemory {
 public:
  explicit SimulatedMemory(const gw_sim_thread* thread) : thread_(thread) {}

  float Load(const float* address) const {
    const float* element = Access(address, GW_SIM_READ);
    return element != nullptr ? *element : 0;
  }
  void Store(float* address, float value) const {
    if (float* element = Access(address, GW_SIM_WRITE)) *element = value;
  }

 private:
  float* Access(const float* address, gw_sim_access mode) const {
    if (faulted_) return nullptr;
    void* element = thread_->access(thread_, address, sizeof(float), alignof(float), mode);
    faulted_ = element == nullptr;
    return static_cast<float*>(element);
  }

  const gw_sim_thread* thread_;
  mutable bool faulted_ = false;
};

void RunSimulatedThread(const gw_sim_thread* thread, const void* const* params) {
  const auto* kernel = static_cast<const Elementwise*>(params[0]);
  kernel->Run(SimulatedMemory(thread), thread->index, thread->count);
}

}  // namespace

Driver::Driver(void* get_proc_address) {
  const gangway::sdk::CudaLoader loader(get_proc_address);
#define REF_FIND(name) loader.Need(#name, name);
  REF_FOR_EACH_ENTRY_POINT(REF_FIND)
#undef REF_FIND

  if (gw_sim_register_kernel_fn offer = nullptr; loader.Find("gw_sim_register_kernel", offer)) {
    const size_t param_size = sizeof(Elementwise);
    offer(kKernelName, RunSimulatedThread, &param_size, 1);
  }
}

void Driver::Check(CUresult result, const char* action) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown CUDA error";
  gangway::sdk::Fail(result == CUDA_ERROR_OUT_OF_MEMORY ? GW_RESOURCE_EXHAUSTED : GW_INTERNAL,
                     "cannot ", action, ": ", name);
}

}  // namespace reference
