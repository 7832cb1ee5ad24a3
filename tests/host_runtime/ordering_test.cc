// Handles, and the ordering of the tasks that use them, with a scheduler that the test controls.
#include "host_runtime/internal/async/handle_state.h"

#include <functional>
#include <random>

#include "gangway/string_tensor.h"
#include "gangway/tensor_handle.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

DenseHostTensor Cell(uint32_t value) { return Host<uint32_t>({}, {value}); }
uint32_t& ValueOf(const AnyTensor& cell) {
  return *static_cast<uint32_t*>(cell.As<DenseHostTensor>()->MutableData().value());
}

// Issues ops on scalar cells the way that dispatch does, and holds those that are ready.
class Machine {
 public:
  using Body = std::function<absl::StatusOr<AnyTensor>(const AnyTensor&, const AnyTensor&)>;

  // `access` is to `a`. It only reads `b`.
  TensorHandle Issue(Access access, const TensorHandle& a, const TensorHandle& b, Body body) {
    return MakeRef<Op>(*this, access, a, b, std::move(body))->Start();
  }
  TensorHandle Mix(const TensorHandle& a, const TensorHandle& b) {
    return Issue(Access::kRead, a, b,
                 [](auto& x, auto& y) { return Cell(ValueOf(x) * 31 + ValueOf(y)); });
  }
  TensorHandle MixInto(const TensorHandle& a, const TensorHandle& b) {
    return Issue(Access::kWrite, a, b, [](auto& x, auto& y) {
      ValueOf(x) = ValueOf(x) * 31 + ValueOf(y);
      return x;
    });
  }
  // Nothing says in advance that the result aliases `a`.
  TensorHandle View(const TensorHandle& a, const TensorHandle& b) {
    return Issue(Access::kRead, a, b, [](auto& x, auto&) { return x; });
  }
  TensorHandle Fail(Access access, const TensorHandle& a) {
    return Issue(access, a, a, [](auto&, auto&) { return absl::InternalError("it broke"); });
  }

  size_t num_ready() const { return ready_.size(); }
  void Run(size_t index) {
    std::swap(ready_[index], ready_.back());
    const Ref<Op> op = std::move(ready_.back());
    ready_.pop_back();
    op->Run();
  }
  void Drain() {
    while (!ready_.empty()) Run(ready_.size() - 1);
  }

 private:
  class Op final : public internal::Task {
   public:
    Op(Machine& machine, Access access, TensorHandle a, TensorHandle b, Body body)
        : Task(machine.sequencer_),
          machine_(machine),
          access_(access),
          a_(std::move(a)),
          b_(std::move(b)),
          body_(std::move(body)) {}

    TensorHandle Start() {
      Issue({{a_.state().order(&sequencer()), access_},
             {b_.state().order(&sequencer()), Access::kRead}});
      result_ = MakeRef<internal::HandleState>(AddResult());
      return TensorHandle(result_);
    }
    void Run() {
      const absl::StatusOr<AnyTensor> a = a_.state().Get(number());
      const absl::StatusOr<AnyTensor> b = b_.state().Get(number());
      const absl::StatusOr<AnyTensor> value = !a.ok() ? a : !b.ok() ? b : body_(*a, *b);
      if (!value.ok() && access_ == Access::kWrite) {
        a_.state().order()->Poison(
            MakeRef<internal::Failure>(value.status(), sequencer(), number()));
      }
      const std::optional<Alias> alias = result_->Set(value);
      Finish(alias ? absl::MakeConstSpan(&*alias, 1) : absl::Span<const Alias>());
    }

   private:
    void Ready() override { machine_.ready_.push_back(Ref<Op>::Share(this)); }

    Machine& machine_;
    Access access_;
    TensorHandle a_;
    TensorHandle b_;
    Body body_;
    Ref<internal::HandleState> result_;
  };

  Ref<internal::Sequencer> sequencer_ = MakeRef<internal::Sequencer>();
  std::vector<Ref<Op>> ready_;
};

TEST_CASE("a typed view of a handle is checked, and shares its tensor") {
  const DenseHostTensor tensor = Iota({2, 3});
  const TensorHandle handle = tensor;
  CHECK(handle.IsReady());
  CHECK(Ok(handle.Await<DenseHostTensor>()).data() == tensor.data());
  Fails(handle.Await<StringHostTensor>(), {"float32[2,3] on cpu:0", "dense_host", "string_host"});
  CHECK(Ok(handle.Await()).As<StringHostTensor>() == nullptr);
}

TEST_CASE("a handle carries the error that it was made from") {
  Fails(TensorHandle().Await(), {"never given a tensor"});
  Fails(TensorHandle(DenseHostTensor::Allocate(DType::kInt8, {-1})).Await<DenseHostTensor>(),
        {"negative"});
  Promise<DenseHostTensor> promise;
  const TensorHandle handle = promise.async();
  promise = {};
  Fails(handle.Await(), {"dropped"});
}

TEST_CASE("a promised tensor holds back its readers, who may wait for each other") {
  Promise<DenseHostTensor> promise;
  const TensorHandle handle = promise.async();
  Async<AnyTensor> later = absl::UnknownError("not read yet");
  const Async<AnyTensor> earlier = handle.Read().Then([&](auto&) { return later.Await(); });
  later = handle.Read();
  CHECK_FALSE((handle.IsReady() || earlier.IsReady()));
  promise.Set(Cell(7));
  CHECK(ValueOf(Ok(earlier)) == 7);
  CHECK(handle.IsReady());
}

TEST_CASE("reads overlap, and a write comes between those before and after it") {
  Machine machine;
  const DenseHostTensor cell = Cell(1);
  const TensorHandle x = cell;
  const TensorHandle before[] = {machine.Mix(x, x), machine.Mix(x, x)};
  CHECK((machine.num_ready() == 2 && x.IsReady()));
  machine.MixInto(x, Cell(2));
  const TensorHandle after = machine.Mix(cell, Cell(0));  // by another handle of the same buffer
  CHECK((machine.num_ready() == 2 && !x.IsReady()));
  machine.Drain();
  CHECK(ValueOf(Ok(before[0].Await())) == 32);
  CHECK(ValueOf(Ok(after.Await())) == 33 * 31);
}

TEST_CASE("a write to a pending view holds back later readers of its base") {
  Machine machine;
  const TensorHandle base = Cell(1);
  const TensorHandle view = machine.View(machine.View(base, Cell(0)), Cell(0));
  CHECK(base.IsReady());
  machine.MixInto(view, Cell(2));
  CHECK_FALSE(base.IsReady());
  machine.Drain();
  CHECK(ValueOf(Ok(base.Await())) == 33);
}

TEST_CASE(
    "a failed write poisons its order until someone hears of it, and a failed read does not") {
  Machine machine;
  const TensorHandle x = Cell(1);
  const TensorHandle view = machine.View(x, x);
  machine.Fail(Access::kRead, x);
  const TensorHandle before = machine.Mix(x, x);
  machine.Fail(Access::kWrite, view);
  const TensorHandle after = machine.Mix(x, x);
  machine.Drain();
  CHECK(ValueOf(Ok(before.Await())) == 32);
  Fails(view.Await(), {"it broke"});
  Fails(after.Await(), {"it broke"});
  CHECK(ValueOf(Ok(x.Await())) == 1);
}

TEST_CASE("a long chain of views and writes runs and is dropped on a flat stack") {
  Machine machine;
  const TensorHandle zero = Cell(0);
  const TensorHandle base = Cell(0);
  TensorHandle view = base;
  for (int i = 0; i < 20'000; ++i) view = machine.View(view, zero);
  machine.MixInto(view, Cell(5));
  machine.Drain();
  CHECK(ValueOf(Ok(base.Await())) == 5);
}

TEST_CASE("random programs on two sequencers, run in any order, give the results of issue order") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Machine machines[2];
    std::vector<TensorHandle> handles;
    std::vector<std::shared_ptr<uint32_t>> model;
    for (uint32_t value = 1; value <= 3; ++value) {
      handles.emplace_back(Cell(value));
      model.push_back(std::make_shared<uint32_t>(value));
    }
    const auto run_one = [&] {
      Machine& machine = machines[random() % 2];
      if (machine.num_ready() != 0) machine.Run(random() % machine.num_ready());
    };
    for (int step = 0; step < 30; ++step) {
      Machine& machine = machines[random() % 2];
      const size_t a = random() % handles.size();
      const size_t b = random() % handles.size();
      const uint32_t mixed = *model[a] * 31 + *model[b];
      const size_t kind = random() % 3;
      handles.push_back(kind == 0   ? machine.Mix(handles[a], handles[b])
                        : kind == 1 ? machine.MixInto(handles[a], handles[b])
                                    : machine.View(handles[a], handles[b]));
      model.push_back(kind == 0 ? std::make_shared<uint32_t>(mixed) : model[a]);
      if (kind == 1) *model[a] = mixed;
      while (random() % 4 < seed % 4) run_one();
    }
    while (machines[0].num_ready() + machines[1].num_ready() != 0) run_one();

    std::vector<uint32_t> expected;
    std::vector<uint32_t> actual;
    for (size_t i = 0; i < handles.size(); ++i) {
      expected.push_back(*model[i]);
      actual.push_back(handles[i].IsReady() ? ValueOf(handles[i].Await().value()) : 0);
    }
    REQUIRE(actual == expected);
  }
}

TEST_CASE("a write drops the cached conversions of every handle of the buffer") {
  const Releases releases;
  const DenseHostTensor tensor = Iota({2});
  std::vector<TensorHandle> handles = {tensor, tensor, tensor};
  for (const TensorHandle& handle : handles) {
    handle.state().CacheConversion({releases.Lend(tensor), /*copied=*/true}, &tensor);
  }
  const auto any = [](const auto& /*conversion*/) { return true; };
  handles.erase(handles.begin() + 1);
  CHECK(releases.count() == 1);
  CHECK(handles[0].state().FindConversion(any));
  Ok(tensor.MutableData());
  CHECK(releases.count() == 3);
  CHECK_FALSE(handles[0].state().FindConversion(any));
}

}  // namespace
}  // namespace gangway::test
