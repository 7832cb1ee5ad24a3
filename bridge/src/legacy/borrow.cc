// Lets a framework's users have a legacy value, and keeps track of what they can then write.
#include "legacy_value.h"
#include "lender.h"

namespace gangway::internal {
namespace {

// Whether an immutable value, other than a cached conversion, is made of the writable buffer's
// bytes.
bool IsHeld(const Buffer& buffer) {
  if (buffer.read_only() || buffer.size() == 0 || !buffer.allocation()->frozen()) return false;
  buffer.state().conversion_holders.DropAll();
  return buffer.allocation()->frozen();
}

absl::Status CannotBorrowHeld() {
  return FailedPrecondition(
      "an immutable runtime still holds this tensor's bytes, and it cannot be shared "
      "copy-on-write. Drop that runtime's value first, or borrow a copy.");
}

}  // namespace

[[gnu::noinline]] absl::StatusOr<gw_handle*> LegacyValue::CopyOnWriteHandle() {
  if (lazy() || !plugin_->requirements().respects_read_only) return CannotBorrowHeld();
  GW_ASSIGN_OR_RETURN(const DenseTensor frozen,
                      DenseTensor::Create(BufferState::Frozen(allocation_), dtype(),
                                          memory()->layout(), memory()->byte_offset()));
  GW_ASSIGN_OR_RETURN(gw_handle * handle, plugin_->Wrap(frozen, device()));
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> wrapper, Take(plugin_, handle));
  const std::lock_guard lock(mutex_);
  if (!copy_on_write_) copy_on_write_ = std::move(wrapper);
  return copy_on_write_->handle();
}

[[gnu::noinline]] absl::Status LegacyValue::OrderBorrower(gw_handle* lent,
                                                          const CallOptions& options) {
  Devices& devices = *plugin_->host().devices;
  GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, devices.StreamOf(device(), options));
  Allocation& memory = *tracker()->allocation();
  const Access access = tracker()->read_only() ? Access::kRead : Access::kWrite;
  if (options.intercepted && (intercepted_ || memory.kept_in_order_of(*stream))) {
    if (access == Access::kRead) GW_RETURN_IF_ERROR(NoteBorrow(lent));
    return stream->Run([&]() -> absl::Status {
      GW_ASSIGN_OR_RETURN(const Events conflicts, memory.Conflicts(access, stream.get()));
      for (const Ref<Event>& conflict : conflicts) GW_RETURN_IF_ERROR(stream->WaitFor(*conflict));
      return absl::OkStatus();
    });
  }
  const auto follow = [&] {
    GW_RETURN_IF_ERROR(plugin_->Call(&gw_plugin::follow, ToDLDevice(device()), stream->native()));
    return NoteBorrow(lent);
  };
  GW_RETURN_IF_ERROR(stream->Submit({{tracker(), access}}, follow).status());
  memory.MarkBorrowed();
  plugin_->lender().FollowUsers(memory, device(), access);
  devices.gpu()->FenceReturned(device());
  return absl::OkStatus();
}

[[gnu::noinline]] void LegacyValue::Expose() {
  const Ref<Buffer>& buffer = memory()->buffer();
  plugin_->host().exposed->Add(buffer);
  if (buffer->read_only()) return;
  if (device().is_gpu() && plugin_->takes_stream())
    plugin_->lender().FollowUsers(*buffer->allocation(), device(), Access::kWrite);
  if (WriteCounters::Reference counter = write_counter()) {
    const auto [begin, end] = OffsetsOf(*memory());
    buffer->state().write_counters.Add(std::move(counter), plugin_->table().count_writes, begin,
                                       end);
  }
}

[[gnu::noinline]] absl::Status LegacyValue::ExposeParts() {
  GW_ASSIGN_OR_RETURN(const auto parts, Parts());
  exposed_parts_ = std::make_shared<std::vector<Ref<Buffer>>>();
  for (const Ref<LegacyValue>& part : parts) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindMemory());
    plugin_->host().exposed->AddPart(exposed_parts_->emplace_back(memory->buffer()), own_order_);
  }
  return absl::OkStatus();
}

WriteCounters::Reference LegacyValue::write_counter() const {
  if (plugin_->table().write_counter == nullptr) return {nullptr, nullptr};
  const gw_owner counter = plugin_->table().write_counter(plugin_->legacy(), handle_);
  return {counter.context, counter.drop};
}

absl::Status LegacyValue::NoteWrite(const gw_thread_state* thread_state) const {
  if (!user_held() || plugin_->table().note_write == nullptr) return absl::OkStatus();
  return plugin_->Call(&gw_plugin::note_write, handle_, thread_state);
}

absl::Status LegacyValue::NoteBorrow(gw_handle* lent) const {
  if (plugin_->table().note_borrow == nullptr) return absl::OkStatus();
  return plugin_->Call(&gw_plugin::note_borrow, lent);
}

absl::StatusOr<void*> LegacyValue::Borrow(const CallOptions& options) {
  if (left_behind() && !user_held()) {
    return FailedPrecondition(
        "an op has moved this tensor to other memory. Get it again with Runtime::Get.");
  }
  gw_handle* lent = handle_;
  bool exposes = false;
  // The framework's users can reach a user-held value already.
  if (!plugin_->immutable() && IsDense(dtype()) && (memory() != nullptr || !user_held())) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, FindMemory());
    if (!user_held() && IsHeld(*memory->buffer())) {
      GW_ASSIGN_OR_RETURN(lent, CopyOnWriteHandle());
    } else {
      exposes = true;
    }
  } else if (!user_held()) {
    GW_ASSIGN_OR_RETURN(const auto parts, Parts());
    for (const Ref<LegacyValue>& part : parts) {
      GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindMemory());
      if (IsHeld(*memory->buffer())) return CannotBorrowHeld();
    }
  }
  if (!plugin_->immutable() && lent == handle_) MarkUserHeld();
  const bool on_stream = device().is_gpu() && plugin_->takes_stream();
  GW_RETURN_IF_ERROR(on_stream ? OrderBorrower(lent, options) : NoteBorrow(lent));
  if (exposes && options.intercepted) {
    memory()->buffer()->allocation()->set_exposed(true);
    memory()->buffer()->state().conversion_holders.DropAll();
  } else if (exposes) {
    Expose();
  }
  return lent;
}

}  // namespace gangway::internal
