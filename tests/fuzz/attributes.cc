// Spoils the arguments and attributes of valid calls, in the reference plugin, TensorFlow and
// PyTorch. A call gives results or an error that names the op, and the same again when repeated.
//
// The ops are harmless whatever they are given: none touches a file, calls a function, or takes the
// size of its result from an argument.
#include <bit>
#include <vector>

#include "absl/strings/match.h"
#include "host_runtime/internal/base/status.h"
#include "tests/fuzz/fuzz.h"

namespace gangway::fuzz {
namespace {

constexpr std::string_view kValueWords[] = {
    "",        "float32", "int32",  "qint8",      "string", "resource",      "variant",
    "trunc",   "floor",   "tanh",   "none",       "cpu",    "cuda:0",        "meta",
    "strided", "mkldnn",  "jagged", "sparse_coo", "NHWC",   "channels_last", "preserve_format",
    "BYTE",    "Relu",    "Cast",   "T",          "_x",     "UTF8_CHAR",
};
constexpr std::string_view kCommonNames[] = {"T", "N", "x", "input", "self", "dim", "dtype", "out"};

struct OpCall {
  std::string op;
  std::vector<Value> args;
  std::vector<Attr> attrs;
  bool runs = true;  // false if it is refused only after its attributes have been read
};

class CallFuzzer {
 public:
  CallFuzzer() {
    for (const char* plugin : {"tensorflow", "torch"}) {
      const absl::Status loaded = subject_.runtime->LoadPlugin(plugin);
      Expect(loaded.ok(), loaded.message());
    }
    for (const OpCall& call : ValidCalls()) {
      const absl::Status status = Run(call).status();
      Expect(status.ok() == call.runs, absl::StrCat(call.op, ": ", status.message()));
    }
  }

  bool Try(Input& input) {
    const auto index = input.ConsumeIntegralInRange<size_t>(0, calls_.size() - 1);
    const OpCall call = Spoil(input, calls_[index]);
    const absl::StatusOr<std::string> first = Run(call);
    // An op may change a tensor that it writes.
    const absl::StatusOr<std::string> second = call.op.ends_with(".out") ? first : Run(call);
    Expect(first.status().code() == second.status().code(), "a second call fails differently");
    if (!first.ok()) {
      Expect(absl::StrContains(first.status().message(), call.op), first.status().message());
      return false;
    }
    Expect(*first == *second, absl::StrCat(*first, " and then ", *second));
    return true;
  }

 private:
  static TensorHandle Tensor(int kind) {
    switch (kind) {
      case 0:
        return DenseHostTensor::FromValues<float>({2, 1, 2}, {1, -2, 3, 4});
      case 1:
        return DenseHostTensor::FromValues<int32_t>({4}, {1, 2, 3, 4});
      case 2:
        return DenseHostTensor::FromValues<int64_t>({}, {1});
      case 3:
        return DenseHostTensor::FromValues<double>({0, 2}, {});
      case 4:
        return DenseHostTensor::FromValues<bool>({2}, {true, false});
      case 5:
        return StringHostTensor::Create({2}, {"a", "bc"});
      case 6:
        return DenseHostTensor::FromValues<float>({1, 2}, {5, 6});
      default:
        return {};
    }
  }

  // Between them they take every type of attribute and keyword that the plugins convert.
  static std::vector<OpCall> ValidCalls() {
    using List = Value::List;
    const Value x = Tensor(0);
    const Value f32 = DType::kFloat32;
    const Value none;
    return {
        {"ref.Affine", {x}, {{"scale", 2.0}, {"shift", 1}}},
        {"ref.Split", {x}, {{"parts", 2}}},
        {"tf.Cast", {x}, {{"DstT", DType::kInt32}, {"SrcT", f32}, {"Truncate", false}}},
        {"tf.LeakyRelu", {x}, {{"alpha", 0.5}}},
        {"tf.Squeeze", {x}, {{"squeeze_dims", List{1}}}},
        {"tf.EnsureShape", {x}, {{"shape", List{2, none, 2}}}},
        {"tf.Const", {}, {{"value", x}, {"dtype", f32}}},
        {"tf.IdentityN", {List{x, x}}, {{"T", List{f32, f32}}}},
        {"tf.Pack", {List{x, x}}, {{"axis", 1}, {"N", 2}}},
        {"tf.Unpack", {x}, {{"num", 2}, {"axis", 0}}},
        {"tf.Bucketize", {x}, {{"boundaries", List{0.0, 2.0}}}},
        {"tf.StringLength", {Tensor(5)}, {{"unit", "BYTE"}}},
        {"tf.DataFormatVecPermute", {Tensor(1)}, {{"src_format", "NHWC"}, {"dst_format", "NCHW"}}},
        {"tf.MapDataset",
         {x, List{}},
         {{"f", List{"Relu", List{"T", f32}}},
          {"output_types", List{f32}},
          {"output_shapes", List{List{2, 2}, none}}},
         /*runs=*/false},
        {"aten::sum.dim_IntList", {x}, {{"dim", List{0}}, {"keepdim", true}, {"dtype", f32}}},
        {"aten::_to_copy",
         {x},
         {{"dtype", "float64"},
          {"layout", "strided"},
          {"device", Device::Cpu()},
          {"pin_memory", false},
          {"memory_format", "preserve_format"}}},
        {"aten::scalar_tensor", {1.5}, {{"dtype", f32}, {"layout", none}, {"device", "cpu"}}},
        {"aten::add.Tensor", {x, x}, {{"alpha", 2}}},
        {"aten::add.out", {x, x}, {{"out", Tensor(3)}}},
        {"aten::div.Tensor_mode", {Tensor(1), 2}, {{"rounding_mode", "trunc"}}},
        {"aten::gelu", {x}, {{"approximate", "tanh"}}},
        {"aten::clamp", {x}, {{"min", 0}, {"max", none}}},
        {"aten::nan_to_num", {x}, {{"nan", 1.0}}},
        {"aten::cat", {List{x, x}}, {{"dim", 1}}},
        {"aten::flip", {x}, {{"dims", List{0, 2}}}},
        {"aten::transpose.int", {x}, {{"dim0", 0}, {"dim1", 2}}},
        {"aten::index.Tensor", {x}, {{"indices", List{none, none, Tensor(2)}}}},
        {"aten::result_type.Scalar", {x}, {{"other", 1}}},
    };
  }

  static Value AnyValue(Input& input, int depth) {
    const auto real = [&] {
      return input.ConsumeBool() ? std::bit_cast<double>(input.ConsumeIntegral<uint64_t>())
                                 : static_cast<double>(Integer(input)) / 2;
    };
    switch (input.ConsumeIntegralInRange(0, depth < 40 ? 9 : 8)) {
      case 0:
        return {};
      case 1:
        return Tensor(input.ConsumeIntegralInRange(0, 6));
      case 2:
        return input.ConsumeBool();
      case 3:
        return Integer(input);
      case 4:
        return real();
      case 5:
        return std::complex<double>{real(), real()};
      case 6:
        return Word(input, kValueWords);
      case 7:
        return static_cast<DType>(input.ConsumeIntegralInRange<size_t>(0, AllDTypes().size()));
      case 8:
        return input.ConsumeBool() ? Device::Gpu(static_cast<int>(Integer(input))) : Device::Cpu();
      default:
        Value::List list(input.ConsumeIntegralInRange(0, 5));
        for (Value& item : list) item = AnyValue(input, depth + 1);
        return list;
    }
  }

  // Replaces the value, or something inside it.
  static void Change(Input& input, Value& value) {
    auto* list = value.As<Value::List>();
    if (list == nullptr || input.ConsumeBool()) {
      value = AnyValue(input, 0);
      return;
    }
    const auto index = input.ConsumeIntegralInRange<size_t>(0, list->size());
    Change(input, index < list->size() ? (*list)[index] : list->emplace_back());
  }

  static OpCall Spoil(Input& input, OpCall call) {
    for (Attr& attr : call.attrs) {
      if (attr.name == "out") attr.value = Tensor(3);
    }
    for (int changes = input.ConsumeIntegralInRange(1, 4); changes > 0; --changes) {
      const auto attr = input.ConsumeIntegralInRange<size_t>(0, call.attrs.size());
      const int action = input.ConsumeIntegralInRange(0, 9);
      if (attr == call.attrs.size()) {
        const auto arg = input.ConsumeIntegralInRange<size_t>(0, call.args.size());
        Change(input, arg < call.args.size() ? call.args[arg] : call.args.emplace_back());
      } else if (action == 9) {
        call.attrs.erase(call.attrs.begin() + static_cast<ptrdiff_t>(attr));
      } else if (action == 8) {
        call.attrs.push_back({Word(input, kCommonNames), call.attrs[attr].value});
      } else {
        Change(input, call.attrs[attr].value);
      }
    }
    return call;
  }

  // Reads every result, and describes them.
  absl::StatusOr<std::string> Run(const OpCall& call) {
    GW_ASSIGN_OR_RETURN(const Values values,
                        subject_.runtime->ExecuteSync(call.op, call.args, call.attrs));
    std::string description = call.op;
    for (const Value& value : values) Describe(value, description);
    return description;
  }

  void Describe(const Value& value, std::string& text) {
    if (const auto* list = value.As<Value::List>()) {
      for (const Value& item : *list) Describe(item, text);
    }
    const auto* handle = value.As<TensorHandle>();
    if (handle == nullptr) return;
    const AnyTensor tensor = Must(handle->Await());
    absl::StrAppend(&text, " ", tensor.Describe());
    if (tensor.dtype() == DType::kString) Must(subject_.runtime->Get<StringHostTensor>(*handle));
    if (IsDense(tensor.dtype()))
      Must(subject_.runtime->Get<DenseHostTensor>(*handle, {.copy = CopyPolicy::kAlways}));
  }

  Subject subject_;
  const std::vector<OpCall> calls_ = ValidCalls();
};

}  // namespace

Target AttributesTarget() {
  return [fuzzer = std::make_shared<CallFuzzer>()](Input& input) { return fuzzer->Try(input); };
}

}  // namespace gangway::fuzz
