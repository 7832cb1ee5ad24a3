// A trace file for a test, and the events in it.
#ifndef GANGWAY_TESTS_BRIDGE_CORE_TRACES_H_
#define GANGWAY_TESTS_BRIDGE_CORE_TRACES_H_

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "llvm/Support/JSON.h"
#include "tests/support/checks.h"

namespace gangway::test {

struct TraceEvent {
  bool Contains(const TraceEvent& inner) const {
    return track == inner.track && start <= inner.start && inner.end <= end;
  }

  std::string category;
  std::string name;
  std::string track;  // its name
  double start;
  double end;
  std::map<std::string, std::string> args;
};

class TraceFile {
 public:
  TraceFile() { close(mkstemp(path.data())); }
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile() { unlink(path.c_str()); }

  // Ends the test unless the file is valid JSON in UTF-8.
  std::vector<TraceEvent> Events(std::string_view category) const {
    std::ifstream file(path);
    const std::string text(std::istreambuf_iterator<char>(file), {});
    auto json = llvm::json::parse(text);
    INFO((json ? "" : llvm::toString(json.takeError())));
    REQUIRE(static_cast<bool>(json));
    std::map<int64_t, std::string> tracks;
    std::vector<TraceEvent> events;
    for (const llvm::json::Value& item : *json->getAsObject()->getArray("traceEvents")) {
      const llvm::json::Object& event = *item.getAsObject();
      const std::string name = event.getString("name")->str();
      std::map<std::string, std::string> args;
      if (const llvm::json::Object* given = event.getObject("args")) {
        for (const auto& [key, value] : *given) {
          args[key.str()] = value.getAsString() ? value.getAsString()->str()
                                                : std::to_string(*value.getAsInteger());
        }
      }
      if (name == "thread_name") tracks[*event.getInteger("tid")] = args["name"];
      if (event.getString("cat").value_or("").str() != category) continue;
      const double start = *event.getNumber("ts");
      events.push_back({std::string(category), name, tracks.at(*event.getInteger("tid")), start,
                        start + event.getNumber("dur").value_or(0), std::move(args)});
    }
    return events;
  }

  // The first of that category and name.
  TraceEvent Find(std::string_view category, std::string_view name) const {
    const std::vector<TraceEvent> events = Events(category);
    const auto found = std::ranges::find(events, name, &TraceEvent::name);
    INFO(absl::StrCat(category, ": ", name));
    REQUIRE(found != events.end());
    return *found;
  }

  std::string path = std::filesystem::temp_directory_path() / "gangway_trace_XXXXXX";
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_CORE_TRACES_H_
