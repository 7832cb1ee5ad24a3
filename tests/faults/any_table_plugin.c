// A plugin whose table is whatever a test has put in gw_test_table.
#include "gangway/plugin_abi.h"

GW_EXPORT const gw_plugin* gw_test_table;

const gw_plugin* gw_get_plugin(void) { return gw_test_table; }
