#include "tests/support/runtimes.h"

namespace gangway::test {

std::unique_ptr<Runtime> MakeRuntime(std::initializer_list<std::string_view> plugins,
                                     RuntimeOptions options) {
  std::unique_ptr<Runtime> runtime = Ok(Runtime::Create(std::move(options)));
  for (const std::string_view plugin : plugins) Ok(runtime->LoadPlugin(plugin));
  return runtime;
}

DenseHostTensor Fetch(Runtime& runtime, const TensorHandle& tensor, Where where) {
  return Ok(runtime.Get<DenseHostTensor>(tensor), where);
}

void ManualQueue::Submit(Work work) {
  const std::lock_guard lock(mutex_);
  work_.push_back(std::move(work));
}

size_t ManualQueue::size() {
  const std::lock_guard lock(mutex_);
  return work_.size();
}

void ManualQueue::Drain() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (work_.empty()) return;
    Work next = std::move(work_.back());
    work_.pop_back();
    lock.unlock();
    std::move(next)();
  }
}

}  // namespace gangway::test
