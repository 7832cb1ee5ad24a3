// Variables on the host and on a GPU: the three ways to assign, and what each leaves intact.
#include <catch2/generators/catch_generators.hpp>

#include "examples/two_buffers.h"
#include "tests/support/gpu.h"

namespace gangway::test {
namespace {

struct Variables : GpuTest {
  // A tensor that nothing else refers to.
  TensorHandle Fresh(DType dtype, int64_t size, unsigned seed) const {
    if (!device.is_gpu()) return Pattern(dtype, {size}, seed);
    return Upload(*runtime, Pattern(dtype, {size}, seed));
  }
  const void* Address(const TensorHandle& tensor) const {
    return Ok(tensor.Await()).box().memory()->data();
  }
  bool Holds(const TensorHandle& tensor, int64_t size, unsigned seed) const {
    const DenseHostTensor host = Fetch(*runtime, tensor);
    return host.num_elements() == size &&
           BytesOf(host) == BytesOf(Pattern(host.dtype(), {size}, seed));
  }
  // Assigns, and gives the path that the ledger shows.
  std::string Assign(const Variable& variable, TensorHandle value) const {
    Ok(runtime->Synchronize());
    runtime->ResetReport();
    const Results assigned = runtime->Assign(variable, std::move(value));
    Ok(assigned.Await());
    std::string paths;
    for (const Report::Conversion& row : runtime->report().conversions) {
      if (row.to == "variable") paths += row.name;
    }
    return paths;
  }

  Device device = GENERATE(Device::Cpu(), kGpu0);
  std::unique_ptr<Runtime> runtime = NewRuntime({"reference"});
};

TEST_CASE("an assign adopts, reuses or allocates, for every dtype") {
  const Variables test;
  Runtime& runtime = *test.runtime;
  for (const DType dtype : AllDTypes()) {
    if (!IsDense(dtype)) continue;
    CAPTURE(test.device.ToString(), Name(dtype));
    const Variable variable(dtype, test.device);
    TensorHandle only = test.Fresh(dtype, 16, 1);
    const void* adopted = test.Address(only);
    const std::string first = test.Assign(variable, std::move(only));
    CHECK(first == "assign_adopt");
    CHECK(test.Address(runtime.Read(variable)) == adopted);
    CHECK(test.Holds(runtime.Read(variable), 16, 1));

    const TensorHandle kept = test.Fresh(dtype, 8, 2);
    CHECK(test.Assign(variable, kept) == "assign_reuse");
    const TensorHandle earlier = runtime.Read(variable);
    CHECK(test.Address(earlier) == adopted);

    const TensorHandle next = test.Fresh(dtype, 8, 3);
    CHECK(test.Assign(variable, next) == "assign_allocate");
    CHECK(test.Holds(runtime.Read(variable), 8, 3));

    const TensorHandle larger = test.Fresh(dtype, 32, 4);
    CHECK(test.Assign(variable, larger) == "assign_allocate");
    CHECK(test.Holds(runtime.Read(variable), 32, 4));
    CHECK((test.Holds(earlier, 8, 2) && test.Holds(kept, 8, 2) && test.Holds(next, 8, 3) &&
           test.Holds(larger, 32, 4)));
  }
}

TEST_CASE("a reference that another runtime holds counts as sharing") {
  const Variables test;
  Runtime& runtime = *test.runtime;
  const Variable variable(DType::kFloat32, test.device);
  TensorHandle value = test.Fresh(DType::kFloat32, 4, 1);
  const AnyTensor lent_value = Ok(runtime.Get(value, "reference"));
  const std::string first = test.Assign(variable, std::move(value));
  CHECK(first == "assign_allocate");

  const AnyTensor lent_read = Ok(runtime.Get(runtime.Read(variable), "reference"));
  const TensorHandle next = test.Fresh(DType::kFloat32, 4, 2);
  CHECK(test.Assign(variable, next) == "assign_allocate");
  CHECK((test.Holds(lent_value, 4, 1) && test.Holds(lent_read, 4, 1)));
}

TEST_CASE(
    "Gangway's own cached wrapper does not count as sharing, nor does a legacy result's handle") {
  const Variables test;
  const Variable variable(DType::kFloat32, test.device);
  TensorHandle value = test.Fresh(DType::kFloat32, 4, 1);
  TensorHandle sum = test.runtime->Execute("ref.Add", {value, value})[0];
  const std::string first = test.Assign(variable, std::move(value));
  const std::string second = test.Assign(variable, std::move(sum));
  CHECK(first == "assign_adopt");
  CHECK(second == "assign_adopt");
}

TEST_CASE("a variable does not see a later write to its value, and its reads cannot be written") {
  const Variables test;
  Runtime& runtime = *test.runtime;
  const Variable variable(DType::kFloat32, test.device);
  const TensorHandle value = runtime.Convert(Iota({3}), "reference", {.device = test.device});
  const Results assigned = runtime.Assign(variable, value);
  const Results written = runtime.Execute("ref.AddInPlace", {value, value});
  const TensorHandle read = runtime.Read(variable);
  Fails(runtime.Execute("aten::add_.Tensor", {read, read}).Await(), {"read-only"});
  CHECK(Read(runtime, read) == Floats{0, 1, 2});
  CHECK(Read(runtime, value) == Floats{0, 2, 4});
}

TEST_CASE("a wrong dtype or device is refused and changes nothing, and an early read is an error") {
  const Variables test;
  Runtime& runtime = *test.runtime;
  const Variable variable(DType::kFloat32, test.device);
  Fails(runtime.Read(variable).Await(), {"no value yet"});
  test.Assign(variable, test.Fresh(DType::kFloat32, 4, 1));
  Fails(runtime.Assign(variable, test.Fresh(DType::kInt32, 4, 2)).Await(),
        {"int32[4]", "float32 variable"});
  const TensorHandle elsewhere =
      test.device.is_gpu() ? TensorHandle(Iota({4})) : Upload(runtime, Iota({4}));
  Fails(runtime.Assign(variable, elsewhere).Await(), {"never changes device"});
  const TensorHandle kept = test.Fresh(DType::kFloat32, 4, 3);
  Fails(runtime.Assign(variable, kept, {.copy = CopyPolicy::kNever}).Await(), {"(assign)"});
  CHECK(test.Holds(runtime.Read(variable), 4, 1));
}

TEST_CASE("reads and assigns keep their order, and a failed assign spoils reads until the next") {
  const auto queue = std::make_shared<ManualQueue>();
  const auto runtime = MakeRuntime({"reference"}, {.work_queue = queue});
  const Variable variable(DType::kFloat32);
  Promise<DenseHostTensor> promise;
  std::vector<TensorHandle> reads;
  const auto assign = [&](TensorHandle value) {
    Results results = runtime->Assign(variable, std::move(value));
    reads.push_back(runtime->Read(variable));
    return results;
  };
  (void)assign(promise.async());
  (void)assign(runtime->Execute("ref.Add", {reads[0], reads[0]})[0]);
  CHECK(assign(Iota({1})).Cancel());
  (void)assign(absl::StatusOr<DenseHostTensor>(absl::DataLossError("lost")));
  (void)assign(reads[0]);
  promise.Set(Host({1}, {3}));
  queue->Drain();
  CHECK(Read(*runtime, reads[0]) == Floats{3});
  CHECK(Read(*runtime, reads[1]) == Floats{6});
  Fails(reads[2].Await(), {"Assign", "cancelled"});
  Fails(reads[3].Await(), {"lost"});
  CHECK(Read(*runtime, reads[4]) == Floats{3});
}

TEST_CASE("a variable holds strings") {
  const auto runtime = MakeRuntime({"reference"});
  const Variable variable(DType::kString);
  Ok(runtime->Assign(variable, runtime->Convert(StringHostTensor::Create({}, {"a"}), "reference"))
         .Await());
  CHECK(Ok(runtime->Read(variable).Await<StringHostTensor>()).strings() ==
        std::vector<std::string>{"a"});
}

TEST_CASE_METHOD(SimulatorTest,
                 "a type with two buffers and its own shape is uploaded, copied and assigned") {
  using example::PlanarTensor;
  using example::Shape;
  using Complexes = std::vector<std::complex<float>>;
  const auto padded = [](Dims shape) {
    return Shape{(Ok(Layout::Compact(shape)).num_elements() + 7) / 8, 8};
  };
  const bool pad = GENERATE(false, true);
  const auto runtime = NewRuntime();
  Ok(pad ? example::Planar::Register(runtime->registry(), padded)
         : example::Planar::Register(runtime->registry()));
  const Complexes values = {{1, 2}, {3, 4}, {5, 6}, {7, 8}, {9, 10}, {11, 12}};

  const auto first =
      Ok(runtime->Get<PlanarTensor>(Host<std::complex<float>>({2, 3}, values), {.device = kGpu0}));
  CHECK(first.shape() == Dims{2, 3});
  CHECK(example::Identity(first.real.shape()) == (pad ? Shape{1, 8} : Shape{2, 3}));
  CHECK(first.real.buffer() != first.imag.buffer());
  const TensorHandle second = runtime->Convert(first, kTypeOf<PlanarTensor>, {.device = kGpu1});

  const Variable variable(DType::kComplex64, kGpu1);
  Fails(runtime->Assign(variable, first).Await(), {"never changes device"});
  Ok(runtime->Assign(variable, second).Await());
  CHECK(runtime->report().host_syncs == 0);
  const auto held = Ok(runtime->Read(variable).Await<PlanarTensor>());
  CHECK((held.real.device() == kGpu1 && held.imag.device() == kGpu1));
  CHECK(held.real.data() != Ok(second.Await<PlanarTensor>()).real.data());
  CHECK(Read<std::complex<float>>(*runtime, held) == values);
  CHECK(Read<std::complex<float>>(*runtime, second) == values);
}

}  // namespace
}  // namespace gangway::test
