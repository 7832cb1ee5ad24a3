#include "gangway/buffer.h"

#include "host_runtime/internal/base/status.h"
#include "host_runtime/internal/memory/buffer_state.h"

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

// For memory of an added device, which its allocator has given a handle to.
[[gnu::noinline]] absl::Status FindAddress(Allocation& allocation, bool foreign) {
  using internal::Mirror;
  const Allocator& allocator = allocation.allocator();
  if (allocator.info().kind == MemoryKind::kManaged) {
    GW_ASSIGN_OR_RETURN(void* address, internal::Guarded<absl::StatusOr<void*>>([&] {
                          return allocator.HostAddress(allocation.handle());
                        }));
    if (address == nullptr ||
        (!foreign && reinterpret_cast<uintptr_t>(address) % Allocator::kAlignment != 0)) {
      return InvalidArgument("the host's address of memory on ", allocator.info().device,
                             " is null, or off a ", Allocator::kAlignment, "-byte boundary");
    }
    allocation.SetAddress(address, nullptr);
    return absl::OkStatus();
  }
  GW_ASSIGN_OR_RETURN(Ref<Buffer> host, Buffer::Allocate(allocation.size()));
  auto mirror = std::make_unique<Mirror>(std::move(host), allocation.handle(), Mirror::Side::kHost);
  mirror->foreign = foreign;
  void* address = mirror->host->allocation()->data();
  allocation.SetAddress(address, std::move(mirror));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Ref<Buffer>> Buffer::Allocate(size_t size, Ref<Allocator> allocator,
                                             Stream* stream) {
  if (!allocator) return InvalidArgument("cannot allocate from a null allocator");
  const MemoryInfo info = allocator->info();
  if (info.device.is_host() ==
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
  if (info.device.is_added() && size != 0) [[unlikely]] {
    GW_RETURN_IF_ERROR(FindAddress(*allocation, source.foreign));
  }
  return MakeRef<internal::BufferState>(std::move(allocation), info.read_only);
}

Buffer::Buffer(Ref<Allocation> allocation, bool read_only)
    : allocation_(std::move(allocation)),
      device_(allocation_->allocator().info().device),
      read_only_(read_only) {}

Buffer::~Buffer() = default;

const void* Buffer::data() const { return allocation_->data(); }
void* Buffer::handle() const { return allocation_->handle(); }
size_t Buffer::size() const { return allocation_->size(); }
MemoryKind Buffer::memory_kind() const { return allocation_->allocator().info().kind; }

internal::BufferState& Buffer::state() const {
  return static_cast<internal::BufferState&>(const_cast<Buffer&>(*this));
}

void Buffer::RecordUse(Access access, Ref<Event> event) const {
  if (!event) return;
  if (access == Access::kWrite) state().conversion_holders.NoteWrite();
  allocation_->RecordUse(access, std::move(event));
}

namespace internal {

[[gnu::flatten]] BufferState::~BufferState() {
  for (auto& callback : on_destroy_) std::move(callback)();
}

[[gnu::noinline]] Ref<Buffer> BufferState::Frozen(Ref<Allocation> allocation) {
  auto buffer = MakeRef<BufferState>(allocation, /*read_only=*/true);
  buffer->freeze_ = Freeze(std::move(allocation));
  return buffer;
}

Ref<Buffer> BufferState::Mirroring(Ref<Buffer> host, Device device, Mirror::Side stale) {
  auto allocation = MakeRef<Allocation>(MakeRef<NoMemory>(MemoryInfo{device, MemoryKind::kDevice}),
                                        Allocation::Source{}, nullptr, host->size(), nullptr);
  void* address = host->allocation()->data();
  if (host->size() != 0)
    allocation->SetAddress(address, std::make_unique<Mirror>(std::move(host), nullptr, stale));
  return MakeRef<BufferState>(std::move(allocation), /*read_only=*/false);
}

void BufferState::MoveTo(Ref<Allocation> allocation) {
  allocation_ = std::move(allocation);
  conversion_holders.DropAll();
}

void BufferState::OnDestroy(absl::AnyInvocable<void() &&> callback) {
  on_destroy_.push_back(std::move(callback));
}

}  // namespace internal
}  // namespace gangway
