// Random programs of pure, in-place and view ops. Each is run in plain ATen as it is written, so
// its tensors are Atens that hold the right results.
#ifndef GANGWAY_TESTS_BRIDGE_TORCH_PROGRAM_H_
#define GANGWAY_TESTS_BRIDGE_TORCH_PROGRAM_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gangway/context.h"
#include "tests/bridge/torch/aten.h"

namespace gangway::test {

struct Program {
  struct Step {
    enum Kind { kInput, kOp, kConvert, kDrop };

    Kind kind = kOp;
    std::string name;  // of the op, or of the tensor type to convert to
    std::vector<Value> args;
    std::vector<Attr> attrs;
    std::vector<TensorHandle> results;
    bool fails = false;
    std::optional<CopyPolicy> copy;
    std::optional<DenseHostTensor> input;
    bool adopted = false;  // whether the input is a PyTorch user's
  };

  std::vector<Step> steps;
  std::vector<TensorHandle> outputs;  // the tensors that were never dropped
  std::string listing;
  std::map<const void*, size_t> numbers;  // in the listing, by the state of each tensor's handle
};

// What a program may use besides ATen.
struct Partners {
  bool reference;
  bool tensorflow;
  bool gpu;
};

// Its random ops draw from PyTorch's generator, after SeedAten(seed).
Program MakeProgram(uint32_t seed, const Partners& partners);

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_TORCH_PROGRAM_H_
