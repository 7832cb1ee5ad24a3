// One reference to a legacy handle, with what is known of its memory.
//
// A value's home is that memory as a dense tensor. One that was made by wrapping has it from the
// start. A result gets it only when needed: when it is converted, when it aliases something, or
// when it is on a GPU stream that Gangway orders. Aliases share their home's buffer.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_VALUE_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_VALUE_H_

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "gangway/internal/spin_lock.h"
#include "gangway/legacy_tensor.h"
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
  static absl::StatusOr<Ref<LegacyValue>> Wrap(Plugin& plugin, const DenseTensor& tensor,
                                               const ConversionContext& context);
  // Takes a handle that Plugin::Wrap has made of `tensor`, even if it fails.
  static absl::StatusOr<Ref<LegacyValue>> TakeWrapper(PluginRef plugin, gw_handle* handle,
                                                      const DenseTensor& tensor, Device device);
  // Take, for a dense host tensor that aliases nothing. For any other it takes nothing, and gives
  // null.
  static Ref<LegacyValue> TryTakeFresh(PluginRef plugin, gw_handle* handle);
  ~LegacyValue() override;

  // Valid while this lives.
  const LegacyTensor& as_tensor() const { return as_tensor_; }
  Plugin& plugin() const { return *plugin_; }
  const PluginRef& plugin_ref() const { return plugin_; }
  gw_handle* handle() const { return handle_; }
  // For the holder of the last reference, after which it may only be described.
  void ReleaseHandle() {
    plugin_->table().release(plugin_->legacy(), std::exchange(handle_, nullptr));
  }
  // The size of strings is known only if Gangway copied them in.
  void set_string_bytes(size_t bytes) { Describe(dtype(), device(), shape(), bytes); }
  bool lazy() const { return (flags_ & GW_TENSOR_LAZY) != 0; }
  bool unaliased() const { return (flags_ & GW_TENSOR_UNALIASED) != 0; }
  bool requires_grad() const { return (flags_ & GW_TENSOR_REQUIRES_GRAD) != 0; }
  uintptr_t storage_id() const { return storage_id_; }
  const DenseTensor* memory() const override { return home(); }
  MemoryTraits traits() override;
  Storage* storage(Sequencer* sequencer) override;
  absl::StatusOr<Ref<TensorBox>> Changed() override;

  // Whether it is opaque, and may be made of dense tensors that can be written.
  bool has_parts() const { return dtype() == DType::kOpaque && plugin_->table().parts != nullptr; }
  // Those tensors, as they are now. They are volatile, so their homes are found among the exposed.
  absl::StatusOr<std::vector<Ref<LegacyValue>>> Parts() const;

  // Null until FindHome has succeeded.
  const DenseTensor* home() const {
    return has_home_.load(std::memory_order_acquire) ? &*home_ : nullptr;
  }
  // `alias` is a buffer that it may lie in. Waits for a hidden stream if NeedsWait().
  absl::StatusOr<const DenseTensor*> FindHome(const Ref<Buffer>& alias = nullptr);
  bool NeedsWait() const;
  // Gives it the DenseTensor that `parts` construct. If two threads race, the first one's stands.
  template <typename... Parts>
  void SetHome(Parts&&... parts) {
    const std::lock_guard lock(mutex_);
    if (!home_) PublishHome(home_.emplace(std::forward<Parts>(parts)...));
  }
  // After an op that may have reallocated the storage of `before`: moves its buffer to this value's
  // home, so that aliases follow. Someone outside Gangway may be left behind, which is an error if
  // the op has written elements for them to read.
  absl::Status Rehouse(const DenseTensor& before, Access elements);

  // Before it has a home: says that the framework reuses its memory only in the order of `stream`,
  // on which it is ready. Ignores a stream of another device. If `intercepted`, the framework's
  // user relies on that order themselves, and the driver is not asked where the memory is.
  void KeepInOrderOf(const Ref<Stream>& stream, bool intercepted);
  // Starts ordering a value that is on a GPU of a runtime that takes a stream. If its memory is
  // new to Gangway, `produced` is the work that fills it.
  absl::Status Track(const Ref<Event>& produced, const Ref<Buffer>& alias = nullptr);
  // What records the device work on a tracked value: its home's buffer, or a stand-in for it.
  const Buffer* tracker() const {
    return home() != nullptr ? home()->buffer().get() : stand_in_.get();
  }

  // A new value for the same handle, which reads its shape and memory afresh.
  absl::StatusOr<Ref<LegacyValue>> Reinspect() const;
  // From now on the handle may change behind this value's back.
  void MarkVolatile() { volatile_.store(true, std::memory_order_release); }
  bool is_volatile() const { return volatile_.load(std::memory_order_acquire); }
  // Whether its home has moved to other memory, which the handle knows nothing of.
  bool left_behind() const {
    return home() != nullptr && home()->buffer()->allocation() != allocation_;
  }

  // Notes that the framework's users hold it, and so its home. If it is `intercepted`, the
  // framework's own rules take care of their streams and its count of writes.
  void Expose(bool intercepted = false);
  // The framework's count of the writes to it, or null.
  WriteCounters::Reference write_counter() const;
  // Lets the framework count a write that it will not make itself, or object to it.
  absl::Status NoteWrite(const gw_thread_state* thread_state) const;
  // See gw_plugin::note_borrow.
  absl::Status NoteBorrow(gw_handle* lent) const;

  absl::StatusOr<void*> Borrow(const CallOptions& options);

 private:
  static constexpr int32_t kInlineRank = 5;

  LegacyValue(PluginRef plugin, gw_handle* handle)
      : TensorBox(Kind::kLegacy, plugin->type()),
        plugin_(std::move(plugin)),
        handle_(handle),
        as_tensor_(Ref<LegacyValue>::Adopt(this)) {}

  absl::Status Inspect();
  // Orders an adopted opaque value with its parts, under whatever names they come in.
  absl::Status ExposeParts();
  // Where to keep a shape of that rank.
  absl::Span<int64_t> RoomFor(size_t rank);
  absl::Status ViewOnGpu(gw_memory& memory) const;
  absl::StatusOr<DenseTensor> View(const Ref<Buffer>& alias) const;
  void PublishHome(const DenseTensor& home);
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
  uintptr_t storage_id_ = 0;
  std::array<int64_t, kInlineRank> few_dims_;
  std::unique_ptr<int64_t[]> many_dims_;
  std::atomic<bool> volatile_{false};
  bool intercepted_ = false;

  // The memory that the handle refers to, once known. For a GPU wrapper in an immutable runtime
  // that is before it has a home, which must be a frozen buffer and is rarely wanted.
  Ref<Allocation> allocation_;
  std::optional<size_t> wrapped_offset_;
  Ref<Buffer> stand_in_;
  std::shared_ptr<std::vector<Ref<Buffer>>> exposed_parts_;  // which keeps them known
  Ref<Stream> stream_;                                       // see KeepInOrderOf

  SpinLock mutex_;
  std::atomic<bool> has_home_{false};
  std::optional<DenseTensor> home_;
  StorageSlot storage_;  // until it has a home
  Ref<LegacyValue> copy_on_write_;
};

// Members are destroyed last to first, so the plugin outlives its memory.
struct ViewOwner {
  PluginRef plugin;
  ForeignOwner memory;
};

// Null unless it is a LegacyTensor.
inline LegacyValue* AsLegacy(TensorBox& box) {
  return box.kind() == TensorBox::Kind::kLegacy ? static_cast<LegacyValue*>(&box) : nullptr;
}
inline LegacyValue* AsLegacy(const AnyTensor& tensor) { return AsLegacy(tensor.box()); }

// The error for an op that needs more room than memory has which cannot move.
absl::Status Outgrown(const DenseTensor& before, Dims shape);

// The tensor as it is now. That is `tensor` itself, unless it is a legacy value that is volatile or
// has been left behind.
absl::StatusOr<AnyTensor> Refresh(AnyTensor tensor);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_VALUE_H_
