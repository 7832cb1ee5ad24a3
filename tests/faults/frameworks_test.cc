// The sweeps over TensorFlow and PyTorch.
#include "tests/faults/sweep.h"

namespace gangway::test {
namespace {

std::set<std::string> SweepFramework(const Dialect& ops) {
  return Sweep{
      .ops = ops, .sites = {"plugin.", "allocator.Allocate"}, .failures = {Failure::kError}}
      .Run();
}

TEST_CASE("a failure of any one call into TensorFlow is an error or harmless, and leaks nothing") {
  const auto failed =
      SweepFramework({.plugin = "tensorflow", .add = "tf.Add", .strings = "tf.Identity"});
  CHECK((failed.contains("plugin.execute") && failed.contains("plugin.read_strings")));
}

TEST_CASE("a failure of any one call into PyTorch is an error or harmless, and leaks nothing") {
  const auto failed = SweepFramework({.plugin = "torch",
                                      .add = "aten::_add_relu.Tensor",
                                      .add_in_place = "aten::_add_relu_.Tensor",
                                      .transpose = "aten::t",
                                      .split = "aten::chunk",
                                      .sum = "aten::sum",
                                      .lazy_negation = "aten::_neg_view",
                                      .to_sparse = "aten::to_sparse"});
  CHECK((failed.contains("plugin.resolve") && failed.contains("plugin.parts") &&
         failed.contains("plugin.note_write")));
}

}  // namespace
}  // namespace gangway::test
