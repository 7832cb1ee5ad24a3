// Plugins made of another plugin's table.
#ifndef GANGWAY_TESTS_FAULTS_TABLES_H_
#define GANGWAY_TESTS_FAULTS_TABLES_H_

#include <string>
#include <string_view>

#include "gangway/plugin_abi.h"
#include "gangway/runtime.h"
#include "tests/faults/faults.h"

namespace gangway::test {

// A file of the build, by its path from the root of that.
std::string Built(std::string_view path);

// The table of "reference", "tensorflow", "torch" or "variant".
const gw_plugin& TableOf(std::string_view plugin);

absl::Status LoadTable(Runtime& runtime, const gw_plugin* table, const PluginOptions& options = {});

// `inner`, with each function that can fail as the site "plugin.<function>", and with an account in
// `faults` of every reference that crosses. Only the latest such table may be in use.
gw_plugin FaultyTable(const gw_plugin& inner, Faults& faults);
// Another reference to a handle of that table's, as the framework's user would take one.
void* RetainHandle(void* handle);
void ReleaseHandle(void* handle);

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_FAULTS_TABLES_H_
