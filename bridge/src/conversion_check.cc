#include "gangway/conversion_check.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <latch>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "registry/src/router.h"
#include "specimen.h"

namespace gangway {
namespace internal {
namespace {

// One property's findings. It keeps the first failure.
class Tally {
 public:
  bool failed() const { return !failure_.ok(); }
  bool empty() const { return passes_ == 0 && !failed(); }

  // False means that the sample could not show the property either way.
  void Add(const Sample& sample, const absl::StatusOr<bool>& passed) {
    failure_.Update(Annotate(passed.status(), sample.Describe()));
    passes_ += static_cast<int>(passed.value_or(false));
  }

  ConversionCheck::Property Sum(const char* name, std::string_view why_not,
                                std::string_view note = "") const {
    using enum ConversionCheck::Outcome;
    if (failed()) return {name, kFailed, std::string(failure_.message())};
    if (passes_ == 0) return {name, kNotRun, std::string(why_not)};
    return {name, kPassed, absl::StrCat(passes_, passes_ == 1 ? " sample" : " samples", note)};
  }

 private:
  int passes_ = 0;
  absl::Status failure_;
};

class ConversionChecker {
 public:
  ConversionChecker(Runtime& runtime, const Edge& edge, const ConversionCheckOptions& options)
      : runtime_(runtime),
        environment_(runtime.registry().router().environment()),
        edge_(edge),
        options_(options),
        shares_(edge.cost == Cost::kShare) {}

  [[gnu::cold]] absl::StatusOr<ConversionCheck> Run() {
    GW_RETURN_IF_ERROR(Survey());
    if (values_.empty() && refusal_.ok()) {
      return FailedPrecondition("no sample reached it: ", unmade_.message(),
                                ". Set make_source, dtypes, shapes or allocator in the options.");
    }
    if (values_.empty()) {
      return FailedPrecondition("it refused every sample, such as ", refusal_.message(),
                                ". Set dtypes or shapes in the options.");
    }
    for (const Trial& trial : focus_) {
      const Sample& sample = trial.sample;
      if (!sharing_.failed()) sharing_.Add(sample, CheckSharing(trial));
      if (!lifetimes_.failed()) lifetimes_.Add(sample, CheckLifetimes(trial));
      // These two would only repeat what has gone wrong already.
      if (lifetimes_.failed()) continue;
      if (!failures_.failed()) failures_.Add(sample, CheckFailures(trial));
      if (sample.arrangement == Arrangement::kPlain) threads_.Add(sample, CheckThreads(trial));
    }
    const auto unless_blocked = [&](std::string_view why_not) -> std::string_view {
      if (focus_.empty() && values_.failed()) return "its values are wrong";
      if (focus_.empty()) return "it took no sample with several elements";
      return lifetimes_.failed() ? "its lifetimes are wrong" : why_not;
    };
    const std::string refused =
        refusal_.ok() ? "" : absl::StrCat("; it refused others, such as ", refusal_.message());
    return ConversionCheck{{
        values_.Sum("values", "", refused),
        layouts_.Sum("layouts", values_.failed() ? "its values are wrong"
                                                 : "no source kept a sample's odd layout"),
        sharing_.Sum("sharing", unless_blocked("the memory of neither type could be seen")),
        lifetimes_.Sum("lifetimes", unless_blocked("no source used a sample's memory")),
        failures_.Sum("failures", unless_blocked("it allocates nothing through its context")),
        threads_.Sum("threads", unless_blocked("no sample has several elements")),
    }};
  }

 private:
  struct Trial {
    Sample sample;
    Device to;
  };
  // A source and what it was made from.
  struct Subject {
    Specimen specimen;
    std::optional<AnyTensor> source;
    bool uses_specimen;
  };

  // ---- Making, converting and reading ----

  absl::StatusOr<AnyTensor> SourceOf(const DenseTensor& lent, Device device) const {
    if (options_.make_source) {
      GW_ASSIGN_OR_RETURN(const DenseHostTensor dense, DenseHostTensor::From(lent));
      return Guarded<absl::StatusOr<AnyTensor>>([&] { return options_.make_source(dense); });
    }
    const TensorHandle dense = device.is_gpu() ? TensorHandle(DenseGpuTensor::From(lent))
                                               : TensorHandle(DenseHostTensor::From(lent));
    CallOptions options = {.copy = CopyPolicy::kIfNeeded};
    if (edge_.from->LivesOn(device)) options.device = device;
    return runtime_.Get(dense, TensorType(edge_.from->name), options);
  }

  absl::StatusOr<Subject> Make(const Sample& sample) const {
    GW_ASSIGN_OR_RETURN(Specimen specimen, Specimen::Create(runtime_, sample,
                                                            options_.allocator ? options_.allocator
                                                                               : HostAllocator()));
    std::optional<AnyTensor> source;
    {
      GW_ASSIGN_OR_RETURN(const DenseTensor lent, specimen.Lend());
      GW_ASSIGN_OR_RETURN(source, SourceOf(lent, sample.device));
    }
    if (source->type().name() != edge_.from->name || source->dtype() != sample.dtype ||
        source->shape() != sample.shape) {
      return InvalidArgument("make_source gave a ", source->type().name(), " tensor, ",
                             source->Describe());
    }
    GW_RETURN_IF_ERROR(runtime_.Synchronize());
    const DenseTensor* memory = source->box().memory();
    const bool uses_specimen =
        !specimen.given_back() &&
        (memory != nullptr ? specimen.Contains(memory->data()) : source->device() == sample.device);
    return Subject{std::move(specimen), std::move(source), uses_specimen};
  }

  absl::StatusOr<Ref<WatchedAllocator>> Watch(
      Device device, int first_failure = WatchedAllocator::kNeverFail) const {
    Ref<Allocator> usual = environment_.host_allocator;
    if (device.is_gpu()) {
      GW_ASSIGN_OR_RETURN(const auto resources, environment_.gpu_resources(device));
      usual = resources.allocator;
    }
    return MakeRef<WatchedAllocator>(std::move(usual), first_failure);
  }

  absl::StatusOr<AnyTensor> Call(const AnyTensor& source, Device to,
                                 const Ref<WatchedAllocator>& allocator) const {
    const ConversionContext context(environment_, {.allocator = allocator}, to, *edge_.counters,
                                    nullptr);
    GW_ASSIGN_OR_RETURN(AnyTensor result, Guarded<Async<AnyTensor>>([&] {
                                            return edge_.function(source, context);
                                          }).Await());
    if (result.type().name() == edge_.to->name && result.device() == to &&
        result.dtype() == source.dtype() && result.shape() == source.shape()) {
      return result;
    }
    return absl::InternalError(absl::StrCat("it returned ", result.Describe(),
                                            ", but must keep the dtype and the shape, and be a ",
                                            edge_.to->name, " tensor on ", to));
  }

  absl::StatusOr<DenseHostTensor> Read(const AnyTensor& result) const {
    if (!options_.read_result) {
      return runtime_.Get<DenseHostTensor>(result, {.copy = CopyPolicy::kIfNeeded});
    }
    return Guarded<absl::StatusOr<DenseHostTensor>>([&] { return options_.read_result(result); });
  }

  absl::Status Compare(const AnyTensor& result, const Specimen& expected) const {
    const absl::StatusOr<DenseHostTensor> values = Read(result);
    if (!values.ok()) return Annotate(values.status(), "cannot read the result");
    return CompareElements(*values, expected.values(), options_.tolerance);
  }

  // The result's own memory, if a route shares it.
  absl::StatusOr<DenseTensor> ViewOf(const AnyTensor& result) const {
    const CallOptions share = {.device = result.device(), .copy = CopyPolicy::kNever};
    if (result.device().is_gpu()) return runtime_.Get<DenseGpuTensor>(result, share);
    return runtime_.Get<DenseHostTensor>(result, share);
  }

  // Where the result's first element is, or null if that cannot be seen.
  const void* AddressOf(const AnyTensor& result) const {
    if (const absl::StatusOr<DenseTensor> view = ViewOf(result); view.ok()) return view->data();
    const absl::StatusOr<DenseHostTensor> once = Read(result);
    const absl::StatusOr<DenseHostTensor> twice = Read(result);
    return once.ok() && twice.ok() && once->data() == twice->data() ? once->data() : nullptr;
  }

  // Drops the source. Another thread may be the last to let go of it, so this waits a little.
  absl::Status ExpectNoLeak(Subject& subject, const WatchedAllocator& allocator) const {
    subject.source.reset();
    for (int i = 0; i < 1000; ++i) {
      GW_RETURN_IF_ERROR(runtime_.Synchronize());
      if (subject.specimen.given_back() && allocator.live() == 0) return absl::OkStatus();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return InvalidArgument("it leaks ", allocator.live() != 0 ? "memory from its context"
                                                              : "a reference to its source");
  }

  // ---- Values and layouts ----

  std::vector<DType> DTypes() const {
    std::vector<DType> dtypes = options_.dtypes.empty() ? DenseDTypes() : options_.dtypes;
    for (const TypeNode* type : {edge_.from, edge_.to}) {
      const std::optional<std::vector<DType>>& held = type->requirements.dtypes;
      std::erase_if(dtypes, [&](DType dtype) {
        return !IsDense(dtype) || (held && std::ranges::count(*held, dtype) == 0);
      });
    }
    // The first gets the most samples.
    if (const auto usual = std::ranges::find(dtypes, DType::kFloat32); usual != dtypes.end()) {
      std::rotate(dtypes.begin(), usual, usual + 1);
    }
    return dtypes;
  }

  // Tries every shape with the first dtype that the function takes, and one with each other dtype.
  absl::Status Survey() {
    std::vector<std::vector<int64_t>> shapes = options_.shapes;
    if (shapes.empty()) {
      shapes = {{3, 5}, {13},   {2, 3, 4},          {},      {1}, {0},
                {4, 0}, {1, 6}, {2, 1, 3, 1, 2, 2}, {33, 70}};
    }
    for (const Dims shape : shapes) GW_RETURN_IF_ERROR(Layout::Compact(shape).status());
    std::vector<Device> devices;
    const bool from_gpu = environment_.num_gpus != 0 && edge_.from->LivesOn(Device::Gpu(0)) &&
                          !options_.make_source && !options_.allocator;
    if (!from_gpu || edge_.from->LivesOn(Device::Cpu())) devices.push_back(Device::Cpu());
    if (from_gpu) devices.push_back(Device::Gpu(0));

    for (const Device device : devices) {
      bool thorough = true;
      for (const DType dtype : DTypes()) {
        bool taken = false;
        for (const std::vector<int64_t>& shape : shapes) {
          const size_t known = trials_.size();
          GW_RETURN_IF_ERROR(TryArrangements({dtype, shape, device}));
          if (trials_.size() == known) continue;
          if (!thorough) break;
          const int64_t elements = Layout::Compact(shape)->num_elements();
          if (elements == 0 || (elements > 1 && !std::exchange(taken, true))) {
            std::ranges::copy(absl::MakeSpan(trials_).subspan(known), std::back_inserter(focus_));
          }
        }
        thorough &= !taken;
      }
    }
    return absl::OkStatus();
  }

  absl::Status TryArrangements(Sample sample) {
    const size_t known = trials_.size();
    GW_RETURN_IF_ERROR(Try(sample));
    if (trials_.size() == known) return absl::OkStatus();
    for (const Arrangement arrangement : sample.OddArrangements()) {
      sample.arrangement = arrangement;
      GW_RETURN_IF_ERROR(Try(sample));
    }
    return absl::OkStatus();
  }

  // Converts the sample to each device that the planner might, and notes the trials that pass.
  absl::Status Try(const Sample& sample) {
    bool reached = false;
    for (int ordinal = -1; ordinal < environment_.num_gpus; ++ordinal) {
      const Device to = ordinal < 0 ? Device::Cpu() : Device::Gpu(ordinal);
      if (!edge_.to->LivesOn(to)) continue;
      absl::StatusOr<Subject> subject = Make(sample);
      if (!subject.ok()) {
        if (absl::IsNotFound(unmade_)) unmade_ = InvalidArgument(subject.status().message());
        return absl::OkStatus();
      }
      const AnyTensor& source = *subject->source;
      if (!CanTake(edge_, source.dtype(), source.device(), source.box().traits(), to)) continue;
      reached = true;
      GW_RETURN_IF_ERROR(TryOn({sample, to}, *subject));
    }
    if (!reached && absl::IsNotFound(unmade_)) {
      unmade_ = InvalidArgument("the planner would not give it ", sample.Describe());
    }
    return absl::OkStatus();
  }

  absl::Status TryOn(const Trial& trial, Subject& subject) {
    const Sample& sample = trial.sample;
    const bool plain = sample.arrangement == Arrangement::kPlain;
    GW_ASSIGN_OR_RETURN(const Ref<WatchedAllocator> allocator, Watch(trial.to));
    const absl::StatusOr<AnyTensor> result = Call(*subject.source, trial.to, allocator);
    absl::Status status = result.status();
    if (plain && (absl::IsInvalidArgument(status) || absl::IsUnimplemented(status))) {
      refusal_.Update(Annotate(status, sample.Describe()));
      if (!failures_.failed()) status = ExpectNoLeak(subject, *allocator);
      if (!failures_.failed() && !status.ok())
        failures_.Add(sample, Annotate(status, "on refusing"));
      return absl::OkStatus();
    }
    if (result.ok()) {
      status = Compare(*result, subject.specimen);
      if (absl::IsNotFound(status) && !options_.read_result) {
        return FailedPrecondition(status.message(), ". Or set read_result in the options.");
      }
      if (subject.uses_specimen && subject.specimen.on_host() && !subject.specimen.Intact()) {
        status = InvalidArgument("it wrote its source");
      }
    }
    if (status.ok()) trials_.push_back(trial);
    (plain ? values_ : layouts_)
        .Add(sample, status.ok() ? absl::StatusOr<bool>(plain || subject.uses_specimen) : status);
    return absl::OkStatus();
  }

  // ---- The other properties ----

  // Whether a write to the source shows in the result, if that can be told.
  absl::StatusOr<std::optional<bool>> SeesWrites(Sample sample, const Subject& subject,
                                                 const AnyTensor& result) const {
    if (!subject.uses_specimen || !subject.specimen.on_host()) return std::nullopt;
    ++sample.seed;
    GW_ASSIGN_OR_RETURN(const Specimen other, Specimen::Create(runtime_, sample, HostAllocator()));
    GW_RETURN_IF_ERROR(runtime_.Synchronize());
    subject.specimen.Overwrite(other);
    const bool as_before = Compare(result, subject.specimen).ok();
    if (as_before && Compare(result, other).ok()) return std::nullopt;
    return !as_before;
  }

  absl::StatusOr<bool> CheckSharing(const Trial& trial) const {
    GW_ASSIGN_OR_RETURN(const Subject subject, Make(trial.sample));
    if (subject.specimen.values().num_elements() == 0) return false;
    GW_ASSIGN_OR_RETURN(const Ref<WatchedAllocator> allocator, Watch(trial.to));
    GW_ASSIGN_OR_RETURN(const AnyTensor first, Call(*subject.source, trial.to, allocator));
    GW_ASSIGN_OR_RETURN(const AnyTensor second, Call(*subject.source, trial.to, allocator));
    GW_ASSIGN_OR_RETURN(std::optional<bool> shared, SeesWrites(trial.sample, subject, first));
    if (const void* address = AddressOf(first)) {
      const bool same = address == AddressOf(second);
      if (same && shared == false && !shares_) {
        return InvalidArgument("two of its results have the same memory");
      }
      shared = shared.value_or(same);
    }
    if (!shared) return false;
    if (*shared != shares_) {
      return InvalidArgument(shares_
                                 ? "it is registered as kShare, but its result is a copy"
                                 : "it is registered as a copy, but shares its source's memory");
    }
    if (shares_ && subject.uses_specimen && trial.sample.arrangement == Arrangement::kReadOnly) {
      const absl::StatusOr<DenseTensor> view = ViewOf(first);
      if (view.ok() && !view->read_only()) return InvalidArgument("its result is writable");
    }
    return true;
  }

  absl::StatusOr<bool> CheckLifetimes(const Trial& trial) const {
    GW_ASSIGN_OR_RETURN(Subject subject, Make(trial.sample));
    GW_ASSIGN_OR_RETURN(const Ref<WatchedAllocator> allocator, Watch(trial.to));
    {
      GW_ASSIGN_OR_RETURN(const AnyTensor result, Call(*subject.source, trial.to, allocator));
      subject.source.reset();
      GW_RETURN_IF_ERROR(runtime_.Synchronize());
      GW_RETURN_IF_ERROR(
          Annotate(Compare(result, subject.specimen),
                   "its result does not keep its memory alive. With the source gone"));
    }
    GW_RETURN_IF_ERROR(ExpectNoLeak(subject, *allocator));
    return subject.uses_specimen || !shares_;
  }

  absl::StatusOr<bool> CheckFailures(const Trial& trial) const {
    for (int nth = 0;; ++nth) {
      GW_ASSIGN_OR_RETURN(Subject subject, Make(trial.sample));
      GW_ASSIGN_OR_RETURN(const Ref<WatchedAllocator> allocator, Watch(trial.to, nth));
      absl::Status status;
      if (const auto result = Call(*subject.source, trial.to, allocator); result.ok()) {
        status = Compare(*result, subject.specimen);
      }
      if (allocator->calls() <= nth) return nth != 0;
      if (status.ok()) status = ExpectNoLeak(subject, *allocator);
      GW_RETURN_IF_ERROR(Annotate(status, "when allocation ", nth + 1, " fails"));
    }
  }

  // The results are read afterwards, so that make_source and read_result stay on one thread.
  absl::StatusOr<bool> CheckThreads(Trial trial) const {
    constexpr size_t kThreads = 4;
    constexpr size_t kRounds = 8;
    if (Layout::Compact(trial.sample.shape)->num_elements() == 0) return false;
    GW_ASSIGN_OR_RETURN(const Ref<WatchedAllocator> allocator, Watch(trial.to));
    std::vector<Subject> subjects;
    for (size_t i = 0; i < kThreads; ++i, ++trial.sample.seed) {
      GW_ASSIGN_OR_RETURN(Subject subject, Make(trial.sample));
      subjects.push_back(std::move(subject));
    }
    // Each thread goes round all the sources, from its own start.
    const auto subject_of = [&](size_t call) -> const Subject& {
      return subjects[(call / kRounds + call) % kThreads];
    };
    std::array<absl::StatusOr<AnyTensor>, kThreads * kRounds> results;
    {
      std::latch start(1);
      std::array<std::jthread, kThreads> threads;
      const std::shared_ptr<void> go(nullptr, [&](void*) { start.count_down(); });
      for (size_t i = 0; i < kThreads; ++i) {
        threads[i] = std::jthread([&, i] {
          start.wait();
          for (size_t call = i * kRounds; call < (i + 1) * kRounds; ++call) {
            results[call] = Call(*subject_of(call).source, trial.to, allocator);
          }
        });
      }
    }
    for (size_t call = 0; call < results.size(); ++call) {
      GW_RETURN_IF_ERROR(results[call].status());
      GW_RETURN_IF_ERROR(Compare(*results[call], subject_of(call).specimen));
    }
    return true;
  }

  Runtime& runtime_;
  const Environment& environment_;
  const Edge& edge_;
  const ConversionCheckOptions& options_;
  const bool shares_;

  std::vector<Trial> trials_;  // those that gave the right values
  std::vector<Trial> focus_;   // the few of them that the other properties are tried on
  absl::Status unmade_ = absl::NotFoundError("the two types have no dense dtype in common");
  absl::Status refusal_;
  Tally values_;
  Tally layouts_;
  Tally sharing_;
  Tally lifetimes_;
  Tally failures_;
  Tally threads_;
};

}  // namespace
}  // namespace internal

bool ConversionCheck::failed() const {
  return std::ranges::count(properties, Outcome::kFailed, &Property::outcome) != 0;
}

std::string ConversionCheck::ToString() const {
  constexpr const char* kWords[] = {"ok", "FAILED", "not run"};
  std::string text;
  for (const auto& [name, outcome, detail] : properties) {
    absl::StrAppendFormat(&text, "%-8s %-10s %s\n", kWords[static_cast<size_t>(outcome)], name,
                          detail);
  }
  return text;
}

[[gnu::cold]] absl::StatusOr<ConversionCheck> CheckConversion(
    Runtime& runtime, std::string_view name, const ConversionCheckOptions& options) {
  const auto check = [&]() -> absl::StatusOr<ConversionCheck> {
    if (!(options.tolerance >= 0))
      return internal::InvalidArgument("the tolerance must be 0 or more");
    const internal::Edge* edge = nullptr;
    GW_RETURN_IF_ERROR(runtime.registry().router().Edit([&](const internal::Graph& graph) {
      const auto& edges = graph.edges_by_name();
      if (edges.contains(name)) edge = edges.at(name);
      if (edge != nullptr) return absl::OkStatus();
      const auto name_of = [](std::string* text, const auto& entry) { *text += entry.first; };
      return absl::NotFoundError(absl::StrCat("there is none. The conversions are: ",
                                              absl::StrJoin(edges, ", ", name_of)));
    }));
    return internal::ConversionChecker(runtime, *edge, options).Run();
  };
  auto result = internal::Guarded<absl::StatusOr<ConversionCheck>>(check);
  if (!result.ok()) return internal::Annotate(result.status(), "cannot check conversion ", name);
  return result;
}

}  // namespace gangway
