#include "bridge/src/handlers/convert.h"
#include "bridge/src/handlers/signature.h"
#include "gangway/elements.h"
#include "outcome.h"

namespace gangway::internal {
namespace {

// The same name for a tensor, however the caller has given it.
std::string PlaceOf(const Call& call, size_t argument) {
  if (argument >= call.args.size())
    return Cat("argument '", call.attrs[argument - call.args.size()].name, "'");
  if (call.schema == nullptr || argument >= call.schema->num_positional() ||
      call.schema->parameters()[argument].name.empty()) {
    return Cat("argument ", argument);
  }
  return Cat("argument '", call.schema->parameters()[argument].name, "'");
}

// The handle's value as the call has left it.
absl::StatusOr<AnyTensor> ValueAfter(const TensorHandle& handle, bool written) {
  const std::optional<AnyTensor> latest = handle.state().Latest();
  if (!latest) return handle.state().Get();
  const LegacyValue* legacy = AsLegacy(*latest);
  if (legacy == nullptr || !legacy->intercepted() || !written) return Refresh(*latest);
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> fresh, legacy->Reinspect());
  return AnyTensor(LegacyTensor(std::move(fresh)));
}

std::optional<DenseHostTensor> NumberAsTensor(const Value& value) {
  const auto make = [](auto number) {
    return *DenseHostTensor::FromValues<decltype(number)>({}, absl::MakeConstSpan(&number, 1));
  };
  if (const auto* flag = value.As<bool>()) return make(*flag);
  if (const auto* integer = value.As<int64_t>()) return make(*integer);
  if (const auto* real = value.As<double>()) return make(*real);
  if (const auto* complex = value.As<std::complex<double>>()) return make(*complex);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<AnyTensor> Observer::Convert(const AnyTensor& tensor, TensorType to, Device device,
                                            CopyPolicy copy) const {
  Router::Converted converted = {tensor, false};
  Router::Request request = {.to = to, .device = device, .copy = copy, .for_one_op = true};
  GW_RETURN_IF_ERROR(ConvertNow(services_, converted, request, options_));
  return std::move(converted.tensor);
}

absl::StatusOr<DenseTensor> Observer::Dense(const AnyTensor& tensor) const {
  LegacyValue* legacy = AsLegacy(tensor);
  if (legacy != nullptr && !legacy->lazy()) GW_RETURN_IF_ERROR(legacy->FindMemory().status());
  if (tensor.box().memory() != nullptr && (legacy == nullptr || !legacy->lazy()))
    return *tensor.box().memory();
  GW_ASSIGN_OR_RETURN(const AnyTensor dense,
                      Convert(tensor, DenseTypeOn(tensor.device()), tensor.device()));
  return *dense.box().memory();
}

absl::StatusOr<DenseHostTensor> Observer::OnHost(const AnyTensor& tensor) const {
  GW_ASSIGN_OR_RETURN(DenseTensor dense, Dense(tensor));
  GW_ASSIGN_OR_RETURN(const AnyTensor placed, OnDevice(std::move(dense), tensor.device()));
  GW_ASSIGN_OR_RETURN(const AnyTensor host,
                      Convert(placed, kTypeOf<DenseHostTensor>, Device::Cpu()));
  GW_RETURN_IF_ERROR(services_.Context(options_, Device::Cpu())
                         .WaitOnHost(*host.box().memory()->buffer(), Access::kRead));
  return *host.As<DenseHostTensor>();
}

std::optional<Observation::Alias> Observer::AliasOf(const DenseTensor& result) const {
  const auto is_it = [&](const auto& each) { return SameElements(each.second, result); };
  const auto overlaps = [&](const auto& each) { return MayOverlap(each.second, result); };
  if (result.size_bytes() == 0) return std::nullopt;
  auto base = std::ranges::find_if(seen_, is_it);
  if (base == seen_.end()) base = std::ranges::find_if(seen_, overlaps);
  if (base == seen_.end()) return std::nullopt;
  Observation::Alias alias = {base->first, static_cast<const char*>(result.data()) -
                                               static_cast<const char*>(base->second.data())};
  for (size_t dim = 0; dim < result.shape().size(); ++dim)
    alias.strides.push_back(result.shape()[dim] > 1 ? result.strides()[dim] : 0);
  return alias;
}

absl::Status Observer::AddTensor(Observation seen, const TensorHandle& handle, Outcome& outcome) {
  GW_ASSIGN_OR_RETURN(const AnyTensor tensor,
                      ValueAfter(handle, seen.role == Observation::Role::kWritten));
  if (tensor.dtype() == DType::kString) {
    GW_ASSIGN_OR_RETURN(const AnyTensor strings,
                        Convert(tensor, kTypeOf<StringHostTensor>, Device::Cpu()));
    seen.text = ToString(strings, INT64_MAX);
  } else if (tensor.dtype() == DType::kOpaque) {
    seen.text = "an opaque tensor";
  } else {
    GW_ASSIGN_OR_RETURN(DenseTensor dense, Dense(tensor));
    GW_ASSIGN_OR_RETURN(const AnyTensor placed, OnDevice(dense, tensor.device()));
    GW_ASSIGN_OR_RETURN(seen.tensor, OnHost(placed));
    if (seen.role == Observation::Role::kResult) seen.alias = AliasOf(dense);
    seen_.emplace_back(seen.place, std::move(dense));
  }
  outcome.push_back(std::move(seen));
  return absl::OkStatus();
}

absl::Status Observer::AddResult(const std::string& place, const Value& value, Outcome& outcome) {
  if (const auto* handle = value.As<TensorHandle>()) return AddTensor({place}, *handle, outcome);
  if (const auto* list = value.As<Value::List>()) {
    outcome.push_back({.place = place, .text = Cat("a list of ", list->size())});
    for (size_t i = 0; i < list->size(); ++i)
      GW_RETURN_IF_ERROR(AddResult(Cat(place, "[", i, "]"), (*list)[i], outcome));
    return absl::OkStatus();
  }
  Observation& seen =
      outcome.emplace_back(Observation{.place = place, .tensor = NumberAsTensor(value)});
  if (!seen.tensor) seen.text = ToText(value);
  return absl::OkStatus();
}

absl::StatusOr<Outcome> Observer::Observe(const Call& call, const Values& results) {
  struct Argument {
    Observation seen;
    const TensorHandle* handle;
  };
  std::vector<Argument> arguments;
  std::map<size_t, size_t> items;
  call.ForEachTensor([&](const TensorHandle& handle, size_t argument) {
    const bool listed = call.argument(argument).As<Value::List>() != nullptr;
    arguments.push_back(
        {{PlaceOf(call, argument) + (listed ? Cat("[", items[argument]++, "]") : ""),
          call.Writes(argument) ? Observation::Role::kWritten : Observation::Role::kOnlyRead},
         &handle});
  });
  std::ranges::sort(arguments, {}, [](const Argument& each) { return each.seen.place; });
  seen_.clear();
  Outcome outcome;
  for (Argument& each : arguments)
    GW_RETURN_IF_ERROR(AddTensor(std::move(each.seen), *each.handle, outcome));
  for (size_t i = 0; i < results.size(); ++i)
    GW_RETURN_IF_ERROR(AddResult(Cat("result ", i), results[i], outcome));
  return outcome;
}

}  // namespace gangway::internal
