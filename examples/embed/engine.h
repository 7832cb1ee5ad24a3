// Stands for the runtime that you already have, with its own tensors, allocator, threads and CUDA
// stream. It knows nothing of Gangway, and reports errors by throwing.
#ifndef GANGWAY_EXAMPLES_EMBED_ENGINE_H_
#define GANGWAY_EXAMPLES_EMBED_ENGINE_H_

#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <new>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace engine {

// Compact float32 values that never change.
struct Tensor {
  size_t bytes() const {
    return std::accumulate(dims.begin(), dims.end(), sizeof(float), std::multiplies<>());
  }

  std::vector<int64_t> dims;
  std::shared_ptr<const float> data;
  bool on_gpu = false;
};

inline void Check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

// All the engine's work on GPU 0 goes here.
class Stream {
 public:
  Stream() {
    Check(cuInit(0));
    Check(cuDevicePrimaryCtxRetain(&context_, 0));
    Check(Call([&](CUstream) { return cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING); }));
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    Call(cuStreamSynchronize);
    Call(cuStreamDestroy);
    cuDevicePrimaryCtxRelease(0);
  }

  CUstream native() const { return stream_; }
  // Calls the driver, with the stream's context current.
  CUresult Call(const std::function<CUresult(CUstream)>& call) const {
    if (const CUresult pushed = cuCtxPushCurrent(context_)) return pushed;
    const CUresult result = call(stream_);
    CUcontext popped = nullptr;
    cuCtxPopCurrent(&popped);
    return result;
  }

 private:
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
};

// Host memory on 64-byte boundaries, and GPU memory in the order of the stream.
class Allocator {
 public:
  explicit Allocator(const Stream& stream) : stream_(stream) {}

  void* Allocate(size_t size, bool on_gpu) {
    CUdeviceptr address = 0;
    if (on_gpu) Check(stream_.Call([&](CUstream s) { return cuMemAllocAsync(&address, size, s); }));
    void* data = on_gpu ? reinterpret_cast<void*>(address) : ::operator new(size, kAlignment);
    ++allocated;
    return data;
  }
  void Free(void* data, bool on_gpu) noexcept {
    const auto address = reinterpret_cast<CUdeviceptr>(data);
    if (on_gpu) {
      stream_.Call([&](CUstream s) { return cuMemFreeAsync(address, s); });
    } else {
      ::operator delete(data, kAlignment);
    }
    ++freed;
  }

  std::atomic<int> allocated = 0;
  std::atomic<int> freed = 0;

 private:
  static constexpr std::align_val_t kAlignment{64};

  const Stream& stream_;
};

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads) {
    for (int i = 0; i < num_threads; ++i)
      threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
  }

  template <typename Function>
  std::future<void> Run(Function function) {
    const std::lock_guard lock(mutex_);
    wake_.notify_one();
    auto once = [function = std::move(function)]() mutable { std::move(function)(); };
    return tasks_.emplace_back(std::move(once)).get_future();
  }

 private:
  void Work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
      std::packaged_task<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, {})();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> tasks_;
  std::vector<std::jthread> threads_;
};

// It must outlive its tensors.
struct Engine {
  Tensor FromValues(std::vector<int64_t> dims, const std::vector<float>& values, bool on_gpu) {
    const size_t bytes = values.size() * sizeof(float);
    const std::shared_ptr<float> data(static_cast<float*>(allocator.Allocate(bytes, on_gpu)),
                                      [=, this](float* dead) { allocator.Free(dead, on_gpu); });
    const auto address = reinterpret_cast<CUdeviceptr>(data.get());
    if (on_gpu) {
      Check(stream.Call(
          [&](CUstream s) { return cuMemcpyHtoDAsync(address, values.data(), bytes, s); }));
    } else {
      std::ranges::copy(values, data.get());
    }
    return {std::move(dims), data, on_gpu};
  }

  std::vector<float> Values(const Tensor& tensor) const {
    std::vector<float> values(tensor.bytes() / sizeof(float));
    const auto address = reinterpret_cast<CUdeviceptr>(tensor.data.get());
    if (tensor.on_gpu) {
      Check(stream.Call([&](CUstream s) {
        return cuMemcpyDtoHAsync(values.data(), address, tensor.bytes(), s);
      }));
      Check(stream.Call(cuStreamSynchronize));
    } else {
      std::copy_n(tensor.data.get(), values.size(), values.begin());
    }
    return values;
  }

  Stream stream;
  Allocator allocator{stream};
  ThreadPool pool{2};
};

}  // namespace engine

#endif  // GANGWAY_EXAMPLES_EMBED_ENGINE_H_
