#include "driver.h"

#include <cstdlib>

#include "host_runtime/internal/base/fork.h"
#include "host_runtime/internal/base/shared_library.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::internal {
namespace {

constexpr int kApiVersion = 12000;
constexpr int kCtxRecordEventVersion = 12050;
constexpr std::string_view kLoss = ". The device's context is lost: restart the process.";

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

// For a driver that lacks something. This entry point has only ever had one ABI.
absl::Status CheckNotTooOld(const std::string& library) {
  int version = 0;
  if (const absl::StatusOr<void*> get = LoadSymbol(library, "cuDriverGetVersion"); get.ok()) {
    reinterpret_cast<PFN_cuDriverGetVersion_v2020>(*get)(&version);
  }
  if (version == 0 || version >= kApiVersion) return absl::OkStatus();
  return FailedPrecondition("the driver ", library, " is for CUDA ", version / 1000, ".",
                            version % 1000 / 10, ". Install one for CUDA 12 or later.");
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

  const std::string library = LibraryOf(driver->name_);
  const auto unusable = [&](const auto&... cause) {
    return FailedPrecondition("the CUDA driver \"", driver->name_, "\" ", cause...);
  };
  // Plain dlsym would find the oldest ABI of each function.
  const absl::StatusOr<void*> entry = LoadSymbol(library, "cuGetProcAddress_v2");
  if (!entry.ok()) {
    GW_RETURN_IF_ERROR(CheckNotTooOld(library));
    return absl::UnavailableError(Cat(
        "cannot load the CUDA driver \"", driver->name_, "\": ", entry.status().message(),
        ". Install NVIDIA's driver, or ask for the simulator with GANGWAY_CUDA_DRIVER=simulated."));
  }
  driver->get_proc_address_ = reinterpret_cast<PFN_cuGetProcAddress_v12000>(*entry);
  const auto find = [&](const char* name, void* slot, int version) {
    auto** function = static_cast<void**>(slot);
    const CUresult found = driver->get_proc_address_(name, function, version,
                                                     CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (*function != nullptr) return absl::OkStatus();
    GW_RETURN_IF_ERROR(CheckNotTooOld(library));
    if (found == CUDA_ERROR_STUB_LIBRARY) return absl::UnavailableError(kNoDevice);
    return unusable("has no ", name, " (error ", int{found}, "). Install NVIDIA's driver again.");
  };
#define GW_FIND(function, version) \
  GW_RETURN_IF_ERROR(find("cu" #function, &driver->function, kApiVersion));
  GW_DRIVER_FUNCTIONS(GW_FIND)
#undef GW_FIND
  GW_RETURN_IF_ERROR(GW_CUDA(*driver, DriverGetVersion, &driver->version_));
  if (driver->version_ >= kCtxRecordEventVersion) {
    GW_RETURN_IF_ERROR(find("cuCtxRecordEvent", &driver->CtxRecordEvent, kCtxRecordEventVersion));
    GW_RETURN_IF_ERROR(find("cuCtxWaitEvent", &driver->CtxWaitEvent, kCtxRecordEventVersion));
  }

  static const ForkStamp kLoaded;
  first_driver_loaded.store(&kLoaded, std::memory_order_release);
  const CUresult started = driver->Init(0);
  if (started == CUDA_ERROR_NO_DEVICE || started == CUDA_ERROR_STUB_LIBRARY) {
    return absl::UnavailableError(kNoDevice);
  }
  if (started != CUDA_SUCCESS) {
    return unusable("does not start: ", driver->Check(started, "cuInit").message(),
                    ". See whether nvidia-smi works.");
  }
  return driver;
}

void Driver::WhenDone(Events events, Poller::Callback callback) {
  poller_.WhenDone(std::move(events),
                   [this, callback = std::move(callback)](absl::Status status) mutable {
                     // The poller's threads are this driver's alone, so the mode need never be put
                     // back.
                     thread_local bool relaxed = false;
                     if (!std::exchange(relaxed, true)) {
                       CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
                       GW_CUDA_INSIST(*this, ThreadExchangeStreamCaptureMode, &mode).IgnoreError();
                     }
                     std::move(callback)(std::move(status));
                   });
}

bool Driver::IsLoss(const absl::Status& error) { return MessageOf(error).ends_with(kLoss); }

absl::Status Driver::Check(CUresult result, const char* function) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  GetErrorName(result, &name);
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          Cat(function, " failed with ", name != nullptr ? name : Cat("error ", int{result}),
              LosesContext(result) ? kLoss : "")};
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
