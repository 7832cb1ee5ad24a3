// Gangway's own float32 add, multiply and relu, under their TensorFlow and ATen names.
#include "bridge/src/legacy/legacy_value.h"
#include "handler.h"
#include "host_runtime/internal/kernels/elementwise.h"

namespace gangway::internal {
namespace {

struct Builtin {
  std::string_view name;
  ElementwiseOp op;
  bool in_place = false;

  Arithmetic arithmetic() const { return {op, name.starts_with("tf.")}; }
};

constexpr Builtin kBuiltins[] = {
    {"tf.AddV2", ElementwiseOp::kAdd},
    {"tf.Mul", ElementwiseOp::kMul},
    {"tf.Relu", ElementwiseOp::kRelu},
    {"aten::add.Tensor", ElementwiseOp::kAdd},
    {"aten::mul.Tensor", ElementwiseOp::kMul},
    {"aten::relu", ElementwiseOp::kRelu},
    {"aten::add_.Tensor", ElementwiseOp::kAdd, true},
    {"aten::mul_.Tensor", ElementwiseOp::kMul, true},
    {"aten::relu_", ElementwiseOp::kRelu, true},
};

bool IsFlat(const MemoryTraits& memory) {
  return memory.compact && !memory.lazy && memory.address % sizeof(float) == 0;
}

// Made once, since most calls of a real model's adds and multiplies are declined.
struct Reasons {
  const absl::Status arguments = Decline("it takes only tensors, and no alpha");
  const absl::Status dtype = Decline("it takes only float32");
  const absl::Status shapes = Decline("it takes only tensors of one shape");
  const absl::Status layout = Decline("it takes only compact tensors");
  const absl::Status overlap = Decline("its input overlaps what it writes");
  const absl::Status framework = Decline("a tensor requires grad, or is on another device");
};

[[gnu::noinline]] absl::Status Because(const absl::Status Reasons::* reason) {
  static const Reasons& reasons = *new Reasons;
  return reasons.*reason;
}

// Declines an argument that cannot be read as it is.
absl::Status CheckCovered(std::string_view op, const KernelCall& call, const AnyTensor& tensor) {
  const Device device = call.context().device();
  // The framework's own op would not silently detach it, and has rules for where its user's go.
  const LegacyValue* legacy = AsLegacy(tensor);
  if (legacy != nullptr &&
      (legacy->requires_grad() || (legacy->user_held() && tensor.device() != device)) &&
      op.starts_with(legacy->plugin().op_prefix())) {
    return Because(&Reasons::framework);
  }
  // A transfer makes it flat. What a dense one is like will show when the kernel has it.
  const bool flat = tensor.device() != device || legacy == nullptr ||
                    (!legacy->strided() && IsFlat(tensor.box().traits()));
  return flat ? absl::OkStatus() : Because(&Reasons::layout);
}

bool IsAlphaOfOne(const Attr& attr) {
  return attr.value.As<int64_t>() != nullptr && *attr.value.As<int64_t>() == 1 &&
         attr.name == "alpha";
}

// Declines all but such tensors, of float32 and of one shape.
absl::Status CheckCovered(const Builtin& builtin, const KernelCall& call) {
  const absl::Span<const Value> args = call.args();
  const absl::Span<const Attr> attrs = call.attrs();
  const bool takes_alpha = builtin.op == ElementwiseOp::kAdd && builtin.name.starts_with("aten");
  if (args.size() != (IsUnary(builtin.op) ? 1 : 2) ||
      !(attrs.empty() || (takes_alpha && attrs.size() == 1 && IsAlphaOfOne(attrs.front()))) ||
      args.front().As<TensorHandle>() == nullptr || args.back().As<TensorHandle>() == nullptr) {
    return Because(&Reasons::arguments);
  }
  const absl::StatusOr<AnyTensor> a = call.Peek(args.front());
  const absl::StatusOr<AnyTensor> b = call.Peek(args.back());
  if (a->dtype() != DType::kFloat32 || b->dtype() != DType::kFloat32)
    return Because(&Reasons::dtype);
  if (!SameDims(a->shape(), b->shape())) return Because(&Reasons::shapes);
  GW_RETURN_IF_ERROR(CheckCovered(builtin.name, call, *a));
  return CheckCovered(builtin.name, call, *b);
}

[[gnu::noinline]] absl::Status RunOnGpu(const Builtin& builtin, GpuBackend& gpu,
                                        const ConversionContext& context, const DenseTensor& a,
                                        const DenseTensor& b, const DenseTensor& out) {
  GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
  return gpu.Elementwise(*stream, builtin.arithmetic(), a, b, out);
}

[[gnu::flatten]] absl::StatusOr<Values> RunBuiltin(const Builtin& builtin, const Cpu& cpu,
                                                   GpuBackend* gpu, KernelCall& call) {
  GW_RETURN_IF_ERROR(CheckCovered(builtin, call));
  const absl::StatusOr<DenseTensor> last = call.Dense(call.args().back());
  GW_RETURN_IF_ERROR(last.status());
  const absl::StatusOr<DenseTensor> first = call.Dense(call.args().front());
  GW_RETURN_IF_ERROR(first.status());
  const DenseTensor& a = *first;
  const DenseTensor& b = *last;
  if (!IsFlat(MemoryTraits::Of(a)) || !IsFlat(MemoryTraits::Of(b)))
    return Because(&Reasons::layout);
  if (builtin.in_place && a.data() != b.data() && MayOverlap(a, b))
    return Because(&Reasons::overlap);

  const ConversionContext& context = call.context();
  absl::StatusOr<DenseTensor> out = builtin.in_place ? first : call.Output(0, a.dtype(), a.shape());
  GW_RETURN_IF_ERROR(out.status());
  if (context.device().is_host()) {
    builtin.arithmetic().Run(
        cpu, static_cast<const float*>(a.data()), static_cast<const float*>(b.data()),
        static_cast<float*>(const_cast<void*>(out->data())), out->num_elements());
  } else if (out->num_elements() != 0) {
    GW_RETURN_IF_ERROR(RunOnGpu(builtin, *gpu, context, a, b, *out));
  }
  GW_ASSIGN_OR_RETURN(AnyTensor result, OnDevice(*std::move(out), context.device()));
  absl::StatusOr<Values> results(absl::in_place);
  results->emplace_back(std::move(result));
  return results;
}

}  // namespace

std::vector<BuiltinKernel> BuiltinKernels(Services& services) {
  std::vector<BuiltinKernel> kernels;
  for (const Builtin& builtin : kBuiltins) {
    const auto kernel = [&builtin, &cpu = services.router().environment().cpu,
                         gpu = services.gpu()](KernelCall& call) {
      return RunBuiltin(builtin, cpu, gpu, call);
    };
    kernels.push_back({builtin.name, kernel, std::vector<size_t>(builtin.in_place ? 1 : 0, 0)});
  }
  return kernels;
}

}  // namespace gangway::internal
