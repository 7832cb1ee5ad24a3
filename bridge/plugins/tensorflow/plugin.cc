// The TensorFlow plugin's table. A gw_handle is a TFE_TensorHandle, and the context that an
// embedder may pass to `create` is a TFE_Context.
#include <pthread.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "catalog.h"
#include "context.h"
#include "dtypes.h"
#include "execute.h"
#include "tensors.h"

struct gw_legacy {
  explicit gw_legacy(std::unique_ptr<gangway::tf::Context> opened)
      : context(std::move(opened)), catalog(*context) {
    for (const gangway::tf::Device& device : context->devices()) {
      devices.push_back(device.place);
      device_names.push_back(device.name.c_str());
    }
  }

  std::unique_ptr<gangway::tf::Context> context;
  gangway::tf::Catalog catalog;
  std::vector<DLDevice> devices;
  std::vector<const char*> device_names;
};

namespace gangway::tf {
namespace {

using sdk::Guarded;

constexpr char kPrefix[] = "tf.";

// TensorFlow's thread pools serve the whole process, and a forked child does not have them. An op
// that shares out its work would wait for ever, and so would deleting a context.
std::atomic<bool> threads_lost{false};

// It does not throw: the unwinder takes a lock that another thread may have held at the fork.
[[gnu::cold, gnu::noinline]] gw_code ThreadsLost(gw_error* error) {
  error->set(
      error,
      "TensorFlow cannot run ops in a process that was forked after it had started. Start the "
      "child as a new program, or fork before loading TensorFlow.");
  return GW_FAILED_PRECONDITION;
}

const Op& OpOf(const gw_call* call) { return *reinterpret_cast<const Op*>(call->op); }

gw_code Create(const gw_create_args* args, gw_legacy** legacy, gw_legacy_info* info,
               gw_error* error) {
  [[maybe_unused]] static const int kWatching =
      pthread_atfork(nullptr, nullptr, [] { threads_lost = true; });
  return Guarded(error, [&] {
    *legacy = new gw_legacy(Context::Create(*args));
    info->flags = GW_LEGACY_IMMUTABLE | GW_LEGACY_READ_ONLY | GW_LEGACY_CONCURRENT_STATE;
    info->alignment = kAlignment;
    info->dtypes = DenseTypes().data();
    info->num_dtypes = DenseTypes().size();
    info->devices = (*legacy)->devices.data();
    info->device_names = (*legacy)->device_names.data();
    info->num_devices = (*legacy)->devices.size();
    info->max_rank = kMaxRank;
    if (info->struct_size > offsetof(gw_legacy_info, version)) info->version = TF_Version();
  });
}

gw_code FindOp(gw_legacy* legacy, const char* name, const gw_op** op, uint32_t* flags,
               gw_error* error) {
  return Guarded(error, [&] {
    if (!std::string_view(name).starts_with(kPrefix)) {
      Fail(GW_NOT_FOUND, "TensorFlow's ops start with '", kPrefix, "'");
    }
    const std::string_view bare_name = name + sizeof(kPrefix) - 1;
    const Op& entry = legacy->catalog.Find(bare_name);
    CheckCallable(entry);
    *op = reinterpret_cast<const gw_op*>(&entry);
    // An op that takes a function has that function's effects, which only a call reveals.
    *flags = 0;
    if (entry.stateful || entry.takes_functions) *flags |= GW_OP_STATEFUL;
    // Ops on variables are the common ones, and wait only for each other.
    if ((*flags & GW_OP_STATEFUL) != 0 && !bare_name.ends_with("VariableOp"))
      *flags |= GW_OP_BLOCKS;
    if (!entry.written.empty() || entry.takes_functions) *flags |= GW_OP_WRITES;
    // That has `effects` called as the op is issued, on the thread whose executor it must follow.
    if (entry.stateful && legacy->context->adopted()) *flags |= GW_OP_WRITES;
  });
}

void ListOps(gw_legacy* /*legacy*/, gw_bytes_sink* sink) {
  Guarded([&] {
    for (const std::string& name : Catalog::List()) {
      const std::string full_name = Cat(kPrefix, name);
      sink->add(sink, {full_name.data(), full_name.size()});
    }
  });
}

constexpr gw_plugin kPlugin = {
    .struct_size = sizeof(gw_plugin),
    .abi_version = GW_PLUGIN_ABI_VERSION,
    .name = "tensorflow",
    .op_prefix = kPrefix,
    .create = Create,
    .destroy =
        [](gw_legacy* legacy) {
          if (!threads_lost) delete legacy;
        },
    .wrap =
        [](gw_legacy* legacy, const gw_memory* memory, gw_handle** handle, gw_error* error) {
          return Guarded(error,
                         [&] { *handle = ToAbi(Wrap(*legacy->context, *memory).release()); });
        },
    .inspect =
        [](gw_legacy* legacy, gw_handle* handle, gw_tensor_info* info, gw_error* error) {
          return Guarded(error, [&] { Inspect(*legacy->context, FromAbi(handle), *info); });
        },
    .view =
        [](gw_legacy* legacy, gw_handle* handle, gw_memory* memory, gw_error* error) {
          return Guarded(error, [&] { View(*legacy->context, FromAbi(handle), *memory); });
        },
    .retain =
        [](gw_legacy* /*legacy*/, gw_handle* handle) {
          return ToAbi(TFE_TensorHandleCopySharingTensor(FromAbi(handle), CallStatus()));
        },
    .release = [](gw_legacy* /*legacy*/,
                  gw_handle* handle) { TFE_DeleteTensorHandle(FromAbi(handle)); },
    .make_strings =
        [](gw_legacy* legacy, const int64_t* shape, int32_t rank, const gw_bytes* strings,
           gw_handle** handle, gw_error* error) {
          return Guarded(error, [&] {
            if (rank < 0) Reject("rank ", rank, " is negative");
            *handle =
                ToAbi(MakeStrings(*legacy->context, std::span(shape, rank), strings).release());
          });
        },
    .read_strings =
        [](gw_legacy* legacy, gw_handle* handle, gw_bytes_sink* sink, gw_error* error) {
          return Guarded(error, [&] { ReadStrings(*legacy->context, FromAbi(handle), *sink); });
        },
    .find_op = FindOp,
    .list_ops = ListOps,
    .effects =
        [](gw_legacy* legacy, const gw_call* call, uint8_t* flags, gw_error* error) {
          return Guarded(error, [&] {
            if (!threads_lost) legacy->context->AwaitEmbedder();
            Effects(legacy->catalog, OpOf(call), *call, {flags, call->num_args});
          });
        },
    .place =
        [](gw_legacy* legacy, const gw_call* call, uint8_t* flags, gw_error* error) {
          return Guarded(
              error, [&] { Place(legacy->catalog, OpOf(call), *call, {flags, call->num_args}); });
        },
    .execute =
        [](gw_legacy* legacy, const gw_call* call, gw_result_sink* sink, gw_error* error) {
          if (threads_lost.load(std::memory_order_relaxed)) return ThreadsLost(error);
          return Guarded(error, [&] { Execute(legacy->catalog, OpOf(call), *call, *sink); });
        },
    .fence =
        [](gw_legacy* legacy, DLDevice device, void* /*stream*/, gw_error* error) {
          return Guarded(error, [&] { legacy->context->Fence(device); });
        },
    .prepare =
        [](gw_legacy* legacy, const gw_call* call, gw_prepared** prepared, gw_error* error) {
          if (threads_lost) return ThreadsLost(error);
          return Guarded(error, [&] {
            auto made = std::make_unique<gw_prepared>();
            Prepare(legacy->catalog, OpOf(call), *call, *made);
            *prepared = made.release();
          });
        },
    .release_prepared = [](gw_legacy* /*legacy*/, gw_prepared* prepared) { delete prepared; },
    .describe_op =
        [](gw_legacy* /*legacy*/, const gw_op* op, gw_schema_sink* sink, gw_error* error) {
          return Guarded(error, [&] { DescribeOp(reinterpret_cast<const Op*>(op)->def, sink); });
        },
};

}  // namespace
}  // namespace gangway::tf

const gw_plugin* gw_get_plugin() { return &gangway::tf::kPlugin; }
