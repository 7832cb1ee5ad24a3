// Owners of memory, on their way into a plugin and out of it.
#ifndef GANGWAY_SDK_OWNER_H_
#define GANGWAY_SDK_OWNER_H_

#include <memory>
#include <utility>

#include "gangway/plugin_abi.h"

namespace gangway::sdk {

// For `view`: an owner that keeps `reference` until it is dropped.
template <typename Reference>
gw_owner MakeOwner(Reference reference) {
  return {new Reference(std::move(reference)),
          [](void* context) { delete static_cast<Reference*>(context); }};
}

// For `wrap`: drops what it has taken when it goes. A call that fails takes nothing, so make it
// empty, and call Take when nothing more can fail.
class Owner {
 public:
  Owner() = default;
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;
  ~Owner() {
    if (owner_.drop != nullptr) owner_.drop(owner_.context);
  }

  // Only once.
  void Take(gw_owner owner) noexcept { owner_ = owner; }

 private:
  gw_owner owner_{};
};

}  // namespace gangway::sdk

#endif  // GANGWAY_SDK_OWNER_H_
