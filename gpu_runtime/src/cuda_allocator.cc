#include "cuda_allocator.h"

#include <algorithm>
#include <vector>

#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::internal {
namespace {

constexpr size_t kMostWaitingBlocks = 64;

absl::Status CannotAllocate(const absl::Status& cause, size_t size, const MemoryInfo& info) {
  return Annotate(cause, "cannot allocate ", size, " bytes of ", Name(info.kind), " memory on ",
                  info.device);
}

class HostVisibleAllocator final : public Allocator {
 public:
  HostVisibleAllocator(Ref<CudaContext> context, MemoryKind kind)
      : Allocator({kind == MemoryKind::kPinned ? Device::Cpu() : context->device(), kind}),
        context_(std::move(context)) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* /*stream*/) override {
    Driver& driver = context_->driver();
    void* pinned = nullptr;
    CUdeviceptr managed = 0;
    const absl::Status status = context_->RunRelaxed([&] {
      return info().kind == MemoryKind::kPinned
                 ? GW_CUDA(driver, MemHostAlloc, &pinned, size,
                           CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)
                 : GW_CUDA(driver, MemAllocManaged, &managed, size, CU_MEM_ATTACH_GLOBAL);
    });
    if (!status.ok()) return CannotAllocate(status, size, info());
    return pinned != nullptr ? pinned : reinterpret_cast<void*>(managed);
  }

  void Deallocate(void* data, size_t /*size*/, Stream* /*stream*/) override {
    Driver& driver = context_->driver();
    const auto free = [&] {
      return info().kind == MemoryKind::kPinned
                 ? GW_CUDA_INSIST(driver, MemFreeHost, data)
                 : GW_CUDA_INSIST(driver, MemFree, DevicePointer(data));
    };
    const BlockingScope may_wait_for_the_device;
    context_->RunRelaxed(free).IgnoreError();
  }

 private:
  const Ref<CudaContext> context_;
};

}  // namespace

Ref<Allocator> MakeHostVisibleAllocator(Ref<CudaContext> context, MemoryKind kind) {
  return MakeRef<HostVisibleAllocator>(std::move(context), kind);
}

PoolAllocator::PoolAllocator(Ref<CudaContext> context, size_t retained_bytes,
                             std::shared_ptr<const std::atomic<int>> num_runtimes)
    : Allocator({context->device(), MemoryKind::kDevice}),
      context_(std::move(context)),
      num_runtimes_(std::move(num_runtimes)),
      most_waiting_bytes_(retained_bytes / 8),
      most_idle_in_pool_(retained_bytes - most_waiting_bytes_) {}

absl::StatusOr<void*> PoolAllocator::Allocate(size_t size, Stream* stream) {
  GW_RETURN_IF_ERROR(Driver::CheckProcess());
  if (void* reused = Reuse(size, *stream)) return reused;
  CUdeviceptr data = 0;
  absl::Status status = TakeFromPool(size, *stream, data);
  if (absl::IsResourceExhausted(status) && FreeBeyond(0))
    status = TakeFromPool(size, *stream, data);
  if (!status.ok()) return CannotAllocate(status, size, info());
  return reinterpret_cast<void*>(data);
}

void PoolAllocator::Deallocate(void* data, size_t size, Stream* stream) {
  const Block block = {data, size, Ref<Stream>::Share(stream)};
  if (!Driver::CheckProcess().ok() || (size > most_waiting_bytes_ && Free(block))) return;
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(block);
    waiting_bytes_ += size;
  }
  FreeBeyond(*num_runtimes_ > 0 ? kMostWaitingBlocks : 0);
}

void* PoolAllocator::Reuse(size_t size, const Stream& stream) {
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(waiting_.rbegin(), waiting_.rend(), [&](const Block& block) {
    return block.size == size && block.stream.get() == &stream;
  });
  if (found == waiting_.rend()) return nullptr;
  void* data = found->data;
  waiting_.erase(std::next(found).base());
  waiting_bytes_ -= size;
  return data;
}

absl::Status PoolAllocator::TakeFromPool(size_t size, const Stream& stream, CUdeviceptr& data) {
  if (context_->pool() == nullptr) {
    return absl::FailedPreconditionError(
        "the device has no memory pools. Give the runtime an allocator of your own, in "
        "RuntimeOptions::allocators.");
  }
  return context_->RunRelaxed([&]() -> absl::Status {
    GW_RETURN_IF_ERROR(context_->CheckNotCapturing(Native(stream)));
    GW_RETURN_IF_ERROR(GW_CUDA(context_->driver(), MemAllocFromPoolAsync, &data, size,
                               context_->pool(), Native(stream)));
    NoteTaken(static_cast<int64_t>(size));
    return absl::OkStatus();
  });
}

bool PoolAllocator::FreeBeyond(size_t count) {
  if (!Driver::CheckProcess().ok()) return false;
  std::vector<Block> blocks;
  std::unique_lock lock(mutex_);
  for (; waiting_.size() > count || waiting_bytes_ > most_waiting_bytes_; waiting_.pop_front()) {
    waiting_bytes_ -= blocks.emplace_back(std::move(waiting_.front())).size;
  }
  lock.unlock();
  const bool freed = std::erase_if(blocks, [this](const Block& block) { return Free(block); }) != 0;
  for (Block& block : blocks) {
    const std::lock_guard again(mutex_);
    waiting_bytes_ += waiting_.emplace_front(std::move(block)).size;
  }
  return freed;
}

bool PoolAllocator::Free(const Block& block) {
  bool capturing = false;
  const auto free = [&] {
    capturing = absl::IsFailedPrecondition(context_->CheckNotCapturing(Native(*block.stream)));
    if (capturing) return absl::OkStatus();
    NoteTaken(-static_cast<int64_t>(block.size));
    return GW_CUDA_INSIST(context_->driver(), MemFreeAsync, DevicePointer(block.data),
                          Native(*block.stream));
  };
  context_->RunRelaxed(free).IgnoreError();
  return !capturing;
}

// The pool compares its release threshold with all that it has reserved, live memory included.
void PoolAllocator::NoteTaken(int64_t bytes) {
  const std::lock_guard lock(threshold_mutex_);
  taken_bytes_ += bytes;
  cuuint64_t threshold = taken_bytes_ + std::min(most_idle_in_pool_, UINT64_MAX - taken_bytes_);
  GW_CUDA_INSIST(context_->driver(), MemPoolSetAttribute, context_->pool(),
                 CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold)
      .IgnoreError();
}

}  // namespace gangway::internal
