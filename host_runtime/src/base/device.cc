#include "gangway/device.h"

#include <atomic>

namespace gangway {
namespace {

// The list only grows, so it needs no lock, not even across a fork.
struct KindName {
  std::string_view name;
  uint32_t number;
  const KindName* older;
};

constexpr KindName kHostName = {"cpu", Device::kHost, nullptr};
constexpr KindName kGpuName = {"gpu", Device::kGpu, &kHostName};
constinit std::atomic<const KindName*> newest_kind_name{&kGpuName};

}  // namespace

Device Device::Of(std::string_view kind, int ordinal) {
  for (const KindName* newest = newest_kind_name.load();;) {
    for (const KindName* each = newest; each != nullptr; each = each->older) {
      if (each->name == kind) return {each->number, ordinal};
    }
    struct Owned {
      std::string text;
      KindName entry;
    };
    auto* added = new Owned{std::string(kind)};
    added->entry = {added->text, newest->number + 1, newest};
    if (newest_kind_name.compare_exchange_strong(newest, &added->entry))
      return {added->entry.number, ordinal};
    delete added;
  }
}

std::string_view Device::kind() const {
  const KindName* each = newest_kind_name.load();
  while (each->number > kind_) each = each->older;
  return each->name;
}

uint32_t Device::NumKinds() { return newest_kind_name.load()->number + 1; }

}  // namespace gangway
