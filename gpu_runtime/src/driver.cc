#include "driver.h"

#include <cstdlib>

#include "gangway/internal/fork_stamp.h"
#include "host_runtime/src/shared_library.h"

namespace gangway::internal {
namespace {

constexpr int kApiVersion = 12000;
// The kernels are built by this version's nvcc.
constexpr int kOldestDriver = 13000;

// The errors after which, says cuda.h, the context can do no more work.
bool LosesContext(CUresult result) {
  switch (result) {
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_EXTERNAL_DEVICE:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
      return true;
    default:
      return false;
  }
}

std::string ChooseDriver(const GpuOptions& options) {
  if (!options.driver.empty()) return options.driver;
  const char* variable = std::getenv("GANGWAY_CUDA_DRIVER");
  return variable != nullptr && *variable != '\0' ? variable : "real";
}

std::string LibraryOf(const std::string& driver) {
  if (driver == "real") return "libcuda.so.1";
  return driver == "simulated" ? ModuleFolder() + "/libgangway_simulator.so" : driver;
}

std::atomic<const ForkStamp*> first_driver_loaded{nullptr};

}  // namespace

absl::Status Driver::CheckProcess() {
  const ForkStamp* loaded = first_driver_loaded.load(std::memory_order_acquire);
  if (loaded == nullptr || !loaded->inherited()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "cannot use a GPU: this process was forked from one that had opened the CUDA driver. Start "
      "it as a new program, or fork before opening the driver.");
}

absl::StatusOr<std::shared_ptr<Driver>> Driver::Load(const GpuOptions& options) {
  GW_RETURN_IF_ERROR(CheckProcess());
  auto driver = std::make_shared<Driver>();
  driver->name_ = ChooseDriver(options);
  driver->on_background_error_ = options.on_background_error;

  // Plain dlsym would find the oldest ABI of each function.
  const absl::StatusOr<void*> entry = LoadSymbol(LibraryOf(driver->name_), "cuGetProcAddress_v2");
  if (!entry.ok()) {
    return absl::UnavailableError(absl::StrCat(
        "cannot load the CUDA driver \"", driver->name_, "\": ", entry.status().message(),
        ". Install NVIDIA's driver, or ask for the simulator with GANGWAY_CUDA_DRIVER=simulated."));
  }
  static const ForkStamp kLoaded;
  first_driver_loaded.store(&kLoaded, std::memory_order_release);
  driver->get_proc_address_ = reinterpret_cast<PFN_cuGetProcAddress_v12000>(*entry);
  const auto find = [&](const char* name, void* slot) -> absl::Status {
    auto** function = static_cast<void**>(slot);
    driver->get_proc_address_(name, function, kApiVersion, CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                              nullptr);
    if (*function != nullptr) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("the CUDA driver \"", driver->name_, "\" has no ",
                                               name, ". Install one for CUDA 13 or later."));
  };
#define GW_FIND(function, version) GW_RETURN_IF_ERROR(find("cu" #function, &driver->function));
  GW_DRIVER_FUNCTIONS(GW_FIND)
#undef GW_FIND

  int version = 0;
  GW_RETURN_IF_ERROR(GW_CUDA(*driver, DriverGetVersion, &version));
  if (version < kOldestDriver) {
    return absl::UnavailableError(
        absl::StrCat("the CUDA driver \"", driver->name_, "\" is for CUDA ", version / 1000, ".",
                     version % 1000 / 10, ". Install one for CUDA 13 or later."));
  }
  GW_RETURN_IF_ERROR(GW_CUDA(*driver, Init, 0));
  return driver;
}

absl::Status Driver::Check(CUresult result, const char* function) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  GetErrorName(result, &name);
  return {
      result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                         : absl::StatusCode::kInternal,
      absl::StrCat(
          function, " failed with ", name != nullptr ? name : absl::StrCat("error ", int{result}),
          LosesContext(result) ? ". The device's context is lost: restart the process." : "")};
}

absl::Status Driver::Insist(absl::FunctionRef<CUresult()> call, const char* function) {
  const CUresult result = call();
  absl::Status status = Check(result, function);
  if (status.ok()) return status;
  if (!LosesContext(result)) {
    ReportBackgroundError(status);
    return Check(call(), function);
  }
  // Every later call fails too, so once is enough. At exit the driver may simply have gone first.
  if (result != CUDA_ERROR_DEINITIALIZED && !reported_lost_context_.exchange(true)) {
    ReportBackgroundError(status);
  }
  return status;
}

void Driver::ReportBackgroundError(const absl::Status& error) const {
  const auto tell = [&] { on_background_error_(error); };
  if (on_background_error_ && GuardedInBackground("GpuOptions::on_background_error", tell)) return;
  PrintBackgroundError(error);
}

}  // namespace gangway::internal
