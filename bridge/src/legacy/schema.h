// An op's parameters and results, as its plugin describes them, and a call that is bound to them.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_SCHEMA_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_SCHEMA_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gangway/value.h"
#include "plugin.h"

namespace gangway::internal {

// See gw_parameter.
struct Parameter {
  bool Is(uint32_t flag) const { return (flags & flag) != 0; }

  std::string name;
  uint32_t kind = GW_VALUE_NONE;
  uint32_t flags = 0;
  size_t length = 0;
  std::optional<Value> otherwise;
  Values choices;
  std::optional<DType> dtype;
  std::string dtype_from;
  int64_t least = 0;
};

class Schema {
 public:
  // Null if the plugin does not describe it.
  static absl::StatusOr<std::unique_ptr<Schema>> Of(const Plugin& plugin, const gw_op* op);
  // Without `results`, a kernel may return anything.
  Schema(std::vector<Parameter> parameters, std::optional<std::vector<Parameter>> results);

  // Those that a kernel is given: the positional ones, then the named ones.
  absl::Span<const Parameter> parameters() const { return {parameters_.data(), num_given_}; }
  size_t num_positional() const { return num_positional_; }
  // Any parameter, or null.
  const Parameter* Find(std::string_view name) const;
  const std::optional<std::vector<Parameter>>& results() const { return results_; }
  bool makes_tensors() const { return makes_tensors_; }

  absl::Status CheckResults(const Values& results) const;

 private:
  friend class BoundArguments;

  std::vector<Parameter> parameters_;  // the inferred ones last
  std::optional<std::vector<Parameter>> results_;
  size_t num_positional_ = 0;
  size_t num_given_ = 0;
  bool makes_tensors_ = false;
  std::optional<std::vector<Attr>> default_attrs_;  // unless a named one has no default
};

// What KernelCall::args and attrs give. It borrows the call's own where those will do.
class BoundArguments {
 public:
  // With a null schema, they are as given.
  absl::Status Bind(const Schema* schema, absl::Span<const Value> args,
                    absl::Span<const Attr> attrs);

  absl::Span<const Value> args;
  absl::Span<const Attr> attrs;

 private:
  struct Owned {
    std::vector<Value> args;
    std::vector<Attr> attrs;
  };

  absl::Status Rearrange(const Schema& schema);
  absl::Status CheckInferred(const Schema& schema, const Attr& given) const;

  std::unique_ptr<Owned> owned_;
};

// For values that have no tensor in them.
bool SameValue(const Value& a, const Value& b);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_SCHEMA_H_
