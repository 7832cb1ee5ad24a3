// What plugin_abi.h requires of a plugin, checked with no Runtime in between.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <set>
#include <thread>

#include "tests/bridge/conformance/subject.h"

namespace gangway::test {
namespace {

// One reference to a legacy handle.
using Handle = std::shared_ptr<gw_handle>;

Handle Own(const Instance& instance, gw_handle* handle) {
  return {handle, [&instance](gw_handle* last) { instance.table.release(instance.legacy, last); }};
}

// Its owner counts its drops in `drops`, which must outlive it. It does not keep `tensor` alive.
gw_memory MemoryOf(const DenseTensor& tensor, std::atomic<int>& drops) {
  return {
      .struct_size = sizeof(gw_memory),
      .tensor = {.data = const_cast<void*>(tensor.buffer()->data()),
                 .device = {kDLCPU, 0},
                 .ndim = static_cast<int32_t>(tensor.shape().size()),
                 .dtype = *ToDLPack(tensor.dtype()),
                 .shape = const_cast<int64_t*>(tensor.shape().data()),
                 .strides = const_cast<int64_t*>(tensor.strides().data()),
                 .byte_offset = tensor.byte_offset()},
      .allocation_size = tensor.buffer()->size(),
      .flags = tensor.read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
      .owner = {&drops, [](void* count) { ++*static_cast<std::atomic<int>*>(count); }},
  };
}

Handle Wrap(const Instance& instance, const gw_memory& memory) {
  gw_handle* handle = nullptr;
  Ok(instance.Call(&gw_plugin::wrap, &memory, &handle));
  return Own(instance, handle);
}

gw_tensor_info Inspect(const Instance& instance, const Handle& handle,
                       absl::Span<int64_t> shape = {}) {
  gw_tensor_info info = {.struct_size = sizeof(info),
                         .shape_capacity = static_cast<int32_t>(shape.size()),
                         .shape = shape.data()};
  Ok(instance.Call(&gw_plugin::inspect, handle.get(), &info));
  return info;
}

// The view's owner is dropped with the result. Fails the test if the view leaves its allocation.
DenseHostTensor View(const Instance& instance, const Handle& handle) {
  std::vector<int64_t> shape(Inspect(instance, handle).rank);
  std::vector<int64_t> strides(shape.size());
  gw_memory memory = {.struct_size = sizeof(memory),
                      .tensor = {.shape = shape.data(), .strides = strides.data()}};
  Ok(instance.Call(&gw_plugin::view, handle.get(), &memory));
  REQUIRE(memory.tensor.device.device_type == kDLCPU);
  const MemoryInfo info = {.read_only = (memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0};
  Ref<Buffer> buffer =
      Ok(Buffer::Adopt(memory.tensor.data, memory.allocation_size,
                       std::shared_ptr<void>(memory.owner.context, memory.owner.drop), info));
  return Ok(DenseHostTensor::Create(std::move(buffer), DTypeFromDLPack(memory.tensor.dtype).value(),
                                    Ok(Layout::Strided(shape, strides)),
                                    memory.tensor.byte_offset));
}

struct FoundOp {
  const gw_op* op = nullptr;
  uint32_t flags = 0;
};

FoundOp Find(const Instance& instance, const char* name) {
  FoundOp found;
  Ok(instance.Call(&gw_plugin::find_op, name, &found.op, &found.flags));
  return found;
}

gw_value Argument(gw_handle* handle) {
  return {.kind = GW_VALUE_TENSOR, .as = {.tensor = {.handle = handle}}};
}

gw_call CallOf(const gw_op* op, absl::Span<const gw_value> args) {
  static constexpr std::array<const char*, 4> kPositional{};
  return {sizeof(gw_call), op, args.data(), kPositional.data(), args.size(), {kDLCPU, 0}};
}

struct ResultSink : gw_result_sink {
  ResultSink()
      : gw_result_sink{[](gw_result_sink* self, const gw_value* values, size_t count) {
          ++static_cast<ResultSink*>(self)->calls;
          static_cast<ResultSink*>(self)->results.assign(values, values + count);
        }} {}

  int calls = 0;
  std::vector<gw_value> results;
};

// Runs an op that has one result, a tensor.
Handle Execute(const Instance& instance, const char* name, absl::Span<const gw_value> args) {
  const gw_call call = CallOf(Find(instance, name).op, args);
  ResultSink sink;
  Ok(instance.Call(&gw_plugin::execute, &call, &sink));
  REQUIRE(sink.calls == 1);
  REQUIRE(sink.results.size() == 1);
  REQUIRE(sink.results[0].kind == GW_VALUE_TENSOR);
  return Own(instance, sink.results[0].as.tensor.handle);
}

struct BytesSink : gw_bytes_sink {
  BytesSink()
      : gw_bytes_sink{[](gw_bytes_sink* self, gw_bytes bytes) {
          static_cast<BytesSink*>(self)->strings.emplace_back(bytes.data, bytes.data + bytes.size);
        }} {}

  std::vector<std::string> strings;
};

struct Abi {
  std::atomic<int> drops = 0;
  const DenseHostTensor x = Iota({2, 3});
  const Instance instance;
  const gw_plugin& table = instance.table;
  const OpNames& ops = Subject::Get().ops;
};

TEST_CASE_METHOD(Abi, "the table has every function that its flags and devices call for") {
  CHECK(table.struct_size >= sizeof(gw_plugin));
  CHECK(table.abi_version == GW_PLUGIN_ABI_VERSION);
  CHECK((table.make_strings == nullptr) == (table.read_strings == nullptr));
  CHECK((table.capture_thread_state == nullptr) == (table.release_thread_state == nullptr));
  CHECK((ops.add_into == nullptr) == instance.Has(GW_LEGACY_IMMUTABLE));
  const bool has_gpu = std::ranges::any_of(instance.devices(), &Device::is_gpu);
  CHECK((!has_gpu || (table.place != nullptr && table.fence != nullptr)));
  CHECK((!instance.Has(GW_LEGACY_TAKES_STREAM) || table.follow != nullptr));
}

TEST_CASE_METHOD(Abi, "the runtime describes its dtypes, devices and alignment") {
  const gw_legacy_info& info = instance.info;
  CHECK(std::has_single_bit(info.alignment));
  CHECK(info.alignment <= 64);
  const std::vector<DType> dtypes = instance.dtypes();
  CHECK(std::set(dtypes.begin(), dtypes.end()).size() == dtypes.size());
  CHECK(std::ranges::count(dtypes, DType::kFloat32) == 1);
  CHECK(std::ranges::count(instance.devices(), Device::Cpu()) == 1);
  const std::set<std::string> names(info.device_names, info.device_names + info.num_devices);
  CHECK(names.size() == info.num_devices);
}

TEST_CASE_METHOD(Abi, "create refuses an unknown option, and names it") {
  const char* key = "no_such_option";
  const char* value = "1";
  const gw_create_args args = {sizeof(args), nullptr, nullptr, &key, &value, 1};
  gw_legacy* legacy = nullptr;
  gw_legacy_info info = {.struct_size = sizeof(info)};
  AbiError error;
  Fails(error.StatusOf(table.create(&args, &legacy, &info, &error)), {key});
  CHECK(legacy == nullptr);
}

TEST_CASE_METHOD(Abi, "wrap shares every dtype and layout that the runtime declares") {
  for (const DType dtype : instance.dtypes()) {
    for (const Placement& placement : PlacementsOf(dtype)) {
      CAPTURE(Name(dtype), placement.name);
      const auto source =
          Ok(DenseHostTensor::From(Place(placement, dtype, Pattern(dtype, {kRoom}), nullptr)));
      if (Obstacle(instance, source)) continue;
      drops = 0;
      {
        const Handle handle = Wrap(instance, MemoryOf(source, drops));
        std::vector<int64_t> shape(placement.shape.size());
        const gw_tensor_info info = Inspect(instance, handle, absl::MakeSpan(shape));
        CHECK(info.form == GW_FORM_DENSE);
        CHECK(info.flags == 0);
        CHECK(DTypeFromDLPack(info.dtype) == dtype);
        CHECK(info.device.device_type == kDLCPU);
        CHECK(std::cmp_equal(info.rank, shape.size()));
        CHECK(shape == placement.shape);

        const DenseHostTensor seen = View(instance, handle);
        CHECK(seen.shape() == source.shape());
        CHECK(BytesOf(seen) == BytesOf(source));
        CHECK(seen.read_only() == (placement.read_only || instance.Has(GW_LEGACY_IMMUTABLE)));
        if (source.num_elements() != 0) CHECK(seen.data() == source.data());
        if (source.num_elements() != 0) CHECK(drops == 0);
      }
      CHECK(drops == 1);
    }
  }
}

TEST_CASE_METHOD(Abi, "an empty tensor may have null data, and its owner is still dropped") {
  const DenseHostTensor empty = Iota({0, 3});
  gw_memory memory = MemoryOf(empty, drops);
  memory.tensor.data = nullptr;
  CHECK(View(instance, Wrap(instance, memory)).shape() == empty.shape());
  CHECK(drops == 1);
}

TEST_CASE_METHOD(Abi, "the owner is dropped once, after the last handle or view in any order") {
  std::array order = {0, 1, 2, 3};
  do {
    CAPTURE(order);
    drops = 0;
    std::array<std::shared_ptr<void>, 4> users;
    {
      const Handle handle = Wrap(instance, MemoryOf(x, drops));
      users = {handle, Own(instance, table.retain(instance.legacy, handle.get())),
               Execute(instance, ops.identity, {Argument(handle.get())}),
               std::make_shared<DenseHostTensor>(View(instance, handle))};
      REQUIRE(View(instance, std::static_pointer_cast<gw_handle>(users[2])).data() == x.data());
    }
    for (const int user : order) {
      CHECK(drops == 0);
      users[user] = nullptr;
    }
    CHECK(drops == 1);
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE_METHOD(Abi, "a wrap that fails says why and takes nothing") {
  static std::array<int64_t, 2> negative = {-2, 3};
  static std::array<int64_t, 2> huge = {int64_t{1} << 40, int64_t{1} << 40};
  using Damage = std::pair<const char*, void (*)(gw_memory&)>;
  const Damage damages[] = {
      {"an unknown dtype", [](gw_memory& m) { m.tensor.dtype.code = 200; }},
      {"a vector dtype", [](gw_memory& m) { m.tensor.dtype.lanes = 2; }},
      {"another kind of device", [](gw_memory& m) { m.tensor.device.device_type = kDLVulkan; }},
      {"a missing GPU", [](gw_memory& m) { m.tensor.device = {kDLCUDA, 99}; }},
      {"a negative rank", [](gw_memory& m) { m.tensor.ndim = -1; }},
      {"a negative size", [](gw_memory& m) { m.tensor.shape = negative.data(); }},
      {"a size that overflows", [](gw_memory& m) { m.tensor.shape = huge.data(); }},
      {"null data", [](gw_memory& m) { m.tensor.data = nullptr; }},
      {"too small an allocation", [](gw_memory& m) { --m.allocation_size; }},
      {"an offset past the allocation", [](gw_memory& m) { m.tensor.byte_offset = 64; }},
  };
  for (const auto& [name, damage] : damages) {
    INFO(name);
    gw_memory memory = MemoryOf(x, drops);
    damage(memory);
    gw_handle* handle = nullptr;
    CHECK_FALSE(instance.Call(&gw_plugin::wrap, &memory, &handle).ok());
    CHECK(handle == nullptr);
    CHECK(drops == 0);
  }
}

TEST_CASE_METHOD(Abi, "inspect gives the rank but no shape when there is no room for it") {
  std::array<int64_t, 2> room = {-1, -1};
  CHECK(Inspect(instance, Wrap(instance, MemoryOf(x, drops)), {room.data(), 1}).rank == 2);
  CHECK(room[1] == -1);
}

TEST_CASE_METHOD(Abi, "a view of a result keeps its memory after the handle is released") {
  const Handle input = Wrap(instance, MemoryOf(x, drops));
  const std::array args = {Argument(input.get()), Argument(input.get())};
  const DenseHostTensor sum = View(instance, Execute(instance, ops.add, args));
  CHECK(View(instance, Execute(instance, ops.add, args)).data() != sum.data());
  CHECK(Ok(sum.ToVector<float>()) == Floats{0, 2, 4, 6, 8, 10});
  CHECK(Ok(x.ToVector<float>()) == Floats{0, 1, 2, 3, 4, 5});
}

TEST_CASE_METHOD(Abi, "an op that fails says why, returns nothing and keeps nothing") {
  const DenseHostTensor other = Iota({5});
  {
    const Handle a = Wrap(instance, MemoryOf(x, drops));
    const Handle b = Wrap(instance, MemoryOf(other, drops));
    const gw_value text = {.kind = GW_VALUE_STRING, .as = {.string = {"a", 1}}};
    const std::vector<gw_value> calls[] = {
        {},
        {Argument(a.get())},
        {Argument(a.get()), Argument(b.get())},
        {Argument(a.get()), text},
        {Argument(a.get()), {.kind = GW_VALUE_NONE}},
        {Argument(a.get()), {.kind = 1000}},
        {Argument(a.get()), Argument(a.get()), Argument(a.get()), Argument(a.get())},
    };
    for (const std::vector<gw_value>& args : calls) {
      CAPTURE(&args - calls);
      const gw_call call = CallOf(Find(instance, ops.add).op, args);
      ResultSink sink;
      CHECK_FALSE(instance.Call(&gw_plugin::execute, &call, &sink).ok());
      CHECK(sink.calls == 0);
    }
    CHECK(drops == 0);
  }
  CHECK(drops == 2);
}

TEST_CASE_METHOD(Abi, "ops are listed and found by their full names") {
  BytesSink listed;
  table.list_ops(instance.legacy, &listed);
  CHECK(std::ranges::count(listed.strings, ops.add) == 1);
  CHECK(std::ranges::all_of(listed.strings,
                            [&](const auto& name) { return name.starts_with(table.op_prefix); }));
  const auto is_missing = [&](const std::string& name) {
    FoundOp found;
    AbiError error;  // It may refuse an op that it lists, with another code.
    return table.find_op(instance.legacy, name.c_str(), &found.op, &found.flags, &error) ==
           GW_NOT_FOUND;
  };
  std::erase_if(listed.strings, std::not_fn(is_missing));
  CAPTURE(listed.strings);
  CHECK(listed.strings.empty());
  CHECK(Find(instance, ops.add).flags == 0);
  CHECK(Find(instance, ops.stateful).flags == GW_OP_STATEFUL);

  const std::string prefix = table.op_prefix;
  for (const std::string& name : {prefix + "NoSuchOp", prefix, std::string(), std::string("x")}) {
    CAPTURE(name);
    FoundOp found;
    CHECK(absl::IsNotFound(
        instance.Call(&gw_plugin::find_op, name.c_str(), &found.op, &found.flags)));
  }
}

TEST_CASE_METHOD(Abi, "a mutable runtime declares its writes and aliases, an immutable one none") {
  const Handle base = Wrap(instance, MemoryOf(x, drops));
  const std::array args = {Argument(base.get()), Argument(base.get())};
  const uintptr_t id = Inspect(instance, base).storage_id;
  REQUIRE((id == 0) == instance.Has(GW_LEGACY_IMMUTABLE));
  if (id == 0) return;
  CHECK(Find(instance, ops.transposed).flags == GW_OP_VIEW);
  CHECK(Inspect(instance, Execute(instance, ops.transposed, {args[0]})).storage_id == id);
  CHECK(Inspect(instance, Execute(instance, ops.add, args)).storage_id != id);

  const FoundOp writer = Find(instance, ops.add_into);
  CHECK(writer.flags == GW_OP_WRITES);
  const std::array unknown = {Argument(nullptr), Argument(nullptr)};
  const gw_call call = CallOf(writer.op, unknown);
  std::array<uint8_t, 2> flags{};
  Ok(instance.Call(&gw_plugin::effects, &call, flags.data()));
  CHECK(flags == std::array<uint8_t, 2>{GW_ARG_WRITTEN, 0});
  CHECK(Inspect(instance, Execute(instance, ops.add_into, args)).storage_id == id);
  CHECK(Ok(x.ToVector<float>()) == Floats{0, 2, 4, 6, 8, 10});
}

TEST_CASE_METHOD(Abi, "memory that was wrapped as read-only is never written") {
  gw_memory memory = MemoryOf(x, drops);
  if (instance.Has(GW_LEGACY_READ_ONLY)) memory.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  const bool try_writing = memory.flags != 0 && ops.add_into != nullptr;
  const Handle handle = Wrap(instance, memory);
  const std::array args = {Argument(handle.get()), Argument(handle.get())};
  const gw_call call = CallOf(Find(instance, try_writing ? ops.add_into : ops.add).op, args);
  ResultSink sink;
  // It may refuse, or write a private copy.
  if (instance.Call(&gw_plugin::execute, &call, &sink).ok()) {
    const Handle result = Own(instance, sink.results.at(0).as.tensor.handle);
    CHECK(Ok(View(instance, result).ToVector<float>()) == Floats{0, 2, 4, 6, 8, 10});
  }
  CHECK(Ok(x.ToVector<float>()) == Floats{0, 1, 2, 3, 4, 5});
}

TEST_CASE_METHOD(Abi, "strings keep their bytes and have no dense form, if there are strings") {
  REQUIRE((table.make_strings == nullptr) == (table.read_strings == nullptr));
  if (table.make_strings == nullptr) return;
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{2, 3}, {}, {0, 3}}) {
    CAPTURE(shape);
    std::vector<std::string> strings = AwkwardStrings();
    strings.resize(Ok(Layout::Compact(shape)).num_elements());
    std::vector<gw_bytes> bytes;
    bytes.reserve(strings.size());
    for (const std::string& string : strings) bytes.push_back({string.data(), string.size()});
    gw_handle* made = nullptr;
    Ok(instance.Call(&gw_plugin::make_strings, shape.data(), static_cast<int32_t>(shape.size()),
                     bytes.data(), &made));
    const Handle handle = Own(instance, made);
    CHECK(Inspect(instance, handle).form == GW_FORM_STRINGS);
    BytesSink read;
    Ok(instance.Call(&gw_plugin::read_strings, made, &read));
    CHECK(read.strings == strings);

    std::array<int64_t, 4> room{};
    gw_memory memory = {sizeof(memory), {.shape = room.data(), .strides = &room[2]}};
    CHECK_FALSE(instance.Call(&gw_plugin::view, made, &memory).ok());
    CHECK(memory.owner.drop == nullptr);
  }
  BytesSink read;
  const Handle dense = Wrap(instance, MemoryOf(x, drops));
  CHECK_FALSE(instance.Call(&gw_plugin::read_strings, dense.get(), &read).ok());
}

TEST_CASE_METHOD(Abi, "threads share an op, a handle and a captured thread state") {
  constexpr int kThreads = 4;
  constexpr int kRounds = 100;
  const Floats expected = {0, 2, 4, 6, 8, 10};
  const gw_memory memory = MemoryOf(x, drops);
  const Handle shared = Wrap(instance, memory);
  gw_legacy* legacy = instance.legacy;
  gw_thread_state* state =
      table.capture_thread_state != nullptr ? table.capture_thread_state(legacy) : nullptr;
  std::atomic<int> right = 0;
  const auto round = [&] {
    AbiError error;
    FoundOp add;
    gw_handle* wrapped = nullptr;
    if (table.find_op(legacy, ops.add, &add.op, &add.flags, &error) != GW_OK) return;
    if (table.wrap(legacy, &memory, &wrapped, &error) != GW_OK) return;
    const Handle a = Own(instance, wrapped);
    const Handle b = Own(instance, table.retain(legacy, shared.get()));
    const std::array args = {Argument(a.get()), Argument(b.get())};
    gw_call call = CallOf(add.op, args);
    call.thread_state = state;
    ResultSink sink;
    if (table.execute(legacy, &call, &sink, &error) != GW_OK) return;
    const Handle sum = Own(instance, sink.results[0].as.tensor.handle);
    for (gw_handle* handle : {sum.get(), shared.get()}) {
      std::array<int64_t, 4> room{};
      gw_memory seen = {sizeof(seen), {.shape = room.data(), .strides = &room[2]}};
      if (table.view(legacy, handle, &seen, &error) != GW_OK) return;
      const char* data = static_cast<char*>(seen.tensor.data) + seen.tensor.byte_offset;
      const void* wanted = handle == sum.get() ? expected.data() : x.data();
      if (std::memcmp(data, wanted, x.size_bytes()) == 0) ++right;
      seen.owner.drop(seen.owner.context);
    }
  };
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < kRounds; ++i) round();
    });
  }
  threads.clear();
  if (state != nullptr) table.release_thread_state(legacy, state);
  CHECK(right == 2 * kThreads * kRounds);
  CHECK(drops == kThreads * kRounds);
}

}  // namespace
}  // namespace gangway::test
