// Adding types and conversions, and what happens when their functions run.
#include <stdexcept>
#include <thread>

#include "gangway/elements.h"
#include "gangway/string_tensor.h"
#include "tests/registry/types.h"

namespace gangway::test {
namespace {

// Not dense: zeros, but for one element.
struct OneHot {
  static constexpr std::string_view kTypeName = "one_hot";
  DType dtype() const { return DType::kFloat32; }
  Dims shape() const { return {&size, 1}; }
  Device device() const { return Device::Cpu(); }
  size_t size_bytes() const { return sizeof(hot); }

  int64_t size;
  int64_t hot;
};

struct Impostor : OneHot {};

absl::StatusOr<DenseHostTensor> Densify(const OneHot& tensor, const ConversionContext& context) {
  GW_ASSIGN_OR_RETURN(DenseTensor dense, context.Allocate(tensor.dtype(), tensor.shape()));
  GW_ASSIGN_OR_RETURN(void* data, dense.MutableData());
  for (int64_t i = 0; i < tensor.size; ++i) static_cast<float*>(data)[i] = i == tensor.hot ? 1 : 0;
  return DenseHostTensor::From(std::move(dense));
}

TEST_CASE("one function adds a type, which then reaches all that its destination does") {
  Registry registry;
  Ok(registry.Add("densify", Cost::kCopy, Densify));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  const AnyTensor sparse = OneHot{3, 1};
  CHECK(ToString(sparse) == "float32[3] on cpu:0 (one_hot)");
  CHECK(sparse.size_bytes() == 8);
  CHECK(RouteOf(registry, sparse, "a") == "densify(format) dense_host>a");
  const AnyTensor converted = Ok(registry.Convert(sparse, "a"));
  CHECK(converted.As<A>() != nullptr);
  CHECK(ContentsOf(converted) == BytesOf(Host({3}, {0, 1, 0})));
}

TEST_CASE("a registry has only its own conversions, and frees what they capture") {
  const Releases releases;
  {
    Registry registry;
    Ok(registry.Add("wrap", Cost::kShare,
                    [owner = releases.Owner()](const DenseHostTensor& tensor,
                                               const ConversionContext&) { return A(tensor); }));
    Ok(registry.Convert(Iota({2}), "a"));
    Fails(Registry().Convert(Iota({2}), "a"), {"no tensor type a", "dense_host, string_host"});
    CHECK(releases.count() == 0);
  }
  CHECK(releases.count() == 1);
}

TEST_CASE("a route goes on when its async step ends, and is counted then") {
  Registry registry;
  Promise<A> promise;
  Ok(registry.Add("slow", Cost::kCopy,
                  [&](const OneHot&, const ConversionContext&) { return promise.async(); }));
  Ok(Link<A, B>(registry, Cost::kShare));
  auto name = std::make_unique<std::string>("b");
  const Async<AnyTensor> result = registry.Convert(OneHot{2, 0}, std::string_view(*name));
  name = nullptr;
  CHECK_FALSE(result.IsReady());
  CHECK(registry.report().conversions.empty());

  SECTION("with a value") {
    const DenseHostTensor dense = Iota({2});
    promise.Set(A(dense));
    CHECK(Ok(result).As<B>()->data() == dense.data());
    CHECK((registry.report().bytes_copied == 8 && registry.report().bytes_shared == 8));
  }
  SECTION("or stops, with an error") {
    promise.Set(absl::DataLossError("lost"));
    Fails(result, {"conversion slow of float32[2] on cpu:0", "lost"});
    CHECK(absl::IsDataLoss(result.Await().status()));
  }
  SECTION("or stops, with a dropped promise") {
    promise = {};
    Fails(result, {"slow", "dropped"});
  }
  SECTION("and its result, if cancelled, stays so") {
    CHECK(result.Abandon());
    promise.Set(A(Iota({2})));
    Fails(result, {"cancelled"});
    CHECK(registry.report().bytes_copied == 8);
  }
}

TEST_CASE("a conversion that fails, throws or misplaces its result is named, and leaks nothing") {
  using Function = std::function<absl::StatusOr<B>(const A&, const ConversionContext&)>;
  const std::pair<Function, std::string_view> cases[] = {
      {[](auto&, auto&) { return absl::UnimplementedError("not yet"); }, "not yet"},
      {[](auto&, auto&) -> B { throw std::runtime_error("oops"); }, "oops"},
      {[](auto&, auto&) -> B { throw std::bad_alloc(); }, "out of host memory"},
      {[](auto& a, auto&) { return B(CopyOn(Device::Gpu(0), a)); }, "b on gpu:0, not b on cpu:0"},
  };
  for (const auto& [function, cause] : cases) {
    const Releases releases;
    Registry registry;
    Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
    Ok(registry.Add("faulty", Cost::kCopy, function));
    Fails(registry.Convert(releases.Lend(Iota({2})), "b"), {"faulty", "float32[2]", cause});
    CHECK(releases.count() == 1);
    CHECK(registry.report().bytes_copied == 0);
  }
}

TEST_CASE("a duplicate is an error unless it asks to replace, which cached routes then see") {
  Registry registry;
  const AnyTensor tensor = A(Iota({2}));
  Ok(Link<A, B>(registry, Cost::kCopy, "first"));
  Fails(Link<A, B>(registry, Cost::kCopy, "second"), {"second duplicates first", "replace"});
  Fails(Link<B, A>(registry, Cost::kCopy, "first"), {"duplicates first", "from a to b"});
  CHECK(RouteOf(registry, tensor, "b") == "first(format)");

  Ok(Link<A, B>(registry, Cost::kCopy, "second", /*replace=*/true));
  CHECK(RouteOf(registry, tensor, "b") == "second(format)");
  Ok(Link<A, B>(registry, Cost::kShare, "cheaper"));  // another cost is no duplicate
  CHECK(RouteOf(registry, tensor, "b") == "cheaper");
  Ok(Link<B, A>(registry, Cost::kShare, "cheaper", /*replace=*/true));
  CHECK(RouteOf(registry, tensor, "b") == "second(format)");
}

TEST_CASE("a registration that fails declares no type") {
  Registry registry;
  Fails(Link<A, B>(registry, Cost::kCopy, "copy_on_host"), {"duplicates"});
  Ok(registry.AddType<A>({.compact = true}));
  Fails(registry.Convert(Iota({2}), "b"), {"no tensor type b"});
}

TEST_CASE("malformed types and conversions are refused") {
  Registry registry;
  for (const size_t alignment : {0, 3, 128}) {
    Fails(registry.AddType<A>({.alignment = alignment}), {"power of two"});
  }
  Fails(registry.AddType<A>({.memory_kinds = {}}), {"no kind of memory"});
  Fails(registry.AddType<DenseHostTensor>({}), {"already a tensor type dense_host"});
  Fails(registry.Add("", Cost::kCopy, Densify), {"needs a name"});
}

TEST_CASE("two classes with one name are never mistaken for each other") {
  Registry registry;
  Ok(registry.Add("densify", Cost::kCopy, Densify));
  Fails(registry.Add("other", Cost::kShare,
                     [](const Impostor&, const ConversionContext&) { return A(Iota({1})); }),
        {"one_hot clashes"});
  Fails(registry.Convert(Impostor{{2, 0}}, "dense_host"), {"two classes are named one_hot"});
}

TEST_CASE("a conversion may convert, register, and replace itself while it runs") {
  Registry registry;
  Ok(Link<A, C>(registry, Cost::kShare));
  Ok(registry.Add("once", Cost::kShare, [&](const A& tensor, const ConversionContext&) {
    Ok(Link<A, B>(registry, Cost::kShare, "after", /*replace=*/true));
    return B(MemoryOf(Ok(registry.Convert(tensor, "c"))));
  }));
  Ok(registry.Convert(A(Iota({2})), "b"));
  CHECK(RouteOf(registry, A(Iota({2})), "b") == "after");
}

TEST_CASE("registering while other threads convert loses no result and no count") {
  constexpr int kThreads = 3;
  constexpr int kRounds = 1500;
  Registry registry;
  Ok(registry.AddType<B>({.alignment = 64}));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  Ok(Link<A, B>(registry, Cost::kShare));
  const DenseHostTensor aligned = Iota({4});
  const DenseHostTensor misaligned = Releases().Lend(aligned, 4);

  std::atomic<int> right = 0;
  std::atomic<int> finished = 0;
  const auto convert = [&] {
    for (int i = 0; i < kRounds; ++i) {
      const auto result = registry.Convert(i % 2 == 0 ? aligned : misaligned, "b").Await();
      const bool refused = absl::IsNotFound(registry.Explain(aligned, "string_host").status());
      right += refused && result.ok() &&
               std::memcmp(MemoryOf(*result).data(), aligned.data(), aligned.size_bytes()) == 0;
    }
    ++finished;
  };
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) thread = std::jthread(convert);
  absl::Status status;
  for (int i = 0; i < 20'000 && finished < kThreads; ++i) {
    status.Update(Link<A, B>(registry, Cost::kShare, absl::StrCat("v", i % 4), /*replace=*/true));
    status.Update(Link<A, C>(registry, Cost::kCopy, "aside", /*replace=*/true));
    if (registry.report().bytes_copied % 16 != 0) status.Update(absl::InternalError("torn"));
    std::this_thread::yield();
  }
  threads.clear();
  Ok(status);
  CHECK(right == kThreads * kRounds);
  CHECK(registry.report().bytes_shared == kThreads * kRounds * 2 * aligned.size_bytes());
  CHECK(CountCopies(registry.report(), CopyReason::kMisaligned) == kThreads * kRounds / 2);
}

TEST_CASE("strings stay as they are, unless a copy is asked for") {
  const Registry registry;
  const StringHostTensor strings = Ok(StringHostTensor::Create({2}, {"ab", std::string(3, '\0')}));
  const auto convert = [&](CopyPolicy policy) {
    return *Ok(registry.Convert(strings, "string_host", {.copy = policy})).As<StringHostTensor>();
  };
  CHECK(&convert(CopyPolicy::kNever).strings() == &strings.strings());
  const StringHostTensor copy = convert(CopyPolicy::kAlways);
  CHECK((copy.strings() == strings.strings() && &copy.strings() != &strings.strings()));
  CHECK(registry.report().bytes_copied == 5);
  Fails(registry.Convert(strings, "dense_host"), {"dense_host cannot hold string"});
}

}  // namespace
}  // namespace gangway::test
