// Our memory while one legacy runtime holds it, and its safe return.
//
// A release callback does not mean that the legacy runtime's stream has finished. If that runtime
// takes a stream, the work that it did for ops is in the allocation's events already, and only its
// users' own work, on any stream, needs a fence. If it hides its stream, a thread waits for it.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_LENDER_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_LENDER_H_

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "frozen_index.h"
#include "plugin.h"

namespace gangway::internal {

class Lender : public std::enable_shared_from_this<Lender> {
 public:
  explicit Lender(Plugin& plugin);
  ~Lender();

  // A reference to `allocation` for the plugin's `wrap`, to be used on `device`.
  gw_owner Lend(const Ref<Allocation>& allocation, Device device);
  // Notes that the framework's user holds `allocation`, so that each later use of Gangway's comes
  // after what the framework has queued by then. For a runtime that takes a stream.
  void FollowUsers(Allocation& allocation, Device device, Access access);
  // What is on loan to an immutable runtime and holds all of `range`, or null.
  Ref<Allocation> Find(AddressRange range);

  // Whether any of `range` is on loan to an immutable runtime.
  bool Holds(AddressRange range);

  // Blocks until the loans that have been returned are no longer held for a hidden stream.
  void Flush();
  // Blocks until no thread of the lender's uses the plugin. Loans can outlive it, if the
  // framework's context is the embedder's. One of those is held until its device is idle.
  void ForgetPlugin();

 private:
  struct Loan;

  gw_owner LendToGpu(const Ref<Allocation>& allocation, Device device);
  template <typename Predicate>
  Ref<Allocation> FindFrozen(AddressRange range, Predicate accept);
  void Return(std::unique_ptr<Loan> loan);
  // Blocks for the plugin's work on the device, or without a plugin for all work there.
  void WaitFor(const Plugin* plugin, Device device);
  void FenceReturned();
  Ref<Plugin> LivePlugin();

  const PluginHost host_;
  ConversionCounters& counters_;
  std::array<FrozenIndex::Owner, kNumShards> frozen_;  // each loan is in that of its thread
  const ForkStamp made_;  // a forked child cannot wait for a GPU, so it keeps those loans

  std::mutex mutex_;
  Plugin* plugin_;
  std::shared_ptr<WorkQueue> fencer_ = MakeThreadPool(1);
  bool draining_ = false;                        // FenceReturned is due or running
  std::vector<std::unique_ptr<Loan>> returned_;  // and waiting for a hidden stream
  uint64_t num_returned_ = 0;
  uint64_t num_fenced_ = 0;
  std::condition_variable fenced_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_LENDER_H_
