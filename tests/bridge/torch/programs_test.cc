// The property: a program gives what plain ATen gives, bit for bit, however its ops are scheduled.
// GANGWAY_TEST_PROGRAMS sets how many programs run.
#include <chrono>
#include <cstdlib>
#include <future>
#include <map>
#include <random>

#include "gangway/elements.h"
#include "tests/bridge/torch/fixture.h"
#include "tests/bridge/torch/program.h"

namespace gangway::test {
namespace {

constexpr Partners kPartners = {HAVE_REFERENCE, HAVE_TENSORFLOW, HAVE_CUDA};

// Holds work, and runs it in a random order when told to.
class ShuffledQueue final : public WorkQueue {
 public:
  void Submit(Work work) override {
    const std::lock_guard lock(mutex_);
    work_.push_back(std::move(work));
  }

  // Returns false if there was none.
  bool RunOne(std::mt19937& random) {
    std::unique_lock lock(mutex_);
    if (work_.empty()) return false;
    std::swap(work_[random() % work_.size()], work_.back());
    Work next = std::move(work_.back());
    work_.pop_back();
    lock.unlock();
    std::move(next)();
    return true;
  }

 private:
  std::mutex mutex_;
  std::vector<Work> work_;
};

// Issues a program to a runtime. Inputs arrive late, at random.
class Player {
 public:
  Player(const Torch& torch, ShuffledQueue& queue, uint32_t seed)
      : torch_(torch), queue_(queue), random_(seed) {}

  void Play(const Program& program) {
    const uint32_t patience = 1U << (random_() % 7);
    for (const Program::Step& step : program.steps) {
      Issue(step);
      while (random_() % patience == 0 && Advance()) continue;
    }
    while (Advance()) continue;
    // A transfer ends on another thread, and may then give the queue more work.
    auto done = std::async(std::launch::async, [&] { return torch_.runtime->Synchronize(); });
    while (done.wait_for(std::chrono::microseconds(100)) != std::future_status::ready) {
      while (Advance()) continue;
    }
    Ok(done.get());
    for (const TensorHandle& output : program.outputs) {
      INFO("t" << program.numbers.at(&output.state()));
      Compare(output);
    }
    for (const Results& failure : failures_) CHECK_FALSE(failure.Await().ok());
  }

 private:
  Value Ours(Value value) {
    if (const auto* tensor = value.As<TensorHandle>()) return ours_.at(&tensor->state());
    if (auto* items = value.As<Value::List>()) {
      for (Value& item : *items) item = Ours(item);
    }
    return value;
  }

  TensorHandle Input(const Program::Step& step) {
    const Aten copy = Aten::CopyOf(*step.input);
    TensorHandle input = step.adopted ? torch_.Adopt(copy) : copy.ToHost();
    if (random_() % 4 == 0) return input;
    return late_.emplace_back(Promise<AnyTensor>(), Ok(input.Await())).first.async();
  }

  void Issue(const Program::Step& step) {
    const Value::List args = *Ours(step.args).As<Value::List>();
    const auto keep = [&](size_t i, const TensorHandle& result) {
      ours_[&step.results[i].state()] = result;
    };
    switch (step.kind) {
      case Program::Step::kInput:
        return keep(0, Input(step));
      case Program::Step::kConvert:
        return keep(0, torch_.runtime->Convert(*args[0].As<TensorHandle>(), step.name.c_str(),
                                               {.copy = step.copy}));
      case Program::Step::kDrop:
        return void(ours_.erase(&step.args[0].As<TensorHandle>()->state()));
      case Program::Step::kOp:
        std::vector<Attr> attrs = step.attrs;
        for (Attr& attr : attrs) attr.value = Ours(attr.value);
        const Results results = torch_.runtime->Execute(step.name, args, attrs);
        for (size_t i = 0; i < step.results.size(); ++i) keep(i, results[i]);
        if (step.fails) failures_.push_back(results);
    }
  }

  // Runs one piece of work or delivers one input. Returns false if neither is left.
  bool Advance() {
    if ((late_.empty() || random_() % 4 != 0) && queue_.RunOne(random_)) return true;
    if (late_.empty()) return false;
    std::swap(late_[random_() % late_.size()], late_.back());
    late_.back().first.Set(late_.back().second);
    late_.pop_back();
    return true;
  }

  void Compare(const TensorHandle& output) {
    const Aten expected = Ok(output.Await<Aten>());
    const DenseHostTensor result = torch_.Dense(ours_.at(&output.state()));
    REQUIRE(Name(result.dtype()) == Name(expected.dtype()));
    REQUIRE(ToInts(result.shape()) == ToInts(expected.shape()));
    const DenseHostTensor values = expected.ToHost();
    if (BytesOf(result) != BytesOf(values))
      FAIL(ToString(result) << " is not " << ToString(values));
    for (size_t i = 0; i < result.shape().size() && !expected.is_lazy(); ++i) {
      if (result.shape()[i] < 2 || result.num_elements() == 0) continue;
      REQUIRE(result.strides()[i] == expected.strides()[i]);
    }
  }

  const Torch& torch_;
  ShuffledQueue& queue_;
  std::mt19937 random_;
  std::map<const void*, TensorHandle> ours_;  // by the plain tensor's handle
  std::vector<std::pair<Promise<AnyTensor>, AnyTensor>> late_;
  std::vector<Results> failures_;
};

TEST_CASE("random programs match plain ATen bit for bit") {
  const bool shuffled = GENERATE(true, false);
  const auto queue = std::make_shared<ShuffledQueue>();
  RuntimeOptions options = {.work_queue = shuffled ? queue : MakeThreadPool(4)};
  if (kPartners.gpu) options.gpu = Ok(Gpu::Open({.driver = "simulated"}));
  const Torch torch(std::move(options));
  if (kPartners.reference) Ok(torch.runtime->LoadPlugin("reference"));
  if (kPartners.tensorflow) Ok(torch.runtime->LoadPlugin("tensorflow"));

  const char* wanted = std::getenv("GANGWAY_TEST_PROGRAMS");
  const uint32_t count = wanted != nullptr ? std::stoul(wanted) : 200;
  for (uint32_t seed = 0; seed < count; ++seed) {
    const Program program = MakeProgram(seed, kPartners);
    INFO("seed " << seed << (shuffled ? ", shuffled:\n" : ", on a pool:\n") << program.listing);
    SeedAten(seed);
    Player(torch, *queue, seed).Play(program);
  }
  const Report report = torch.runtime->report();
  CHECK(report.native_ops > count);
  CHECK(report.fallback_ops > count);
}

}  // namespace
}  // namespace gangway::test
