// The PyTorch plugin's table: ATen's ops and tensors behind Gangway's plugin ABI.
#include <torch/headeronly/version.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "dispatch.h"
#include "error.h"
#include "gangway/plugin_abi.h"
#include "gpus.h"
#include "tensors.h"
#include "thread_state.h"
#include "types.h"

// PyTorch has one instance for the process, so this is only our view of its devices.
struct gw_legacy {
  gangway::pytorch::Gpus gpus;
  std::vector<DLDevice> devices;
  std::vector<std::string> device_names;
  std::vector<const char*> device_name_pointers;
};

namespace gangway::pytorch {
namespace {

// Many kernels keep sets of dimensions in 64 bits.
constexpr int32_t kMaxRank = 64;

gw_legacy* Create(const gw_create_args& args, gw_legacy_info* info) {
  if (args.num_options != 0) {
    Fail(GW_INVALID_ARGUMENT, "unknown option '", args.option_keys[0],
         "': the PyTorch plugin has no options");
  }
  if (args.context != nullptr) {
    Fail(GW_INVALID_ARGUMENT, "PyTorch has no context to adopt. Pass null.");
  }
  std::unique_ptr<gw_legacy> legacy(new gw_legacy{Gpus(args.cuda_get_proc_address)});
  legacy->devices.push_back({kDLCPU, 0});
  legacy->device_names.emplace_back("cpu");
  for (int i = 0; i < legacy->gpus.count(); ++i) {
    legacy->devices.push_back({kDLCUDA, i});
    legacy->device_names.push_back("cuda:" + std::to_string(i));
  }
  for (const std::string& name : legacy->device_names) {
    legacy->device_name_pointers.push_back(name.c_str());
  }

  info->flags = GW_LEGACY_TAKES_STREAM | GW_LEGACY_ALLOCATES_ON_STREAM | GW_LEGACY_STRIDED |
                GW_LEGACY_READ_ONLY | GW_LEGACY_CONCURRENT_STATE;
  info->alignment = 1;
  info->dtypes = SharedDtypes().data();
  info->num_dtypes = SharedDtypes().size();
  info->devices = legacy->devices.data();
  info->device_names = legacy->device_name_pointers.data();
  info->num_devices = legacy->devices.size();
  info->max_rank = kMaxRank;
  if (info->struct_size > offsetof(gw_legacy_info, version)) info->version = TORCH_VERSION;
  return legacy.release();
}

// clang-format off
constexpr gw_plugin kPlugin = {
    .struct_size = sizeof(gw_plugin),
    .abi_version = GW_PLUGIN_ABI_VERSION,
    .name = "torch",
    .op_prefix = kOpPrefix,

    .create = [](const gw_create_args* args, gw_legacy** legacy, gw_legacy_info* info,
                 gw_error* error) {
      return Guarded(error, [&] { *legacy = Create(*args, info); });
    },
    .destroy = [](gw_legacy* legacy) { delete legacy; },

    .wrap = [](gw_legacy* legacy, const gw_memory* memory, gw_handle** handle, gw_error* error) {
      return Guarded(error, [&] {
        at::Tensor* usual = TryWrapOnHost(*memory);
        *handle = usual != nullptr ? ToHandle(usual) : Wrap(legacy->gpus, *memory);
      });
    },
    .inspect = [](gw_legacy*, gw_handle* handle, gw_tensor_info* info, gw_error* error) {
      return Guarded(error, [&] { Inspect(*FromHandle(handle), info); });
    },
    .view = [](gw_legacy*, gw_handle* handle, gw_memory* memory, gw_error* error) {
      return Guarded(error, [&] { View(*FromHandle(handle), memory); });
    },
    .resolve = [](gw_legacy* legacy, gw_handle* handle, void* stream, gw_handle** resolved,
                  gw_error* error) {
      return Guarded(error, [&] {
        *resolved = Resolve(legacy->gpus, *FromHandle(handle), stream);
      });
    },
    .retain = [](gw_legacy*, gw_handle* handle) noexcept { return Retain(handle); },
    .release = [](gw_legacy*, gw_handle* handle) { Recycle(FromHandle(handle)); },

    .find_op = [](gw_legacy*, const char* name, const gw_op** op, uint32_t* flags,
                  gw_error* error) {
      return Guarded(error, [&] { *op = FindOp(name, flags); });
    },
    .list_ops = [](gw_legacy*, gw_bytes_sink* sink) { sdk::Guarded([&] { ListOps(sink); }); },
    .effects = [](gw_legacy*, const gw_call* call, uint8_t* arg_flags, gw_error* error) {
      return Guarded(error, [&] { Effects(*call, arg_flags); });
    },
    .place = [](gw_legacy*, const gw_call* call, uint8_t* arg_flags, gw_error* error) {
      return Guarded(error, [&] { Place(*call, arg_flags); });
    },
    .execute = [](gw_legacy* legacy, const gw_call* call, gw_result_sink* sink, gw_error* error) {
      return Guarded(error, [&] {
        HasFlag(*call, GW_CALL_INTO) ? ExecuteInto(legacy->gpus, *call)
                                     : Execute(legacy->gpus, *call, sink);
      });
    },

    .capture_thread_state = [](gw_legacy*) { return CaptureThreadState(); },
    .release_thread_state = [](gw_legacy*, gw_thread_state*) {},

    .fence = [](gw_legacy* legacy, DLDevice device, void* stream, gw_error* error) {
      return Guarded(error, [&] { legacy->gpus.Fence(ToTorch(device), stream); });
    },
    .follow = [](gw_legacy* legacy, DLDevice device, void* stream, gw_error* error) {
      return Guarded(error, [&] { legacy->gpus.Follow(ToTorch(device), stream); });
    },

    .parts = [](gw_legacy*, gw_handle* handle, gw_result_sink* sink, gw_error* error) {
      return Guarded(error, [&] { Parts(*FromHandle(handle), sink); });
    },
    .note_write = [](gw_legacy*, gw_handle* handle, const gw_thread_state* state, gw_error* error) {
      return Guarded(error, [&] {
        // An op that was intercepted below this key has its write counted there.
        if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) return;
        // This throws for an inference tensor outside inference mode.
        const ThreadStateScope with_state(state);
        FromHandle(handle)->unsafeGetTensorImpl()->bump_version();
      });
    },
    .note_borrow = [](gw_legacy*, gw_handle* handle, gw_error* error) {
      return Guarded(error, [&] { NoteBorrow(*FromHandle(handle)); });
    },
    .write_counter = [](gw_legacy*, gw_handle* handle) { return WriteCounter(*FromHandle(handle)); },
    .count_writes = CountWrites,
    .owns_op = [](const char* name) { return std::strstr(name, "::") != nullptr ? 1 : 0; },

    .describe_op = [](gw_legacy*, const gw_op* op, gw_schema_sink* sink, gw_error* error) {
      return Guarded(error, [&] { DescribeOp(*op, sink); });
    },
    .takes_destinations = [](gw_legacy*, const gw_call* call) {
      bool takes = false;
      sdk::Guarded([&] { takes = TakesDestinations(*call); });
      return takes ? 1 : 0;
    },
    .get_random_state = [](gw_legacy*, const gw_call* call, gw_bytes_sink* sink, gw_error* error) {
      return Guarded(error, [&] { GetRandomState(*call, sink); });
    },
    .set_random_state = [](gw_legacy*, const gw_call* call, const gw_bytes* states,
                           gw_error* error) {
      return Guarded(error, [&] { SetRandomState(*call, states); });
    },
};
// clang-format on

}  // namespace

gw_plugin Table() { return kPlugin; }

}  // namespace gangway::pytorch
