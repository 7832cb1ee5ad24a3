// ONNX Runtime behind the plugin ABI, on the host. docs/onnx.md says how to call its ops.
#include <charconv>

#include "execute.h"

struct gw_legacy {
  std::vector<DLDataType> dtypes;
};

namespace gangway::onnx {
namespace {

using sdk::Guarded;

constexpr DLDevice kHost = {kDLCPU, 0};
constexpr const char* kHostName = "CPUExecutionProvider";

std::optional<int> ThreadsIn(const gw_create_args& args) {
  constexpr int kMostThreads = 1024;
  std::optional<int> threads;
  for (size_t i = 0; i < args.num_options; ++i) {
    const std::string_view key = args.option_keys[i];
    const std::string_view value = args.option_values[i];
    if (key != "intra_op_threads")
      Fail(GW_INVALID_ARGUMENT, "unknown option '", key, "'. The one option is intra_op_threads");
    const char* end = std::from_chars(value.begin(), value.end(), threads.emplace(-1)).ptr;
    if (end != value.end() || *threads < 0 || *threads > kMostThreads) {
      Fail(GW_INVALID_ARGUMENT, "option '", key, "' is '", value,
           "'. Give a number of threads up to ", kMostThreads, ", or 0 for one per core");
    }
  }
  return threads;
}

// Each version has more.
bool HasElementType(const ElementType& element) {
  try {
    Make<OrtValue>(ort.api->CreateTensorAsOrtValue, ort.allocator, nullptr, 0, element.ToCreate());
    return true;
  } catch (const sdk::Error&) {
    return false;
  }
}

gw_code Create(const gw_create_args* args, gw_legacy** out, gw_legacy_info* info, gw_error* error) {
  return Guarded(error, [&] {
    if (args->context != nullptr)
      Fail(GW_INVALID_ARGUMENT, "it takes no context: ONNX Runtime has one in a process");
    LoadOnnxRuntime(ThreadsIn(*args));
    auto legacy = std::make_unique<gw_legacy>();
    for (const ElementType& each : ElementTypes()) {
      if (each.number != kStrings && HasElementType(each)) legacy->dtypes.push_back(each.dtype);
    }
    // No op writes its inputs, and each result is in new memory that is the caller's to write.
    info->flags = GW_LEGACY_READ_ONLY | GW_LEGACY_CONCURRENT_STATE;
    info->alignment = 1;
    info->dtypes = legacy->dtypes.data();
    info->num_dtypes = legacy->dtypes.size();
    info->devices = &kHost;
    info->device_names = &kHostName;
    info->num_devices = 1;
    info->max_rank = kMaxRank;
    info->version = ort.version;
    *out = legacy.release();
  });
}

void AddAll(const std::vector<std::string>& strings, gw_bytes_sink* sink) {
  for (const std::string& each : strings) sink->add(sink, {each.data(), each.size()});
}

// clang-format off
constexpr gw_plugin kPlugin = {
    .struct_size = sizeof(gw_plugin),
    .abi_version = GW_PLUGIN_ABI_VERSION,
    .name = "onnx",
    .op_prefix = kOpPrefix,
    .create = Create,
    .destroy = [](gw_legacy* legacy) { delete legacy; },
    .wrap = [](gw_legacy*, const gw_memory* memory, gw_handle** handle, gw_error* error) {
      return Guarded(error, [&] { *handle = Wrap(*memory).release(); });
    },
    .inspect = [](gw_legacy*, gw_handle* handle, gw_tensor_info* info, gw_error* error) {
      return Guarded(error, [&] { Inspect(*handle, *info); });
    },
    .view = [](gw_legacy*, gw_handle* handle, gw_memory* memory, gw_error* error) {
      return Guarded(error, [&] { View(*handle, *memory); });
    },
    .retain = [](gw_legacy*, gw_handle* handle) { return Share(handle).release(); },
    .release = [](gw_legacy*, gw_handle* handle) { Unreference()(handle); },
    .make_strings = [](gw_legacy*, const int64_t* shape, int32_t rank, const gw_bytes* strings,
                       gw_handle** handle, gw_error* error) {
      return Guarded(error, [&] {
        if (rank < 0 || rank > kMaxRank) Fail(GW_INVALID_ARGUMENT, "its rank is ", rank);
        *handle = MakeStrings(std::span(shape, rank), strings).release();
      });
    },
    .read_strings = [](gw_legacy*, gw_handle* handle, gw_bytes_sink* sink, gw_error* error) {
      return Guarded(error, [&] { AddAll(ReadStrings(*handle), sink); });
    },
    .find_op = [](gw_legacy*, const char* name, const gw_op** op, uint32_t* flags,
                  gw_error* error) {
      return Guarded(error, [&] {
        *op = &FindOp(name);
        *flags = (*op)->is_random() ? uint32_t{GW_OP_STATEFUL} : 0;
      });
    },
    .list_ops = [](gw_legacy*, gw_bytes_sink* sink) { Guarded([&] { AddAll(ListOps(), sink); }); },
    .execute = [](gw_legacy*, const gw_call* call, gw_result_sink* sink, gw_error* error) {
      return Guarded(error, [&] {
        if (call->prepared != nullptr) return Execute(*call, *call->prepared, sink);
        gw_prepared once(*call);
        Execute(*call, once, sink);
      });
    },
    .prepare = [](gw_legacy*, const gw_call* call, gw_prepared** prepared, gw_error* error) {
      return Guarded(error, [&] { *prepared = new gw_prepared(*call); });
    },
    .release_prepared = [](gw_legacy*, gw_prepared* prepared) { delete prepared; },
    .describe_op = [](gw_legacy*, const gw_op* op, gw_schema_sink* sink, gw_error* error) {
      return Guarded(error, [&] { DescribeOp(*op, sink); });
    },
};
// clang-format on

}  // namespace
}  // namespace gangway::onnx

const gw_plugin* gw_get_plugin() { return &gangway::onnx::kPlugin; }
