// Buffers and allocators: who frees what, how often, and after which device work.
#include "gangway/buffer.h"

#include <array>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "host_runtime/internal/memory/buffer_state.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

constexpr MemoryInfo kOnGpu = {Device::Gpu(0), MemoryKind::kDevice};

class LoggingAllocator final : public Allocator {
 public:
  explicit LoggingAllocator(const MemoryInfo& info = {}) : Allocator(info) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* /*stream*/) override {
    if (size == kThrows) throw std::runtime_error("a bad day");
    if (size > sizeof(memory_)) return absl::ResourceExhaustedError("too much");
    absl::StrAppend(&log, "+", size);
    return memory_;
  }
  void Deallocate(void* data, size_t size, Stream* /*stream*/) noexcept override {
    absl::StrAppend(&log, data == memory_ ? "-" : "?", size);
  }
  bool stream_ordered() const override { return info().device.is_gpu(); }

  static constexpr size_t kThrows = 13;
  std::string log;

 private:
  char memory_[64] = {};
};

// Its work never finishes by itself. It notes what it is asked to wait for.
class StillStream final : public Stream {
 public:
  StillStream() : Stream(kOnGpu.device) {}

  Ref<Event> Use(const Ref<Buffer>& buffer, Access access) {
    waits = 0;
    return Ok(Submit({{buffer.get(), access}}, absl::OkStatus));
  }
  void FinishDeferred() { std::exchange(deferred_, nullptr)(absl::OkStatus()); }

  void* native() const override { return nullptr; }
  absl::Status Synchronize() override { return absl::OkStatus(); }
  void WhenDone(Events events, absl::AnyInvocable<void(absl::Status) &&> callback) override {
    awaited = events.size();
    deferred_ = std::move(callback);
  }

  int waits = 0;       // of the last Use
  size_t awaited = 0;  // by the last WhenDone

 private:
  struct Mark final : Event {
    explicit Mark(Stream* stream) : Event(Ref<Stream>::Share(stream)) {}
    void* native() const override { return nullptr; }
    absl::StatusOr<bool> Query() const override { return false; }
    absl::Status Block() const override { return absl::OkStatus(); }
  };

  absl::StatusOr<Ref<Event>> RecordEvent() override { return MakeRef<Mark>(this); }
  absl::Status WaitForEvent(const Event& /*event*/) override {
    ++waits;
    return absl::OkStatus();
  }
  absl::Status RunInContext(absl::FunctionRef<absl::Status()> function) override {
    return function();
  }

  absl::AnyInvocable<void(absl::Status) &&> deferred_;
};

TEST_CASE("host memory is aligned for every legacy runtime") {
  std::vector<Ref<Buffer>> buffers;
  for (size_t size = 1; size < 1 << 20; size += size / 2 + 1) {
    const void* data = buffers.emplace_back(Ok(Buffer::Allocate(size)))->data();
    CHECK(reinterpret_cast<uintptr_t>(data) % Allocator::kAlignment == 0);
    std::memset(const_cast<void*>(data), 0xff, size);
  }
}

TEST_CASE("a size that would wrap round is out of memory") {
  CHECK(absl::IsResourceExhausted(Buffer::Allocate(~size_t{0} - 8).status()));
}

TEST_CASE("a buffer gives its memory back once, after its last reference") {
  const auto allocator = MakeRef<LoggingAllocator>();
  Ref<Buffer> buffer = Ok(Buffer::Allocate(24, allocator));
  Ref<Buffer> other = buffer;
  buffer = nullptr;
  CHECK(allocator->log == "+24");
  other = nullptr;
  CHECK(allocator->log == "+24-24");
  CHECK(allocator->IsUnique());
}

TEST_CASE("an empty buffer is on its allocator's device, without calling it") {
  const auto allocator = MakeRef<LoggingAllocator>(kOnGpu);
  CHECK(Ok(Buffer::Allocate(0, allocator))->device() == kOnGpu.device);
  CHECK(allocator->log.empty());
}

TEST_CASE("an allocation that fails, throws or is malformed is an error and frees nothing") {
  const auto host = MakeRef<LoggingAllocator>();
  const auto gpu = MakeRef<LoggingAllocator>(kOnGpu);
  Fails(Buffer::Allocate(100, host), {"too much"});
  Fails(Buffer::Allocate(LoggingAllocator::kThrows, host), {"a bad day"});
  Fails(Buffer::Allocate(8, nullptr), {"null allocator"});
  Fails(Buffer::Allocate(8, host, MakeRef<StillStream>().get()), {"cpu:0", "stream of gpu:0"});
  Fails(Buffer::Allocate(8, gpu), {"Pass a stream"});
  CHECK((host->log + gpu->log).empty());
}

TEST_CASE("a one-shot allocator gives out its pointer once, and only for a size that fits") {
  const Releases releases;
  char memory[16] = {};
  const auto allocator =
      MakeRef<OneShotAllocator<std::shared_ptr<void>>>(memory, sizeof(memory), releases.Owner());
  Fails(Buffer::Allocate(17, allocator), {"holds 16 bytes", "17"});
  Ref<Buffer> buffer = Ok(Buffer::Allocate(16, allocator));
  CHECK(buffer->data() == memory);
  Fails(Buffer::Allocate(16, allocator), {"already given out"});
  CHECK(releases.count() == 0);

  buffer = nullptr;
  CHECK(releases.count() == 1);  // though the allocator lives on
  Fails(Buffer::Allocate(16, allocator), {"already given out"});
}

TEST_CASE("a foreign owner is released exactly once on every path") {
  const Releases releases;
  char memory[16] = {};
  const auto adopt = [&](void* data, size_t size, const MemoryInfo& info = {}) {
    return Buffer::Adopt(data, size, releases.Owner(), info);
  };
  SECTION("when no buffer is made") {
    MakeRef<OneShotAllocator<std::shared_ptr<void>>>(memory, 16, releases.Owner());
  }
  SECTION("when the pointer is null") { Fails(adopt(nullptr, 16), {"null pointer"}); }
  SECTION("when the device and the kind of memory disagree") {
    Fails(adopt(memory, 16, {.device = Device::Gpu(0)}), {"pageable memory cannot be on gpu:0"});
  }
  SECTION("when the tensor does not fit") {
    Fails(DenseHostTensor::Create(Ok(adopt(memory, 16)), DType::kInt64, Ok(Layout::Compact({3}))),
          {"does not fit"});
  }
  SECTION("when it is empty and has no data") {
    const Ref<Buffer> buffer = Ok(adopt(nullptr, 0));
    CHECK(releases.count() == 0);
  }
  SECTION("when a frozen buffer outlives the first") {
    const Ref<Buffer> frozen = internal::BufferState::Frozen(Ok(adopt(memory, 16))->allocation());
    CHECK(releases.count() == 0);
  }
  SECTION("when it can only be moved") {
    auto owner = std::make_unique<std::shared_ptr<void>>(releases.Owner());
    const Ref<Buffer> buffer = Ok(Buffer::Adopt(memory, 16, std::move(owner)));
    CHECK(releases.count() == 0);
  }
  CHECK(releases.count() == 1);
}

TEST_CASE("a stream waits for conflicting work only, and memory for the work of all") {
  const Releases releases;
  const auto a = MakeRef<StillStream>();
  const auto b = MakeRef<StillStream>();
  const auto c = MakeRef<StillStream>();
  char memory[4] = {};
  Ref<Buffer> buffer = Ok(Buffer::Adopt(memory, 4, releases.Owner(), kOnGpu));
  const auto waits = [&](const Ref<StillStream>& stream, Access access) {
    stream->Use(buffer, access);
    return stream->waits;
  };
  CHECK(waits(a, Access::kRead) == 0);
  CHECK(waits(b, Access::kRead) == 0);
  CHECK(waits(b, Access::kRead) == 0);
  CHECK(waits(c, Access::kWrite) == 2);  // the latest read of each
  CHECK(waits(c, Access::kRead) == 0);
  CHECK(waits(a, Access::kRead) == 1);
  Ok(a->Use(buffer, Access::kWrite)->Wait());
  CHECK(waits(b, Access::kRead) == 0);  // the write is known to have finished
  CHECK(waits(c, Access::kRead) == 0);

  buffer = nullptr;
  CHECK(b->awaited == 2);  // the reads, and not the finished write
  CHECK(releases.count() == 0);
  b->FinishDeferred();
  CHECK(releases.count() == 1);
}

TEST_CASE("other streams wait for a stream-ordered allocation, and its release for them alone") {
  const auto allocator = MakeRef<LoggingAllocator>(kOnGpu);
  const auto own = MakeRef<StillStream>();
  const auto other = MakeRef<StillStream>();
  Ref<Buffer> buffer = Ok(Buffer::Allocate(8, allocator, own.get()));
  own->Use(buffer, Access::kRead);
  other->Use(buffer, Access::kRead);
  CHECK((own->waits == 0 && other->waits == 1));
  buffer = nullptr;
  CHECK((own->awaited == 1 && allocator->log == "+8"));
  own->FinishDeferred();
  CHECK(allocator->log == "+8-8");
}

TEST_CASE("work that failed to queue may have begun, so it keeps its memory") {
  const Releases releases;
  const auto stream = MakeRef<StillStream>();
  Ref<Buffer> buffer = releases.Lend(Iota({2})).buffer();
  Fails(stream->Submit({{buffer.get(), Access::kRead}}, [] { return absl::InternalError("half"); }),
        {"half"});
  buffer = nullptr;
  REQUIRE(releases.count() == 0);
  stream->FinishDeferred();
  CHECK(releases.count() == 1);
}

TEST_CASE("a stream does not write a read-only buffer") {
  const Ref<Buffer> buffer = Releases().Lend(Iota({2}), 0, {.read_only = true}).buffer();
  const auto enqueue = [] { return absl::InternalError("it ran"); };
  Fails(MakeRef<StillStream>()->Submit({{buffer.get(), Access::kWrite}}, enqueue), {"read-only"});
}

template <size_t kSize, size_t kAlignment = 8>
struct alignas(kAlignment) Filled : RefCounted {
  explicit Filled(char value) : bytes{} { bytes.fill(value); }
  std::array<char, kSize> bytes;
};

TEST_CASE("refcounted objects of any size and alignment stay apart, whichever thread frees them") {
  for (int round = 0; round < 3; ++round) {
    std::vector<Ref<RefCounted>> objects;
    std::vector<std::string_view> contents;
    const auto keep = [&](auto object) {
      CHECK(reinterpret_cast<uintptr_t>(object.get()) %
                alignof(std::remove_reference_t<decltype(*object)>) ==
            0);
      contents.emplace_back(object->bytes.data(), object->bytes.size());
      objects.emplace_back(std::move(object));
    };
    for (char value = 0; value < 100;) {
      keep(MakeRef<Filled<52>>(value++));
      keep(MakeRef<Filled<53>>(value++));
      keep(MakeRef<Filled<500>>(value++));
      keep(MakeRef<Filled<501>>(value++));
      keep(MakeRef<Filled<1, 256>>(value++));
    }
    for (size_t i = 0; i < contents.size(); ++i) {
      CHECK(contents[i] == std::string(contents[i].size(), static_cast<char>(i)));
    }
    if (round == 1) std::thread([&] { objects.clear(); }).join();
  }
}

}  // namespace
}  // namespace gangway::test
