// An existing runtime serves requests on its own threads, with ops that it has no kernels for. It
// links the CUDA simulator where a real one would link libcuda.
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_join.h"
#include "engine.h"
#include "fallback.h"
#include "gangway/simulator.h"

namespace {

engine::Tensor Model(gw::Runtime& runtime, const engine::Tensor& x) {
  const engine::Tensor product = FallBack(runtime, "tf.MatMul", {x, x});
  const engine::Tensor inverse = FallBack(runtime, "aten::inverse", {product});  // column-major
  return FallBack(runtime, "aten::softmax.int", {inverse}, {{"dim", 1}});
}

void ServeTwoRequests(engine::Engine& own, gw::Runtime& runtime, bool on_gpu) {
  std::vector<float> requests[] = {{1, -1, 0, 2}, {1, 0, 1, 1}};
  std::vector<std::future<void>> replies;
  for (std::vector<float>& values : requests) {
    replies.push_back(own.pool.Run(
        [&] { values = own.Values(Model(runtime, own.FromValues({2, 2}, values, on_gpu))); }));
  }
  for (const std::future<void>& reply : replies) reply.wait();
  for (std::future<void>& reply : replies) reply.get();
  for (const std::vector<float>& values : requests)
    std::cout << (on_gpu ? "gpu: " : "host: ") << absl::StrJoin(values, " ") << '\n';
  std::cout << std::flush;
}

}  // namespace

int main() try {
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", 0);
  engine::Engine own;
  {
    const gw::Ref<gw::Gpu> gpu = gw::Gpu::Open({.driver = "simulated"}).value();
    auto runtime = MakeFallback(own, gpu);
    ServeTwoRequests(own, *runtime, /*on_gpu=*/false);
    ServeTwoRequests(own, *runtime, /*on_gpu=*/true);
    std::cout << runtime->report().ToTable();
    runtime.reset();
    gpu->Reclaim();  // before the engine's allocator and stream go
  }
  std::cout << "the engine's allocator gave " << own.allocator.allocated << " blocks and got back "
            << own.allocator.freed << '\n';
  engine::Check(own.stream.Call(cuStreamSynchronize));
  for (gw_sim_report report; gw_sim_take_report(&report);) std::cerr << report.message << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  std::quick_exit(1);  // exit would destroy a framework's globals under its running threads
}
