// How CheckConversion makes a source of a sample, calls the conversion, and reads its result.
#ifndef GANGWAY_BRIDGE_TESTING_CONVERSION_RIG_H_
#define GANGWAY_BRIDGE_TESTING_CONVERSION_RIG_H_

#include <optional>

#include "gangway/conversion_check.h"
#include "registry/internal/probe.h"
#include "specimen.h"

namespace gangway::testing {

class ConversionRig {
 public:
  // A source and what it was made from.
  struct Subject {
    Specimen specimen;
    std::optional<AnyTensor> source;
    // Whether the source keeps the specimen's memory. One whose type hides its memory may keep it,
    // and still have its elements in a copy.
    bool holds_specimen;
  };

  ConversionRig(Runtime& runtime, const ConversionProbe& probe,
                const ConversionCheckOptions& options)
      : runtime(runtime), probe(probe), edge(probe.edge), options(options) {}

  bool shares() const { return edge.cost == Cost::kShare; }

  absl::StatusOr<Subject> Make(const Sample& sample) const;
  // Other elements in the sample's arrangement, on the host.
  absl::StatusOr<Specimen> MakeOther(Sample sample) const;
  absl::StatusOr<Ref<WatchedAllocator>> Watch(
      Device device, int first_failure = WatchedAllocator::kNeverFail) const;

  // Calls the function itself, with no route before it. Thread-safe, unlike the rest.
  absl::StatusOr<AnyTensor> Call(const AnyTensor& source, Device to,
                                 const Ref<WatchedAllocator>& allocator) const;

  absl::Status Compare(const AnyTensor& result, const Specimen& expected) const;
  // The result's own memory, if a route shares it.
  absl::StatusOr<DenseTensor> ViewOf(const AnyTensor& result) const;
  // Where the result's first element is, or null if that cannot be seen.
  const void* AddressOf(const AnyTensor& result) const;
  // Drops the source. Another thread may be the last to let go of it, so this waits a little.
  absl::Status ExpectNoLeak(Subject& subject, const WatchedAllocator& allocator) const;

  Runtime& runtime;
  const ConversionProbe probe;
  const internal::Edge& edge;
  const ConversionCheckOptions& options;

 private:
  absl::StatusOr<AnyTensor> SourceOf(const DenseTensor& lent, Device device) const;
  absl::StatusOr<DenseHostTensor> Read(const AnyTensor& result) const;
};

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_CONVERSION_RIG_H_
