// What a Runtime can promise with any plugin, on every device that the plugin declares.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <thread>

#include "gpu_runtime/simulator/include/gangway/simulator.h"
#include "tests/bridge/conformance/subject.h"

namespace gangway::test {
namespace {

TensorType DenseOn(Device device) {
  return device.is_gpu() ? kTypeOf<DenseGpuTensor> : kTypeOf<DenseHostTensor>;
}

const DenseTensor& AsDense(const AnyTensor& tensor) {
  if (const auto* host = tensor.As<DenseHostTensor>()) return *host;
  return *tensor.As<DenseGpuTensor>();
}

TensorHandle HandleOf(const DenseTensor& tensor) {
  if (tensor.device().is_gpu()) return DenseGpuTensor::From(tensor);
  return DenseHostTensor::From(tensor);
}

struct Bridged {
  Bridged() {
    runtime = MakeRuntime({subject.path}, {.gpu = subject.gpu, .builtin_kernels = false});
  }
  Bridged(const Bridged&) = delete;
  Bridged& operator=(const Bridged&) = delete;

  // Fails the test for whatever the simulator saw, if that is the driver.
  ~Bridged() {  // NOLINT(bugprone-exception-escape): CHECK reports, and does not throw.
    if (runtime) CHECK(runtime->Synchronize().ok());
    runtime = nullptr;
    if (subject.driver == nullptr) return;
    auto* take = reinterpret_cast<decltype(&gw_sim_take_report)>(
        dlsym(subject.driver, "gw_sim_take_report"));
    for (gw_sim_report report; take != nullptr && take(&report);) FAIL_CHECK(report.message);
  }

  // A copy on `device`, which is there when this returns.
  DenseTensor On(Device device, const DenseHostTensor& tensor) const {
    const AnyTensor copy =
        Ok(runtime->Get(tensor, DenseOn(device), {.device = device, .copy = CopyPolicy::kAlways}));
    Ok(runtime->Synchronize());
    return AsDense(copy);
  }

  int Settled(const Releases& releases) const {
    Ok(runtime->Synchronize());
    return releases.count();
  }

  const Subject& subject = Subject::Get();
  const OpNames& ops = subject.ops;
  const TensorType type = subject.table.name;
  const Instance instance;
  std::unique_ptr<Runtime> runtime;
};

TEST_CASE_METHOD(Bridged, "a tensor is shared, or copied once for the reason that is recorded") {
  for (const Device device : instance.devices()) {
    for (const DType dtype : instance.dtypes()) {
      const DenseHostTensor values = Pattern(dtype, {kRoom});
      const DenseTensor memory = On(device, values);
      for (const Placement& placement : PlacementsOf(dtype)) {
        CAPTURE(device.ToString(), Name(dtype), placement.name);
        const Releases releases;
        {
          const DenseTensor source = Place(placement, dtype, memory, releases.Owner());
          const std::optional<CopyReason> obstacle = Obstacle(instance, source);
          const absl::StatusOr<AnyTensor> strict =
              runtime->Get(HandleOf(source), type, {.copy = CopyPolicy::kNever});
          CAPTURE(strict.status().ToString());
          CHECK(strict.ok() == !obstacle);
          if (obstacle) Fails(strict, {Name(*obstacle), Name(dtype), type.name(), "kIfNeeded"});

          runtime->ResetReport();
          const AnyTensor theirs = Ok(runtime->Get(HandleOf(source), type));
          const AnyTensor back = Ok(runtime->Get(theirs, DenseOn(device)));
          const Report report = runtime->report();
          CHECK((theirs.dtype() == dtype && theirs.device() == device));
          CHECK(theirs.shape() == source.shape());
          CHECK(CountCopies(report) == (obstacle ? 1 : 0));
          if (obstacle) CHECK(CountCopies(report, *obstacle) == 1);
          CHECK(report.bytes_copied == (obstacle ? source.size_bytes() : 0));
          if (source.num_elements() != 0) {
            CHECK((AsDense(back).data() == source.data()) == !obstacle);
          }
          if (!obstacle && placement.read_only) CHECK(AsDense(back).read_only());

          const auto expected = Ok(DenseHostTensor::From(Place(placement, dtype, values, nullptr)));
          const TensorHandle same = runtime->Execute(ops.identity, {theirs})[0];
          CHECK(BytesOf(Fetch(*runtime, same)) == BytesOf(expected));
        }
        CHECK(Settled(releases) == 1);
      }
    }
  }
}

TEST_CASE_METHOD(Bridged, "a dtype that the runtime lacks, or too high a rank, is refused") {
  const std::vector<DType> declared = instance.dtypes();
  const Releases releases;
  int refused = 0;
  for (const DType dtype : AllDTypes()) {
    if (!IsDense(dtype) || std::ranges::count(declared, dtype) != 0) continue;
    Fails(runtime->Get(releases.Lend(Pattern(dtype, {8})), type), {type.name(), Name(dtype)});
    CHECK(releases.count() == ++refused);
  }
  std::vector<int64_t> ones(std::min<size_t>(instance.info.max_rank, Layout::kMaxRank), 1);
  CHECK(Fetch(*runtime, runtime->Convert(Iota(ones), type)).shape() == Dims(ones));
  if (ones.size() == Layout::kMaxRank) return;
  ones.push_back(1);
  Fails(runtime->Get(releases.Lend(Iota(ones)), type), {type.name(), "rank"});
  CHECK(releases.count() == ++refused);
}

TEST_CASE_METHOD(Bridged, "a foreign owner is released once, after the last user on either side") {
  for (const Device device : instance.devices()) {
    std::array order = {0, 1, 2};
    do {
      CAPTURE(device.ToString(), order);
      const Releases releases;
      std::array<TensorHandle, 3> users;
      users[0] =
          HandleOf(Place({"", {8}, {1}}, DType::kFloat32, On(device, Iota({8})), releases.Owner()));
      users[1] = runtime->Convert(users[0], type);
      users[2] = runtime->Convert(runtime->Execute(ops.identity, {users[1]})[0], DenseOn(device));
      for (const int user : order) {
        CHECK(Settled(releases) == 0);
        CHECK(Read(*runtime, users[user]) == Floats{0, 1, 2, 3, 4, 5, 6, 7});
        users[user] = {};
      }
      CHECK(Settled(releases) == 1);
    } while (std::ranges::next_permutation(order).found);
  }
}

TEST_CASE_METHOD(Bridged, "a tensor in the legacy runtime outlives the Runtime") {
  const Releases releases;
  TensorHandle theirs = Ok(runtime->Get(releases.Lend(Iota({3})), type));
  const DenseHostTensor sum = Fetch(*runtime, runtime->Execute(ops.add, {theirs, theirs})[0]);
  runtime = nullptr;
  CHECK(releases.count() == 0);
  theirs = {};
  CHECK(releases.count() == 1);
  CHECK(Ok(sum.ToVector<float>()) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(Bridged, "a chain of ops stays in the legacy runtime, on its input's device") {
  for (const Device device : instance.devices()) {
    CAPTURE(device.ToString());
    const TensorHandle x = HandleOf(On(device, Iota({4})));
    runtime->ResetReport();
    TensorHandle sum = x;
    for (int i = 0; i < 9; ++i) sum = runtime->Execute(ops.add, {sum, x})[0];
    const AnyTensor result = Ok(sum.Await());
    CHECK((result.type() == type && result.device() == device));
    const Report report = runtime->report();
    CHECK(report.fallback_ops == 9);
    CHECK(report.bytes_copied == 0);
    if (instance.Has(GW_LEGACY_TAKES_STREAM)) CHECK(report.host_syncs == 0);
    CHECK(Read(*runtime, sum) == Floats{0, 10, 20, 30});
  }
}

TEST_CASE_METHOD(Bridged, "a failed op names itself, fails only its dependants and keeps nothing") {
  for (const Device device : instance.devices()) {
    CAPTURE(device.ToString());
    const Releases releases;
    {
      const TensorHandle a =
          HandleOf(Place({"", {3}, {1}}, DType::kFloat32, On(device, Iota({3})), releases.Owner()));
      const TensorHandle failed = runtime->Execute(ops.add, {a, Iota({2})})[0];
      Fails(failed.Await(), {ops.add, "runtime_test.cc"});
      Fails(runtime->Execute(ops.identity, {failed})[0].Await(), {ops.add});
      Fails(runtime->Execute(ops.add, {a}).Await(), {ops.add});
      Fails(runtime->Execute(ops.add, {a, a}, {{"no_such_name", 1}}).Await(), {"no_such_name"});
      Fails(runtime->Execute(std::string(ops.add) + "x", {a, a}).Await(), {ops.add});
      CHECK(Read(*runtime, runtime->Execute(ops.add, {a, a})[0]) == Floats{0, 2, 4});
    }
    CHECK(Settled(releases) == 1);
  }
}

TEST_CASE_METHOD(Bridged, "a write shows in every alias, unless the runtime is immutable") {
  for (const Device device : instance.devices()) {
    CAPTURE(device.ToString());
    const DenseTensor base = On(device, Iota({2, 2}));
    const TensorHandle x = HandleOf(base);
    const AnyTensor back = Ok(runtime->Get(runtime->Convert(x, type), DenseOn(device)));
    REQUIRE(AsDense(back).read_only() == instance.Has(GW_LEGACY_IMMUTABLE));
    if (AsDense(back).read_only()) continue;

    const TensorHandle before = runtime->Execute(ops.add, {x, x})[0];
    const TensorHandle transposed = runtime->Execute(ops.transposed, {x})[0];
    const Results write = runtime->Execute(ops.add_into, {transposed, Host({2, 2}, {0, 10, 0, 0})});
    CHECK(Read(*runtime, x) == Floats{0, 1, 12, 3});
    CHECK(Read(*runtime, back) == Floats{0, 1, 12, 3});
    CHECK(Read(*runtime, write[0]) == Floats{0, 12, 1, 3});
    CHECK(Read(*runtime, before) == Floats{0, 2, 4, 6});

    const TensorHandle reversed = HandleOf(Ok(
        DenseTensor::Create(base.buffer(), DType::kFloat32, Ok(Layout::Strided({4}, {-1})), 12)));
    Ok(runtime->Execute(ops.add_into, {reversed, Host({4}, {100, 0, 0, 0})}).Await());
    CHECK(Read(*runtime, x) == Floats{0, 1, 12, 103});

    const TensorHandle constant = HandleOf(Place(
        {.shape = {2, 2}, .strides = {2, 1}, .read_only = true}, base.dtype(), base, nullptr));
    Fails(runtime->Execute(ops.add_into, {constant, before}).Await(), {"read-only"});
    CHECK(Read(*runtime, constant) == Floats{0, 1, 12, 103});
  }
}

TEST_CASE_METHOD(Bridged, "strings cross with one copy each way, or are refused") {
  const StringHostTensor strings = Ok(StringHostTensor::Create({2, 3}, AwkwardStrings()));
  if (subject.table.make_strings == nullptr) {
    return Fails(runtime->Get(strings, type), {type.name(), "string"});
  }
  const TensorHandle same = runtime->Execute(ops.identity, {strings})[0];
  const auto back = Ok(runtime->Get<StringHostTensor>(same));
  CHECK(back.shape() == strings.shape());
  CHECK(back.strings() == strings.strings());
  CHECK(CountCopies(runtime->report()) == 2);
  CHECK(CountCopies(runtime->report(), CopyReason::kStrings) == 2);
  Fails(runtime->Get(strings, type, {.copy = CopyPolicy::kNever}), {"strings"});
  Fails(runtime->Get<DenseHostTensor>(same), {"string"});
}

TEST_CASE_METHOD(Bridged, "a borrowed handle can be adopted") {
  for (const Device device : instance.devices()) {
    CAPTURE(device.ToString());
    const DenseTensor source = On(device, Iota({3}));
    const AnyTensor theirs = Ok(runtime->Get(HandleOf(source), type));
    void* handle = Ok(theirs.As<LegacyTensor>()->Borrow());
    CHECK(Ok(theirs.As<LegacyTensor>()->Borrow()) == handle);
    const TensorHandle adopted = Ok(runtime->Adopt(
        type, subject.table.retain(instance.legacy, static_cast<gw_handle*>(handle))));
    CHECK(AsDense(Ok(runtime->Get(adopted, DenseOn(device)))).data() == source.data());
    CHECK(Read(*runtime, runtime->Execute(ops.add, {adopted, theirs})[0]) == Floats{0, 2, 4});
  }
}

TEST_CASE_METHOD(Bridged, "threads issue ops on a shared input that is still pending") {
  const Device device = instance.devices().back();
  const Releases releases;
  std::vector<TensorHandle> sums(4);
  {
    Promise<AnyTensor> promise;
    const TensorHandle x = promise.async();
    const AnyTensor value =
        Ok(HandleOf(Place({"", {2}, {1}}, DType::kFloat32, On(device, Iota({2})), releases.Owner()))
               .Await());
    std::vector<std::jthread> threads;
    threads.reserve(sums.size());
    for (TensorHandle& sum : sums) {
      threads.emplace_back([&] {
        sum = x;
        for (int i = 0; i < 49; ++i) sum = runtime->Execute(ops.add, {sum, x})[0];
      });
    }
    promise.Set(value);
  }
  for (const TensorHandle& sum : sums) CHECK(Read(*runtime, sum) == Floats{0, 50});
  CHECK(Settled(releases) == 1);
}

}  // namespace
}  // namespace gangway::test
