// Transfers and kernels, each against the driver's own copy of the same bytes. Every benchmark also
// checks its result, and a wrong one fails the run.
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
#include "absl/strings/str_format.h"
#include "gangway/runtime.h"
#include "gangway/views.h"

namespace gangway {
namespace {

constexpr Device kDevice = Device::Gpu(0);
constexpr char kMeaningless[] = "simulated: the timings mean nothing";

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
  std::function<float(int64_t)> expected;  // each element of its result
  DenseTensor from, to;                    // of the driver's copy
  // The bytes that Gangway moves for each byte that the driver's copy does.
  double traffic = 1;
  std::optional<double> target;  // the least share of the driver's bandwidth
};

class Bench {
 public:
  void Register() {
    const int64_t side = side_;
    const auto same = [](int64_t i) { return ValueAt(i); };
    const DenseGpuTensor x = Upload(Filled(HostAllocator()));
    const DenseGpuTensor y = Upload(Filled(HostAllocator()));
    const DenseGpuTensor scratch = Upload(x);

    for (const auto& [kind, allocator, target] :
         {std::tuple{"pinned", Must(gpu_->PinnedAllocator()), 0.95},
          {"pageable", HostAllocator(), 1.0}}) {
      const DenseHostTensor source = Filled(allocator);
      Add({absl::StrCat("upload/", kind), [=, this] { return Upload(source); }, same, source,
           scratch, 1, target});
      // Like the driver's copy, a download goes into memory that exists already.
      const DenseHostTensor sink =
          Must(DenseHostTensor::Allocate(DType::kFloat32, {side, side}, allocator));
      const auto download = [=, this]() -> TensorHandle {
        const auto into = MakeRef<OneShotAllocator<DenseHostTensor>>(
            Must(sink.MutableData()), sink.size_bytes(), sink, allocator->info());
        return runtime_->Get<DenseHostTensor>(x, {.allocator = into});
      };
      Add({absl::StrCat("download/", kind), download, same, scratch, Filled(allocator), 1, target});
    }

    const auto op = [this](const char* name, const std::vector<Value>& args) {
      return [=, this] { return *Must(runtime_->ExecuteSync(name, args))[0].As<TensorHandle>(); };
    };
    const DenseGpuTensor transposed = Must(Permute(x, {1, 0}));
    Add({"kernel/copy", [=, this] { return Upload(x); }, same, x, scratch});
    Add({"kernel/transpose", [=, this] { return Upload(transposed); },
         [side](int64_t i) { return ValueAt(i % side * side + i / side); }, x, scratch});
    Add({"kernel/relu", op("tf.Relu", {x}), [](int64_t i) { return std::max(ValueAt(i), 0.0F); }, x,
         scratch});
    Add({"kernel/add", op("tf.AddV2", {x, y}), [](int64_t i) { return 2 * ValueAt(i); }, x, scratch,
         1.5});
    Add({"kernel/mul", op("tf.Mul", {x, y}), [](int64_t i) { return ValueAt(i) * ValueAt(i); }, x,
         scratch, 1.5});
  }

  void Announce() const {
    benchmark::AddCustomContext("cuda_driver", gpu_->driver());
    benchmark::AddCustomContext("device", Must(gpu_->DeviceName(kDevice)));
    benchmark::AddCustomContext("tensor", absl::StrCat("float32", ToString({side_, side_})));
    if (simulated_) benchmark::AddCustomContext("warning", kMeaningless);
  }

 private:
  static float ValueAt(int64_t index) { return static_cast<float>(index % 4093 - 2000); }

  DenseHostTensor Filled(const Ref<Allocator>& allocator) const {
    DenseHostTensor tensor =
        Must(DenseHostTensor::Allocate(DType::kFloat32, {side_, side_}, allocator));
    auto* values = static_cast<float*>(Must(tensor.MutableData()));
    for (int64_t i = 0; i < tensor.num_elements(); ++i) values[i] = ValueAt(i);
    return tensor;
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
    if (simulated_) registered->Iterations(1);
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
    const auto values =
        Must(Must(runtime_->Get<DenseHostTensor>(comparison.gangway())).ToVector<float>());
    for (int64_t i = 0; i < side_ * side_; ++i) {
      if (values.at(i) == comparison.expected(i)) continue;
      Must(absl::DataLossError(absl::StrCat(comparison.name, " is wrong at element ", i)));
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
    if (simulated_) return state.SetLabel(kMeaningless);

    const double gigabytes =
        1e-9 * static_cast<double>(state.iterations() * comparison.from.size_bytes());
    const double ratio = comparison.traffic * theirs / ours;
    state.counters["GB/s"] = comparison.traffic * gigabytes / ours;
    state.counters["driver_GB/s"] = gigabytes / theirs;
    state.counters["ratio"] = ratio;
    if (comparison.target) {
      state.SetLabel(absl::StrFormat("target %.2f %s", *comparison.target,
                                     ratio >= *comparison.target ? "met" : "MISSED"));
    }
  }

  const Ref<Gpu> gpu_ = OpenGpu();
  const bool simulated_ = absl::StrContains(Must(gpu_->DeviceName(kDevice)), "simulated");
  const int64_t side_ = simulated_ ? 256 : 8192;
  const decltype(&cuMemcpyAsync) memcpy_ = FindMemcpy(*gpu_);
  const std::unique_ptr<Runtime> runtime_ = Must(Runtime::Create({.gpu = gpu_}));
  const Ref<Stream> stream_ = Must(runtime_->stream(kDevice));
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
}
