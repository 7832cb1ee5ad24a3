#include "gangway/results.h"

#include "job.h"

namespace gangway {

Results::Results(internal::Trusted /*key*/, absl::StatusOr<Values>&& values)
    : values_(std::move(values)) {}
Results::Results(Ref<internal::Job> job, Async<Values> values)
    : job_(std::move(job)), values_(std::move(values)) {}
Results::Results(const Results& other) : job_(other.job_), values_(other.values_) {}
Results::Results(Results&& other) noexcept
    : job_(std::move(other.job_)),
      values_(std::move(other.values_)),
      tensors_(other.tensors_.load()) {
  other.tensors_.store(nullptr, std::memory_order_relaxed);
}
Results& Results::operator=(const Results& other) { return *this = Results(other); }
Results& Results::operator=(Results&& other) noexcept {
  Results taken(std::move(other));
  std::swap(job_, taken.job_);
  std::swap(values_, taken.values_);
  taken.tensors_ = tensors_.exchange(taken.tensors_);
  return *this;
}
Results::~Results() {
  if (job_) job_->AwaitHandOver();
  delete tensors_.load(std::memory_order_relaxed);
}

TensorHandle Results::operator[](size_t index) const {
  if (!job_ && index == 0) [[likely]] {
    const absl::StatusOr<Values>& ready = values_.Await(internal::Trusted());
    const auto* first = ready.ok() && !ready->empty() ? ready->front().As<TensorHandle>() : nullptr;
    if (first != nullptr) return *first;
  }
  if (!values_.IsReady()) {
    if (std::optional<TensorHandle> pending = job_->Result(index)) return *std::move(pending);
  }
  return ReadyTensor(index);
}

// If the values are not ready, that is a matter of moments.
[[gnu::noinline]] TensorHandle Results::ReadyTensor(size_t index) const {
  const absl::StatusOr<Values>& values = values_.Await(internal::Trusted());
  if (!values.ok()) return absl::StatusOr<AnyTensor>(values.status());
  const auto* first = !values->empty() ? values->front().As<TensorHandle>() : nullptr;
  if (index == 0 && first != nullptr) return *first;
  std::vector<TensorHandle>* tensors = tensors_.load(std::memory_order_acquire);
  if (tensors == nullptr) {
    auto listed = std::make_unique<std::vector<TensorHandle>>();
    for (const Value& value : *values)
      internal::ForEachTensor(value, [&](const TensorHandle& each) { listed->push_back(each); });
    if (tensors_.compare_exchange_strong(tensors, listed.get())) tensors = listed.release();
  }
  if (index < tensors->size()) return (*tensors)[index];
  return absl::StatusOr<AnyTensor>(internal::NoSuchResult(index, tensors->size()));
}

bool Results::Cancel() const { return job_ && job_->CancelForCaller(); }

}  // namespace gangway
