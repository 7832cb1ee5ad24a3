// TensorFlow and PyTorch in one process, in either order. This program links neither, and each case
// needs a process of its own, so they are hidden and run by tag.
#include <dlfcn.h>

#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

void LoadAndPassTensors(std::string_view first, std::string_view second) {
  for (const char* library : {"libtorch_cpu.so", "libtensorflow_framework.so.2"}) {
    REQUIRE(dlopen(library, RTLD_LAZY | RTLD_NOLOAD) == nullptr);
  }
  const std::unique_ptr<Runtime> runtime = MakeRuntime({first, second});
  const TensorHandle squared = runtime->Execute("tf.Square", {Iota({2, 2})})[0];
  const TensorHandle product = runtime->Execute("aten::mm", {squared, squared})[0];
  CHECK(Read(*runtime, runtime->Execute("tf.MatMul", {product, squared})[0]) ==
        Floats{36, 85, 340, 801});
  CHECK(runtime->report().bytes_copied == 0);
  CHECK(Fetch(*runtime, runtime->Convert(product, "tensorflow")).data() ==
        Fetch(*runtime, product).data());
  CHECK(Fetch(*runtime, runtime->Convert(squared, "torch")).data() ==
        Fetch(*runtime, squared).data());

  const AnyTensor transposed = Ok(runtime->Execute("aten::t", {product})[0].Await());
  CHECK(Ok(runtime->registry().Explain(transposed, "tensorflow")).copies() == 1);
  CHECK(Read(*runtime, runtime->Execute("tf.Neg", {transposed})[0]) == Floats{-4, -36, -9, -85});
  CHECK(CountCopies(runtime->report()) == 1);
  CHECK(CountCopies(runtime->report(), CopyReason::kStrided) == 1);

  Fails(runtime->Execute("aten::mm", {squared, Iota({3})}).Await(), {"aten::mm"});
  Fails(runtime->Execute("tf.MatMul", {product, Iota({3})}).Await(), {"tf.MatMul"});
}

TEST_CASE("tensors pass both ways when TensorFlow loads first", "[.][tensorflow_first]") {
  LoadAndPassTensors("tensorflow", "torch");
}

TEST_CASE("tensors pass both ways when PyTorch loads first", "[.][torch_first]") {
  LoadAndPassTensors("torch", "tensorflow");
}

}  // namespace
}  // namespace gangway::test
