// Counts the copies that a framework makes of read-only memory in order to write it, and lets the
// policy forbid them.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_COPY_ON_WRITE_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_COPY_ON_WRITE_H_

#include <utility>

#include "plugin.h"

namespace gangway::internal {

ConversionCounters& CopyOnWriteRow(Ledger& ledger);

// Gives read-only `memory`, which is being lent, its `before_copy`.
void WatchForCopies(const PluginHost& host, gw_memory& memory);

// While one exists, this thread's copies are its own, whichever runtime lent the memory.
class WriterScope {
 public:
  WriterScope(ConversionCounters& row, bool allows_copies, OpCounters* op)
      : row_(row),
        allows_copies_(allows_copies),
        op_(op),
        outer_(std::exchange(innermost_, this)) {}
  WriterScope(const WriterScope&) = delete;
  WriterScope& operator=(const WriterScope&) = delete;
  ~WriterScope() { innermost_ = outer_; }

  // Null if there is none.
  static const WriterScope* Current() { return innermost_; }
  // False if it is forbidden.
  bool RecordCopy(size_t bytes) const;

 private:
  static inline thread_local constinit const WriterScope* innermost_ = nullptr;

  ConversionCounters& row_;
  const bool allows_copies_;
  OpCounters* const op_;
  const WriterScope* const outer_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_COPY_ON_WRITE_H_
