// A runtime with the reference plugin and a variant of it.
#ifndef GANGWAY_TESTS_GPU_RUNTIME_VARIANT_RUNTIME_H_
#define GANGWAY_TESTS_GPU_RUNTIME_VARIANT_RUNTIME_H_

#include <dlfcn.h>

#include <filesystem>
#include <memory>
#include <utility>

#include "tests/gpu_runtime/helpers.h"
#include "tests/gpu_runtime/variant_plugin.h"

namespace gangway::test {

struct VariantRuntime {
  VariantRuntime(const GpuTest& test, Variant variant, RuntimeOptions runtime_options = {})
      : runtime(test.NewRuntime({"reference"}, std::move(runtime_options))) {
    VariantOptions options = {variant, ReferenceTable()};
    for (int i = 0; i < 2 && i < test.gpu->num_devices(); ++i) {
      streams[i] = Ok(test.gpu->CreateStream(Device::Gpu(i)));
      options.streams[i] = streams[i]->native();
    }
    const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    Ok(runtime->LoadPlugin((folder / "libgangway_variant.so").string(), {.context = &options}));
  }
  VariantRuntime(const VariantRuntime&) = delete;
  VariantRuntime& operator=(const VariantRuntime&) = delete;
  // The plugin has to finish with its streams first.
  ~VariantRuntime() { runtime->Synchronize().IgnoreError(); }

  static const gw_plugin* ReferenceTable() {
    Dl_info library{};
    dladdr(reinterpret_cast<void*>(&HostAllocator), &library);
    const auto folder = std::filesystem::canonical(library.dli_fname).parent_path();
    void* module = dlopen((folder / "gangway/libgangway_reference.so").c_str(), RTLD_NOW);
    REQUIRE(module != nullptr);
    return reinterpret_cast<decltype(&gw_get_plugin)>(dlsym(module, "gw_get_plugin"))();
  }

  // Holding one of these holds the variant's work on that GPU, unless it follows the caller's.
  Ref<Stream> streams[2];
  const std::unique_ptr<Runtime> runtime;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_GPU_RUNTIME_VARIANT_RUNTIME_H_
