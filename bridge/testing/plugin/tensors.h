// The tensors that the checks lend to a plugin, and the owners that show when it lets go of them.
#ifndef GANGWAY_BRIDGE_TESTING_PLUGIN_TENSORS_H_
#define GANGWAY_BRIDGE_TESTING_PLUGIN_TENSORS_H_

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "bridge/testing/samples.h"
#include "subject.h"

namespace gangway::testing {

using Floats = std::vector<float>;

// Counts the drops of the owners that it hands out, which it must outlive.
class Drops {
 public:
  gw_owner AbiOwner();
  std::shared_ptr<void> Owner();

  void ExpectNone(std::string_view while_what) const;
  // A plugin may drop an owner on another thread, so this waits a little for them.
  void ExpectAll() const;

 private:
  std::atomic<int> lent_ = 0;
  std::atomic<int> dropped_ = 0;
};

// The elements that an allocation needs for any sample.
inline constexpr int64_t kRoom = 7200;

// Within the plugin's highest rank, in every arrangement. Only float32 comes in every shape.
std::vector<Sample> SamplesOf(const Subject& subject, DType dtype);
// The sample, laid over `memory` in a buffer of its own that also holds `owner`.
DenseTensor Place(const Sample& sample, const DenseTensor& memory,
                  const std::shared_ptr<void>& owner = nullptr);
DenseHostTensor PlaceOnHost(const Sample& sample, const DenseTensor& memory);

// float32 0, 1, 2 and so on.
DenseHostTensor Counting(Dims shape);
// kRoom elements, of bytes that are valid in the dtype.
DenseHostTensor Noise(DType dtype);
// Six strings: empty, with a NUL, not UTF-8, and too long to be stored inline.
std::vector<std::string> AwkwardStrings();

void ExpectFloats(const DenseHostTensor& tensor, const Floats& expected, std::string_view what);
// The same dtype, shape and bits.
void ExpectSame(const DenseHostTensor& tensor, const DenseHostTensor& expected,
                std::string_view what);

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_PLUGIN_TENSORS_H_
