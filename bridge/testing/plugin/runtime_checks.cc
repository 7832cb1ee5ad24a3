// What a Runtime can promise with any plugin, on every device that the plugin declares.
#include <algorithm>
#include <array>
#include <latch>
#include <thread>

#include "bridged.h"

namespace gangway::testing {
namespace {

void ExpectCopies(const Report& report, uint64_t count, std::optional<CopyReason> reason) {
  uint64_t made = 0;
  for (const Report::Copy& copy : report.copies) {
    Expect(copy.reason == reason, "there was a copy from ", copy.from, " to ", copy.to, " (",
           Name(copy.reason), ") that what the plugin declares does not call for");
    made += copy.count;
  }
  Expect(made == count, "there were ", made, " copies, not ", count);
}

// ---- Tensors ------------------------------------------------------------------------------------

void ExpectRoundTrip(const Subject& subject, const Bridged& with, const DenseTensor& source,
                     const DenseHostTensor& expected) {
  const std::optional<CopyReason> obstacle = subject.Obstacle(source);
  const absl::Status strict =
      with.runtime->Get(HandleOf(source), with.type, {.copy = CopyPolicy::kNever}).status();
  if (obstacle) {
    ExpectError(strict, "sharing", {Name(*obstacle), Name(source.dtype()), with.type.name()});
  } else {
    Ok(strict);
  }

  with.runtime->ResetReport();
  const AnyTensor theirs = Ok(with.runtime->Get(HandleOf(source), with.type));
  Expect(theirs.device() == with.device, "the plugin has it on ", theirs.device());
  const DenseTensor back = with.Dense(theirs);
  const Report report = with.runtime->report();
  ExpectCopies(report, obstacle ? 1 : 0, obstacle);
  Expect(report.bytes_copied == (obstacle ? source.size_bytes() : 0), report.bytes_copied,
         " bytes were copied");
  Expect(back.read_only() || !subject.Has(GW_LEGACY_IMMUTABLE), "it came back writable");
  if (!obstacle) {
    Expect(source.num_elements() == 0 || back.data() == source.data(),
           "it came back in other memory");
    Expect(!source.read_only() || back.read_only(), "it came back writable");
  }
  ExpectSame(with.Fetch(HandleOf(back)), expected, "what came back");

  // So far Gangway may have answered from what it lent. Once a mutable runtime's handle has been
  // borrowed, it has to ask the plugin.
  Ok(theirs.As<LegacyTensor>()->Borrow());
  const DenseTensor shown = with.Dense(theirs);
  Expect(source.num_elements() == 0 || shown.data() == back.data(),
         "the plugin has it in other memory");
  ExpectSame(with.Fetch(HandleOf(shown)), expected, "what the plugin has");
}

void SharesOrCopiesOnce(const Subject& subject, Device device) {
  subject.NeedDTypes();
  Drops drops;
  const Bridged with(subject, device);
  for (const DType dtype : subject.dtypes) {
    const Subtask of_dtype(dtype);
    const DenseHostTensor values = Noise(dtype);
    const DenseTensor memory = with.Put(values);
    for (const Sample& sample : SamplesOf(subject, dtype)) {
      const Subtask of_sample(ToString(sample.shape), ", ", Describe(sample.arrangement));
      ExpectRoundTrip(subject, with, Place(sample, memory, drops.Owner()),
                      PlaceOnHost(sample, values));
    }
    with.Drain();
    drops.ExpectAll();
  }
}

void RefusesWhatItLacks(const Subject& subject, Device host) {
  subject.NeedFloats();
  const Bridged with(subject, host);
  for (const DType dtype : AllDTypes()) {
    if (!IsDense(dtype) || std::ranges::count(subject.dtypes, dtype) != 0) continue;
    ExpectError(with.runtime->Get(Noise(dtype), with.type).status(), "an undeclared dtype",
                {Name(dtype)});
  }
  if (subject.library.table.make_strings == nullptr) {
    const auto strings = StringHostTensor::Create({6}, AwkwardStrings());
    ExpectError(with.runtime->Get(strings, with.type).status(), "converting strings", {"string"});
  }
  std::vector<int64_t> ones(subject.max_rank, 1);
  const Subtask subtask("rank ", ones.size());
  ExpectSame(with.Fetch(with.runtime->Convert(Counting(ones), with.type)), Counting(ones),
             "what came back");
  if (ones.size() == Layout::kMaxRank) return;
  ones.push_back(1);
  ExpectError(with.runtime->Get(Counting(ones), with.type).status(), "a higher rank", {"rank"});
}

void StringsCross(const Subject& subject, Device host) {
  subject.NeedStrings();
  const Bridged with(subject, host);
  const StringHostTensor strings = Ok(StringHostTensor::Create({6}, AwkwardStrings()));
  const TensorHandle theirs = with.runtime->Convert(strings, with.type);
  const auto back = Ok(with.runtime->Get<StringHostTensor>(theirs));
  Expect(back.strings() == strings.strings(), "they came back with other bytes");
  ExpectCopies(with.runtime->report(), 2, CopyReason::kStrings);
  ExpectError(with.runtime->Get<DenseHostTensor>(theirs).status(), "a dense form of strings");
}

void OutlivesTheRuntime(const Subject& subject, Device host) {
  subject.NeedFloats();
  Drops drops;
  Bridged with(subject, host);
  TensorHandle theirs = Ok(with.runtime->Get(with.Lend(3, drops), with.type));
  with.runtime = nullptr;
  drops.ExpectNone("with the Runtime, while a tensor was alive");
  theirs = {};
  drops.ExpectAll();
}

void LendsItsHandles(const Subject& subject, Device device) {
  subject.NeedFloats();
  Drops drops;
  const Bridged with(subject, device);
  {
    const AnyTensor theirs = Ok(with.runtime->Get(with.Lend(3, drops), with.type));
    const LegacyTensor& legacy = *theirs.As<LegacyTensor>();
    const void* handle = Ok(legacy.Borrow());
    Expect(Ok(legacy.Borrow()) == handle, "borrowing twice gave two handles");
    ExpectFloats(with.Fetch(theirs), {0, 1, 2}, "the borrowed tensor");
  }
  with.Drain();
  drops.ExpectAll();
}

// ---- Ops ----------------------------------------------------------------------------------------

void OpsTakeEveryDType(const Subject& subject, Device device) {
  const char* identity = subject.Op(Role::kIdentity);
  const Bridged with(subject, device);
  with.NeedKernel(identity, 1);
  for (const DType dtype : subject.dtypes) {
    const Subtask subtask(dtype);
    const DenseHostTensor values = Noise(dtype);
    ExpectSame(with.Fetch(with.runtime->Execute(identity, {HandleOf(with.Put(values))})[0]), values,
               "the result");
  }
  if (device.is_gpu() || subject.library.table.make_strings == nullptr) return;
  const auto strings = StringHostTensor::Create({2, 3}, AwkwardStrings());
  const TensorHandle same = with.runtime->Execute(identity, {strings})[0];
  Expect(Ok(with.runtime->Get<StringHostTensor>(same)).strings() == AwkwardStrings(),
         "strings came back with other bytes");
}

void OpsTakeEveryLayout(const Subject& subject, Device device) {
  const char* add = subject.Op(Role::kAdd);
  const Bridged with(subject, device);
  with.NeedKernel(add, 2);
  const DenseHostTensor values = Counting({kRoom});
  const DenseTensor memory = with.Put(values);
  for (const Sample& sample : SamplesOf(subject, DType::kFloat32)) {
    // These bytes would be denormal numbers, which a kernel may flush to zero.
    if (sample.arrangement == Arrangement::kMisaligned) continue;
    const Subtask subtask(ToString(sample.shape), ", ", Describe(sample.arrangement));
    const auto expect_sum = [&](const TensorHandle& a, const TensorHandle& b, const Floats& sums) {
      const DenseHostTensor sum = with.Fetch(with.runtime->Execute(add, {a, b})[0]);
      ExpectFloats(sum, sums, "the sum");
      Expect(sum.shape() == sample.shape, "the sum has the shape ", ToString(sum.shape()));
    };
    Floats doubled = Ok(PlaceOnHost(sample, values).ToVector<float>());
    Floats mixed = doubled;
    for (size_t i = 0; i < mixed.size(); ++i) {
      doubled[i] *= 2;
      mixed[i] += static_cast<float>(i);
    }
    const TensorHandle x = HandleOf(Place(sample, memory));
    expect_sum(x, x, doubled);
    // That sum is right even if the op takes one argument's strides for both.
    const Subtask beside("beside a compact tensor");
    const TensorHandle compact = HandleOf(with.Put(Counting(sample.shape)));
    expect_sum(x, compact, mixed);
    expect_sum(compact, x, mixed);
  }
}

void ReleasesAfterEitherSide(const Subject& subject, Device device) {
  const char* identity = subject.Op(Role::kIdentity);
  const Bridged with(subject, device);
  with.NeedKernel(identity, 1);
  std::array order = {0, 1, 2};
  do {
    Drops drops;
    std::array<TensorHandle, 3> users;
    users[0] = with.Lend(4, drops);
    users[1] = with.runtime->Convert(users[0], with.type);
    users[2] = HandleOf(with.Dense(with.runtime->Execute(identity, {users[1]})[0]));
    for (const int user : order) {
      with.Drain();
      drops.ExpectNone("while a tensor was made of it");
      ExpectFloats(with.Fetch(users[user]), {0, 1, 2, 3}, "the tensor");
      users[user] = {};
    }
    with.Drain();
    drops.ExpectAll();
  } while (std::ranges::next_permutation(order).found);
}

void ChainStaysPut(const Subject& subject, Device device) {
  const char* add = subject.Op(Role::kAdd);
  const Bridged with(subject, device);
  with.NeedKernel(add, 2);
  const TensorHandle x = HandleOf(with.Put(Counting({4})));
  with.runtime->ResetReport();
  TensorHandle sum = x;
  for (int i = 0; i < 9; ++i) sum = with.runtime->Execute(add, {sum, x})[0];
  const AnyTensor result = Ok(sum.Await());
  Expect(result.type() == with.type && result.device() == device, "the result is a ",
         result.type().name(), " tensor on ", result.device());
  const Report report = with.runtime->report();
  ExpectCopies(report, 0, std::nullopt);
  Expect(!subject.Has(GW_LEGACY_TAKES_STREAM) || report.host_syncs == 0, "the host waited ",
         report.host_syncs, " times");
  ExpectFloats(with.Fetch(sum), {0, 10, 20, 30}, "the sum");
}

void ResultOutlivesTheRuntime(const Subject& subject, Device host) {
  const char* add = subject.Op(Role::kAdd);
  Bridged with(subject, host);
  const DenseHostTensor sum =
      with.Fetch(with.runtime->Execute(add, {Counting({3}), Counting({3})})[0]);
  // If the sum's memory has been freed, this is likely to write it.
  ExpectFloats(with.Fetch(with.runtime->Execute(add, {sum, sum})[0]), {0, 4, 8}, "a later sum");
  with.runtime = nullptr;
  ExpectFloats(sum, {0, 2, 4}, "the sum");
}

void FailureStaysLocal(const Subject& subject, Device device) {
  const char* add = subject.Op(Role::kAdd);
  Drops drops;
  const Bridged with(subject, device);
  with.NeedKernel(add, 2);
  {
    Runtime& runtime = *with.runtime;
    const TensorHandle a = with.Lend(3, drops);
    const TensorHandle failed = runtime.Execute(add, {a, Counting({2})})[0];
    ExpectError(failed.Await().status(), "adding shapes that differ", {add});
    ExpectError(runtime.Execute(add, {failed, a}).Await().status(), "a dependant", {add});
    ExpectError(runtime.Execute(add, {a}).Await().status(), "a call with one argument", {add});
    ExpectError(runtime.Execute(add, {a, a}, {{"no_such_name", 1}}).Await().status(),
                "a call with an unknown attribute", {"no_such_name"});
    ExpectFloats(with.Fetch(runtime.Execute(add, {a, a})[0]), {0, 2, 4}, "a later sum");
  }
  with.Drain();
  drops.ExpectAll();
}

void WritesShowInAliases(const Subject& subject, Device device) {
  const char* add_in_place = subject.Op(Role::kAddInPlace);
  const char* transpose = subject.Op(Role::kTranspose);
  const Bridged with(subject, device);
  with.NeedKernel(add_in_place, 2);
  with.NeedKernel(transpose, 1);
  Runtime& runtime = *with.runtime;
  const DenseTensor base = with.Put(Counting({2, 2}));
  const TensorHandle x = HandleOf(base);
  const TensorHandle back = HandleOf(with.Dense(runtime.Convert(x, with.type)));
  const TensorHandle transposed = runtime.Execute(transpose, {x})[0];
  const Results write = runtime.Execute(
      add_in_place, {transposed, DenseHostTensor::FromValues<float>({2, 2}, {0, 10, 0, 0})});
  ExpectFloats(with.Fetch(x), {0, 1, 12, 3}, "the base of the written view");
  ExpectFloats(with.Fetch(back), {0, 1, 12, 3}, "an alias of the base");
  ExpectFloats(with.Fetch(write[0]), {0, 12, 1, 3}, "the result of the write");

  const TensorHandle reversed = HandleOf(
      Ok(DenseTensor::Create(base.buffer(), DType::kFloat32, Ok(Layout::Strided({4}, {-1})), 12)));
  Ok(runtime.Execute(add_in_place, {reversed, Counting({4})}).Await());
  ExpectFloats(with.Fetch(x), {3, 3, 13, 3}, "the base of a reversed view");

  const TensorHandle constant = HandleOf(
      Place({.dtype = DType::kFloat32, .shape = {4}, .arrangement = Arrangement::kReadOnly}, base));
  ExpectError(runtime.Execute(add_in_place, {constant, Counting({4})}).Await().status(),
              "writing read-only memory", {"read-only"});
  ExpectFloats(with.Fetch(constant), {3, 3, 13, 3}, "the read-only tensor");
}

void ThreadsShareAPendingInput(const Subject& subject, Device device) {
  const char* add = subject.Op(Role::kAdd);
  Drops drops;
  const Bridged with(subject, device);
  with.NeedKernel(add, 2);
  std::vector<TensorHandle> sums(4);
  {
    Promise<AnyTensor> promise;
    const TensorHandle x = promise.async();
    const AnyTensor value = Ok(with.Lend(2, drops).Await());
    std::latch issued(std::ssize(sums));
    std::vector<std::jthread> threads;
    threads.reserve(sums.size());
    for (TensorHandle& sum : sums) {
      threads.emplace_back([&] {
        sum = with.runtime->Execute(add, {x, x})[0];
        issued.count_down();
        for (int i = 0; i < 48; ++i) sum = with.runtime->Execute(add, {sum, x})[0];
      });
    }
    issued.wait();  // or the input might never be pending
    promise.Set(value);
  }
  for (const TensorHandle& sum : sums) ExpectFloats(with.Fetch(sum), {0, 50}, "a thread's sum");
  with.Drain();
  drops.ExpectAll();
}

}  // namespace

std::vector<Check> RuntimeChecks() {
  using enum Check::Scope;
  return {
      {"a tensor is shared, or copied once for a declared reason", kEachDevice, SharesOrCopiesOnce},
      {"the highest rank crosses, and what is undeclared does not", kOnce, RefusesWhatItLacks},
      {"strings cross with one copy each way", kOnce, StringsCross},
      {"a legacy tensor outlives the Runtime", kOnce, OutlivesTheRuntime},
      {"a tensor's own handle can be borrowed", kEachDevice, LendsItsHandles},
      {"an op takes every dtype", kEachDevice, OpsTakeEveryDType},
      {"an op takes every layout", kEachDevice, OpsTakeEveryLayout},
      {"an owner outlives its users on both sides", kEachDevice, ReleasesAfterEitherSide},
      {"a chain of ops stays in the legacy runtime", kEachDevice, ChainStaysPut},
      {"an op's result outlives the Runtime", kOnce, ResultOutlivesTheRuntime},
      {"a failed op fails only its dependants", kEachDevice, FailureStaysLocal},
      {"a write shows in every alias", kEachDevice, WritesShowInAliases},
      {"threads issue ops on an input that is pending", kEachDevice, ThreadsShareAPendingInput},
  };
}

}  // namespace gangway::testing
