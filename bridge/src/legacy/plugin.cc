#include "plugin.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "copy_on_write.h"
#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/shared_library.h"
#include "lender.h"

namespace gangway::internal {
namespace {

// `parts` pairs a name with whether the plugin lacks it.
absl::Status RequireAll(std::initializer_list<std::pair<const char*, bool>> parts) {
  std::vector<std::string_view> missing;
  for (const auto& [name, is_missing] : parts) {
    if (is_missing) missing.emplace_back(name);
  }
  if (missing.empty()) return absl::OkStatus();
  return FailedPrecondition("its table lacks ", Join(missing, ", "), ". See gangway/plugin_abi.h.");
}

absl::StatusOr<gw_plugin> ReadTable(const std::string& library) {
  GW_ASSIGN_OR_RETURN(void* entry, LoadSymbol(library, "gw_get_plugin"));
  const gw_plugin* exported = reinterpret_cast<decltype(&gw_get_plugin)>(entry)();
  if (exported == nullptr) return FailedPrecondition("gw_get_plugin returned null");
  if (exported->struct_size < offsetof(gw_plugin, name)) {
    return FailedPrecondition("its table's struct_size is ", exported->struct_size,
                              ". Set it to sizeof(gw_plugin).");
  }
  gw_plugin table{};
  // Half of a pointer would not be null.
  const size_t whole = exported->struct_size / sizeof(void*) * sizeof(void*);
  std::memcpy(&table, exported, std::min(whole, sizeof(table)));
  if (table.abi_version != GW_PLUGIN_ABI_VERSION) {
    return FailedPrecondition("it has ABI version ", table.abi_version, ", and this Gangway has ",
                              GW_PLUGIN_ABI_VERSION, ". Build it against this Gangway's headers.");
  }
  if (table.refusal != nullptr) return FailedPrecondition(table.refusal);
  const auto blank = [](const char* text) { return text == nullptr || *text == '\0'; };
  GW_RETURN_IF_ERROR(RequireAll({
      {"name", blank(table.name)},
      {"op_prefix", blank(table.op_prefix)},
      {"create", table.create == nullptr},
      {"destroy", table.destroy == nullptr},
      {"wrap", table.wrap == nullptr},
      {"inspect", table.inspect == nullptr},
      {"view", table.view == nullptr},
      {"retain", table.retain == nullptr},
      {"release", table.release == nullptr},
      {"find_op", table.find_op == nullptr},
      {"list_ops", table.list_ops == nullptr},
      {"execute", table.execute == nullptr},
      {"read_strings", table.make_strings != nullptr && table.read_strings == nullptr},
      {"release_thread_state",
       table.capture_thread_state != nullptr && table.release_thread_state == nullptr},
      {"release_prepared", table.prepare != nullptr && table.release_prepared == nullptr},
      {"set_random_state", table.get_random_state != nullptr && table.set_random_state == nullptr},
      {"count_writes", table.write_counter != nullptr && table.count_writes == nullptr},
  }));
  return table;
}

absl::Status CheckInfo(const gw_legacy_info& info) {
  const auto wrong = [](const auto&... cause) {
    return FailedPrecondition("its gw_legacy_info ", cause..., ". See gangway/plugin_abi.h.");
  };
  if (info.num_dtypes != 0 && info.dtypes == nullptr) return wrong("has null dtypes");
  if (info.num_devices == 0 || info.devices == nullptr) return wrong("lists no device");
  if (info.device_names == nullptr ||
      std::ranges::count(absl::MakeSpan(info.device_names, info.num_devices), nullptr) != 0) {
    return wrong("has a device with no name");
  }
  if (info.max_rank < 0) return wrong("has a max_rank of ", info.max_rank);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Ref<Plugin>> Plugin::Load(std::string_view name, const PluginOptions& options,
                                         PluginHost host) {
  GW_ASSIGN_OR_RETURN(const std::string library, FindPluginLibrary(name));
  GW_ASSIGN_OR_RETURN(const gw_plugin table, ReadTable(library));
  auto plugin = Ref<Plugin>::Adopt(new Plugin(table, std::move(host)));
  GW_RETURN_IF_ERROR(plugin->Start(options));
  return plugin;
}

Plugin::Plugin(const gw_plugin& table, PluginHost host)
    : table_(table),
      type_(table.name),
      host_(std::move(host)),
      lender_(std::make_shared<Lender>(*this)),
      lend_row_(host_.ledger->Conversion(Cat("host_to_", table.name), DenseHostTensor::kTypeName,
                                         table.name)) {}

Plugin::~Plugin() {
  lender_->ForgetPlugin();
  if (started_ && !inherited()) table_.destroy(legacy_);
  lender_->Flush();
}

absl::Status Plugin::Start(const PluginOptions& options) {
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : options.settings) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  const GpuBackend* gpu = host_.devices->gpu();
  const gw_create_args args = {
      sizeof(args), options.context, gpu != nullptr ? gpu->get_proc_address() : nullptr,
      keys.data(),  values.data(),   keys.size()};
  GW_RETURN_IF_ERROR(
      CallAbi([&](gw_error* error) { return table_.create(&args, &legacy_, &info_, error); }));
  started_ = true;
  GW_RETURN_IF_ERROR(CheckInfo(info_));

  for (size_t i = 0; i < info_.num_devices; ++i) {
    GW_ASSIGN_OR_RETURN(const Device device, FromDLDevice(info_.devices[i]));
    // A GPU that this runtime was not given is of no use.
    if (!device.is_added() && host_.devices->Check(device).ok())
      devices_.push_back({info_.device_names[i], device});
  }
  const bool has_gpu = std::ranges::any_of(devices_, &Device::is_gpu, &NamedDevice::device);
  if (has_gpu && allocates_on_stream()) host_.devices->gpu()->KeepStreams();
  return RequireAll({
      {"place", has_gpu && table_.place == nullptr},
      {"fence", has_gpu && table_.fence == nullptr},
      {"follow", has_gpu && takes_stream() && table_.follow == nullptr},
  });
}

bool Plugin::Has(Device device) const {
  return std::ranges::count(devices_, device, &NamedDevice::device) != 0;
}

Requirements Plugin::requirements() const {
  using enum MemoryKind;
  Requirements requirements = {
      .memory_kinds = {kPageable, kPinned, kDevice, kManaged},
      .devices = std::vector<Device>(),
      .dtypes = std::vector<DType>(),
      .alignment = info_.alignment,
      .aligned_elements = true,
      .compact = (info_.flags & (GW_LEGACY_STRIDED | GW_LEGACY_NEGATIVE_STRIDES)) == 0,
      .negative_strides = (info_.flags & GW_LEGACY_NEGATIVE_STRIDES) != 0,
      .respects_read_only = (info_.flags & GW_LEGACY_READ_ONLY) != 0,
  };
  for (const NamedDevice& named : devices_) requirements.devices->push_back(named.device);
  for (const DLDataType dtype : absl::MakeSpan(info_.dtypes, info_.num_dtypes)) {
    if (const std::optional<DType> known = DTypeFromDLPack(dtype))
      requirements.dtypes->push_back(*known);
  }
  if (table_.make_strings != nullptr) requirements.dtypes->push_back(DType::kString);
  return requirements;
}

absl::StatusOr<gw_handle*> Plugin::Wrap(const DenseTensor& tensor, Device device) const {
  if (tensor.shape().size() > max_rank()) {
    return InvalidArgument(type().name(), " takes a rank of at most ", max_rank(),
                           ". Reshape it first.");
  }
  const Buffer& buffer = *tensor.buffer();
  gw_memory memory = {
      .struct_size = sizeof(gw_memory),
      .tensor = Describe(tensor, device),
      .allocation_size = buffer.size(),
      .flags = buffer.read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
      .owner =
          device.is_added() ? OwnerOf(tensor.buffer()) : lender().Lend(buffer.allocation(), device),
  };
  if (buffer.read_only() && !immutable()) WatchForCopies(host_, memory);
  gw_handle* handle = nullptr;
  if (absl::Status status = Call(&gw_plugin::wrap, &memory, &handle); !status.ok()) {
    memory.owner.drop(memory.owner.context);
    return status;
  }
  if (handle == nullptr) [[unlikely]] {
    return Broken(InvalidArgument("its handle is null"));
  }
  return handle;
}

absl::Status Plugin::CheckView(const DLTensor& view, DType dtype, size_t rank,
                               Device device) const {
  if (DTypeFromDLPack(view.dtype) == dtype && std::cmp_equal(view.ndim, rank) &&
      view.device.device_type == ToDLDevice(device).device_type) {
    return absl::OkStatus();
  }
  return Broken(
      InvalidArgument("it is ", dtype, " of rank ", rank, " on ", device, ", but its view is ",
                      DTypeFromDLPack(view.dtype).value_or(DType::kOpaque), " of rank ", view.ndim,
                      " on DLPack device type ", int{view.device.device_type}));
}

[[gnu::noinline]] absl::Status Plugin::Broken(const absl::Status& cause) const {
  return absl::InternalError(
      Cat("plugin ", type().name(), " described a tensor wrongly: ", cause.message()));
}

[[gnu::noinline]] absl::Status Plugin::WaitFor(Device device) const {
  const TraceSpan span(TraceCategory::kWait, "wait for a hidden stream");
  const BlockingScope blocking;
  absl::Status fenced = host_.devices->Run(
      device, [&] { return Call(&gw_plugin::fence, ToDLDevice(device), nullptr); });
  if (!fenced.ok()) host_.devices->gpu()->WaitForDevice(device).IgnoreError();
  return fenced;
}

absl::StatusOr<Ref<Event>> Plugin::FenceInto(Stream& stream) const {
  return stream.Submit(
      {}, [&] { return Call(&gw_plugin::fence, ToDLDevice(stream.device()), stream.native()); });
}

}  // namespace gangway::internal
