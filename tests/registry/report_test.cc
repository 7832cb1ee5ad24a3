// The ledger, and its report as a table and as JSON.
#include "gangway/report.h"

#include <set>

#include "tests/registry/types.h"

namespace gangway::test {
namespace {

Report SampleReport() {
  return {
      .native_ops = 1,
      .fallback_ops = 2,
      .bytes_shared = 3 << 20,
      .bytes_copied = 1536,
      .host_syncs = 5,
      .ops = {{"tf.Conv2D", 3, 2, 2, 1, 500'000, 2'000'000, 6, 7, 8, 14, 15, 0.25, 0, 0}},
      .conversions = {{"upload", "a", "b", 9, 1500, 10, 11, 12}},
      .copies = {{"a", "b", CopyReason::kOtherDevice, 13, uint64_t{1} << 63}},
  };
}

TEST_CASE("the ledger counts each conversion, and sums copies by types and reason") {
  Registry registry;
  Ok(Link<DenseHostTensor, A>(registry, Cost::kShare));
  Ok(Link<A, B>(registry, Cost::kCopy, "old"));
  Ok(registry.Convert(Iota({1}), "dense_host", {.copy = CopyPolicy::kAlways}));
  Ok(registry.Convert(Iota({2}), "b"));
  Ok(Link<A, B>(registry, Cost::kCopy, "new", /*replace=*/true));
  Ok(registry.Convert(Iota({4}), "b"));

  const Report report = registry.report();
  CHECK((report.bytes_shared == 24 && report.bytes_copied == 28 && report.host_syncs == 0));
  std::string rows;
  for (const Report::Conversion& row : report.conversions) {
    absl::StrAppend(&rows, row.name, " ", row.calls, " ", row.bytes_shared, " ", row.bytes_copied,
                    "; ");
  }
  CHECK(rows == "copy_on_host 1 0 4; dense_host>a 2 24 0; new 1 0 16; old 1 0 8; ");
  rows.clear();
  for (const Report::Copy& row : report.copies) {
    absl::StrAppend(&rows, row.from, ">", row.to, " ", Name(row.reason), " ", row.count, " ",
                    row.bytes, "; ");
  }
  CHECK(rows == "a>b format 2 24; dense_host>dense_host requested 1 4; ");
}

TEST_CASE("a host sync is counted, or refused where it is forbidden") {
  for (const bool allowed : {true, false}) {
    Registry registry(internal::Environment{.allow_host_syncs = allowed});
    Ok(registry.Add("waits", Cost::kShare,
                    [](const A& tensor, const ConversionContext& context) -> absl::StatusOr<B> {
                      GW_RETURN_IF_ERROR(context.RecordHostSync());
                      return B(tensor);
                    }));
    const Async<AnyTensor> result = registry.Convert(A(Iota({1})), "b");
    allowed ? Ok(result.Await().status()) : Fails(result, {"waits", "allow_host_syncs"});
    CHECK(registry.report().host_syncs == (allowed ? 1 : 0));
  }
}

TEST_CASE("ops are listed by their time in fallback, until the ledger is reset") {
  internal::Ledger ledger;
  ledger.Op("looked up, but never run");
  ledger.Op("a native").native_calls.Add(9);
  ledger.Op("a native").native_ns.Add(900);
  ledger.Op("frequent").fallback_calls.Add(5);
  ledger.Op("frequent").fallback_ns.Add(50);
  internal::OpCounters& slow = ledger.Op("slow");
  slow.fallback_calls.Add();
  slow.native_calls.Add();
  slow.fallback_ns.Add(100);
  ledger.Conversion("up", "a", "b").RecordCopy(CopyReason::kNoDeviceKernel, 64, &slow);

  const Report report = ledger.Snapshot(/*reset=*/true);
  CHECK((report.native_ops == 10 && report.fallback_ops == 6 && report.bytes_copied == 64));
  REQUIRE(report.ops.size() == 3);
  CHECK((report.ops[0].name == "slow" && report.ops[1].name == "frequent"));
  CHECK((report.ops[0].calls == 2 && report.ops[0].bytes_copied == 64));
  CHECK(ledger.Snapshot(/*reset=*/false).ToJson() == Report().ToJson());
}

TEST_CASE("the JSON has every field under its own name") {
  CHECK(SampleReport().ToJson() ==
        R"({"native_ops":1,"fallback_ops":2,"bytes_shared":3145728,"bytes_copied":1536,)"
        R"("host_syncs":5,"ops":[{"name":"tf.Conv2D","calls":3,"fallback_calls":2,)"
        R"("declined_calls":2,"host_placed_calls":1,"native_ns":500000,"fallback_ns":2000000,)"
        R"("bytes_shared":6,"bytes_copied":7,"host_syncs":8,"steady_native_ns":14,)"
        R"("steady_fallback_ns":15,"time_share":0.25,"verified_calls":0,"mismatched_calls":0,)"
        R"("signatures":[],"declines":[]}],)"
        R"("conversions":[{"name":"upload","from":"a","to":"b","calls":9,"ns":1500,)"
        R"("bytes_shared":10,"bytes_copied":11,"host_syncs":12}],)"
        R"("copies":[{"from":"a","to":"b","reason":"other-device","count":13,)"
        R"("bytes":9223372036854775808}],"mismatches":[]})");
}

TEST_CASE("the JSON stays valid whatever bytes a name has") {
  const std::string json = Report{.ops = {{.name = "a\"\\\n\xff"}}}.ToJson();
  CHECK(json.find("\"name\":\"a\\\"\\\\\\n\uFFFD\"") != std::string::npos);
}

TEST_CASE("the table has aligned columns and readable units, and no empty section") {
  CHECK(SampleReport().ToTable() ==
        R"(ops: 1 native, 2 fallback; shared: 3.0 MiB; copied: 1.5 KiB; host syncs: 5

op (port from the top)  calls  fallback    time  share  copied  why
tf.Conv2D                   3         2  2.5 ms  25.0%     7 B  2 declined, 1 moved to host

conversion  calls    time  shared  copied  syncs
upload          9  1.5 us    10 B    11 B     12

copy from  to  reason        count    bytes
a          b   other-device     13  8.0 EiB
)");
  CHECK(Report().ToTable() ==
        "ops: 0 native, 0 fallback; shared: 0 B; copied: 0 B; host syncs: 0\n");
}

TEST_CASE("each reason for a copy has a name of its own") {
  std::set<std::string_view> names;
  for (size_t reason = 0; reason < internal::kNumCopyReasons; ++reason) {
    names.insert(Name(static_cast<CopyReason>(reason)));
  }
  CHECK(names.size() == internal::kNumCopyReasons);
  CHECK(Name(CopyReason::kAssign) == "assign");
}

}  // namespace
}  // namespace gangway::test
