#include "gangway/variable.h"

#include <map>
#include <mutex>

#include "bridge/src/dispatch/core.h"
#include "bridge/src/handlers/convert.h"
#include "bridge/src/handlers/writes.h"

namespace gangway {
namespace internal {

struct VariableState {
  std::string Describe() const { return internal::Cat("a ", dtype, " variable on ", device); }

  const DType dtype;
  const Device device;
  // Reads claim it for reading and assigns for writing, which is what guards `value`.
  const Ref<AccessOrder> order = MakeRef<AccessOrder>(MakeRef<Sequencer>());
  std::optional<AnyTensor> value;

  // The assigns that have failed since the last good one, by task number. A cancelled one fails out
  // of turn, so these need a lock.
  std::mutex mutex;
  std::map<uint64_t, Ref<Failure>> failures;
};

namespace {

absl::StatusOr<AnyTensor> ReadVariable(VariableState& variable, uint64_t number,
                                       std::source_location location) {
  {
    const std::lock_guard lock(variable.mutex);
    const auto later = variable.failures.lower_bound(number);
    if (later != variable.failures.begin() && std::prev(later)->second->Concerns(number))
      return std::prev(later)->second->error();
  }
  if (!variable.value) {
    return FailedPrecondition(IssuedAt("Read", location), ": ", variable.Describe(),
                              " has no value yet. Assign one first.");
  }
  const DenseTensor* own = variable.value->box().memory();
  if (own == nullptr) return *variable.value;
  GW_ASSIGN_OR_RETURN(DenseTensor view,
                      DenseTensor::Create(BufferState::Frozen(own->buffer()->allocation()),
                                          own->dtype(), own->layout(), own->byte_offset()));
  return OnDevice(std::move(view), variable.device);
}

// Whether trying again would give the same error. Such an assign leaves the variable as it was.
bool IsRefusal(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) || absl::IsInvalidArgument(status) ||
         absl::IsNotFound(status) || absl::IsUnimplemented(status);
}

// Whether nothing else, in any runtime, can reach a dense tensor's bytes.
bool IsSoleOwner(const AnyTensor& tensor) {
  const Buffer& buffer = *tensor.box().memory()->buffer();
  return tensor.box().IsUnique() && buffer.IsUnique() && buffer.allocation()->IsUnique() &&
         !buffer.allocation()->exposed();
}

class Assignment {
 public:
  Assignment(Core& core, VariableState& variable, const CallOptions& options)
      : core_(core), variable_(variable), options_(options) {}

  absl::Status Run(AnyTensor value) {
    if (value.dtype() != variable_.dtype || value.dtype() == DType::kOpaque) {
      return InvalidArgument("cannot assign ", value.Describe(), " to ", variable_.Describe(), ". ",
                             value.dtype() == DType::kOpaque
                                 ? "It has no dense form, so keep it in its own runtime."
                                 : "Cast it first.");
    }
    if (value.device() != variable_.device) {
      return InvalidArgument("cannot assign ", value.Describe(), " to ", variable_.Describe(),
                             ": a variable never changes device. Convert the value first.");
    }
    if (value.dtype() == DType::kString) {  // immutable, so always safe to share
      GW_ASSIGN_OR_RETURN(
          value, ConvertTo(kTypeOf<StringHostTensor>, std::move(value), CopyPolicy::kIfNeeded));
      return Adopt(std::move(value));
    }
    if (value.box().memory() == nullptr && AsLegacy(value) == nullptr)
      return CopyCustom(std::move(value));
    GW_ASSIGN_OR_RETURN(
        value, ConvertTo(DenseTypeOn(variable_.device), std::move(value), CopyPolicy::kIfNeeded));
    return IsSoleOwner(value) ? Adopt(std::move(value)) : CopyDense(*value.box().memory());
  }

 private:
  absl::StatusOr<AnyTensor> ConvertTo(TensorType type, AnyTensor value, CopyPolicy copy) {
    const Router::Request request = {type, variable_.device,
                                     core_.AllowsCopies(options_) ? copy : CopyPolicy::kNever};
    GW_ASSIGN_OR_RETURN(auto converted,
                        Convert(core_, std::move(value), request, options_).Await());
    return std::move(converted.tensor);
  }

  absl::Status Adopt(AnyTensor value) {
    core_.rows.assign_adopt.RecordShare(value.size_bytes(), nullptr);
    variable_.value = std::move(value);
    return absl::OkStatus();
  }

  // Nothing is known of who shares another type's buffers, so the registry makes a copy.
  absl::Status CopyCustom(AnyTensor value) {
    const TensorType type = value.type();
    if (!core_.AllowsCopies(options_)) {
      return FailedPrecondition(variable_.Describe(), " cannot adopt a ", type.name(),
                                " tensor, because it cannot tell who shares its buffers (assign). "
                                "Allow a copy (CopyPolicy::kIfNeeded).");
    }
    GW_ASSIGN_OR_RETURN(variable_.value, ConvertTo(type, std::move(value), CopyPolicy::kAlways));
    core_.rows.assign_allocate.calls.Add();  // its conversions have counted the bytes
    return absl::OkStatus();
  }

  absl::Status CopyDense(const DenseTensor& value) {
    if (!core_.AllowsCopies(options_)) {
      return FailedPrecondition(
          variable_.Describe(),
          " cannot adopt a value that something else can reach (assign). Allow "
          "a copy (CopyPolicy::kIfNeeded) or move the last reference in.");
    }
    const ConversionContext context = core_.Context(options_, variable_.device);
    const DenseTensor* own = variable_.value ? variable_.value->box().memory() : nullptr;
    const bool reuse = own != nullptr && IsSoleOwner(*variable_.value) && !own->read_only() &&
                       own->buffer()->size() >= value.size_bytes();
    GW_ASSIGN_OR_RETURN(
        DenseTensor copy,
        reuse ? DenseTensor::Create(own->buffer(), value.dtype(), *Layout::Compact(value.shape()))
              : context.Allocate(value.dtype(), value.shape()));
    GW_RETURN_IF_ERROR(CopyInto(core_, context, value, copy));
    GW_ASSIGN_OR_RETURN(variable_.value, OnDevice(std::move(copy), variable_.device));
    (reuse ? core_.rows.assign_reuse : core_.rows.assign_allocate)
        .RecordCopy(CopyReason::kAssign, value.size_bytes(), nullptr);
    return absl::OkStatus();
  }

  Core& core_;
  VariableState& variable_;
  const CallOptions& options_;
};

}  // namespace
}  // namespace internal

Variable::Variable(DType dtype, Device device)
    : state_(std::make_shared<internal::VariableState>(dtype, device)) {}

DType Variable::dtype() const { return state_->dtype; }

Device Variable::device() const { return state_->device; }

TensorHandle Runtime::Read(const Variable& variable, Location location) {
  if (absl::Status own = core_->CheckProcess(); !own.ok()) return absl::StatusOr<AnyTensor>(own);
  const std::shared_ptr<internal::VariableState>& state = variable.state_;
  internal::Job::Spec spec = {
      .uses = {{state->order.get(), Access::kRead, /*is_tensor=*/false}},
      .body = [state, location](internal::Job& job) -> Async<Values> {
        GW_ASSIGN_OR_RETURN(AnyTensor value,
                            internal::ReadVariable(*state, job.number(), location));
        return Values{std::move(value)};
      },
      .describe = [location] { return internal::IssuedAt("Read", location); },
      .instant = true,
  };
  return internal::Job::Enqueue(core_->scheduler, std::move(spec))[0];
}

Results Runtime::Assign(const Variable& variable, TensorHandle value, const CallOptions& options,
                        Location location) {
  if (absl::Status own = core_->CheckProcess(); !own.ok())
    return {internal::Trusted(), std::move(own)};
  const std::shared_ptr<internal::VariableState>& state = variable.state_;
  core_->user_memory.BeforeUse(value);
  internal::Job::Spec spec = {.uses = {{state->order.get(), Access::kWrite, /*is_tensor=*/false}},
                              .has_effects = true};
  // Claiming the value as if to write it waits for its earlier readers to drop their references.
  spec.Add(core_->user_memory, value, Access::kWrite, /*is_tensor=*/false);
  spec.body = [&core = *core_, state, value = std::optional(std::move(value)), options,
               location](internal::Job& job) mutable -> Async<Values> {
    GW_ASSIGN_OR_RETURN(AnyTensor tensor, value->state().Get(job.number()));
    value.reset();
    GW_ASSIGN_OR_RETURN(tensor, internal::Refresh(std::move(tensor)));
    const absl::Status status = internal::Assignment(core, *state, options).Run(std::move(tensor));
    job.Spare(internal::IsRefusal(status));
    GW_RETURN_IF_ERROR(internal::Annotate(status, internal::IssuedAt("Assign", location)));
    const std::lock_guard lock(state->mutex);
    state->failures.erase(state->failures.begin(), state->failures.lower_bound(job.number()));
    return Values();
  };
  spec.on_failure = [state](const Ref<internal::Failure>& failure) {
    const std::lock_guard lock(state->mutex);
    state->failures.emplace(failure->number(), failure);
  };
  spec.describe = [location] { return internal::IssuedAt("Assign", location); };
  return internal::Job::Enqueue(core_->scheduler, std::move(spec));
}

}  // namespace gangway
