// Handles to the driver's objects. They are numbers that are never reused, so a stale one is known.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_HANDLES_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_HANDLES_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reports.h"

namespace gangway::simulator {

template <typename Handle, typename Object>
class HandleTable {
 public:
  struct Entry {
    std::shared_ptr<Object> object;
    int device;
    uint64_t call;  // that created it; 0 for the driver's own objects, which cannot leak
  };

  // `tag`, from 3 to 15, is a digit of its handles that tells them from other tables'. They are
  // aligned like pointers, which is how PyTorch tells an external stream from one of its own.
  HandleTable(const char* noun, uintptr_t tag, Reports& reports)
      : noun_(noun), tag_(tag << 4), next_(kStep + tag_), reports_(reports) {}

  std::string Describe(Handle handle) const { return noun_ + (" " + Hex(Number(handle))); }

  // What the next `Add` will return.
  Handle next() const { return reinterpret_cast<Handle>(next_); }

  Handle Add(std::shared_ptr<Object> object, int device, uint64_t call) {
    entries_.emplace(next_, Entry{std::move(object), device, call});
    return reinterpret_cast<Handle>(std::exchange(next_, next_ + kStep));
  }

  const Entry* Find(Handle handle) const {
    const auto found = entries_.find(Number(handle));
    return found == entries_.end() ? nullptr : &found->second;
  }

  // These two fail the driver call `user` unless the handle is live.
  Entry Get(Handle handle, const std::string& user) const {
    return Lookup(handle, user, GW_SIM_USE_AFTER_FREE);
  }
  Entry Remove(Handle handle, const std::string& user) {
    Entry entry = Lookup(handle, user, GW_SIM_DOUBLE_FREE);
    entries_.erase(Number(handle));
    return entry;
  }

  void RemoveAll(int device) {
    std::erase_if(entries_, [&](const auto& pair) { return pair.second.device == device; });
  }

  // Appends a description of each of the device's objects that was created after call `since`.
  void ListLive(int device, uint64_t since, std::vector<std::string>& out) const {
    for (const auto& [number, entry] : entries_) {
      if (entry.device != device || entry.call <= since) continue;
      out.push_back(StrCat(Describe(reinterpret_cast<Handle>(number)), " of device ", device,
                           " from call ", entry.call));
    }
  }

  const std::map<uintptr_t, Entry>& entries() const { return entries_; }

 private:
  static constexpr uintptr_t kStep = 256;

  static uintptr_t Number(Handle handle) { return reinterpret_cast<uintptr_t>(handle); }

  Entry Lookup(Handle handle, const std::string& user, gw_sim_report_kind if_destroyed) const {
    if (const Entry* entry = Find(handle)) return *entry;
    const uintptr_t number = Number(handle);
    Require(number > kStep && number < next_ && number % kStep == tag_, CUDA_ERROR_INVALID_HANDLE);
    reports_.Fail(CUDA_ERROR_INVALID_HANDLE, if_destroyed,
                  user + " was given " + Describe(handle) + ", which is already destroyed.");
  }

  const char* noun_;
  uintptr_t tag_;
  uintptr_t next_;
  Reports& reports_;
  std::map<uintptr_t, Entry> entries_;
};

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_HANDLES_H_
