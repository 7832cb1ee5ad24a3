// What a call has given and left behind, in a form that can be compared or saved.
#ifndef GANGWAY_BRIDGE_SRC_CHECKS_OUTCOME_H_
#define GANGWAY_BRIDGE_SRC_CHECKS_OUTCOME_H_

#include <optional>
#include <string>
#include <vector>

#include "bridge/src/handlers/invocation.h"

namespace gangway::internal {

// One result, or one tensor argument after the call.
struct Observation {
  enum class Role : uint8_t { kResult, kWritten, kOnlyRead };

  // Where a result lies in an argument, or in an earlier result.
  struct Alias {
    bool operator==(const Alias&) const = default;

    std::string of;
    int64_t offset;                // in bytes, from its first element
    std::vector<int64_t> strides;  // 0 for a dimension of one element
  };

  std::string place;  // "result 1[0]", "argument 'self'"
  Role role = Role::kResult;
  // On the host, and it may share the call's memory. A number is of rank 0. Without one, the text
  // stands for the value.
  std::optional<DenseHostTensor> tensor;
  std::string text;
  std::optional<Alias> alias;
};

using Outcome = std::vector<Observation>;

// Looks at one call's tensors. What it has to convert is not that op's doing, so no policy refuses
// it.
class Observer {
 public:
  Observer(Services& services, const CallOptions& options)
      : services_(services), options_{.stream = options.stream} {}

  // Its own memory if it has a dense form, and else a conversion on its device.
  absl::StatusOr<DenseTensor> Dense(const AnyTensor& tensor) const;
  absl::StatusOr<DenseHostTensor> OnHost(const AnyTensor& tensor) const;
  absl::StatusOr<AnyTensor> Convert(const AnyTensor& tensor, TensorType to, Device device,
                                    CopyPolicy copy = CopyPolicy::kIfNeeded) const;

  // Of a call that has just run. The arguments come first.
  absl::StatusOr<Outcome> Observe(const Call& call, const Values& results);

 private:
  absl::Status AddTensor(Observation seen, const TensorHandle& handle, Outcome& outcome);
  absl::Status AddResult(const std::string& place, const Value& value, Outcome& outcome);
  std::optional<Observation::Alias> AliasOf(const DenseTensor& result) const;

  Services& services_;
  const CallOptions options_;
  std::vector<std::pair<std::string, DenseTensor>> seen_;
};

struct Strictness {
  bool values = true;  // of what the op gives and writes
  bool aliasing = true;
};

// The first way in which a kernel's outcome differs, less its op and signature.
std::optional<Report::Mismatch> Compare(const Outcome& expected, const Outcome& actual,
                                        const std::map<DType, Tolerance>& tolerances,
                                        Strictness strictness);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CHECKS_OUTCOME_H_
