#include "host_runtime/internal/base/trace.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <system_error>
#include <tuple>

#include "absl/strings/str_format.h"
#include "host_runtime/internal/base/status.h"
#include "host_runtime/internal/base/utf8.h"
#include "llvm/Support/raw_ostream.h"

namespace gangway::internal {
namespace {

constexpr size_t kTraceBufferBytes = size_t{64} << 10;
// Threads and streams come and go. Past this many, each is named again when next seen.
constexpr size_t kMaxKnownTracks = 1024;
// No thread has an id this high: it is Linux's PID_MAX_LIMIT.
constexpr int kFirstStreamTrack = 1 << 22;
constexpr std::string_view kTraceEnd = "\n]}\n";
constexpr std::array kTraceCategoryNames = {"op", "conversion", "copy", "wait"};

int64_t TraceClockNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string Microseconds(int64_t ns) { return absl::StrFormat("%d.%03d", ns / 1000, ns % 1000); }

std::string JsonString(std::string_view text) {
  std::string quoted;
  llvm::raw_string_ostream(quoted) << llvm::json::Value(Utf8(text));
  return quoted;
}

// `kind` is "thread" or "process".
std::string TrackName(std::string_view kind, int track, std::string_view name) {
  return absl::StrFormat(R"({"ph":"M","name":"%s_name","pid":%d,"tid":%d,"args":{"name":%s}})",
                         kind, getpid(), track, JsonString(name));
}

// Returns 0 or an errno.
int WriteAllAt(int file, std::string_view bytes, int64_t offset) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return written < 0 ? errno : EIO;
    bytes.remove_prefix(written);
    offset += written;
  }
  return 0;
}

absl::Status CannotTrace(std::string_view path, int error) {
  return FailedPrecondition(
      "cannot write the trace to \"", path, "\": ", std::generic_category().message(error),
      ". Name a regular file in a folder that exists, is writable and has room.");
}

}  // namespace

struct TraceSpan::Record {
  Tracer& tracer;
  Record* outer;
  TraceCategory category;
  std::string name;  // as JSON, like `args`
  std::string args;
  int64_t start_ns = TraceClockNs();
};

absl::StatusOr<std::shared_ptr<Tracer>> Tracer::Open(const std::string& path) {
  if (path.find('\0') != std::string::npos)
    return InvalidArgument("the trace's path has a NUL byte in it");
  // Without O_NONBLOCK, opening a FIFO would wait for its reader.
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (file < 0) return CannotTrace(path, errno);
  if (flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(file);
    return FailedPrecondition("cannot write the trace to \"", path,
                              "\": another runtime is tracing to it. Give each a file of its own.");
  }
  auto tracer = std::make_shared<Tracer>(path, file);
  if (ftruncate(file, 0) != 0) tracer->error_ = CannotTrace(path, errno);
  tracer->buffer_ = Cat(R"({"displayTimeUnit":"ns","traceEvents":[)", "\n",
                        TrackName("process", getpid(), program_invocation_short_name));
  if (!tracer->Flush().ok()) return tracer->Close();
  return tracer;
}

Tracer* Tracer::Current() {
  return TraceSpan::innermost_ != nullptr ? &TraceSpan::innermost_->tracer : nullptr;
}

void Tracer::NoteQueued(const Stream& stream) {
  const TraceSpan::Record* span = TraceSpan::innermost_;
  if (span == nullptr || span->tracer.made_.inherited()) return;
  span->tracer.Add(absl::StrFormat(
      R"({"ph":"i","s":"t","cat":"queued","name":%s,"pid":%d,"tid":%d,"ts":%s})", span->name,
      getpid(), span->tracer.StreamTrack(stream), Microseconds(TraceClockNs())));
}

absl::Status Tracer::Flush() {
  if (made_.inherited()) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  Write();
  return error_;
}

absl::Status Tracer::Close() {
  if (made_.inherited()) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  Write();
  if (file_ >= 0) {
    flock(file_, LOCK_UN);  // closing would not do it while a forked child has the file
    close(std::exchange(file_, -1));
  }
  buffer_.shrink_to_fit();
  return error_;
}

int Tracer::ThreadTrack() {
  const int track = static_cast<pid_t>(syscall(SYS_gettid));
  const std::lock_guard lock(mutex_);
  if (named_threads_.size() == kMaxKnownTracks) named_threads_.clear();
  if (named_threads_.insert(track).second) {
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    Append(TrackName("thread", track, name.data()));
  }
  return track;
}

int Tracer::StreamTrack(const Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (stream_tracks_.size() == kMaxKnownTracks) stream_tracks_.clear();
  const auto [known, added] = stream_tracks_.try_emplace({stream.device(), stream.native()});
  if (added) {
    known->second = kFirstStreamTrack + num_stream_tracks_++;
    Append(TrackName("thread", known->second,
                     absl::StrFormat("%s stream %p: when the host queued work",
                                     stream.device().ToString(), stream.native())));
  }
  return known->second;
}

void Tracer::Add(std::string_view event) {
  const std::lock_guard lock(mutex_);
  Append(event);
}

void Tracer::Append(std::string_view event) {
  if (file_ < 0 || !error_.ok()) return;
  buffer_ += Cat(",\n", event);
  if (buffer_.size() >= kTraceBufferBytes) Write();
}

// Each write ends the document, and the next one starts over that ending.
void Tracer::Write() {
  if (buffer_.empty() || !error_.ok()) return;
  buffer_ += kTraceEnd;
  if (const int error = WriteAllAt(file_, buffer_, length_); error == 0) {
    length_ += static_cast<int64_t>(buffer_.size() - kTraceEnd.size());
  } else {
    error_ = CannotTrace(path_, error);
    // What was written before stays readable.
    if (length_ != 0 && WriteAllAt(file_, kTraceEnd, length_) == 0)
      std::ignore = ftruncate(file_, length_ + static_cast<int64_t>(kTraceEnd.size()));
  }
  buffer_.clear();
}

[[gnu::cold, gnu::noinline]] void TraceSpan::Begin(Tracer& tracer, TraceCategory category,
                                                   std::string_view name) {
  if (tracer.made_.inherited()) return;
  innermost_ = record_ = new Record{tracer, innermost_, category, JsonString(name)};
}

[[gnu::cold, gnu::noinline]] void TraceSpan::Note(const char* key, std::string_view text) {
  record_->args += Cat(record_->args.empty() ? "\"" : ",\"", key, "\":", JsonString(text));
}

[[gnu::cold, gnu::noinline]] void TraceSpan::Note(const char* key, uint64_t number) {
  record_->args += Cat(record_->args.empty() ? "\"" : ",\"", key, "\":", number);
}

[[gnu::cold, gnu::noinline]] void TraceSpan::Discard() {
  innermost_ = record_->outer;
  delete std::exchange(record_, nullptr);
}

[[gnu::cold, gnu::noinline]] void TraceSpan::End() {
  const int64_t ns = TraceClockNs() - record_->start_ns;
  if (Tracer& tracer = record_->tracer; !tracer.made_.inherited()) {
    tracer.Add(absl::StrFormat(
        R"({"ph":"X","cat":"%s","name":%s,"pid":%d,"tid":%d,"ts":%s,"dur":%s,"args":{%s}})",
        kTraceCategoryNames[static_cast<size_t>(record_->category)], record_->name, getpid(),
        tracer.ThreadTrack(), Microseconds(record_->start_ns), Microseconds(ns), record_->args));
  }
  Discard();
}

}  // namespace gangway::internal
