// Tensor types and conversions that the registry's tests build graphs from.
#ifndef GANGWAY_TESTS_REGISTRY_TYPES_H_
#define GANGWAY_TESTS_REGISTRY_TYPES_H_

#include <string>

#include "gangway/registry.h"
#include "host_runtime/internal/kernels/copy_plan.h"
#include "registry/internal/environment.h"
#include "tests/support/checks.h"

namespace gangway::test {

// A dense tensor type whose name is one letter.
template <char kLetter>
struct Lettered : DenseTensor {
  static constexpr char kLetters[] = {kLetter};
  static constexpr std::string_view kTypeName = {kLetters, 1};

  explicit Lettered(DenseTensor tensor) : DenseTensor(std::move(tensor)) {}
};
using A = Lettered<'a'>;
using B = Lettered<'b'>;
using C = Lettered<'c'>;

// A copy that says it is on `device`. The bytes are on the host even so.
inline DenseTensor CopyOn(Device device, const DenseTensor& tensor) {
  const DenseHostTensor host = DenseHostTensor::Allocate(tensor.dtype(), tensor.shape()).value();
  void* data = host.MutableData().value();
  const auto plan = internal::CopyPlan::Gather(tensor);
  plan.Run(internal::Cpu(), tensor.data(), data, 0, plan.count);
  const MemoryInfo info = {device, device.is_gpu() ? MemoryKind::kDevice : MemoryKind::kPageable};
  return DenseTensor::Create(Buffer::Adopt(data, host.size_bytes(), host.buffer(), info).value(),
                             host.dtype(), host.layout())
      .value();
}

// Registers a conversion that does what `cost` says. By default it is named like "a>b".
template <typename From, typename To>
absl::Status Link(Registry& registry, Cost cost, std::string name = "", bool replace = false) {
  if (name.empty()) name = absl::StrCat(From::kTypeName, ">", To::kTypeName);
  const auto convert = [cost](const From& from, const ConversionContext& context) {
    const DenseTensor& memory = from;
    DenseTensor result = cost == Cost::kShare ? memory : CopyOn(context.device(), memory);
    if constexpr (std::same_as<To, DenseHostTensor>) {
      return DenseHostTensor::From(std::move(result));
    } else {
      return To(std::move(result));
    }
  };
  return registry.Add(name, cost, convert, {.replace = replace});
}

// The names of the conversions that Explain gives, with each one's reason for copying.
inline std::string RouteOf(const Registry& registry, const AnyTensor& tensor, TensorType to,
                           const CallOptions& options = {}, Where where = Where::current()) {
  std::string text;
  for (const Plan::Step& step : Ok(registry.Explain(tensor, to, options), where).steps) {
    absl::StrAppend(&text, text.empty() ? "" : " ", step.conversion);
    if (step.reason) absl::StrAppend(&text, "(", Name(*step.reason), ")");
  }
  return text;
}

inline const DenseTensor& MemoryOf(const AnyTensor& tensor) { return *tensor.box().memory(); }
inline std::string ContentsOf(const AnyTensor& tensor) {
  return BytesOf(Ok(DenseHostTensor::From(CopyOn(Device::Cpu(), MemoryOf(tensor)))));
}

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_REGISTRY_TYPES_H_
