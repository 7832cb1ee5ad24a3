#include "copy_on_write.h"

namespace gangway::internal {
namespace {

struct ReadOnlyLoan : ShortLived {
  static gw_code BeforeCopy(void* context, gw_error* error) {
    const auto& self = *static_cast<ReadOnlyLoan*>(context);
    const WriterScope* writer = WriterScope::Current();
    if (writer != nullptr ? writer->RecordCopy(self.size)
                          : WriterScope(CopyOnWriteRow(*self.ledger), self.allows_copies, nullptr)
                                .RecordCopy(self.size)) {
      return GW_OK;
    }
    error->set(error,
               "a read-only tensor has to be copied before it is written, or its address is taken "
               "for writing (copy-on-write), and this runtime forbids copies. Use a clone of it.");
    return GW_FAILED_PRECONDITION;
  }

  ForeignOwner memory;
  size_t size;
  std::shared_ptr<Ledger> ledger;
  bool allows_copies;
};

}  // namespace

ConversionCounters& CopyOnWriteRow(Ledger& ledger) {
  return ledger.Conversion("copy_on_write", "tensor", "tensor");
}

[[gnu::noinline]] void WatchForCopies(const PluginHost& host, gw_memory& memory) {
  memory.owner = {
      new ReadOnlyLoan{
          {}, ForeignOwner(memory.owner), memory.allocation_size, host.ledger, host.allows_copies},
      [](void* loan) { delete static_cast<ReadOnlyLoan*>(loan); }};
  memory.before_copy = &ReadOnlyLoan::BeforeCopy;
}

bool WriterScope::RecordCopy(size_t bytes) const {
  if (allows_copies_) row_.RecordCopy(CopyReason::kCopyOnWrite, bytes, op_);
  return allows_copies_;
}

}  // namespace gangway::internal
