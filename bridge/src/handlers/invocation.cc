#include "invocation.h"

#include <algorithm>

#include "convert.h"
#include "eager.h"
#include "handler.h"

namespace gangway::internal {
namespace {

// The most that an op may read on the host, and still run on the thread that issues it.
constexpr size_t kSmallBytes = size_t{64} << 10;
// A quick op on no more than this is over before timing it would tell anything.
constexpr size_t kTinyBytes = 1024;
// More operands than this are looked up in a table.
constexpr size_t kMostToScan = 8;

void Prefer(Operand*& first, Operand& operand) {
  if (first == nullptr || (operand.written && !first->written)) first = &operand;
}

// Whether nothing but a write that Gangway sees can make a conversion of the tensor stale.
bool MayCache(const AnyTensor& tensor, bool copied) {
  const LegacyValue* legacy = AsLegacy(tensor);
  if (legacy != nullptr && legacy->user_held()) return false;
  if (const DenseTensor* memory = tensor.box().memory())
    return !(copied && memory->buffer()->allocation()->exposed());
  const auto is_exposed = [](const DenseTensor& part) {
    return part.buffer()->allocation()->exposed();
  };
  if (const auto buffers = tensor.box().buffers(); !buffers.empty())
    return !(copied && std::ranges::any_of(buffers, is_exposed));
  return tensor.dtype() == DType::kString &&
         (legacy != nullptr || tensor.type() == kTypeOf<StringHostTensor>);
}

bool HasMissedAWrite(const AnyTensor& tensor, const HandleState::Conversion& cached) {
  if (tensor.box().kind() != TensorBox::Kind::kOther) return false;
  const absl::Span<const DenseTensor> buffers = tensor.box().buffers();
  return buffers.size() > 1 && cached.generation != HandleState::GenerationOf(buffers);
}

}  // namespace

[[gnu::flatten, gnu::noinline]] absl::Status Invocation::Run(
    absl::Span<const Handler* const> handlers, Values& results) {
  for (size_t i = 0; i < call.args.size() + call.attrs.size(); ++i) {
    // An input's error already names the op that it came from.
    if (!Acquire(call.argument(i), i)) return failed_input_;
  }
  if (!all_on_host_ || call.options->device) [[unlikely]] {
    if (const absl::Status chosen = ChooseDevice(); !chosen.ok()) return Blame(chosen);
  }
  at_hand_ &= device.is_gpu() || operand_bytes_ <= kSmallBytes;
  const size_t kind = std::min<size_t>(device.kind_number(), handlers.size() - 1);
  absl::Status status = handlers[kind]->Run(*this, results);
  if (made_dense_) [[unlikely]] {
    status = RestoreWritten(std::move(status), results);
  }
  if (has_new_conversions_) KeepConversions(status.ok() && !deferred_);
  if (deferred_) return status;
  if (call.writes()) CountWrites();
  if (call.options->eager && !services.host.devices->only_host()) status.Update(HandBackOperands());
  if (!status.ok() && !is_inner_) [[unlikely]] {
    status = Blame(status);
  }
  return status;
}

[[gnu::noinline]] absl::Status Invocation::RunInstead(Call inner, Device on, const Handler& handler,
                                                      Values& results) {
  CallOptions options = *inner.options;
  options.device = on;
  inner.options = &options;
  inner.args_given_up = false;
  Invocation invocation(services, inner, job, Patience::kInTurn);
  invocation.is_inner_ = true;
  invocation.kernel_declined = kernel_declined;
  absl::Status status = invocation.Run({&handler}, results);
  kernel_declined = invocation.kernel_declined;
  fell_back = invocation.fell_back;
  counted = invocation.counted;
  legacy_ns = invocation.legacy_ns;
  own_ns = invocation.own_ns;
  writing_ |= !status.ok() && invocation.writing_;
  return status;
}

bool Invocation::Acquire(const Value& value, size_t argument) {
  const auto* handle = value.As<TensorHandle>();
  if (handle == nullptr) {
    all_on_host_ &= value.As<Device>() == nullptr;
    const auto* list = value.As<Value::List>();
    return list == nullptr || AcquireList(*list, argument);
  }
  if (job != nullptr) return AcquireInTurn(*handle, argument);
  services.user_memory.BeforeUse(*handle);
  Ref<TensorBox> box =
      handle->state().TryGet(call.Writes(argument) ? Access::kWrite : Access::kRead);
  if (!box || MayHaveChanged(*box)) [[unlikely]] {
    return AcquireInTurn(*handle, argument);
  }
  return AddOperand(handle->state(), argument, AnyTensor(std::move(box)));
}

[[gnu::flatten, gnu::noinline]] bool Invocation::AcquireList(const Value::List& list,
                                                             size_t argument) {
  return std::ranges::all_of(list, [&](const Value& item) { return Acquire(item, argument); });
}

[[gnu::noinline]] bool Invocation::AcquireInTurn(const TensorHandle& handle, size_t argument) {
  const Access access = call.Writes(argument) ? Access::kWrite : Access::kRead;
  deferred_ = job == nullptr && patience_ != Patience::kInTurn && !handle.state().Allows(access);
  if (deferred_) return false;
  absl::StatusOr<AnyTensor> value =
      ValueOf(handle, job != nullptr ? job->number() : HandleState::kNow);
  failed_input_ = value.status();
  return value.ok() && AddOperand(handle.state(), argument, *std::move(value));
}

bool Invocation::AddOperand(HandleState& handle, size_t argument, AnyTensor value) {
  constexpr size_t kHuge = size_t{1} << 40;  // so that the sum cannot overflow
  may_have_twins_ = may_have_twins_ || operands.size() >= kMostToScan ||
                    std::ranges::count(operands, &handle, &Operand::handle) != 0;
  TensorBox& box = value.box();
  Operand& operand =
      operands.emplace_back(handle, argument, std::move(value), call.Writes(argument));
  operand_bytes_ += std::min(box.size_bytes(), kHuge);
  const DenseTensor* memory = box.memory();
  all_on_host_ &= memory != nullptr
                      ? memory->buffer()->memory_kind() == MemoryKind::kPageable &&
                            !memory->buffer()->allocation()->on_device()
                      : AsLegacy(box) != nullptr && box.device().is_host() && IsDense(box.dtype());
  return !operand.written || PrepareToWrite(operand);
}

bool Invocation::PrepareToWrite(Operand& operand) {
  const AnyTensor& tensor = operand.tensor;
  if (const DenseTensor* memory = tensor.box().memory()) {
    // Making such memory safe to write can take a copy of all of it, or a wait for a device.
    const Allocation& allocation = *memory->buffer()->allocation();
    at_hand_ &= !allocation.frozen() && !(allocation.exposed() && tensor.device().is_gpu());
  } else if (!IsDense(tensor.dtype())) {
    // What an op does to an immutable runtime's strings and resources is not a write to memory.
    const LegacyValue* legacy = AsLegacy(tensor);
    operand.written =
        tensor.dtype() != DType::kString && (legacy == nullptr || !legacy->plugin().immutable());
  }
  deferred_ =
      job == nullptr && patience_ != Patience::kInTurn && services.user_memory.has_readers();
  return !deferred_;
}

[[gnu::noinline]] absl::Status Invocation::ChooseDevice() {
  const Operand* written = nullptr;
  const Operand* off_host = nullptr;
  for (const Operand& operand : operands) {
    if (written == nullptr && operand.written) written = &operand;
    if (off_host == nullptr && !operand.tensor.device().is_host()) off_host = &operand;
  }
  if (call.options->device) {
    device = *call.options->device;
  } else if (const Operand* leader = written != nullptr ? written : off_host) {
    device = leader->tensor.device();
  } else {
    for (size_t i = 0; i < call.args.size() + call.attrs.size() && device.is_host(); ++i) {
      if (const auto* named = call.argument(i).As<Device>()) device = *named;
    }
  }

  all_on_host_ &= device.is_host();
  for (const Operand& operand : operands) {
    const AnyTensor& tensor = operand.tensor;
    // Strings and opaque values may be of any size, and another type's conversion may be slow.
    const DenseTensor* memory = tensor.box().memory();
    at_hand_ &= tensor.device() == device &&
                (memory != nullptr
                     ? !device.is_host() || memory->buffer()->memory_kind() == MemoryKind::kPageable
                     : device.is_host() && IsDense(tensor.dtype()) && AsLegacy(tensor) != nullptr);
  }
  return services.host.devices->Check(device);
}

uint64_t Invocation::TimingWeight(const CostEstimate& cost, const BusyCounter& calls) const {
  const bool tiny = !operands.empty() && operand_bytes_ <= kTinyBytes && cost.quick();
  return tiny ? SampleWeight(calls) : 1;
}

Operand* Invocation::Find(const HandleState* handle) {
  if (may_have_twins_) [[unlikely]] {
    return FindAmongMany(handle);
  }
  for (Operand& operand : operands) {
    if (operand.handle == handle) return &operand;
  }
  return nullptr;
}

[[gnu::noinline]] Operand* Invocation::FindAmongMany(const HandleState* handle) {
  Operand* found = nullptr;
  if (operands.size() <= kMostToScan) {
    for (Operand& operand : operands) {
      if (operand.handle == handle) Prefer(found, operand);
    }
    return found;
  }
  if (!by_handle_) {
    by_handle_ = std::make_unique<decltype(by_handle_)::element_type>();
    for (Operand& operand : operands) Prefer((*by_handle_)[operand.handle], operand);
  }
  return by_handle_->lookup(handle);
}

Router::Request Invocation::Request(TensorType type, Device on) const {
  const CopyPolicy copy =
      services.AllowsCopies(*call.options) ? CopyPolicy::kIfNeeded : CopyPolicy::kNever;
  return {.to = type, .device = on, .copy = copy, .op = call.counters, .awaited = true};
}

[[gnu::noinline]] absl::StatusOr<Router::Converted> Invocation::Convert(
    AnyTensor tensor, Router::Request request) const {
  Router::Converted converted = {std::move(tensor), false};
  GW_RETURN_IF_ERROR(ConvertNow(services, converted, request, *call.options));
  return converted;
}

bool Invocation::Fits(const AnyTensor& tensor, TensorType type, Device on) const {
  if (tensor.type() != type || tensor.device() != on) return false;
  // Another runtime's instance of a plugin has the same type, but its handles are not ours.
  const LegacyValue* legacy = AsLegacy(tensor);
  return legacy == nullptr || legacy->plugin().host().ledger == services.host.ledger;
}

bool Invocation::Reuse(Operand& operand, TensorType type, Device on) {
  if (operand.converted && Fits(*operand.converted, type, on)) return true;
  if (Fits(operand.tensor, type, on)) {
    if (operand.converted) operand.DropConversion();
    return true;
  }
  const auto will_do = [&](const HandleState::Conversion& cached) {
    if (cached.for_users || !Fits(cached.tensor, type, on) ||
        !MayCache(operand.tensor, cached.copied) || HasMissedAWrite(operand.tensor, cached)) {
      return false;
    }
    if (cached.copied) return !operand.written && services.AllowsCopies(*call.options);
    const LegacyValue* legacy = operand.written ? AsLegacy(cached.tensor) : nullptr;
    return legacy == nullptr || !legacy->viewed();
  };
  std::optional<HandleState::Conversion> cached = operand.handle->FindConversion(will_do);
  if (cached) operand.Give(std::move(cached->tensor), cached->copied, Operand::Caching::kCached);
  return cached.has_value();
}

[[gnu::flatten, gnu::noinline]] absl::Status Invocation::Convert(Operand& operand,
                                                                 Router::Request& request) {
  if (const Operand& twin = TwinOf(operand);
      twin.converted && Fits(*twin.converted, request.to, *request.device)) {
    operand.Give(*twin.converted, twin.copied, twin.caching);
    return absl::OkStatus();
  }
  Router::Converted converted = {operand.tensor, false};
  request.for_one_op = true;
  GW_RETURN_IF_ERROR(ConvertNow(services, converted, request, *call.options));
  const bool last_use =
      call.args_given_up && operand.argument < call.args.size() && operand.handle->IsUnique();
  has_new_conversions_ |=
      !last_use || UserMemory::IsUsers(operand.tensor) || UserMemory::IsUsers(converted.tensor);
  operand.Give(std::move(converted.tensor), converted.copied,
               last_use ? Operand::Caching::kNever : Operand::Caching::kNew);
  return absl::OkStatus();
}

[[gnu::noinline]] absl::StatusOr<AnyTensor> Invocation::KeepCopy(Operand& operand,
                                                                 AnyTensor result) {
  if (operand.caching != Operand::Caching::kCached) {
    for (Operand& twin : operands) {
      if (twin.handle == operand.handle) twin.caching = Operand::Caching::kNever;
    }
    return result;
  }
  // Other ops may be reading a cached copy, and nothing would order a write to it after them.
  Router::Request request = Request(result.type(), result.device());
  request.copy = CopyPolicy::kAlways;
  GW_ASSIGN_OR_RETURN(Router::Converted copy, Convert(std::move(result), request));
  return std::move(copy.tensor);
}

[[gnu::noinline]] absl::Status Invocation::Rebind(Operand& operand,
                                                  absl::StatusOr<AnyTensor> tensor) {
  GW_ASSIGN_OR_RETURN(operand.tensor, std::move(tensor));
  if (job != nullptr) {
    job->Rebind(*operand.handle, operand.tensor);
  } else if (const std::optional<Task::Alias> alias = operand.handle->Set(operand.tensor)) {
    MergeOrders(*alias->claimed, *alias->actual);
  }
  return absl::OkStatus();
}

absl::Status Invocation::NoteWrite(const Operand& operand) const {
  const LegacyValue* legacy = AsLegacy(operand.tensor);
  if (legacy == nullptr) return absl::OkStatus();
  const bool own_op = call.legacy != nullptr && &call.legacy->plugin() == &legacy->plugin();
  return legacy->NoteWrite(own_op ? call.thread_state : nullptr);
}

[[gnu::flatten, gnu::noinline]] void Invocation::KeepConversions(bool succeeded) {
  for (const Operand& operand : operands) {
    if (!operand.converted) continue;
    const bool keeps = succeeded && operand.caching == Operand::Caching::kNew &&
                       MayCache(operand.tensor, operand.copied);
    const TensorBox& given = operand.converted->box();
    if (UserMemory::IsUsers(operand.tensor)) {
      // What still has that share, such as a view, must be ordered with the user's tensor.
      if (!operand.copied && given.memory() != nullptr &&
          (keeps || !(given.IsUnique() && given.memory()->buffer()->IsUnique()))) {
        services.user_memory.Tie(operand.tensor, *operand.converted);
      }
      if (keeps) {
        operand.handle->CacheConversion({*operand.converted, operand.copied},
                                        operand.tensor.box().buffers());
      }
    } else if (!operand.copied && UserMemory::IsUsers(*operand.converted)) {
      // It may keep an address. So it is not cached, and if a kernel has kept it the memory stays
      // put.
      if (!given.IsUnique()) services.user_memory.Tie(operand.tensor, *operand.converted);
    } else if (keeps) {
      operand.handle->CacheConversion({*operand.converted, operand.copied},
                                      operand.tensor.box().memory());
    }
  }
}

// In the conversions that a write has made stale, and in the other tensors of that memory which a
// framework's users hold. An operand's own framework has made the write, or been told of it.
void Invocation::CountWrites() const {
  for (const Operand& operand : operands) {
    for (const DenseTensor& target : operand.targets()) {
      BufferState& buffer = target.buffer()->state();
      buffer.conversion_holders.NoteWrite();
      if (!writing_ || buffer.write_counters.empty()) continue;
      const LegacyValue* legacy = AsLegacy(operand.tensor);
      const auto [begin, end] = OffsetsOf(target);
      buffer.write_counters.NoteWrite(
          begin, end,
          legacy != nullptr && legacy->user_held() ? legacy->write_counter().get() : nullptr);
    }
  }
}

[[gnu::noinline]] absl::Status Invocation::HandBackOperands() const {
  HandBack hand_back(Context(device));
  for (const Operand& operand : operands) GW_RETURN_IF_ERROR(hand_back.Add(operand.tensor));
  return hand_back.Finish();
}

[[gnu::cold, gnu::noinline]] absl::Status Invocation::Blame(const absl::Status& status) const {
  constexpr size_t kShown = 4;
  std::string text = Cat(call.name, "(");
  for (size_t i = 0; i < std::min(operands.size(), kShown); ++i) {
    text += Cat(i != 0 ? ", " : "", operands[i].tensor.Describe());
  }
  text += operands.size() > kShown ? ", ...)" : ")";
  return Annotate(status, IssuedAt(text, call.location));
}

bool RepeatsElements(const DenseTensor& tensor) {
  for (size_t dim = 0; dim < tensor.shape().size(); ++dim) {
    if (tensor.shape()[dim] > 1 && tensor.strides()[dim] == 0) return tensor.num_elements() != 0;
  }
  return false;
}

[[gnu::cold, gnu::noinline]] absl::Status DetachedView(const Operand& operand) {
  if (operand.given().device() != operand.tensor.device()) {
    return FailedPrecondition(
        "it would alias ", operand.tensor.Describe(), " from ", operand.given().device(),
        ", and a tensor never changes device. Convert it first, or use gangway/views.h.");
  }
  return FailedPrecondition("a view must alias its base, but ", operand.tensor.Describe(),
                            " has to be copied for ", operand.given().type().name(),
                            ". Make a compact copy first, or use gangway/views.h.");
}

}  // namespace gangway::internal
