// One reference to a legacy handle, with what is known of its memory.
//
// A value that was made by wrapping a dense tensor knows its memory from the start. A result finds
// it only when needed: when it is converted, when it aliases something, or when it is on a GPU
// stream that Gangway orders. Aliases share one buffer.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_LEGACY_VALUE_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_LEGACY_VALUE_H_

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "gangway/legacy_tensor.h"
#include "host_runtime/internal/base/spin_lock.h"
#include "plugin.h"

namespace gangway::internal {

class LegacyValue final : public TensorBox {
 public:
  // Takes `handle`, even if it fails.
  static absl::StatusOr<Ref<LegacyValue>> Take(PluginRef plugin, gw_handle* handle);
  // Takes a handle of the embedder's, unless it fails.
  static absl::StatusOr<Ref<LegacyValue>> Adopt(Plugin& plugin, gw_handle* handle,
                                                const CallOptions& options);
  // Shares a tensor that meets the plugin's requirements, on the context's device.
  static absl::StatusOr<Ref<LegacyValue>> Wrap(PluginRef plugin, const DenseTensor& tensor,
                                               const ConversionContext& context);
  ~LegacyValue() override;

  // Valid while this lives.
  const LegacyTensor& as_tensor() const { return as_tensor_; }
  Plugin& plugin() const { return *plugin_; }
  gw_handle* handle() const { return handle_; }
  // For the holder of the last reference, after which it may only be described.
  void ReleaseHandle() {
    plugin_->table().release(plugin_->legacy(), std::exchange(handle_, nullptr));
  }
  // The size of strings is known only if Gangway copied them in.
  void set_string_bytes(size_t bytes) { Describe(dtype(), device(), shape(), bytes); }
  bool lazy() const { return (flags_ & GW_TENSOR_LAZY) != 0; }
  bool unaliased() const { return (flags_ & GW_TENSOR_UNALIASED) != 0; }
  bool strided() const { return (flags_ & GW_TENSOR_STRIDED) != 0; }
  // An op is intercepted below autograd, which has seen it already.
  bool requires_grad() const { return (flags_ & GW_TENSOR_REQUIRES_GRAD) != 0 && !intercepted_; }
  bool intercepted() const { return intercepted_; }
  // A wrapper has none until it has been asked for, which must come before anything changes it.
  absl::Status KnowStorageId() {
    return storage_id() == kNotAsked ? AskStorageId() : absl::OkStatus();
  }
  uintptr_t storage_id() const { return storage_id_.load(std::memory_order_relaxed); }
  MemoryTraits traits() override;
  absl::StatusOr<Ref<TensorBox>> Changed() override;

  // Whether it is opaque, and may be made of dense tensors that can be written.
  bool has_parts() const { return dtype() == DType::kOpaque && plugin_->table().parts != nullptr; }
  // Those tensors, as they are now. They are user-held, so their memory is found among the exposed.
  absl::StatusOr<std::vector<Ref<LegacyValue>>> Parts() const;

  // Sets memory(). `alias` is a buffer that it may lie in. Waits for a hidden stream if
  // NeedsWait().
  absl::StatusOr<const DenseTensor*> FindMemory(const Ref<Buffer>& alias = nullptr) {
    if (memory() == nullptr) GW_RETURN_IF_ERROR(LookForMemory(alias));
    return memory();
  }
  bool NeedsWait() const;
  // After an op that may have reallocated the storage of `before`: moves its buffer to this value's
  // memory, so that aliases follow. Someone outside Gangway may be left behind, which is an error
  // if the op has written elements for them to read.
  absl::Status FollowReallocation(const DenseTensor& before, Access elements);

  // Before it has found its memory: says that the framework reuses that only in the order of
  // `stream`, on which it is ready. Ignores a stream of another device.
  void KeepInOrderOf(const Ref<Stream>& stream) {
    if (stream && stream->device() == device()) stream_ = stream;
  }
  // Starts ordering a value that is on a GPU of a runtime that takes a stream. If its memory is
  // new to Gangway, `produced` is the work that fills it.
  absl::Status Track(const Ref<Event>& produced, const Ref<Buffer>& alias = nullptr);
  // What records the device work on a tracked value: its memory's buffer, or a stand-in for it.
  const Buffer* tracker() const {
    return memory() != nullptr ? memory()->buffer().get() : stand_in_.get();
  }

  // A new value for the same handle, which reads its shape and memory afresh.
  absl::StatusOr<Ref<LegacyValue>> Reinspect() const;
  // From now on the framework's user holds the handle, and may change it behind this value's back.
  void MarkUserHeld() { user_held_.store(true, std::memory_order_release); }
  bool user_held() const { return user_held_.load(std::memory_order_acquire); }
  // Says that another handle has its storage, and would be changed if an op reallocated that.
  void MarkViewed() { viewed_.store(true, std::memory_order_relaxed); }
  bool viewed() const { return viewed_.load(std::memory_order_relaxed); }
  // Whether its buffer has moved to another allocation, which the handle knows nothing of.
  bool left_behind() const {
    return memory() != nullptr && memory()->buffer()->allocation() != allocation_;
  }

  // Notes that the framework's users can write its memory.
  void Expose();
  // The framework's count of the writes to it, or null.
  WriteCounters::Reference write_counter() const;
  // Lets the framework count a write that it will not make itself, or object to it.
  absl::Status NoteWrite(const gw_thread_state* thread_state) const;
  // See gw_plugin::note_borrow.
  absl::Status NoteBorrow(gw_handle* lent) const;

  absl::StatusOr<void*> Borrow(const CallOptions& options);

 private:
  static constexpr int32_t kInlineRank = 5;
  static constexpr uintptr_t kNotAsked = UINTPTR_MAX;

  LegacyValue(PluginRef plugin, gw_handle* handle)
      : TensorBox(Kind::kLegacy, plugin->type()),
        plugin_(std::move(plugin)),
        handle_(handle),
        as_tensor_(Ref<LegacyValue>::Adopt(this)) {}

  AccessOrder* MakeOrder(Sequencer& sequencer) override;

  absl::Status AskStorageId();
  absl::Status LookForMemory(const Ref<Buffer>& alias);
  absl::Status Inspect();
  absl::Status InspectHighRank(gw_tensor_info& info);
  // If two threads race, the first one's stands.
  void SetMemory(DenseTensor&& dense);
  // Orders an adopted opaque value with its parts, under whatever names they come in.
  absl::Status ExposeParts();
  // Where to keep a shape of that rank.
  absl::Span<int64_t> RoomFor(size_t rank);
  absl::Status ViewOnGpu(gw_memory& memory) const;
  absl::StatusOr<DenseTensor> View(const Ref<Buffer>& alias) const;
  // The buffer for a view's allocation, which is `range`. Its elements lie in `span`.
  absl::StatusOr<Ref<Buffer>> BufferFor(AddressRange range, AddressRange span, bool read_only,
                                        const Ref<Buffer>& alias, ForeignOwner& pin) const;
  // A handle that the framework's users can have while an immutable value holds its bytes.
  absl::StatusOr<gw_handle*> CopyOnWriteHandle();
  // The device's side of Borrow, for the handle that is lent.
  absl::Status OrderBorrower(gw_handle* lent, const CallOptions& options);

  const PluginRef plugin_;
  gw_handle* handle_;
  union {
    LegacyTensor as_tensor_;  // never destroyed, since its reference is not counted
  };
  uint32_t flags_ = 0;
  std::atomic<uintptr_t> storage_id_{0};
  std::array<int64_t, kInlineRank> few_dims_;
  std::unique_ptr<int64_t[]> many_dims_;
  std::atomic<bool> user_held_{false};
  std::atomic<bool> viewed_{false};
  bool intercepted_ = false;  // see CallOptions

  // The memory that the handle refers to, once known. For a GPU wrapper in an immutable runtime
  // that is before it has memory(), which must be a frozen buffer and is rarely wanted.
  Ref<Allocation> allocation_;
  std::optional<size_t> wrapped_offset_;
  Ref<Buffer> stand_in_;
  std::shared_ptr<std::vector<Ref<Buffer>>> exposed_parts_;  // which keeps them known
  Ref<Stream> stream_;                                       // see KeepInOrderOf

  SpinLock mutex_;
  std::optional<DenseTensor> found_memory_;
  Ref<LegacyValue> copy_on_write_;
};

// Null unless it is a LegacyTensor.
inline LegacyValue* AsLegacy(TensorBox& box) {
  return box.kind() == TensorBox::Kind::kLegacy ? static_cast<LegacyValue*>(&box) : nullptr;
}
inline LegacyValue* AsLegacy(const AnyTensor& tensor) { return AsLegacy(tensor.box()); }

// The error for an op that needs more room than memory has which cannot move.
absl::Status Outgrown(const DenseTensor& before, Dims shape);

// The tensor as it is now. That is `tensor` itself, unless it is a legacy value that is user-held
// or has been left behind.
absl::StatusOr<AnyTensor> Refresh(AnyTensor tensor);
// False if Refresh has nothing to do.
inline bool MayHaveChanged(TensorBox& box) {
  const LegacyValue* value = AsLegacy(box);
  return value != nullptr &&
         ((value->user_held() && !value->intercepted()) || value->left_behind());
}

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_LEGACY_VALUE_H_
