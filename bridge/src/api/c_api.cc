// The C API's statuses, runtimes and tensors.
#include <algorithm>
#include <cstddef>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "bridge/src/legacy/legacy_value.h"
#include "c_objects.h"

using gangway::AnyTensor;
using gangway::internal::CallFromC;
using gangway::internal::Cleared;
using gangway::internal::FromC;

static_assert(GW_MAX_RANK == gangway::Layout::kMaxRank);

namespace gangway::internal {
namespace {

const void* DataOf(const AnyTensor& tensor) {
  return tensor.box().memory() != nullptr ? tensor.box().memory()->data() : nullptr;
}

// Whether a handle that was given out still shows `source`.
bool IsCurrent(const gw_tensor::Borrowed& borrowed, const AnyTensor& source) {
  if (!borrowed.reusable || &borrowed.source.box() != &source.box() ||
      borrowed.data != DataOf(source))
    return false;
  const absl::StatusOr<AnyTensor> now = Refresh(borrowed.legacy);
  return now.ok() && &now->box() == &borrowed.legacy.box();
}

absl::StatusOr<AnyTensor> BorrowLegacy(Runtime& runtime, gw_tensor& tensor, TensorType plugin) {
  std::optional<gw_tensor::Borrowed> replaced;  // dropped after the lock
  const std::lock_guard lock(tensor.mutex);
  GW_RETURN_IF_ERROR(tensor.handle.When(Trusted(), Access::kWrite).Await().status());
  GW_ASSIGN_OR_RETURN(AnyTensor source, tensor.handle.Await());
  const LegacyValue* own = AsLegacy(source);
  const bool as_it_is = own != nullptr && source.type() == plugin && !own->left_behind();
  auto earlier = std::ranges::find(
      tensor.borrowed, plugin, [](const gw_tensor::Borrowed& each) { return each.legacy.type(); });
  if (!as_it_is && earlier != tensor.borrowed.end() && IsCurrent(*earlier, source))
    return earlier->legacy;

  GW_ASSIGN_OR_RETURN(AnyTensor legacy, as_it_is ? source : runtime.Get(tensor.handle, plugin));
  if (AsLegacy(legacy) == nullptr) return InvalidArgument(plugin.name(), " is not a plugin");
  const absl::Status shared =
      runtime.registry().Explain(source, plugin, {.copy = CopyPolicy::kNever}).status();
  const DenseTensor* memory = source.box().memory();
  const bool read_only = source.dtype() == DType::kString || source.box().traits().read_only;
  if (!shared.ok() && !read_only && !AsLegacy(legacy)->plugin().immutable()) {
    return Annotate(shared, "a write through a borrowed copy would be lost");
  }
  const bool constant =
      read_only && (memory == nullptr || !memory->buffer()->allocation()->exposed());
  const void* data = DataOf(source);
  gw_tensor::Borrowed borrowed = {std::move(source), data, legacy, shared.ok() || constant};
  if (earlier == tensor.borrowed.end()) {
    tensor.borrowed.push_back(std::move(borrowed));
  } else {
    replaced = std::exchange(*earlier, std::move(borrowed));
  }
  return legacy;
}

}  // namespace
}  // namespace gangway::internal

gw_code gw_status_code(const gw_status* status) { return status != nullptr ? status->code : GW_OK; }

const char* gw_status_message(const gw_status* status) {
  return status != nullptr ? status->message.c_str() : "";
}

void gw_status_free(gw_status* status) { delete status; }

gw_status* gw_runtime_create(const gw_runtime_options* options, gw_runtime** runtime) {
  return CallFromC(__func__, {Cleared(runtime)}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(auto settings, FromC(options));
    GW_ASSIGN_OR_RETURN(auto created, gangway::Runtime::Create(std::move(settings)));
    *runtime = new gw_runtime{std::move(created)};
    return absl::OkStatus();
  });
}

void gw_runtime_destroy(gw_runtime* runtime) { delete runtime; }

gw_status* gw_runtime_load_plugin(gw_runtime* runtime, const char* name,
                                  const gw_plugin_options* options) {
  return CallFromC(__func__, {runtime, name}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto settings, FromC(options));
    return runtime->runtime->LoadPlugin(name, settings);
  });
}

gw_status* gw_runtime_synchronize(gw_runtime* runtime) {
  return CallFromC(__func__, {runtime}, [&] { return runtime->runtime->Synchronize(); });
}

gw_status* gw_runtime_stream(gw_runtime* runtime, int32_t gpu, void** stream) {
  return CallFromC(__func__, {runtime, Cleared(stream)}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto own, runtime->runtime->stream(gangway::Device::Gpu(gpu)));
    *stream = own->native();
    return absl::OkStatus();
  });
}

gw_status* gw_runtime_find_device(gw_runtime* runtime, const char* name, DLDevice* device) {
  return CallFromC(__func__, {runtime, name, Cleared(device)}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const gangway::Device found, runtime->runtime->FindDevice(name));
    *device = gangway::internal::ToDLDevice(found);
    return absl::OkStatus();
  });
}

gw_status* gw_runtime_report(gw_runtime* runtime, char** json) {
  return CallFromC(__func__, {runtime, Cleared(json)}, [&] {
    *json = strdup(runtime->runtime->report().ToJson().c_str());
    return *json != nullptr ? absl::OkStatus() : absl::ResourceExhaustedError("out of host memory");
  });
}

gw_status* gw_runtime_start_capture(gw_runtime* runtime, const char* folder) {
  return CallFromC(__func__, {runtime, folder},
                   [&] { return runtime->runtime->StartCapture(folder); });
}

gw_status* gw_runtime_finish_capture(gw_runtime* runtime) {
  return CallFromC(__func__, {runtime}, [&] { return runtime->runtime->FinishCapture(); });
}

gw_status* gw_tensor_from_dlpack(gw_runtime* runtime, DLManagedTensorVersioned* managed,
                                 const gw_call_options* options, gw_tensor** tensor) {
  absl::Cleanup unless_taken = [&] { gangway::internal::DeleteDLPack(managed); };
  return CallFromC(__func__, {runtime, Cleared(tensor)}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto settings, FromC(options));
    std::move(unless_taken).Cancel();
    GW_ASSIGN_OR_RETURN(auto imported, runtime->runtime->FromDLPack(managed, settings));
    *tensor = new gw_tensor(std::move(imported));
    return absl::OkStatus();
  });
}

gw_status* gw_tensor_to_dlpack(gw_runtime* runtime, const gw_tensor* tensor,
                               const gw_call_options* options, DLManagedTensorVersioned** managed) {
  return CallFromC(__func__, {runtime, tensor, Cleared(managed)}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto settings, FromC(options));
    GW_ASSIGN_OR_RETURN(*managed, runtime->runtime->ToDLPack(tensor->handle, settings));
    return absl::OkStatus();
  });
}

gw_status* gw_tensor_from_legacy(gw_runtime* runtime, const char* plugin, void* handle,
                                 gw_tensor** tensor) {
  return CallFromC(__func__, {runtime, plugin, Cleared(tensor)}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(auto adopted, runtime->runtime->Adopt(plugin, handle));
    *tensor = new gw_tensor(std::move(adopted));
    return absl::OkStatus();
  });
}

gw_status* gw_tensor_borrow_legacy(gw_runtime* runtime, gw_tensor* tensor, const char* plugin,
                                   void** handle) {
  return CallFromC(__func__, {runtime, tensor, plugin, Cleared(handle)}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto legacy,
                        gangway::internal::BorrowLegacy(*runtime->runtime, *tensor, plugin));
    GW_ASSIGN_OR_RETURN(*handle, legacy.As<gangway::LegacyTensor>()->Borrow());
    return absl::OkStatus();
  });
}

gw_status* gw_tensor_wait(const gw_tensor* tensor, gw_tensor_description* description) {
  return CallFromC(__func__, {tensor}, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(AnyTensor value, tensor->handle.Await());
    if (description == nullptr) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(value, gangway::internal::Refresh(std::move(value)));
    if (value.shape().size() > GW_MAX_RANK) {
      return gangway::internal::InvalidArgument("its rank of ", value.shape().size(),
                                                " is above GW_MAX_RANK");
    }
    description->dtype_name = Name(value.dtype()).data();
    description->dtype = ToDLPack(value.dtype()).value_or(DLDataType{});
    description->device = gangway::internal::ToDLDevice(value.device());
    description->rank = static_cast<int32_t>(value.shape().size());
    std::ranges::copy(value.shape(), description->shape);
    return absl::OkStatus();
  });
}

void gw_tensor_release(gw_tensor* tensor) { delete tensor; }
