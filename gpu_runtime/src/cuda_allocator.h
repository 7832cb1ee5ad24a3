// Allocators of device, managed and pinned memory.
#ifndef GANGWAY_GPU_RUNTIME_SRC_CUDA_ALLOCATOR_H_
#define GANGWAY_GPU_RUNTIME_SRC_CUDA_ALLOCATOR_H_

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "cuda_context.h"

namespace gangway::internal {

// `kind` is kManaged or kPinned.
Ref<Allocator> MakeHostVisibleAllocator(Ref<CudaContext> context, MemoryKind kind);

// Device memory from the context's pool, which it is the only user of. The last few blocks that
// were freed wait here for their streams, so that a steady loop of ops makes no call for memory.
class PoolAllocator final : public Allocator {
 public:
  // Blocks wait only while `num_runtimes` is above 0. The last runtime to go should call Flush.
  PoolAllocator(Ref<CudaContext> context, size_t retained_bytes,
                std::shared_ptr<const std::atomic<int>> num_runtimes);
  ~PoolAllocator() override { Flush(); }

  absl::StatusOr<void*> Allocate(size_t size, Stream* stream) override;
  void Deallocate(void* data, size_t size, Stream* stream) override;
  bool stream_ordered() const override { return true; }

  // Gives the waiting blocks to the pool, and lets go of their streams.
  void Flush() { FreeBeyond(0); }

 private:
  struct Block {
    void* data;
    size_t size;
    Ref<Stream> stream;
  };

  void* Reuse(size_t size, const Stream& stream);
  absl::Status TakeFromPool(size_t size, const Stream& stream, CUdeviceptr& data);
  // Frees the oldest blocks, until at most `count` wait and they fit their share of the bytes.
  // Returns whether it freed any.
  bool FreeBeyond(size_t count);
  // Returns false if the block has to wait, because its stream is being captured.
  bool Free(const Block& block);
  void NoteTaken(int64_t bytes);

  const Ref<CudaContext> context_;
  const std::shared_ptr<const std::atomic<int>> num_runtimes_;
  // Between them they make GpuOptions::retained_bytes.
  const size_t most_waiting_bytes_;
  const size_t most_idle_in_pool_;

  std::mutex mutex_;
  std::deque<Block> waiting_;  // oldest first
  size_t waiting_bytes_ = 0;
  std::mutex threshold_mutex_;
  uint64_t taken_bytes_ = 0;  // from the pool
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_CUDA_ALLOCATOR_H_
