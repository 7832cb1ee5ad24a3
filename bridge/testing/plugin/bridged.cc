#include "bridged.h"

namespace gangway::testing {
namespace {

Ref<Gpu> Reopen(const Ref<Gpu>& gpu) {
  if (!gpu) return nullptr;
  const auto fail = [](const absl::Status& error) {
    Fail(internal::Cat("in the background: ", error.message()));
  };
  // With no memory kept for reuse, the simulator sees each free as it happens.
  return Ok(Gpu::Open({.driver = gpu->driver(), .retained_bytes = 0, .on_background_error = fail}));
}

}  // namespace

Bridged::Bridged(const Subject& subject, Device device)
    : device(device),
      type(subject.type()),
      gpu(Reopen(subject.gpu)),
      runtime(Ok(Runtime::Create({.gpu = gpu, .builtin_kernels = false}))) {
  Ok(runtime->LoadPlugin(subject.library.path, {.settings = subject.library.settings}));
}

Bridged::~Bridged() {
  if (runtime) Drain();
  runtime = nullptr;
  if (gpu) gpu->Reclaim();
}

DenseTensor Bridged::Put(const DenseHostTensor& tensor) const {
  DenseTensor copy = Dense(tensor, CopyPolicy::kAlways);
  Drain();
  return copy;
}

TensorHandle Bridged::Lend(int64_t size, Drops& drops) const {
  return HandleOf(Place({DType::kFloat32, {size}}, Put(Counting({size})), drops.Owner()));
}

DenseHostTensor Bridged::Fetch(const TensorHandle& tensor) const {
  return Ok(runtime->Get<DenseHostTensor>(tensor));
}

void Bridged::NeedKernel(const char* op, size_t arity) const {
  if (!device.is_gpu()) return;
  const Value::List args(arity, HandleOf(Put(Counting({2, 2}))));
  const Values results = Ok(runtime->ExecuteSync(op, args));
  for (const Value& result : results) {
    if (const auto* tensor = result.As<TensorHandle>()) Fetch(*tensor);
  }
  for (const Report::Op& row : runtime->ResetReport().ops) {
    if (row.host_placed_calls == 0) continue;
    throw Skip{Verdict::kNotRun, internal::Cat(op, " has no GPU kernel. Name an op that has")};
  }
}

}  // namespace gangway::testing
