// Fallback on the OpenCL example's device, beside PyTorch's own cpu_fallback on the same memory.
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/full.h>
#include <torch/library.h>

#include <cstdlib>
#include <memory>

#include "gangway/torch_dispatch.h"
#include "rows.h"

namespace gangway::bench {
namespace {

// The peer is the same op under a name of its own, so that both can be had in one process. It
// uses the device's own allocator and copies.
void DefinePeer() {
  static torch::Library ops(torch::Library::DEF, "peer", std::nullopt, __FILE__, __LINE__);
  ops.def("sub(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor");
  const c10::OperatorHandle sub =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::sub", "Tensor");
  struct Fallback final : c10::OperatorKernel {
    explicit Fallback(c10::OperatorHandle op) : op(std::move(op)) {}
    void operator()(const c10::OperatorHandle& /*self*/, c10::DispatchKeySet /*keys*/,
                    c10::Stack* stack) const {
      at::native::cpu_fallback(op, stack);
    }
    c10::OperatorHandle op;
  };
  ops.impl("sub", torch::dispatch(
                      c10::DispatchKey::PrivateUse1,
                      torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Fallback>(sub))));
}

// `steps` subtractions in a chain. A process can have one such row.
Contest FallBackOnDevice(const char* shared, int64_t size, int steps) {
  setenv("GANGWAY_OPENCL_SHARED", shared, /*replace=*/1);
  static const std::unique_ptr<Runtime> runtime = Must(Runtime::Create());
  Must(runtime->LoadPlugin("torch"));
  Must(runtime->LoadKernels(GANGWAY_OPENCL_LIBRARY));
  Must(RegisterTorchDevice(*runtime, "opencl"));
  DefinePeer();
  const at::Tensor start = at::full({size}, 100.0F).to("opencl");
  const at::Tensor one = at::full({size}, 1.0F).to("opencl");
  const auto chain = [=](const char* name, const char* overload) {
    const auto op =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow(name, overload)
            .typed<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Scalar&)>();
    const auto run = [=] {
      // A long chain lies between two native kernels, so it has to cross both ways.
      at::Tensor x = steps > 1 ? start.relu() : start;
      for (int i = 0; i < steps; ++i) x = op.call(x, one, 1);
      return steps > 1 ? x.relu() : x;
    };
    Expect(run().cpu().equal(at::full({size}, 100.0F - static_cast<float>(steps))), "it is wrong");
    return [=] {
      const at::Tensor result = run();
      if (steps > 1) Must(runtime->Synchronize());
      Expect(result.numel() == size, "it is wrong");
    };
  };
  return {chain("aten::sub", "Tensor"), chain("peer::sub", "")};
}

}  // namespace

std::vector<Row> DeviceRows() {
  constexpr char kPeer[] = "PyTorch's cpu_fallback";
  constexpr int64_t kMillion = 1'000'000;
  return {{"device_fallback_small", kPeer, [] { return FallBackOnDevice("1", 16, 1); }},
          {"device_fallback_large", kPeer, [] { return FallBackOnDevice("1", kMillion, 1); }},
          {"device_fallback_chain", kPeer, [] { return FallBackOnDevice("0", kMillion, 20); }}};
}

}  // namespace gangway::bench
