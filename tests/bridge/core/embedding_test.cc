// What an embedder relies on: its own threads and memory, and runtimes that leave each other alone.
#include <filesystem>
#include <set>

#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

std::set<std::filesystem::path> LiveThreads() {
  return {std::filesystem::directory_iterator("/proc/self/task"), {}};
}

class TallyingAllocator final : public Allocator {
 public:
  TallyingAllocator() : Allocator({}) {}
  absl::StatusOr<void*> Allocate(size_t size, Stream* stream) override {
    ++calls;
    return HostAllocator()->Allocate(size, stream);
  }
  void Deallocate(void* data, size_t size, Stream* stream) noexcept override {
    HostAllocator()->Deallocate(data, size, stream);
  }

  std::atomic<int> calls = 0;
};

TEST_CASE("a stream for the host is refused") {
  struct HostStream final : Stream {
    HostStream() : Stream(Device::Cpu()) {}
    void* native() const override { return nullptr; }
    absl::Status Synchronize() override { return absl::OkStatus(); }
    void WhenDone(Events /*events*/, absl::AnyInvocable<void(absl::Status) &&> /*done*/) override {}
    absl::StatusOr<Ref<Event>> RecordEvent() override { return Ref<Event>(); }
    absl::Status WaitForEvent(const Event& /*event*/) override { return absl::OkStatus(); }
    absl::Status RunInContext(absl::FunctionRef<absl::Status()> work) override { return work(); }
  };
  Fails(Runtime::Create({.streams = {MakeRef<HostStream>()}}), {"the host, which has no stream"});
}

TEST_CASE("synchronous calls start no thread, however large their tensors") {
  const auto before = LiveThreads();
  const auto runtime = MakeRuntime({"reference"});
  const TensorHandle x = Pattern(DType::kFloat32, {2048, 2048});
  Ok(runtime->ExecuteSync("tf.AddV2", {x, x}));
  const Values transposed = Ok(runtime->ExecuteSync("ref.Transpose", {x}));
  Ok(runtime->Get(*transposed[0].As<TensorHandle>(), "dense_host", {.copy = CopyPolicy::kAlways}));

  CHECK(runtime->report().bytes_copied == 2048 * 2048 * sizeof(float));
  CHECK(std::ranges::includes(before, LiveThreads()));
}

TEST_CASE("two runtimes have their own plugins, kernels, conversions, policies and reports") {
  const auto first = MakeRuntime({"reference"}, {.policy = {.fallback_ops = {{"ref.Counter"}}}});
  const auto second = MakeRuntime({});
  const TensorHandle x = Iota({2});
  Fails(second->ExecuteSync("ref.Counter", {}), {"ref.Counter"});
  Ok(second->LoadPlugin("reference"));

  const auto count = [](Runtime& runtime) {
    return *Ok(runtime.ExecuteSync("ref.Counter", {}))[0].As<int64_t>();
  };
  const int64_t start = count(*first);
  CHECK(count(*first) == start + 1);
  CHECK(count(*second) == start);

  Ok(first->AddKernel("ref.Sum", [](KernelCall&) { return Values{"native"}; }));
  CHECK(Ok(first->ExecuteSync("ref.Sum", {x}))[0].As<std::string>() != nullptr);
  CHECK(Ok(second->ExecuteSync("ref.Sum", {x}))[0].As<TensorHandle>() != nullptr);

  const auto to_text = [](const DenseHostTensor& tensor, const ConversionContext&) {
    return StringHostTensor::Create(tensor.shape(), {"0", "1"});
  };
  Ok(first->registry().Add("to_text", Cost::kCopy, to_text));
  Ok(second->registry().Add("to_text", Cost::kCopy, to_text));

  Fails(first->ExecuteSync("ref.Add", {x, x}), {"fallback_ops"});
  first->ResetReport();
  Ok(second->ExecuteSync("ref.Add", {x, x}));
  CHECK(first->report().ops.empty());
  CHECK(first->report().conversions.empty());
  CHECK(second->report().fallback_ops == 3);
}

TEST_CASE("a tensor that two runtimes use is copied by each, into its own memory") {
  const DenseHostTensor values = Iota({4});
  // Reversed, so that the plugin needs a copy, which is then cached on the handle.
  const TensorHandle x = Ok(DenseHostTensor::Create(
      values.buffer(), DType::kFloat32, Ok(Layout::Strided({4}, {-1})), 3 * sizeof(float)));
  const Ref<TallyingAllocator> allocators[] = {MakeRef<TallyingAllocator>(),
                                               MakeRef<TallyingAllocator>()};
  std::unique_ptr<Runtime> runtimes[] = {
      MakeRuntime({"reference"}, {.allocators = {allocators[0]}}),
      MakeRuntime({"reference"}, {.allocators = {allocators[1]}})};
  for (int round = 0; round < 2; ++round) {
    for (const auto& runtime : runtimes)
      CHECK(Read(*runtime, runtime->Execute("ref.Add", {x, x})[0]) == Floats{6, 4, 2, 0});
  }
  for (const int i : {0, 1}) {
    CHECK(allocators[i]->calls > 0);
    CHECK(allocators[i]->calls == static_cast<int>(CountCopies(runtimes[i]->report())));
  }
  runtimes[1] = nullptr;
  CHECK(Read(*runtimes[0], runtimes[0]->Execute("ref.Add", {x, x})[0]) == Floats{6, 4, 2, 0});
}

TEST_CASE("one runtime takes another's results, even once that one is gone") {
  auto first = MakeRuntime({"reference"});
  const auto second = MakeRuntime({"reference"});
  const TensorHandle x = Iota({3});
  const TensorHandle y = first->Execute("ref.Add", {x, x})[0];
  Ok(first->Synchronize());
  first->ResetReport();
  const TensorHandle z = second->Execute("ref.Add", {x, y})[0];
  CHECK(Read(*second, z) == Floats{0, 3, 6});
  CHECK(first->report().ops.empty());
  CHECK(first->report().bytes_shared == 0);

  first = nullptr;
  CHECK(Read(*second, second->Execute("ref.Add", {y, z})[0]) == Floats{0, 5, 10});
}

TEST_CASE("one runtime's stalled work neither holds up another nor goes with it") {
  const auto queue = std::make_shared<ManualQueue>();
  const auto stalled = MakeRuntime({"reference"}, {.work_queue = queue});
  const TensorHandle x = Iota({1 << 16});
  const Results pending = stalled->Execute("ref.Counter", {});
  const TensorHandle sum = stalled->Execute("ref.Add", {x, x})[0];
  const size_t queued = queue->size();
  {
    const auto other = MakeRuntime({"reference"});
    Ok(other->Execute("ref.Counter", {}).Await());
    CHECK(Read(*other, other->Execute("ref.Add", {x, x})[0])[3] == 6);
    Ok(other->Synchronize());
  }
  CHECK(queue->size() == queued);
  CHECK_FALSE(sum.IsReady());
  queue->Drain();
  Ok(pending.Await());
  CHECK(Read(*stalled, sum)[3] == 6);
}

}  // namespace
}  // namespace gangway::test
