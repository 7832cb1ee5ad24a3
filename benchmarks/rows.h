// A row of the benchmark table: a piece of Gangway's work, beside its peer.
#ifndef GANGWAY_BENCHMARKS_ROWS_H_
#define GANGWAY_BENCHMARKS_ROWS_H_

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gangway/runtime.h"

namespace gangway::bench {

struct Row {
  // Each does the work once, checks its result, and throws if that is wrong.
  using Work = std::function<void()>;

  std::string name;
  Work ours;
  std::string peer_name;
  Work peer;
};

void AddTensorFlowRows(std::vector<Row>& rows);

inline void Expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// 16 floats, each `value`.
inline DenseHostTensor Small(float value) {
  return Must(DenseHostTensor::FromValues<float>({16}, std::vector<float>(16, value)));
}

}  // namespace gangway::bench

#endif  // GANGWAY_BENCHMARKS_ROWS_H_
