// A value or an error that may not be there yet. Errors travel inside it, to dependants only.
#ifndef GANGWAY_ASYNC_H_
#define GANGWAY_ASYNC_H_

#include <atomic>
#include <concepts>
#include <mutex>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "gangway/ref.h"

namespace gangway {

template <typename T>
class Async;
template <typename T>
class Promise;

namespace internal {

class Task;

using Continuation = absl::AnyInvocable<void() &&>;

// Runs `continuation` on this thread: now, or after the one that is running. That keeps the stack
// flat however long a chain is.
void RunFlat(Continuation continuation);

// Says that a caller has been given `error`, in case it is that of a write or a stateful op.
void NoteHeard(const absl::Status& error);

// The errors for a wait that only the waiting thread could end, for a child that needs something
// which was pending in its parent, and for the exception that is being handled.
absl::Status WaitsForItself();
absl::Status LostInFork();
absl::Status CaughtException();
// For an error that has no caller to go to. `what` may be empty.
void PrintBackgroundError(const absl::Status& error, std::string_view what = {});

class AsyncStateBase : public RefCounted {
 public:
  bool ready() const { return ready_.load(std::memory_order_acquire); }
  // These give up at once on a state that was pending when this process was forked.
  void WhenReady(Continuation continuation);
  // It also gives up if the setter cannot finish until this thread goes on.
  void Wait();

 protected:
  explicit AsyncStateBase(Task* setter);

  // Whether it was made before this process was forked.
  bool inherited() const;
  // True for the one caller who may set the result, and must then call Publish.
  bool Claim() { return !claimed_.exchange(true, std::memory_order_acq_rel); }
  void Publish();

 private:
  Ref<Task> Setter();
  void WaitAndHelp(Task& setter);

  std::atomic<bool> claimed_{false};
  std::atomic<bool> ready_{false};
  const uint32_t forks_;
  Task* const setter_;  // may be null; dangles once this is ready
  std::mutex mutex_;
  absl::InlinedVector<Continuation, 1> waiting_;
};

template <typename T>
class AsyncState final : public AsyncStateBase {
 public:
  explicit AsyncState(Task* setter) : AsyncStateBase(setter) {}

  bool Set(absl::StatusOr<T> result) {
    if (!Claim()) return false;
    result_.emplace(std::move(result));
    Publish();
    return true;
  }
  // The result, or else why waiting for it was given up.
  const absl::StatusOr<T>& result() const {
    if (ready()) [[likely]] {
      return *result_;
    }
    static const auto* const kLost = new absl::StatusOr<T>(LostInFork());
    static const auto* const kCircular = new absl::StatusOr<T>(WaitsForItself());
    return inherited() ? *kLost : *kCircular;
  }

 private:
  std::optional<absl::StatusOr<T>> result_;
};

// T, for T, StatusOr<T> and Async<T>.
template <typename T>
struct Payload : std::type_identity<T> {};
template <typename T>
struct Payload<absl::StatusOr<T>> : std::type_identity<T> {};
template <typename T>
struct Payload<Async<T>> : std::type_identity<T> {};

}  // namespace internal

// Copies share one result. One that is ready from the start allocates nothing.
template <typename T>
class [[nodiscard]] Async {
 public:
  Async(T value) : ready_(std::move(value)) {}
  Async(absl::Status error) : ready_(std::move(error)) {}
  Async(const absl::StatusOr<T>& result) : ready_(result) {}
  Async(absl::StatusOr<T>&& result) : ready_(std::move(result)) {}

  bool IsReady() const { return !state_ || state_->ready(); }

  // Blocks until the result is there. It fails instead in a kernel whose own op the result depends
  // on, and in a process that was forked while the result was pending.
  const absl::StatusOr<T>& Await() const& {
    const absl::StatusOr<T>& result = Await(internal::Trusted());
    NoteDelivery(result);
    return result;
  }
  absl::StatusOr<T> Await() && {
    if (state_) return Await();
    NoteDelivery(*ready_);
    return *std::move(ready_);
  }

  // Calls `callback(const absl::StatusOr<T>&)`: now if the result is there, else on the thread that
  // sets it. It should be brief. What it throws is printed to stderr.
  template <std::invocable<const absl::StatusOr<T>&> Callback>
  void OnReady(Callback callback) const {
    OnReady(internal::Trusted(),
            [callback = std::move(callback)](const absl::StatusOr<T>& result) mutable {
              NoteDelivery(result);
              std::move(callback)(result);
            });
  }

  // The result of `function(const T&)`, which returns a U, a StatusOr<U> or an Async<U>. An error
  // skips the function and becomes the result, as does anything that the function throws.
  template <std::invocable<const T&> Function>
  auto Then(Function function) const {
    using U = internal::Payload<std::invoke_result_t<Function, const T&>>::type;
    auto apply = [function = std::move(function)](const absl::StatusOr<T>& result) mutable {
      if (!result.ok()) return Async<U>(result.status());
      try {
        return Async<U>(std::move(function)(*result));
      } catch (...) {
        return Async<U>(internal::CaughtException());
      }
    };
    if (IsReady()) return apply(Await(internal::Trusted()));
    Promise<U> promise;
    Async<U> chained = promise.async();
    OnReady(internal::Trusted(), [apply = std::move(apply), promise = std::move(promise)](
                                     const absl::StatusOr<T>& result) mutable {
      if (promise.IsSet()) return;
      apply(result).OnReady(internal::Trusted(),
                            [promise = std::move(promise)](const absl::StatusOr<U>& next) mutable {
                              promise.Set(next);
                            });
    });
    return chained;
  }

  // Makes the result a kCancelled error, unless it is there already. Returns whether it did. The
  // producer goes on unless it asks Promise::IsSet. To stop an op, use Results::Cancel.
  bool Abandon() const { return state_ && state_->Set(absl::CancelledError("cancelled")); }

  // For the library's own use, where an error is only passed on, and so nobody has heard of it.
  const absl::StatusOr<T>& Await(internal::Trusted /*key*/) const {
    if (!state_) return *ready_;
    state_->Wait();
    return state_->result();
  }
  template <typename Callback>
  void OnReady(internal::Trusted /*key*/, Callback callback) const {
    auto call = [callback = std::move(callback)](const absl::StatusOr<T>& result) mutable {
      try {
        std::move(callback)(result);
      } catch (...) {
        internal::PrintBackgroundError(internal::CaughtException(), "Async::OnReady");
      }
    };
    if (!state_) return call(*ready_);
    state_->WhenReady(
        [state = state_, call = std::move(call)]() mutable { call(state->result()); });
  }

 private:
  friend class Promise<T>;

  static void NoteDelivery(const absl::StatusOr<T>& result) {
    if (!result.ok()) [[unlikely]] {
      internal::NoteHeard(result.status());
    }
  }

  explicit Async(Ref<internal::AsyncState<T>> state) : state_(std::move(state)) {}

  std::optional<absl::StatusOr<T>> ready_;
  Ref<internal::AsyncState<T>> state_;
};

// The producer's end. Dropping it unset gives consumers an error, so nobody waits for ever.
template <typename T>
class Promise {
 public:
  Promise() : Promise(nullptr) {}
  // For the library's own use: a promise that `setter` owns, and sets when it runs.
  explicit Promise(internal::Task* setter) : state_(MakeRef<internal::AsyncState<T>>(setter)) {}
  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise other) noexcept {
    std::swap(state_, other.state_);
    return *this;
  }
  ~Promise() {
    if (state_ && !state_->ready()) Set(absl::AbortedError("its promise was dropped unset"));
  }

  Async<T> async() const { return Async<T>(state_); }
  // True after Set, or a consumer's Abandon.
  bool IsSet() const { return state_->ready(); }
  // Whether any Async or continuation is left to see the result.
  bool HasConsumers() const { return !state_->IsUnique(); }
  // Sets the result and runs the continuations. Returns false, and does nothing, if it was set.
  bool Set(absl::StatusOr<T> result) { return state_->Set(std::move(result)); }

 private:
  Ref<internal::AsyncState<T>> state_;
};

}  // namespace gangway

#endif  // GANGWAY_ASYNC_H_
