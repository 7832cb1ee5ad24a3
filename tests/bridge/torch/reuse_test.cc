// Wrappers are kept and used again, by a handle and by the plugin. Nobody may be able to tell.
#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

void* HandleOf(const AnyTensor& tensor) { return Ok(tensor.As<LegacyTensor>()->Borrow()); }

TEST_CASE_METHOD(Torch, "two shares of one handle do not see each other's change of shape") {
  const TensorHandle x = Iota({2, 3});
  Ok(runtime->Get(x, "torch"));
  const AnyTensor first = Ok(runtime->Get(x, "torch"));
  const AnyTensor second = Ok(runtime->Get(x, "torch"));
  Ok(Plain("aten::t_", {Aten::Behind(HandleOf(first))}));
  CHECK(ToInts(Aten::Behind(HandleOf(second)).shape()) == Ints{2, 3});
  CHECK(ToInts(Borrow(x).shape()) == Ints{2, 3});
  CHECK(ShapeOf(Op("aten::neg", {x})) == Ints{2, 3});
}

TEST_CASE_METHOD(Torch, "nothing that a user did to a released wrapper shows in the next") {
  const std::function<void(const Aten&)> changes[] = {
      [](const Aten& /*tensor*/) {},
      [](const Aten& tensor) { tensor.RequireGrad(); },
      [](const Aten& tensor) { Ok(Plain("aten::t_", {tensor})); },
      [](const Aten& tensor) { Ok(Plain("aten::resize_", {tensor, {100}})); },
      [](const Aten& tensor) {
        Ok(Plain("aten::set_.source_Tensor", {tensor, Aten::CopyOf(Iota({5}))}));
      },
  };
  for (const auto& change : changes) {
    {
      const AnyTensor shared = Ok(runtime->Get(Iota({2, 3}), "torch"));
      change(Aten::Behind(HandleOf(shared)));
    }
    const DenseHostTensor next = Iota({2, 3});
    const Aten theirs = Borrow(next);
    CHECK(theirs.data() == next.data());
    CHECK(ToInts(theirs.strides()) == Ints{3, 1});
    CHECK(theirs.storage_bytes() == next.size_bytes());
    CHECK(theirs.version() == 0);
    CHECK(Get(Op("aten::neg", {Adopt(theirs)})) == Floats{0, -1, -2, -3, -4, -5});
  }
}

TEST_CASE_METHOD(Torch, "a wrapper lets go of its memory when released, unless a view has it") {
  const Releases releases;
  Ok(runtime->Get(releases.Lend(Iota({2, 3})), "torch"));
  CHECK(releases.count() == 1);
  std::optional<Aten> view = Ok(Plain("aten::t", {Borrow(releases.Lend(Iota({2, 3})))}))[0];
  Do("aten::neg", {Iota({7})});
  CHECK(releases.count() == 1);
  CHECK(ValuesOf(*view) == Floats{0, 3, 1, 4, 2, 5});
  view.reset();
  CHECK(releases.count() == 2);
}

TEST_CASE_METHOD(Torch, "a result that turns out to be its temporary argument keeps its buffer") {
  const DenseHostTensor x = Iota({4});
  const Values same = Ok(runtime->ExecuteSync("aten::dropout", {x, 0.5, false}));
  CHECK(Dense(*same[0].As<TensorHandle>()).buffer() == x.buffer());
}

}  // namespace
}  // namespace gangway::test
