// Gives a front end its view of a runtime.
#ifndef GANGWAY_INTERCEPTOR_H_
#define GANGWAY_INTERCEPTOR_H_

#include <string>
#include <string_view>

#include "gangway/intercept_abi.h"

namespace gangway {

class Runtime;

// For the framework of a plugin that the runtime has loaded. The caller takes the result. `reword`
// is given the text of each error, unless it is null.
gw_interceptor* NewInterceptor(Runtime& runtime, std::string_view plugin,
                               std::string (*reword)(std::string_view) = nullptr);

}  // namespace gangway

#endif  // GANGWAY_INTERCEPTOR_H_
