// Saving calls, and replaying them with no plugin.
#include <unistd.h>

#include <catch2/generators/catch_generators.hpp>
#include <filesystem>
#include <fstream>

#include "gangway/replay.h"
#include "gate.h"

namespace gangway::test {
namespace {

namespace fs = std::filesystem;

// ref.Add and ref.AddInPlace, with `error` added to each element.
std::unique_ptr<Runtime> WithAdditions(float error) {
  auto runtime = MakeRuntime({});
  for (const bool in_place : {false, true}) {
    const Kernel add = [=](KernelCall& call) -> absl::StatusOr<Values> {
      GW_ASSIGN_OR_RETURN(const DenseTensor a, call.Dense(call.args()[0]));
      GW_ASSIGN_OR_RETURN(const DenseTensor b, call.Dense(call.args()[1]));
      GW_ASSIGN_OR_RETURN(const DenseTensor sum,
                          in_place ? a : call.Output(0, a.dtype(), a.shape()));
      const auto at = [](const DenseTensor& x) {
        return static_cast<float*>(const_cast<void*>(x.data()));
      };
      for (int64_t i = 0; i < a.shape()[0]; ++i) at(sum)[i] = at(a)[i] + at(b)[i] + error;
      return Values{in_place ? call.args()[0] : Value(*DenseHostTensor::From(sum))};
    };
    Ok(runtime->AddKernel(in_place ? "ref.AddInPlace" : "ref.Add", add,
                          {.writes = std::vector<size_t>(in_place ? 1 : 0)}));
  }
  return runtime;
}

// "op passed/wrong/calls" for each op.
std::string Replayed(const fs::path& folder, float error = 0) {
  std::string text;
  for (const ReplayedOp& op : Ok(Replay(*WithAdditions(error), folder)))
    text += internal::Cat(op.name, " ", op.passed, "/", op.wrong, "/", op.calls, "; ");
  return text;
}

struct Captured {
  Captured() {
    Ok(runtime->StartCapture(folder));
    for (int i = 0; i < 5; ++i)
      Ok(runtime->ExecuteSync("ref.Add", {Iota({2}), Host({2}, {0.5, static_cast<float>(i)})}));
    Ok(runtime->ExecuteSync("ref.AddInPlace", {Iota({3}), Iota({3})}));
    Ok(runtime->ExecuteSync("ref.Sum", {Iota({3})}));
    Ok(runtime->FinishCapture());
  }
  ~Captured() {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  static constexpr char kAllPass[] = "ref.Add 2/0/2; ref.AddInPlace 1/0/1; ref.Sum 0/0/1; ";
  const fs::path folder = fs::temp_directory_path() / internal::Cat("gangway-capture-", getpid());
  std::unique_ptr<Runtime> runtime = MakeRuntime({"reference"});
};

TEST_CASE_METHOD(Captured, "a few calls of each signature pass a right kernel, and no wrong one") {
  CHECK(Replayed(folder) == kAllPass);
  CHECK(Replayed(folder, 0.01) == "ref.Add 0/2/2; ref.AddInPlace 0/1/1; ref.Sum 0/0/1; ");
}

TEST_CASE("a capture of version 1 opens") { CHECK(Replayed(STORED_CAPTURE) == Captured::kAllPass); }

TEST_CASE_METHOD(Captured, "a capture that has not finished leaves what was there") {
  Ok(runtime->StartCapture(folder));
  Ok(runtime->ExecuteSync("ref.Add", {Iota({4}), Iota({4})}));
  CHECK(Replayed(folder) == kAllPass);
  Fails(MakeRuntime({"reference"})->StartCapture(folder), {folder.string()});
  runtime.reset();
  CHECK(Replayed(folder) == "ref.Add 3/0/3; ref.AddInPlace 1/0/1; ref.Sum 0/0/1; ");
}

TEST_CASE_METHOD(Captured,
                 "a capture with any file cut short, changed or lost is refused by name") {
  const std::vector<fs::path> files(fs::directory_iterator(folder), {});
  REQUIRE(files.size() > 5);
  const auto replay = [&] { return Replay(*WithAdditions(0), folder); };
  for (const fs::path& file : files) {
    std::string bytes(fs::file_size(file), 0);
    std::ifstream(file).read(bytes.data(), std::ssize(bytes));
    for (const std::string& damaged : {bytes.substr(0, bytes.size() / 2), bytes + "x"}) {
      std::ofstream(file) << damaged;
      Fails(replay(), {folder.string(), file.filename().string()});
      Fails(runtime->StartCapture(folder), {folder.string()});
    }
    fs::remove(file);
    Fails(replay(), {folder.string(), file.filename().string()});
    std::ofstream(file) << bytes;
  }
  CHECK(Replayed(folder) == kAllPass);
}

TEST_CASE_METHOD(Captured, "a foreign or later folder is refused, and left alone") {
  const auto [manifest, cause] = GENERATE(table<std::string, std::string>(
      {{R"({"name": "mine"})", "not one that Gangway wrote"},
       {R"({"format": "gangway-capture", "version": 2})", "version 2"}}));
  std::ofstream(folder / "capture.json") << manifest;
  const auto count = [&] { return std::distance(fs::directory_iterator(folder), {}); };
  const auto files = count();
  Fails(Replay(*runtime, folder), {folder.string(), cause});
  Fails(runtime->StartCapture(folder), {folder.string(), cause});
  CHECK((count() == files && fs::file_size(folder / "capture.json") == manifest.size()));
}

}  // namespace
}  // namespace gangway::test
