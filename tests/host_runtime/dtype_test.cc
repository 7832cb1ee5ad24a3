// The dtype table, and reading and printing the elements of every dtype.
#include "gangway/dtype.h"

#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "gangway/elements.h"
#include "gangway/string_tensor.h"
#include "gangway/views.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

using namespace std::string_literals;

// The name that dlpack.h gives a type, or nothing if it defines none of that width.
std::string NameInDLPack(int code, int bits) {
  const std::map<int, std::pair<std::string, std::set<int>>> sized = {
      {kDLInt, {"int", {1, 2, 4, 8, 16, 32, 64}}}, {kDLUInt, {"uint", {1, 2, 4, 8, 16, 32, 64}}},
      {kDLFloat, {"float", {16, 32, 64}}},         {kDLBfloat, {"bfloat", {16}}},
      {kDLComplex, {"complex", {32, 64, 128}}},
  };
  const std::map<std::pair<int, int>, std::string> fixed = {
      {{kDLBool, 8}, "bool"},
      {{kDLOpaqueHandle, 64}, "handle"},
      {{kDLFloat8_e3m4, 8}, "float8_e3m4"},
      {{kDLFloat8_e4m3, 8}, "float8_e4m3"},
      {{kDLFloat8_e4m3b11fnuz, 8}, "float8_e4m3b11fnuz"},
      {{kDLFloat8_e4m3fn, 8}, "float8_e4m3fn"},
      {{kDLFloat8_e4m3fnuz, 8}, "float8_e4m3fnuz"},
      {{kDLFloat8_e5m2, 8}, "float8_e5m2"},
      {{kDLFloat8_e5m2fnuz, 8}, "float8_e5m2fnuz"},
      {{kDLFloat8_e8m0fnu, 8}, "float8_e8m0fnu"},
      {{kDLFloat6_e2m3fn, 6}, "float6_e2m3fn"},
      {{kDLFloat6_e3m2fn, 6}, "float6_e3m2fn"},
      {{kDLFloat4_e2m1fn, 4}, "float4_e2m1fn"},
  };
  if (sized.contains(code) && sized.at(code).second.contains(bits)) {
    return sized.at(code).first + std::to_string(bits);
  }
  return fixed.contains({code, bits}) ? fixed.at({code, bits}) : "";
}

DenseHostTensor OfBytes(DType dtype, int64_t count, const std::vector<uint8_t>& bytes) {
  return Ok(DenseHostTensor::FromBytes(dtype, {count}, bytes.data(), bytes.size()));
}

TEST_CASE("each DLPack type is one dense dtype, and no other code or width is any") {
  size_t found = 0;
  for (int code = 0; code < 256; ++code) {
    for (int bits = 0; bits < 256; ++bits) {
      const std::optional<DType> dtype =
          DTypeFromDLPack({static_cast<uint8_t>(code), static_cast<uint8_t>(bits), 1});
      if (!dtype) continue;
      ++found;
      CHECK(std::string(Name(*dtype)) == NameInDLPack(code, bits));
      CHECK(BitWidth(*dtype) == bits);
      const DLDataType back = ToDLPack(*dtype).value();
      CHECK((back.code == code && back.bits == bits && back.lanes == 1));
    }
  }
  CHECK(found == 34);
  CHECK(AllDTypes().size() == found + 2);
}

TEST_CASE("vector lanes, strings and opaque values do not cross DLPack") {
  CHECK_FALSE(DTypeFromDLPack({kDLFloat, 32, 4}));
  CHECK_FALSE(DTypeFromDLPack({kDLFloat, 32, 0}));
  for (const DType dtype : {DType::kString, DType::kOpaque}) {
    CHECK_FALSE(IsDense(dtype));
    CHECK_FALSE(ToDLPack(dtype));
    Fails(DenseHostTensor::Allocate(dtype, {1}), {"cannot hold", Name(dtype)});
  }
  Fails(DenseHostTensor::Allocate(static_cast<DType>(200), {1}), {"cannot hold"});
}

TEST_CASE("the elements of every dense dtype print as their format defines them") {
  using enum DType;
  struct Case {
    int64_t count;
    std::vector<uint8_t> bytes;
    std::string text;
  };
  const std::vector<uint8_t> top64 = {0, 0, 0, 0, 0, 0, 0, 0x80};
  const std::map<DType, Case> cases = {
      {kBool, {3, {0, 1, 2}, "false, true, true"}},
      {kInt1, {9, {0x02, 0x01}, "0, -1, 0, 0, 0, 0, 0, 0, -1"}},
      {kInt2, {4, {0xe4}, "0, 1, -2, -1"}},
      {kInt4, {3, {0x87, 0x0f}, "7, -8, -1"}},
      {kInt8, {2, {0x7f, 0x80}, "127, -128"}},
      {kInt16, {1, {0xfe, 0xff}, "-2"}},
      {kInt32, {1, {0, 0, 0, 0x80}, "-2147483648"}},
      {kInt64, {1, top64, "-9223372036854775808"}},
      {kUInt1, {3, {0x05}, "1, 0, 1"}},
      {kUInt2, {4, {0xe4}, "0, 1, 2, 3"}},
      {kUInt4, {3, {0x87, 0x0f}, "7, 8, 15"}},
      {kUInt8, {1, {0xff}, "255"}},
      {kUInt16, {1, {0xfe, 0xff}, "65534"}},
      {kUInt32, {1, {0, 0, 0, 0x80}, "2147483648"}},
      {kUInt64, {1, top64, "9223372036854775808"}},
      {kFloat4E2M1Fn, {4, {0x71, 0x8b}, "0.5, 6, -1.5, -0"}},
      // The 6-bit codes are 0x01, 0x1f, 0x08 and 0x3f. The middle two straddle bytes.
      {kFloat6E2M3Fn, {4, {0xc1, 0x87, 0xfc}, "0.125, 7.5, 1, -7.5"}},
      {kFloat6E3M2Fn, {4, {0xc1, 0x87, 0xfc}, "0.0625, 28, 0.5, -28"}},
      {kFloat8E3M4, {3, {0x30, 0x6f, 0x70}, "1, 15.5, inf"}},
      {kFloat8E4M3, {3, {0x38, 0x77, 0x78}, "1, 240, inf"}},
      {kFloat8E4M3B11Fnuz, {2, {0x58, 0x7f}, "1, 30"}},
      {kFloat8E4M3Fn, {3, {0x38, 0x7e, 0x7f}, "1, 448, nan"}},
      {kFloat8E4M3Fnuz, {2, {0x40, 0x7f}, "1, 240"}},
      {kFloat8E5M2, {3, {0x3c, 0x7b, 0xfc}, "1, 57344, -inf"}},
      {kFloat8E5M2Fnuz, {2, {0x40, 0x7f}, "1, 57344"}},
      {kFloat8E8M0Fnu, {4, {0x7f, 0x82, 0x00, 0xff}, "1, 8, 5.877472e-39, nan"}},
      {kBFloat16, {2, {0x80, 0x3f, 0x20, 0xc0}, "1, -2.5"}},
      {kFloat16, {2, {0x00, 0x3c, 0xff, 0x7b}, "1, 65504"}},
      {kFloat32, {1, {0xcd, 0xcc, 0xcc, 0x3d}, "0.1"}},
      {kFloat64, {1, {1, 0, 0, 0, 0, 0, 0xf0, 0x3f}, "1.0000000000000002"}},
      {kComplex32, {1, {0x00, 0x3c, 0x00, 0xc0}, "1-2i"}},
      {kComplex64, {1, {0, 0, 0x80, 0x3f, 0, 0, 0, 0x3f}, "1+0.5i"}},
      {kComplex128,
       {1, {0, 0, 0, 0, 0, 0, 0, 0xc0, 1, 0, 0, 0, 0, 0, 0xf0, 0x3f}, "-2+1.0000000000000002i"}},
      {kHandle, {1, top64, "9223372036854775808"}},
  };
  for (const DType dtype : AllDTypes()) {
    if (!IsDense(dtype)) continue;
    const Case& each = cases.at(dtype);
    CHECK(ToString(OfBytes(dtype, each.count, each.bytes)) ==
          absl::StrCat(dtype, "[", each.count, "] on cpu:0 {", each.text, "}"));
  }
}

TEST_CASE("a format with no negative zero reads that code as NaN") {
  using enum DType;
  for (const DType dtype : {kFloat8E4M3B11Fnuz, kFloat8E4M3Fnuz, kFloat8E5M2Fnuz}) {
    CHECK(std::isnan(std::get<double>(Ok(ReadElement(OfBytes(dtype, 1, {0x80}), 0)))));
  }
}

TEST_CASE("an element widens to the alternative that holds it exactly") {
  constexpr uint64_t kLargest = std::numeric_limits<uint64_t>::max();
  CHECK(Ok(ReadElement(Host<uint64_t>({}, {kLargest}), 0)) == Element(kLargest));
  CHECK(Ok(ReadElement(Host<int8_t>({1}, {-3}), 0)) == Element(int64_t{-3}));
  CHECK(Ok(ReadElement(Host({1}, {0.1F}), 0)) == Element(double{0.1F}));
  CHECK(Ok(ReadElement(OfBytes(DType::kBool, 1, {1}), 0)) == Element(true));
  CHECK(Ok(ReadElement(Host<std::complex<float>>({1}, {{1, 2}}), 0)) ==
        Element(std::complex<double>(1, 2)));
}

TEST_CASE("elements are read in row-major order at any strides and alignment") {
  const DenseHostTensor base = Releases().Lend(Iota({2, 3}), /*misalignment=*/1);
  const DenseHostTensor view = Ok(Slice(Ok(Permute(base, {1, 0})), 0, 2, 3, -1));
  CHECK(ToString(view) == "float32[3,2] on cpu:0 {2, 5, 1, 4, 0, 3}");
  Fails(ReadElement(view, 6), {"float32[3,2]", "no element 6"});
  Fails(ReadElement(view, -1), {"no element -1"});
  Fails(ReadElement(Iota({0}), 0), {"no element 0"});
}

TEST_CASE("printing stops at the limit") {
  CHECK(ToString(Iota({5}), 2) == "float32[5] on cpu:0 {0, 1, ...}");
  CHECK(ToString(Iota({2}), 2) == "float32[2] on cpu:0 {0, 1}");
  CHECK(ToString(Iota({2, 0})) == "float32[2,0] on cpu:0 {}");
  CHECK(ToString(Iota({})) == "float32[] on cpu:0 {0}");
}

TEST_CASE("a string tensor keeps any bytes, and prints them escaped") {
  const std::vector<std::string> strings = {"", "a\0z"s, "\xff", "\"\n"};
  const StringHostTensor tensor = Ok(StringHostTensor::Create({2, 2}, strings));
  CHECK(tensor.strings() == strings);
  CHECK(AnyTensor(tensor).size_bytes() == 6);
  CHECK(ToString(tensor) == R"(string[2,2] on cpu:0 {"", "a\x00z", "\xff", "\"\n"})");
}

TEST_CASE("a string tensor has as many strings as its shape") {
  CHECK(Ok(StringHostTensor::Create({}, {"one"})).strings().size() == 1);
  CHECK(Ok(StringHostTensor::Create({3, 0}, {})).strings().empty());
  Fails(StringHostTensor::Create({2}, {"one"}), {"[2]", "holds 2 strings, but 1"});
  Fails(StringHostTensor::Create({-1}, {}), {"negative"});
}

}  // namespace
}  // namespace gangway::test
