// Counts a share's heap allocations, and watches resident memory over ten million ops. Prints a
// line of JSON for each figure.
#include <ATen/ops/from_blob.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "rows.h"
#include "small_work.h"

namespace gangway::bench {
namespace {

struct Allocations {
  double all = 0;
  double by_gangway = 0;  // from the code of the library or a plugin
};
thread_local Allocations* counted = nullptr;

void* CountAndAllocate(size_t size, const void* caller) {
  if (Dl_info where; counted != nullptr && dladdr(caller, &where) != 0) {
    ++counted->all;
    const std::string_view path = where.dli_fname;
    if (absl::StartsWith(path.substr(path.rfind('/') + 1), "libgangway")) ++counted->by_gangway;
  }
  void* block = std::malloc(std::max<size_t>(size, 1));
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

// Per call. The results are all kept, so that no freed block can stand in for an allocation.
template <typename Make>
Allocations AllocationsOf(Make make) {
  constexpr int kWarmUp = 100;
  constexpr int kCalls = 1000;
  std::vector<decltype(make(0))> kept;
  kept.reserve(kWarmUp + kCalls);
  Allocations total;
  for (int i = 0; i < kWarmUp + kCalls; ++i) {
    counted = i < kWarmUp ? nullptr : &total;
    kept.push_back(make(i));
  }
  counted = nullptr;
  return {total.all / kCalls, total.by_gangway / kCalls};
}

void Print(std::string_view name, double value, std::string_view unit, double limit) {
  absl::PrintF("{\"name\":\"%s\",\"value\":%g,\"unit\":\"%s\",\"limit\":%g}\n", name, value, unit,
               limit);
}

void CountShares(Runtime& runtime, TensorType to) {
  const DenseHostTensor one = Small(1);
  std::vector<TensorHandle> handles;
  std::generate_n(std::back_inserter(handles), 2000, [&] { return TensorHandle(one); });
  const auto share = [&](int i) { return Must(runtime.Get(handles.at(i), to)); };
  const Allocations first = AllocationsOf(share);
  const Allocations later = AllocationsOf(share);
  double ours = first.by_gangway;
  if (to == "torch") {
    // PyTorch's headers allocate its own objects from the plugin's code.
    void* data = const_cast<void*>(one.data());
    ours = first.all - AllocationsOf([&](int /*i*/) { return at::from_blob(data, {16}); }).all;
  }
  Print(absl::StrCat("first_share_to_", to.name()), ours, "allocations", 2);
  Print(absl::StrCat("later_share_to_", to.name()), later.all, "allocations", 0);
}

double ResidentKib() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (double kib = 0; word == "VmRSS:" && status >> kib) return kib;
  }
  throw std::runtime_error("cannot read the resident size");
}

// Of every ten ops, one is TensorFlow's, four are PyTorch's and five are native.
void WatchResidentMemory(Runtime& runtime) {
  const DenseHostTensor one = Small(1);
  const auto run = [&](int ops) {
    for (int i = 0; i < ops / 10; ++i) {
      TensorHandle x = runtime.Execute("tf.Maximum", {one, one})[0];
      for (int j = 0; j < 4; ++j) x = runtime.Execute("aten::maximum", {std::move(x), one})[0];
      for (int j = 0; j < 5; ++j) x = runtime.Execute("tf.AddV2", {std::move(x), one})[0];
      Expect(First(Must(runtime.Get<DenseHostTensor>(x))) == 6, "a wrong sum");
    }
  };
  run(1'000'000);
  const double before = ResidentKib();
  run(9'000'000);
  Print("resident_growth_1m_to_10m_ops", ResidentKib() - before, "KiB", 1024);
}

}  // namespace
}  // namespace gangway::bench

[[gnu::noinline]] void* operator new(size_t size) {
  return gangway::bench::CountAndAllocate(size, __builtin_return_address(0));
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t /*size*/) noexcept { std::free(block); }

int main() {
  namespace bench = gangway::bench;
  try {
    const auto runtime = bench::Must(gangway::Runtime::Create());
    for (const char* plugin : {"tensorflow", "torch"}) {
      bench::Must(runtime->LoadPlugin(plugin));
      bench::CountShares(*runtime, plugin);
    }
    bench::WatchResidentMemory(*runtime);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
