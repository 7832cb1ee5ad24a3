// What is kept from one call of an op for the next. Checking arguments, setting attributes and
// choosing a device cost as much as a small kernel, and none of it depends on the inputs' shapes or
// values.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CALL_CACHE_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CALL_CACHE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "c_api.h"
#include "context.h"

namespace gangway::tf {

// Equal for two calls of an op only if they differ in nothing but their tensors' contents.
using CallKey = absl::InlinedVector<uint64_t, 32>;

// Describes `call` in the empty `key`. Returns false if the call is too large to be worth keeping.
bool MakeKey(const gw_call& call, const Device& device, CallKey& key);

struct PreparedCall {
  struct Output {
    int count;
    bool is_list;
  };

  CallKey key;
  OpPtr op;                            // has its device and attributes, and between runs no inputs
  absl::InlinedVector<int, 4> inputs;  // each input's index among the arguments
  absl::InlinedVector<Output, 2> outputs;
  int num_results = 0;  // in all outputs together
  // False if the key does not determine the op.
  bool reusable = false;
};

// One op's most recently used calls. A thread takes a call out to run it, so none is ever shared.
class PreparedCallPool {
 public:
  ~PreparedCallPool();

  // Null if there is no idle call with this key.
  std::unique_ptr<PreparedCall> Take(const CallKey& key);
  void Return(std::unique_ptr<PreparedCall> call);

 private:
  std::unique_ptr<PreparedCall> TakeOlder(const CallKey& key);
  void Shelve(std::unique_ptr<PreparedCall> call);

  std::atomic<PreparedCall*> newest_{nullptr};  // owned, and reached without the lock
  std::mutex mutex_;
  std::vector<std::unique_ptr<PreparedCall>> idle_;  // the oldest first
};

// One op's most recent answers to `place`.
class PlacementCache {
 public:
  // Fills `status` and `flags` if there is an answer for this key.
  bool Find(const CallKey& key, absl::Status& status, std::span<uint8_t> flags);
  void Add(CallKey key, const absl::Status& status, std::span<const uint8_t> flags);

 private:
  struct Entry {
    CallKey key;
    absl::Status status;
    std::vector<uint8_t> flags;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;  // the oldest first
};

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CALL_CACHE_H_
