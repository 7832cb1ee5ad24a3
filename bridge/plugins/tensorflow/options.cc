#include "options.h"

#include <string_view>

#include "absl/strings/numbers.h"
#include "c_api.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "tensorflow/core/protobuf/config.pb.h"

namespace gangway::tf {
namespace {

// TensorFlow aborts if it cannot start a thread.
constexpr int kMaxThreads = 1024;

struct FirstError : google::protobuf::io::ErrorCollector {
  void RecordError(int line, int /*column*/, absl::string_view message) override {
    if (text.empty()) text = absl::StrCat("line ", line + 1, ": ", message);
  }
  std::string text;
};

void ParseConfig(std::string_view value, tensorflow::ConfigProto& config) {
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (parser.ParseFromString(value, &config)) return;
  // Mistyped text can pass for a serialized message, but one with fields that do not exist.
  if (config.ParseFromString(value) && config.unknown_fields().empty()) return;
  Reject("option 'config' is not a ConfigProto, as text or serialized: ", error.text);
}

void ApplyOption(std::string_view key, std::string_view value, tensorflow::ConfigProto& config) {
  if (key == "intra_op_threads" || key == "inter_op_threads") {
    int count = 0;
    if (!absl::SimpleAtoi(value, &count) || count < 0 || count > kMaxThreads) {
      Reject("option '", key, "' is '", value, "'. Give a number of threads up to ", kMaxThreads,
             ", or 0 for one per core");
    }
    if (key == "intra_op_threads") {
      config.set_intra_op_parallelism_threads(count);
    } else {
      config.set_inter_op_parallelism_threads(count);
    }
  } else if (key == "visible_devices") {
    if (value.find_first_not_of("0123456789,") != std::string_view::npos) {
      Reject("option 'visible_devices' is '", value,
             "'. Give GPU numbers such as '1,0', or nothing for no GPU");
    }
    config.mutable_gpu_options()->set_visible_device_list(value);
    config.mutable_pluggable_device_options()->set_visible_device_list(value);
    if (value.empty()) (*config.mutable_device_count())["GPU"] = 0;
  } else if (key != "config") {
    Reject("unknown option '", key,
           "'. The options are config, inter_op_threads, intra_op_threads and "
           "visible_devices");
  }
}

}  // namespace

std::string MakeConfig(const gw_create_args& args) {
  tensorflow::ConfigProto config;
  for (size_t i = 0; i < args.num_options; ++i) {
    if (std::string_view(args.option_keys[i]) == "config") {
      ParseConfig(args.option_values[i], config);
    }
  }
  for (size_t i = 0; i < args.num_options; ++i) {
    ApplyOption(args.option_keys[i], args.option_values[i], config);
  }
  config.set_allow_soft_placement(false);

  // Left alone, TensorFlow takes nearly all of each GPU, which it shares with Gangway.
  for (auto* gpu : {config.mutable_gpu_options(), config.mutable_pluggable_device_options()}) {
    if (gpu->per_process_gpu_memory_fraction() == 0 &&
        gpu->experimental().virtual_devices().empty()) {
      gpu->set_allow_growth(true);
    }
  }
  return config.SerializeAsString();
}

}  // namespace gangway::tf
