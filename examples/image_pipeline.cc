// Finds the brightest spots of an image with three runtimes that share their tensors: TensorFlow,
// Gangway's native kernels and the reference plugin. Then it checks them against TensorFlow alone.
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>

#include "absl/strings/str_join.h"
#include "gangway/runtime.h"
#include "support.h"

namespace gw = gangway;
using gw::Runtime, gw::TensorHandle;

constexpr float kScale = 1.0F / 256;
constexpr float kShift = -1.0F / 16;

template <typename T>
TensorHandle Constant(gw::Dims shape, const std::vector<T>& values) {
  return gw::DenseHostTensor::FromValues<T>(shape, values);
}

gw::StringHostTensor ReadFile(const std::string& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) OrExit(absl::NotFoundError(error.message()), path);
  if (size >> 31 != 0) OrExit(absl::OutOfRangeError("too large for TensorFlow to decode"), path);
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    OrExit(absl::PermissionDeniedError("cannot be read"), path);
  }
  return OrExit(gw::StringHostTensor::Create({}, {std::move(bytes)}));
}

gw::StringHostTensor GeneratePng(Runtime& rt) {
  std::vector<uint8_t> pixels(size_t{96} * 128 * 3);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = i * i / 4099 % 256;
  auto png = rt.Execute("tf.EncodePng", {Constant({96, 128, 3}, pixels)});
  return OrExit(rt.Get<gw::StringHostTensor>(png[0]));
}

// Execute never waits, and an error travels in its result to whoever reads that.
TensorHandle DecodeAndResize(Runtime& rt, const gw::StringHostTensor& file) {
  auto image =
      rt.Execute("tf.DecodeImage", {file}, {{"channels", 3}, {"expand_animations", false}});
  auto batch = rt.Execute("tf.ExpandDims", {image[0], Constant<int32_t>({}, {0})});
  return rt.Execute("tf.ResizeBilinear", {batch[0], Constant<int32_t>({2}, {64, 64})})[0];
}

// relu(x * x + x), where x is the scaled image. Past the upload, nothing is copied: a native kernel
// fills the buffer of `y`, the plugin adds to it in place, and a native kernel reads it.
TensorHandle RaiseContrastOnGpu(Runtime& rt, const TensorHandle& image) {
  TensorHandle x = rt.Convert(image, "dense_gpu", {.device = gw::Device::Gpu(0)});
  x = rt.Execute("ref.Affine", {x, kScale, kShift})[0];
  const TensorHandle y = rt.Execute("tf.Mul", {x, x})[0];
  return rt.Execute("tf.Relu", {rt.Execute("ref.AddInPlace", {y, x})[0]})[0];
}

TensorHandle RaiseContrastInTensorFlow(Runtime& rt, const TensorHandle& image) {
  TensorHandle x = rt.Execute("tf.Mul", {image, Constant<float>({}, {kScale})})[0];
  x = rt.Execute("tf.AddV2", {x, Constant<float>({}, {kShift})})[0];
  const TensorHandle y = rt.Execute("tf.Mul", {x, x})[0];
  return rt.Execute("tf.Relu", {rt.Execute("tf.AddV2", {y, x})[0]})[0];
}

absl::StatusOr<std::vector<float>> SharpenAndPickTop(Runtime& rt, const TensorHandle& image) {
  std::vector<float> filter(27, -0.125F);  // 3 x 3 pixels x 3 colours
  filter[12] = filter[13] = filter[14] = 2;
  auto sharp = rt.Execute("tf.Conv2D", {image, Constant({3, 3, 3, 1}, filter)},
                          {{"strides", {1, 1, 1, 1}}, {"padding", "VALID"}});
  auto flat = rt.Execute("tf.Reshape", {sharp[0], Constant<int32_t>({1}, {-1})});
  auto top = rt.Execute("tf.TopKV2", {flat[0], Constant<int32_t>({}, {5})});
  const auto values = rt.Get<gw::DenseHostTensor>(top[0]);
  return values.ok() ? values->ToVector<float>() : values.status();
}

int main(int argc, char** argv) {
  std::vector<std::string> args(argv + 1, argv + argc);
  const bool json = std::erase(args, "--json") != 0;
  if (args.size() > 1 || (args.size() == 1 && args[0].starts_with('-'))) {
    std::cerr << "usage: image_pipeline [PNG, JPEG, GIF or BMP file] [--json]\n";
    return args[0] == "--help" || args[0] == "-h" ? 0 : 2;
  }
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", 1);  // TensorFlow's errors reach us as statuses

  const auto gpu = OpenGpu();
  const auto mixed = OrExit(Runtime::Create({.gpu = gpu}));
  OrExit(mixed->LoadPlugin("tensorflow"));
  OrExit(mixed->LoadPlugin("reference"));
  // With no GPU and no native kernels, every op is TensorFlow's, in a context of its own.
  const auto alone = OrExit(Runtime::Create({.builtin_kernels = false}));
  OrExit(alone->LoadPlugin("tensorflow", {.settings = {{"visible_devices", ""}}}));

  const gw::StringHostTensor file = args.empty() ? GeneratePng(*alone) : ReadFile(args[0]);
  const auto decoded = Quietly([&] { return DecodeAndResize(*mixed, file).Await(); });
  const TensorHandle image = OrExit(decoded, args.empty() ? "" : args[0]);
  const auto result = OrExit(SharpenAndPickTop(*mixed, RaiseContrastOnGpu(*mixed, image)));
  const auto expected = OrExit(
      SharpenAndPickTop(*alone, RaiseContrastInTensorFlow(*alone, DecodeAndResize(*alone, file))));

  float diff = 0;
  for (size_t i = 0; i < result.size(); ++i) {
    diff = std::max(diff, std::abs(result[i] - expected[i]));
  }
  if (json) {
    std::cout << "{\"result\":[" << absl::StrJoin(result, ",") << "],\"max_abs_diff\":" << diff
              << ",\"driver\":" << std::quoted(gpu->driver())
              << ",\"report\":" << mixed->report().ToJson() << "}\n";
  } else {
    std::cout << "result (the five brightest spots): " << absl::StrJoin(result, " ")
              << "\nlargest difference from TensorFlow alone: " << diff
              << "\nCUDA driver: " << gpu->driver()
              << (gpu->driver() == "simulated" ? " (no GPU was used)" : "") << "\n\n"
              << mixed->report().ToTable();
  }
}
