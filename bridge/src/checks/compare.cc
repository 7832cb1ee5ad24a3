#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "gangway/elements.h"
#include "outcome.h"

namespace gangway::internal {
namespace {

using Mismatch = Report::Mismatch;
using Role = Observation::Role;

// Room for sums in another order, and none for another formula.
Tolerance DefaultTolerance(DType dtype) {
  using enum DType;
  if (dtype == kFloat64 || dtype == kComplex128) return {1e-9, 1e-10};
  if (dtype == kFloat32 || dtype == kComplex64) return {5e-5, 1e-5};
  if (dtype == kFloat16 || dtype == kComplex32) return {4e-3, 1e-5};
  if (dtype == kBFloat16) return {3e-2, 1e-5};
  const bool is_narrow_float = ToDLPack(dtype)->code >= kDLFloat8_e3m4;
  return {is_narrow_float ? 0.25 : 0, 0};
}

// A tensor's elements in row-major order, a row at a time. A complex one counts as two numbers.
class Rows {
 public:
  explicit Rows(const DenseHostTensor& tensor)
      : compact_(tensor.layout().is_compact() ? tensor : Compacted(tensor)),
        parts_(ToDLPack(tensor.dtype())->code == kDLComplex ? 2 : 1),
        length_(tensor.shape().empty() ? 1 : tensor.shape().back()) {}

  int64_t size() const { return length_ != 0 ? compact_.num_elements() / length_ : 0; }
  bool HasSameBits(const Rows& other) const {
    return compact_.data() == other.compact_.data() ||
           std::memcmp(compact_.data(), other.compact_.data(), compact_.size_bytes()) == 0;
  }

  // A long double holds any integer of 64 bits.
  std::vector<long double> Read(int64_t row) const {
    std::vector<long double> numbers;
    numbers.reserve(length_ * parts_);
    const auto add = [&]<typename T>(T value) {
      if constexpr (std::is_arithmetic_v<T>) {
        numbers.push_back(value);
      } else {
        numbers.insert(numbers.end(), {value.real(), value.imag()});
      }
    };
    for (int64_t i = row * length_; i < (row + 1) * length_; ++i) {
      if (float single = 0; compact_.dtype() == DType::kFloat32) {
        std::memcpy(&single, static_cast<const char*>(compact_.data()) + i * sizeof(float),
                    sizeof(float));
        add(single);
      } else {
        std::visit(add, *ReadElement(compact_, i));
      }
    }
    return numbers;
  }

  std::vector<int64_t> IndexOf(int64_t row, int64_t number) const {
    std::vector<int64_t> index(compact_.shape().size());
    int64_t flat = row * length_ + number / parts_;
    for (size_t dim = index.size(); dim-- > 0; flat /= compact_.shape()[dim])
      index[dim] = flat % compact_.shape()[dim];
    return index;
  }

 private:
  static DenseHostTensor Compacted(const DenseHostTensor& tensor) {
    absl::StatusOr<DenseHostTensor> copy =
        DenseHostTensor::Allocate(tensor.dtype(), tensor.shape());
    if (!copy.ok()) throw std::bad_alloc();
    tensor.CopyTo(*copy->MutableData());
    return *std::move(copy);
  }

  const DenseHostTensor compact_;
  const int64_t parts_;
  const int64_t length_;
};

long double MedianMagnitude(std::vector<long double> numbers) {
  for (long double& each : numbers) each = std::isfinite(each) ? std::abs(each) : 0;
  const auto middle = numbers.begin() + (std::ssize(numbers) - 1) / 2;
  std::ranges::nth_element(numbers, middle);
  return *middle;
}

// The largest finite magnitude, or `enough` if there is one of at least that.
double Peak(const DenseHostTensor& tensor, double enough) {
  const Rows rows(tensor);
  double peak = 0;
  for (int64_t row = 0; row < rows.size() && peak < enough; ++row) {
    for (const long double each : rows.Read(row))
      if (std::isfinite(each)) peak = std::max(peak, static_cast<double>(std::abs(each)));
  }
  return std::min(peak, enough);
}

// A fixed absolute tolerance would pass zeros for a result that is small throughout, as gradients
// are. So it shrinks to a hundredth of the result, but leaves room for the rounding of the inputs.
Tolerance ToleranceFor(const DenseHostTensor& result, const Outcome& outcome) {
  Tolerance tolerance = DefaultTolerance(result.dtype());
  const double peak = Peak(result, 100 * tolerance.absolute);
  if (peak == 100 * tolerance.absolute) return tolerance;
  double smallest_input = 1;
  for (const Observation& each : outcome) {
    if (each.role != Role::kOnlyRead || !each.tensor) continue;
    if (const double input = Peak(*each.tensor, smallest_input); input != 0) smallest_input = input;
  }
  tolerance.absolute = std::max(peak / 100, tolerance.absolute / 10 * smallest_input);
  return tolerance;
}

// 0 for two NaNs.
double Distance(long double a, long double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  const bool finite = std::isfinite(a) && std::isfinite(b);
  return finite ? static_cast<double>(std::min<long double>(std::abs(a - b), DBL_MAX)) : DBL_MAX;
}

// Of the elements that are out of tolerance, the furthest out of place.
std::optional<Mismatch> CompareValues(const DenseHostTensor& expected,
                                      const DenseHostTensor& actual, Tolerance tolerance) {
  if (expected.size_bytes() == 0) return std::nullopt;
  const Rows wanted(expected);
  const Rows given(actual);
  if (wanted.HasSameBits(given)) return std::nullopt;
  Mismatch worst;
  int64_t wrong = 0;
  for (int64_t row = 0; row < wanted.size(); ++row) {
    const std::vector<long double> a = wanted.Read(row);
    const std::vector<long double> b = given.Read(row);
    std::optional<long double> median;
    for (size_t i = 0; i < a.size(); ++i) {
      const double error = Distance(a[i], b[i]);
      const auto is_within = [&](long double scale) {
        return error != DBL_MAX && error <= tolerance.absolute + tolerance.relative * scale;
      };
      if (error == 0 || is_within(std::abs(a[i]))) continue;
      if (!median) median = MedianMagnitude(a);
      if (is_within(*median)) continue;
      ++wrong;
      if (error <= worst.error) continue;
      worst = {.element = wanted.IndexOf(row, static_cast<int64_t>(i)),
               .expected = static_cast<double>(a[i]),
               .actual = static_cast<double>(b[i]),
               .error = error};
    }
  }
  if (wrong == 0) return std::nullopt;
  worst.message = absl::StrFormat(
      "element %s is %.9g, not %.9g; %d of %d differ", ToString(worst.element), worst.actual,
      worst.expected, std::min(wrong, expected.num_elements()), expected.num_elements());
  return worst;
}

std::string Summary(const Observation& seen) {
  constexpr size_t kLongest = 200;
  if (!seen.tensor) return seen.text.substr(0, kLongest);
  return Cat(seen.tensor->dtype(), ToString(seen.tensor->shape()));
}

std::string Summary(const std::optional<Observation::Alias>& alias) {
  if (!alias) return "memory of its own";
  return Cat("a view of ", alias->of, " at byte ", alias->offset, " with strides ",
             ToString(alias->strides));
}

std::optional<Mismatch> CompareOne(const Observation& expected, const Observation& actual,
                                   const Outcome& whole,
                                   const std::map<DType, Tolerance>& tolerances,
                                   Strictness strictness) {
  const auto differs = [&](const char* kind, const std::string& is, const std::string& should) {
    return Mismatch{.kind = expected.role == Role::kResult ? kind : "writes",
                    .message = Cat(expected.place, " is ", is, ", not ", should)};
  };
  const auto differs_as_a_whole = [&](const char* kind) {
    return differs(kind, Summary(actual), Summary(expected));
  };
  if (expected.tensor.has_value() != actual.tensor.has_value())
    return differs_as_a_whole("results");
  if (!expected.tensor)
    return expected.text != actual.text ? std::optional(differs_as_a_whole("values"))
                                        : std::nullopt;
  const DType dtype = expected.tensor->dtype();
  if (dtype != actual.tensor->dtype()) return differs_as_a_whole("dtype");
  if (expected.tensor->shape() != actual.tensor->shape()) return differs_as_a_whole("shape");
  if (strictness.aliasing && expected.alias != actual.alias)
    return differs("aliasing", Summary(actual.alias), Summary(expected.alias));
  if (!strictness.values && expected.role != Role::kOnlyRead) return std::nullopt;

  const Tolerance tolerance =
      tolerances.contains(dtype) ? tolerances.at(dtype) : ToleranceFor(*expected.tensor, whole);
  std::optional<Mismatch> mismatch = CompareValues(*expected.tensor, *actual.tensor, tolerance);
  if (!mismatch) return std::nullopt;
  mismatch->kind = expected.role == Role::kResult ? "values" : "writes";
  mismatch->message =
      Cat(expected.place, expected.role == Role::kOnlyRead ? ", which the op only reads" : "", ": ",
          mismatch->message);
  return mismatch;
}

}  // namespace

std::optional<Mismatch> Compare(const Outcome& expected, const Outcome& actual,
                                const std::map<DType, Tolerance>& tolerances,
                                Strictness strictness) {
  // An argument that is only read can change only where it overlaps one that is written.
  const bool writes = std::ranges::count(expected, Role::kWritten, &Observation::role) != 0;
  for (size_t i = 0; i < std::max(expected.size(), actual.size()); ++i) {
    if (i >= expected.size() || (i < actual.size() && actual[i].place != expected[i].place))
      return Mismatch{.kind = "results", .message = Cat("there should be no ", actual[i].place)};
    if (i >= actual.size())
      return Mismatch{.kind = "results", .message = Cat(expected[i].place, " is missing")};
    const bool exact = expected[i].role == Role::kOnlyRead && !writes && expected[i].tensor;
    const auto mismatch =
        exact ? CompareOne(expected[i], actual[i], expected, {{expected[i].tensor->dtype(), {}}},
                           strictness)
              : CompareOne(expected[i], actual[i], expected, tolerances, strictness);
    if (mismatch) return mismatch;
  }
  return std::nullopt;
}

}  // namespace gangway::internal
