// The fuzz targets on seeded inputs, which keeps them working, and what fuzzing has found.
#include "tests/fuzz/fuzz.h"

#include <random>

#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

// A target aborts on a finding. Inputs must be both accepted and refused, or it tests little.
void TrySeededInputs(const fuzz::Target& target, int count) {
  std::minstd_rand random(1);
  int accepted = 0;
  for (int i = 0; i < count; ++i) {
    std::vector<uint8_t> bytes(random() % 64);
    for (uint8_t& byte : bytes) byte = (random() >> 8) % (i % 2 == 0 ? 256 : 12);
    fuzz::Input input(bytes.data(), bytes.size());
    accepted += int{target(input)};
  }
  CHECK(accepted > 0);
  CHECK(accepted < count);
}

TEST_CASE("seeded DLPack tensors are shared exactly or refused") {
  TrySeededInputs(fuzz::DLPackTarget(), 500);
}

TEST_CASE("seeded device names resolve only if they spell a device") {
  TrySeededInputs(fuzz::DeviceNamesTarget(), 1000);
}

#ifdef GANGWAY_TEST_FRAMEWORKS
TEST_CASE("seeded attributes give results or an error") {
  TrySeededInputs(fuzz::AttributesTarget(), 500);
}
#endif

TEST_CASE("the error for a device name is text, whatever bytes the name has") {
  Fails(MakeRuntime({})->FindDevice("gpu\xf4\n"), {R"("gpu\xf4\n")"});
}

}  // namespace
}  // namespace gangway::test
