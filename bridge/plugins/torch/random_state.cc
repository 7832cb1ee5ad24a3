// Saves and restores the generators that a call could draw on.
#include <ATen/Context.h>

#include <cstring>
#include <mutex>
#include <span>

#include "carrier.h"
#include "dispatch.h"
#include "error.h"
#include "tensors.h"
#include "types.h"

namespace gangway::pytorch {
namespace {

std::vector<at::Generator> GeneratorsOf(const gw_call& call) {
  std::vector<at::Generator> generators = {at::globalContext().defaultGenerator(c10::kCPU)};
  if (call.device.device_type == kDLCUDA && at::hasCUDA())
    generators.push_back(at::globalContext().defaultGenerator(ToTorch(call.device)));
  for (const gw_value& argument : std::span(call.args, call.num_args)) {
    if (argument.kind != GW_VALUE_TENSOR || argument.as.tensor.handle == nullptr) continue;
    const c10::IValue* carried = CarriedBy(*FromHandle(argument.as.tensor.handle));
    if (carried != nullptr && carried->isGenerator()) generators.push_back(carried->toGenerator());
  }
  return generators;
}

}  // namespace

void GetRandomState(const gw_call& call, gw_bytes_sink* states) {
  const OwnCalls own_calls;
  for (at::Generator& generator : GeneratorsOf(call)) {
    const std::scoped_lock lock(generator.mutex());
    const at::Tensor state = generator.get_state();
    states->add(states, {static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
  }
}

void SetRandomState(const gw_call& call, const gw_bytes* states) {
  const OwnCalls own_calls;
  for (at::Generator& generator : GeneratorsOf(call)) {
    const gw_bytes saved = *states++;
    const std::scoped_lock lock(generator.mutex());
    const at::Tensor state = generator.get_state();
    if (state.nbytes() != saved.size) Fail(GW_INVALID_ARGUMENT, "a random state has another size");
    if (std::memcmp(state.const_data_ptr(), saved.data, saved.size) == 0) continue;
    std::memcpy(state.mutable_data_ptr(), saved.data, saved.size);
    generator.set_state(state);
  }
}

}  // namespace gangway::pytorch
