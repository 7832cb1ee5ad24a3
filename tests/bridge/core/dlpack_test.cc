// DLPack tensors on the host: what is shared, what is refused, and when the deleter runs.
#include <catch2/generators/catch_generators.hpp>
#include <functional>

#include "gangway/views.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

// A float32[2,3] that counts the calls of its deleter.
struct Foreign {
  Foreign() = default;
  Foreign(const Foreign&) = delete;
  Foreign& operator=(const Foreign&) = delete;

  float data[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  int64_t shape[2] = {2, 3};
  int64_t strides[2] = {3, 1};
  int deleted = 0;
  DLManagedTensorVersioned managed = {
      .version = {1, 3},
      .manager_ctx = &deleted,
      .deleter = [](DLManagedTensorVersioned* self) { ++*static_cast<int*>(self->manager_ctx); },
      .dl_tensor = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0},
  };
  DLTensor& tensor = managed.dl_tensor;
};

TEST_CASE("an import shares memory in any valid layout, and is deleted once") {
  const std::pair<std::function<void(Foreign&)>, Floats> cases[] = {
      {[](Foreign& f) { f.tensor.strides = nullptr; }, {0, 1, 2, 3, 4, 5}},
      {[](Foreign& f) { f.tensor.byte_offset = 8; }, {2, 3, 4, 5, 6, 7}},
      {[](Foreign& f) { f.strides[0] = 0; }, {0, 1, 2, 0, 1, 2}},
      {[](Foreign& f) { f.strides[0] = -3, f.tensor.byte_offset = 12; }, {3, 4, 5, 0, 1, 2}},
      {[](Foreign& f) { f.shape[0] = 1, f.strides[0] = INT64_MAX; }, {0, 1, 2}},
      {[](Foreign& f) { f.tensor.ndim = 0, f.tensor.shape = f.tensor.strides = nullptr; }, {0}},
      {[](Foreign& f) { f.shape[1] = 0, f.tensor.data = nullptr; }, {}},
  };
  const auto runtime = MakeRuntime({});
  for (const auto& [change, expected] : cases) {
    Foreign foreign;
    change(foreign);
    {
      const DenseHostTensor tensor = Fetch(*runtime, Ok(runtime->FromDLPack(&foreign.managed)));
      CHECK(Ok(tensor.ToVector<float>()) == expected);
      if (!expected.empty()) CHECK(tensor.data() == foreign.data + foreign.tensor.byte_offset / 4);
      CHECK(foreign.deleted == 0);
    }
    CHECK(foreign.deleted == 1);
  }
}

TEST_CASE("a malformed import is refused with its cause, and is deleted once") {
  const std::pair<std::function<void(Foreign&)>, const char*> cases[] = {
      {[](Foreign& f) { f.managed.version.major = 2; }, "version 2"},
      {[](Foreign& f) { f.tensor.ndim = -1; }, "rank"},
      {[](Foreign& f) { f.tensor.ndim = 255; }, "rank"},
      {[](Foreign& f) { f.tensor.shape = nullptr; }, "shape is null"},
      {[](Foreign& f) { f.shape[0] = -2; }, "negative"},
      {[](Foreign& f) { f.shape[0] = f.shape[1] = INT64_MAX / 2; }, "64 bits"},
      {[](Foreign& f) { f.strides[0] = INT64_MAX / 2; }, "address space"},
      {[](Foreign& f) { f.tensor.byte_offset = UINT64_MAX; }, "address space"},
      {[](Foreign& f) { f.tensor.data = nullptr; }, "null data"},
      {[](Foreign& f) { f.tensor.dtype.code = 99; }, "unknown"},
      {[](Foreign& f) { f.tensor.dtype.lanes = 4; }, "lanes"},
      {[](Foreign& f) { f.tensor.device.device_type = kDLMetal; }, "device type"},
      {[](Foreign& f) { f.tensor.device.device_type = kDLCUDA; }, "no GPU"},
      {[](Foreign& f) {
         f.tensor.dtype = {kDLInt, 4, 1},
         f.managed.flags = DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
       },
       "padded"},
  };
  const auto runtime = MakeRuntime({});
  for (const auto& [change, cause] : cases) {
    Foreign foreign;
    change(foreign);
    Fails(runtime->FromDLPack(&foreign.managed), {cause});
    CHECK(foreign.deleted == 1);
  }
  Fails(runtime->FromDLPack(nullptr), {"null"});
}

TEST_CASE("a read-only import is never written, and stays read-only on its way out") {
  Foreign foreign;
  foreign.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  foreign.managed.deleter = nullptr;
  const auto runtime = MakeRuntime({"reference"});
  const TensorHandle x = Ok(runtime->FromDLPack(&foreign.managed));
  Fails(runtime->ExecuteSync("ref.AddInPlace", {x, x}), {"read-only"});
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(x));
  CHECK(exported->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  exported->deleter(exported);
}

TEST_CASE("overlapping imports share one order") {
  Foreign whole;
  Foreign part;
  part.tensor.data = whole.data + 2;
  const auto queue = std::make_shared<ManualQueue>();
  const auto runtime = MakeRuntime({"reference"}, {.work_queue = queue});
  const TensorHandle a = Ok(runtime->FromDLPack(&whole.managed));
  const TensorHandle b = Ok(runtime->FromDLPack(&part.managed));
  const Results write = runtime->Execute("aten::mul_.Tensor", {a, a});
  const TensorHandle read = runtime->Execute("tf.Relu", {b})[0];
  queue->Drain();
  CHECK(Read(*runtime, read) == Floats{4, 9, 16, 25, 6, 7});
}

TEST_CASE("an export keeps its memory alive, and is unwrapped when it comes back") {
  const Releases releases;
  const auto runtime = MakeRuntime({});
  DLManagedTensorVersioned* exported = nullptr;
  const Buffer* buffer = nullptr;
  {
    const DenseHostTensor column = Ok(Slice(releases.Lend(Iota({2, 3})), 1, 1, 1));
    buffer = column.buffer().get();
    exported = Ok(runtime->ToDLPack(column));
    CHECK(exported->dl_tensor.data == column.data());
  }
  CHECK(exported->flags == 0);
  CHECK(exported->dl_tensor.strides[0] == 3);
  CHECK(releases.count() == 0);
  {
    const DenseHostTensor home = Fetch(*runtime, Ok(runtime->FromDLPack(exported)));
    CHECK(home.buffer().get() == buffer);
    CHECK(Ok(home.ToVector<float>()) == Floats{1, 4});
  }
  CHECK(releases.count() == 1);
}

TEST_CASE("an export says when it is a copy, and strings have none") {
  const auto runtime = MakeRuntime({});
  DLManagedTensorVersioned* copy = Ok(runtime->ToDLPack(Iota({2}), {.copy = CopyPolicy::kAlways}));
  CHECK(copy->flags == DLPACK_FLAG_BITMASK_IS_COPIED);
  copy->deleter(copy);
  Fails(runtime->ToDLPack(StringHostTensor::Create({}, {"a"})), {"cannot hold string"});
}

TEST_CASE("an unversioned import is shared or refused, and is deleted once") {
  const auto runtime = MakeRuntime({});
  for (const bool valid : {true, false}) {
    Foreign foreign;
    foreign.tensor.dtype.lanes = valid ? 1 : 2;
    DLManagedTensor managed = {foreign.tensor, &foreign.deleted, [](DLManagedTensor* self) {
                                 ++*static_cast<int*>(self->manager_ctx);
                               }};
    if (valid) {
      const TensorHandle x = Ok(runtime->FromUnversionedDLPack(&managed));
      CHECK(Fetch(*runtime, x).data() == foreign.data);
      CHECK(foreign.deleted == 0);
    } else {
      Fails(runtime->FromUnversionedDLPack(&managed), {"lanes"});
    }
    CHECK(foreign.deleted == 1);
  }
  Fails(runtime->FromUnversionedDLPack(nullptr), {"null"});
}

TEST_CASE("an unversioned export shares, and is unwrapped when it comes back") {
  const auto runtime = MakeRuntime({});
  const DenseHostTensor x = Iota({2, 3});
  DLManagedTensor* exported = Ok(runtime->ToUnversionedDLPack(x));
  CHECK(exported->dl_tensor.data == x.data());
  CHECK(Fetch(*runtime, Ok(runtime->FromUnversionedDLPack(exported))).buffer() == x.buffer());
}

TEST_CASE("an unversioned export copies a layout that its consumers would crash on") {
  const auto [x, reason] = GENERATE(table<DenseHostTensor, CopyReason>(
      {{Ok(Slice(Iota({4}), 0, 3, 4, -1)), CopyReason::kNegativeStrides},
       {Releases().Lend(Iota({4}), 1), CopyReason::kMisaligned}}));
  const auto runtime = MakeRuntime({});
  Fails(runtime->ToUnversionedDLPack(x, {.copy = CopyPolicy::kNever}),
        {"some consumers crash on", "allow a copy"});
  const TensorHandle copy = Ok(runtime->FromUnversionedDLPack(Ok(runtime->ToUnversionedDLPack(x))));
  CHECK(runtime->report().copies.at(0).reason == reason);
  CHECK(Read(*runtime, copy) == Read(*runtime, x));
}

TEST_CASE("an unversioned export of read-only memory is a recorded copy, or an error") {
  Foreign foreign;
  foreign.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  const auto runtime = MakeRuntime({});
  const TensorHandle x = Ok(runtime->FromDLPack(&foreign.managed));
  Fails(runtime->ToUnversionedDLPack(x, {.copy = CopyPolicy::kNever}), {"read-only", "versioned"});
  DLManagedTensor* copy = Ok(runtime->ToUnversionedDLPack(x));
  CHECK(copy->dl_tensor.data != foreign.data);
  CHECK(static_cast<const float*>(copy->dl_tensor.data)[5] == 5);
  CHECK(runtime->report().copies.at(0).reason == CopyReason::kReadOnly);
  copy->deleter(copy);
}

}  // namespace
}  // namespace gangway::test
