// What the examples share: leaving on an error, finding a GPU, and muting a framework.
#ifndef GANGWAY_EXAMPLES_SUPPORT_H_
#define GANGWAY_EXAMPLES_SUPPORT_H_

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string_view>
#include <utility>

#include "gangway/gpu.h"

// Prints an error on one line, after `about` if that is given, and exits with status 1.
inline void OrExit(const absl::Status& status, std::string_view about = "") {
  if (status.ok()) return;
  std::cout.flush();
  std::cerr << "error: " << about << (about.empty() ? "" : ": ") << status.message() << '\n';
  std::quick_exit(1);  // exit would destroy a framework's globals under its running threads
}

template <typename T>
T OrExit(absl::StatusOr<T> result, std::string_view about = "") {
  OrExit(result.status(), about);
  return *std::move(result);
}

// The driver that GANGWAY_CUDA_DRIVER names. Without that, the real one if there is one, and else
// the simulator, which Gangway uses only when asked.
inline gangway::Ref<gangway::Gpu> OpenGpu() {
  auto gpu = gangway::Gpu::Open();
  const char* named = std::getenv("GANGWAY_CUDA_DRIVER");
  if (gpu.ok() || (named != nullptr && *named != '\0')) return OrExit(std::move(gpu));
  return OrExit(gangway::Gpu::Open({.driver = "simulated"}));
}

// Calls `function` with stderr muted. No log level stops TensorFlow's libjpeg from printing there.
template <typename Function>
auto Quietly(Function function) {
  const int saved = dup(STDERR_FILENO);
  const int sink = open("/dev/null", O_WRONLY);
  if (saved >= 0 && sink >= 0) dup2(sink, STDERR_FILENO);
  auto result = function();
  if (saved >= 0 && sink >= 0) dup2(saved, STDERR_FILENO);
  if (saved >= 0) close(saved);
  if (sink >= 0) close(sink);
  return result;
}

#endif  // GANGWAY_EXAMPLES_SUPPORT_H_
