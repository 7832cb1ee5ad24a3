// Where bytes are: a device, and a kind of memory on it.
#ifndef GANGWAY_DEVICE_H_
#define GANGWAY_DEVICE_H_

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace gangway {

// The host, or a GPU by its CUDA ordinal.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device Cpu() { return {}; }
  static constexpr Device Gpu(int ordinal) { return Device(ordinal); }

  constexpr bool is_gpu() const { return is_gpu_; }
  constexpr int ordinal() const { return ordinal_; }

  // "cpu:0", "gpu:1".
  std::string ToString() const { return (is_gpu_ ? "gpu:" : "cpu:") + std::to_string(ordinal_); }

  friend constexpr auto operator<=>(Device, Device) = default;
  template <typename Sink>
  friend void AbslStringify(Sink& sink, Device device) {
    sink.Append(device.ToString());
  }

 private:
  constexpr explicit Device(int ordinal) : is_gpu_(true), ordinal_(ordinal) {}

  bool is_gpu_ = false;
  int ordinal_ = 0;
};

enum class MemoryKind : uint8_t {
  kPageable,  // ordinary host memory
  kPinned,    // host memory that a GPU can transfer from directly
  kDevice,
  kManaged,  // belongs to a GPU, and the host can address it too
};

constexpr std::string_view Name(MemoryKind kind) {
  constexpr std::string_view kNames[] = {"pageable", "pinned", "device", "managed"};
  return kNames[static_cast<size_t>(kind)];
}

}  // namespace gangway

#endif  // GANGWAY_DEVICE_H_
