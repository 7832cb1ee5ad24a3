#include "builtin_kernels.h"

#include "host_runtime/src/elementwise.h"
#include "legacy_value.h"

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

// Whether the arguments are `count` float32 tensors of one shape that can be read as they are.
bool Covers(std::string_view op, const KernelCall& call, size_t count) {
  if (call.args().size() != count || !call.attrs().empty()) return false;
  std::optional<AnyTensor> first;
  for (const Value& arg : call.args()) {
    if (arg.As<TensorHandle>() == nullptr) return false;
    AnyTensor tensor = *call.Peek(arg);
    if (tensor.dtype() != DType::kFloat32 || (first && tensor.shape() != first->shape()))
      return false;
    // The framework's own op would not silently detach it, and has rules for where its user's go.
    const LegacyValue* legacy = AsLegacy(tensor);
    if (legacy != nullptr && op.starts_with(legacy->plugin().op_prefix()) &&
        (legacy->requires_grad() ||
         (legacy->is_volatile() && tensor.device() != call.context().device()))) {
      return false;
    }
    // A transfer makes any tensor plain.
    if (tensor.device() == call.context().device() && !IsFlat(tensor.box().traits())) return false;
    if (!first) first = std::move(tensor);
  }
  return true;
}

absl::StatusOr<Values> RunBuiltin(const Builtin& builtin, const Cpu& cpu, GpuBackend* gpu,
                                  KernelCall& call) {
  if (!Covers(builtin.name, call, IsUnary(builtin.op) ? 1 : 2)) return Decline();
  GW_ASSIGN_OR_RETURN(const DenseTensor b, call.Dense(call.args().back()));
  GW_ASSIGN_OR_RETURN(const DenseTensor a, call.Dense(call.args().front()));
  // Another type's conversion may have given any layout.
  if (!IsFlat(MemoryTraits::Of(a)) || !IsFlat(MemoryTraits::Of(b))) return Decline();
  if (builtin.in_place && a.data() != b.data() && MayOverlap(a, b)) return Decline();

  const ConversionContext& context = call.context();
  GW_ASSIGN_OR_RETURN(DenseTensor out,
                      builtin.in_place ? a : context.Allocate(a.dtype(), a.shape()));
  if (!context.device().is_gpu()) {
    builtin.arithmetic().Run(
        cpu, static_cast<const float*>(a.data()), static_cast<const float*>(b.data()),
        static_cast<float*>(const_cast<void*>(out.data())), out.num_elements());
  } else if (out.num_elements() != 0) {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
    GW_RETURN_IF_ERROR(gpu->Elementwise(*stream, builtin.arithmetic(), a, b, out));
  }
  Values results;
  GW_ASSIGN_OR_RETURN(results.emplace_back(), OnDevice(std::move(out), context.device()));
  return results;
}

}  // namespace

absl::Status AddBuiltinKernels(Core& core) {
  for (const Builtin& builtin : kBuiltins) {
    const auto kernel = [&builtin, &cpu = core.router().environment().cpu, gpu = core.gpu()](
                            KernelCall& call) { return RunBuiltin(builtin, cpu, gpu, call); };
    for (const bool on_gpu : {false, true}) {
      const KernelOptions options = {
          on_gpu, builtin.in_place ? std::vector<size_t>{0} : std::vector<size_t>{}};
      GW_RETURN_IF_ERROR(core.ops.AddKernel(
          builtin.name, kernel, options,
          builtin.in_place ? std::nullopt : std::optional(builtin.arithmetic())));
      (*core.ops.Find(builtin.name))->kernels[on_gpu].load()->pace.Note(0);  // known to be quick
    }
  }
  return absl::OkStatus();
}

}  // namespace gangway::internal
