// Loops that are shared with a work queue, whatever that queue does with them.
#include "host_runtime/internal/kernels/parallel.h"

#include <algorithm>
#include <filesystem>
#include <future>
#include <latch>
#include <stdexcept>

#include "gangway/views.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

using internal::Team;

class ScriptedQueue final : public WorkQueue {
 public:
  explicit ScriptedQueue(std::function<void(Work)> submit) : submit_(std::move(submit)) {}
  void Submit(Work work) override { submit_(std::move(work)); }

 private:
  const std::function<void(Work)> submit_;
};

bool CoversOnce(const Team& team, int64_t count, int64_t grain) {
  std::vector<int> visits(count);
  team.ForEachRange(count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) visits[i] += begin % grain == 0 ? 1 : 2;
  });
  return std::ranges::count(visits, 1) == count;
}

TEST_CASE(
    "a shared loop covers its range once, whether the queue runs, drops or refuses its work") {
  const std::shared_ptr<WorkQueue> queues[] = {
      nullptr, MakeThreadPool(4),
      std::make_shared<ScriptedQueue>([](WorkQueue::Work work) { std::move(work)(); }),
      std::make_shared<ScriptedQueue>([](WorkQueue::Work /*work*/) {}),
      std::make_shared<ScriptedQueue>(
          [](WorkQueue::Work /*work*/) { throw std::runtime_error("full"); })};
  for (const std::shared_ptr<WorkQueue>& queue : queues) {
    for (int64_t count = 0; count < 200; ++count)
      REQUIRE(CoversOnce({queue, 5}, count, 1 + count % 7));
  }
}

TEST_CASE("a shared loop does not wait for a busy queue, and a late helper does nothing") {
  const auto queue = std::make_shared<ManualQueue>();
  int64_t covered = 0;
  Team{queue, 8}.ForEachRange(100, 1, [&](int64_t begin, int64_t end) { covered += end - begin; });
  CHECK(covered == 100);
  CHECK(queue->size() == 1);
  queue->Drain();
  CHECK(covered == 100);
}

TEST_CASE("a shared loop runs on as many threads at once as its team has") {
  const auto pool = MakeThreadPool(8);
  std::latch together(4);
  std::atomic<int> ranges = 0;
  Team{pool, 4}.ForEachRange(100, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    if (ranges++ < 4) together.arrive_and_wait();
  });
  CHECK(together.try_wait());
}

TEST_CASE("every worker of a pool can share a loop with that pool at once") {
  const auto pool = MakeThreadPool(2);
  std::latch both(2);
  std::promise<bool> covered[2];
  for (std::promise<bool>& result : covered) {
    pool->Submit([&, team = Team{pool, 4}] {
      both.arrive_and_wait();
      result.set_value(CoversOnce(team, 1000, 3));
    });
  }
  for (std::promise<bool>& result : covered) CHECK(result.get_future().get());
}

// An op and a copy that are each large enough to share out, done by synchronous calls.
void AddAndTranspose(Runtime& runtime) {
  const DenseHostTensor x = Iota({512, 512});
  const Values sum = Ok(runtime.ExecuteSync("tf.AddV2", {x, x}));
  const DenseHostTensor view = Ok(Permute(Fetch(runtime, *sum[0].As<TensorHandle>()), {1, 0}));
  const Floats values =
      Ok(Ok(runtime.Get<DenseHostTensor>(view, {.copy = CopyPolicy::kAlways})).ToVector<float>());
  int wrong = 0;
  for (int i = 0; i < 512 * 512; ++i)
    wrong += static_cast<int>(values[i]) != 2 * (i % 512 * 512 + i / 512);
  CHECK(wrong == 0);
}

std::set<std::filesystem::path> ThreadsOfProcess() {
  return {std::filesystem::directory_iterator("/proc/self/task"), {}};
}

TEST_CASE("large synchronous calls start no thread, and offer work only to the embedder's queue") {
  const auto before = ThreadsOfProcess();
  const auto queue = std::make_shared<ManualQueue>();
  const auto plain = MakeRuntime({});
  const auto embedded = MakeRuntime({}, {.work_queue = queue});
  AddAndTranspose(*plain);
  AddAndTranspose(*embedded);
  CHECK(std::ranges::includes(before, ThreadsOfProcess()));
  CHECK(queue->size() == (internal::AvailableCores() > 1 ? 2 : 0));
  queue->Drain();
}

}  // namespace
}  // namespace gangway::test
