#include "tests/support/checks.h"

#include <numeric>
#include <random>

#include "absl/strings/match.h"

// Abseil is prebuilt, so ThreadSanitizer misses the atomic decrement under Status::Unref, and takes
// the last reference's free for a race with other threads' earlier reads of the error.
extern "C" const char* __tsan_default_suppressions() { return "race:absl::*::Status*::Unref\n"; }

namespace gangway::test {

void Ok(const absl::Status& status, Where where) {
  INFO(where.file_name() << ":" << where.line() << ": " << status);
  REQUIRE(status.ok());
}

void Fails(const absl::Status& status, std::initializer_list<std::string_view> parts, Where where) {
  INFO(where.file_name() << ":" << where.line() << ": " << status);
  CHECK_FALSE(status.ok());
  for (const std::string_view part : parts) {
    INFO("it should mention: " << part);
    CHECK(absl::StrContains(status.message(), part));
  }
}

DenseHostTensor Iota(Dims shape) {
  Floats values(Ok(Layout::Compact(shape)).num_elements());
  std::iota(values.begin(), values.end(), 0.0F);
  return Host(shape, values);
}

DenseHostTensor Pattern(DType dtype, Dims shape, unsigned seed) {
  DenseHostTensor tensor = Ok(DenseHostTensor::Allocate(dtype, shape));
  std::minstd_rand random(seed);
  for (uint8_t& byte :
       absl::MakeSpan(static_cast<uint8_t*>(Ok(tensor.MutableData())), tensor.size_bytes())) {
    byte = (random() >> 8) & (dtype == DType::kBool ? 1 : 0xff);
  }
  return tensor;
}

std::string BytesOf(const DenseHostTensor& tensor) {
  std::string bytes(tensor.size_bytes(), '\0');
  tensor.CopyTo(bytes.data());
  return bytes;
}

std::shared_ptr<void> Releases::Owner(std::shared_ptr<void> memory) const {
  return {nullptr, [count = count_, memory = std::move(memory)](void*) mutable {
            memory = nullptr;
            ++*count;
          }};
}

DenseHostTensor Releases::Lend(const DenseHostTensor& tensor, size_t misalignment,
                               const MemoryInfo& info) const {
  auto block =
      std::make_shared<Ref<Buffer>>(Ok(Buffer::Allocate(misalignment + tensor.size_bytes())));
  char* data = static_cast<char*>(const_cast<void*>((*block)->data())) + misalignment;
  tensor.CopyTo(data);
  Ref<Buffer> buffer = Ok(Buffer::Adopt(data, tensor.size_bytes(), Owner(std::move(block)), info));
  return Ok(DenseHostTensor::Create(std::move(buffer), tensor.dtype(),
                                    Ok(Layout::Compact(tensor.shape()))));
}

uint64_t CountCopies(const Report& report) {
  uint64_t count = 0;
  for (const Report::Copy& copy : report.copies) count += copy.count;
  return count;
}

uint64_t CountCopies(const Report& report, CopyReason reason) {
  uint64_t count = 0;
  for (const Report::Copy& copy : report.copies) count += copy.reason == reason ? copy.count : 0;
  return count;
}

}  // namespace gangway::test
