// The checker's findings, and the failure that ends a driver call.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_REPORTS_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_REPORTS_H_

#include <cuda.h>

#include <cstdint>
#include <deque>
#include <string>

#include "gangway/simulator.h"

namespace gangway::simulator {

// Thrown inside a driver call to make it return `error`. Never leaves the library.
struct Failure {
  CUresult error;
};

inline void Require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Failure{error};
}

std::string Hex(uint64_t value);

// Joins strings and numbers.
template <typename... Parts>
std::string StrCat(const Parts&... parts) {
  const auto text = [](const auto& part) {
    if constexpr (requires { std::to_string(part); }) {
      return std::to_string(part);
    } else {
      return std::string(part);
    }
  };
  return (text(parts) + ...);
}

class Reports {
 public:
  // Drops the report if a thousand are waiting already: the first ones name the cause.
  void Add(gw_sim_report_kind kind, const std::string& message);

  // Adds the report and fails the current driver call with `error`.
  [[noreturn]] void Fail(CUresult error, gw_sim_report_kind kind, const std::string& message);

  bool Take(gw_sim_report& report);
  size_t size() const { return waiting_.size(); }
  void Clear() { waiting_.clear(); }

 private:
  std::deque<gw_sim_report> waiting_;
};

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_REPORTS_H_
