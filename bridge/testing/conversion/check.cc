// Chooses CheckConversion's samples, checks their values and layouts, and sums up every property.
#include "gangway/conversion_check.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "properties.h"

namespace gangway {
namespace testing {
namespace {

// One property's findings. It keeps the first failure.
class Tally {
 public:
  explicit Tally(const char* name) : name_(name) {}

  bool failed() const { return !failure_.ok(); }
  bool Counted(Arrangement arrangement) const { return counted_.contains(arrangement); }

  // False means that the sample could not show the property either way.
  void Add(const Sample& sample, const absl::StatusOr<bool>& passed) {
    failure_.Update(Annotate(passed.status(), sample.Describe()));
    if (!passed.value_or(false)) return;
    ++passes_;
    counted_.insert(sample.arrangement);
  }

  // Names those of the arrangements that no sample has passed with.
  std::string NoteMissing(absl::Span<const Arrangement> wanted) const {
    std::vector<std::string_view> names;
    for (const Arrangement arrangement : wanted) {
      if (!Counted(arrangement)) names.push_back(Describe(arrangement));
    }
    return names.empty() ? "" : internal::Cat("; not checked: ", internal::Join(names, ", "));
  }

  ConversionCheck::Property Sum(std::string_view why_not, std::string_view note = "") const {
    if (failed() || passes_ == 0) return Unproven(why_not);
    return {name_, ConversionCheck::Outcome::kPassed,
            internal::Cat(passes_, passes_ == 1 ? " sample" : " samples", note)};
  }

  // The sum, if the samples that passed do not add up to the property.
  ConversionCheck::Property Unproven(std::string_view why_not) const {
    using enum ConversionCheck::Outcome;
    return {name_, failed() ? kFailed : kNotRun,
            std::string(failed() ? internal::MessageOf(failure_) : why_not)};
  }

 private:
  const char* name_;
  int passes_ = 0;
  std::set<Arrangement> counted_;
  absl::Status failure_;
};

class ConversionChecker {
 public:
  ConversionChecker(Runtime& runtime, const ConversionProbe& probe,
                    const ConversionCheckOptions& options)
      : rig_(runtime, probe, options) {}

  absl::StatusOr<ConversionCheck> Run() {
    GW_RETURN_IF_ERROR(Survey());
    const bool took_none = trials_.empty() && !values_.failed();
    if (took_none && refusal_.ok()) {
      return FailedPrecondition("no sample reached it: ", unmade_.message(),
                                ". Set make_source, dtypes, shapes or allocator in the options.");
    }
    if (took_none) {
      return FailedPrecondition("it refused every sample, such as ", refusal_.message(),
                                ". Set dtypes or shapes in the options.");
    }
    for (const Trial& trial : focus_) {
      const Sample& sample = trial.sample;
      if (!sharing_.failed()) sharing_.Add(sample, CheckSharing(rig_, trial));
      if (!lifetimes_.failed()) lifetimes_.Add(sample, CheckLifetimes(rig_, trial));
      // These two would only repeat what has gone wrong already.
      if (lifetimes_.failed()) continue;
      if (!failures_.failed()) failures_.Add(sample, CheckFailures(rig_, trial));
      if (sample.arrangement == Arrangement::kCompact) {
        threads_.Add(sample, CheckThreads(rig_, trial));
      }
    }
    return Sum();
  }

 private:
  using Subject = ConversionRig::Subject;

  // ---- Choosing samples ----

  std::vector<DType> DTypes() const {
    std::vector<DType> dtypes = rig_.options.dtypes;
    if (dtypes.empty()) std::ranges::copy(AllDTypes(), std::back_inserter(dtypes));
    for (const internal::TypeNode* type : {rig_.edge.from, rig_.edge.to}) {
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
    std::vector<std::vector<int64_t>> shapes = rig_.options.shapes;
    if (shapes.empty()) shapes = SampleShapes();
    for (const Dims shape : shapes) GW_RETURN_IF_ERROR(Layout::Compact(shape).status());
    // The first of each kind that the source's type lives on.
    std::vector<Device> devices = rig_.runtime.ListDevices();
    std::erase_if(devices, [&](Device each) {
      return each.ordinal() != 0 || !rig_.probe.ComesFrom(each) ||
             (!each.is_host() && (rig_.options.make_source || rig_.options.allocator));
    });
    if (devices.empty()) devices.push_back(Device::Cpu());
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

  // ---- Values and layouts ----

  // Converts the sample to each device that the planner might, and notes the trials that pass.
  absl::Status Try(const Sample& sample) {
    bool reached = false;
    for (const Device to : rig_.runtime.ListDevices()) {
      if (!rig_.probe.GoesTo(to)) continue;
      absl::StatusOr<Subject> subject = rig_.Make(sample);
      if (!subject.ok()) {
        if (absl::IsNotFound(unmade_)) unmade_ = InvalidArgument(subject.status().message());
        NoteLost(sample, internal::Cat("no source could be made of one (",
                                       subject.status().message(), "). ", IntactRemedy()));
        return absl::OkStatus();
      }
      if (!rig_.probe.Takes(*subject->source, to)) continue;
      reached = true;
      GW_RETURN_IF_ERROR(TryOn({sample, to}, *subject));
    }
    if (reached) return absl::OkStatus();
    if (absl::IsNotFound(unmade_)) {
      unmade_ = InvalidArgument("the planner would not give it ", sample.Describe());
    }
    NoteLost(sample, internal::Cat("the requirements of ", rig_.edge.to->name,
                                   " rule them out, so it needs none"));
    return absl::OkStatus();
  }

  absl::Status TryOn(Trial trial, Subject& subject) {
    const Sample& sample = trial.sample;
    const bool compact = sample.arrangement == Arrangement::kCompact;
    GW_ASSIGN_OR_RETURN(const auto allocator, rig_.Watch(trial.to));
    const absl::StatusOr<AnyTensor> result = rig_.Call(*subject.source, trial.to, allocator);
    absl::Status status = result.status();
    if ((compact && (absl::IsInvalidArgument(status) || absl::IsUnimplemented(status))) ||
        (rig_.shares() && ReasonForDeclining(status))) {
      refusal_.Update(Annotate(status, sample.Describe()));
      if (failures_.failed()) return absl::OkStatus();
      status = rig_.ExpectNoLeak(subject, *allocator);
      if (!status.ok()) failures_.Add(sample, Annotate(status, "on refusing"));
      return absl::OkStatus();
    }
    if (result.ok()) {
      status = rig_.Compare(*result, subject.specimen);
      if (absl::IsNotFound(status) && !rig_.options.read_result) {
        return FailedPrecondition(status.message(), ". Or set read_result in the options.");
      }
      if (subject.holds_specimen && subject.specimen.on_host() && !subject.specimen.Intact()) {
        status = InvalidArgument("it wrote its source");
      }
    }
    if (status.ok()) status = Examine(trial, subject, allocator);
    if (status.ok()) trials_.push_back(trial);
    if (!trial.intact) NoteLost(sample, WhyCopied());
    const bool counts = trial.telling && (compact || trial.intact);
    (compact ? values_ : layouts_).Add(sample, status.ok() ? absl::StatusOr<bool>(counts) : status);
    return absl::OkStatus();
  }

  // Finds out what a trial with right values was worth. Where the source's bytes cannot be seen, it
  // also looks for a write to them.
  absl::Status Examine(Trial& trial, const Subject& subject,
                       const Ref<WatchedAllocator>& allocator) const {
    const Specimen& specimen = subject.specimen;
    const auto convert_again = [&](const Specimen& expected) -> absl::Status {
      GW_ASSIGN_OR_RETURN(const AnyTensor again, rig_.Call(*subject.source, trial.to, allocator));
      return rig_.Compare(again, expected);
    };
    GW_ASSIGN_OR_RETURN(const Specimen other, rig_.MakeOther(trial.sample));
    trial.telling =
        !CompareElements(other.values(), specimen.values(), rig_.options.tolerance).ok();
    trial.intact = subject.holds_specimen;
    if (trial.intact && specimen.on_host() && subject.source->box().memory() == nullptr) {
      // The function reads the sample's own memory only if its result follows a change there.
      GW_RETURN_IF_ERROR(rig_.runtime.Synchronize());
      specimen.Overwrite(other);
      trial.intact = convert_again(other).ok();
      GW_RETURN_IF_ERROR(rig_.runtime.Synchronize());
      specimen.Overwrite(specimen);
    }
    if (trial.intact && specimen.on_host()) return absl::OkStatus();
    return Annotate(convert_again(specimen), "it may have written its source. On a second call");
  }

  // ---- Summing up ----

  // Keeps the first reason why a strided sample did not reach the function as it was.
  void NoteLost(const Sample& sample, std::string why) {
    if (lost_strides_.empty() &&
        std::ranges::count(kStridedArrangements, sample.arrangement) != 0) {
      lost_strides_ = std::move(why);
    }
  }

  std::string IntactRemedy() const {
    return internal::Cat(rig_.options.make_source ? "Have make_source" : "Set make_source to",
                         " use a sample's own memory, if ", rig_.edge.from->name, " can hold it");
  }

  std::string WhyCopied() const {
    return internal::Cat(rig_.options.make_source ? "make_source" : "the route to its source",
                         " copies them. ", IntactRemedy());
  }

  ConversionCheck::Property SumLayouts() const {
    const auto counted = [&](Arrangement arrangement) { return layouts_.Counted(arrangement); };
    if (std::ranges::any_of(kStridedArrangements, counted)) {
      return layouts_.Sum("", layouts_.NoteMissing(kOddArrangements));
    }
    if (values_.failed()) return layouts_.Unproven("its values are wrong");
    if (!values_.Counted(Arrangement::kCompact)) return layouts_.Unproven(kNoneTelling);
    return layouts_.Unproven(internal::Cat(
        "no strided sample reached it: ",
        lost_strides_.empty() ? "those that it took have no strides. Set shapes with several "
                                "elements, and dtypes of whole bytes"
                              : lost_strides_));
  }

  ConversionCheck Sum() const {
    std::string blocked;  // what kept all of the last four properties from being tried
    if (std::ranges::none_of(focus_, &Trial::telling)) {
      blocked = "it took no sample with several elements. Set shapes in the options";
      if (!values_.Counted(Arrangement::kCompact)) blocked = kNoneTelling;
      if (values_.failed()) blocked = "its values are wrong";
    }
    const auto unless_blocked = [&](const std::string& why_not) {
      return blocked.empty() ? why_not : blocked;
    };
    const auto unless_unsafe = [&](const char* why_not) {
      return unless_blocked(lifetimes_.failed() ? "its lifetimes are wrong" : why_not);
    };
    const std::string copied = "no sample's own memory reached it: " + WhyCopied();
    const std::string unseen = std::ranges::none_of(focus_, &Trial::intact)
                                   ? copied
                                   : "its result's memory cannot be seen. Register a kShare "
                                     "conversion from that type to a dense one";
    const std::string refused =
        refusal_.ok() ? "" : internal::Cat("; it refused others, such as ", refusal_.message());
    return ConversionCheck{{
        values_.Sum(kNoneTelling, refused),
        SumLayouts(),
        sharing_.Sum(unless_blocked(unseen),
                     rig_.shares() ? sharing_.NoteMissing({Arrangement::kReadOnly}) : ""),
        lifetimes_.Sum(unless_blocked(copied)),
        failures_.Sum(unless_unsafe("it allocates nothing through its context")),
        threads_.Sum(unless_unsafe("no two calls overlapped. Run the check with a core to spare")),
    }};
  }

  static constexpr std::string_view kNoneTelling =
      "no sample could show a wrong element. Set shapes that are not empty, or a lower tolerance";

  const ConversionRig rig_;

  std::vector<Trial> trials_;  // those that gave the right values
  std::vector<Trial> focus_;   // the few of them that the other properties are tried on
  absl::Status unmade_ = absl::NotFoundError("the two types have no dense dtype in common");
  absl::Status refusal_;
  std::string lost_strides_;
  Tally values_{"values"};
  Tally layouts_{"layouts"};
  Tally sharing_{"sharing"};
  Tally lifetimes_{"lifetimes"};
  Tally failures_{"failures"};
  Tally threads_{"threads"};
};

}  // namespace
}  // namespace testing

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

absl::StatusOr<ConversionCheck> CheckConversion(Runtime& runtime, std::string_view name,
                                                const ConversionCheckOptions& options) {
  const auto check = [&]() -> absl::StatusOr<ConversionCheck> {
    if (!(options.tolerance >= 0))
      return internal::InvalidArgument("the tolerance must be 0 or more");
    GW_ASSIGN_OR_RETURN(const auto probe, ConversionProbe::Find(runtime.registry(), name));
    return testing::ConversionChecker(runtime, probe, options).Run();
  };
  auto result = internal::Guarded<absl::StatusOr<ConversionCheck>>(check);
  if (!result.ok()) return internal::Annotate(result.status(), "cannot check conversion ", name);
  return result;
}

}  // namespace gangway
