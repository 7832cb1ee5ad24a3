#include "gangway/dtype.h"

#include <algorithm>

#include "dtype_table.h"

namespace gangway {
namespace {

using internal::kDTypeTable;
using internal::RowOf;

constexpr auto kAll = [] {
  std::array<DType, kDTypeTable.size()> all{};
  std::ranges::transform(kDTypeTable, all.begin(), &internal::DTypeRow::dtype);
  return all;
}();
static_assert(std::ranges::is_sorted(kAll) &&
                  kAll.size() == static_cast<size_t>(DType::kOpaque) + 1,
              "the table has one row per dtype, in the enum's order");

constexpr size_t kNumCodes = kDLFloat4_e2m1fn + 1;
constexpr size_t kMaxBits = 128;
constexpr auto kByCodeAndBits = [] {
  std::array<std::array<DType, kMaxBits + 1>, kNumCodes> index{};
  for (auto& by_bits : index) by_bits.fill(DType::kOpaque);
  for (const internal::DTypeRow& row : kDTypeTable) {
    if (row.bits != 0) index[row.code][row.bits] = row.dtype;
  }
  return index;
}();

}  // namespace

absl::Span<const DType> AllDTypes() { return kAll; }

std::string_view Name(DType dtype) { return RowOf(dtype).name; }

std::optional<DType> DTypeNamed(std::string_view name) {
  for (const internal::DTypeRow& row : internal::kDTypeTable) {
    if (row.name == name) return row.dtype;
  }
  return std::nullopt;
}

int BitWidth(DType dtype) { return RowOf(dtype).bits; }

std::optional<DLDataType> ToDLPack(DType dtype) {
  const internal::DTypeRow& row = RowOf(dtype);
  if (row.bits == 0) return std::nullopt;
  return DLDataType{static_cast<uint8_t>(row.code), row.bits, 1};
}

std::optional<DType> DTypeFromDLPack(DLDataType dtype) {
  if (dtype.lanes != 1 || dtype.code >= kNumCodes || dtype.bits > kMaxBits) return std::nullopt;
  const DType found = kByCodeAndBits[dtype.code][dtype.bits];
  if (found == DType::kOpaque) return std::nullopt;
  return found;
}

}  // namespace gangway
