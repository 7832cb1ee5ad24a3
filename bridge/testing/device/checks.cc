#include "checks.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "bridge/testing/plugin/expect.h"
#include "gangway/conversion_check.h"

namespace gangway::testing {
namespace {

using RawBytes = std::vector<uint8_t>;

RawBytes RawNoise(size_t size, size_t seed) {
  std::minstd_rand random(seed + 1);
  RawBytes bytes(size);
  std::ranges::generate(bytes, [&] { return static_cast<uint8_t>(random() >> 8); });
  return bytes;
}

// Calls `function(context, args..., &why)`, which must not fail.
template <typename Function, typename... Args>
void Succeeds(const DeviceSubject& subject, const char* name, Function function, Args... args) {
  const char* why = "it gave no reason";
  const gw_code code = function(subject.kind.context, args..., &why);
  Expect(code == GW_OK, name, " failed with the code ", code, ": ", code != GW_OK ? why : "");
}

// One allocation, reached through the library's own functions.
class RawBlock {
 public:
  RawBlock(const DeviceSubject& subject, size_t size) : subject_(subject), size_(size) {
    Succeeds(subject, "allocate", subject.kind.allocate, subject.ordinal, size, &handle_);
    Expect(handle_ != nullptr, "allocate gave a null handle");
  }
  RawBlock(const RawBlock&) = delete;
  RawBlock& operator=(const RawBlock&) = delete;
  ~RawBlock() { subject_.kind.free(subject_.kind.context, subject_.ordinal, handle_); }

  void Write(size_t offset, const void* from, size_t size) const {
    Succeeds(subject_, "copy_in", subject_.kind.copy_in, subject_.ordinal, handle_, offset, from,
             size);
  }
  void Read(size_t offset, void* to, size_t size) const {
    Succeeds(subject_, "copy_out", subject_.kind.copy_out, subject_.ordinal, handle_, offset, to,
             size);
  }
  RawBytes ReadAll() const {
    RawBytes bytes(size_);
    Read(0, bytes.data(), size_);
    return bytes;
  }
  uint8_t* address() const {
    return static_cast<uint8_t*>(
        subject_.kind.host_address(subject_.kind.context, subject_.ordinal, handle_));
  }

 private:
  const DeviceSubject& subject_;
  const size_t size_;
  void* handle_ = nullptr;
};

void KeepsBytes(const DeviceSubject& subject, size_t seed) {
  constexpr size_t kSizes[] = {1, 3, 64, 64, 65, 4096, 100'003};
  std::deque<RawBlock> blocks;
  for (const size_t size : kSizes) {
    const RawBytes bytes = RawNoise(size, seed + blocks.size());
    blocks.emplace_back(subject, size).Write(0, bytes.data(), size);
  }
  for (size_t i = 0; i < blocks.size(); ++i) {
    Expect(blocks[i].ReadAll() == RawNoise(kSizes[i], seed + i), "an allocation of ", kSizes[i],
           " bytes gave back others than it was given");
  }
}

void HonoursOffsets(const DeviceSubject& subject) {
  constexpr size_t kSize = 300;
  const RawBlock block(subject, kSize);
  RawBytes expected = RawNoise(kSize, 0);
  block.Write(0, expected.data(), kSize);
  for (const auto& [offset, size] :
       {std::pair<size_t, size_t>(0, 1), {1, 7}, {64, 128}, {299, 1}}) {
    const Subtask subtask(size, " bytes at ", offset);
    // The host's side is off every boundary.
    const RawBytes given = RawNoise(size + 1, offset + 1);
    block.Write(offset, given.data() + 1, size);
    std::memcpy(expected.data() + offset, given.data() + 1, size);
    Expect(block.ReadAll() == expected, "copy_in wrote the wrong bytes, or beside them");
    RawBytes read(size + 2, 0xa5);
    block.Read(offset, read.data() + 1, size);
    Expect(std::equal(given.begin() + 1, given.end(), read.begin() + 1),
           "copy_out read the wrong bytes");
    Expect(read.front() == 0xa5 && read.back() == 0xa5, "copy_out wrote beside its destination");
  }
}

void CopiesAtOnce(const DeviceSubject& subject) {
  constexpr size_t kSize = size_t{8} << 20;
  constexpr size_t kTail = 4096;  // which a copy that is still going on has yet to reach
  const RawBlock block(subject, kSize);
  const RawBytes expected = RawNoise(kSize, 0);
  RawBytes bytes = expected;
  block.Write(0, bytes.data(), kSize);
  std::fill(bytes.end() - kTail, bytes.end(), 0);
  std::ranges::fill(bytes, 0);
  block.Read(0, bytes.data(), kSize);
  const bool arrived = std::equal(bytes.end() - kTail, bytes.end(), expected.end() - kTail);
  Expect(arrived && bytes == expected, "a copy returned before its bytes had arrived");
}

void RefusesTooMuch(const DeviceSubject& subject) {
  void* handle = nullptr;
  const char* why = nullptr;
  const gw_code code =
      subject.kind.allocate(subject.kind.context, subject.ordinal, size_t{1} << 60, &handle, &why);
  Expect(code == GW_RESOURCE_EXHAUSTED || (code == GW_OK && handle == nullptr),
         "allocate answered an exbibyte with the code ", code, ", not GW_RESOURCE_EXHAUSTED");
  KeepsBytes(subject, 0);
}

void SharesBytes(const DeviceSubject& subject) {
  if (subject.kind.host_address == nullptr)
    throw Skip{Verdict::kNotApplicable, "the host cannot address its memory"};
  for (const size_t size : {1, 100, 5000}) {
    const RawBlock block(subject, size);
    uint8_t* address = block.address();
    Expect(address != nullptr && reinterpret_cast<uintptr_t>(address) % Allocator::kAlignment == 0,
           "the address of ", size, " bytes is null, or off a 64-byte boundary");
    const RawBytes in = RawNoise(size, 1);
    block.Write(0, in.data(), size);
    Expect(std::ranges::equal(in, absl::MakeSpan(address, size)),
           "the host does not see a copy_in");
    std::ranges::copy(RawNoise(size, 2), address);
    Expect(block.ReadAll() == RawNoise(size, 2), "copy_out does not see what the host has written");
  }
}

void EventsComplete(const DeviceSubject& subject) {
  const gw_device_kind& kind = subject.kind;
  if (kind.record == nullptr) throw Skip{Verdict::kNotApplicable, "it queues no work"};
  const auto record = [&] {
    void* event = nullptr;
    Succeeds(subject, "record", kind.record, subject.ordinal, &event);
    return event;
  };
  kind.release(kind.context, record());
  void* const earlier = record();
  void* const later = record();
  Succeeds(subject, "wait", kind.wait, later);
  Expect(kind.is_done(kind.context, later) != 0, "an event is not done after its wait");
  Expect(kind.is_done(kind.context, earlier) != 0, "an event is not done after a later one");
  Succeeds(subject, "a second wait", kind.wait, later);
  void* const finished = record();
  Succeeds(subject, "finish", kind.finish, subject.ordinal);
  Expect(kind.is_done(kind.context, finished) != 0, "an event is not done after finish");
  // Memory is freed by polling alone, so this would hang on a stream that waits to be flushed.
  void* const polled = record();
  while (kind.is_done(kind.context, polled) == 0) std::this_thread::yield();
  for (void* each : {earlier, later, finished, polled}) kind.release(kind.context, each);
}

void TakesThreads(const DeviceSubject& subject) {
  std::vector<std::jthread> threads;
  for (size_t seed = 0; seed < 400; seed += 100) {
    threads.emplace_back([&subject, seed] {
      for (int round = 0; round < 10; ++round) KeepsBytes(subject, seed);
      if (subject.kind.record != nullptr) EventsComplete(subject);
    });
  }
}

void CarriesTensors(const DeviceSubject& subject) {
  for (const char* name : {"host_to_device", "device_to_host", "copy_on_device"}) {
    const ConversionCheck check = Ok(CheckConversion(subject.runtime, name));
    Expect(!check.failed(), "conversion ", name, " is wrong:\n", check.ToString());
  }
}

constexpr DeviceCheck kDeviceChecks[] = {
    {"each allocation keeps its own bytes", [](const DeviceSubject& each) { KeepsBytes(each, 0); }},
    {"a copy moves just the bytes that it is asked to", HonoursOffsets},
    {"a copy has finished when it returns", CopiesAtOnce},
    {"too large an allocation is an error, and spoils nothing", RefusesTooMuch},
    {"the host's address is aligned, and has the same bytes", SharesBytes},
    {"events complete in order, with a wait or without", EventsComplete},
    {"several threads can use it at once", TakesThreads},
    {"tensors of every dtype and layout go in and out, and leak nothing", CarriesTensors},
};

}  // namespace

absl::Span<const DeviceCheck> DeviceChecks() { return kDeviceChecks; }

}  // namespace gangway::testing
