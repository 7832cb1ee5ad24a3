// CheckConversion, on conversions that are right, on ones with one mistake each, and on Gangway's.
#include "gangway/conversion_check.h"

#include <cmath>
#include <cstring>
#include <mutex>
#include <thread>

#include "absl/strings/match.h"
#include "examples/two_buffers.h"
#include "host_runtime/internal/base/status.h"
#include "tests/support/gpu.h"

namespace gangway::test {
namespace {

// A type that Gangway cannot see into.
struct Boxed {
  static constexpr std::string_view kTypeName = "boxed";
  DType dtype() const { return inner.dtype(); }
  Dims shape() const { return inner.shape(); }
  Device device() const { return Device::Cpu(); }

  DenseHostTensor inner;
  std::optional<DenseHostTensor> also_held;
};

struct BoxedOnGpu {
  static constexpr std::string_view kTypeName = "boxed_on_gpu";
  DType dtype() const { return inner.dtype(); }
  Dims shape() const { return inner.shape(); }
  Device device() const { return inner.device(); }

  DenseGpuTensor inner;
};

using Boxing = std::function<absl::StatusOr<DenseHostTensor>(const DenseHostTensor&,
                                                             const ConversionContext&)>;

absl::StatusOr<DenseHostTensor> ShareAll(const DenseHostTensor& x, const ConversionContext&) {
  return x;
}

absl::StatusOr<DenseHostTensor> CopyAll(const DenseHostTensor& x,
                                        const ConversionContext& context) {
  GW_ASSIGN_OR_RETURN(const DenseTensor copy, context.Allocate(x.dtype(), x.shape()));
  x.CopyTo(*copy.MutableData());
  return DenseHostTensor::From(copy);
}

// The same memory, in a buffer that holds only `owner`.
template <typename Owner>
absl::StatusOr<DenseHostTensor> Rewrap(const DenseHostTensor& x, Owner owner, bool read_only) {
  return DenseHostTensor::Create(
      *Buffer::Adopt(const_cast<void*>(x.buffer()->data()), x.buffer()->size(), std::move(owner),
                     {.read_only = read_only}),
      x.dtype(), x.layout(), x.byte_offset());
}

// The mistake of taking the elements to be compact, from the first one on.
absl::StatusOr<DenseHostTensor> ShareIgnoringStrides(const DenseHostTensor& x,
                                                     const ConversionContext&) {
  return DenseHostTensor::Create(
      *Buffer::Adopt(const_cast<void*>(x.data()), x.size_bytes(), x, {.read_only = x.read_only()}),
      x.dtype(), *Layout::Compact(x.shape()));
}

absl::StatusOr<DenseHostTensor> CopyIgnoringStrides(const DenseHostTensor& x,
                                                    const ConversionContext&) {
  return DenseHostTensor::FromBytes(x.dtype(), x.shape(), x.data(), x.size_bytes());
}

// A letter for each property, in order: + passed, F failed, - not run.
std::string OutcomesOf(const ConversionCheck& check) {
  std::string letters;
  for (const auto& property : check.properties)
    letters += "+F-"[static_cast<int>(property.outcome)];
  return letters;
}

void ExpectOutcomes(const absl::StatusOr<ConversionCheck>& result, std::string_view outcomes,
                    std::string_view mention, Where where = Where::current()) {
  const ConversionCheck check = Ok(result, where);
  INFO("line " << where.line() << ":\n" << check.ToString());
  CHECK(OutcomesOf(check) == outcomes);
  CHECK(check.failed() == absl::StrContains(outcomes, 'F'));
  CHECK(absl::StrContains(check.ToString(), mention));
}

struct Boxes {
  void AddBox(Cost cost, const Boxing& box) const {
    Ok(runtime->registry().Add(
        "box", cost,
        [box](const DenseHostTensor& x, const ConversionContext& context) -> absl::StatusOr<Boxed> {
          GW_ASSIGN_OR_RETURN(DenseHostTensor inner, box(x, context));
          return Boxed{std::move(inner)};
        },
        {.replace = true}));
  }

  void AddUnbox(Cost cost, const Boxing& unbox) const {
    Ok(runtime->registry().Add("unbox", cost,
                               [unbox](const Boxed& x, const ConversionContext& context) {
                                 return unbox(x.inner, context);
                               },
                               {.replace = true}));
  }

  // Registers "box", and checks it.
  absl::StatusOr<ConversionCheck> Check(Cost cost, const Boxing& box) const {
    AddBox(cost, box);
    return CheckConversion(*runtime, "box", options);
  }

  void Expect(Cost cost, const Boxing& box, std::string_view outcomes, std::string_view mention,
              Where where = Where::current()) const {
    ExpectOutcomes(Check(cost, box), outcomes, mention, where);
  }

  // The same for "unbox".
  void ExpectOfUnbox(Cost cost, const Boxing& unbox, std::string_view outcomes,
                     std::string_view mention, Where where = Where::current()) const {
    AddUnbox(cost, unbox);
    ConversionCheckOptions dense_result = options;
    dense_result.read_result = nullptr;
    ExpectOutcomes(CheckConversion(*runtime, "unbox", dense_result), outcomes, mention, where);
  }

  const std::unique_ptr<Runtime> runtime = MakeRuntime({});
  ConversionCheckOptions options = {
      .read_result = [](const AnyTensor& boxed) { return boxed.As<Boxed>()->inner; },
      .dtypes = {DType::kFloat32, DType::kInt16},
      .shapes = {{3, 5}, {}, {0}}};
};

TEST_CASE_METHOD(Boxes, "the check passes a right share and a right copy") {
  options.dtypes = {};
  options.shapes = {};
  Expect(Cost::kShare, ShareAll, "++++-+", "not run  failures   it allocates nothing");
  Expect(Cost::kCopy, CopyAll, "++++++", "ok       sharing");
}

TEST_CASE_METHOD(Boxes, "the check finds wrong values, and names the sample and the element") {
  const Boxing skips_last = [](const DenseHostTensor& x, const ConversionContext& context) {
    const DenseTensor copy = *context.Allocate(x.dtype(), x.shape());
    if (x.size_bytes() != 0)
      std::memcpy(*copy.MutableData(), BytesOf(x).data(), x.size_bytes() - 2);
    return DenseHostTensor::From(copy);
  };
  options.shapes = {{3, 5}};
  Expect(Cost::kCopy, skips_last, "F-----", "float32[3,5] on cpu:0: element 14 is");
  const Boxing flattens = [](const DenseHostTensor& x, const ConversionContext&) {
    return DenseHostTensor::FromBytes(x.dtype(), {15}, BytesOf(x).data(), x.size_bytes());
  };
  Expect(Cost::kCopy, flattens, "F-----", "must keep the dtype and the shape");
  const Boxing writes = [](const DenseHostTensor& x, const ConversionContext& context) {
    auto copy = CopyAll(x, context);
    ++*static_cast<char*>(const_cast<void*>(x.data()));
    return copy;
  };
  Expect(Cost::kCopy, writes, "F-----", "it wrote its source");
  const Boxing throws = [](const DenseHostTensor& x, const ConversionContext& context) {
    if (x.dtype() == DType::kInt16) throw std::runtime_error("no shorts");
    return CopyAll(x, context);
  };
  Expect(Cost::kCopy, throws, "F+++++", "int16[3,5] on cpu:0: a callback threw: no shorts");
}

TEST_CASE_METHOD(Boxes, "the check finds a mishandled layout, unless the type rules it out") {
  const Boxing ignores_offset = [](const DenseHostTensor& x, const ConversionContext& context) {
    if (!x.layout().is_compact()) return CopyAll(x, context);
    return CopyAll(*DenseHostTensor::Create(x.buffer(), x.dtype(), x.layout()), context);
  };
  Expect(Cost::kCopy, ignores_offset, "+F++++", "at an offset: element 0");
  const Boxing needs_compact = [](const DenseHostTensor& x, const ConversionContext&) {
    return x.layout().is_compact() ? absl::StatusOr<DenseHostTensor>(x)
                                   : absl::InvalidArgumentError("not compact");
  };
  Expect(Cost::kShare, needs_compact, "+F++-+", "transposed: not compact");

  const Boxes declared;
  Ok(declared.runtime->registry().AddType<Boxed>({.compact = true}));
  declared.Expect(Cost::kShare, needs_compact, "+-++-+", "requirements of boxed rule them out");
  declared.Expect(Cost::kCopy, ignores_offset, "+F++++", "at an offset: element 0");
}

TEST_CASE_METHOD(Boxes, "ignoring strides fails with the default options, in either direction") {
  options = {};
  constexpr std::string_view kMention = "float32[3,5] on cpu:0, transposed: element 1 is";
  AddUnbox(Cost::kShare, ShareAll);
  Expect(Cost::kShare, ShareIgnoringStrides, "+F++-+", kMention);
  Expect(Cost::kCopy, CopyIgnoringStrides, "+F++-+", kMention);
  AddBox(Cost::kShare, ShareAll);
  ExpectOfUnbox(Cost::kShare, ShareIgnoringStrides, "+F++-+", kMention);
  ExpectOfUnbox(Cost::kCopy, CopyIgnoringStrides, "+F++-+", kMention);
}

TEST_CASE_METHOD(Boxes, "layouts does not pass on samples that were made compact on the way") {
  constexpr std::string_view kMention =
      "not run  layouts    no strided sample reached it: the route to its source copies them. Set "
      "make_source";
  SECTION("by the planner, for a type that needs compact memory") {
    Ok(runtime->registry().AddType<Boxed>({.compact = true}));
    AddBox(Cost::kShare, ShareAll);
    ExpectOfUnbox(Cost::kCopy, CopyIgnoringStrides, "+-++-+", kMention);
  }
  SECTION("by the conversion to its type") {
    AddBox(Cost::kCopy, CopyAll);
    ExpectOfUnbox(Cost::kCopy, CopyIgnoringStrides, "+-+--+", kMention);
  }
  SECTION("by a conversion that also keeps the sample alive") {
    Ok(runtime->registry().Add("box", Cost::kShare,
                               [](const DenseHostTensor& x, const ConversionContext& context) {
                                 return Boxed{*CopyAll(x, context), x};
                               }));
    ExpectOfUnbox(Cost::kCopy, CopyIgnoringStrides, "+-+--+", kMention);
  }
  // The remedy works.
  options.make_source = [](const DenseHostTensor& x) { return AnyTensor(Boxed{x}); };
  ExpectOfUnbox(Cost::kCopy, CopyIgnoringStrides, "+F++-+", "transposed: element 1 is");
  ExpectOfUnbox(Cost::kCopy, CopyAll, "++++++", "");
}

TEST_CASE_METHOD(Boxes, "a type gets each layout that it can hold, and the rest are named") {
  Ok(runtime->registry().AddType<Boxed>({.alignment = 64, .respects_read_only = false}));
  AddBox(Cost::kShare, ShareAll);
  ExpectOfUnbox(Cost::kCopy, CopyAll, "++++++", "samples; not checked: misaligned, read-only\n");
  const Boxing only_forwards = [](const DenseHostTensor& x, const ConversionContext& context) {
    return (x.layout().has_negative_stride() ? CopyIgnoringStrides : CopyAll)(x, context);
  };
  ExpectOfUnbox(Cost::kCopy, only_forwards, "+F++++", "reversed: element 1 is");
}

TEST_CASE_METHOD(Boxes, "a sample that could not show a mistake does not count") {
  const Boxing gives_zeros =
      [](const DenseHostTensor& x,
         const ConversionContext& context) -> absl::StatusOr<DenseHostTensor> {
    GW_ASSIGN_OR_RETURN(const DenseTensor zeros, context.Allocate(x.dtype(), x.shape()));
    if (x.size_bytes() != 0) std::memset(*zeros.MutableData(), 0, x.size_bytes());
    return DenseHostTensor::From(zeros);
  };
  options.shapes = {{0}, {4, 0}};
  Expect(Cost::kCopy, gives_zeros, "------", "Set shapes that are not empty");
  options.shapes = {{}};
  Expect(Cost::kCopy, CopyIgnoringStrides, "+-----", "have no strides. Set shapes");
  options.shapes = {{3, 5}};
  options.dtypes = {DType::kFloat32};
  options.tolerance = 4;
  Expect(Cost::kCopy, gives_zeros, "------", "or a lower tolerance");
}

TEST_CASE_METHOD(Boxes, "the check finds a write to a source whose memory it cannot see") {
  AddBox(Cost::kCopy, CopyAll);
  const Boxing clears = [](const DenseHostTensor& x, const ConversionContext& context) {
    auto copy = CopyAll(x, context);
    std::memset(const_cast<void*>(x.data()), 0, x.size_bytes());
    return copy;
  };
  options.shapes = {{3, 5}};
  ExpectOfUnbox(Cost::kCopy, clears, "F-----", "it may have written its source");
}

TEST_CASE_METHOD(Boxes, "the check finds sharing that is not as declared") {
  Expect(Cost::kShare, CopyAll, "++F+++", "registered as kShare, but its result is a copy");
  Expect(Cost::kCopy, ShareAll, "++F+-+", "shares its source's memory");

  const Boxing unprotects = [](const DenseHostTensor& x, const ConversionContext&) {
    return Rewrap(x, x, /*read_only=*/false);
  };
  Expect(Cost::kShare, unprotects, "++++-+", "; not checked: read-only\n");
  AddUnbox(Cost::kShare, ShareAll);
  Expect(Cost::kShare, unprotects, "++F+-+", "read-only: its result is writable");

  // Every result is in one scratch buffer.
  const Ref<Buffer> scratch = Ok(Buffer::Allocate(64));
  std::mutex mutex;
  const Boxing reuses = [&](const DenseHostTensor& x, const ConversionContext&) {
    const std::lock_guard lock(mutex);
    x.CopyTo(const_cast<void*>(scratch->data()));
    return DenseHostTensor::Create(scratch, x.dtype(), *Layout::Compact(x.shape()));
  };
  Expect(Cost::kCopy, reuses, "++F+-F", "two of its results have the same memory");
}

TEST_CASE_METHOD(Boxes, "the check finds a dangling result and a leak") {
  const Boxing dangles = [](const DenseHostTensor& x, const ConversionContext&) {
    return Rewrap(x, 0, x.read_only());
  };
  Expect(Cost::kShare, dangles, "+++F--", "does not keep its memory alive");
  std::vector<DenseHostTensor> leaked;
  const Boxing keeps_source = [&](const DenseHostTensor& x, const ConversionContext&) {
    return leaked.emplace_back(x);
  };
  Expect(Cost::kShare, keeps_source, "+++F--", "it leaks a reference to its source");
}

TEST_CASE_METHOD(SimulatorTest, "the check finds a dangling result on a GPU") {
  const auto runtime = NewRuntime();
  Ok(runtime->registry().AddType<BoxedOnGpu>({.memory_kinds = {MemoryKind::kDevice}}));
  Ok(runtime->registry().Add(
      "unbox", Cost::kShare,
      [](const BoxedOnGpu& x, const ConversionContext&) { return x.inner; }));
  const auto check = [&](bool dangles) {
    const auto box = [=](const DenseGpuTensor& x, const ConversionContext&) {
      if (!dangles) return BoxedOnGpu{x};
      const Buffer& memory = *x.buffer();
      const auto unowned = Buffer::Adopt(const_cast<void*>(memory.data()), memory.size(), 0,
                                         {x.device(), MemoryKind::kDevice, x.read_only()});
      return BoxedOnGpu{*DenseGpuTensor::Create(*unowned, x.dtype(), x.layout(), x.byte_offset())};
    };
    Ok(runtime->registry().Add("box", Cost::kShare, box, {.replace = true}));
    return CheckConversion(*runtime, "box", {.dtypes = {DType::kFloat32}, .shapes = {{3, 5}}});
  };
  ExpectOutcomes(check(false), "++++-+", "");
  ExpectOutcomes(check(true), "+++F--", "that memory was given back");
}

TEST_CASE_METHOD(Boxes, "the check fails each allocation in turn") {
  std::vector<DenseHostTensor> leaked;
  const Boxing leaks = [&](const DenseHostTensor& x, const ConversionContext& context) {
    auto first = CopyAll(x, context);
    if (!first.ok()) return first;
    auto second = CopyAll(*first, context);
    if (!second.ok()) leaked.push_back(*first);
    return second;
  };
  Expect(Cost::kCopy, leaks, "++++F+", "when allocation 2 fails: it leaks memory from its context");
  const Boxing swallows = [](const DenseHostTensor& x, const ConversionContext& context) {
    auto copy = CopyAll(x, context);
    if (copy.ok()) return copy;
    return DenseHostTensor::FromBytes(x.dtype(), x.shape(), std::string(64, '\0').data(),
                                      x.size_bytes());
  };
  Expect(Cost::kCopy, swallows, "++++F+", "when allocation 1 fails: element 0 is 0");
}

TEST_CASE_METHOD(Boxes, "the check calls a conversion from other threads") {
  const Boxing stays_home = [home = std::this_thread::get_id()](const DenseHostTensor& x,
                                                                const ConversionContext&) {
    return std::this_thread::get_id() == home ? absl::StatusOr<DenseHostTensor>(x)
                                              : absl::InternalError("no context on this thread");
  };
  Expect(Cost::kShare, stays_home, "++++-F", "no context on this thread");
}

TEST_CASE_METHOD(Boxes, "the check makes calls overlap") {
  // One scratch vector for all calls. Its lock only keeps the race from the sanitizers.
  Floats scratch;
  std::mutex mutex;
  const Boxing races = [&](const DenseHostTensor& x, const ConversionContext&) {
    std::unique_lock lock(mutex);
    scratch = *x.ToVector<float>();
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
    return DenseHostTensor::FromValues<float>(x.shape(), scratch);
  };
  options.dtypes = {DType::kFloat32};
  Expect(Cost::kCopy, races, "++++-F", "FAILED   threads    float32[3,5] on cpu:0: element");
}

TEST_CASE_METHOD(Boxes, "a lossy conversion passes only within the tolerance") {
  const Boxing rounds = [](const DenseHostTensor& x,
                           const ConversionContext&) -> absl::StatusOr<DenseHostTensor> {
    GW_ASSIGN_OR_RETURN(Floats values, x.ToVector<float>());
    for (float& value : values) value = std::round(value * 64) / 64;
    return DenseHostTensor::FromValues<float>(x.shape(), values);
  };
  options.tolerance = 1.0 / 128;
  Expect(Cost::kCopy, rounds, "++++-+", "it refused others, such as int16[3,5]");
  options.tolerance = 1.0 / 1024;
  CHECK(Ok(Check(Cost::kCopy, rounds)).failed());
}

TEST_CASE_METHOD(Boxes, "what the check cannot see is not run, and what it cannot do is an error") {
  Fails(CheckConversion(*runtime, "bx"), {"bx", "copy_on_host"});
  Fails(CheckConversion(*runtime, "copy_strings"), {"no dense dtype"});
  const Boxing refuses = [](const DenseHostTensor&, const ConversionContext&) {
    return absl::UnimplementedError("not today");
  };
  AddUnbox(Cost::kShare, ShareAll);
  Fails(CheckConversion(*runtime, "unbox"), {"no sample reached it", "make_source"});
  Fails(Check(Cost::kCopy, refuses), {"refused every sample", "not today"});
  Fails(CheckConversion(*runtime, "copy_on_host", {.shapes = {{-1}}}), {"-1"});
  Fails(CheckConversion(*runtime, "copy_on_host", {.tolerance = -1}), {"tolerance"});

  // A source that is a copy hides layouts, sharing and lifetimes, but not a result that is a copy.
  options.make_source = [](const DenseHostTensor& x) -> absl::StatusOr<AnyTensor> {
    return Boxed{
        *DenseHostTensor::FromBytes(x.dtype(), x.shape(), BytesOf(x).data(), x.size_bytes())};
  };
  ExpectOfUnbox(Cost::kShare, ShareAll, "+----+", "make_source copies them. Have make_source use");
  ExpectOfUnbox(Cost::kShare, CopyAll, "+-F-++", "its result is a copy");

  Boxes unreadable;
  unreadable.options.read_result = nullptr;
  Fails(unreadable.Check(Cost::kShare, ShareAll), {"read_result"});
}

// Checks each conversion, and expects the outcomes that follow its name.
void ExpectChecked(Runtime& runtime, const ConversionCheckOptions& options,
                   std::initializer_list<std::pair<const char*, std::string_view>> conversions) {
  for (const auto& [name, outcomes] : conversions) {
    const ConversionCheck check = Ok(CheckConversion(runtime, name, options));
    INFO(name << ":\n" << check.ToString());
    CHECK(OutcomesOf(check) == outcomes);
  }
}

TEST_CASE_METHOD(SimulatorTest, "Gangway's own conversions pass the check") {
  const auto runtime = NewRuntime({"reference"});
  ExpectChecked(*runtime, {},
                {{"copy_on_host", "++++++"},
                 {"host_to_reference", "++++-+"},
                 {"reference_to_host", "++++-+"}});
  // tests/gpu_runtime takes the transfers through every dtype.
  ConversionCheckOptions options = {.dtypes = {DType::kFloat32, DType::kUInt4},
                                    .shapes = {{3, 5}, {0}}};
  ExpectChecked(*runtime, options,
                {{"upload", "++++++"},
                 {"download", "++++++"},
                 {"copy_on_gpu", "++++++"},
                 {"copy_between_gpus", "++++++"},
                 {"gpu_to_reference", "++++-+"},
                 {"reference_to_gpu", "++++-+"}});
  options.allocator = Ok(gpu->ManagedAllocator(kGpu0));
  ExpectChecked(*runtime, options, {{"managed_to_gpu", "++++-+"}, {"managed_to_host", "++++-+"}});

  Ok(example::Planar::Register(runtime->registry()));
  ExpectChecked(*runtime, {.shapes = {{3, 5}}},
                {{"planar_upload", "++++-+"}, {"planar_download", "+-+--+"}});
}

TEST_CASE("the frameworks' conversions pass the check", "[.frameworks]") {
  ExpectChecked(*MakeRuntime({"tensorflow", "torch"}), {},
                {{"host_to_tensorflow", "+-++-+"},
                 {"tensorflow_to_host", "+-++-+"},
                 {"host_to_torch", "++++-+"},
                 {"torch_to_host", "++++-+"}});
}

}  // namespace
}  // namespace gangway::test
