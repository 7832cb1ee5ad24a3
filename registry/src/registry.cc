#include "gangway/registry.h"

#include <algorithm>

#include "gangway/string_tensor.h"
#include "host_runtime/internal/kernels/copy_plan.h"
#include "registry/internal/router.h"

namespace gangway {
namespace {

absl::StatusOr<DenseHostTensor> CopyDense(const internal::Cpu& cpu, const DenseHostTensor& tensor,
                                          const ConversionContext& context) {
  GW_RETURN_IF_ERROR(context.WaitOnHost(*tensor.buffer(), Access::kRead));
  GW_ASSIGN_OR_RETURN(DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
  GW_ASSIGN_OR_RETURN(void* data, copy.MutableData());
  const internal::CopyPlan plan = internal::CopyPlan::Gather(tensor);
  plan.Run(cpu, tensor.data(), data, 0, plan.count);
  return DenseHostTensor::From(std::move(copy));
}

absl::StatusOr<StringHostTensor> CopyStrings(const StringHostTensor& tensor,
                                             const ConversionContext& /*context*/) {
  return StringHostTensor::Create(tensor.shape(), tensor.strings());
}

}  // namespace

int Plan::copies() const {
  return static_cast<int>(
      std::ranges::count_if(steps, [](const Step& step) { return step.reason.has_value(); }));
}

std::string Plan::ToString() const {
  std::string text = steps.empty() ? "nothing to do\n" : "";
  for (const Step& step : steps) {
    text += internal::Cat(
        step.from, " -> ", step.to, " on ", step.device, " by ", step.conversion,
        step.reason ? internal::Cat(": copies (", Name(*step.reason), ")") : ": shares", "\n");
  }
  return text;
}

Registry::Registry() : Registry(internal::Environment()) {}

Registry::Registry(internal::Environment environment)
    : router_(std::make_unique<internal::Router>(std::move(environment))) {
  using enum MemoryKind;
  // None of these can fail in an empty registry.
  router_
      ->AddOwnType(
          kTypeOf<DenseHostTensor>, typeid(DenseHostTensor),
          {.memory_kinds = {kPageable, kPinned, kManaged}, .dtypes = internal::DenseDTypes()})
      .IgnoreError();
  router_
      ->AddOwnType(kTypeOf<StringHostTensor>, typeid(StringHostTensor),
                   {.dtypes = {{DType::kString}}})
      .IgnoreError();
  const auto copy_dense = [&cpu = router_->environment().cpu](const DenseHostTensor& tensor,
                                                              const ConversionContext& context) {
    return CopyDense(cpu, tensor, context);
  };
  Add("copy_on_host", Cost::kCopy, copy_dense).IgnoreError();
  Add("copy_strings", Cost::kCopy, CopyStrings).IgnoreError();
}

Registry::~Registry() = default;

absl::Status Registry::AddType(internal::Trusted /*key*/, TensorType type,
                               const std::type_info& cpp_type, const Requirements& requirements) {
  return router_->Edit(
      [&](internal::Graph& graph) { return graph.AddType(type, cpp_type, requirements); });
}

absl::Status Registry::Add(std::string_view name, Cost cost, TensorType from,
                           const std::type_info& from_class, TensorType to,
                           const std::type_info& to_class, bool replace,
                           internal::ConversionFunction function) {
  if (from.name().empty() || to.name().empty()) {
    return internal::InvalidArgument("conversion ", name,
                                     " does not say which legacy runtime it is "
                                     "for. Set ConversionOptions::from or ConversionOptions::to.");
  }
  return router_->AddConversion(name, cost, from, from_class, to, to_class, replace,
                                std::move(function));
}

Async<AnyTensor> Registry::Convert(const AnyTensor& tensor, TensorType to,
                                   const CallOptions& options) const {
  return router_->Convert(tensor, router_->RequestFor(to, options), options)
      .Then([](const internal::Router::Converted& converted) { return converted.tensor; });
}

absl::StatusOr<Plan> Registry::Explain(const AnyTensor& tensor, TensorType to,
                                       const CallOptions& options) const {
  return router_->Explain(tensor, router_->RequestFor(to, options));
}

std::vector<ConversionInfo> Registry::ListConversions() const {
  std::vector<ConversionInfo> conversions;
  for (const internal::Edge* edge : router_->Edges())
    conversions.push_back({edge->name, edge->from->name, edge->to->name, edge->cost});
  return conversions;
}

Report Registry::report() const { return router_->environment().ledger->Snapshot(/*reset=*/false); }

}  // namespace gangway
