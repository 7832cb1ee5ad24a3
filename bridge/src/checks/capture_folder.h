// A capture on disk: capture.json, and a safetensors file for each distinct tensor.
//
// A tensor's file is named by the hash of its bytes, so it never changes and damage shows. Only
// capture.json is ever replaced, last of all and by a rename, so a crash leaves what was there.
#ifndef GANGWAY_BRIDGE_SRC_CHECKS_CAPTURE_FOLDER_H_
#define GANGWAY_BRIDGE_SRC_CHECKS_CAPTURE_FOLDER_H_

#include <filesystem>
#include <memory>
#include <mutex>
#include <set>

#include "captured_call.h"

namespace gangway::internal {

class CaptureFolder {
 public:
  // Both check every file that it has.
  static absl::StatusOr<std::unique_ptr<CaptureFolder>> OpenToRead(const std::string& path);
  // Makes it if it is new or empty, and keeps other writers out.
  static absl::StatusOr<std::unique_ptr<CaptureFolder>> OpenToAdd(const std::string& path);
  CaptureFolder(const CaptureFolder&) = delete;
  CaptureFolder& operator=(const CaptureFolder&) = delete;
  ~CaptureFolder();

  // These two are thread-safe.
  absl::StatusOr<DenseHostTensor> Load(const SavedTensor& tensor) const;
  absl::StatusOr<SavedTensor> Save(const DenseHostTensor& tensor);
  // Writes `calls`.
  absl::Status Commit();

  std::vector<CapturedCall> calls;

 private:
  explicit CaptureFolder(std::filesystem::path path) : path_(std::move(path)) {}

  absl::Status Read();
  // Removes the files that a crash has left, or that no call came to need.
  void Sweep() const;

  const std::filesystem::path path_;
  int lock_ = -1;
  std::mutex mutex_;
  std::set<std::string> files_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CHECKS_CAPTURE_FOLDER_H_
