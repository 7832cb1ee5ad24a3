// Turns the plugin's options into the configuration of a context.
#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "context.h"
#include "gangway/sdk/wire.h"

namespace gangway::tf {

using sdk::wire::Encode;
using sdk::wire::Field;
using sdk::wire::TryReadFields;
using sdk::wire::WireType;

namespace {

// TensorFlow aborts if it cannot start a thread.
constexpr int kMaxThreads = 1024;

// Fields of ConfigProto, and of the GPUOptions in it.
enum : uint8_t {
  kDeviceCount = 1,
  kIntraOpThreads = 2,
  kInterOpThreads = 5,
  kGpuOptions = 6,
  kSoftPlacement = 7,
  kPluggableDeviceOptions = 18,
};
enum : uint8_t { kMemoryFraction = 1, kAllowGrowth = 4, kVisibleDevices = 5, kExperimental = 9 };

// The contents of every field with that number, as one message.
std::string Submessage(std::string_view message, uint64_t number) {
  std::string merged;
  for (const Field& field : TryReadFields(message).value_or(std::vector<Field>())) {
    if (field.number == number) merged += field.bytes;
  }
  return merged;
}

bool HasField(std::string_view message, uint64_t number) {
  return std::ranges::any_of(
      TryReadFields(message).value_or(std::vector<Field>()), [&](const Field& field) {
        return field.number == number && (field.type == WireType::kBytes || field.integer != 0);
      });
}

std::string ParseConfig(std::string_view value) {
  const auto is_binary = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  if (std::ranges::any_of(value, is_binary) && TryReadFields(value)) return std::string(value);
  // The C API parses the text of just one message, which happens to hold a ConfigProto.
  constexpr uint64_t kSessionConfig = 4;
  const CallStatus status;
  const std::string text = Cat("default_session_config {", value, "\n}");
  const BufferPtr server(TFE_GetServerDef(text.c_str(), status));
  if (status.ok()) return Submessage(ToView(*server), kSessionConfig);
  Reject("option 'config' is not a ConfigProto, as text or serialized");
}

std::string EncodeOption(std::string_view key, std::string_view value) {
  if (key == "intra_op_threads" || key == "inter_op_threads") {
    int count = 0;
    if (!absl::SimpleAtoi(std::string(value), &count) || count < 0 || count > kMaxThreads) {
      Reject("option '", key, "' is '", value, "'. Give a number of threads up to ", kMaxThreads,
             ", or 0 for one per core");
    }
    return Encode(key == "intra_op_threads" ? kIntraOpThreads : kInterOpThreads, count);
  }
  if (key != "visible_devices") {
    Reject("unknown option '", key,
           "'. The options are config, inter_op_threads, intra_op_threads and visible_devices");
  }
  if (value.find_first_not_of("0123456789,") != std::string_view::npos) {
    Reject("option 'visible_devices' is '", value,
           "'. Give GPU numbers such as '1,0', or nothing for no GPU");
  }
  const std::string list = Encode(kVisibleDevices, value);
  const std::string no_gpus = Encode(kDeviceCount, Encode(1, "GPU") + Encode(2, 0));
  return Encode(kGpuOptions, list) + Encode(kPluggableDeviceOptions, list) +
         (value.empty() ? no_gpus : "");
}

}  // namespace

std::string MakeConfig(const gw_create_args& args) {
  std::string config;
  for (size_t i = 0; i < args.num_options; ++i) {
    const std::string_view key = args.option_keys[i];
    const std::string_view value = args.option_values[i];
    if (key == "config") {
      config.insert(0, ParseConfig(value));
    } else {
      config += EncodeOption(key, value);
    }
  }
  config += Encode(kSoftPlacement, 0);
  // Left alone, TensorFlow takes nearly all of each GPU, which it shares with Gangway.
  for (const uint64_t kind : {kGpuOptions, kPluggableDeviceOptions}) {
    constexpr uint64_t kVirtualDevices = 1;
    const std::string gpu = Submessage(config, kind);
    if (!HasField(gpu, kMemoryFraction) &&
        !HasField(Submessage(gpu, kExperimental), kVirtualDevices)) {
      config += Encode(kind, Encode(kAllowGrowth, 1));
    }
  }
  return config;
}

}  // namespace gangway::tf
