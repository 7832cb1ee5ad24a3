// All that the engine needs to gain the ops of TensorFlow and PyTorch. Like the engine, it throws.
#ifndef GANGWAY_EXAMPLES_EMBED_FALLBACK_H_
#define GANGWAY_EXAMPLES_EMBED_FALLBACK_H_

#include "engine.h"
#include "gangway/runtime.h"

namespace gw = gangway;

inline gw::Device DeviceOf(bool on_gpu) { return on_gpu ? gw::Device::Gpu(0) : gw::Device::Cpu(); }
inline gw::MemoryInfo MemoryOf(bool gpu, bool read_only) {
  return {DeviceOf(gpu), gpu ? gw::MemoryKind::kDevice : gw::MemoryKind::kPageable, read_only};
}

struct EngineTensor : engine::Tensor {
  static constexpr std::string_view kTypeName = "engine";
  gw::DType dtype() const { return gw::DType::kFloat32; }
  gw::Dims shape() const { return dims; }
  gw::Device device() const { return DeviceOf(on_gpu); }
};

struct EngineAllocator : gw::Allocator {
  EngineAllocator(engine::Allocator& own, bool on_gpu)
      : Allocator(MemoryOf(on_gpu, /*read_only=*/false)), own(own), on_gpu(on_gpu) {}
  absl::StatusOr<void*> Allocate(size_t n, gw::Stream*) override { return own.Allocate(n, on_gpu); }
  void Deallocate(void* data, size_t, gw::Stream*) noexcept override { own.Free(data, on_gpu); }
  bool stream_ordered() const override { return on_gpu; }
  engine::Allocator& own;
  const bool on_gpu;
};

struct EngineQueue : gw::WorkQueue {
  explicit EngineQueue(engine::ThreadPool& own) : own(own) {}
  void Submit(Work work) override { own.Run(std::move(work)); }
  engine::ThreadPool& own;
};

template <typename Dense>
absl::StatusOr<Dense> FromEngine(const EngineTensor& x, const gw::ConversionContext& context) {
  auto* data = const_cast<float*>(x.data.get());
  const gw::MemoryInfo memory = MemoryOf(x.on_gpu, /*read_only=*/true);
  const auto buffer = gw::Buffer::Adopt(data, x.bytes(), x.data, memory).value();
  // The kernel that makes it may still be running.
  if (x.on_gpu) buffer->RecordUse(gw::Access::kWrite, context.stream().value()->Record().value());
  return Dense::Create(buffer, x.dtype(), gw::Layout::Compact(x.dims).value());
}

template <typename Dense>
EngineTensor ToEngine(const Dense& x, const gw::ConversionContext& context) {
  const gw::Ref<gw::Stream> stream = x.device().is_gpu() ? context.stream().value() : nullptr;
  // When the engine lets go, its kernels may still be reading.
  const auto release = [buffer = x.buffer(), stream](const float*) {
    if (stream) stream->Submit({{buffer.get(), gw::Access::kRead}}, absl::OkStatus).IgnoreError();
  };
  const std::shared_ptr<const float> data(static_cast<const float*>(x.data()), release);
  return {{{x.shape().begin(), x.shape().end()}, data, x.device().is_gpu()}};
}

inline std::unique_ptr<gw::Runtime> MakeFallback(engine::Engine& own, const gw::Ref<gw::Gpu>& gpu) {
  const gw::RuntimeOptions options = {
      .gpu = gpu,
      .streams = {gpu->AdoptStream(gw::Device::Gpu(0), own.stream.native()).value()},
      .allocators = {gw::MakeRef<EngineAllocator>(own.allocator, /*on_gpu=*/false),
                     gw::MakeRef<EngineAllocator>(own.allocator, /*on_gpu=*/true)},
      .work_queue = std::make_shared<EngineQueue>(own.pool)};
  std::unique_ptr<gw::Runtime> runtime = gw::Runtime::Create(options).value();
  gw::Registry& registry = runtime->registry();
  absl::Status status = registry.AddType<EngineTensor>(
      {.memory_kinds = {gw::MemoryKind::kPageable, gw::MemoryKind::kDevice},
       .dtypes = std::vector{gw::DType::kFloat32},
       .compact = true});
  status.Update(registry.Add("engine_to_host", gw::Cost::kShare, FromEngine<gw::DenseHostTensor>));
  status.Update(registry.Add("engine_to_gpu", gw::Cost::kShare, FromEngine<gw::DenseGpuTensor>));
  status.Update(registry.Add("host_to_engine", gw::Cost::kShare, ToEngine<gw::DenseHostTensor>));
  status.Update(registry.Add("gpu_to_engine", gw::Cost::kShare, ToEngine<gw::DenseGpuTensor>));
  for (const char* plugin : {"tensorflow", "torch"}) status.Update(runtime->LoadPlugin(plugin));
  if (!status.ok()) throw absl::BadStatusOrAccess(status);
  return runtime;
}

// Runs an op on this thread, and gives its first result on the device of its first input.
inline engine::Tensor FallBack(gw::Runtime& runtime, std::string_view op,
                               const std::vector<engine::Tensor>& inputs,
                               absl::Span<const gw::Attr> attrs = {}) {
  gw::Values args;
  for (const engine::Tensor& input : inputs) args.emplace_back(EngineTensor{input});
  const gw::CallOptions options = {.device = DeviceOf(!inputs.empty() && inputs[0].on_gpu)};
  const gw::Values results = runtime.ExecuteSync(op, args, attrs, options).value();
  const auto* first = results.empty() ? nullptr : results[0].As<gw::TensorHandle>();
  if (first == nullptr) throw std::runtime_error(std::string(op) + " gives no tensor");
  return runtime.Get<EngineTensor>(*first, options).value();
}

#endif  // GANGWAY_EXAMPLES_EMBED_FALLBACK_H_
