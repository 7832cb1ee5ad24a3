// What plugin_abi.h requires of a plugin, checked with no Runtime in between.
#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <set>
#include <thread>

#include "direct.h"

namespace gangway::testing {
namespace {

// An instance, and a matrix to lend it.
struct WithMatrix : Drops, Direct {
  explicit WithMatrix(const Subject& subject) : Direct(subject) { subject.NeedFloats(); }

  Handle Lend() { return Wrap(MemoryOf(x, *this)); }

  const DenseHostTensor x = Counting({2, 3});
  const Floats values = {0, 1, 2, 3, 4, 5};
  const Floats doubled = {0, 2, 4, 6, 8, 10};
};

// ---- The runtime --------------------------------------------------------------------------------

void DescribesItself(const Subject& subject, Device /*host*/) {
  const Direct plugin(subject);
  const gw_plugin& table = plugin.instance->table;
  const gw_legacy_info& info = plugin.instance->info;
  Expect((table.make_strings == nullptr) == (table.read_strings == nullptr),
         "it has only one of make_strings and read_strings");
  Expect((table.capture_thread_state == nullptr) == (table.release_thread_state == nullptr),
         "it has only one of capture_thread_state and release_thread_state");
  Expect(!subject.Has(GW_LEGACY_TAKES_STREAM) || table.follow != nullptr,
         "it declares GW_LEGACY_TAKES_STREAM, and has no follow");
  Expect(info.num_dtypes != 0, "it declares no dtype");
  Expect(subject.dtypes.size() == info.num_dtypes, "it declares a dtype that DLPack lacks");
  Expect(std::set(subject.dtypes.begin(), subject.dtypes.end()).size() == info.num_dtypes,
         "it declares a dtype twice");
  const auto devices = absl::MakeSpan(info.devices, info.num_devices);
  Expect(std::ranges::count(devices, Device::Cpu(), DeviceOf) != 0, "it does not declare the host");
  const std::set<std::string> names(info.device_names, info.device_names + info.num_devices);
  Expect(names.size() == info.num_devices, "two of its devices have one name");
}

void RefusesUnknownOption(const Subject& subject, Device /*host*/) {
  PluginLibrary library = subject.library;
  library.settings["no_such_option"] = "1";
  ExpectError(Instance::Create(library).status(), "create with an unknown option",
              {"no_such_option"});
}

void InstancesAreIndependent(const Subject& subject, Device /*host*/) {
  auto first = std::make_unique<Direct>(subject);
  WithMatrix second(subject);
  const Handle handle = second.Lend();
  first = nullptr;
  second.ExpectNone("when another instance was destroyed");
  ExpectFloats(second.View(handle), second.values, "a tensor of the surviving instance");
}

// ---- Tensors ------------------------------------------------------------------------------------

void ExpectShares(const Subject& subject, const Direct& plugin, const DenseHostTensor& source) {
  Drops drops;
  {
    const Handle handle = plugin.Wrap(MemoryOf(source, drops));
    std::vector<int64_t> shape(source.shape().size());
    const gw_tensor_info info = plugin.Inspect(handle, absl::MakeSpan(shape));
    Expect(info.form == GW_FORM_DENSE, "inspect gave the form ", info.form);
    const uint32_t strided = source.layout().is_compact() ? 0U : uint32_t{GW_TENSOR_STRIDED};
    Expect((info.flags & ~(GW_TENSOR_UNALIASED | strided)) == 0, "inspect gave the flags ",
           info.flags);
    Expect(DTypeFromDLPack(info.dtype) == source.dtype(), "inspect gave another dtype");
    Expect(info.device.device_type == kDLCPU, "inspect puts a host tensor on another device");
    Expect(std::cmp_equal(info.rank, shape.size()) && shape == source.shape(),
           "inspect gave the rank ", info.rank, " and the shape ", ToString(shape), ", not ",
           ToString(source.shape()));

    const DenseHostTensor seen = plugin.View(handle);
    if (source.num_elements() != 0) {
      Expect(seen.data() == source.data(),
             "view shows other memory than wrap was given. Neither may copy: declare what the "
             "runtime needs in gw_legacy_info, and Gangway copies when it must.");
      drops.ExpectNone("while a handle was alive");
    }
    ExpectSame(seen, source, "the view");
    Expect(subject.Has(GW_LEGACY_IMMUTABLE) || seen.read_only() == source.read_only(),
           "view does not keep the read-only flag that wrap was given");
  }
  drops.ExpectAll();
}

void WrapShares(const Subject& subject, Device /*host*/) {
  subject.NeedDTypes();
  const Direct plugin(subject);
  for (const DType dtype : subject.dtypes) {
    const DenseHostTensor memory = Noise(dtype);
    for (const Sample& sample : SamplesOf(subject, dtype)) {
      const Subtask subtask(dtype, ToString(sample.shape), ", ", Describe(sample.arrangement));
      const DenseHostTensor source = PlaceOnHost(sample, memory);
      if (!subject.Obstacle(source)) ExpectShares(subject, plugin, source);
    }
  }
}

void EmptyMayBeNull(const Subject& subject, Device /*host*/) {
  WithMatrix plugin(subject);
  const DenseHostTensor empty = Counting({0, 3});
  gw_memory memory = MemoryOf(empty, plugin);
  memory.tensor.data = nullptr;
  ExpectSame(plugin.View(plugin.Wrap(memory)), empty, "the view");
  plugin.ExpectAll();
}

// Lets go of the users of one wrapped tensor in every order. `other` makes a handle from its
// handle.
void ExpectDropAfterLast(WithMatrix& plugin, std::string_view other_name,
                         absl::FunctionRef<Handle(const Handle&)> other) {
  const std::array<std::string_view, 3> names = {"the handle from wrap", other_name, "a view"};
  std::array order = {0, 1, 2};
  do {
    Drops drops;
    std::array<std::shared_ptr<void>, 3> users;
    {
      const Handle handle = plugin.Wrap(MemoryOf(plugin.x, drops));
      const Handle second = other(handle);
      Expect(plugin.View(second).data() == plugin.x.data(), other_name, " has other memory");
      users = {handle, second, std::make_shared<DenseHostTensor>(plugin.View(handle))};
    }
    for (const int user : order) {
      drops.ExpectNone(internal::Cat("while ", names[order.back()], " was alive"));
      users[user] = nullptr;
    }
    drops.ExpectAll();
  } while (std::ranges::next_permutation(order).found);
}

void DropsAfterLastUser(const Subject& subject, Device /*host*/) {
  WithMatrix plugin(subject);
  ExpectDropAfterLast(plugin, "the handle from retain",
                      [&](const Handle& handle) { return plugin.Retain(handle); });
}

void FailedWrapTakesNothing(const Subject& subject, Device /*host*/) {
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
  WithMatrix plugin(subject);
  for (const auto& [name, damage] : damages) {
    const Subtask subtask(name);
    gw_memory memory = MemoryOf(plugin.x, plugin);
    damage(memory);
    gw_handle* handle = nullptr;
    ExpectError(plugin.Call("wrap", &gw_plugin::wrap, &memory, &handle), "wrap");
    Expect(handle == nullptr, "wrap failed, and gave a handle too");
    plugin.ExpectNone("by a wrap that failed");
  }
  const Subtask subtask("nothing wrong");
  ExpectFloats(plugin.View(plugin.Lend()), plugin.values, "the view");
}

void InspectKeepsToItsRoom(const Subject& subject, Device /*host*/) {
  WithMatrix plugin(subject);
  std::array<int64_t, 2> room = {-1, -1};
  const int32_t rank = plugin.Inspect(plugin.Lend(), {room.data(), 1}).rank;
  Expect(rank == 2, "inspect gave the rank ", rank, ", not 2");
  Expect(room[1] == -1, "inspect wrote past shape_capacity");
}

void AcceptsGrownStructs(const Subject& subject, Device /*host*/) {
  WithMatrix plugin(subject);
  struct {
    gw_memory known;
    std::array<char, 32> added;
  } memory = {MemoryOf(plugin.x, plugin)};
  memory.known.struct_size = sizeof(memory);
  const Handle handle = plugin.Wrap(memory.known);
  struct {
    gw_tensor_info known;
    std::array<char, 32> added;
  } info = {{.struct_size = sizeof(info)}};
  Ok(plugin.Call("inspect", &gw_plugin::inspect, handle.get(), &info.known));
  Expect(info.known.rank == 2, "inspect gave the rank ", info.known.rank, ", not 2");
  Expect(info.added == decltype(info.added){}, "inspect wrote fields that it does not know");
}

void StringsKeepTheirBytes(const Subject& subject, Device /*host*/) {
  subject.NeedStrings();
  WithMatrix plugin(subject);
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{2, 3}, {}, {0, 3}}) {
    const Subtask subtask("shape ", ToString(shape));
    std::vector<std::string> strings = AwkwardStrings();
    strings.resize(Ok(Layout::Compact(shape)).num_elements());
    std::vector<gw_bytes> bytes;
    bytes.reserve(strings.size());
    for (const std::string& string : strings) bytes.push_back({string.data(), string.size()});
    gw_handle* made = nullptr;
    Ok(plugin.Call("make_strings", &gw_plugin::make_strings, shape.data(),
                   static_cast<int32_t>(shape.size()), bytes.data(), &made));
    const Handle handle = plugin.Own(made);
    Expect(plugin.Inspect(handle).form == GW_FORM_STRINGS, "inspect gave another form");
    BytesSink read;
    Ok(plugin.Call("read_strings", &gw_plugin::read_strings, made, &read));
    Expect(read.strings == strings, "read_strings gave other bytes than make_strings was given");

    std::array<int64_t, 4> room{};
    gw_memory memory = {sizeof(memory), {.shape = room.data(), .strides = &room[2]}};
    ExpectError(plugin.Call("view", &gw_plugin::view, made, &memory), "a view of strings");
    Expect(memory.owner.drop == nullptr, "view failed, and gave an owner too");
  }
  BytesSink read;
  ExpectError(plugin.Call("read_strings", &gw_plugin::read_strings, plugin.Lend().get(), &read),
              "read_strings of a dense tensor");
}

// Runs `round` on several threads at once, each with a wrapped tensor of its own and a shared one.
// One could finish before the next starts, so they go on until enough rounds have overlapped.
void RunOnThreads(WithMatrix& plugin, absl::FunctionRef<void(const Handle&, const Handle&)> round) {
  constexpr int kRounds = 100;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  std::atomic<int> begun = 0;
  std::atomic<int> overlaps = 0;
  const auto too_few = [&] {
    return overlaps < kRounds && std::chrono::steady_clock::now() < deadline;
  };
  {
    const Handle shared = plugin.Lend();
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < kRounds || too_few(); ++i) {
          const int number = ++begun;
          round(plugin.Lend(), plugin.Retain(shared));
          if (begun != number) ++overlaps;
        }
      });
    }
  }
  plugin.ExpectAll();
  if (overlaps == 0) throw Skip{Verdict::kNotRun, "no two calls overlapped. Free a core"};
}

void ThreadsShareHandles(const Subject& subject, Device /*host*/) {
  WithMatrix plugin(subject);
  RunOnThreads(plugin, [&](const Handle& own, const Handle& shared) {
    ExpectFloats(plugin.View(own), plugin.values, "a thread's own tensor");
    ExpectFloats(plugin.View(shared), plugin.values, "the shared tensor");
  });
}

// ---- Ops ----------------------------------------------------------------------------------------

void ListsAndFindsOps(const Subject& subject, Device /*host*/) {
  const Direct plugin(subject);
  const std::string prefix = subject.library.table.op_prefix;
  const auto find = [&](const std::string& name, Direct::FoundOp& found) {
    return plugin.Call("find_op", &gw_plugin::find_op, name.c_str(), &found.op, &found.flags);
  };
  const auto owns_op = subject.library.table.owns_op;
  std::set<std::string> seen;
  bool found_one = false;
  for (const std::string& name : plugin.instance->ListOps()) {
    Expect(name.starts_with(prefix) || (owns_op != nullptr && owns_op(name.c_str()) != 0),
           "it lists ", name, ", which lacks the prefix ", prefix);
    Expect(seen.insert(name).second, "it lists ", name, " twice");
    // It may refuse an op that it lists, with another code.
    Direct::FoundOp found;
    const absl::Status status = find(name, found);
    Expect(!absl::IsNotFound(status), "it lists ", name, ", and does not find it");
    found_one |= status.ok();
    Expect((found.flags & GW_OP_WRITES) == 0 || subject.library.table.effects != nullptr, name,
           " writes, and there is no effects function to say what");
  }
  Expect(!seen.empty(), "it lists no op");
  Expect(found_one, "find_op refuses every op that it lists");
  for (const std::string& name : {prefix + "NoSuchOp", prefix, std::string(), std::string("x")}) {
    Direct::FoundOp found;
    Expect(absl::IsNotFound(find(name, found)), "find_op(\"", name, "\") is not GW_NOT_FOUND");
  }
}

void ResultKeepsItsInput(const Subject& subject, Device /*host*/) {
  const char* identity = subject.Op(Role::kIdentity);
  WithMatrix plugin(subject);
  ExpectDropAfterLast(plugin, internal::Cat("the result of ", identity), [&](const Handle& handle) {
    return Ok(plugin.Execute(identity, {Argument(handle)}));
  });
}

void ViewPinsAResult(const Subject& subject, Device /*host*/) {
  const char* add = subject.Op(Role::kAdd);
  WithMatrix plugin(subject);
  Expect(std::ranges::count(plugin.instance->ListOps(), add) != 0, "it does not list ", add);
  Expect((plugin.Find(add).flags & (GW_OP_WRITES | GW_OP_VIEW)) == 0, add,
         " is declared to write or to alias an argument");
  const Handle input = plugin.Lend();
  const std::array args = {Argument(input), Argument(input)};
  const DenseHostTensor sum = plugin.View(Ok(plugin.Execute(add, args)));
  const uintptr_t id = plugin.Inspect(input).storage_id;
  // Freed memory may keep its values, and a pool need not hand it out next.
  std::vector<Handle> later(64);
  for (Handle& again : later) {
    again = Ok(plugin.Execute(add, args));
    Expect(id == 0 || plugin.Inspect(again).storage_id != id, "a sum has its input's storage_id");
    Expect(plugin.View(again).data() != sum.data(),
           "a later sum has the memory that a view of the first still shows");
  }
  ExpectFloats(sum, plugin.doubled, "the sum");
  ExpectFloats(plugin.x, plugin.values, "the op's input");
}

void FailedOpKeepsNothing(const Subject& subject, Device /*host*/) {
  const char* add = subject.Op(Role::kAdd);
  WithMatrix plugin(subject);
  const DenseHostTensor other = Counting({5});
  {
    const Handle matrix = plugin.Lend();
    const Handle vector = plugin.Wrap(MemoryOf(other, plugin));
    const gw_value a = Argument(matrix);
    const std::pair<const char*, std::vector<gw_value>> calls[] = {
        {"no argument", {}},
        {"one argument", {a}},
        {"shapes that differ", {a, Argument(vector)}},
        {"a string for a tensor", {a, {.kind = GW_VALUE_STRING, .as = {.string = {"a", 1}}}}},
        {"none for a tensor", {a, {.kind = GW_VALUE_NONE}}},
        {"an unknown kind of value", {a, {.kind = 1000}}},
        {"four arguments", {a, a, a, a}},
    };
    for (const auto& [name, args] : calls) {
      const Subtask subtask(name);
      ExpectError(plugin.Execute(add, args).status(), add);
      plugin.ExpectNone("by an op that failed");
    }
    const Subtask subtask("nothing wrong");
    ExpectFloats(plugin.View(Ok(plugin.Execute(add, {a, a}))), plugin.doubled, "the sum");
  }
  plugin.ExpectAll();
}

void DeclaresState(const Subject& subject, Device /*host*/) {
  const char* stateful = subject.Op(Role::kStateful);
  Expect((Direct(subject).Find(stateful).flags & GW_OP_STATEFUL) != 0, stateful,
         " is not declared GW_OP_STATEFUL");
}

void GivesStorageIds(const Subject& subject, Device /*host*/) {
  WithMatrix plugin(subject);
  const Handle handle = plugin.Lend();
  const uintptr_t id = plugin.Inspect(handle).storage_id;
  if (subject.Has(GW_LEGACY_IMMUTABLE)) {
    return Expect(id == 0, "an immutable runtime gave a storage_id");
  }
  Expect(id != 0, "a mutable runtime gave no storage_id");
  const Handle twin = plugin.Retain(handle);
  Expect(plugin.Inspect(twin).storage_id == id, "retain changed the storage_id");
  Expect((plugin.Inspect(twin).flags & GW_TENSOR_UNALIASED) == 0,
         "a handle that was retained is GW_TENSOR_UNALIASED");
  const DenseHostTensor other = Counting({2});
  Expect(plugin.Inspect(plugin.Wrap(MemoryOf(other, plugin))).storage_id != id,
         "two tensors with no memory in common have one storage_id");
}

void DeclaresViews(const Subject& subject, Device /*host*/) {
  const char* transpose = subject.Op(Role::kTranspose);
  WithMatrix plugin(subject);
  Expect((plugin.Find(transpose).flags & GW_OP_VIEW) != 0, transpose,
         " is not declared GW_OP_VIEW");
  const Handle base = plugin.Lend();
  const Handle view = Ok(plugin.Execute(transpose, {Argument(base)}));
  Expect(plugin.Inspect(view).storage_id == plugin.Inspect(base).storage_id,
         "a view and its base have different storage_ids");
  Expect((plugin.Inspect(view).flags & GW_TENSOR_UNALIASED) == 0, "a view is GW_TENSOR_UNALIASED");
  ExpectFloats(plugin.View(view), {0, 3, 1, 4, 2, 5}, "the transposed matrix");
}

void DeclaresWrites(const Subject& subject, Device /*host*/) {
  const char* add_in_place = subject.Op(Role::kAddInPlace);
  WithMatrix plugin(subject);
  const Direct::FoundOp writer = plugin.Find(add_in_place);
  Expect((writer.flags & GW_OP_WRITES) != 0, add_in_place, " is not declared GW_OP_WRITES");
  Expect(subject.library.table.effects != nullptr, "it has no effects function");
  const std::array unknown = {Argument(nullptr), Argument(nullptr)};
  const gw_call call = CallOf(writer.op, unknown);
  std::array<uint8_t, 2> flags{};
  Ok(plugin.Call("effects", &gw_plugin::effects, &call, flags.data()));
  Expect(flags == std::array<uint8_t, 2>{GW_ARG_WRITTEN, 0},
         "effects should mark the first argument as written, and only that");
  const Handle base = plugin.Lend();
  const DenseHostTensor addend = Counting({2, 3});
  const Handle other = plugin.Wrap(MemoryOf(addend, plugin));
  const Handle result = Ok(plugin.Execute(add_in_place, {Argument(base), Argument(other)}));
  ExpectFloats(addend, plugin.values, "the argument that is not declared written");
  Expect(plugin.Inspect(result).storage_id == plugin.Inspect(base).storage_id,
         "the result and the written argument have different storage_ids");
  ExpectFloats(plugin.x, plugin.doubled, "the written memory");
}

void SparesReadOnlyMemory(const Subject& subject, Device /*host*/) {
  if (!subject.Has(GW_LEGACY_READ_ONLY)) {
    throw Skip{Verdict::kNotApplicable, "it does not take read-only memory"};
  }
  const bool immutable = subject.Has(GW_LEGACY_IMMUTABLE);
  const char* op = subject.Op(immutable ? Role::kAdd : Role::kAddInPlace);
  WithMatrix plugin(subject);
  gw_memory memory = MemoryOf(plugin.x, plugin);
  memory.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  Handle handle = plugin.Wrap(memory);
  // An immutable runtime has cause to write only an input that nobody else holds.
  const absl::StatusOr<Handle> result = plugin.Execute(op, {Argument(handle), Argument(handle)},
                                                       nullptr, immutable ? &handle : nullptr);
  ExpectFloats(plugin.x, plugin.values, "the read-only memory");
  // A mutable one may refuse, or write a private copy.
  if (immutable || result.ok()) ExpectFloats(plugin.View(Ok(result)), plugin.doubled, "the result");
  if (immutable) return;

  const Subtask subtask("writable memory, which the op should write");
  const Handle writable = plugin.Lend();
  Ok(plugin.Execute(op, {Argument(writable), Argument(writable)}));
  ExpectFloats(plugin.x, plugin.doubled, "that memory");
}

void ThreadsShareOps(const Subject& subject, Device /*host*/) {
  const char* add = subject.Op(Role::kAdd);
  WithMatrix plugin(subject);
  const gw_plugin& table = plugin.instance->table;
  gw_legacy* legacy = plugin.instance->legacy;
  const auto release = [&](gw_thread_state* state) { table.release_thread_state(legacy, state); };
  const std::unique_ptr<gw_thread_state, decltype(release)> state(
      table.capture_thread_state != nullptr ? table.capture_thread_state(legacy) : nullptr,
      release);
  RunOnThreads(plugin, [&](const Handle& own, const Handle& shared) {
    const Handle sum = Ok(plugin.Execute(add, {Argument(own), Argument(shared)}, state.get()));
    ExpectFloats(plugin.View(sum), plugin.doubled, "a thread's sum");
  });
}

}  // namespace

std::vector<Check> AbiChecks() {
  constexpr Check::Scope kOnce = Check::kOnce;
  return {
      {"the table, the dtypes and the devices are consistent", kOnce, DescribesItself},
      {"create refuses an unknown option, and names it", kOnce, RefusesUnknownOption},
      {"an instance outlives another", kOnce, InstancesAreIndependent},
      {"wrap shares every dtype and layout that is declared", kOnce, WrapShares},
      {"an empty tensor may have null data", kOnce, EmptyMayBeNull},
      {"an owner is dropped once, after the last handle or view", kOnce, DropsAfterLastUser},
      {"a wrap that fails says why and takes nothing", kOnce, FailedWrapTakesNothing},
      {"inspect keeps to the room that it has for a shape", kOnce, InspectKeepsToItsRoom},
      {"the larger structs of a later Gangway are accepted", kOnce, AcceptsGrownStructs},
      {"storage ids tell aliases apart, unless tensors are immutable", kOnce, GivesStorageIds},
      {"strings keep their bytes and have no dense form", kOnce, StringsKeepTheirBytes},
      {"threads wrap, retain, view and release at once", kOnce, ThreadsShareHandles},
      {"ops are listed and found by their full names", kOnce, ListsAndFindsOps},
      {"a result that aliases its input keeps the owner", kOnce, ResultKeepsItsInput},
      {"a view of a result outlives its handle", kOnce, ViewPinsAResult},
      {"an op that fails says why, returns nothing and keeps nothing", kOnce, FailedOpKeepsNothing},
      {"a stateful op is declared", kOnce, DeclaresState},
      {"a view op is declared", kOnce, DeclaresViews},
      {"a write is declared", kOnce, DeclaresWrites},
      {"read-only memory is never written", kOnce, SparesReadOnlyMemory},
      {"threads share an op and a captured thread state", kOnce, ThreadsShareOps},
  };
}

}  // namespace gangway::testing
