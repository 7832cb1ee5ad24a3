// An op that has been looked up once, with its attributes, to be called many times.
#ifndef GANGWAY_BOUND_OP_H_
#define GANGWAY_BOUND_OP_H_

#include <initializer_list>
#include <source_location>

#include "absl/types/span.h"
#include "gangway/results.h"
#include "gangway/value.h"

namespace gangway {

// From Runtime::Bind. Copies are the same op. It is thread-safe, and sees the kernels and plugins
// that are added later. It may outlive its runtime, but must not be called then.
class BoundOp {
 public:
  using Location = std::source_location;

  // These are Runtime::Execute and ExecuteSync. `named` is for the attributes that differ from call
  // to call, such as `out`. Arguments in braces are given up, as they are there.
  Results operator()(absl::Span<const Value> args, absl::Span<const Attr> named = {},
                     Location location = Location::current()) const;
  Results operator()(std::initializer_list<Value>&& args, absl::Span<const Attr> named = {},
                     Location location = Location::current()) const;
  absl::StatusOr<Values> Sync(absl::Span<const Value> args, absl::Span<const Attr> named = {},
                              Location location = Location::current()) const;
  absl::StatusOr<Values> Sync(std::initializer_list<Value>&& args,
                              absl::Span<const Attr> named = {},
                              Location location = Location::current()) const;

 private:
  friend class Runtime;

  explicit BoundOp(Ref<RefCounted> binding) : binding_(std::move(binding)) {}

  Ref<RefCounted> binding_;
};

}  // namespace gangway

#endif  // GANGWAY_BOUND_OP_H_
