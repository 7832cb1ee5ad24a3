// Which route is chosen: requirements, costs, devices and copy policies.
#include <algorithm>
#include <array>

#include "gangway/views.h"
#include "tests/registry/types.h"

namespace gangway::test {
namespace {

// Hands out memory that is 4 bytes past a boundary, and counts how often.
class CrookedAllocator final : public Allocator {
 public:
  CrookedAllocator() : Allocator({}) {}
  absl::StatusOr<void*> Allocate(size_t /*size*/, Stream* /*stream*/) override {
    return &memory_[calls++ % 2][4];
  }
  void Deallocate(void* /*data*/, size_t /*size*/, Stream* /*stream*/) noexcept override {}

  int calls = 0;

 private:
  alignas(64) char memory_[2][64] = {};
};

TEST_CASE("each requirement shares what meets it, and is the reason for one copy of the rest") {
  using enum CopyReason;
  const Releases lender;
  const DenseHostTensor plain = Iota({2, 3});
  const DenseHostTensor transposed = Ok(Permute(plain, {1, 0}));
  const DenseHostTensor pinned = lender.Lend(plain, 0, {.kind = MemoryKind::kPinned});
  const DenseHostTensor read_only = lender.Lend(plain, 0, {.read_only = true});
  const DenseHostTensor wide = Pattern(DType::kComplex128, {2});
  struct Case {
    Requirements requirements;
    DenseHostTensor meets, fails;
    CopyReason reason;
    std::string_view cause;
  };
  for (const Case& each : std::vector<Case>{
           {{.alignment = 64}, plain, lender.Lend(plain, 12), kMisaligned, "12 bytes past a 64-"},
           {{.alignment = 16},
            lender.Lend(plain, 48),
            lender.Lend(plain, 24),
            kMisaligned,
            "8 bytes past a 16-"},
           {{.aligned_elements = true},
            lender.Lend(plain, 4),
            lender.Lend(wide, 8),
            kMisaligned,
            "8 bytes past a 16-"},
           {{.compact = true}, Ok(Permute(Iota({1, 3}), {1, 0})), transposed, kStrided, "compact"},
           {{.compact = true},
            Ok(Slice(transposed, 0, 0, 0)),
            Ok(Broadcast(plain, {2, 2, 3})),
            kStrided,
            "compact"},
           {{.negative_strides = false},
            transposed,
            Ok(Slice(plain, 1, 2, 3, -1)),
            kNegativeStrides,
            "negative stride"},
           {{.respects_read_only = false}, plain, read_only, kReadOnly, "a might write it"},
           {{.memory_kinds = {MemoryKind::kPageable}},
            read_only,
            pinned,
            kMemoryKind,
            "a cannot adopt pinned memory"},
       }) {
    CAPTURE(each.cause);
    Registry registry;
    Ok(registry.AddType<A>(each.requirements));
    Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
    const CallOptions never = {.copy = CopyPolicy::kNever};
    CHECK(MemoryOf(Ok(registry.Convert(each.meets, "a", never))).data() == each.meets.data());
    Fails(registry.Convert(each.fails, "a", never),
          {"cannot share " + AnyTensor(each.fails).Describe() + " with a", each.cause,
           Name(each.reason), "CopyPolicy::kIfNeeded"});
    CHECK(CountCopies(registry.report()) == 0);

    const AnyTensor copied = Ok(registry.Convert(each.fails, "a"));
    CHECK(MemoryOf(copied).buffer() != each.fails.buffer());
    CHECK(ContentsOf(copied) == BytesOf(each.fails));
    CHECK(CountCopies(registry.report(), each.reason) == 1);
    CHECK(registry.report().bytes_copied == each.fails.size_bytes());
  }
}

TEST_CASE("one copy meets every requirement along a route, and an empty tensor needs none") {
  Registry registry;
  Ok(registry.AddType<A>({.respects_read_only = false}));
  Ok(registry.AddType<B>({.alignment = 64, .compact = true}));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  Ok(Link<A, B>(registry, Cost::kShare));
  const DenseHostTensor misaligned = Releases().Lend(Iota({2, 2}), 4);
  CHECK(RouteOf(registry, misaligned, "b") == "copy_on_host(misaligned) dense_host>a a>b");
  CHECK(RouteOf(registry, Ok(Slice(misaligned, 0, 0, 0)), "b") == "dense_host>a a>b");

  const DenseHostTensor awkward =
      Ok(Permute(Releases().Lend(Iota({2, 2}), 4, {.read_only = true}), {1, 0}));
  CHECK(ContentsOf(Ok(registry.Convert(awkward, "b"))) == BytesOf(awkward));
  CHECK(CountCopies(registry.report()) == 1);
}

TEST_CASE("each step is planned for the tensor that it really gets") {
  Registry registry;
  Ok(registry.AddType<B>({.compact = true}));
  Ok(registry.Add("transpose", Cost::kShare, [](const A& tensor, const ConversionContext&) {
    return Permute(Ok(DenseHostTensor::From(tensor)), {1, 0});
  }));
  Ok(Link<DenseHostTensor, B>(registry, Cost::kShare));
  const AnyTensor tensor = A(Iota({2, 2}));
  CHECK(RouteOf(registry, tensor, "b") == "transpose copy_on_host(strided) dense_host>b");
  CHECK(MemoryOf(Ok(registry.Convert(tensor, "b"))).layout().is_compact());
  CHECK(CountCopies(registry.report(), CopyReason::kStrided) == 1);
  Fails(registry.Convert(tensor, "b", {.copy = CopyPolicy::kNever}), {"strided"});
}

TEST_CASE("a copy comes from the caller's allocator, and is not repeated if it does not help") {
  Registry registry;
  Ok(registry.AddType<A>({.alignment = 64}));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  const auto allocator = MakeRef<CrookedAllocator>();
  Fails(registry.Convert(Releases().Lend(Iota({2}), 4), "a", {.allocator = allocator}),
        {"float32[2]", "allocator aligns"});
  CHECK(allocator->calls == 1);
}

TEST_CASE("the cheapest route wins: more shares before a copy, and then the fewest steps") {
  Registry registry;
  const AnyTensor tensor = Iota({2});
  Ok(Link<DenseHostTensor, C>(registry, Cost::kCopy));
  CHECK(RouteOf(registry, tensor, "c") == "dense_host>c(format)");
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  Ok(Link<A, B>(registry, Cost::kShare));
  Ok(Link<B, A>(registry, Cost::kShare));
  Ok(Link<B, C>(registry, Cost::kShare));
  CHECK(RouteOf(registry, tensor, "c") == "dense_host>a a>b b>c");
  CHECK(MemoryOf(Ok(registry.Convert(tensor, "c"))).data() == MemoryOf(tensor).data());
  Ok(Link<A, C>(registry, Cost::kShare));
  CHECK(RouteOf(registry, tensor, "c") == "dense_host>a a>c");
}

TEST_CASE("ties break by name, whatever the order of registration") {
  const std::array links = {&Link<DenseHostTensor, A>, &Link<DenseHostTensor, B>, &Link<A, C>,
                            &Link<B, C>};
  std::array order = {0, 1, 2, 3};
  do {
    Registry registry;
    for (const int link : order) Ok(links[link](registry, Cost::kShare, "", false));
    CHECK(RouteOf(registry, Iota({2}), "c") == "dense_host>a a>c");
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("a route goes round a type that cannot hold the dtype") {
  Registry registry;
  Ok(registry.AddType<A>({.dtypes = {{DType::kFloat32}}}));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  Ok(Link<A, B>(registry, Cost::kShare));
  Ok(Link<DenseHostTensor, B>(registry, Cost::kCopy));
  const AnyTensor integers = Pattern(DType::kInt32, {2});
  CHECK(RouteOf(registry, Iota({2}), "b") == "dense_host>a a>b");
  CHECK(RouteOf(registry, integers, "b") == "dense_host>b(format)");
  Fails(registry.Convert(integers, "a"), {"a cannot hold int32", "Cast it first"});
}

TEST_CASE("routes span devices, and end where the caller or the type says") {
  using enum CopyPolicy;
  const internal::Environment environment;
  environment.devices->Add(Device::Gpu(0), 2, nullptr, nullptr);
  Registry registry(environment);
  Ok(registry.AddType<A>({.memory_kinds = {MemoryKind::kDevice}}));
  Ok(registry.AddType<B>({.memory_kinds = {MemoryKind::kDevice}, .devices = {{Device::Gpu(1)}}}));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kTransfer, "up"));
  Ok(Link<A, DenseHostTensor>(registry, Cost::kTransfer, "down"));
  Ok(Link<A, B>(registry, Cost::kShare));
  const AnyTensor host = Iota({2});
  const AnyTensor first = Ok(registry.Convert(host, "a"));
  CHECK(first.device() == Device::Gpu(0));
  CHECK(Ok(registry.Convert(host, "b")).device() == Device::Gpu(1));
  CHECK(CountCopies(registry.report(), CopyReason::kOtherDevice) == 2);

  CHECK(RouteOf(registry, first, "b") == "down(other-device) up(other-device) a>b");
  Ok(Link<A, A>(registry, Cost::kTransfer, "across"));
  CHECK(RouteOf(registry, first, "a", {.device = Device::Gpu(1)}) == "across(other-device)");
  CHECK(ContentsOf(Ok(registry.Convert(first, "b"))) == ContentsOf(host));

  Fails(registry.Convert(first, "b", {.copy = kNever}), {"move to gpu:1"});
  Fails(registry.Convert(host, "b", {.device = Device::Gpu(0)}), {"b does not live on gpu:0"});
  Fails(registry.Convert(host, "a", {.device = Device::Gpu(2)}), {"the last GPU is gpu:1"});
}

TEST_CASE("kAlways copies exactly once, whether or not the route had to") {
  Registry registry;
  Ok(registry.AddType<A>({.compact = true}));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  Ok(Link<A, B>(registry, Cost::kCopy));
  const DenseHostTensor plain = Iota({2, 2});
  const DenseHostTensor transposed = Ok(Permute(plain, {1, 0}));
  const std::tuple<DenseHostTensor, TensorType, CopyReason> cases[] = {
      {plain, "dense_host", CopyReason::kRequested},
      {plain, "a", CopyReason::kRequested},
      {transposed, "a", CopyReason::kStrided},
      {plain, "b", CopyReason::kFormat},
  };
  for (const auto& [tensor, to, reason] : cases) {
    const Report before = registry.report();
    const AnyTensor copy = Ok(registry.Convert(tensor, to, {.copy = CopyPolicy::kAlways}));
    CHECK(MemoryOf(copy).buffer() != tensor.buffer());
    CHECK(ContentsOf(copy) == BytesOf(tensor));
    CHECK(CountCopies(registry.report()) == CountCopies(before) + 1);
    CHECK(CountCopies(registry.report(), reason) == CountCopies(before, reason) + 1);
  }
}

TEST_CASE("where copies are forbidden by default, a route fails before its first step") {
  Registry registry(internal::Environment{.allow_copies = false});
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  Ok(Link<A, B>(registry, Cost::kCopy));
  Fails(registry.Convert(Iota({2}), "b"), {"conversion a>b copies (format)"});
  Fails(registry.Explain(Iota({2}), "b"), {"conversion a>b copies (format)"});
  CHECK(registry.report().conversions.empty());
  Ok(registry.Convert(Iota({2}), "b", {.copy = CopyPolicy::kIfNeeded}));
}

TEST_CASE("Explain gives a readable plan and runs nothing") {
  Registry registry;
  Ok(registry.AddType<A>({.alignment = 64}));
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare, "wrap"));
  const Plan plan = Ok(registry.Explain(Releases().Lend(Iota({2}), 4), "a"));
  CHECK(plan.copies() == 1);
  CHECK(plan.ToString() ==
        "dense_host -> dense_host on cpu:0 by copy_on_host: copies (misaligned)\n"
        "dense_host -> a on cpu:0 by wrap: shares\n");
  CHECK(Ok(registry.Explain(Iota({2}), "dense_host")).ToString() == "nothing to do\n");
  CHECK(registry.report().conversions.empty());
}

TEST_CASE("with no route, the error gives the cause and lists what the source can reach") {
  Registry registry;
  Ok(registry.AddType<B>({.compact = true}));
  Ok(registry.AddType<C>({.memory_kinds = {MemoryKind::kDevice}}));
  Ok(Link<A, B>(registry, Cost::kShare));
  const AnyTensor tensor = A(Iota({2}));
  Fails(registry.Convert(tensor, "dense_host"),
        {"cannot convert float32[2] on cpu:0 from a to dense_host", "Registry::Add",
         "It can reach: a (cpu:0), b (cpu:0)"});
  Fails(registry.Convert(tensor, "c"), {"no GPU"});
  Fails(registry.Convert(tensor, "b", {.copy = CopyPolicy::kAlways}), {"a copy was asked for"});
  Fails(registry.Convert(A(Ok(Slice(Iota({4}), 0, 0, 2, 2))), "b"),
        {"b cannot share its memory (strided)", "Cost::kCopy"});

  Ok(Link<B, DenseHostTensor>(registry, Cost::kShare));
  Ok(registry.Convert(tensor, "dense_host"));  // the failure was not remembered
}

}  // namespace
}  // namespace gangway::test
