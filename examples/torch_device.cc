// Gives libtorch a device of which it has only an allocator and two copies, and trains on it.
#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cstdlib>
#include <cstring>
#include <iostream>

#include "gangway/runtime.h"
#include "gangway/torch_dispatch.h"

int main() try {
  const auto runtime = gangway::Runtime::Create().value();
  const gangway::DeviceKind npu = {
      .name = "npu",
      .allocate = [](int, size_t size) { return std::malloc(size); },
      .free = [](int, void* handle) { std::free(handle); },
      .copy_in =
          [](int, void* handle, size_t offset, const void* from, size_t size) {
            std::memcpy(static_cast<char*>(handle) + offset, from, size);
            return absl::OkStatus();
          },
      .copy_out =
          [](int, void* handle, size_t offset, void* to, size_t size) {
            std::memcpy(to, static_cast<char*>(handle) + offset, size);
            return absl::OkStatus();
          },
  };
  absl::Status status = runtime->AddDevice(npu).status();
  status.Update(runtime->LoadPlugin("torch"));
  status.Update(gangway::RegisterTorchDevice(*runtime, "npu"));
  if (!status.ok()) return std::cerr << status << '\n', 1;

  const at::Tensor target = at::ones({4}).to("npu");
  const at::Tensor weight = at::zeros({4}, at::Device("npu")).requires_grad_();
  for (int step = 0; step < 20; ++step) {
    weight.sub(target).square().sum().backward();
    weight.data().sub_(weight.grad(), 0.25);
    weight.grad().zero_();
  }
  std::cout << runtime->report().ToTable();
  return weight.cpu().allclose(at::ones({4})) ? 0 : 1;
} catch (const std::exception& error) {
  return std::cerr << error.what() << '\n', 1;
}
