// One thread of the soak: it issues random programs, and checks every result against a model.
#ifndef GANGWAY_TESTS_SOAK_WORKER_H_
#define GANGWAY_TESTS_SOAK_WORKER_H_

#include <atomic>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/runtime.h"

namespace soak {

// A tensor, perhaps pending, and the values that it must have.
struct Known {
  gangway::TensorHandle tensor;
  std::vector<float> values;
  std::string origin;
};

// What the workers share.
struct Load {
  gangway::Runtime* runtime = nullptr;
  std::vector<std::string> plugins;
  std::vector<Known> weights;  // one of each size, which every worker reads and none writes

  std::atomic<int64_t> checked = 0;
  std::atomic<int64_t> cancelled = 0;
  std::atomic<int64_t> wrong = 0;
  std::atomic<int64_t> foreign_tensors = 0;  // imported, and not yet deleted
};

std::vector<Known> MakeWeights();

class Worker {
 public:
  Worker(Load& load, uint32_t seed) : load_(load), runtime_(*load.runtime), random_(seed) {}

  // Issues one program, mostly without waiting, and then checks it.
  void RunProgram();

 private:
  void Compute();
  void Convert();
  void Reverse();
  void Write();
  void Cancel();
  void Assign();
  void Exchange();
  void Strings();

  size_t Below(size_t limit) { return random_() % limit; }
  Known Any() { return known_[Below(known_.size())]; }
  gangway::Device AnyDevice();
  gangway::TensorType AnyPlugin() { return {load_.plugins[Below(load_.plugins.size())]}; }
  bool Has(std::string_view plugin) const;
  // A dense copy that nothing else can reach.
  gangway::TensorHandle Copy(const Known& x, gangway::Device device);
  void Check(const Known& known);
  bool Expect(const absl::Status& status, std::string_view what);

  Load& load_;
  gangway::Runtime& runtime_;
  std::mt19937 random_;
  std::vector<Known> known_;  // all of one shape, and never written again
};

}  // namespace soak

#endif  // GANGWAY_TESTS_SOAK_WORKER_H_
