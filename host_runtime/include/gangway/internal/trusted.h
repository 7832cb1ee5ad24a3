// No member is public whose signature names something in gangway::internal. This argument marks the
// library's own members that would otherwise name nothing there, such as unchecked constructors.
#ifndef GANGWAY_INTERNAL_TRUSTED_H_
#define GANGWAY_INTERNAL_TRUSTED_H_

namespace gangway::internal {

struct Trusted {
  explicit Trusted() = default;
};

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_TRUSTED_H_
