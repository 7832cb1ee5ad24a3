// A mutable cell for a tensor. Runtime::Read and Runtime::Assign are its ops.
#ifndef GANGWAY_VARIABLE_H_
#define GANGWAY_VARIABLE_H_

#include <memory>

#include "gangway/device.h"
#include "gangway/dtype.h"

namespace gangway {

namespace internal {
struct VariableState;
}

// Copies are the same variable. Its dtype and device are fixed; its shape is the last value's.
class Variable {
 public:
  // It has no value until the first assign.
  explicit Variable(DType dtype, Device device = Device::Cpu());

  DType dtype() const;
  Device device() const;

 private:
  friend class Runtime;

  std::shared_ptr<internal::VariableState> state_;
};

}  // namespace gangway

#endif  // GANGWAY_VARIABLE_H_
