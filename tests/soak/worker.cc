#include "worker.h"

#include <algorithm>
#include <cstdio>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gangway/views.h"

namespace soak {
namespace {

using gangway::CopyPolicy;
using gangway::DenseHostTensor;
using gangway::Device;
using gangway::TensorHandle;

struct Op {
  std::string_view plugin;  // empty for a native kernel
  std::string_view name;
  float (*model)(float, float);
};

float Sum(float a, float b) { return a + b; }
float Difference(float a, float b) { return a - b; }
float Larger(float a, float b) { return std::max(a, b); }

// Values are small integers, so these are exact.
constexpr Op kPureOps[] = {
    {"", "tf.AddV2", Sum},
    {"", "aten::add.Tensor", Sum},
    {"reference", "ref.Add", Sum},
    {"tensorflow", "tf.Sub", Difference},
    {"tensorflow", "tf.Maximum", Larger},
    {"torch", "aten::sub.Tensor", Difference},
    {"torch", "aten::maximum", Larger},
};
constexpr Op kWritingOps[] = {
    {"", "aten::add_.Tensor", Sum},
    {"reference", "ref.AddInPlace", Sum},
    {"torch", "aten::sub_.Tensor", Difference},
};

Known Result(const Op& op, TensorHandle tensor, const Known& a, const Known& b) {
  Known result = {std::move(tensor), a.values, std::string(op.name)};
  std::ranges::transform(a.values, b.values, result.values.begin(), op.model);
  return result;
}

TensorHandle HostTensor(const std::vector<float>& values) {
  return DenseHostTensor::FromValues<float>({std::ssize(values)}, values);
}

gangway::TensorType DenseOn(Device device) {
  return device.is_gpu() ? gangway::kTypeOf<gangway::DenseGpuTensor>
                         : gangway::kTypeOf<DenseHostTensor>;
}

// Another library's tensor, which need not be on a 64-byte boundary.
struct Foreign {
  std::vector<float> values;
  int64_t size = std::ssize(values);
  DLManagedTensorVersioned managed{};
  std::atomic<int64_t>* live = nullptr;
};

}  // namespace

// The largest is too big to run on the thread that issues it.
std::vector<Known> MakeWeights() {
  std::vector<Known> weights;
  for (const size_t size : {1, 16, 300, 20'000}) {
    std::vector<float> values(size);
    for (size_t i = 0; i < size; ++i) values[i] = static_cast<float>(i % 13) - 6;
    weights.push_back({HostTensor(values), values, "a weight"});
  }
  return weights;
}

void Worker::RunProgram() {
  constexpr void (Worker::* kSteps[])() = {
      &Worker::Compute, &Worker::Compute,  &Worker::Compute, &Worker::Compute, &Worker::Convert,
      &Worker::Convert, &Worker::Reverse,  &Worker::Write,   &Worker::Write,   &Worker::Cancel,
      &Worker::Assign,  &Worker::Exchange, &Worker::Strings};
  const Known& weight =
      Below(32) == 0 ? load_.weights.back() : load_.weights[Below(load_.weights.size() - 1)];
  Known input = {{}, weight.values, "an input"};
  for (float& value : input.values) value = static_cast<float>(Below(15)) - 7;
  input.tensor = HostTensor(input.values);
  known_ = {weight, std::move(input)};
  // Each step at most doubles a value, which leaves it well within a float's 24 bits.
  for (int step = 0; step < 16; ++step) (this->*kSteps[Below(std::size(kSteps))])();
  std::ranges::shuffle(known_, random_);
  for (; !known_.empty(); known_.pop_back()) Check(known_.back());
}

void Worker::Compute() {
  const Op& op = kPureOps[Below(std::size(kPureOps))];
  if (!Has(op.plugin)) return;
  const Known a = Any();
  const Known b = Any();
  gangway::CallOptions options;
  if (Below(4) == 0) options.device = AnyDevice();
  if (Below(3) != 0) {
    known_.push_back(
        Result(op, runtime_.Execute(op.name, {a.tensor, b.tensor}, {}, options)[0], a, b));
  } else if (const auto values = runtime_.ExecuteSync(op.name, {a.tensor, b.tensor}, {}, options);
             Expect(values.status(), op.name)) {
    known_.push_back(Result(op, *values->front().As<TensorHandle>(), a, b));
  }
}

void Worker::Convert() {
  const Known x = Any();
  const TensorHandle converted =
      Below(2) == 0 ? Copy(x, AnyDevice()) : runtime_.Convert(x.tensor, AnyPlugin());
  known_.push_back({converted, x.values, "a conversion"});
}

// No framework takes negative strides, so using this takes a copy.
void Worker::Reverse() {
  const Known x = Any();
  const auto host = runtime_.Get<DenseHostTensor>(x.tensor);
  if (!Expect(host.status(), x.origin)) return;
  const int64_t size = std::ssize(x.values);
  TensorHandle view = gangway::Slice(*host, 0, size - 1, size, -1);
  // The native kernels decline it, and need both frameworks to fall back to.
  if (!Has("tensorflow") || !Has("torch")) view = runtime_.Convert(view, "reference");
  known_.push_back({view, {x.values.rbegin(), x.values.rend()}, "a reversed view"});
}

// Readers that were issued before the write must not see it, and TensorFlow's values never do.
void Worker::Write() {
  const Op& op = kWritingOps[Below(std::size(kWritingOps))];
  if (!Has(op.plugin)) return;
  const Known a = Any();
  const Known b = Any();
  const TensorHandle target = Copy(a, AnyDevice());
  known_.push_back(Result(kPureOps[2], runtime_.Execute("ref.Add", {target, b.tensor})[0], a, b));
  if (Has("tensorflow") && Below(2) == 0)
    known_.push_back(
        {runtime_.Convert(target, "tensorflow"), a.values, "a value that TensorFlow holds"});
  static_cast<void>(runtime_.Execute(op.name, {target, b.tensor}));
  known_.push_back(Result(op, target, a, b));
}

// The cancellation races with the op, and reaches what depends on it only if it wins.
void Worker::Cancel() {
  const Known a = Any();
  const gangway::Results first = runtime_.Execute("ref.Add", {a.tensor, a.tensor});
  const TensorHandle second = runtime_.Execute("tf.Relu", {first[0]})[0];
  if (!first.Cancel()) {
    const Op doubled_relu = {"", "an op that was too late to cancel",
                             [](float x, float) { return std::max(2 * x, 0.0F); }};
    return known_.push_back(Result(doubled_relu, second, a, a));
  }
  ++load_.cancelled;
  if (const absl::Status status = second.Await().status(); !absl::IsCancelled(status))
    Expect(absl::InternalError(absl::StrCat("it gave ", status.ToString())),
           "a cancelled op's dependant");
}

void Worker::Assign() {
  const gangway::Variable variable(gangway::DType::kFloat32, AnyDevice());
  for (int round = 0; round < 2; ++round) {
    const Known x = Any();
    const TensorHandle there =
        runtime_.Convert(x.tensor, DenseOn(variable.device()), {.device = variable.device()});
    static_cast<void>(
        runtime_.Assign(variable, Below(2) == 0 ? there : Copy(x, variable.device())));
    known_.push_back({runtime_.Read(variable), x.values, "a variable"});
  }
}

void Worker::Exchange() {
  const Known x = Any();
  absl::StatusOr<DLManagedTensorVersioned*> managed;
  if (Below(2) == 0) {
    managed = runtime_.ToDLPack(Copy(x, AnyDevice()));
    if (!Expect(managed.status(), "a DLPack export")) return;
  } else {
    auto* foreign = new Foreign{.values = x.values, .live = &load_.foreign_tensors};
    ++*foreign->live;
    foreign->managed = {
        .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
        .manager_ctx = foreign,
        .deleter =
            [](DLManagedTensorVersioned* self) {
              const std::unique_ptr<Foreign> owned(static_cast<Foreign*>(self->manager_ctx));
              --*owned->live;
            },
        .dl_tensor = {foreign->values.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &foreign->size},
    };
    managed = &foreign->managed;
  }
  const absl::StatusOr<TensorHandle> imported = runtime_.FromDLPack(*managed);
  if (Expect(imported.status(), "a DLPack import"))
    known_.push_back({*imported, x.values, "a DLPack import"});
}

void Worker::Strings() {
  const std::vector<std::string> strings = {absl::StrCat(random_()), std::string(Below(100), '\0')};
  const char* op = Has("tensorflow") && Below(2) == 0 ? "tf.Identity" : "ref.Identity";
  const auto back = runtime_.Get<gangway::StringHostTensor>(
      runtime_.Execute(op, {gangway::StringHostTensor::Create({2}, strings)})[0]);
  if (!Expect(back.status(), op)) return;
  ++load_.checked;
  if (back->strings() != strings) Expect(absl::DataLossError("the strings differ"), op);
}

Device Worker::AnyDevice() {
  return Below(2) == 0 ? Device::Cpu() : Device::Gpu(static_cast<int>(Below(2)));
}

bool Worker::Has(std::string_view plugin) const {
  return plugin.empty() || std::ranges::count(load_.plugins, plugin) != 0;
}

TensorHandle Worker::Copy(const Known& x, Device device) {
  return runtime_.Convert(x.tensor, DenseOn(device),
                          {.device = device, .copy = CopyPolicy::kAlways});
}

void Worker::Check(const Known& known) {
  const auto host = runtime_.Get<DenseHostTensor>(known.tensor);
  if (!Expect(host.status(), known.origin)) return;
  ++load_.checked;
  if (host->ToVector<float>().value_or(std::vector<float>()) != known.values)
    Expect(absl::DataLossError("its values are wrong"), known.origin);
}

bool Worker::Expect(const absl::Status& status, std::string_view what) {
  if (status.ok()) return true;
  if (++load_.wrong <= 10)
    std::fputs(absl::StrCat("wrong: ", what, ": ", status.message(), "\n").c_str(), stderr);
  return false;
}

}  // namespace soak
