#include "ops.h"

#include <algorithm>
#include <utility>

#include "elementwise.h"

namespace reference {
namespace {

// ---- Arguments ----------------------------------------------------------------------------------

template <typename... Parts>
[[noreturn]] void Reject(const Invocation& in, size_t index, const Parts&... cause) {
  Fail(GW_INVALID_ARGUMENT, "argument '", in.call.op->parameters[index], "' ", cause...);
}

const gw_value& Required(const Invocation& in, size_t index) {
  if (in.arguments[index] == nullptr) Reject(in, index, "is missing");
  return *in.arguments[index];
}

const Tensor& AnyTensor(const Invocation& in, size_t index) {
  const gw_value& value = Required(in, index);
  if (value.kind != GW_VALUE_TENSOR) Reject(in, index, "must be a tensor");
  const Tensor& tensor = value.as.tensor.handle->tensor;
  if (tensor.allocation->device != in.call.device) {
    Reject(in, index, "is ", tensor, ", but the op runs on ", DeviceName(in.call.device));
  }
  return tensor;
}

const Tensor& FloatTensor(const Invocation& in, size_t index) {
  const Tensor& tensor = AnyTensor(in, index);
  if (tensor.dtype != kFloat32) Reject(in, index, "must be float32, but is ", tensor);
  return tensor;
}

float Number(const Invocation& in, size_t index, float otherwise) {
  const gw_value* value = in.arguments[index];
  if (value == nullptr || value->kind == GW_VALUE_NONE) return otherwise;
  if (value->kind == GW_VALUE_INT) return static_cast<float>(value->as.integer);
  if (value->kind != GW_VALUE_FLOAT) Reject(in, index, "must be a real number");
  return static_cast<float>(value->as.real);
}

// The second argument of a binary op.
const Tensor& SameShapeAs(const Tensor& first, const Invocation& in) {
  const Tensor& second = FloatTensor(in, 1);
  if (second.shape != first.shape) {
    Reject(in, 1, "is ", second, ", but must have the shape of ", first, ". Broadcast it first.");
  }
  return second;
}

// ---- Elementwise ops ----------------------------------------------------------------------------

float* Floats(const Tensor& tensor) { return reinterpret_cast<float*>(tensor.data()); }

Tensor NewFloats(const Invocation& in, std::span<const int64_t> shape) {
  Tensor tensor = Tensor::Compact(kFloat32, shape);
  const auto size = static_cast<size_t>(tensor.Extent());
  tensor.allocation = in.gpu != nullptr ? in.gpu->Allocate(size) : AllocateOnHost(size);
  return tensor;
}

// The kernel for tensors of one shape. `b` may be null.
Elementwise Plan(const Tensor& out, const Tensor& a, const Tensor* b) {
  Elementwise kernel{.count = out.NumElements()};
  if (kernel.count == 0) return kernel;
  kernel.out.data = Floats(out);
  kernel.a.data = Floats(a);
  if (b != nullptr) kernel.b.data = Floats(*b);
  for (int32_t i = 0; i < out.rank(); ++i) {
    if (out.shape[i] == 1) continue;
    if (kernel.rank == Elementwise::kMaxRank) {
      Fail(GW_INVALID_ARGUMENT, a, " has more than ", Elementwise::kMaxRank,
           " dimensions longer than 1. Reshape it first.");
    }
    kernel.shape[kernel.rank] = out.shape[i];
    kernel.out.strides[kernel.rank] = out.strides[i];
    kernel.a.strides[kernel.rank] = a.strides[i];
    if (b != nullptr) kernel.b.strides[kernel.rank] = b->strides[i];
    ++kernel.rank;
  }
  return kernel;
}

void Launch(const Invocation& in, const Elementwise& kernel) {
  if (kernel.count == 0) return;
  if (in.gpu != nullptr) {
    in.gpu->Launch(kernel, in.call.stream);
  } else {
    kernel.Run(PlainMemory{}, 0, 1);
  }
}

// False only if each element certainly has memory of its own.
bool MayOverlapItself(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int32_t i = 0; i < tensor.rank(); ++i) {
    if (tensor.shape[i] > 1) dimensions.emplace_back(tensor.strides[i], tensor.shape[i]);
  }
  std::ranges::sort(dimensions);
  int64_t last = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= last) return true;
    last += stride * (size - 1);
  }
  return false;
}

// Whether writing an element of `x` could change another element of `y`. It compares addresses,
// because Gangway may have wrapped one buffer twice.
bool MayOverlapPartly(const Tensor& x, const Tensor& y) {
  bool same = x.data() == y.data();
  for (int32_t i = 0; i < x.rank(); ++i) same &= x.shape[i] == 1 || x.strides[i] == y.strides[i];
  const std::less<> before;
  return !same && before(x.data(), y.data() + y.Extent()) &&
         before(y.data(), x.data() + x.Extent());
}

Result Add(const Invocation& in) {
  const Tensor& a = FloatTensor(in, 0);
  const Tensor& b = SameShapeAs(a, in);
  Tensor out = NewFloats(in, a.shape);
  Launch(in, Plan(out, a, &b));
  return out;
}

Result Affine(const Invocation& in) {
  const Tensor& x = FloatTensor(in, 0);
  const float scale = Number(in, 1, 1);
  const float shift = Number(in, 2, 0);
  Tensor out = NewFloats(in, x.shape);
  Elementwise kernel = Plan(out, x, nullptr);
  kernel.scale = scale;
  kernel.shift = shift;
  Launch(in, kernel);
  return out;
}

Result AddInPlace(const Invocation& in) {
  const Tensor& x = FloatTensor(in, 0);
  const Tensor& y = SameShapeAs(x, in);
  if (x.allocation->read_only) Reject(in, 0, "is read-only. Write to a copy.");
  if (x.NumElements() == 0) return x;
  if (MayOverlapItself(x)) Reject(in, 0, "has elements that share memory. Write to a copy.");
  if (MayOverlapPartly(x, y)) Reject(in, 1, "partly overlaps 'x'. Copy it first.");
  Launch(in, Plan(x, x, &y));
  return x;
}

// ---- Views --------------------------------------------------------------------------------------

Result Identity(const Invocation& in) { return AnyTensor(in, 0); }

Result Transpose(const Invocation& in) {
  Tensor view = AnyTensor(in, 0);
  std::ranges::reverse(view.shape);
  std::ranges::reverse(view.strides);
  return view;
}

Result Split(const Invocation& in) {
  // An empty dimension divides into any number of parts, so the shape alone is no limit.
  constexpr int64_t kMaxParts = 1 << 16;
  const Tensor& x = AnyTensor(in, 0);
  if (x.rank() == 0) Reject(in, 0, "is ", x, ", which has no dimension to split");
  if (Required(in, 1).kind != GW_VALUE_INT) Reject(in, 1, "must be an integer");
  const int64_t parts = Required(in, 1).as.integer;
  if (parts < 1 || parts > kMaxParts || x.shape[0] % parts != 0) {
    Reject(in, 1, "is ", parts, ", but must be between 1 and ", kMaxParts,
           " and divide the first dimension of ", x);
  }
  Tensor part = x;
  part.shape[0] /= parts;
  const bool advances = parts > 1 && x.NumElements() > 0;
  const int64_t step_bits = advances ? part.shape[0] * x.strides[0] * x.dtype.bits : 0;
  if (step_bits % 8 != 0) Reject(in, 1, "would split ", x, " in the middle of a byte");
  std::vector<Tensor> views(parts, part);
  for (int64_t i = 0; i < parts; ++i) views[i].offset += i * (step_bits / 8);
  return views;
}

// ---- Host-only ops ------------------------------------------------------------------------------

Result Sum(const Invocation& in) {
  const Tensor& x = FloatTensor(in, 0);
  double sum = 0;
  for (int64_t i = 0, count = x.NumElements(); i < count; ++i) sum += Floats(x)[x.Locate(i)];
  Tensor out = NewFloats(in, {});
  *Floats(out) = static_cast<float>(sum);
  return out;
}

Result Counter(const Invocation& in) { return in.counter++; }

constexpr gw_op kOps[] = {
    {"ref.Add", {"a", "b"}, Add},
    {"ref.Affine", {"x", "scale", "shift"}, Affine},
    {"ref.AddInPlace", {"x", "y"}, AddInPlace, GW_OP_WRITES},
    {"ref.Identity", {"x"}, Identity, GW_OP_VIEW},
    {"ref.Transpose", {"x"}, Transpose, GW_OP_VIEW},
    {"ref.Split", {"x", "parts"}, Split, GW_OP_VIEW},
    {.name = "ref.Sum", .parameters = {"x"}, .run = Sum, .host_only = true},
    {.name = "ref.Counter", .run = Counter, .flags = GW_OP_STATEFUL, .host_only = true},
};

}  // namespace

std::span<const gw_op> Ops() { return kOps; }

Arguments Bind(const gw_call& call) {
  const auto& all = call.op->parameters;
  const std::span parameters(all.begin(), std::ranges::find(all, std::string_view()));
  Arguments arguments{};
  for (size_t i = 0; i < call.num_args; ++i) {
    const char* name = call.names != nullptr ? call.names[i] : nullptr;
    const size_t index =
        name != nullptr ? std::ranges::find(parameters, name) - parameters.begin() : i;
    if (index >= parameters.size()) {
      std::string known;
      for (std::string_view each : parameters) known.append(known.empty() ? "" : ", ").append(each);
      if (name == nullptr) Fail(GW_INVALID_ARGUMENT, "too many arguments: it takes (", known, ")");
      Fail(GW_INVALID_ARGUMENT, "there is no argument '", name, "': it takes (", known, ")");
    }
    if (arguments[index] != nullptr) {
      Fail(GW_INVALID_ARGUMENT, "argument '", parameters[index], "' is given twice");
    }
    arguments[index] = &call.args[i];
  }
  return arguments;
}

}  // namespace reference
