// What the two frameworks' rows have in common.
#ifndef GANGWAY_BENCHMARKS_SMALL_WORK_H_
#define GANGWAY_BENCHMARKS_SMALL_WORK_H_

#include <string_view>

#include "rows.h"

namespace gangway::bench {

inline constexpr int kChainLength = 1000;

// For the peers: 16 floats as a DLPack tensor that owns nothing.
inline DLManagedTensor Describe(const DenseHostTensor& tensor) {
  return {.dl_tensor = {.data = const_cast<void*>(tensor.data()),
                        .device = {kDLCPU, 0},
                        .ndim = 1,
                        .dtype = {kDLFloat, 32, 1},
                        .shape = const_cast<int64_t*>(tensor.shape().data())},
          .deleter = [](DLManagedTensor* /*self*/) {}};
}

// Only a handle that is kept can cross a second time.
template <typename Tensor>
void Share(Runtime& runtime, const Tensor& tensor, TensorType to) {
  const absl::StatusOr<AnyTensor> shared = runtime.Get(tensor, to);
  Must(shared.status());
  Expect(shared->type() == to, "it did not cross");
}

// The check that Share has no time for.
inline void ExpectShared(Runtime& runtime, TensorType to) {
  const DenseHostTensor tensor = Small(1);
  const AnyTensor shared = Must(runtime.Get(tensor, to));
  Expect(Must(runtime.Get<DenseHostTensor>(shared)).data() == tensor.data(), "it was not shared");
}

// Runs the op, and reads its result as a host tensor.
inline void ExpectSum(Runtime& runtime, std::string_view add, absl::Span<const Value> args,
                      float expected) {
  const absl::StatusOr<Values> sum = runtime.ExecuteSync(add, args);
  Must(sum.status());
  const auto dense = runtime.Get<DenseHostTensor>(*sum->front().As<TensorHandle>());
  Must(dense.status());
  Expect(First(*dense) == expected, "a wrong sum");
}

// Issues `count` dependent adds of a tensor of ones, and waits for the last.
inline void Chain(Runtime& runtime, std::string_view add, const TensorHandle& ones, int count) {
  TensorHandle sum = ones;
  for (int i = 0; i < count; ++i) sum = runtime.Execute(add, {std::move(sum), ones})[0];
  Expect(First(Must(runtime.Get<DenseHostTensor>(sum))) == static_cast<float>(count + 1),
         "a wrong sum");
}

}  // namespace gangway::bench

#endif  // GANGWAY_BENCHMARKS_SMALL_WORK_H_
