// TensorFlow writing a result over an argument that the caller has given up.
#include <functional>

#include "tests/bridge/tensorflow/embedder.h"

namespace gangway::test {
namespace {

class Reuse {
 public:
  // {0, -1, -2}, in memory of TensorFlow's own.
  TensorHandle Fresh() const { return Only(rt->ExecuteSync("tf.Neg", {Iota({3})})); }
  TensorHandle Square(TensorHandle x) const {
    return Only(rt->ExecuteSync("tf.Square", {std::move(x)}));
  }
  const void* Address(const TensorHandle& x) const {
    return AddressOf(Borrow(InTensorFlow(*rt, x)));
  }
  static TensorHandle Only(absl::StatusOr<Values> values) {
    return *Ok(std::move(values))[0].As<TensorHandle>();
  }

  Embedder tf;
  std::unique_ptr<Runtime> rt = tf.Connect();
};

TEST_CASE_METHOD(Reuse, "a result reuses the memory of an argument that was moved into the op") {
  TensorHandle x = Fresh();
  const void* const address = Address(x);
  x = Square(std::move(x));
  CHECK(Address(x) == address);
  CHECK(Read(*rt, x) == Floats{0, 1, 4});
}

TEST_CASE_METHOD(Reuse, "an argument's memory is not reused while anything else can see it") {
  TensorHandle x = Fresh();
  std::function<Floats()> read;
  const auto by_handle = [&](const TensorHandle& kept) {
    read = [this, kept] { return Read(*rt, kept); };
  };
  SECTION("a copy of the handle") { by_handle(x); }
  SECTION("another handle") { by_handle(Ok(x.Await())); }
  SECTION("a result that aliases it") { by_handle(Only(rt->ExecuteSync("tf.Identity", {x}))); }
  SECTION("a dense view") { by_handle(Ok(rt->Get<DenseHostTensor>(x))); }
  SECTION("the embedder's reference") {
    read = [kept = std::shared_ptr(Retain(InTensorFlow(*rt, x)))] {
      return Ok(Seen(kept.get()).ToVector<float>());
    };
  }
  SECTION("the host tensor that TensorFlow passed through") {
    const DenseHostTensor host = Host({3}, {0, -1, -2});
    x = Only(rt->ExecuteSync("tf.Identity", {host}));
    by_handle(host);
  }
  x = Square(std::move(x));
  CHECK(Read(*rt, x) == Floats{0, 1, 4});
  CHECK(read() == Floats{0, -1, -2});
}

TEST_CASE_METHOD(Reuse, "arguments that have a name can be passed again") {
  const std::vector<Value> vector = {Fresh()};
  const std::initializer_list<Value> list = {Fresh()};
  for (int i = 0; i < 2; ++i) {
    CHECK(Read(*rt, Only(rt->ExecuteSync("tf.Neg", vector))) == Floats{0, 1, 2});
    CHECK(Read(*rt, Only(rt->ExecuteSync("tf.Neg", list))) == Floats{0, 1, 2});
  }
  Ok(rt->ExecuteSync("tf.Neg", std::initializer_list<Value>(list)));
  Fails(rt->ExecuteSync("tf.Neg", list), {"given up"});
}

TEST_CASE_METHOD(Reuse, "an op that was given its arguments may fail, or have several results") {
  Fails(rt->ExecuteSync("tf.Sub", {Fresh(), Iota({2})}), {"tf.Sub(float32[3]", "float32[2]"});
  const Values unique = Ok(rt->ExecuteSync("tf.Unique", {Fresh()}));
  CHECK(Read(*rt, *unique[0].As<TensorHandle>()) == Floats{0, -1, -2});
  CHECK(Read<int32_t>(*rt, *unique[1].As<TensorHandle>()) == std::vector{0, 1, 2});
}

}  // namespace
}  // namespace gangway::test
