// Times each row beside its peer, in short runs that Google Benchmark interleaves at random, and
// prints the medians. Takes --json, and Google Benchmark's own flags.
#include <benchmark/benchmark.h>

#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "rows.h"

namespace gangway::bench {
namespace {

class Medians final : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      // With one repetition there is no median. With more, it comes last.
      if (run.run_type == Run::RT_Iteration || run.aggregate_name == "median") {
        ns[run.run_name.function_name] = run.GetAdjustedRealTime();
      }
    }
  }

  std::map<std::string, double> ns;
};

void Register(const std::string& name, const Row::Work& work) {
  work();  // the first call instantiates kernels and plans routes
  benchmark::RegisterBenchmark(name, [&work](benchmark::State& state) {
    for ([[maybe_unused]] auto iteration : state) work();
  })->UseRealTime();
}

void Print(const std::vector<Row>& rows, const Medians& medians, bool json) {
  std::vector<std::string> lines;
  for (const Row& row : rows) {
    const auto ours = medians.ns.find(row.name + "/ours");
    const auto peer = medians.ns.find(row.name + "/peer");
    if (ours == medians.ns.end() || peer == medians.ns.end()) continue;  // filtered out
    const double ratio = ours->second / peer->second;
    lines.push_back(
        json ? absl::StrFormat(
                   R"({"name":"%s","ours_ns":%.1f,"peer":"%s","peer_ns":%.1f,"ratio":%.3f})",
                   row.name, ours->second, row.peer_name, peer->second, ratio)
             : absl::StrFormat("%-22s %12.0f %12.0f %6.2f  %s", row.name, ours->second,
                               peer->second, ratio, row.peer_name));
  }
  if (json) {
    std::cout << "[" << absl::StrJoin(lines, ",\n ") << "]\n";
  } else {
    std::cout << absl::StrFormat("%-22s %12s %12s %6s  peer\n", "name", "ours (ns)", "peer (ns)",
                                 "ratio")
              << absl::StrJoin(lines, "\n") << "\n";
  }
}

int Main(std::vector<std::string> words) {
  const bool json = std::erase(words, "--json") != 0;
  words.insert(words.begin() + 1, {"--benchmark_repetitions=101", "--benchmark_min_time=0.01s",
                                   "--benchmark_enable_random_interleaving=true"});
  std::vector<char*> argv;
  argv.reserve(words.size());
  for (std::string& word : words) argv.push_back(word.data());
  int argc = static_cast<int>(argv.size());
  benchmark::Initialize(&argc, argv.data());
  if (benchmark::ReportUnrecognizedArguments(argc, argv.data())) return 2;

  std::vector<Row> rows;
  AddTensorFlowRows(rows);
  for (const Row& row : rows) {
    Register(row.name + "/ours", row.ours);
    Register(row.name + "/peer", row.peer);
  }
  Medians medians;
  benchmark::RunSpecifiedBenchmarks(&medians);
  Print(rows, medians, json);
  return 0;
}

}  // namespace
}  // namespace gangway::bench

int main(int argc, char** argv) {
  try {
    return gangway::bench::Main({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
