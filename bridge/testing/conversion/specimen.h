// The memory that CheckConversion gives a conversion, and watches afterwards.
#ifndef GANGWAY_BRIDGE_TESTING_CONVERSION_SPECIMEN_H_
#define GANGWAY_BRIDGE_TESTING_CONVERSION_SPECIMEN_H_

#include <atomic>
#include <cstdint>
#include <memory>

#include "bridge/testing/samples.h"
#include "gangway/runtime.h"

namespace gangway::testing {

// The tensor in the dense type of that device: as it is, or by a conversion.
absl::StatusOr<AnyTensor> Typed(const DenseTensor& tensor, Device device);
absl::StatusOr<DenseTensor> DenseOn(Runtime& runtime, const TensorHandle& tensor, Device device,
                                    CopyPolicy copy);

// A sample's memory. When its borrower lets go of it, it stays valid and, on the host, is spoilt.
// So a result that still points there has wrong values, and does not crash. Nor does one that
// ignores strides, since there is room for a compact tensor after the first element.
class Specimen {
 public:
  // `allocator` gives the memory on the host.
  static absl::StatusOr<Specimen> Create(Runtime& runtime, const Sample& sample,
                                         const Ref<Allocator>& allocator);

  // Only once.
  absl::StatusOr<DenseTensor> Lend() const;
  bool given_back() const { return shared_->given_back; }
  bool Contains(const void* address) const;
  bool on_host() const { return device_.is_host(); }

  // The elements that it was made with, in memory that nobody else has.
  const DenseHostTensor& values() const { return values_; }
  // On the host: whether its bytes are as they were made, and a way to make them `other`'s.
  bool Intact() const;
  void Overwrite(const Specimen& other) const;

 private:
  struct Shared {
    const DenseTensor block;
    std::atomic<bool> given_back{false};
    const void* address = block.data();  // of what has been lent
  };

  Specimen(const Sample& sample, DenseHostTensor values, DenseTensor block)
      : values_(std::move(values)),
        shared_(std::make_shared<Shared>(std::move(block))),
        device_(sample.device),
        read_only_(sample.arrangement == Arrangement::kReadOnly) {}

  DenseHostTensor values_;
  std::shared_ptr<Shared> shared_;
  Device device_;
  bool read_only_;
};

// Counts what a conversion allocates, spoils new host memory, and fails from the nth call on.
class WatchedAllocator final : public Allocator {
 public:
  static constexpr int kNeverFail = INT32_MAX;

  WatchedAllocator(Ref<Allocator> inner, int first_failure)
      : Allocator(inner->info()), inner_(std::move(inner)), first_failure_(first_failure) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* stream) override;
  void Deallocate(void* data, size_t size, Stream* stream) override;
  bool stream_ordered() const override { return inner_->stream_ordered(); }
  void* HostAddress(void* handle) const override { return inner_->HostAddress(handle); }

  int calls() const { return calls_; }
  int live() const { return live_; }

 private:
  const Ref<Allocator> inner_;
  const int first_failure_;
  std::atomic<int> calls_{0};
  std::atomic<int> live_{0};
};

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_CONVERSION_SPECIMEN_H_
