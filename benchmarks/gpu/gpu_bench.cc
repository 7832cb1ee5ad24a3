// Transfers and kernels, each against the driver's own copy of the same bytes. Every benchmark also
// checks its result, and a wrong one fails the run. GANGWAY_BENCH_SMALL=1 is for only that check.
#include <benchmark/benchmark.h>
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "gangway/runtime.h"
#include "gangway/views.h"

namespace gangway {
namespace {

constexpr Device kDevice = Device::Gpu(0);
constexpr char kMeaningless[] = "simulated or small: the timings mean nothing";

void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "gpu_bench: %s\n", status.ToString().c_str());
  std::exit(EXIT_FAILURE);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// The driver that GANGWAY_CUDA_DRIVER names, else the real one, else the simulator.
Ref<Gpu> OpenGpu() {
  absl::StatusOr<Ref<Gpu>> gpu = Gpu::Open();
  const char* chosen = std::getenv("GANGWAY_CUDA_DRIVER");
  if (!gpu.ok() && (chosen == nullptr || *chosen == '\0')) gpu = Gpu::Open({.driver = "simulated"});
  return Must(std::move(gpu));
}

// cuMemcpyAsync of the driver that Gangway has loaded.
decltype(&cuMemcpyAsync) FindMemcpy(const Gpu& gpu) {
  std::string library = gpu.driver();
  if (library == "real") library = "libcuda.so.1";
  if (library == "simulated") library = "libgangway_simulator.so";
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) Must(absl::NotFoundError(library + " is not loaded"));
  return reinterpret_cast<decltype(&cuMemcpyAsync)>(dlsym(handle, "cuMemcpyAsync"));
}

struct Comparison {
  std::string name;
  std::function<TensorHandle()> gangway;
  std::function<TensorHandle()> on_host;  // gives the same values
  DenseTensor from, to;                   // of the driver's copy
  // The bytes that Gangway moves for each byte that the driver's copy does.
  double traffic = 1;
  std::optional<double> target;  // the least share of the driver's bandwidth
};

class Bench {
 public:
  void Register() {
    RegisterTransfers();
    RegisterOps();
    for (const DType dtype :
         {DType::kUInt8, DType::kFloat16, DType::kFloat32, DType::kFloat64, DType::kComplex128}) {
      RegisterCopies(dtype);
    }
  }

  bool wrong() const { return wrong_; }

  void Announce() const {
    benchmark::AddCustomContext("cuda_driver", gpu_->driver());
    benchmark::AddCustomContext("device", Must(gpu_->DeviceName(kDevice)));
    benchmark::AddCustomContext("tensor", absl::StrCat("float32", ToString({side_, side_})));
    if (untimed_) benchmark::AddCustomContext("warning", kMeaningless);
  }

 private:
  // With small numbers, whose bytes are also a fair pattern for any other dtype.
  static DenseHostTensor Filled(Dims shape, const Ref<Allocator>& allocator = HostAllocator()) {
    DenseHostTensor tensor = Must(DenseHostTensor::Allocate(DType::kFloat32, shape, allocator));
    auto* values = static_cast<float*>(Must(tensor.MutableData()));
    for (int64_t i = 0; i < tensor.num_elements(); ++i) {
      values[i] = static_cast<float>(i % 4093 - 2000) / 7;
    }
    return tensor;
  }

  void RegisterTransfers() {
    for (const auto& [kind, allocator, target] :
         {std::tuple{"pinned", Must(gpu_->PinnedAllocator()), 0.95},
          {"pageable", HostAllocator(), 1.0}}) {
      const DenseHostTensor source = Filled({side_, side_}, allocator);
      const auto same = [source] { return TensorHandle(source); };
      Add({absl::StrCat("upload/", kind), [=, this] { return Upload(source); }, same, source,
           scratch_, 1, target});
      // Like the driver's copy, a download goes into memory that exists already.
      const DenseHostTensor sink =
          Must(DenseHostTensor::Allocate(DType::kFloat32, {side_, side_}, allocator));
      const auto download = [=, this]() -> TensorHandle {
        const auto into = MakeRef<OneShotAllocator<DenseHostTensor>>(
            Must(sink.MutableData()), sink.size_bytes(), sink, allocator->info());
        return runtime_->Get<DenseHostTensor>(x_, {.allocator = into});
      };
      Add({absl::StrCat("download/", kind), download, same, scratch_, sink, 1, target});
    }
    const DenseHostTensor few = Filled({16});
    const DenseGpuTensor on_gpu = Upload(few);
    Add({"download/small", [=, this] { return runtime_->Get<DenseHostTensor>(on_gpu); },
         [few] { return TensorHandle(few); }, on_gpu, Filled({16}), 1, 1 / 1.5});
  }

  void RegisterOps() {
    const auto op = [this](const char* name, const std::vector<Value>& args) {
      return [=, this] { return *Must(runtime_->ExecuteSync(name, args))[0].As<TensorHandle>(); };
    };
    const DenseGpuTensor y = Upload(x_);
    Add({"kernel/copy", [this] { return Upload(x_); }, [this] { return host_; }, x_, scratch_});
    Add({"kernel/relu", op("tf.Relu", {x_}), op("tf.Relu", {host_}), x_, scratch_, 1, 0.95});
    Add({"kernel/add", op("tf.AddV2", {x_, y}), op("tf.AddV2", {host_, host_}), x_, scratch_, 1.5,
         0.95});
    Add({"kernel/mul", op("tf.Mul", {x_, y}), op("tf.Mul", {host_, host_}), x_, scratch_, 1.5,
         0.95});
  }

  void RegisterCopies(DType dtype) {
    const int64_t bytes = BitWidth(dtype) / 8;
    const int64_t count = static_cast<int64_t>(x_.size_bytes()) / bytes;
    const auto add = [&](const char* name, const std::vector<int64_t>& shape, const auto& view) {
      const auto of = [&]<typename Tensor>(const Tensor& all) {
        return Must(view(Must(Tensor::Create(all.buffer(), dtype, Must(Layout::Compact(shape))))));
      };
      const DenseGpuTensor source = of(x_);
      Add({absl::StrCat("kernel/", name, "/", bytes), [=, this] { return Upload(source); },
           [same = of(host_)] { return same; }, x_, scratch_,
           static_cast<double>(source.size_bytes()) / static_cast<double>(x_.size_bytes()), 0.85});
    };
    const auto swapped = [](const auto& tensor) { return Permute(tensor, {0, 2, 1}); };
    const int64_t pixels = side_ * side_ / 256;
    add("transpose", {1, side_, count / side_}, swapped);
    add("nhwc_to_nchw_3", {count / pixels / 3, pixels, 3}, swapped);
    add("nhwc_to_nchw_64", {count / pixels / 64, pixels, 64}, swapped);
    add("nchw_to_nhwc_3", {count / pixels / 3, 3, pixels}, swapped);
    // No row starts on a boundary wider than an element.
    add("crop", {count / side_, side_},
        [this](const auto& tensor) { return Slice(tensor, 1, 1, side_ - 3); });
  }

  std::string BytesOf(const TensorHandle& tensor) {
    const auto on_host = Must(runtime_->Get<DenseHostTensor>(tensor));
    std::string bytes(on_host.size_bytes(), 0);
    on_host.CopyTo(bytes.data());
    return bytes;
  }

  DenseGpuTensor Upload(const TensorHandle& tensor) {
    return Must(
        runtime_->Get<DenseGpuTensor>(tensor, {.device = kDevice, .copy = CopyPolicy::kAlways}));
  }

  void Add(Comparison comparison) {
    const std::string name = comparison.name;
    auto* registered = benchmark::RegisterBenchmark(
        name, [this, comparison = std::move(comparison)](benchmark::State& state) {
          Run(comparison, state);
        });
    registered->UseManualTime()->Unit(benchmark::kMillisecond);
    if (untimed_) registered->Iterations(1);
  }

  // From an idle device to the end of the work.
  double Seconds(absl::FunctionRef<void()> queue) {
    Must(runtime_->Synchronize());
    const auto start = std::chrono::steady_clock::now();
    queue();
    Must(stream_->Synchronize());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  double DriverSeconds(const Comparison& comparison) {
    double seconds = 0;
    // Submit makes the context current, and its own cost stays outside the timing.
    const auto timed = [&] {
      seconds = Seconds([&] {
        const CUresult result =
            memcpy_(reinterpret_cast<CUdeviceptr>(comparison.to.data()),
                    reinterpret_cast<CUdeviceptr>(comparison.from.data()),
                    comparison.from.size_bytes(), static_cast<CUstream>(stream_->native()));
        if (result != CUDA_SUCCESS) Must(absl::InternalError("cuMemcpyAsync failed"));
      });
      return absl::OkStatus();
    };
    Must(stream_->Submit({}, timed));
    return seconds;
  }

  void Run(const Comparison& comparison, benchmark::State& state) {
    // This first call also warms the pools.
    if (BytesOf(comparison.gangway()) != BytesOf(comparison.on_host())) {
      wrong_ = true;
      return state.SkipWithError("its result is wrong");
    }

    // The two take turns, so that a change of clock speed affects both.
    double ours = 0;
    double theirs = 0;
    while (state.KeepRunning()) {
      theirs += DriverSeconds(comparison);
      TensorHandle result;
      const double seconds = Seconds([&] { result = comparison.gangway(); });
      state.SetIterationTime(seconds);
      ours += seconds;
    }
    if (untimed_) return state.SetLabel(kMeaningless);

    const double gigabytes =
        1e-9 * static_cast<double>(state.iterations() * comparison.from.size_bytes());
    const double ratio = comparison.traffic * theirs / ours;
    state.counters["GB/s"] = comparison.traffic * gigabytes / ours;
    state.counters["driver_GB/s"] = gigabytes / theirs;
    state.counters["ratio"] = ratio;
    if (comparison.target) {
      state.counters["target"] = *comparison.target;
      state.SetLabel(absl::StrFormat("target %.2f %s", *comparison.target,
                                     ratio >= *comparison.target ? "met" : "MISSED"));
    }
  }

  const Ref<Gpu> gpu_ = OpenGpu();
  const bool untimed_ = absl::StrContains(Must(gpu_->DeviceName(kDevice)), "simulated") ||
                        std::getenv("GANGWAY_BENCH_SMALL") != nullptr;
  const int64_t side_ = untimed_ ? 256 : 8192;
  const decltype(&cuMemcpyAsync) memcpy_ = FindMemcpy(*gpu_);
  const std::unique_ptr<Runtime> runtime_ = Must(Runtime::Create({.gpu = gpu_}));
  const Ref<Stream> stream_ = Must(runtime_->stream(kDevice));
  const DenseHostTensor host_ = Filled({side_, side_});
  const DenseGpuTensor x_ = Upload(host_);
  const DenseGpuTensor scratch_ = Upload(host_);
  bool wrong_ = false;
};

}  // namespace
}  // namespace gangway

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return EXIT_FAILURE;
  gangway::Bench bench;
  bench.Announce();
  bench.Register();
  benchmark::RunSpecifiedBenchmarks();
  // The benchmarks hold tensors, which should go before the driver does.
  benchmark::ClearRegisteredBenchmarks();
  benchmark::Shutdown();
  return bench.wrong() ? EXIT_FAILURE : EXIT_SUCCESS;
}
