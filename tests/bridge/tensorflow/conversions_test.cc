// Host tensors and strings into TensorFlow and out of it: what is shared, what is copied and why,
// and when an owner is released.
#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <optional>

#include "gangway/views.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "tests/bridge/tensorflow/embedder.h"

namespace gangway::test {
namespace {

const std::vector<int64_t> kShapes[] = {
    {2, 3}, {}, {0}, {2, 0, 3}, {1, 1}, {1, 2, 1, 2, 1, 2, 1, 2},
};

void CheckSame(const DenseHostTensor& actual, const DenseHostTensor& expected) {
  CHECK(actual.dtype() == expected.dtype());
  CHECK(actual.shape() == expected.shape());
  CHECK(BytesOf(actual) == BytesOf(expected));
}

TEST_CASE("a host tensor of any dtype and shape is shared with TensorFlow, and released once") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const bool ours_goes_first = GENERATE(true, false);
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    for (const std::vector<int64_t>& shape : kShapes) {
      CAPTURE(Name(dtype), shape, ours_goes_first);
      const Releases releases;
      std::optional<DenseHostTensor> ours = releases.Lend(Pattern(dtype, shape));
      TfHandle theirs = Retain(InTensorFlow(*runtime, *ours, {.copy = CopyPolicy::kNever}));
      CHECK(TFE_TensorHandleDataType(theirs.get()) == tf_type);
      if (ours->num_elements() != 0) CHECK(AddressOf(theirs.get()) == ours->data());
      CHECK(runtime->ResetReport().bytes_shared == ours->size_bytes());

      ours_goes_first ? ours.reset() : theirs.reset();
      CHECK(releases.count() == 0);
      CheckSame(ours ? *ours : Seen(theirs.get()), Pattern(dtype, shape));
      ours.reset();
      theirs.reset();
      CHECK(releases.count() == 1);
    }
  }
}

TEST_CASE("a TensorFlow tensor of any dtype and shape is shared with the host, and released once") {
  const Embedder tf;
  const auto runtime = tf.Connect();
  const bool ours_goes_first = GENERATE(true, false);
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    for (const std::vector<int64_t>& shape : kShapes) {
      CAPTURE(Name(dtype), shape, ours_goes_first);
      const Releases releases;
      const DenseHostTensor source = Pattern(dtype, shape);
      std::optional<TensorHandle> theirs = Adopt(*runtime, tf.Wrap(source, releases.Owner()));
      std::optional ours = Ok(runtime->Get<DenseHostTensor>(*theirs, {.copy = CopyPolicy::kNever}));
      if (source.num_elements() != 0) CHECK(ours->data() == source.data());
      CHECK(ours->read_only());

      ours_goes_first ? ours.reset() : theirs.reset();
      CHECK(releases.count() == 0);
      CheckSame(ours ? *ours : Fetch(*runtime, *theirs), source);
      ours.reset();
      theirs.reset();
      CHECK(releases.count() == 1);
    }
  }
  CHECK(CountCopies(runtime->report()) == 0);
}

TEST_CASE("strides that address nothing do not stop a share with TensorFlow") {
  const auto runtime = MakeRuntime({"tensorflow"});
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    const DenseHostTensor base = Pattern(dtype, {6});
    for (const Layout& layout :
         {Ok(Layout::Strided({1, 6}, {999, 1})), Ok(Layout::Strided({2, 1, 3, 1}, {3, -7, 1, 0})),
          Ok(Layout::Strided({0, 4}, {-5, 2}))}) {
      CAPTURE(Name(dtype), ToString(layout.strides()));
      const DenseHostTensor view = Ok(DenseHostTensor::Create(base.buffer(), dtype, layout));
      const LegacyTensor shared = InTensorFlow(*runtime, view, {.copy = CopyPolicy::kNever});
      if (view.num_elements() != 0) CHECK(AddressOf(Borrow(shared)) == base.data());
      CheckSame(Seen(Borrow(shared)), view);
    }
  }
}

TEST_CASE("a layout that TensorFlow cannot hold takes one recorded copy, or fails if forbidden") {
  struct Case {
    const char* name;
    size_t misalignment;
    std::vector<int64_t> shape, strides;
    int64_t first;
    std::vector<size_t> elements;  // of the base, in the view's row-major order
    CopyReason reason;
    const char* cause;
  };
  using enum CopyReason;
  const Case cases[] = {
      {"transposed", 0, {3, 2}, {1, 3}, 0, {0, 3, 1, 4, 2, 5}, kStrided, "not compact"},
      {"broadcast", 0, {2, 3}, {0, 1}, 0, {0, 1, 2, 0, 1, 2}, kStrided, "not compact"},
      {"reversed", 0, {6}, {-1}, 5, {5, 4, 3, 2, 1, 0}, kStrided, "not compact"},
      {"misaligned", 16, {6}, {1}, 0, {0, 1, 2, 3, 4, 5}, kMisaligned, "16 bytes past a 64-byte"},
      {"odd address", 3, {}, {}, 0, {0}, kMisaligned, "3 bytes past a 64-byte"},
      {"sliced", 0, {2}, {1}, 1, {1, 2}, kMisaligned, "past a 64-byte"},
  };
  const auto runtime = MakeRuntime({"tensorflow"});
  const auto strict = MakeRuntime({"tensorflow"}, {.policy = {.allow_copies = false}});
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    for (const Case& each : cases) {
      CAPTURE(Name(dtype), each.name);
      const size_t width = BitWidth(dtype) / 8;
      const std::string bytes = BytesOf(Pattern(dtype, {6}));
      std::string expected;
      for (const size_t element : each.elements) expected += bytes.substr(element * width, width);

      const Releases releases;
      std::optional view = Ok(DenseHostTensor::Create(
          releases.Lend(Pattern(dtype, {6}), each.misalignment).buffer(), dtype,
          Ok(Layout::Strided(each.shape, each.strides)), each.first * width));
      Fails(runtime->Get(*view, "tensorflow", {.copy = CopyPolicy::kNever}),
            {Name(dtype), "tensorflow", each.cause, Name(each.reason), "CopyPolicy::kIfNeeded"});
      Fails(strict->ExecuteSync("tf.Identity", {*view}), {"tf.Identity", each.cause});
      CHECK(CountCopies(runtime->ResetReport()) == 0);

      const LegacyTensor copy = InTensorFlow(*runtime, *view);
      const Report report = runtime->ResetReport();
      CHECK(CountCopies(report) == 1);
      CHECK(CountCopies(report, each.reason) == 1);
      CHECK(report.bytes_copied == expected.size());
      CHECK(releases.count() == 0);
      view.reset();
      CHECK(releases.count() == 1);
      CHECK(copy.shape() == Dims(each.shape));
      CHECK(BytesOf(Seen(Borrow(copy))) == expected);
    }
  }
  CHECK(CountCopies(strict->report()) == 0);
}

TEST_CASE("a dtype that TensorFlow lacks is refused, and its owner is released once") {
  const auto runtime = MakeRuntime({"tensorflow"});
  for (const DType dtype : AllDTypes()) {
    const auto is_it = [&](const auto& entry) { return entry.first == dtype; };
    if (!IsDense(dtype) || std::ranges::any_of(kTensorFlowDTypes, is_it)) continue;
    CAPTURE(Name(dtype));
    const Releases releases;
    Fails(runtime->Get(releases.Lend(Pattern(dtype, {8})), "tensorflow"),
          {"cannot hold", Name(dtype)});
    Fails(runtime->ExecuteSync("tf.Identity", {releases.Lend(Pattern(dtype, {8}))}),
          {"tf.Identity", Name(dtype)});
    CHECK(releases.count() == 2);
  }
}

TEST_CASE("an owner is released once however the op that it was given to fails") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const bool sync = GENERATE(true, false);
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    CAPTURE(Name(dtype), sync);
    const Releases releases;
    const auto fail = [&](std::string_view op, const Value& second, std::string_view cause) {
      const Value args[] = {releases.Lend(Pattern(dtype, {6})), second};
      Fails(sync ? runtime->ExecuteSync(op, args) : runtime->Execute(op, args).Await(), {cause});
    };
    fail("tf.Reshape", Host<int32_t>({1}, {5}), "requested shape has 5");  // in the kernel
    fail("tf.Reshape", Iota({1}), "Tshape");                               // in the plugin
    fail("tf.Reshape", Pattern(DType::kInt2, {4}), "int2");                // in a later conversion
    fail("tf.Reshap", Iota({1}), "tf.Reshap");                             // in the look-up
    Ok(runtime->Synchronize());
    CHECK(releases.count() == 4);
  }
}

TEST_CASE("a TensorFlow owner is released once when its conversion fails") {
  const Embedder tf;
  const auto runtime = tf.Connect();
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    CAPTURE(Name(dtype));
    const Releases releases;
    {
      const TensorHandle theirs = Adopt(*runtime, tf.Wrap(Pattern(dtype, {3}), releases.Owner()));
      Fails(runtime->Get<DenseGpuTensor>(theirs), {Name(dtype), "no GPU"});
      Fails(runtime->Get<StringHostTensor>(theirs), {Name(dtype), "string_host"});
      CHECK(releases.count() == 0);
    }
    CHECK(releases.count() == 1);
  }
}

TEST_CASE("CopyPolicy::kAlways gives memory of its own in both directions") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const DenseHostTensor ours = Iota({4});
  const LegacyTensor theirs = InTensorFlow(*runtime, ours, {.copy = CopyPolicy::kAlways});
  const auto back = Ok(runtime->Get<DenseHostTensor>(theirs, {.copy = CopyPolicy::kAlways}));
  CHECK(AddressOf(Borrow(theirs)) != ours.data());
  CHECK(AddressOf(Borrow(theirs)) != back.data());
  CHECK_FALSE(back.read_only());
  CheckSame(back, ours);
  CHECK(CountCopies(runtime->report(), CopyReason::kRequested) == 2);
}

TEST_CASE("strings with any bytes cross in both directions, by one recorded copy each") {
  std::string every_byte;
  for (int byte = 0; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  // TensorFlow stores up to 22 bytes inline.
  const std::vector<std::string> strings = {
      "",
      std::string("a\0b", 3),
      every_byte,
      std::string(22, '\0'),
      std::string(23, '\xff'),
      std::string(1 << 20, 'x'),
  };
  const StringHostTensor ours = Ok(StringHostTensor::Create({2, 3}, strings));
  const auto runtime = MakeRuntime({"tensorflow"});
  const TensorHandle theirs = InTensorFlow(*runtime, ours);
  const StringHostTensor back = Ok(runtime->Get<StringHostTensor>(theirs));
  CHECK((back.strings() == strings));
  CHECK(back.shape() == ours.shape());
  CHECK(CountCopies(runtime->report(), CopyReason::kStrings) == 2);
  CHECK(runtime->report().bytes_copied == 2 * ours.size_bytes());
  CHECK(Read<int32_t>(*runtime, runtime->Execute("tf.StringLength", {theirs})[0]) ==
        std::vector<int32_t>{0, 3, 256, 22, 23, 1 << 20});

  Fails(runtime->Get(ours, "tensorflow", {.copy = CopyPolicy::kNever}), {"string[2,3]", "strings"});
  Fails(runtime->Get<DenseHostTensor>(theirs), {"dense_host cannot hold string"});
}

TEST_CASE("scalar and empty string tensors keep their shapes") {
  const auto runtime = MakeRuntime({"tensorflow"});
  for (const StringHostTensor& ours :
       {Ok(StringHostTensor::Create({}, {"one"})), Ok(StringHostTensor::Create({2, 0}, {}))}) {
    const auto back =
        Ok(runtime->Get<StringHostTensor>(runtime->Execute("tf.Identity", {ours})[0]));
    CHECK(back.shape() == ours.shape());
    CHECK(back.strings() == ours.strings());
  }
}

TEST_CASE("round trips through TensorFlow do not pile up wrappers") {
  const Embedder tf;
  const auto runtime = tf.Connect();
  const bool starts_as_ours = GENERATE(true, false);
  const bool through_an_op = GENERATE(true, false);
  CAPTURE(starts_as_ours, through_an_op);
  const Releases releases;
  std::optional tensor =
      starts_as_ours ? releases.Lend(Iota({4}))
                     : Fetch(*runtime, Adopt(*runtime, tf.Wrap(Iota({4}), releases.Owner())));
  const void* allocation = tensor->buffer()->allocation().get();
  for (int trip = 0; trip < 100; ++trip) {
    tensor = Fetch(*runtime, through_an_op ? runtime->Execute("tf.Identity", {*tensor})[0]
                                           : InTensorFlow(*runtime, *tensor));
  }
  CHECK(tensor->buffer()->allocation().get() == allocation);
  CHECK(Ok(tensor->ToVector<float>()) == Floats{0, 1, 2, 3});
  CHECK(CountCopies(runtime->report()) == 0);
  Ok(runtime->Synchronize());
  tensor.reset();
  CHECK(releases.count() == 1);
}

TEST_CASE("a result that is a part of its input is shared, and keeps the input's owner") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const Releases releases;
  std::optional whole = releases.Lend(Iota({3, 16}));
  std::optional row = Fetch(*runtime, runtime->Execute("tf.Unpack", {*whole}, {{"num", 3}})[1]);
  CHECK(row->data() == static_cast<const float*>(whole->data()) + 16);
  Ok(runtime->Synchronize());
  whole.reset();
  CHECK(releases.count() == 0);
  CHECK(Ok(row->ToVector<float>()).back() == 31);
  row.reset();
  CHECK(releases.count() == 1);
}

TEST_CASE("a chain of fallback ops converts nothing in between") {
  const auto runtime = MakeRuntime({"tensorflow"});
  TensorHandle x = Iota({4});
  for (int i = 0; i < 51; ++i) x = runtime->Execute("tf.Neg", {x})[0];
  CHECK(Ok(x.Await()).type() == "tensorflow");
  CHECK(Read(*runtime, x) == Floats{0, -1, -2, -3});
  const Report report = runtime->report();
  CHECK(report.fallback_ops == 51);
  CHECK(ConversionIn(report, "host_to_tensorflow").calls == 1);
  CHECK(ConversionIn(report, "tensorflow_to_host").calls == 1);
  CHECK(CountCopies(report) == 0);
}

TEST_CASE("a weight that crosses often is wrapped, or copied, once") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const bool transposed = GENERATE(false, true);
  const DenseHostTensor swap = Host({2, 2}, {0, 1, 1, 0});
  const TensorHandle weight = transposed ? Ok(Permute(swap, {1, 0})) : swap;
  TensorHandle x = InTensorFlow(*runtime, Host({1, 2}, {3, 4}));
  runtime->ResetReport();
  for (int i = 0; i < 21; ++i) x = runtime->Execute("tf.MatMul", {x, weight})[0];
  CHECK(Read(*runtime, x) == Floats{4, 3});
  CHECK(ConversionIn(runtime->report(), "host_to_tensorflow").calls == 1);
  CHECK(CountCopies(runtime->report()) == (transposed ? 1 : 0));
}

TEST_CASE("tensors outlive the runtime whose TensorFlow made them") {
  auto runtime = MakeRuntime({"tensorflow"});
  const LegacyTensor theirs = InTensorFlow(*runtime, runtime->Execute("tf.Neg", {Iota({3})})[0]);
  const DenseHostTensor ours = Fetch(*runtime, runtime->Execute("tf.Square", {theirs})[0]);
  runtime.reset();
  CHECK(Ok(ours.ToVector<float>()) == Floats{0, 1, 4});
  CHECK(Ok(Seen(Borrow(theirs)).ToVector<float>()) == Floats{0, -1, -2});
}

}  // namespace
}  // namespace gangway::test
