// What several of the GPU tests need.
#ifndef GANGWAY_TESTS_GPU_RUNTIME_HELPERS_H_
#define GANGWAY_TESTS_GPU_RUNTIME_HELPERS_H_

#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "tests/support/gpu.h"

namespace gangway::test {

// The sanitizers are many times slower, so there the longest tests run one case in this many.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr unsigned kThinning = 5;
#else
inline constexpr unsigned kThinning = 1;
#endif

// How often the host has blocked on the simulator.
inline uint64_t DriverWaits() {
  return gw_sim_call_count("cuStreamSynchronize") + gw_sim_call_count("cuEventSynchronize") +
         gw_sim_call_count("cuCtxSynchronize");
}

// Runs `function`, and releases `hold` as soon as it adds to `waits`. Returns whether it did.
inline bool BlocksOn(Hold& hold, absl::FunctionRef<void()> function,
                     const std::function<uint64_t()>& waits = DriverWaits) {
  const uint64_t before = waits();
  const std::jthread releaser([&](const std::stop_token& stop) {
    while (waits() == before && !stop.stop_requested()) std::this_thread::yield();
    hold.Release();
  });
  function();
  return waits() != before;
}

// The driver calls made since its construction, which waits until the runtime makes none itself.
class CallCounter {
 public:
  explicit CallCounter(Runtime& runtime) {
    Ok(runtime.Synchronize());
    start_ = gw_sim_call_count(nullptr);
  }
  uint64_t count() const { return gw_sim_call_count(nullptr) - start_; }

 private:
  uint64_t start_ = 0;
};

// Issues an op, and returns its first result once the work is queued.
inline TensorHandle Queue(Runtime& runtime, std::string_view op, absl::Span<const Value> args,
                          const CallOptions& options = {}, Where where = Where::current()) {
  TensorHandle result = runtime.Execute(op, args, {}, options)[0];
  Ok(result.Await(), where);
  return result;
}

// The same, but run on this thread. A failure is in the handle.
inline TensorHandle Now(Runtime& runtime, std::string_view op, absl::Span<const Value> args,
                        const CallOptions& options = {}) {
  const absl::StatusOr<Values> results = runtime.ExecuteSync(op, args, {}, options);
  if (!results.ok()) return absl::StatusOr<AnyTensor>(results.status());
  return *results->front().As<TensorHandle>();
}

// A copy of a compact tensor in memory from `allocator`, which the host can address.
inline DenseHostTensor CopyInto(const Ref<Allocator>& allocator, const DenseHostTensor& tensor) {
  DenseHostTensor copy = Ok(DenseHostTensor::Allocate(tensor.dtype(), tensor.shape(), allocator));
  tensor.CopyTo(Ok(copy.MutableData()));
  return copy;
}

// The same bytes as foreign memory, whose release frees them.
inline DenseGpuTensor AsForeign(Runtime& runtime, Gpu& gpu, const Releases& releases,
                                const DenseHostTensor& values) {
  const auto memory = std::make_shared<DenseGpuTensor>(Upload(runtime, values));
  Ok(runtime.Synchronize());
  Ref<Buffer> buffer = Ok(
      gpu.Adopt(const_cast<void*>(memory->data()), memory->size_bytes(), releases.Owner(memory)));
  return Ok(DenseGpuTensor::Create(std::move(buffer), memory->dtype(), memory->layout()));
}

// An embedder's allocator that knows nothing of streams. It reuses the slot that was freed last, so
// the checker sees a race if a slot comes back too soon.
class Arena final : public Allocator {
 public:
  static constexpr size_t kSlotSize = 256;

  Arena(Gpu& gpu, size_t num_slots) : Allocator({kGpu0, MemoryKind::kDevice}) {
    const Ref<Stream> stream = Ok(gpu.CreateStream(kGpu0));
    block_ =
        Ok(Buffer::Allocate(num_slots * kSlotSize, Ok(gpu.DeviceAllocator(kGpu0)), stream.get()));
    Ok(stream->Synchronize());
    char* first = static_cast<char*>(const_cast<void*>(block_->data()));
    for (size_t i = 0; i < num_slots; ++i) free_.push_back(first + i * kSlotSize);
  }

  absl::StatusOr<void*> Allocate(size_t size, Stream* /*stream*/) override {
    const std::lock_guard lock(mutex_);
    if (size > kSlotSize || free_.empty()) return absl::ResourceExhaustedError("the arena is full");
    void* slot = free_.back();
    free_.pop_back();
    return slot;
  }

  void Deallocate(void* data, size_t /*size*/, Stream* /*stream*/) noexcept override {
    const std::lock_guard lock(mutex_);
    free_.push_back(data);
  }

  size_t in_use() {
    const std::lock_guard lock(mutex_);
    return block_->size() / kSlotSize - free_.size();
  }

 private:
  Ref<Buffer> block_;
  std::mutex mutex_;
  std::vector<void*> free_;
};

// Returns once Gangway has had its chance to give back every buffer dropped so far. Unlike
// Gpu::Reclaim it does not wait for those that a held stream still uses.
inline void LetReleasesRun(Stream& stream) {
  Promise<bool> promise;
  const Async<bool> ran = promise.async();
  stream.WhenDone(
      {}, [promise = std::move(promise)](const absl::Status&) mutable { promise.Set(true); });
  Ok(ran);
}

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_GPU_RUNTIME_HELPERS_H_
