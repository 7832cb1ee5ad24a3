// Who hears of a write or a stateful op that fails, and what becomes of its tensor.
#include <catch2/generators/catch_generators_range.hpp>

#include "gate.h"

namespace gangway::test {
namespace {

struct Writer {
  std::vector<std::string> reported;
  std::shared_ptr<ManualQueue> queue = std::make_shared<ManualQueue>();
  std::unique_ptr<Runtime> runtime = MakeRuntime(
      {"reference"}, {.work_queue = queue, .on_error = [this](const absl::Status& error) {
                        reported.emplace_back(error.message());
                      }});
  TensorHandle x = Host({2}, {1, 2});
  TensorHandle one = Host({2}, {1, 1});
  TensorHandle wrong = Iota({3});
  TensorHandle read_only = Releases().Lend(Iota({2}), 0, {.read_only = true});
};

TEST_CASE_METHOD(Writer, "Synchronize tells of failed writes once, and of no failed pure op") {
  for (int i = 0; i < 3; ++i) (void)runtime->Execute("ref.AddInPlace", {read_only, one});
  (void)runtime->Execute("ref.Add", {x, wrong});
  queue->Drain();
  Fails(runtime->Synchronize(), {"3 writes", "ref.AddInPlace", "read-only", "failed_writes_test"});
  Ok(runtime->Synchronize());
  runtime = nullptr;
  CHECK(reported.empty());
}

TEST_CASE_METHOD(Writer, "each kind of lost effect reaches Synchronize") {
  const Variable variable(DType::kInt32);
  const int kind = GENERATE(range(0, 5));
  if (kind == 0) (void)runtime->Execute("ref.AddInPlac", {x, one});
  if (kind == 1) (void)runtime->Execute("ref.AddInPlace", {x, one, one});
  if (kind == 2) (void)runtime->Execute("ref.Counter", {x});
  if (kind == 3) (void)runtime->Assign(variable, x);
  if (kind == 4)
    (void)runtime->Execute("ref.AddInPlace", {x, runtime->Execute("ref.Add", {one, wrong})[0]});
  queue->Drain();
  CHECK(Read(*runtime, x) == Floats{1, 2});  // No write began.
  CHECK_FALSE(runtime->Synchronize().ok());
  Ok(runtime->Synchronize());
}

TEST_CASE_METHOD(Writer, "an error that has been delivered is over, and the tensor is usable") {
  const TensorHandle view = runtime->Execute("ref.Identity", {x})[0];
  const Results write = runtime->Execute("ref.AddInPlace", {x, wrong});
  const TensorHandle issued_before = runtime->Execute("ref.Sum", {x})[0];
  queue->Drain();
  const int way = GENERATE(range(0, 7));
  absl::Status heard;
  if (way == 0) heard = write.Await().status();
  if (way == 1) write.values().OnReady([&](const auto& values) { heard = values.status(); });
  if (way == 2) heard = view.Await().status();
  if (way == 3) heard = runtime->Get(x, "reference").status();
  if (way == 4) heard = issued_before.Await().status();
  if (way == 5) heard = runtime->ExecuteSync("ref.Sum", {view}).status();
  if (way == 6) heard = runtime->Synchronize();
  Fails(heard, {"ref.AddInPlace"});
  Ok(runtime->ExecuteSync("ref.AddInPlace", {x, one}));
  CHECK(Read(*runtime, view) == Floats{2, 3});
  Fails(issued_before.Await(), {"ref.AddInPlace"});
  Ok(runtime->Synchronize());
}

TEST_CASE_METHOD(Writer,
                 "an op that was issued before the error was delivered fails all the same") {
  Promise<DenseHostTensor> later;
  const Results write = runtime->Execute("ref.AddInPlace", {x, wrong});
  const TensorHandle sum = runtime->Execute("ref.Add", {x, later.async()})[0];
  queue->Drain();
  Fails(write.Await(), {"ref.AddInPlace"});
  CHECK(Read(*runtime, x) == Floats{1, 2});
  later.Set(Iota({2}));
  queue->Drain();
  Fails(sum.Await(), {"ref.AddInPlace"});
}

TEST_CASE_METHOD(Writer, "passing an error on is not hearing it") {
  const Results write = runtime->Execute("ref.AddInPlace", {x, wrong});
  queue->Drain();
  const TensorHandle chained = x.Read().Then([](const AnyTensor& same) { return same; });
  (void)runtime->Execute("ref.Add", {write[0], chained})[0];
  (void)runtime->Convert(x, "reference");
  queue->Drain();
  Fails(runtime->Synchronize(), {"ref.AddInPlace"});
}

TEST_CASE_METHOD(Writer, "a cancelled write leaves its tensor, and needs no telling") {
  CHECK(runtime->Execute("ref.AddInPlace", {x, one}).Cancel());
  CHECK(Read(*runtime, x) == Floats{1, 2});
  Ok(runtime->Synchronize());
}

TEST_CASE_METHOD(Writer, "a runtime's end finishes the writes that can run, and reports the rest") {
  const Promise<DenseHostTensor> unset;
  const TensorHandle two = runtime->Execute("ref.Add", {one, one})[0];
  const TensorHandle unneeded = runtime->Execute("ref.Add", {two, two})[0];
  for (int i = 0; i < 10; ++i) (void)runtime->Execute("ref.AddInPlace", {x, two});
  const Results counted = runtime->Execute("ref.Counter", {});
  (void)runtime->Execute("ref.AddInPlace", {read_only, one});
  (void)runtime->Execute("ref.AddInPlace", {x, unset.async()});
  runtime = nullptr;  // Nobody serves its queue.
  CHECK(Ok(Ok(x.Await<DenseHostTensor>()).ToVector<float>()) == Floats{21, 22});
  Ok(counted.Await());
  Fails(unneeded.Await(), {"cancelled"});
  REQUIRE(reported.size() == 2);
  CHECK(reported[0].find("read-only") != std::string::npos);
  CHECK(reported[1].find("runtime was destroyed") != std::string::npos);
}

TEST_CASE_METHOD(Writer, "unheard failures take bounded memory, and none is lost") {
  for (int i = 0; i < 1500; ++i) (void)runtime->Execute("ref.AddInPlace", {read_only, one});
  queue->Drain();
  CHECK(reported.size() == 1500 - 1024);
  runtime = nullptr;
  CHECK(reported.size() == 1500);
}

}  // namespace
}  // namespace gangway::test
