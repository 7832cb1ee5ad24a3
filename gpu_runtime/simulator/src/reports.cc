#include "reports.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <utility>

namespace gangway::simulator {
namespace {

constexpr size_t kMaxWaiting = 1000;

constexpr std::pair<gw_sim_report_kind, const char*> kTitles[] = {
    {GW_SIM_RACE, "race"},
    {GW_SIM_EARLY_FREE, "early free"},
    {GW_SIM_USE_AFTER_FREE, "use after free"},
    {GW_SIM_USE_BEFORE_ALLOC, "use before allocation"},
    {GW_SIM_DOUBLE_FREE, "double free"},
    {GW_SIM_INVALID_FREE, "invalid free"},
    {GW_SIM_OUT_OF_BOUNDS, "out of bounds"},
    {GW_SIM_MISALIGNED, "misaligned access"},
    {GW_SIM_LEAK, "leak"},
    {GW_SIM_WRONG_CONTEXT, "wrong context"},
    {GW_SIM_WRONG_DEVICE, "wrong device"},
    {GW_SIM_CALL_FROM_CALLBACK, "call from a callback"},
    {GW_SIM_BROKEN_CAPTURE, "broken capture"},
};

const char* Title(gw_sim_report_kind kind) {
  for (const auto& [titled, title] : kTitles) {
    if (titled == kind) return title;
  }
  return "not simulated";
}

}  // namespace

std::string Hex(uint64_t value) {
  char text[19];
  std::snprintf(text, sizeof text, "0x%" PRIx64, value);
  return text;
}

void Reports::Add(gw_sim_report_kind kind, const std::string& message) {
  if (waiting_.size() == kMaxWaiting) return;
  gw_sim_report& report = waiting_.emplace_back();
  report.kind = kind;
  (Title(kind) + (": " + message)).copy(report.message, sizeof report.message - 1);
  if (const char* log = std::getenv("GANGWAY_SIMULATOR_LOG")) {
    std::ofstream(log, std::ios::app) << report.message << '\n';
  }
}

void Reports::Fail(CUresult error, gw_sim_report_kind kind, const std::string& message) {
  Add(kind, message);
  throw Failure{error};
}

bool Reports::Take(gw_sim_report& report) {
  if (waiting_.empty()) return false;
  report = waiting_.front();
  waiting_.pop_front();
  return true;
}

}  // namespace gangway::simulator
