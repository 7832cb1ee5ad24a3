// Lets a write to a buffer find the handles whose cached forms it makes stale.
#ifndef GANGWAY_INTERNAL_FORM_HOLDERS_H_
#define GANGWAY_INTERNAL_FORM_HOLDERS_H_

#include "gangway/internal/spin_lock.h"

namespace gangway::internal {

class HandleState;

// An intrusive list that owns nothing. A handle removes itself when it drops its forms.
class FormHolders {
 public:
  void Add(HandleState& holder);
  void Remove(HandleState& holder);
  // Has every holder drop its forms.
  void DropAll();

 private:
  SpinLock mutex_;
  HandleState* first_ = nullptr;
};

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_FORM_HOLDERS_H_
