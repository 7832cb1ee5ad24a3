// Times the C++ rows beside their peers, and prints a line of JSON for each. run.py presents them.
// Usage: gangway_bench_FRAMEWORK --list | ROW...
//
// The two take turns, so that both see the same drifts in the machine's speed. Google Benchmark's
// random interleaving is too coarse for that on shared cores.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "absl/strings/str_format.h"
#include "rows.h"

namespace gangway::bench {
namespace {

constexpr double kTurnNs = 1e6;  // or one call, if that is longer
constexpr std::chrono::seconds kRowTime(2);
constexpr double kHandOverNs = 10e6;  // longer than run.py lets OpenMP's idle workers spin
constexpr size_t kFewestTurns = 21;

double NsPerCall(const std::function<void()>& work, int calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) work();
  const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
  return time.count() / calls;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Runs the work until it has warmed up, and gives the calls that fill a turn.
int CallsPerTurn(const std::function<void()>& work) {
  NsPerCall(work, 3);  // the first calls instantiate kernels and plan routes
  int calls = 1;
  while (NsPerCall(work, calls) * calls < kTurnNs) calls *= 2;
  return calls;
}

void Measure(const Row& row) {
  const Contest contest = row.set_up();
  CallsPerTurn(contest.ours);
  const int calls = CallsPerTurn(contest.peer);
  std::vector<double> our_turns;
  std::vector<double> peer_turns;
  const auto turn = [&](const std::function<void()>& work) {
    // Meanwhile the other side's workers stop spinning, and this side's wake up.
    for (double spent = 0; contest.both_have_workers && spent < kHandOverNs;)
      spent += NsPerCall(work, 1);
    return NsPerCall(work, calls);
  };
  const auto end = std::chrono::steady_clock::now() + kRowTime;
  while (std::chrono::steady_clock::now() < end || our_turns.size() < kFewestTurns) {
    our_turns.push_back(turn(contest.ours));
    peer_turns.push_back(turn(contest.peer));
  }
  const double ours = Median(our_turns) / contest.our_steps;
  const double peer = Median(peer_turns) / contest.peer_steps;
  absl::PrintF(R"({"name":"%s","ours_ns":%.1f,"peer":"%s","peer_ns":%.1f,"ratio":%.3f})"
               "\n",
               row.name, ours, row.peer, peer, ours / peer);
  std::fflush(stdout);
}

void Main(const std::vector<std::string>& names) {
  std::vector<Row> rows;
  for (const auto group : {GANGWAY_ROW_GROUPS})
    std::ranges::move(group(), std::back_inserter(rows));
  for (const std::string& name : names) {
    if (name == "--list") {
      for (const Row& row : rows) std::cout << row.name << "\n";
    } else if (const auto row = std::ranges::find(rows, name, &Row::name); row != rows.end()) {
      Measure(*row);
    } else {
      throw std::runtime_error("there is no row " + name);
    }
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
