// Times each row beside its peer. Usage: gangway_bench [--json] [ROW...]
//
// The two take turns a millisecond at a time, so that both see the same drifts in the machine's
// speed. Google Benchmark's random interleaving is too coarse for that on shared cores.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "rows.h"

namespace gangway::bench {
namespace {

constexpr int kTurns = 1001;
constexpr double kTurnNs = 1e6;

double NsPerCall(const Row::Work& work, int calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) work();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
             .count() /
         calls;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

std::string Measure(const Row& row, bool json) {
  NsPerCall(row.ours, 100);  // the first calls instantiate kernels and plan routes
  NsPerCall(row.peer, 100);
  const int calls = static_cast<int>(kTurnNs / NsPerCall(row.peer, 100)) + 1;
  std::vector<double> our_turns;
  std::vector<double> peer_turns;
  for (int turn = 0; turn < kTurns; ++turn) {
    our_turns.push_back(NsPerCall(row.ours, calls));
    peer_turns.push_back(NsPerCall(row.peer, calls));
  }
  const double ours = Median(our_turns);
  const double peer = Median(peer_turns);
  if (!json)
    return absl::StrFormat("%-26s %10.0f %10.0f %6.2f  %s", row.name, ours, peer, ours / peer,
                           row.peer_name);
  return absl::StrFormat(R"({"name":"%s","ours_ns":%.1f,"peer":"%s","peer_ns":%.1f,"ratio":%.3f})",
                         row.name, ours, row.peer_name, peer, ours / peer);
}

void Main(std::vector<std::string> names) {
  const bool json = std::erase(names, "--json") != 0;
  std::vector<Row> rows;
  AddTensorFlowRows(rows);
  for (const std::string& name : names) {
    if (std::ranges::count(rows, name, &Row::name) == 0)
      throw std::runtime_error("there is no row " + name);
  }
  std::vector<std::string> lines;
  for (const Row& row : rows) {
    if (names.empty() || std::ranges::count(names, row.name) != 0)
      lines.push_back(Measure(row, json));
  }
  if (json) {
    std::cout << "[" << absl::StrJoin(lines, ",\n ") << "]\n";
  } else {
    std::cout << absl::StrFormat("%-26s %10s %10s %6s  peer\n", "name", "ours (ns)", "peer (ns)",
                                 "ratio")
              << absl::StrJoin(lines, "\n") << "\n";
  }
}

}  // namespace
}  // namespace gangway::bench

int main(int argc, char** argv) {
  try {
    gangway::bench::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
