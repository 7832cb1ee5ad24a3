// What an op gives back, possibly before it has run.
#ifndef GANGWAY_RESULTS_H_
#define GANGWAY_RESULTS_H_

#include <atomic>
#include <cstddef>
#include <utility>
#include <vector>

#include "gangway/async.h"
#include "gangway/value.h"

namespace gangway {

namespace internal {
class Job;
}

// Dropping it does not cancel the op. If a write or a stateful op fails, and neither this nor a
// tensor gives anyone the error, Runtime::Synchronize does.
class [[nodiscard]] Results {
 public:
  // The op's `index`th tensor, counting through any lists. Never waits: if the op fails, or turns
  // out to have no such result, the handle holds the error.
  TensorHandle operator[](size_t index) const;

  // All results, tensors or not, as the op's schema groups them.
  const Async<Values>& values() const { return values_; }
  absl::StatusOr<Values> Await() const { return values_.Await(); }

  // Fails the op with kCancelled, unless it has started. Returns whether it did. The error reaches
  // what depends on the op's results, and the ops issued so far that read what it would write.
  bool Cancel() const;

  Results(const Results& other);
  Results(Results&& other) noexcept;
  Results& operator=(const Results& other);
  Results& operator=(Results&& other) noexcept;
  ~Results();

  // For the library's own use.
  Results(internal::Trusted key, absl::StatusOr<Values>&& values);
  Results(Ref<internal::Job> job, Async<Values> values);

 private:
  TensorHandle ReadyTensor(size_t index) const;

  Ref<internal::Job> job_;  // null if the op ran as it was issued
  Async<Values> values_;
  // The tensors among ready values, in order. Made when one but the first is asked for.
  mutable std::atomic<std::vector<TensorHandle>*> tensors_{nullptr};
};

}  // namespace gangway

#endif  // GANGWAY_RESULTS_H_
