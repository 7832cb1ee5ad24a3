// The order of a plugin's GPU work. Each check gives the plugin one chance to leave work unordered,
// and the simulator reports that whether or not the timing went wrong.
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "bridged.h"

namespace gangway::testing {
namespace {

// Keeps the runtime's stream still, since work that the host happens to see finish counts as
// ordered. A plugin may block on that stream, so the hold also ends by itself.
std::jthread HoldStream(const Subject& subject, const Bridged& with) {
  // Nothing waits for a hidden stream unless the plugin does.
  if (!subject.Has(GW_LEGACY_TAKES_STREAM)) return {};
  const Ref<Stream> stream = Ok(with.runtime->stream(with.device));
  GW_SIMULATOR(subject, gw_sim_hold_stream)(stream->native());
  return std::jthread([&subject, stream](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, std::chrono::seconds(2),
                                           [] { return false; });
    GW_SIMULATOR(subject, gw_sim_release_stream)(stream->native());
  });
}

// A runtime whose plugin has added on the GPU before, and a vector that is ready there.
struct Adder : Bridged {
  Adder(const Subject& subject, Device device) : Bridged(subject, device) {
    subject.NeedSimulator();
    add = subject.Op(Role::kAdd);
    NeedKernel(add, 2);
    x = HandleOf(Put(Counting({3})));
  }

  // Both return when their work is queued.
  TensorHandle Double(const TensorHandle& tensor) const {
    TensorHandle sum = runtime->Execute(add, {tensor, tensor})[0];
    Ok(sum.Await());
    return sum;
  }
  TensorHandle Copy(const TensorHandle& tensor) const {
    return HandleOf(Dense(tensor, CopyPolicy::kAlways));
  }

  void ExpectDoubled(const TensorHandle& sum) const {
    ExpectFloats(Fetch(sum), {0, 2, 4}, "the sum");
  }

  const char* add = nullptr;
  TensorHandle x;
};

void WaitsForInputs(const Subject& subject, Device device) {
  const Adder with(subject, device);
  std::jthread hold = HoldStream(subject, with);
  const TensorHandle pending = with.Copy(with.x);
  const TensorHandle sum = with.Double(pending);
  hold = {};
  with.ExpectDoubled(sum);
}

void OrdersResults(const Subject& subject, Device device) {
  const Adder with(subject, device);
  std::jthread hold = HoldStream(subject, with);
  const TensorHandle sum = with.Double(with.x);
  const TensorHandle copy = with.Copy(sum);
  hold = {};
  with.ExpectDoubled(copy);
}

void KeepsResultsInUse(const Subject& subject, Device device) {
  const Adder with(subject, device);
  std::jthread hold = HoldStream(subject, with);
  const TensorHandle copy = with.Copy(with.Double(with.x));
  hold = {};
  with.ExpectDoubled(copy);
}

void FinishesWithInputs(const Subject& subject, Device device) {
  Adder with(subject, device);
  std::jthread hold = HoldStream(subject, with);
  const TensorHandle sum = with.Double(with.x);
  with.x = {};
  hold = {};
  with.Drain();
  with.ExpectDoubled(sum);
}

void LeavesNothing(const Subject& subject, Device device) {
  const auto use = [&] {
    const Adder with(subject, device);
    with.ExpectDoubled(with.Double(with.x));
  };
  // A framework may keep what it makes first for the life of the process.
  use();
  const std::string reports = subject.TakeStreamReports();
  Expect(reports.empty(), "its GPU work is wrong", reports);
  GW_SIMULATOR(subject, gw_sim_reset)();
  use();
  Expect(GW_SIMULATOR(subject, gw_sim_check_leaks)() == 0,
         "a second instance took more from the driver than it gave back");
}

}  // namespace

std::vector<Check> StreamChecks() {
  constexpr Check::Scope kEachGpu = Check::kEachGpu;
  return {
      {"an op waits for the work that makes its input", kEachGpu, WaitsForInputs},
      {"work that reads a result waits for the op", kEachGpu, OrdersResults},
      {"a result is not freed while work reads it", kEachGpu, KeepsResultsInUse},
      {"an input is not given back while the op reads it", kEachGpu, FinishesWithInputs},
      {"an instance leaks no memory, stream or event", kEachGpu, LeavesNothing},
  };
}

}  // namespace gangway::testing
