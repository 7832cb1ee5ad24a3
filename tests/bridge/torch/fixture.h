// A runtime with PyTorch loaded, and short ways to move tensors between the two.
#ifndef GANGWAY_TESTS_BRIDGE_TORCH_FIXTURE_H_
#define GANGWAY_TESTS_BRIDGE_TORCH_FIXTURE_H_

#include <catch2/generators/catch_generators.hpp>
#include <vector>

#include "gangway/views.h"
#include "tests/bridge/torch/aten.h"
#include "tests/support/runtimes.h"

namespace gangway::test {

using Ints = std::vector<int64_t>;
using Args = absl::Span<const Value>;
using Attrs = absl::Span<const Attr>;

inline Ints ToInts(Dims dims) { return {dims.begin(), dims.end()}; }
inline Floats ValuesOf(const DenseHostTensor& tensor) { return Ok(tensor.ToVector<float>()); }
inline Floats ValuesOf(const Aten& tensor) { return ValuesOf(tensor.ToHost()); }

// Whose memory a tensor is in. Each takes another path through the bridge.
enum class Origin {
  kGangway,
  kResult,   // PyTorch's, and only Gangway holds it
  kAdopted,  // PyTorch's, and a PyTorch user may hold it too
};

struct Torch {
  explicit Torch(RuntimeOptions options = {})
      : runtime(MakeRuntime({"torch"}, std::move(options))) {}

  // Issues an op, and gives its first tensor.
  TensorHandle Op(std::string_view op, Args args, Attrs attrs = {},
                  Where where = Where::current()) const {
    return runtime->Execute(op, args, attrs, {}, where)[0];
  }
  // Waits for an op, which may fail.
  absl::StatusOr<Values> Try(std::string_view op, Args args, Attrs attrs = {},
                             Where where = Where::current()) const {
    return runtime->Execute(op, args, attrs, {}, where).Await();
  }
  // Waits for an op, which must succeed.
  Values Do(std::string_view op, Args args, Attrs attrs = {},
            Where where = Where::current()) const {
    return Ok(Try(op, args, attrs, where), where);
  }

  Floats Get(const TensorHandle& tensor, Where where = Where::current()) const {
    return Read(*runtime, tensor, where);
  }
  DenseHostTensor Dense(const TensorHandle& tensor, Where where = Where::current()) const {
    return Fetch(*runtime, tensor, where);
  }
  static Ints ShapeOf(const TensorHandle& tensor, Where where = Where::current()) {
    return ToInts(Ok(tensor.Await(), where).shape());
  }

  TensorHandle Adopt(const Aten& tensor) const {
    return Ok(runtime->Adopt("torch", tensor.NewHandle()));
  }
  // Hands the tensor to a PyTorch user.
  Aten Borrow(const TensorHandle& tensor) const {
    return Aten::Behind(Ok(Ok(runtime->Get(tensor, "torch")).As<LegacyTensor>()->Borrow()));
  }

  TensorHandle From(Origin origin, const DenseHostTensor& values) const {
    if (origin == Origin::kAdopted) return Adopt(Aten::CopyOf(values));
    return origin == Origin::kResult ? Op("aten::clone", {values}) : values;
  }
  // Runs the test once for each origin.
  static Origin EachOrigin() {
    return GENERATE(Origin::kGangway, Origin::kResult, Origin::kAdopted);
  }

  // Assigns, and gives the path that the ledger shows.
  std::string Assign(const Variable& variable, TensorHandle value) const {
    Ok(runtime->Synchronize());
    runtime->ResetReport();
    const Results assigned = runtime->Assign(variable, std::move(value));
    Ok(assigned.Await());
    std::string paths;
    for (const Report::Conversion& row : runtime->report().conversions) {
      if (row.to == "variable") paths += row.name;
    }
    return paths;
  }

  uint64_t Copies() const { return CountCopies(runtime->report()); }
  uint64_t Copies(CopyReason reason) const { return CountCopies(runtime->report(), reason); }

  std::unique_ptr<Runtime> runtime;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_TORCH_FIXTURE_H_
