// A plugin that `gangway check` knows nothing of: the variant plugin, which needs no context here,
// with the one flaw that GANGWAY_TEST_FLAW names.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "gangway/plugin_abi.h"
#include "tests/gpu_runtime/variant_plugin.h"

namespace {

using gangway::test::Variant;

std::string_view flaw;
const gw_plugin* reference = nullptr;
const gw_plugin* inner = nullptr;
decltype(&cuGetProcAddress) get_proc_address = nullptr;

// What some flaws go by.
const std::thread::id first_thread = std::this_thread::get_id();
std::atomic<bool> destroyed_since_wrap = false;
std::atomic<bool> has_failed = false;

gw_code Refuse(gw_error* error, const char* why, gw_code code = GW_INTERNAL) {
  error->set(error, why);
  return code;
}

// Whether another thread comes by while this one waits a moment.
bool HasCompany() {
  static std::atomic<int> arrivals = 0;
  const int number = ++arrivals;
  usleep(100);
  return arrivals != number;
}

template <typename... Args>
void CallDriver(const char* name, Args... args) {
  void* function = nullptr;
  get_proc_address(name, &function, 12000, 0, nullptr);
  reinterpret_cast<CUresult (*)(Args...)>(function)(args...);
}

const gw_plugin* TableAt(const char* variable) {
  void* library = dlopen(std::getenv(variable), RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<decltype(&gw_get_plugin)>(dlsym(library, "gw_get_plugin"))();
}

Variant VariantOfFlaw() {
  const std::map<std::string_view, Variant> variants = {
      {"hidden-stream", Variant::kHiddenStream},
      {"immutable", Variant::kHiddenAndImmutable},
      {"reused-input", Variant::kHiddenAndImmutable},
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
std::array<CUstream, 2> MakeStreams() {
  std::array<CUstream, 2> streams{};
  for (const CUdevice device : {0, 1}) {
    CUcontext context = nullptr;
    CallDriver("cuDevicePrimaryCtxRetain", &context, device);
    CallDriver("cuCtxPushCurrent", context);
    CallDriver("cuStreamCreate", &streams[device], unsigned{CU_STREAM_NON_BLOCKING});
    CallDriver("cuCtxPopCurrent", &context);
  }
  return streams;
}

gw_code Create(const gw_create_args* args, gw_legacy** legacy, gw_legacy_info* info,
               gw_error* error) {
  if (args->cuda_get_proc_address == nullptr) return Refuse(error, "it needs a CUDA driver");
  get_proc_address = reinterpret_cast<decltype(&cuGetProcAddress)>(args->cuda_get_proc_address);
  static const std::array streams = MakeStreams();
  if (flaw == "leaked-stream") MakeStreams();
  gangway::test::VariantOptions options = {VariantOfFlaw(), reference, {streams[0], streams[1]}};
  gw_create_args with_context = *args;
  with_context.context = &options;
  if (flaw == "ignored-option") with_context.num_options = 0;
  const gw_code code = inner->create(&with_context, legacy, info, error);
  static constexpr DLDataType kTwice[] = {{kDLFloat, 32, 1}, {kDLFloat, 32, 1}};
  if (flaw == "repeated-dtype" || flaw == "no-dtypes") {
    info->dtypes = kTwice;
    info->num_dtypes = flaw == "no-dtypes" ? 0 : 2;
  }
  return code;
}

void Destroy(gw_legacy* legacy) {
  destroyed_since_wrap = true;
  inner->destroy(legacy);
}

// Why the flaw refuses memory that it should take, or null.
const char* ObjectionTo(const gw_memory& memory) {
  if (flaw == "failing-wrap") return "it wraps nothing";
  if (flaw == "refused-null" && memory.tensor.data == nullptr) return "the data is null";
  if (flaw == "exact-struct-size" && memory.struct_size != sizeof(memory)) return "wrong size";
  if (flaw == "overstated-rank" && memory.tensor.ndim > 8) return "the rank is above 8";
  if (flaw == "one-wrap-at-a-time" && HasCompany()) return "it is busy";
  return nullptr;
}

gw_code Wrap(gw_legacy* legacy, const gw_memory* memory, gw_handle** handle, gw_error* error) {
  if (const char* objection = ObjectionTo(*memory)) return Refuse(error, objection);
  destroyed_since_wrap = false;
  gw_memory changed = *memory;
  std::vector<int64_t> compact(flaw == "ignored-strides" ? memory->tensor.ndim : 0, 1);
  for (size_t i = compact.size(); i > 1; --i) {
    compact[i - 2] = compact[i - 1] * memory->tensor.shape[i - 1];
  }
  if (!compact.empty()) changed.tensor.strides = compact.data();
  if (flaw == "ignored-read-only" || flaw == "reused-input") changed.flags = 0;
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

gw_code Inspect(gw_legacy* legacy, gw_handle* handle, gw_tensor_info* info, gw_error* error) {
  if (flaw == "overrun-shape" && info->shape_capacity != 0) ++info->shape_capacity;
  const gw_code code = inner->inspect(legacy, handle, info, error);
  if (flaw == "one-storage-id") info->storage_id = 1;
  return code;
}

gw_code View(gw_legacy* legacy, gw_handle* handle, gw_memory* memory, gw_error* error) {
  if (flaw == "failing-view") return Refuse(error, "it shows nothing");
  if (flaw == "global-state" && destroyed_since_wrap) return Refuse(error, "it has shut down");
  return inner->view(legacy, handle, memory, error);
}

gw_code ReadUpToNul(gw_legacy* legacy, gw_handle* handle, gw_bytes_sink* sink, gw_error* error) {
  struct Cutter : gw_bytes_sink {
    gw_bytes_sink* next;
  };
  const auto add = [](gw_bytes_sink* self, gw_bytes bytes) {
    gw_bytes_sink* next = static_cast<Cutter*>(self)->next;
    next->add(next, {bytes.data, strnlen(bytes.data, bytes.size)});
  };
  Cutter cutter = {{add}, sink};
  return inner->read_strings(legacy, handle, &cutter, error);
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
  if (flaw == "refused-ops" && code == GW_OK) return Refuse(error, "not yet", GW_UNIMPLEMENTED);
  return code;
}

void ListOps(gw_legacy* /*legacy*/, gw_bytes_sink* sink) {
  for (const std::string_view name :
       {"var.Identity", "var.Add", "var.Counter", "var.AddInPlace", "var.Transpose"}) {
    sink->add(sink, {name.data(), name.size()});
  }
  if (flaw == "listed-missing-op") sink->add(sink, {"var.Gone", 8});
}

// Why the flaw refuses a call that it should run, or null.
const char* ObjectionTo(gw_legacy* legacy, const gw_call& call, gw_error* error) {
  if (flaw == "failing-ops") return "it runs nothing";
  if (flaw == "sticky-error" && has_failed) return "an earlier op failed";
  if (flaw == "one-op-at-a-time" && HasCompany()) return "it is busy";
  if (flaw == "first-thread-only" && std::this_thread::get_id() != first_thread) {
    return "this thread has no context";
  }
  if (flaw == "float-ops-only") {
    gw_tensor_info info = {.struct_size = sizeof(info)};
    inner->inspect(legacy, call.args[0].as.tensor.handle, &info, error);
    if (info.dtype.code != kDLFloat) return "it takes only floats";
  }
  return nullptr;
}

gw_code Execute(gw_legacy* legacy, const gw_call* call, gw_result_sink* results, gw_error* error) {
  if (const char* objection = ObjectionTo(legacy, *call, error)) return Refuse(error, objection);
  gw_call changed = *call;
  std::vector<gw_value> args(call->args, call->args + call->num_args);
  changed.args = args.data();
  if (flaw == "swapped-arguments") std::ranges::reverse(args);
  if (flaw == "first-argument-twice") args.back() = args.front();
  uint32_t flags = 0;
  if (flaw == "write-to-copy" && args.size() == 2) {
    inner->find_op(legacy, "var.Add", &changed.op, &flags, error);
  }
  if (flaw == "reused-input" && call->release_args != nullptr) {
    inner->find_op(legacy, "var.AddInPlace", &changed.op, &flags, error);
  }
  gw_error mute = {[](gw_error*, const char*) {}};
  const gw_code code =
      inner->execute(legacy, &changed, results, flaw == "silent-error" ? &mute : error);
  if (code != GW_OK) has_failed = true;
  return code;
}

gw_code PlaceNothing(gw_legacy* /*legacy*/, const gw_call* /*call*/, uint8_t* /*arg_flags*/,
                     gw_error* error) {
  if (flaw == "bad-free-and-no-gpu-kernel") CallDriver("cuMemFree", CUdeviceptr{64});
  return Refuse(error, "it has no GPU kernel", GW_UNIMPLEMENTED);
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
  table.destroy = Destroy;
  table.wrap = Wrap;
  table.inspect = Inspect;
  table.view = View;
  table.find_op = FindOp;
  table.list_ops = ListOps;
  table.execute = Execute;
  if (flaw == "newer-abi") ++table.abi_version;
  if (flaw == "cut-strings") table.read_strings = ReadUpToNul;
  if (flaw.ends_with("no-gpu-kernel")) table.place = PlaceNothing;
  return table;
}

}  // namespace

const gw_plugin* gw_get_plugin() {
  static const gw_plugin table = MakeTable();
  return &table;
}
