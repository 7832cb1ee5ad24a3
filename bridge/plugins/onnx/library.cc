#include "library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string>
#include <utility>

namespace gangway::onnx {
namespace {

namespace fs = std::filesystem;

// A later ONNX Runtime still gives the API of an earlier one.
constexpr uint32_t kOldestMinor = 19;

// The wheel has the library only under its full version.
std::string ChooseLibrary() {
  const char* folder = std::getenv("GANGWAY_ONNXRUNTIME_DIR");
  if (folder == nullptr || *folder == '\0') return "libonnxruntime.so.1";
  for (const char* inner : {"", "lib", "capi"}) {
    std::error_code ignored;
    for (const auto& file : fs::directory_iterator(fs::absolute(folder) / inner, ignored)) {
      if (file.path().filename().string().starts_with("libonnxruntime.so")) return file.path();
    }
  }
  Fail(GW_FAILED_PRECONDITION, "GANGWAY_ONNXRUNTIME_DIR is ", folder,
       ", which has no libonnxruntime.so");
}

const OrtApiBase& OpenLibrary() {
  void* library = dlopen(ChooseLibrary().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "OrtGetApiBase") : nullptr;
  if (entry != nullptr) return *reinterpret_cast<decltype(&OrtGetApiBase)>(entry)();
  Fail(GW_UNAVAILABLE, "ONNX Runtime does not load (", dlerror(),
       "). Set GANGWAY_ONNXRUNTIME_DIR to the folder of its release or of its Python package.");
}

OrtEnv* MakeEnvironment(int threads) {
  const OrtApi& api = *ort.api;
  const std::unique_ptr<OrtThreadingOptions, decltype(api.ReleaseThreadingOptions)> pools(
      Get<OrtThreadingOptions*>(api.CreateThreadingOptions), api.ReleaseThreadingOptions);
  Check(api.SetGlobalIntraOpNumThreads(pools.get(), threads));
  Check(api.SetGlobalInterOpNumThreads(pools.get(), 1));
  return Get<OrtEnv*>(api.CreateEnvWithGlobalThreadPools, ORT_LOGGING_LEVEL_WARNING, "gangway",
                      pools.get());
}

OrtSessionOptions* MakeOptions(bool shares_threads) {
  const OrtApi& api = *ort.api;
  auto* options = Get<OrtSessionOptions*>(api.CreateSessionOptions);
  Check(shares_threads ? api.DisablePerSessionThreads(options)
                       : api.SetIntraOpNumThreads(options, 1));
  Check(api.SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
  Check(api.AddSessionConfigEntry(options, "session.use_env_allocators", "1"));
  Check(api.DisableCpuMemArena(options));
  Check(api.DisableMemPattern(options));
  Check(api.SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));  // The caller is told.
  return options;
}

// The program may have made the one environment already, with no pool for sessions to share.
bool HasSharedThreads(const OrtSessionOptions* options) {
  try {
    Make<OrtSession>(ort.api->CreateSessionFromArray, ort.env, "", 0, options);
  } catch (const sdk::Error& error) {
    return !Says(error, "CreateEnvWithGlobalThreadPools");
  }
  return true;
}

// Type 24 then has two bits, and else eight.
bool CreatesByApiNumbers() {
  const int64_t count = 4;
  char byte = 0;
  OrtValue* value = nullptr;
  OrtStatus* status = ort.api->CreateTensorWithDataAsOrtValue(
      ort.host, &byte, 1, &count, 1, static_cast<ONNXTensorElementDataType>(24), &value);
  ort.api->ReleaseStatus(status);
  return Owned<OrtValue>(value) != nullptr;
}

}  // namespace

void LoadOnnxRuntime(std::optional<int> threads) {
  static std::mutex mutex;
  static std::optional<int> chosen_threads;
  const std::scoped_lock lock(mutex);
  if (chosen_threads && threads && threads != chosen_threads) {
    Fail(GW_FAILED_PRECONDITION,
         "ONNX Runtime has one pool of threads in a process, and an earlier runtime has made that. "
         "Give it the same intra_op_threads.");
  }
  if (chosen_threads) return;
  const OrtApiBase& base = OpenLibrary();
  ort.version = base.GetVersionString();
  ort.api = base.GetApi(kOldestMinor);
  if (ort.api == nullptr) {
    Fail(GW_FAILED_PRECONDITION, "ONNX Runtime ", ort.version, " is too old. Install 1.",
         kOldestMinor, " or later.");
  }
  ort.env = MakeEnvironment(threads.value_or(0));
  ort.options = MakeOptions(/*shares_threads=*/true);
  if (!HasSharedThreads(ort.options))
    ort.api->ReleaseSessionOptions(
        std::exchange(ort.options, MakeOptions(/*shares_threads=*/false)));
  ort.host =
      Get<OrtMemoryInfo*>(ort.api->CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault);
  ort.allocator = Get<OrtAllocator*>(ort.api->GetAllocatorWithDefaultOptions);
  ort.creates_by_api_numbers = CreatesByApiNumbers();
  ort.run_options = Get<OrtRunOptions*>(ort.api->CreateRunOptions);
  // If that fails, the program has given the environment an allocator of its own, which will do.
  ort.api->ReleaseStatus(ort.api->RegisterAllocator(ort.env, ReusingAllocator()));
  chosen_threads = threads.value_or(0);
}

void Throw(OrtStatus* status) {
  std::string message = ort.api->GetErrorMessage(status);
  const OrtErrorCode code = ort.api->GetErrorCode(status);
  ort.api->ReleaseStatus(status);
  // These lead up to the cause, and are about a model that the caller has never seen.
  for (const std::string_view lead :
       {" , Error ", "Status Message: ", "This is an invalid model. "}) {
    if (const size_t at = message.find(lead); at != std::string::npos)
      message.erase(0, at + lead.size());
  }
  message.erase(message.find_last_not_of(" \n") + 1);
  if (message.find("bad_alloc") != std::string::npos)
    Fail(GW_RESOURCE_EXHAUSTED, "out of host memory");
  Fail(code == ORT_NOT_IMPLEMENTED ? GW_UNIMPLEMENTED : GW_INVALID_ARGUMENT, message);
}

}  // namespace gangway::onnx
