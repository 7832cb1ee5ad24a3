// The elements of a host tensor of any dtype.
#ifndef GANGWAY_ELEMENTS_H_
#define GANGWAY_ELEMENTS_H_

#include <complex>
#include <cstdint>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "gangway/any_tensor.h"

namespace gangway {

// One element, widened without loss.
using Element = std::variant<bool, int64_t, uint64_t, double, std::complex<double>>;

// The element at `index` in row-major order.
absl::StatusOr<Element> ReadElement(const DenseHostTensor& tensor, int64_t index);

// Rounds each of `elements`, which are in row-major order, to a dtype of at least 8 bits. Fails for
// one that would lose more: a fraction, an imaginary part, or the top of an integer.
absl::StatusOr<DenseHostTensor> FromElements(DType dtype, Dims shape,
                                             absl::Span<const Element> elements);

// "float32[3] on cpu:0 {1, 2, 3}". Shows up to `max_elements` of a dense or string host tensor. Any
// other type is only described, since printing must not convert.
std::string ToString(const AnyTensor& tensor, int64_t max_elements = 16);

}  // namespace gangway

#endif  // GANGWAY_ELEMENTS_H_
