// gangway routes: the conversion graph.
#include <algorithm>
#include <iostream>
#include <tuple>

#include "absl/strings/str_replace.h"
#include "host_runtime/internal/base/text.h"
#include "loading.h"

namespace gangway::cli {
namespace {

struct CostStyle {
  const char* word;
  const char* line;  // in Graphviz
};

CostStyle StyleOf(Cost cost) {
  constexpr CostStyle kStyles[] = {{"share", "solid"}, {"copy", "dashed"}, {"transfer", "dotted"}};
  return kStyles[static_cast<size_t>(cost)];
}

void PrintAsTable(const std::vector<ConversionInfo>& conversions) {
  std::vector<std::vector<std::string>> rows = {{"from", "to", "cost", "conversion"}};
  for (const auto& [name, from, to, cost] : conversions) {
    rows.push_back({from, to, StyleOf(cost).word, name});
  }
  PrintTable(rows);
}

void PrintAsDot(const std::vector<ConversionInfo>& conversions) {
  const auto escape = [](std::string_view text) {
    return absl::StrReplaceAll(std::string(text), {{"\\", "\\\\"}, {"\"", "\\\""}});
  };
  std::cout << "digraph gangway {\n  rankdir=LR;\n  node [shape=box];\n";
  for (const auto& [name, from, to, cost] : conversions) {
    std::cout << "  \"" << escape(from) << "\" -> \"" << escape(to) << "\" [label=\""
              << escape(name) << "\\n(" << StyleOf(cost).word << ")\", style=" << StyleOf(cost).line
              << "];\n";
  }
  std::cout << "}\n";
}

Exit RunRoutes(const Arguments& arguments) {
  const std::string format = arguments.Last("format").value_or("table");
  if (format != "table" && format != "dot") {
    return UsageError(arguments.command, internal::Cat("--format is table or dot, not ", format));
  }
  const std::optional<std::string> driver = arguments.Last(kDriverOption.name);
  const absl::StatusOr<Ref<Gpu>> gpu = OpenGpu({.driver = driver.value_or("")});
  if (!gpu.ok() && driver) return Failure(internal::MessageOf(gpu.status()));
  if (!gpu.ok()) Warn(internal::Cat("a GPU's conversions are left out: ", gpu.status().message()));
  const auto runtime = RuntimeFor(arguments, gpu.value_or(nullptr));
  if (!runtime.ok()) return Failure(internal::MessageOf(runtime.status()));

  std::vector<ConversionInfo> conversions = (*runtime)->registry().ListConversions();
  std::ranges::sort(conversions, {}, [](const ConversionInfo& conversion) {
    return std::tie(conversion.from, conversion.to, conversion.cost);
  });
  (format == "dot" ? PrintAsDot : PrintAsTable)(conversions);
  return Exit::kSuccess;
}

}  // namespace

Command RoutesCommand() {
  return {
      "routes",
      "",
      "show the conversion graph, as a table or for Graphviz",
      R"(Shows each conversion between two tensor types, and whether it shares memory, copies it, or
transfers it to another device. A route is the cheapest chain of them.

  gangway routes --format dot | dot -Tsvg > routes.svg
)",
      {{"format", "FORMAT", "table (the default), or dot for Graphviz"},
       kDriverOption,
       kPluginOption,
       kKernelsOption},
      RunRoutes};
}

}  // namespace gangway::cli
