// Async values, promises, and the thread pool.
#include "gangway/async.h"

#include <latch>
#include <stdexcept>
#include <thread>

#include "gangway/work_queue.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

// Sanitized frames are large and slow, so a tenth as many overflow the stack just as surely.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr int kChainLength = 100'000;
#else
constexpr int kChainLength = 1'000'000;
#endif

int PlusOne(int value) { return value + 1; }

TEST_CASE("continuations run once, in order, when the value is set or at once after that") {
  Promise<int> promise;
  const Async<int> value = promise.async();
  std::vector<int> seen;
  const auto watch = [&](int tag) {
    value.OnReady([&, tag](const absl::StatusOr<int>& result) { seen.push_back(*result + tag); });
  };
  watch(1);
  watch(2);
  CHECK((!value.IsReady() && seen.empty()));
  CHECK(promise.Set(10));
  CHECK_FALSE(promise.Set(20));
  watch(3);
  CHECK(seen == std::vector{11, 12, 13});
}

TEST_CASE("Then takes a value, a StatusOr or an Async, from a ready or a pending source") {
  for (const bool ready : {false, true}) {
    Promise<int> first;
    Promise<std::string> second;
    const Async<size_t> size =
        (ready ? Async<int>(1) : first.async())
            .Then(PlusOne)
            .Then([](int n) { return absl::StatusOr<int>(n * 2); })
            .Then([&](int n) {
              return second.async().Then([n](const std::string& text) { return text.size() + n; });
            });
    first.Set(1);
    CHECK_FALSE(size.IsReady());
    second.Set("abc");
    CHECK(Ok(size) == 7);
  }
}

TEST_CASE("an error reaches its dependants unchanged, and nothing else") {
  Promise<int> promise;
  int calls = 0;
  const Async<int> dependant =
      promise.async()
          .Then([](int) { return absl::StatusOr<int>(absl::NotFoundError("gone")); })
          .Then([&](int) { return ++calls; });
  const Async<int> sibling = promise.async().Then(PlusOne);
  promise.Set(1);
  CHECK(dependant.Await().status() == absl::NotFoundError("gone"));
  CHECK(calls == 0);
  CHECK(Ok(sibling) == 2);
}

TEST_CASE("what a function throws becomes its result") {
  const Async<int> one = 1;
  Fails(one.Then([](int) -> int { throw std::runtime_error("oops"); }), {"threw", "oops"});
  Fails(one.Then([](int) -> int { throw 7; }), {"other than a std::exception"});
  CHECK(absl::IsResourceExhausted(
      one.Then([](int) -> int { throw std::bad_alloc(); }).Await().status()));
}

TEST_CASE("abandoning skips the function and reaches dependants, but not the source") {
  Promise<int> promise;
  int calls = 0;
  const Async<int> middle = promise.async().Then([&](int) { return ++calls; });
  const Async<int> last = middle.Then(PlusOne);
  CHECK(middle.Abandon());
  CHECK(absl::IsCancelled(last.Await().status()));
  CHECK(promise.Set(5));
  CHECK(calls == 0);
  CHECK_FALSE(promise.async().Abandon());
  CHECK(Ok(promise.async()) == 5);
  CHECK_FALSE(Async<int>(1).Abandon());
}

TEST_CASE("a producer can tell that its result is cancelled or unwanted") {
  Promise<int> promise;
  CHECK_FALSE(promise.HasConsumers());
  const Async<int> value = promise.async();
  CHECK((promise.HasConsumers() && !promise.IsSet()));
  value.Abandon();
  CHECK((promise.IsSet() && !promise.Set(1)));
}

TEST_CASE("a promise that is dropped fails its consumers and frees their captures") {
  const Releases releases;
  Promise<int> promise;
  const Async<int> value = promise.async().Then([owner = releases.Owner()](int n) { return n; });
  promise = Promise<int>();
  Fails(value, {"dropped"});
  CHECK(releases.count() == 1);
}

TEST_CASE("a chain of a million does not overflow the stack") {
  Promise<int> head;
  Async<int> tail = head.async();
  for (int i = 0; i < kChainLength; ++i) tail = tail.Then(PlusOne);
  SECTION("when it is resolved") {
    head.Set(0);
    CHECK(Ok(tail) == kChainLength);
  }
  SECTION("when it fails") {
    head.Set(absl::DataLossError("lost"));
    Fails(tail, {"lost"});
  }
  SECTION("when it is cancelled") {
    head.async().Abandon();
    Fails(tail, {"cancelled"});
  }
  SECTION("when both its ends are dropped") {
    const Releases releases;
    tail.OnReady([owner = releases.Owner()](const absl::StatusOr<int>&) {});
    tail = 0;
    head = Promise<int>();
    CHECK(releases.count() == 1);
  }
}

TEST_CASE("a loop whose every turn returns the next does not overflow the stack") {
  struct Loop {
    Async<int> Turn(int turn) {
      if (turn == kChainLength / 4) return turn;
      return tick.async().Then([this, turn](int) { return Turn(turn + 1); });
    }
    Promise<int> tick;
  } loop;
  const Async<int> result = loop.Turn(0);
  while (!result.IsReady()) std::exchange(loop.tick, {}).Set(0);
  CHECK(Ok(result) == kChainLength / 4);
}

TEST_CASE("a continuation may wait for one that comes after it") {
  Promise<int> promise;
  Async<int> later = 0;
  const Async<int> earlier = promise.async().Then([&](int) { return later.Await(); });
  later = promise.async().Then(PlusOne);
  promise.Set(1);
  CHECK(Ok(earlier) == 2);
}

TEST_CASE("when setting races with cancelling, one wins and every consumer sees its result") {
  std::vector<Promise<int>> promises(2000);
  std::vector<Async<int>> seen;
  seen.reserve(promises.size());
  std::vector<char> set(promises.size());
  std::vector<char> cancelled(promises.size());
  {
    const std::jthread setter([&] {
      for (size_t i = 0; i < promises.size(); ++i) set[i] = promises[i].Set(1) ? 1 : 0;
    });
    const std::jthread canceller([&] {
      for (size_t i = promises.size(); i-- > 0;)
        cancelled[i] = promises[i].async().Abandon() ? 1 : 0;
    });
    for (const Promise<int>& promise : promises) seen.push_back(promise.async().Then(PlusOne));
  }
  size_t agreed = 0;
  for (size_t i = 0; i < promises.size(); ++i) {
    agreed += set[i] != cancelled[i] && seen[i].Await().value_or(0) == 2 * set[i];
  }
  CHECK(agreed == promises.size());
}

TEST_CASE("an error can be read on one thread and last dropped on another") {
  std::optional<Async<int>> failed = absl::DataLossError("lost");
  // Relaxed, so that only the error's own reference count orders the read before the free.
  std::atomic<size_t> length = 0;
  const std::jthread reader([&length, copy = failed]() mutable {
    const size_t seen = copy->Await().status().message().size();
    copy.reset();
    length.store(seen, std::memory_order_relaxed);
  });
  while (length.load(std::memory_order_relaxed) == 0) std::this_thread::yield();
  failed.reset();
  CHECK(length == 4);
}

TEST_CASE("a pool runs as much work at once as it has threads, and no more") {
  std::latch together(3);
  std::atomic<int> running = 0;
  std::atomic<int> excess = 0;
  std::shared_ptr<WorkQueue> pool = MakeThreadPool(3);
  for (int i = 0; i < 300; ++i) {
    pool->Submit([&, i] {
      if (++running > 3) ++excess;
      i < 3 ? together.arrive_and_wait() : std::this_thread::yield();
      --running;
    });
  }
  pool = nullptr;
  CHECK(together.try_wait());
  CHECK(excess == 0);
}

TEST_CASE("destroying a pool finishes its work, and the work that that submits") {
  std::atomic<int> done = 0;
  std::shared_ptr<WorkQueue> pool = MakeThreadPool();
  for (int i = 0; i < 200; ++i) {
    pool->Submit([&, queue = pool.get()] { queue->Submit([&] { ++done; }); });
  }
  pool = nullptr;
  CHECK(done == 200);
}

TEST_CASE("a worker that awaits later work is made up for") {
  std::vector<Promise<int>> promises(20);
  const std::shared_ptr<WorkQueue> pool = MakeThreadPool(1);
  for (size_t i = 0; i < promises.size(); ++i) {
    pool->Submit([&, i] {
      promises[i].Set(i + 1 == promises.size() ? 1 : *promises[i + 1].async().Await() + 1);
    });
  }
  CHECK(Ok(promises[0].async()) == 20);
}

TEST_CASE("a pool can be destroyed by its own work") {
  Promise<int> promise;
  const Async<int> finished = promise.async();
  const auto last_reference = std::make_shared<std::shared_ptr<WorkQueue>>(MakeThreadPool(1));
  Promise<int> submitted;
  (*last_reference)
      ->Submit([last_reference, go = submitted.async(), promise = std::move(promise)]() mutable {
        int later = go.Await().value();
        (*last_reference)->Submit([&later] { ++later; });
        last_reference->reset();
        promise.Set(later);
      });
  submitted.Set(0);
  CHECK(Ok(finished) == 1);
}

}  // namespace
}  // namespace gangway::test
