// Runs a libtorch program through a runtime.
#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>

#include <iostream>

#include "gangway/runtime.h"
#include "gangway/torch_dispatch.h"

int main() {
  const auto runtime = gangway::Runtime::Create();
  if (!runtime.ok() || !(*runtime)->LoadPlugin("torch").ok()) return 1;

  const gangway::TorchDispatch dispatch = gangway::TorchDispatch::Create(**runtime).value();
  float sum = 0;
  {
    const gangway::TorchDispatch::Scope scope(dispatch);
    const at::Tensor x = at::ones({2, 3});
    sum = x.add(x).sum().item<float>();  // the add has a native kernel
  }
  const gangway::Report report = (*runtime)->report();
  std::cout << report.ToTable();
  return sum == 12 && report.native_ops == 1 && report.fallback_ops > 0 ? 0 : 1;
}
