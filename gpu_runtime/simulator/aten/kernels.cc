// Stands in for PyTorch's CUDA kernels, which cannot run on the simulator. The rest of its CUDA
// backend is the real one: allocators, streams, events, and copies to and from the host.
//
// An op's results need their shapes at once, so its CPU kernel is first rehearsed on zeros. They
// are allocated as a CUDA kernel's would be, and the CPU kernel is queued to fill them. Nothing
// waits, except for an op whose shapes depend on its values, for which PyTorch's own kernel waits
// too.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <string_view>

#include "bridge/frontends/torch/rnn_cells.h"
#include "deferred_op.h"

extern "C" uint64_t aoti_torch_abi_version();

namespace gangway::stand_in {
namespace {

// clang-format off

// Their CUDA kernels launch nothing, and neither do those of views.
constexpr std::string_view kLeftAlone[] = {
    "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense",
    "aten::_resize_output_", "aten::empty", "aten::empty_strided", "aten::is_pinned",
    "aten::is_set_to", "aten::record_stream", "aten::resize_", "aten::set_"};

// They have no CUDA kernels of their own, but call libraries.
constexpr std::string_view kAlsoReplaced[] = {
    "aten::_convolution", "aten::convolution", "aten::convolution_backward", "aten::copy_"};

// Their CUDA kernels take tensors from the host.
constexpr std::string_view kTakeHostTensors[] = {
    "aten::_ctc_loss", "aten::_foreach_addcdiv", "aten::_foreach_addcdiv_",
    "aten::_foreach_addcmul", "aten::_foreach_addcmul_", "aten::_index_put_impl_", "aten::index"};

// clang-format on

template <size_t N>
bool IsAmong(const c10::OperatorHandle& op, const std::string_view (&names)[N]) {
  return std::ranges::count(names, op.operator_name().name) != 0;
}

void ForEachTensor(const c10::Stack& values, c10::function_ref<void(const at::Tensor&)> visit) {
  for (const c10::IValue& value : values) {
    MapTensors(value, [&](const at::Tensor& tensor) { return visit(tensor), tensor; });
  }
}

// Refuses a mix of devices, as PyTorch's kernels do.
c10::Device DeviceOf(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  std::optional<c10::Device> device;
  ForEachTensor(arguments, [&](const at::Tensor& tensor) {
    if (tensor.is_cpu() && (tensor.dim() == 0 || IsAmong(op, kTakeHostTensors))) return;
    TORCH_CHECK(tensor.device() == device.value_or(tensor.device()),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", tensor.device(), "!");
    device = tensor.device();
  });
  for (const c10::IValue& argument : arguments) {
    if (!device && argument.isDevice()) device = argument.toDevice();
  }
  TORCH_CHECK(device && device->is_cuda(), "Expected all tensors to be on the same device");
  return *device;
}

bool NeedsValues(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  if (op.operator_name().name != "aten::index") {
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  }
  bool has_mask = false;
  ForEachTensor({arguments[1]},
                [&](const at::Tensor& index) { has_mask |= index.itemsize() == 1; });
  return has_mask;
}

// Gives the CPU kernel a generator of its own, which the device's determines.
void ReplaceHostOnlyArguments(const c10::OperatorHandle& op, c10::Device device,
                              c10::Stack& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) arguments[i] = c10::Device(c10::kCPU);
    if (op.schema().arguments()[i].name() != "generator") continue;
    at::Generator own = arguments[i].isNone() ? at::globalContext().defaultGenerator(device)
                                              : arguments[i].toGenerator();
    const std::lock_guard lock(own.mutex());
    own.set_offset(own.get_offset() + 4);
    arguments[i] = at::detail::createCPUGenerator(own.current_seed() * 1000003 + own.get_offset());
  }
}

enum class Values { kZeros, kOnes, kReal };

// Runs the CPU kernel on copies of the arguments, which it leaves in `copies`.
c10::Stack Rehearse(const c10::OperatorHandle& op, const c10::Stack& arguments, Values values,
                    c10::Stack& copies) {
  std::map<const c10::StorageImpl*, c10::Storage> storages;
  const auto copy = [&](const at::Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    c10::Storage& storage = storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage)
      storage = at::zeros(static_cast<int64_t>(tensor.storage().nbytes()), at::kByte).storage();
    at::Tensor like = Like(tensor, storage, tensor.storage_offset());
    if (values == Values::kOnes) like.fill_(1);
    if (values == Values::kReal) {
      // A copy cannot write an element that stands for several.
      at::DimVector shape(tensor.sizes());
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        if (tensor.strides()[dim] == 0) shape[dim] = std::min<int64_t>(shape[dim], 1);
      }
      like.as_strided(shape, like.strides()).copy_(tensor.as_strided(shape, tensor.strides()));
    }
    return like;
  };
  copies.clear();
  for (const c10::IValue& argument : arguments) {
    copies.push_back(argument.isGenerator() ? argument.toGenerator().clone()
                                            : MapTensors(argument, copy));
  }
  c10::Stack stack = copies;
  op.callBoxed(stack);
  return stack;
}

c10::Stack Rehearse(const c10::OperatorHandle& op, const c10::Stack& arguments,
                    c10::Stack& copies) {
  if (NeedsValues(op, arguments)) return Rehearse(op, arguments, Values::kReal, copies);
  try {
    return Rehearse(op, arguments, Values::kZeros, copies);
  } catch (const c10::Error&) {  // as for a division. A mistake in the call fails again.
    return Rehearse(op, arguments, Values::kOnes, copies);
  }
}

// Whether it is a copy that the copy engine makes, perhaps with kernels that come back here.
bool IsTransfer(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  return op.operator_name().name == "aten::copy_" &&
         arguments[0].toTensor().device() != arguments[1].toTensor().device();
}

void StandIn(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              "Gangway's CUDA simulator cannot run ", op.operator_name(),
                              ", which has no CPU kernel. Run this part on a GPU.");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_casts(c10::autocast_dispatch_keyset);
  c10::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  if (IsTransfer(op, arguments)) {
    at::Tensor self = arguments[0].toTensor();
    stack->emplace_back(at::native::copy_(self, arguments[1].toTensor(), arguments[2].toBool()));
    return;
  }
  const c10::DeviceGuard on_device(DeviceOf(op, arguments));
  const c10::Device device = on_device.current_device();
  ReplaceHostOnlyArguments(op, device, arguments);

  c10::Stack copies;
  const c10::Stack rehearsed = Rehearse(op, arguments, copies);
  std::map<const c10::TensorImpl*, at::Tensor> written;  // by its copy
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!IsWritten(schema.arguments()[i])) continue;
    std::vector<at::Tensor> given;
    ForEachTensor({arguments[i]}, [&](const at::Tensor& tensor) { given.push_back(tensor); });
    auto next = given.begin();
    ForEachTensor({copies[i]}, [&](const at::Tensor& copy) {
      const at::Tensor& tensor = written[copy.unsafeGetTensorImpl()] = *next++;
      if (tensor.sizes() == copy.sizes()) return;
      tensor.resize_(copy.sizes()).as_strided_(copy.sizes(), copy.strides());
    });
  }

  c10::Stack fresh;
  for (size_t i = 0; i < rehearsed.size(); ++i) {
    const bool is_argument = IsWritten(schema.returns()[i]);
    stack->push_back(MapTensors(rehearsed[i], [&](const at::Tensor& result) {
      if (is_argument) return written.at(result.unsafeGetTensorImpl());
      const at::TensorOptions options = result.options().device(device);
      return result.is_non_overlapping_and_dense()
                 ? at::empty_strided(result.sizes(), result.strides(), options)
                 : at::empty(result.sizes(), options);
    }));
    fresh.push_back(is_argument ? c10::IValue() : stack->back());
  }
  DeferredOp::Launch(std::make_unique<DeferredOp>(op, arguments, fresh), device.index());
}

bool LaunchesKernels(const c10::OperatorHandle& op) {
  if (IsAmong(op, kAlsoReplaced)) return true;
  const auto is_viewed = [](const c10::Argument& parameter) {
    return parameter.alias_info() != nullptr && !IsWritten(parameter);
  };
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) && !IsAmong(op, kLeftAlone) &&
         !op.hasTag(at::Tag::inplace_view) &&
         std::ranges::none_of(op.schema().arguments(), is_viewed);
}

// Runs as the library loads.
[[gnu::constructor]] void Register() {
  if (aoti_torch_abi_version() >> 48 != TORCH_ABI_VERSION >> 48) {
    return gw_sim_add_report(GW_SIM_UNSUPPORTED,
                             "the stand-in for PyTorch's CUDA kernels was built for " TORCH_VERSION
                             ", and this process has another version.");
  }
  // These choose ops that have no CPU kernel.
  at::Context& context = at::globalContext();
  context.setUserEnabledCuDNN(false);
  context.setSDPUseCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);

  struct Quiet : c10::WarningHandler {
    void process(const c10::Warning& /*that_a_kernel_is_replaced*/) override {}
  } quiet;
  const c10::WarningUtils::WarningHandlerGuard unheard(&quiet);
  // Never destroyed: the kernels are there to the end.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  static auto* const on_host =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  pytorch::AddRnnCells(*on_host);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !LaunchesKernels(*op)) continue;
    library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&StandIn>());
  }
}

}  // namespace
}  // namespace gangway::stand_in
