// Runtimes for tests, and reading tensors out of them.
#ifndef GANGWAY_TESTS_SUPPORT_RUNTIMES_H_
#define GANGWAY_TESTS_SUPPORT_RUNTIMES_H_

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "gangway/runtime.h"
#include "tests/support/checks.h"

namespace gangway::test {

std::unique_ptr<Runtime> MakeRuntime(std::initializer_list<std::string_view> plugins,
                                     RuntimeOptions options = {});

// The tensor on the host, wherever it is.
DenseHostTensor Fetch(Runtime& runtime, const TensorHandle& tensor, Where where = Where::current());
template <typename T = float>
std::vector<T> Read(Runtime& runtime, const TensorHandle& tensor, Where where = Where::current()) {
  return Ok(Fetch(runtime, tensor, where).ToVector<T>(), where);
}

// Holds work until the test runs it, so that a test decides what is still pending.
class ManualQueue final : public WorkQueue {
 public:
  void Submit(Work work) override;
  size_t size();
  // Runs the newest work first, which is the order most likely to show a missing dependency, until
  // there is none.
  void Drain();

 private:
  std::mutex mutex_;
  std::vector<Work> work_;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_SUPPORT_RUNTIMES_H_
