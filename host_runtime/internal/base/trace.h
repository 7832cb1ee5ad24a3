// Writes a runtime's timeline in Chrome's JSON trace format. See docs/tracing.md.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_TRACE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_TRACE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "fork.h"
#include "gangway/stream.h"

namespace gangway::internal {

// Events go to the file through a buffer of fixed size. The file is a whole JSON document after
// every write. In a forked child it does nothing, since the file is the parent's.
class Tracer {
 public:
  static absl::StatusOr<std::shared_ptr<Tracer>> Open(const std::string& path);
  Tracer(std::string path, int file) : path_(std::move(path)), file_(file) {}
  ~Tracer() { Close().IgnoreError(); }
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  // The tracer of this thread's innermost span, or null.
  static Tracer* Current();
  // Marks on the stream's track that this thread's innermost span, if any, has queued work there.
  static void NoteQueued(const Stream& stream);

  // Both give the error of the write, if any, that ended the trace early.
  absl::Status Flush();
  absl::Status Close();

 private:
  friend class TraceSpan;

  int ThreadTrack();
  int StreamTrack(const Stream& stream);
  void Add(std::string_view event);
  // These need the lock.
  void Append(std::string_view event);
  void Write();

  const std::string path_;
  const ForkStamp made_;
  std::mutex mutex_;
  int file_;            // negative once closed
  int64_t length_ = 0;  // of the file, less its closing brackets
  std::string buffer_;
  absl::Status error_;
  std::set<int> named_threads_;
  std::map<std::pair<Device, void*>, int> stream_tracks_;
  int num_stream_tracks_ = 0;
};

enum class TraceCategory : uint8_t { kOp, kConversion, kCopy, kWait };

// Its lifetime, on this thread's track. With a null tracer it costs a branch at each end.
class TraceSpan {
 public:
  TraceSpan(Tracer* tracer, TraceCategory category, std::string_view name) {
    if (tracer != nullptr) [[unlikely]] {
      Begin(*tracer, category, name);
    }
  }
  // In the trace of the span that it is inside, if any.
  TraceSpan(TraceCategory category, std::string_view name)
      : TraceSpan(Tracer::Current(), category, name) {}
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan() {
    if (record_ != nullptr) [[unlikely]] {
      End();
    }
  }

  // The rest may be called only if this is true.
  bool recording() const { return record_ != nullptr; }
  void Note(const char* key, std::string_view text);
  void Note(const char* key, uint64_t number);
  void Discard();

 private:
  friend class Tracer;
  struct Record;

  void Begin(Tracer& tracer, TraceCategory category, std::string_view name);
  void End();

  static inline thread_local constinit Record* innermost_ = nullptr;
  Record* record_ = nullptr;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_TRACE_H_
