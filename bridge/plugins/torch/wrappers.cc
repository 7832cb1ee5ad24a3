// Tensors over writable host memory from Gangway. Making one takes four allocations and costs more
// than the rest of a share, so each thread keeps a few released ones, without their memory.
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

#include <array>
#include <typeinfo>
#include <utility>

#include "storage.h"
#include "tensors.h"
#include "types.h"

namespace gangway::pytorch {
namespace {

template <typename T>
bool HasOneReference(T* object) {
  auto borrowed = c10::intrusive_ptr<T>::reclaim(object);
  const bool one = borrowed.is_uniquely_owned();  // which counts weak references too
  borrowed.release();
  return one && object->pyobj_slot()->load_pyobj() == nullptr;
}

class HostWrapper final : public c10::TensorImpl {
 public:
  HostWrapper()
      : TensorImpl(
            c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::kCPU),
                         c10::GetAllocator(c10::kCPU), /*resizable=*/true),
            c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>()),
        first_keys_(key_set_),
        first_allocator_(storage_.allocator()) {}

  // Whether nothing else refers to it, and Point sets all that has changed since it was made.
  bool CanBeReused() {
    c10::StorageImpl* storage = storage_.unsafeGetStorageImpl();
    return HasOneReference<TensorImpl>(this) && key_set_ == first_keys_ && extra_meta_ == nullptr &&
           autograd_meta() == nullptr && version_counter_.enabled() && version_counter_.unique() &&
           version_counter_.current_version() == 0 && !is_wrapped_number_ &&
           allow_tensor_metadata_change_ && !storage_access_should_throw_ && !reserved_ &&
           sizes_strides_policy_ == 0 && !device_policy_ && !layout_policy_ && storage != nullptr &&
           HasOneReference(storage) && &typeid(*storage) == first_storage_class_ &&
           storage->resizable() && storage->allocator() == first_allocator_ &&
           !IsCopyOnWrite(storage_);
  }

  c10::DataPtr& memory() { return DataOf(storage_); }

  // Takes the owner, unless it throws.
  void Point(const gw_memory& source, caffe2::TypeMeta dtype) {
    const DLTensor& tensor = source.tensor;
    const c10::IntArrayRef shape(tensor.shape, tensor.ndim);
    const c10::IntArrayRef strides(tensor.strides, tensor.ndim);
    if (!HasLayout(shape, strides)) set_sizes_and_strides(shape, strides);
    storage_offset_ =
        tensor.byte_offset == 0 ? 0 : static_cast<int64_t>(tensor.byte_offset / dtype.itemsize());
    data_type_ = dtype;
    storage_.unsafeGetStorageImpl()->set_nbytes(source.allocation_size);
    memory() = c10::DataPtr(tensor.data, source.owner.context, source.owner.drop, c10::kCPU);
  }

 private:
  bool HasLayout(c10::IntArrayRef shape, c10::IntArrayRef strides) const {
    if (sizes_and_strides_.size() != shape.size()) return false;
    for (size_t i = 0; i < shape.size(); ++i) {
      if (sizes_and_strides_.size_at_unchecked(i) != shape[i] ||
          sizes_and_strides_.stride_at_unchecked(i) != strides[i]) {
        return false;
      }
    }
    return true;
  }

  const c10::DispatchKeySet first_keys_;
  const c10::Allocator* const first_allocator_;
  const std::type_info* const first_storage_class_ = &typeid(*storage_.unsafeGetStorageImpl());
};

// Plain values, so that it stays usable from destructors that run after the thread's reaper.
struct Spares {
  std::array<at::Tensor*, 6> handles;
  size_t count;
  size_t limit;  // zero before the reaper is there, and after it has run
  bool started;
};
thread_local constinit Spares spares{};

struct SpareReaper {
  ~SpareReaper() {
    spares.limit = 0;
    while (spares.count != 0) delete spares.handles[--spares.count];
  }
};

[[gnu::noinline]] std::unique_ptr<at::Tensor> NewWrapper() {
  if (!std::exchange(spares.started, true)) {
    thread_local const SpareReaper reaper;
    spares.limit = spares.handles.size();
  }
  // Gangway keeps a wrapper for later ops, and an inference tensor would refuse their writes.
  std::optional<c10::InferenceMode> normal_mode;
  if (c10::InferenceMode::is_enabled()) normal_mode.emplace(false);
  return std::make_unique<at::Tensor>(at::detail::make_tensor<HostWrapper>());
}

// Whether it has elements, all of them aligned and in the allocation, and no negative stride.
bool LiesWithin(const gw_memory& memory, size_t element_size) {
  const DLTensor& tensor = memory.tensor;
  size_t extent = 1;
  for (int32_t i = 0; i < tensor.ndim; ++i) {
    size_t step = 0;
    if (tensor.shape[i] <= 0 || tensor.strides[i] < 0 ||
        __builtin_mul_overflow(tensor.shape[i] - 1, tensor.strides[i], &step) ||
        __builtin_add_overflow(extent, step, &extent)) {
      return false;
    }
  }
  return tensor.ndim >= 0 && tensor.data != nullptr &&
         (tensor.byte_offset & (element_size - 1)) == 0 &&
         !__builtin_mul_overflow(extent, element_size, &extent) &&
         !__builtin_add_overflow(extent, tensor.byte_offset, &extent) &&
         extent <= memory.allocation_size;
}

}  // namespace

[[gnu::flatten]] at::Tensor* TryWrapOnHost(const gw_memory& memory) {
  // A DataPtr does not call its deleter for a null context.
  if (memory.tensor.device.device_type != kDLCPU || memory.flags != 0 ||
      memory.owner.drop == nullptr || memory.owner.context == nullptr) {
    return nullptr;
  }
  const auto dtype = caffe2::TypeMeta::fromScalarType(ToTorch(memory.tensor.dtype));
  if (!LiesWithin(memory, dtype.itemsize())) return nullptr;
  Spares& own = spares;
  std::unique_ptr<at::Tensor> handle =
      own.count != 0 ? std::unique_ptr<at::Tensor>(own.handles[--own.count]) : NewWrapper();
  static_cast<HostWrapper*>(handle->unsafeGetTensorImpl())->Point(memory, dtype);
  return handle.release();
}

void Recycle(at::Tensor* handle) {
  std::unique_ptr<at::Tensor> owned(handle);
  c10::TensorImpl& impl = *handle->unsafeGetTensorImpl();
  // Comparing the objects would compare their names. The class has one, in this library.
  if (&typeid(impl) != &typeid(HostWrapper)) return;
  auto& wrapper = static_cast<HostWrapper&>(impl);
  if (!wrapper.CanBeReused()) return;
  wrapper.memory().clear();  // first, since the owner may release other handles
  Spares& own = spares;
  if (own.count < own.limit) own.handles[own.count++] = owned.release();
}

}  // namespace gangway::pytorch
