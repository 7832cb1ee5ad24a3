// The work queue: how well ops overlap on it, and whether a long one makes each op dearer.
#include <malloc.h>

#include <array>
#include <memory>

#include "rows.h"

namespace gangway::bench {
namespace {

// PyTorch scans one row on one thread, and this many elements take about a millisecond.
constexpr std::string_view kScan = "aten::logcumsumexp";
constexpr int64_t kScanned = 40'000;
constexpr int kScansInChain = 10;

float LastOf(Runtime& runtime, const TensorHandle& tensor) {
  const DenseHostTensor dense = Must(runtime.Get<DenseHostTensor>(tensor));
  return static_cast<const float*>(dense.data())[kScanned - 1];
}

Contest Overlap() {
  const std::shared_ptr<Runtime> runtime = Must(Runtime::Create());
  Must(runtime->LoadPlugin("torch"));
  const auto filled = [](float value) -> TensorHandle {
    return DenseHostTensor::FromValues<float>({kScanned}, std::vector<float>(kScanned, value));
  };
  const std::array starts = {filled(1), filled(2)};
  const auto in_turn = [=] {
    std::array<float, 2> ends{};
    for (size_t chain = 0; chain < starts.size(); ++chain) {
      TensorHandle x = starts[chain];
      for (int i = 0; i < kScansInChain; ++i)
        x = *Must(runtime->ExecuteSync(kScan, {x, 0}))[0].As<TensorHandle>();
      ends[chain] = LastOf(*runtime, x);
    }
    return ends;
  };
  const auto together = [=] {
    std::array chains = starts;
    for (TensorHandle& x : chains) {
      for (int i = 0; i < kScansInChain; ++i) x = runtime->Execute(kScan, {x, 0})[0];
    }
    return std::array{LastOf(*runtime, chains[0]), LastOf(*runtime, chains[1])};
  };
  const std::array<float, 2> expected = in_turn();
  return {[=] { Expect(together() == expected, "a wrong scan"); },
          [=] { Expect(in_turn() == expected, "a wrong scan"); }, 2 * kScansInChain,
          2 * kScansInChain};
}

enum class Ending : uint8_t { kRun, kFailed, kDestroyed };

// Issues a chain of small adds behind a promise, so that all are pending at once, and ends it.
void PendingChain(int length, Ending ending) {
  std::unique_ptr<Runtime> runtime = Must(Runtime::Create());
  const TensorHandle one = Small(1);
  Promise<DenseHostTensor> promise;
  TensorHandle sum = promise.async();
  for (int i = 0; i < length; ++i) sum = runtime->Execute("tf.AddV2", {sum, one})[0];
  switch (ending) {
    case Ending::kRun:
      promise.Set(Small(0));
      return Expect(First(Must(sum.Await<DenseHostTensor>())) == static_cast<float>(length),
                    "a wrong sum");
    case Ending::kFailed:
      promise.Set(absl::DataLossError("lost"));
      return Expect(absl::IsDataLoss(sum.Await().status()), "the error did not arrive");
    case Ending::kDestroyed:
      runtime.reset();
      return Expect(absl::IsCancelled(sum.Await().status()), "the chain was not cancelled");
  }
}

template <Ending ending>
Contest Pending() {
  constexpr int kMany = 100'000;
  constexpr int kFew = 10'000;
  const auto run = [](int length) {
    PendingChain(length, ending);
    malloc_trim(0);  // or the other side would pay for merging what this one has freed
  };
  return {[=] { run(kMany); }, [=] { run(kFew); }, kMany, kFew};
}

}  // namespace

std::vector<Row> QueueRows() {
  return {
      {"overlap", "one chain after the other", Overlap},
      {"pending_100000", "10,000 pending", Pending<Ending::kRun>},
      {"pending_100000_failed", "10,000 pending", Pending<Ending::kFailed>},
      {"pending_100000_destroyed", "10,000 pending", Pending<Ending::kDestroyed>},
  };
}

}  // namespace gangway::bench
