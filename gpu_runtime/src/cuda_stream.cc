#include "cuda_stream.h"

namespace gangway::internal {
namespace {

class CudaEvent final : public Event {
 public:
  // The stream keeps `context` alive.
  CudaEvent(Ref<Stream> stream, CudaContext& context, CUevent event)
      : Event(std::move(stream)), context_(context), event_(event) {}
  ~CudaEvent() override { context_.GiveEvent(event_); }

  void* native() const override { return event_; }

 private:
  absl::StatusOr<bool> Query() const override {
    CUresult result = CUDA_SUCCESS;
    const auto query = [&] {
      result = context_.driver().EventQuery(event_);
      return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
    };
    GW_RETURN_IF_ERROR(
        context_.Run([&] { return context_.driver().Insist(query, "cuEventQuery"); }));
    return result == CUDA_SUCCESS;
  }

  absl::Status Block() const override {
    return context_.Run(
        [&] { return GW_CUDA_INSIST(context_.driver(), EventSynchronize, event_); });
  }

  CudaContext& context_;
  CUevent event_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(Ref<CudaContext> context, CUstream stream, std::shared_ptr<void> owner)
      : Stream(context->device()),
        context_(std::move(context)),
        stream_(stream),
        owner_(std::move(owner)) {}

  void* native() const override { return stream_; }

  absl::Status Synchronize() override {
    return Finish([&] {
      return context_->Run([&] { return GW_CUDA_INSIST(driver(), StreamSynchronize, stream_); });
    });
  }

  void WhenDone(Events events, Poller::Callback callback) override {
    driver().poller().WhenDone(
        std::move(events),
        [keep_poller = context_, callback = std::move(callback)](absl::Status status) mutable {
          std::move(callback)(std::move(status));
        });
  }

 private:
  Driver& driver() const { return context_->driver(); }

  absl::StatusOr<Ref<Event>> RecordEvent() override {
    Ref<Event> recorded;
    GW_RETURN_IF_ERROR(context_->Run([&]() -> absl::Status {
      GW_ASSIGN_OR_RETURN(CUevent event, context_->TakeEvent());
      recorded = MakeRef<CudaEvent>(Ref<Stream>::Share(this), *context_, event);
      return GW_CUDA(driver(), EventRecord, event, stream_);
    }));
    return recorded;
  }

  absl::Status WaitForEvent(const Event& event) override {
    return context_->Run([&] {
      return GW_CUDA(driver(), StreamWaitEvent, stream_, static_cast<CUevent>(event.native()), 0);
    });
  }

  absl::Status RunInContext(absl::FunctionRef<absl::Status()> function) override {
    return context_->Run(function);
  }

  const Ref<CudaContext> context_;
  CUstream stream_;
  const std::shared_ptr<void> owner_;
};

}  // namespace

absl::StatusOr<Ref<Stream>> CreateCudaStream(const Ref<CudaContext>& context) {
  CUstream stream = nullptr;
  GW_RETURN_IF_ERROR(context->Run(
      [&] { return GW_CUDA(context->driver(), StreamCreate, &stream, CU_STREAM_NON_BLOCKING); }));
  const std::shared_ptr<void> owner(stream, [context](CUstream owned) {
    context->Run([&] { return GW_CUDA_INSIST(context->driver(), StreamDestroy, owned); })
        .IgnoreError();
  });
  return Ref<Stream>(MakeRef<CudaStream>(context, stream, owner));
}

absl::StatusOr<Ref<Stream>> AdoptCudaStream(const Ref<CudaContext>& context, CUstream stream,
                                            std::shared_ptr<void> owner) {
  if (stream == CU_STREAM_PER_THREAD) {
    return InvalidArgument(
        "the per-thread default stream is a different stream on each of "
        "Gangway's threads. Pass a stream that you created.");
  }
  CUcontext actual = nullptr;
  GW_RETURN_IF_ERROR(
      context->Run([&] { return GW_CUDA(context->driver(), StreamGetCtx, stream, &actual); }));
  if (actual != context->native()) {
    return InvalidArgument("the stream does not belong to the primary context of ",
                           context->device());
  }
  return Ref<Stream>(MakeRef<CudaStream>(context, stream, std::move(owner)));
}

}  // namespace gangway::internal
