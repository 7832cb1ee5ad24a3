// Marks a constructor that checks nothing, because its caller in the library has. Such constructors
// are public only so that a StatusOr or an optional can call them in place.
#ifndef GANGWAY_INTERNAL_TRUSTED_H_
#define GANGWAY_INTERNAL_TRUSTED_H_

namespace gangway::internal {

struct Trusted {
  explicit Trusted() = default;
};

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_TRUSTED_H_
