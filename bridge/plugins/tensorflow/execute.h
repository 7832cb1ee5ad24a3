// Plans, prepares and runs calls. plugin_abi.h gives each function's contract.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_EXECUTE_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_EXECUTE_H_

#include "absl/container/inlined_vector.h"
#include "catalog.h"

// What calls that are alike have in common. Checking arguments, setting attributes and choosing a
// device cost as much as a small kernel.
struct gw_prepared {
  struct Output {
    int count;
    bool is_list;
  };

  gangway::tf::OpPtr op;  // has its device and attributes, and between runs no inputs; or is null
  // What Gangway cannot see in telling calls apart.
  const gangway::tf::Device* device = nullptr;
  absl::InlinedVector<TF_DataType, 2> opaque_types;

  absl::InlinedVector<int, 4> inputs;  // each input's index among the arguments
  absl::InlinedVector<Output, 2> outputs;
  int num_results = 0;  // in all outputs together
  bool reusable = false;
};

namespace gangway::tf {

void Prepare(Catalog& catalog, const Op& op, const gw_call& call, gw_prepared& prepared);
void Execute(Catalog& catalog, const Op& op, const gw_call& call, gw_result_sink& sink);
// In planning.cc.
void Effects(Catalog& catalog, const Op& op, const gw_call& call, std::span<uint8_t> flags);
void Place(Catalog& catalog, const Op& op, const gw_call& call, std::span<uint8_t> flags);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_EXECUTE_H_
