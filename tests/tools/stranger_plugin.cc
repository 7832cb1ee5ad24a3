// A plugin that `gangway check` knows nothing of: the variant plugin, which needs no context here,
// with the one flaw that GANGWAY_TEST_FLAW names.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/plugin_abi.h"
#include "tests/gpu_runtime/variant_plugin.h"

namespace {

using gangway::test::Variant;

std::string_view flaw;
const gw_plugin* reference = nullptr;
const gw_plugin* inner = nullptr;

const gw_plugin* TableAt(const char* variable) {
  void* library = dlopen(std::getenv(variable), RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<decltype(&gw_get_plugin)>(dlsym(library, "gw_get_plugin"))();
}

Variant VariantOfFlaw() {
  const std::map<std::string_view, Variant> variants = {
      {"hidden-stream", Variant::kHiddenStream},
      {"immutable", Variant::kHiddenAndImmutable},
      {"no-wait-for-inputs", Variant::kNoWaitForInputs},
      {"no-wait-for-results", Variant::kNoWaitForResults},
      {"no-wait-in-view", Variant::kNoWaitInView},
      {"no-fence", Variant::kNoFence},
      {"view-pins-nothing", Variant::kEarlyFree},
      {"swapped-devices", Variant::kSwappedDevices},
      {"mislabelled-result", Variant::kMislabelledResult},
  };
  return variants.contains(flaw) ? variants.at(flaw) : Variant::kUnchanged;
}

// A new stream on each GPU, which is never destroyed.
std::array<CUstream, 2> MakeStreams(void* get_proc_address) {
  const auto call = [&]<typename... Args>(const char* name, Args... args) {
    void* function = nullptr;
    reinterpret_cast<decltype(&cuGetProcAddress)>(get_proc_address)(name, &function, 12000, 0,
                                                                    nullptr);
    reinterpret_cast<CUresult (*)(Args...)>(function)(args...);
  };
  std::array<CUstream, 2> streams{};
  for (const CUdevice device : {0, 1}) {
    CUcontext context = nullptr;
    call("cuDevicePrimaryCtxRetain", &context, device);
    call("cuCtxPushCurrent", context);
    call("cuStreamCreate", &streams[device], unsigned{CU_STREAM_NON_BLOCKING});
    call("cuCtxPopCurrent", &context);
  }
  return streams;
}

gw_code Create(const gw_create_args* args, gw_legacy** legacy, gw_legacy_info* info,
               gw_error* error) {
  if (args->cuda_get_proc_address == nullptr) {
    error->set(error, "it needs a CUDA driver");
    return GW_FAILED_PRECONDITION;
  }
  static const std::array streams = MakeStreams(args->cuda_get_proc_address);
  if (flaw == "leaked-stream") MakeStreams(args->cuda_get_proc_address);
  gangway::test::VariantOptions options = {VariantOfFlaw(), reference, {streams[0], streams[1]}};
  gw_create_args with_context = *args;
  with_context.context = &options;
  if (flaw == "ignored-option") with_context.num_options = 0;
  return inner->create(&with_context, legacy, info, error);
}

gw_code Wrap(gw_legacy* legacy, const gw_memory* memory, gw_handle** handle, gw_error* error) {
  gw_memory changed = *memory;
  const std::vector<int64_t> no_strides(flaw == "ignored-strides" ? memory->tensor.ndim : 0);
  if (!no_strides.empty()) changed.tensor.strides = const_cast<int64_t*>(no_strides.data());
  if (flaw == "ignored-read-only") changed.flags = 0;
  if (flaw == "copying-wrap") {
    changed.tensor.data = std::memcpy(std::aligned_alloc(64, memory->allocation_size * 64),
                                      memory->tensor.data, memory->allocation_size);
    changed.owner = {changed.tensor.data, std::free};
  }
  if (flaw == "leaked-owner" || flaw == "early-drop") changed.owner = {nullptr, [](void*) {}};
  if (flaw == "double-drop") {
    changed.owner = {new gw_owner(memory->owner), [](void* context) {
                       const gw_owner owner = *static_cast<gw_owner*>(context);
                       delete static_cast<gw_owner*>(context);
                       owner.drop(owner.context);
                       owner.drop(owner.context);
                     }};
  }
  const gw_code code = inner->wrap(legacy, &changed, handle, error);
  if (code == GW_OK ? flaw == "early-drop" || flaw == "copying-wrap" : flaw == "failure-drops") {
    memory->owner.drop(memory->owner.context);
  }
  return code;
}

gw_code FindOp(gw_legacy* legacy, const char* name, const gw_op** op, uint32_t* flags,
               gw_error* error) {
  if (std::string_view(name).ends_with("Counter")) {
    if (flaw == "crash") std::abort();
    if (flaw == "exit") std::exit(0);
    while (flaw == "hang") pause();
  }
  const gw_code code = inner->find_op(legacy, name, op, flags, error);
  if (flaw == "undeclared-effects") *flags = 0;
  return code;
}

void ListOps(gw_legacy* /*legacy*/, gw_bytes_sink* sink) {
  for (const std::string_view name :
       {"var.Identity", "var.Add", "var.Counter", "var.AddInPlace", "var.Transpose"}) {
    sink->add(sink, {name.data(), name.size()});
  }
}

gw_code Execute(gw_legacy* legacy, const gw_call* call, gw_result_sink* results, gw_error* error) {
  gw_error mute = {[](gw_error*, const char*) {}};
  return inner->execute(legacy, call, results, flaw == "silent-error" ? &mute : error);
}

gw_plugin MakeTable() {
  const char* named = std::getenv("GANGWAY_TEST_FLAW");
  flaw = named != nullptr ? named : "";
  if (flaw == "crash-on-load") std::abort();
  if (flaw == "crash-at-exit") std::atexit(std::abort);
  reference = TableAt("GANGWAY_TEST_REFERENCE");
  inner = TableAt("GANGWAY_TEST_VARIANT");
  gw_plugin table = *inner;
  table.name = "stranger";
  table.create = Create;
  table.wrap = Wrap;
  table.find_op = FindOp;
  table.list_ops = ListOps;
  table.execute = Execute;
  if (flaw == "newer-abi") ++table.abi_version;
  if (flaw == "no-gpu-kernel") {
    table.place = [](gw_legacy*, const gw_call*, uint8_t*, gw_error* error) -> gw_code {
      error->set(error, "it has no GPU kernel");
      return GW_UNIMPLEMENTED;
    };
  }
  return table;
}

}  // namespace

const gw_plugin* gw_get_plugin() {
  static const gw_plugin table = MakeTable();
  return &table;
}
