// What TensorFlow has prepared for one kind of call must never serve another.
#include <thread>

#include "tests/bridge/tensorflow/embedder.h"

namespace gangway::test {
namespace {

TEST_CASE("calls of a bound op that differ in dtype, attribute or list length are each right") {
  Embedder tf;
  const auto runtime = tf.Connect();
  const BoundOp pack = Ok(runtime->Bind("tf.Pack"));
  // More kinds than are kept, twice over.
  for (int call = 0; call < 160; ++call) {
    const int64_t length = 1 + call / 4 % 20;
    const int axis = call % 2;
    const DType dtype = call / 2 % 2 == 0 ? DType::kFloat32 : DType::kInt32;
    const Value::List items(length, Pattern(dtype, {3}));
    const AnyTensor packed = Ok(pack({Value(items)}, {{"axis", axis}})[0].Await());
    REQUIRE(packed.dtype() == dtype);
    REQUIRE(packed.shape()[axis] == length);
  }
}

TEST_CASE("threads that call one bound op at once each get their own result") {
  Embedder tf;
  const auto runtime = tf.Connect();
  const BoundOp negate = Ok(runtime->Bind("tf.Neg"));
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> threads;
    for (const float value : {1.0F, 2.0F, 3.0F}) {
      threads.emplace_back([&, value, x = Host({1}, {value})] {
        for (int i = 0; i < 300; ++i) {
          const auto result = runtime->Get<DenseHostTensor>(negate({x})[0]);
          if (!result.ok() || *static_cast<const float*>(result->data()) != -value) ++wrong;
        }
      });
    }
  }
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace gangway::test
