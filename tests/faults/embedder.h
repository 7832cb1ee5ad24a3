// An embedder's allocator, stream, work queue and tensor type. Each of their functions is a site.
#ifndef GANGWAY_TESTS_FAULTS_EMBEDDER_H_
#define GANGWAY_TESTS_FAULTS_EMBEDDER_H_

#include <memory>
#include <utility>
#include <vector>

#include "gangway/runtime.h"
#include "host_runtime/internal/base/status.h"
#include "tests/faults/faults.h"

namespace gangway::test {

// An error from a stream means that its device has failed, which the driver's sweep covers. So this
// one only throws.
class FaultyStream final : public Stream {
 public:
  FaultyStream(Ref<Stream> inner, Faults& faults)
      : Stream(inner->device()), inner_(std::move(inner)), faults_(faults) {}

  Stream* inner() const { return inner_.get(); }
  void* native() const override { return At("stream.native").native(); }
  absl::Status Synchronize() override { return At("stream.Synchronize").Synchronize(); }
  void WhenDone(Events events, absl::AnyInvocable<void(absl::Status) &&> callback) override {
    At("stream.WhenDone").WhenDone(std::move(events), std::move(callback));
  }

 private:
  struct Mark final : Event {
    Mark(FaultyStream& stream, Ref<Event> inner)
        : Event(Ref<Stream>::Share(&stream)), inner(std::move(inner)), faults(stream.faults_) {}

    const Event& At(std::string_view site) const {
      faults.PassOrThrow(site);
      return *inner;
    }
    void* native() const override { return At("event.native").native(); }
    absl::StatusOr<bool> Query() const override { return At("event.Query").IsDone(); }
    absl::Status Block() const override { return At("event.Block").Wait(); }

    const Ref<Event> inner;
    Faults& faults;
  };

  Stream& At(std::string_view site) const {
    faults_.PassOrThrow(site);
    return *inner_;
  }
  absl::StatusOr<Ref<Event>> RecordEvent() override {
    GW_ASSIGN_OR_RETURN(Ref<Event> event, At("stream.RecordEvent").Record());
    return MakeRef<Mark>(*this, std::move(event));
  }
  absl::Status WaitForEvent(const Event& event) override {
    return At("stream.WaitForEvent").WaitFor(event);
  }
  absl::Status RunInContext(absl::FunctionRef<absl::Status()> function) override {
    return At("stream.RunInContext").Submit({}, function).status();
  }

  const Ref<Stream> inner_;
  Faults& faults_;
};

class FaultyAllocator final : public Allocator {
 public:
  FaultyAllocator(Ref<Allocator> inner, Faults& faults)
      : Allocator(inner->info()), inner_(std::move(inner)), faults_(faults) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* stream) override {
    GW_RETURN_IF_ERROR(faults_.Pass("allocator.Allocate"));
    GW_ASSIGN_OR_RETURN(void* data, inner_->Allocate(size, Bare(stream)));
    faults_.Give("memory", data);
    return data;
  }
  void Deallocate(void* data, size_t size, Stream* stream) override {
    faults_.TakeBack("memory", data);
    inner_->Deallocate(data, size, Bare(stream));
    faults_.PassOrThrow("allocator.Deallocate");
  }
  bool stream_ordered() const override {
    faults_.PassOrThrow("allocator.stream_ordered");
    return inner_->stream_ordered();
  }
  bool foreign() const override {
    faults_.PassOrThrow("allocator.foreign");
    return false;
  }

 private:
  // Faults in this allocator's own use of a stream would not be Gangway's to handle.
  static Stream* Bare(Stream* stream) {
    const auto* faulty = dynamic_cast<FaultyStream*>(stream);
    return faulty != nullptr ? faulty->inner() : stream;
  }

  const Ref<Allocator> inner_;
  Faults& faults_;
};

class FaultyQueue final : public WorkQueue {
 public:
  FaultyQueue(std::shared_ptr<WorkQueue> inner, Faults& faults)
      : inner_(std::move(inner)), faults_(faults) {}

  void Submit(Work work) override {
    faults_.PassOrThrow("queue.Submit");
    inner_->Submit(std::move(work));
  }

 private:
  const std::shared_ptr<WorkQueue> inner_;
  Faults& faults_;
};

// A vector of floats.
class FaultyTensor {
 public:
  static constexpr std::string_view kTypeName = "faulty";

  FaultyTensor(std::vector<float> values, Faults& faults)
      : values_(std::move(values)), size_(std::ssize(values_)), faults_(&faults) {}

  DType dtype() const { return At("tensor.dtype", DType::kFloat32); }
  Dims shape() const { return At("tensor.shape", Dims(&size_, 1)); }
  Device device() const { return At("tensor.device", Device::Cpu()); }
  size_t size_bytes() const { return At("tensor.size_bytes", values_.size() * sizeof(float)); }
  const std::vector<float>& values() const { return values_; }

 private:
  template <typename T>
  T At(std::string_view site, T result) const {
    faults_->PassOrThrow(site);
    return result;
  }

  std::vector<float> values_;
  int64_t size_;
  Faults* faults_;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_FAULTS_EMBEDDER_H_
