// Streams and events on the CUDA driver.
#include <map>
#include <mutex>

#include "cuda_context.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::internal {
namespace {

// Only the loss of the context says that its work is over.
absl::Status AsEventError(const absl::Status& status) {
  return status.ok() || Driver::IsLoss(status) ? status : absl::AbortedError(status.message());
}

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
    GW_RETURN_IF_ERROR(AsEventError(
        context_.RunRelaxed([&] { return context_.driver().Insist(query, "cuEventQuery"); })));
    return result == CUDA_SUCCESS;
  }

  absl::Status Block() const override {
    return AsEventError(context_.RunRelaxed(
        [&] { return GW_CUDA_INSIST(context_.driver(), EventSynchronize, event_); }));
  }

  CudaContext& context_;
  CUevent event_;
};

class CudaStream final : public Stream {
 public:
  enum class Origin : uint8_t { kCreated, kAdopted };

  CudaStream(Ref<CudaContext> context, CUstream stream, std::shared_ptr<void> owner, Origin origin)
      : Stream(context->device()),
        context_(std::move(context)),
        stream_(stream),
        owner_(std::move(owner)),
        origin_(origin) {}

  void* native() const override { return stream_; }

  absl::Status Synchronize() override {
    const auto wait = [&] { return GW_CUDA_INSIST(driver(), StreamSynchronize, stream_); };
    return Finish([&] { return Run([&] { return context_->RunRelaxed(wait); }); });
  }

  void WhenDone(Events events, Poller::Callback callback) override {
    driver().WhenDone(std::move(events),
                      [keep_poller = context_, callback = std::move(callback)](
                          absl::Status status) mutable { std::move(callback)(std::move(status)); });
  }

 private:
  Driver& driver() const { return context_->driver(); }

  absl::StatusOr<Ref<Event>> RecordEvent() override {
    Ref<Event> recorded;
    GW_RETURN_IF_ERROR(Run([&]() -> absl::Status {
      GW_ASSIGN_OR_RETURN(CUevent event, context_->TakeEvent());
      recorded = MakeRef<CudaEvent>(Ref<Stream>::Share(this), *context_, event);
      return GW_CUDA(driver(), EventRecord, event, stream_);
    }));
    return recorded;
  }

  absl::Status WaitForEvent(const Event& event) override {
    return Run([&] {
      return GW_CUDA(driver(), StreamWaitEvent, stream_, static_cast<CUevent>(event.native()), 0);
    });
  }

  absl::Status RunInContext(absl::FunctionRef<absl::Status()> function) override {
    return context_->Run([&] {
      if (origin_ == Origin::kAdopted && !entered())
        GW_RETURN_IF_ERROR(context_->CheckNotCapturing(stream_));
      return function();
    });
  }

  const Ref<CudaContext> context_;
  CUstream stream_;
  const std::shared_ptr<void> owner_;
  const Origin origin_;
};

// Streams that a framework may still use, which are lent out again and never destroyed. Its cached
// memory goes by stream, and would be stranded otherwise.
struct KeptStreams {
  static KeptStreams& Get() {
    static auto* const kInstance = new KeptStreams;
    return *kInstance;
  }

  CUstream Take(CUcontext context) {
    const std::lock_guard lock(mutex);
    const auto node = streams.extract(context);
    return node ? node.mapped() : nullptr;
  }
  void Give(CUcontext context, CUstream stream) {
    const std::lock_guard lock(mutex);
    streams.emplace(context, stream);
  }

  std::mutex mutex;
  std::multimap<CUcontext, CUstream> streams;
};

void Retire(const CudaContext& context, CUstream stream, bool was_kept) {
  Driver& driver = context.driver();
  if (!Driver::CheckProcess().ok()) return;
  if (was_kept || driver.keeps_streams) {
    CUcontext for_good = nullptr;
    if (was_kept ||
        GW_CUDA_INSIST(driver, DevicePrimaryCtxRetain, &for_good, context.cu_device()).ok())
      KeptStreams::Get().Give(context.native(), stream);
    return;
  }
  context.Run([&] { return GW_CUDA_INSIST(driver, StreamDestroy, stream); }).IgnoreError();
}

}  // namespace

absl::StatusOr<Ref<Stream>> CreateCudaStream(const Ref<CudaContext>& context) {
  CUstream stream = KeptStreams::Get().Take(context->native());
  const bool was_kept = stream != nullptr;
  const auto create = [&] {
    return GW_CUDA(context->driver(), StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  };
  if (!was_kept) GW_RETURN_IF_ERROR(context->Run(create));
  const std::shared_ptr<void> owner(
      stream, [context, was_kept](CUstream owned) { Retire(*context, owned, was_kept); });
  return Ref<Stream>(MakeRef<CudaStream>(context, stream, owner, CudaStream::Origin::kCreated));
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
  return Ref<Stream>(
      MakeRef<CudaStream>(context, stream, std::move(owner), CudaStream::Origin::kAdopted));
}

}  // namespace gangway::internal
