// Where bytes are: a device, and a kind of memory on it.
#ifndef GANGWAY_DEVICE_H_
#define GANGWAY_DEVICE_H_

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace gangway {

// A kind of device, and an ordinal: the host, a GPU by its CUDA ordinal, or one of a kind that
// Runtime::AddDevice adds.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device Cpu() { return {}; }
  static constexpr Device Gpu(int ordinal) { return {kGpu, ordinal}; }
  // Of any kind, by its name. It is only a name until a runtime has that kind.
  static Device Of(std::string_view kind, int ordinal = 0);

  constexpr bool is_host() const { return kind_ == kHost; }
  constexpr bool is_gpu() const { return kind_ == kGpu; }
  constexpr bool is_added() const { return kind_ > kGpu; }
  // "cpu", "gpu", "npu".
  std::string_view kind() const;
  constexpr int ordinal() const { return ordinal_; }

  // "cpu:0", "gpu:1".
  std::string ToString() const { return std::string(kind()) + ":" + std::to_string(ordinal_); }

  friend constexpr auto operator<=>(Device, Device) = default;
  template <typename Sink>
  friend void AbslStringify(Sink& sink, Device device) {
    sink.Append(device.ToString());
  }

  // For the library's own use. Kinds are numbered as the process first names them.
  static constexpr uint32_t kHost = 0;
  static constexpr uint32_t kGpu = 1;
  static uint32_t NumKinds();
  constexpr uint32_t kind_number() const { return kind_; }
  static constexpr Device Numbered(uint32_t kind, int ordinal) { return {kind, ordinal}; }

 private:
  constexpr Device(uint32_t kind, int ordinal) : kind_(kind), ordinal_(ordinal) {}

  uint32_t kind_ = kHost;
  int ordinal_ = 0;
};

enum class MemoryKind : uint8_t {
  kPageable,  // ordinary host memory
  kPinned,    // host memory that a GPU can transfer from directly
  kDevice,
  kManaged,  // belongs to a device, and the host can address it too
};

constexpr std::string_view Name(MemoryKind kind) {
  constexpr std::string_view kNames[] = {"pageable", "pinned", "device", "managed"};
  return kNames[static_cast<size_t>(kind)];
}

}  // namespace gangway

#endif  // GANGWAY_DEVICE_H_
