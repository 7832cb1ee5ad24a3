// Every dtype in every awkward layout, as views of one block of bytes on the host or a GPU.
#ifndef GANGWAY_TESTS_GPU_RUNTIME_LAYOUTS_H_
#define GANGWAY_TESTS_GPU_RUNTIME_LAYOUTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/checks.h"

namespace gangway::test {

struct ViewCase {
  // Enough for every view of the widest dtype. Each byte is a valid bool, too.
  static DenseHostTensor Block(DType dtype) {
    return Pattern(dtype == DType::kBool ? DType::kBool : DType::kUInt8, {640});
  }

  template <typename Dense>
  Dense Of(const Dense& block) const {
    return Ok(Dense::Create(block.buffer(), dtype, Ok(Layout::Strided(shape, strides)),
                            first * (BitWidth(dtype) / 8) + misalignment));
  }

  // The view's bytes in row-major order, found without the library's strided copy.
  std::string Expected() const {
    const DenseHostTensor view = Of(Block(dtype));
    const char* data = static_cast<const char*>(view.data());
    if (BitWidth(dtype) < 8) return {data, view.size_bytes()};
    const int64_t element = BitWidth(dtype) / 8;
    std::string bytes;
    for (int64_t i = 0; i < view.num_elements(); ++i) {
      int64_t offset = 0;
      int64_t rest = i;
      for (size_t dim = shape.size(); dim-- > 0; rest /= shape[dim]) {
        offset += rest % shape[dim] * strides[dim];
      }
      bytes.append(data + offset * element, element);
    }
    return bytes;
  }

  void Check(const DenseHostTensor& actual) const {
    CHECK(actual.dtype() == dtype);
    CHECK(actual.shape() == Dims(shape));
    CHECK(BytesOf(actual) == Expected());
  }

  std::string Describe() const { return absl::StrCat(name, " ", dtype); }

  std::string name;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t first = 0;         // in elements
  int64_t misalignment = 0;  // in bytes
  DType dtype = DType::kFloat32;
};

inline std::vector<ViewCase> ViewCases(DType dtype) {
  std::vector<ViewCase> cases = {
      {"rank 0", {}, {}},
      {"empty", {2, 0, 3}, {0, 3, 1}},
      {"compact", {5, 7}, {7, 1}},
      {"size-1 strides", {1, 6, 1}, {99, 1, -7}},
      {"misaligned", {5, 7}, {7, 1}, 0, 1},
      {"transposed", {7, 5}, {1, 7}},
      {"broadcast", {3, 4, 2}, {0, 1, 0}},
      {"reversed", {5, 7}, {-7, -1}, 34},
      {"padded rows", {2, 16}, {20, 1}},
      {"misaligned and strided", {3, 4}, {2, 9}, 1, 3},
  };
  for (ViewCase& view : cases) view.dtype = dtype;
  // A packed dtype can only be compact.
  if (BitWidth(dtype) < 8) cases.resize(5);
  return cases;
}

inline std::vector<DType> DenseDTypes() {
  std::vector<DType> dtypes(AllDTypes().begin(), AllDTypes().end());
  std::erase_if(dtypes, [](DType dtype) { return !IsDense(dtype); });
  return dtypes;
}

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_GPU_RUNTIME_LAYOUTS_H_
