#include "reports.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace gangway::simulator {
namespace {

constexpr size_t kMaxWaiting = 1000;

const char* Title(gw_sim_report_kind kind) {
  switch (kind) {
    case GW_SIM_RACE:
      return "race";
    case GW_SIM_EARLY_FREE:
      return "early free";
    case GW_SIM_USE_AFTER_FREE:
      return "use after free";
    case GW_SIM_USE_BEFORE_ALLOC:
      return "use before allocation";
    case GW_SIM_DOUBLE_FREE:
      return "double free";
    case GW_SIM_INVALID_FREE:
      return "invalid free";
    case GW_SIM_OUT_OF_BOUNDS:
      return "out of bounds";
    case GW_SIM_MISALIGNED:
      return "misaligned access";
    case GW_SIM_LEAK:
      return "leak";
    case GW_SIM_WRONG_CONTEXT:
      return "wrong context";
    case GW_SIM_WRONG_DEVICE:
      return "wrong device";
    case GW_SIM_CALL_FROM_CALLBACK:
      return "call from a callback";
    case GW_SIM_BROKEN_CAPTURE:
      return "broken capture";
    case GW_SIM_UNSUPPORTED:
      break;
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
