#include "rig.h"

#include <chrono>
#include <thread>

namespace gangway::testing {

absl::StatusOr<AnyTensor> ConversionRig::SourceOf(const DenseTensor& lent, Device device) const {
  if (options.make_source) {
    GW_ASSIGN_OR_RETURN(const DenseHostTensor dense, DenseHostTensor::From(lent));
    return internal::Guarded<absl::StatusOr<AnyTensor>>([&] { return options.make_source(dense); });
  }
  const TensorHandle dense = Typed(lent, device);
  CallOptions call = {.copy = CopyPolicy::kIfNeeded};
  if (probe.ComesFrom(device)) call.device = device;
  return runtime.Get(dense, TensorType(edge.from->name), call);
}

absl::StatusOr<ConversionRig::Subject> ConversionRig::Make(const Sample& sample) const {
  GW_ASSIGN_OR_RETURN(
      Specimen specimen,
      Specimen::Create(runtime, sample, options.allocator ? options.allocator : HostAllocator()));
  std::optional<AnyTensor> source;
  bool route_copies = false;
  {
    GW_ASSIGN_OR_RETURN(const DenseTensor lent, specimen.Lend());
    GW_ASSIGN_OR_RETURN(source, SourceOf(lent, sample.device));
    // A device's memory cannot be changed to see whether the source follows, so go by the plan.
    if (!specimen.on_host()) {
      GW_ASSIGN_OR_RETURN(const AnyTensor dense, Typed(lent, sample.device));
      GW_ASSIGN_OR_RETURN(
          const Plan plan,
          runtime.registry().Explain(dense, source->type(),
                                     {.device = source->device(), .copy = CopyPolicy::kIfNeeded}));
      route_copies = plan.copies() != 0;
    }
  }
  if (source->type().name() != edge.from->name || source->dtype() != sample.dtype ||
      source->shape() != sample.shape) {
    return InvalidArgument("make_source gave a ", source->type().name(), " tensor, ",
                           source->Describe());
  }
  GW_RETURN_IF_ERROR(runtime.Synchronize());
  const DenseTensor* memory = source->box().memory();
  const bool holds_specimen =
      !specimen.given_back() && !route_copies &&
      (memory != nullptr ? specimen.Contains(memory->data()) : source->device() == sample.device);
  return Subject{std::move(specimen), std::move(source), holds_specimen};
}

absl::StatusOr<Specimen> ConversionRig::MakeOther(Sample sample) const {
  ++sample.seed;
  sample.device = Device::Cpu();
  return Specimen::Create(runtime, sample, HostAllocator());
}

absl::StatusOr<Ref<WatchedAllocator>> ConversionRig::Watch(Device device, int first_failure) const {
  Ref<Allocator> usual = probe.environment.host_allocator;
  if (!device.is_host()) {
    GW_ASSIGN_OR_RETURN(usual, probe.AllocatorOf(device));
  }
  return MakeRef<WatchedAllocator>(std::move(usual), first_failure);
}

absl::StatusOr<AnyTensor> ConversionRig::Call(const AnyTensor& source, Device to,
                                              const Ref<WatchedAllocator>& allocator) const {
  GW_ASSIGN_OR_RETURN(AnyTensor result, probe.Call(source, to, allocator));
  if (result.type().name() == edge.to->name && result.device() == to &&
      result.dtype() == source.dtype() && result.shape() == source.shape()) {
    return result;
  }
  return absl::InternalError(internal::Cat("it returned ", result.Describe(),
                                           ", but must keep the dtype and the shape, and be a ",
                                           edge.to->name, " tensor on ", to));
}

absl::StatusOr<DenseHostTensor> ConversionRig::Read(const AnyTensor& result) const {
  if (!options.read_result) {
    return runtime.Get<DenseHostTensor>(result, {.copy = CopyPolicy::kIfNeeded});
  }
  return internal::Guarded<absl::StatusOr<DenseHostTensor>>(
      [&] { return options.read_result(result); });
}

absl::Status ConversionRig::Compare(const AnyTensor& result, const Specimen& expected) const {
  const absl::StatusOr<DenseHostTensor> values = Read(result);
  if (!values.ok()) return Annotate(values.status(), "cannot read the result");
  return CompareElements(*values, expected.values(), options.tolerance);
}

absl::StatusOr<DenseTensor> ConversionRig::ViewOf(const AnyTensor& result) const {
  return DenseOn(runtime, result, result.device(), CopyPolicy::kNever);
}

const void* ConversionRig::AddressOf(const AnyTensor& result) const {
  if (const absl::StatusOr<DenseTensor> view = ViewOf(result); view.ok()) return view->data();
  const absl::StatusOr<DenseHostTensor> once = Read(result);
  const absl::StatusOr<DenseHostTensor> twice = Read(result);
  return once.ok() && twice.ok() && once->data() == twice->data() ? once->data() : nullptr;
}

absl::Status ConversionRig::ExpectNoLeak(Subject& subject,
                                         const WatchedAllocator& allocator) const {
  subject.source.reset();
  for (int i = 0; i < 1000; ++i) {
    GW_RETURN_IF_ERROR(runtime.Synchronize());
    if (subject.specimen.given_back() && allocator.live() == 0) return absl::OkStatus();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return InvalidArgument(
      "it leaks ", allocator.live() != 0 ? "memory from its context" : "a reference to its source");
}

}  // namespace gangway::testing
