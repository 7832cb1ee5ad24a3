// A backend's fallback gets only the ops that have no composite kernel, which would make an add of
// add.out and take a convolution apart. So every op that the host computes gets a kernel here, and
// the runtime sees the ops that dispatch() does.
#include <ATen/EmptyTensor.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <c10/core/AutogradState.h>
#include <torch/library.h>

#include "bridge/plugins/torch/dispatch.h"
#include "bridge/plugins/torch/op.h"
#include "bridge/plugins/torch/own_calls.h"
#include "device.h"
#include "device_fallback.h"
#include "interception.h"
#include "rnn_cells.h"

namespace gangway::pytorch {
namespace {

using c10::DispatchKey;

// Autograd makes a thread for each device at its first backward pass, and has none for a device
// that came later. It needs none, since no op here waits for another thread.
void KeepBackwardOnThisThread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

void ThroughRuntime(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  KeepBackwardOnThisThread();
  CallDevice(&gw_framework_device::check_open);
  InterceptOnDevice(*registered_device.interception, op, keys, stack);
}

// For an op that looks at no element, and whose CPU kernel keeps its argument's device.
void AsOnHost(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// ---- Memory -------------------------------------------------------------------------------------

at::Tensor TensorOnDevice(c10::Storage storage, caffe2::TypeMeta dtype) {
  return at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(DispatchKey::PrivateUse1), dtype);
}

// Calls `make(allocator, keys, dtype)`, with the device current.
at::Tensor Make(std::optional<c10::ScalarType> dtype, std::optional<c10::Device> device,
                std::optional<bool> pin_memory, const auto& make) {
  TORCH_CHECK(!pin_memory.value_or(false), "only a tensor on the host can be pinned");
  KeepBackwardOnThisThread();
  CallDevice(&gw_framework_device::check_open);
  const c10::DeviceGuard current(device.value_or(c10::kPrivateUse1));
  return make(c10::GetAllocator(c10::kPrivateUse1), c10::DispatchKeySet(DispatchKey::PrivateUse1),
              c10::dtype_or_default(dtype));
}

at::Tensor Empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  return Make(dtype, device, pin_memory,
              [&](auto... rest) { return at::detail::empty_generic(size, rest..., format); });
}

at::Tensor EmptyStrided(c10::IntArrayRef size, c10::IntArrayRef stride,
                        std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                        std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  return Make(dtype, device, pin_memory, [&](auto... rest) {
    return at::detail::empty_strided_generic(size, stride, rest...);
  });
}

// The CPU's kernels would grow a storage by reading it at its address.
void MakeRoom(const c10::Storage& storage, const at::Tensor& tensor, c10::IntArrayRef size,
              c10::IntArrayRef stride, int64_t offset) {
  // The CPU's kernel has the error for what makes no sense.
  const auto negative = [](int64_t each) { return each < 0; };
  if (offset < 0 || std::ranges::any_of(size, negative) || std::ranges::any_of(stride, negative) ||
      std::ranges::count(size, 0) != 0 || (!stride.empty() && stride.size() != size.size()) ||
      storage.device() != tensor.device()) {
    return;
  }
  const size_t needed =
      stride.empty() ? at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(), offset)
                     : at::detail::computeStorageNbytes(size, stride, tensor.itemsize(), offset);
  if (needed > storage.nbytes()) ResizeStorage(storage, needed);
}

void Resize(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::ArrayRef<c10::IValue> given = torch::jit::last(*stack, 3);
  const at::Tensor& self = given[0].toTensor();
  if (const at::DimVector size = given[1].toDimVector(); self.sizes() != c10::IntArrayRef(size))
    MakeRoom(self.storage(), self, size, {}, self.storage_offset());
  AsOnHost(op, keys, stack);
}

void SetStorage(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::ArrayRef<c10::IValue> given = torch::jit::last(*stack, 5);
  MakeRoom(given[1].toStorage(), given[0].toTensor(), given[3].toDimVector(),
           given[4].toDimVector(), given[2].toInt());
  AsOnHost(op, keys, stack);
}

at::Tensor& SetNoStorage(at::Tensor& self) {
  return self.set_(DeviceStorage(0, self.device().index()), 0, {0}, {});
}

// So that Module.to keeps each parameter, and with that any tie between two.
bool MaySwapData(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& each) {
    return each.key_set().has(DispatchKey::Dense) && !each.is_meta() &&
           !each.key_set().has(DispatchKey::Python);
  };
  return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set()) ||
         (is_dense(self) && is_dense(from));
}

// ---- Copies in and out --------------------------------------------------------------------------

bool HaveSameBytes(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg() && !a._is_zerotensor() && !b._is_zerotensor() &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

at::Tensor EmptyOnHost(const at::Tensor& like) {
  at::Tensor made = at::detail::empty_strided_cpu(like.sizes(), like.strides(), like.scalar_type());
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

// Opaque memory is given or gives just the tensor's bytes, and its mirror is left alone.
bool GoesDirectly(const at::Tensor& tensor) {
  return registered_device.table->shares_memory == 0 && tensor.numel() != 0 &&
         tensor.is_non_overlapping_and_dense() && !tensor._is_zerotensor() &&
         Block::Of(tensor.storage()).holds == 0;
}

void Transfer(const at::Tensor& tensor, const void* host, bool inwards) {
  CallDevice(&gw_framework_device::transfer, Block::Of(tensor.storage()).Memory(),
             tensor.storage_offset() * tensor.itemsize(), const_cast<void*>(host), tensor.nbytes(),
             inwards ? 1 : 0);
}

void CopyIn(const at::Tensor& to, const at::Tensor& from) {
  if (!GoesDirectly(to))
    return void(HostViews(to.device().index(), nullptr).Of(to, /*written=*/true).copy_(from));
  const at::Tensor staged = HaveSameBytes(to, from) ? from : EmptyOnHost(to).copy_(from);
  Transfer(to, staged.const_data_ptr(), /*inwards=*/true);
}

void CopyOut(const at::Tensor& to, const at::Tensor& from) {
  if (!GoesDirectly(from) || !Block::Of(from.storage()).has_memory())
    return void(to.copy_(HostViews(from.device().index(), nullptr).Of(from, /*written=*/false)));
  const bool direct = to.is_cpu() && HaveSameBytes(to, from);
  const at::Tensor staged = direct ? to : EmptyOnHost(from);
  Transfer(from, staged.mutable_data_ptr(), /*inwards=*/false);
  if (!direct) to.copy_(staged);
}

void Copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::ArrayRef<c10::IValue> given = torch::jit::last(*stack, 3);
  const at::Tensor& to = given[0].toTensor();
  const at::Tensor& from = given[1].toTensor();
  if (to.device() == from.device()) return ThroughRuntime(op, keys, stack);
  const OwnCalls own_calls;
  const MirrorLock lock(MirrorLock::IsPart(to));
  if (to.is_privateuseone()) {
    CopyIn(WithOwnStorage(to), from.is_cpu() ? from : from.cpu());
  } else if (!to.is_meta()) {
    CopyOut(to, WithOwnStorage(from));
  }
  torch::jit::drop(*stack, 2);
}

// ---- Registering --------------------------------------------------------------------------------

// The kernel that an op gets, unless it has one of its own above. Null to leave it to its parts.
c10::KernelFunction ChooseKernel(const c10::OperatorHandle& op) {
  const bool has_cpu_kernel = op.hasKernelForDispatchKey(DispatchKey::CPU);
  const auto through_runtime = c10::KernelFunction::makeFromBoxedFunction<&ThroughRuntime>();
  const std::string& name = op.schema().name();
  if (name.starts_with("c10d::")) return has_cpu_kernel ? through_runtime : c10::KernelFunction();
  if (!name.starts_with(kOpPrefix) || op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
      !(has_cpu_kernel || op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
        op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional))) {
    return {};
  }
  uint32_t flags = 0;
  const gw_op& digest = *FindOp(toString(op.operator_name()).c_str(), &flags);
  constexpr std::string_view kQuestions[] = {
      "dense_dim",  "is_coalesced",           "is_pinned", "is_same_size", "is_set_to",
      "sparse_dim", "_has_same_storage_numel"};
  if ((flags & (GW_OP_VIEW | GW_OP_UNINITIALISED)) != 0 ||
      std::ranges::count(kQuestions, std::string_view(name).substr(sizeof(kOpPrefix) - 1)) != 0) {
    return has_cpu_kernel ? c10::KernelFunction::makeFromBoxedFunction<&AsOnHost>()
                          : c10::KernelFunction();
  }
  // Its parts put each tensor where it belongs.
  const bool places = std::ranges::any_of(digest.parameters, [](const Parameter& each) {
    return each.kind == Kind::kDevice || each.kind == Kind::kStorage ||
           each.host_use == HostUse::kAlways;
  });
  return places && !has_cpu_kernel ? c10::KernelFunction() : through_runtime;
}

torch::Library& LibraryAt(DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

void RegisterOwnKernels() {
  torch::Library& library = LibraryAt(DispatchKey::PrivateUse1);
  library.impl("empty.memory_format", &Empty);
  library.impl("empty_strided", &EmptyStrided);
  library.impl("set_", &SetNoStorage);
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&Copy>());
  library.impl("resize_", torch::CppFunction::makeFromBoxedFunction<&Resize>());
  library.impl("set_.source_Storage_storage_offset",
               torch::CppFunction::makeFromBoxedFunction<&SetStorage>());
  library.impl("_local_scalar_dense", [](const at::Tensor& self) {
    const OwnCalls own_calls;
    return self.cpu().item();
  });
  library.impl("_lazy_clone", [](const at::Tensor& self) { return self.clone(); });
  library.impl("record_stream", [](at::Tensor& /*self*/, c10::Stream /*stream*/) {});
  // This keeps nn.TransformerEncoder from making a nested tensor, which the device cannot hold.
  library.impl("_nested_tensor_from_mask_left_aligned",
               [](const at::Tensor& /*input*/, const at::Tensor& /*mask*/) { return false; });
  // Attention is one op wherever it is on the host.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      at::native::_fused_sdp_choice_cpp);
  for (torch::Library* each : {&library, &LibraryAt(DispatchKey::AutogradPrivateUse1)}) {
    each->impl("_has_compatible_shallow_copy_type", &MaySwapData);
    AddRnnCells(*each);
  }
}

}  // namespace

void ResizeStorage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::Storage fresh = DeviceStorage(size, storage.device().index());
  if (const auto kept = static_cast<int64_t>(std::min(size, storage.nbytes())); kept != 0) {
    const auto bytes = [&](const c10::Storage& each) {
      at::Tensor tensor = TensorOnDevice(each, caffe2::TypeMeta::Make<uint8_t>());
      tensor.unsafeGetTensorImpl()->set_sizes_contiguous({kept});
      return tensor;
    };
    bytes(fresh).copy_(bytes(storage));
  }
  storage.set_data_ptr_noswap(fresh.set_data_ptr({nullptr, storage.device()}));
  storage.set_nbytes(size);
}

void RegisterOps() {
  RegisterOwnKernels();
  // PyTorch warns of each collective, which has a kernel that would look for the device's backend.
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    const c10::KernelFunction kernel = op ? ChooseKernel(*op) : c10::KernelFunction();
    if (!kernel.isValid()) continue;
    registrations.push_back(dispatcher.registerImpl(name, DispatchKey::PrivateUse1, kernel,
                                                    std::nullopt, nullptr, "gangway"));
  }
  registrations.push_back(dispatcher.registerFallback(
      DispatchKey::PrivateUse1, c10::KernelFunction::makeFromBoxedFunction<&ThroughRuntime>(),
      "gangway"));
}

}  // namespace gangway::pytorch
