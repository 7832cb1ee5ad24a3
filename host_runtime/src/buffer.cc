#include "gangway/buffer.h"

#include "gangway/internal/status.h"

namespace gangway {
namespace {

using internal::Allocation;
using internal::InvalidArgument;

// Says where an empty buffer is, in place of an allocator that need not be troubled.
class NoMemory final : public Allocator {
 public:
  explicit NoMemory(const MemoryInfo& info) : Allocator(info) {}
  absl::StatusOr<void*> Allocate(size_t /*size*/, Stream* /*stream*/) override { return nullptr; }
  void Deallocate(void* /*data*/, size_t /*size*/, Stream* /*stream*/) noexcept override {}
};

}  // namespace

absl::StatusOr<Ref<Buffer>> Buffer::Allocate(size_t size, Ref<Allocator> allocator,
                                             Stream* stream) {
  if (!allocator) return InvalidArgument("cannot allocate from a null allocator");
  const MemoryInfo info = allocator->info();
  if (info.device.is_gpu() !=
      (info.kind == MemoryKind::kDevice || info.kind == MemoryKind::kManaged)) {
    return InvalidArgument(Name(info.kind), " memory cannot be on ", info.device);
  }
  if (stream != nullptr && stream->device() != info.device) {
    return InvalidArgument("cannot allocate on ", info.device, " for a stream of ",
                           stream->device());
  }
  Allocation::Source source{};
  const auto allocate = [&]() -> absl::StatusOr<void*> {
    source.foreign = allocator->foreign();
    if (size == 0 && !source.foreign) {
      allocator = MakeRef<NoMemory>(info);
      stream = nullptr;
    }
    source.stream_ordered = allocator->stream_ordered();
    if (source.stream_ordered && stream == nullptr) {
      return InvalidArgument("the allocator for ", info.device,
                             " is stream-ordered. Pass a stream.");
    }
    return allocator->Allocate(size, stream);
  };
  GW_ASSIGN_OR_RETURN(void* data, internal::Guarded<absl::StatusOr<void*>>(allocate));
  auto allocation = MakeRef<Allocation>(std::move(allocator), source, data, size, stream);
  if (data == nullptr && size != 0)
    return InvalidArgument("got a null pointer for ", size, " bytes");
  return Ref<Buffer>::Adopt(new Buffer(std::move(allocation), info.read_only));
}

[[gnu::noinline]] Ref<Buffer> Buffer::Frozen(Ref<Allocation> allocation) {
  auto buffer = Ref<Buffer>::Adopt(new Buffer(allocation, /*read_only=*/true));
  buffer->freeze_ = internal::Freeze(std::move(allocation));
  return buffer;
}

Buffer::Buffer(Ref<Allocation> allocation, bool read_only)
    : allocation_(std::move(allocation)),
      device_(allocation_->allocator().info().device),
      read_only_(read_only) {}

Buffer::~Buffer() {
  for (auto& callback : on_destroy_) std::move(callback)();
}

void Buffer::RecordUse(Access access, Ref<Event> event) const {
  if (!event) return;
  if (access == Access::kWrite) form_holders_.DropAll();
  allocation_->RecordUse(access, std::move(event));
}

void Buffer::MoveTo(Ref<Allocation> allocation) {
  allocation_ = std::move(allocation);
  form_holders_.DropAll();
}

void Buffer::OnDestroy(internal::Trusted /*key*/, absl::AnyInvocable<void() &&> callback) {
  on_destroy_.push_back(std::move(callback));
}

}  // namespace gangway
