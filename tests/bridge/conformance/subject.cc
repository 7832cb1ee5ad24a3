#include "tests/bridge/conformance/subject.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

namespace gangway::test {
namespace {

// A new plugin adds its row here.
constexpr OpNames kOpNames[] = {
    {"reference", "ref.Identity", "ref.Add", "ref.Counter", "ref.AddInPlace", "ref.Transpose"},
    {"tensorflow", "tf.Identity", "tf.AddV2", "tf.RandomUniform", nullptr, nullptr},
    {"torch", "aten::alias", "aten::add.Tensor", "aten::rand", "aten::add_.Tensor", "aten::t"},
};

Subject LoadSubject() {
  const char* path = std::getenv("GANGWAY_CONFORMANCE_PLUGIN");
  if (path == nullptr) FAIL("set GANGWAY_CONFORMANCE_PLUGIN to the path of a plugin's library");
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) FAIL(dlerror());
  auto* entry = reinterpret_cast<decltype(&gw_get_plugin)>(dlsym(library, "gw_get_plugin"));
  REQUIRE(entry != nullptr);
  const gw_plugin& table = *entry();
  const OpNames* ops = std::ranges::find(kOpNames, table.name, &OpNames::plugin);
  if (ops == std::end(kOpNames)) FAIL("add a row for " << table.name << " to kOpNames");

  Subject subject = {path, table, *ops};
  if (std::getenv("GANGWAY_CUDA_DRIVER") == nullptr) return subject;
  subject.gpu = Ok(Gpu::Open());
  std::string driver = subject.gpu->driver();
  if (driver == "real") driver = "libcuda.so.1";
  if (driver == "simulated") driver = "libgangway_simulator.so";
  subject.driver = dlopen(driver.c_str(), RTLD_NOW | RTLD_NOLOAD);
  REQUIRE(subject.driver != nullptr);
  return subject;
}

}  // namespace

const Subject& Subject::Get() {
  static const Subject subject = LoadSubject();
  return subject;
}

AbiError::AbiError()
    : gw_error{
          [](gw_error* self, const char* text) { static_cast<AbiError*>(self)->message = text; }} {}

absl::Status AbiError::StatusOf(gw_code code) const {
  if (code == GW_OK) return absl::OkStatus();
  CHECK_FALSE(message.empty());
  return {static_cast<absl::StatusCode>(code), message};
}

Instance::Instance() {
  void* driver = Subject::Get().driver;
  const gw_create_args args = {
      .struct_size = sizeof(args),
      .cuda_get_proc_address = driver != nullptr ? dlsym(driver, "cuGetProcAddress_v2") : nullptr,
  };
  AbiError error;
  Ok(error.StatusOf(table.create(&args, &legacy, &info, &error)));
}

std::vector<DType> Instance::dtypes() const {
  std::vector<DType> known;
  for (const DLDataType dtype : absl::MakeSpan(info.dtypes, info.num_dtypes)) {
    REQUIRE(DTypeFromDLPack(dtype).has_value());
    known.push_back(*DTypeFromDLPack(dtype));
  }
  return known;
}

std::vector<Device> Instance::devices() const {
  std::vector<Device> distinct;
  for (const DLDevice place : absl::MakeSpan(info.devices, info.num_devices)) {
    const Device device = place.device_type == kDLCPU ? Device() : Device::Gpu(place.device_id);
    if (std::ranges::count(distinct, device) == 0) distinct.push_back(device);
  }
  return distinct;
}

std::vector<Placement> PlacementsOf(DType dtype) {
  std::vector<Placement> placements = {
      {"compact", {2, 4}, {4, 1}},
      {"rank 0", {}, {}},
      {"empty", {0, 3}, {3, 1}},
      {"empty, with strides that mean nothing", {3, 0}, {-7, 5}},
      {"size-1 dimensions, with strides that mean nothing", {1, 8, 1}, {77, 1, -3}},
      {"rank 7", {2, 1, 2, 1, 2, 1, 2}, {8, 8, 4, 4, 2, 2, 1}},
      {.name = "read-only", .shape = {8}, .strides = {1}, .read_only = true},
      {.name = "one byte in", .shape = {8}, .strides = {1}, .extra_bytes = 1},
  };
  if (BitWidth(dtype) < 8) return placements;
  placements.insert(placements.end(), {
                                          {"64 elements in", {8}, {1}, 64},
                                          {"one element in", {8}, {1}, 1},
                                          {"transposed", {3, 2}, {1, 3}},
                                          {"with gaps", {2, 3}, {16, 2}},
                                          {"broadcast", {3, 4}, {0, 1}},
                                          {"reversed", {2, 3}, {3, -1}, 64},
                                      });
  return placements;
}

DenseTensor Place(const Placement& placement, DType dtype, const DenseTensor& memory,
                  const std::shared_ptr<void>& owner) {
  const MemoryInfo info = {memory.device(), memory.buffer()->memory_kind(), placement.read_only};
  Ref<Buffer> buffer = Ok(Buffer::Adopt(const_cast<void*>(memory.data()), memory.size_bytes(),
                                        std::pair(owner, memory), info));
  return Ok(DenseTensor::Create(
      std::move(buffer), dtype, Ok(Layout::Strided(placement.shape, placement.strides)),
      placement.extra_bytes + placement.first_element * BitWidth(dtype) / 8));
}

std::optional<CopyReason> Obstacle(const Instance& instance, const DenseTensor& tensor) {
  const bool strided = instance.Has(GW_LEGACY_STRIDED | GW_LEGACY_NEGATIVE_STRIDES);
  if (!strided && !tensor.layout().is_compact()) return CopyReason::kStrided;
  if (!instance.Has(GW_LEGACY_NEGATIVE_STRIDES) && tensor.layout().has_negative_stride()) {
    return CopyReason::kNegativeStrides;
  }
  const size_t alignment = std::max<size_t>(instance.info.alignment, BitWidth(tensor.dtype()) / 8);
  if (reinterpret_cast<uintptr_t>(tensor.data()) % alignment != 0) return CopyReason::kMisaligned;
  if (!instance.Has(GW_LEGACY_READ_ONLY) && tensor.read_only()) return CopyReason::kReadOnly;
  return std::nullopt;
}

std::vector<std::string> AwkwardStrings() {
  return {"", "plain", std::string("a\0b", 3), "\xff\xfe", std::string(1000, 'x'), " "};
}

}  // namespace gangway::test
