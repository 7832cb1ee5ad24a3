// Assertions on statuses, and small helpers that every suite uses.
#ifndef GANGWAY_TESTS_SUPPORT_CHECKS_H_
#define GANGWAY_TESTS_SUPPORT_CHECKS_H_

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <memory>
#include <source_location>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gangway/async.h"
#include "gangway/dense_tensor.h"
#include "gangway/report.h"

namespace gangway::test {

using Where = std::source_location;
using Floats = std::vector<float>;

// Ends the test unless all is well, and gives the value if there is one. Like every Catch2
// assertion, these are for the test's own thread.
void Ok(const absl::Status& status, Where where = Where::current());
template <typename T>
T Ok(absl::StatusOr<T> result, Where where = Where::current()) {
  Ok(result.status(), where);
  return *std::move(result);
}
template <typename T>
T Ok(const Async<T>& result, Where where = Where::current()) {
  return Ok(result.Await(), where);
}

// Fails the test unless there is an error whose message has each of `parts`.
void Fails(const absl::Status& status, std::initializer_list<std::string_view> parts,
           Where where = Where::current());
template <typename T>
void Fails(const absl::StatusOr<T>& result, std::initializer_list<std::string_view> parts,
           Where where = Where::current()) {
  Fails(result.status(), parts, where);
}
template <typename T>
void Fails(const Async<T>& result, std::initializer_list<std::string_view> parts,
           Where where = Where::current()) {
  Fails(result.Await(), parts, where);
}

template <typename T = float>
DenseHostTensor Host(Dims shape, const std::vector<std::type_identity_t<T>>& values) {
  return Ok(DenseHostTensor::FromValues<T>(shape, values));
}
// float32 0, 1, 2 and so on.
DenseHostTensor Iota(Dims shape);
// Bytes that depend on `seed` and are valid in any dtype: a bool is 0 or 1.
DenseHostTensor Pattern(DType dtype, Dims shape, unsigned seed = 1);
// The elements' bytes in row-major order.
std::string BytesOf(const DenseHostTensor& tensor);

// Hands out owners of foreign memory, and counts how many have been dropped.
class Releases {
 public:
  // Keeps `memory` alive too.
  std::shared_ptr<void> Owner(std::shared_ptr<void> memory = nullptr) const;
  // A copy of `tensor` in foreign memory that starts `misalignment` bytes past a 64-byte boundary.
  DenseHostTensor Lend(const DenseHostTensor& tensor, size_t misalignment = 0,
                       const MemoryInfo& info = {}) const;
  int count() const { return *count_; }

 private:
  std::shared_ptr<std::atomic<int>> count_ = std::make_shared<std::atomic<int>>(0);
};

// How many copies a report has: in all, or for one reason.
uint64_t CountCopies(const Report& report);
uint64_t CountCopies(const Report& report, CopyReason reason);

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_SUPPORT_CHECKS_H_
