// Fails one chosen call of the code that Gangway calls, and sees what Gangway does about it.
#ifndef GANGWAY_TESTS_FAULTS_FAULTS_H_
#define GANGWAY_TESTS_FAULTS_FAULTS_H_

#include <cstdint>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace gangway::test {

// What every injected failure says.
inline constexpr const char* kInjected = "an injected fault";

enum class Failure : uint8_t { kError, kOutOfMemory, kException };

// Thread-safe. A site is the name of a function that can be made to fail, such as "plugin.wrap".
class Faults {
 public:
  using Counts = std::map<std::string, int, std::less<>>;

  // Makes the `nth` call of `site` from now fail, once.
  void Arm(std::string_view site, int nth, Failure failure);
  // Returns whether that call came.
  bool Disarm();

  // Called at a site. Gives an error or throws, if this is the call to fail.
  absl::Status Pass(std::string_view site);
  // For a site that cannot return an error, and so always fails by throwing.
  void PassOrThrow(std::string_view site);
  Counts calls();

  // Notes that Gangway has been given `thing`, or has given it back.
  void Give(std::string_view kind, const void* thing);
  void TakeBack(std::string_view kind, const void* thing);
  // A line for each thing that is still out, or that came back too often.
  std::string Imbalance();

 private:
  std::mutex mutex_;
  Counts calls_;
  std::string site_;
  int countdown_ = 0;
  Failure failure_ = Failure::kError;
  bool struck_ = false;
  std::map<std::pair<std::string_view, const void*>, int> out_;
  std::string released_twice_;
};

// Collects what goes through the C library's `stderr` while it lives. A sanitizer's report does
// not.
class CapturedStderr {
 public:
  CapturedStderr();
  CapturedStderr(const CapturedStderr&) = delete;
  CapturedStderr& operator=(const CapturedStderr&) = delete;
  ~CapturedStderr();

  std::string Take();

 private:
  FILE* const original_ = stderr;
  std::mutex mutex_;
  std::string text_;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_FAULTS_FAULTS_H_
