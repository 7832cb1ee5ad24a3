// Plugins that cannot be loaded, or that are wrong about a tensor.
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <functional>

#include "tests/faults/tables.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

const gw_plugin& Reference() {
  static const gw_plugin& table = TableOf("reference");
  return table;
}

// The runtime is none the worse for having refused a plugin.
void CheckStillLoads(Runtime& runtime) {
  Ok(runtime.LoadPlugin("reference"));
  CHECK(Read(runtime, runtime.Execute("ref.Add", {Iota({2}), Iota({2})})[0]) == Floats{0, 2});
}

TEST_CASE("a plugin that is missing, or is no plugin, is refused with the cause") {
  const auto runtime = MakeRuntime({});
  Fails(runtime->LoadPlugin("/nowhere/libgangway_x.so"),
        {"/nowhere/libgangway_x.so", "No such file"});
  Fails(runtime->LoadPlugin(Built("build.ninja")), {"build.ninja", "invalid ELF header"});
  Fails(runtime->LoadPlugin(Built("gangway/libgangway_simulator.so")),
        {"does not export gw_get_plugin"});
  Fails(LoadTable(*runtime, nullptr), {"gw_get_plugin returned null"});
  CheckStillLoads(*runtime);
}

TEST_CASE("a plugin whose file is cut short is refused") {
  const std::string cut = Built("tests/faults/cut_short.so");
  std::filesystem::copy_file(Built("gangway/libgangway_reference.so"), cut,
                             std::filesystem::copy_options::overwrite_existing);
  std::filesystem::resize_file(cut, 8192);
  const auto runtime = MakeRuntime({});
  Fails(runtime->LoadPlugin(cut), {"cut_short.so is cut short"});
  std::filesystem::remove(cut);
  CheckStillLoads(*runtime);
}

TEST_CASE("a table from a newer ABI, or short of functions, is refused with the cause") {
  const std::pair<std::function<void(gw_plugin&)>, const char*> cases[] = {
      {[](gw_plugin& t) { ++t.abi_version; }, "ABI version 2, and this Gangway has 1"},
      {[](gw_plugin& t) { t.struct_size = 0; }, "struct_size is 0"},
      {[](gw_plugin& t) { t.struct_size = offsetof(gw_plugin, execute); }, "lacks execute."},
      {[](gw_plugin& t) { t.struct_size = offsetof(gw_plugin, execute) + 4; }, "lacks execute."},
      {[](gw_plugin& t) { t.name = "", t.op_prefix = nullptr; }, "lacks name, op_prefix."},
      {[](gw_plugin& t) { t.create = nullptr, t.destroy = nullptr; }, "lacks create, destroy."},
      {[](gw_plugin& t) { t.wrap = nullptr, t.inspect = nullptr; }, "lacks wrap, inspect."},
      {[](gw_plugin& t) { t.view = nullptr, t.retain = nullptr; }, "lacks view, retain."},
      {[](gw_plugin& t) { t.release = nullptr, t.find_op = nullptr; }, "lacks release, find_op."},
      {[](gw_plugin& t) { t.list_ops = nullptr; }, "lacks list_ops."},
      {[](gw_plugin& t) { t.read_strings = nullptr; }, "lacks read_strings."},
      {[](gw_plugin& t) { t.name = "dense_host"; }, "already a tensor type dense_host"},
  };
  const auto runtime = MakeRuntime({});
  for (const auto& [change, cause] : cases) {
    gw_plugin table = Reference();
    change(table);
    Fails(LoadTable(*runtime, &table), {"cannot load plugin", cause});
  }
  CheckStillLoads(*runtime);
}

TEST_CASE("a table that has grown, or has yet to, loads") {
  struct {
    gw_plugin table = Reference();
    const char* later[4] = {"a", "b", "c", "d"};
  } grown;
  for (const size_t size : {sizeof(grown), offsetof(gw_plugin, capture_thread_state)}) {
    grown.table.struct_size = size;
    const auto runtime = MakeRuntime({});
    Ok(LoadTable(*runtime, &grown.table));
    CHECK(Read(*runtime, runtime->Execute("ref.Add", {Iota({2}), Iota({2})})[0]) == Floats{0, 2});
  }
}

// What the reference plugin's answers are changed by.
struct Lies {
  std::function<void(gw_legacy_info&)> create;
  std::function<void(gw_tensor_info&)> inspect;
  std::function<void(gw_memory&)> view;
};
Lies lies;

gw_plugin LyingTable() {
  gw_plugin table = Reference();
  table.create = [](const gw_create_args* args, gw_legacy** legacy, gw_legacy_info* info,
                    gw_error* error) {
    const gw_code code = Reference().create(args, legacy, info, error);
    if (lies.create) lies.create(*info);
    return code;
  };
  table.inspect = [](gw_legacy* legacy, gw_handle* handle, gw_tensor_info* info, gw_error* error) {
    const gw_code code = Reference().inspect(legacy, handle, info, error);
    if (lies.inspect) lies.inspect(*info);
    return code;
  };
  table.view = [](gw_legacy* legacy, gw_handle* handle, gw_memory* memory, gw_error* error) {
    const gw_code code = Reference().view(legacy, handle, memory, error);
    if (lies.view) lies.view(*memory);
    return code;
  };
  return table;
}

TEST_CASE("a plugin that describes itself wrongly is refused with the cause, and destroyed") {
  static constexpr const char* kNoName = nullptr;
  static constexpr DLDevice kMetal = {kDLMetal, 0};
  const std::pair<std::function<void(gw_legacy_info&)>, const char*> cases[] = {
      {[](gw_legacy_info& i) { i.alignment = 0; }, "alignment of 0"},
      {[](gw_legacy_info& i) { i.alignment = 128; }, "alignment of 128"},
      {[](gw_legacy_info& i) { i.dtypes = nullptr; }, "null dtypes"},
      {[](gw_legacy_info& i) { i.devices = nullptr; }, "lists no device"},
      {[](gw_legacy_info& i) { i.num_devices = 0; }, "lists no device"},
      {[](gw_legacy_info& i) { i.devices = &kMetal; }, "device type 8"},
      {[](gw_legacy_info& i) { i.device_names = nullptr; }, "device with no name"},
      {[](gw_legacy_info& i) { i.device_names = &kNoName; }, "device with no name"},
      {[](gw_legacy_info& i) { i.max_rank = -1; }, "max_rank of -1"},
  };
  const auto runtime = MakeRuntime({});
  for (const auto& [lie, cause] : cases) {
    Faults faults;
    const gw_plugin table = FaultyTable(LyingTable(), faults);
    lies = {.create = lie};
    Fails(LoadTable(*runtime, &table), {"cannot load plugin", cause});
    CHECK_THAT(faults.Imbalance(), Catch::Matchers::Equals(""));
  }
  CheckStillLoads(*runtime);
}

TEST_CASE("a tensor that a plugin is wrong about is refused with the cause, and released") {
  const std::pair<Lies, const char*> cases[] = {
      {{.inspect = [](gw_tensor_info& i) { i.rank = -1; }}, "rank is -1"},
      {{.inspect = [](gw_tensor_info& i) { i.rank = INT32_MAX; }}, "rank is 2147483647"},
      {{.inspect = [](gw_tensor_info& i) { i.shape[0] = -2; }}, "shape is [-2,3]"},
      {{.inspect = [](gw_tensor_info& i) { i.shape[0] = 20; }}, "has shape [2,3]"},
      {{.inspect = [](gw_tensor_info& i) { i.shape[0] = 0; }}, "has shape [2,3]"},
      {{.inspect = [](gw_tensor_info& i) { i.dtype.bits = 16; }}, "view is float32"},
      {{.view = [](gw_memory& m) { --m.allocation_size; }}, "allocation of 23 bytes"},
      {{.view = [](gw_memory& m) { m.allocation_size = SIZE_MAX; }}, "allocation of 1844"},
      {{.view = [](gw_memory& m) { m.tensor.byte_offset = 4; }}, "allocation of 24 bytes"},
      {{.view = [](gw_memory& m) { m.tensor.strides[0] = 4; }}, "allocation of 24 bytes"},
      {{.view = [](gw_memory& m) { m.tensor.strides[0] = -3; }}, "allocation of 24 bytes"},
      {{.view = [](gw_memory& m) { m.tensor.strides[1] = INT64_MAX; }}, "64 bits"},
      {{.view = [](gw_memory& m) { m.tensor.shape[1] = 2; }}, "has shape [2,2]"},
      {{.view = [](gw_memory& m) { m.tensor.data = nullptr; }}, "null data"},
      {{.view = [](gw_memory& m) { m.tensor.ndim = 1; }}, "of rank 1"},
      {{.view = [](gw_memory& m) { m.tensor.dtype.bits = 64; }}, "view is float64"},
      {{.view = [](gw_memory& m) { m.tensor.device.device_type = kDLCUDA; }}, "device type 2"},
  };
  for (const auto& [lie, cause] : cases) {
    Faults faults;
    lies = {};
    {
      const auto runtime = MakeRuntime({});
      const gw_plugin table = FaultyTable(LyingTable(), faults);
      Ok(LoadTable(*runtime, &table));
      const TensorHandle x = Ok(runtime->Get(Iota({2, 3}), "reference"));
      lies = lie;
      const auto check = [&](const absl::StatusOr<Values>& sum) {
        Fails(sum.ok() ? runtime->Get<DenseHostTensor>(*sum->front().As<TensorHandle>()).status()
                       : sum.status(),
              {"plugin reference described a tensor wrongly", cause});
      };
      check(runtime->Execute("ref.Add", {x, x}).Await());
      check(runtime->ExecuteSync("ref.Add", {x, x}));
    }
    CHECK_THAT(faults.Imbalance(), Catch::Matchers::Equals(""));
  }
}

TEST_CASE("a plugin that gives no handle, or the wrong number of strings, is refused") {
  gw_plugin table = Reference();
  table.wrap = [](gw_legacy*, const gw_memory* memory, gw_handle**, gw_error*) -> gw_code {
    memory->owner.drop(memory->owner.context);
    return GW_OK;
  };
  table.read_strings = [](gw_legacy*, gw_handle*, gw_bytes_sink*, gw_error*) -> gw_code {
    return GW_OK;
  };
  table.create = LyingTable().create;
  for (const uint32_t flags : {0U, uint32_t{GW_LEGACY_IMMUTABLE}}) {
    lies = {.create = [flags](gw_legacy_info& info) { info.flags |= flags; }};
    const auto runtime = MakeRuntime({});
    Ok(LoadTable(*runtime, &table));
    Fails(runtime->ExecuteSync("ref.Add", {Iota({2}), Iota({2})}),
          {"plugin reference", "handle is null"});
    const TensorHandle strings =
        runtime->Convert(StringHostTensor::Create({1}, {"a"}), "reference");
    Fails(runtime->Get<StringHostTensor>(strings), {"plugin reference", "holds 1 strings, but 0"});
  }
}

}  // namespace
}  // namespace gangway::test
