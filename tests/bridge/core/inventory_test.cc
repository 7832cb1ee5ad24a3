// Listing what a runtime has. tests/tools lists plugins, through the command.
#include <map>

#include "absl/strings/str_join.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

TEST_CASE("a runtime lists its conversions, and how each op can run") {
  const auto runtime = MakeRuntime({"reference"}, {.policy = {.fallback_ops = {{"ref.Add"}}}});
  std::vector<std::string> from_reference;
  for (const ConversionInfo& info : runtime->registry().ListConversions()) {
    if (info.from == "reference" && info.cost == Cost::kShare) from_reference.push_back(info.to);
  }
  CHECK(absl::StrJoin(from_reference, " ") == "dense_gpu dense_host");

  Ok(runtime->AddKernel("ref.Sum", [](KernelCall&) { return Decline(); }, {.on_gpu = true}));
  std::map<std::string, OpInfo> ops;
  for (const OpInfo& op : runtime->ListOps()) REQUIRE(ops.emplace(op.name, op).second);
  CHECK((ops.at("ref.Add").plugin == "reference" && !ops.at("ref.Add").native_on_host));
  Ok(ops.at("ref.Add").fallback);
  CHECK((ops.at("ref.Sum").native_on_gpu && !ops.at("ref.Sum").native_on_host));
  Fails(ops.at("ref.Sum").fallback, {"Policy::fallback_ops"});
  CHECK((ops.at("tf.Relu").native_on_host && ops.at("tf.Relu").plugin.empty()));
  CHECK(runtime->report().ops.empty());
}

}  // namespace
}  // namespace gangway::test
