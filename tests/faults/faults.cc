#include "tests/faults/faults.h"

#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gangway::test {

void Faults::Arm(std::string_view site, int nth, Failure failure) {
  const std::lock_guard lock(mutex_);
  site_ = site;
  countdown_ = nth;
  failure_ = failure;
}

bool Faults::Disarm() {
  const std::lock_guard lock(mutex_);
  site_.clear();
  return std::exchange(struck_, false);
}

absl::Status Faults::Pass(std::string_view site) {
  const std::lock_guard lock(mutex_);
  ++calls_[std::string(site)];
  if (site != site_ || --countdown_ != 0) return absl::OkStatus();
  struck_ = true;
  if (failure_ == Failure::kException) throw std::runtime_error(kInjected);
  return failure_ == Failure::kError ? absl::DataLossError(kInjected)
                                     : absl::ResourceExhaustedError(kInjected);
}

void Faults::PassOrThrow(std::string_view site) {
  if (!Pass(site).ok()) throw std::runtime_error(kInjected);
}

Faults::Counts Faults::calls() {
  const std::lock_guard lock(mutex_);
  return calls_;
}

void Faults::Give(std::string_view kind, const void* thing) {
  const std::lock_guard lock(mutex_);
  ++out_[{kind, thing}];
}

void Faults::TakeBack(std::string_view kind, const void* thing) {
  const std::lock_guard lock(mutex_);
  const auto found = out_.find({kind, thing});
  if (found == out_.end()) return absl::StrAppend(&released_twice_, "released twice: ", kind, "\n");
  if (--found->second == 0) out_.erase(found);
}

std::string Faults::Imbalance() {
  const std::lock_guard lock(mutex_);
  std::string text = released_twice_;
  for (const auto& [thing, count] : out_) absl::StrAppend(&text, "leaked: ", thing.first, "\n");
  return text;
}

CapturedStderr::CapturedStderr() {
  const auto write = [](void* cookie, const char* bytes, size_t size) {
    auto& self = *static_cast<CapturedStderr*>(cookie);
    const std::lock_guard lock(self.mutex_);
    self.text_.append(bytes, size);
    return static_cast<ssize_t>(size);
  };
  stderr = fopencookie(this, "w", {.write = write});
}

CapturedStderr::~CapturedStderr() { std::fclose(std::exchange(stderr, original_)); }

std::string CapturedStderr::Take() {
  std::fflush(stderr);
  const std::lock_guard lock(mutex_);
  return std::exchange(text_, {});
}

}  // namespace gangway::test
