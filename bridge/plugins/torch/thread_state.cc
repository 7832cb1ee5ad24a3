#include "thread_state.h"

#include <ATen/Parallel.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/ScalarType.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>

#include "error.h"

// From ATen/autocast_mode.h, which includes the declaration of every op and takes minutes to lint.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(c10::DeviceType device_type);
TORCH_API void set_autocast_enabled(c10::DeviceType device_type, bool enabled);
TORCH_API c10::ScalarType get_autocast_dtype(c10::DeviceType device_type);
TORCH_API void set_autocast_dtype(c10::DeviceType device_type, c10::ScalarType dtype);
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace gangway::pytorch {
namespace {

constexpr std::array kAutocastDevices = {c10::kCPU, c10::kCUDA};

struct Settings {
  struct Autocast {
    bool enabled;
    c10::ScalarType dtype;
  };

  uint16_t num_threads;  // never 0
  c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();
  uint8_t grad_mode : 4;
  uint8_t inference_mode : 4;
  std::array<Autocast, kAutocastDevices.size()> autocast;
};
static_assert(std::has_unique_object_representations_v<Settings>);

// at::set_num_threads would change the process's setting too. This does the part that is for this
// thread, through the libraries that PyTorch has loaded. Gives MKL's number before, 0 for its
// default.
int SetThreads(int openmp, int mkl) {
  static void* const kTorch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto kSetOpenMp =
      reinterpret_cast<void (*)(int)>(dlsym(kTorch, "omp_set_num_threads"));
  static const auto kSetMkl =
      reinterpret_cast<int (*)(int)>(dlsym(kTorch, "MKL_Set_Num_Threads_Local"));
  if (kSetOpenMp != nullptr) kSetOpenMp(openmp);
  return kSetMkl != nullptr ? kSetMkl(mkl) : 0;
}

void SetAutocast(const Settings& settings) {
  for (size_t i = 0; i < kAutocastDevices.size(); ++i) {
    at::autocast::set_autocast_enabled(kAutocastDevices[i], settings.autocast[i].enabled);
    at::autocast::set_autocast_dtype(kAutocastDevices[i], settings.autocast[i].dtype);
  }
}

}  // namespace

gw_thread_state* CaptureThreadState() noexcept {
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  Settings settings{
      .num_threads = static_cast<uint16_t>(std::clamp(at::get_num_threads(), 1, 0xffff)),
      .grad_mode = autograd.get_grad_mode(),
      .inference_mode = autograd.get_inference_mode()};
  for (size_t i = 0; i < kAutocastDevices.size(); ++i) {
    settings.autocast[i] = {at::autocast::is_autocast_enabled(kAutocastDevices[i]),
                            at::autocast::get_autocast_dtype(kAutocastDevices[i])};
  }
  return std::bit_cast<gw_thread_state*>(settings);
}

[[gnu::noinline]] void ThreadStateScope::Enter(const gw_thread_state* state) {
  const gw_thread_state* current = CaptureThreadState();
  const auto settings = std::bit_cast<Settings>(state);
  if (settings.default_dtype != std::bit_cast<Settings>(current).default_dtype) {
    Fail(GW_FAILED_PRECONDITION, "PyTorch's default dtype has changed since the op was issued.",
         " Wait for pending ops before changing it.");
  }
  const bool autocast = settings.autocast[0].enabled || settings.autocast[1].enabled;
  previous_ = current;
  // Even if the numbers agree: MKL's is the process's, which may have changed since.
  mkl_threads_ = SetThreads(settings.num_threads, settings.num_threads);
  if (state == current && !autocast) return;
  inference_mode_.emplace(settings.inference_mode != 0);  // Its end restores grad mode too.
  c10::GradMode::set_enabled(settings.grad_mode != 0);
  SetAutocast(settings);
  // The cache of cast weights is cleared when an autocast region ends. No region ends here, so its
  // entries would go stale.
  cached_casts_ = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
}

[[gnu::noinline]] void ThreadStateScope::Leave() {
  SetThreads(std::bit_cast<Settings>(previous_).num_threads, mkl_threads_);
  if (!inference_mode_) return;
  at::autocast::set_autocast_cache_enabled(cached_casts_);
  SetAutocast(std::bit_cast<Settings>(previous_));
}

}  // namespace gangway::pytorch
