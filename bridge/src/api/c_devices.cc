// A kind of device that is written against gangway/kernel_abi.h.
#include "c_library.h"

namespace gangway::internal {
namespace {

// Calls `function(context, args..., &why)`.
template <typename... Parameters, typename... Args>
absl::Status Ask(gw_code (*function)(void*, Parameters...), void* context, Args... args) {
  const char* why = nullptr;
  const gw_code code = function(context, args..., &why);
  return StatusFromC(code, why);
}

// Each sets `to` unless `from` is null. The first is for a function that cannot fail, the second
// for one that can, and the third for one that then gives a pointer.
template <typename Function, typename From>
void BindSure(Function& to, From from, void* context) {
  if (from != nullptr) to = [=](auto... args) { return from(context, args...); };
}

template <typename Function, typename From>
void BindFallible(Function& to, From from, void* context) {
  if (from != nullptr) to = [=](auto... args) { return Ask(from, context, args...); };
}

template <typename Function, typename From>
void BindMaker(Function& to, From from, void* context) {
  if (from == nullptr) return;
  to = [=](auto... args) -> absl::StatusOr<void*> {
    void* made = nullptr;
    GW_RETURN_IF_ERROR(Ask(from, context, args..., &made));
    return made;
  };
}

}  // namespace

DeviceKind DeviceKindFromC(const gw_device_kind& from) {
  DeviceKind kind = {.name = from.name != nullptr ? from.name : "",
                     .count = from.count != 0 ? from.count : 1};
  BindMaker(kind.allocate, from.allocate, from.context);
  BindSure(kind.free, from.free, from.context);
  BindFallible(kind.copy_in, from.copy_in, from.context);
  BindFallible(kind.copy_out, from.copy_out, from.context);
  BindSure(kind.host_address, from.host_address, from.context);
  DeviceKind::Queue queue;
  BindSure(queue.stream, from.stream, from.context);
  BindMaker(queue.record, from.record, from.context);
  BindSure(queue.is_done, from.is_done, from.context);
  BindFallible(queue.wait, from.wait, from.context);
  BindFallible(queue.finish, from.finish, from.context);
  BindSure(queue.release, from.release, from.context);
  if (queue.stream || queue.record || queue.is_done || queue.wait || queue.finish || queue.release)
    kind.queue = std::move(queue);
  return kind;
}

absl::Status OpenDeviceKind(const gw_device_kind& kind) {
  if (kind.open == nullptr) return absl::OkStatus();
  return Annotate(Ask(kind.open, kind.context), "cannot open the device ", kind.name);
}

}  // namespace gangway::internal
