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

struct Contest {
  // Each does the work once, checks its result, and throws if that is wrong.
  std::function<void()> ours;
  std::function<void()> peer;
  // The times are given for one of this many steps of the work.
  int our_steps = 1;
  int peer_steps = 1;
  bool both_have_workers = false;
};

struct Row {
  std::string name;
  std::string peer;
  // Called only if the row is run.
  std::function<Contest()> set_up;
};

std::vector<Row> OnnxRows();
std::vector<Row> OpRows();
std::vector<Row> QueueRows();
std::vector<Row> CopyRows();
std::vector<Row> DeviceRows();
std::vector<Row> RegistryRows();
std::vector<Row> TensorFlowRows();
std::vector<Row> TorchRows();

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

inline float First(const DenseTensor& tensor) { return *static_cast<const float*>(tensor.data()); }

}  // namespace gangway::bench

#endif  // GANGWAY_BENCHMARKS_ROWS_H_
