#include "captured_call.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "host_runtime/internal/base/utf8.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"

namespace gangway::internal {
namespace {

namespace json = llvm::json;

constexpr char kCaptureFormat[] = "gangway-capture";
constexpr int64_t kCaptureVersion = 1;

// ---- Writing ------------------------------------------------------------------------------------

// JSON's numbers lack NaN, the infinities and the sign of zero.
std::string Exactly(double value) { return absl::StrFormat("%.17g", value); }

json::Object ToObject(const SavedTensor& tensor) {
  return json::Object{
      {"file", tensor.file}, {"dtype", Cat(tensor.dtype)}, {"shape", json::Array(tensor.shape)}};
}

json::Value ToJsonValue(const Value& value) {
  const auto tagged = [](const char* tag, json::Value inner) {
    return json::Object{{tag, std::move(inner)}};
  };
  if (const auto* flag = value.As<bool>()) return *flag;
  if (const auto* integer = value.As<int64_t>()) return *integer;
  if (const auto* real = value.As<double>()) return tagged("float", Exactly(*real));
  if (const auto* z = value.As<std::complex<double>>())
    return json::Object{{"float", Exactly(z->real())}, {"imaginary", Exactly(z->imag())}};
  if (const auto* dtype = value.As<DType>()) return tagged("dtype", Cat(*dtype));
  if (const auto* device = value.As<Device>())
    return tagged("gpu", !device->is_host() ? json::Value(device->ordinal()) : nullptr);
  if (const auto* text = value.As<std::string>())
    return json::isUTF8(*text) ? json::Value(*text) : tagged("hex", llvm::toHex(*text));
  if (const auto* handle = value.As<TensorHandle>()) {
    const SavedArgument& argument = CapturedCall::Of(*handle);
    json::Object object = ToObject(argument.saved);
    object["strides"] = json::Array(argument.strides);
    object["storage"] = static_cast<int64_t>(argument.storage);
    object["offset"] = static_cast<int64_t>(argument.offset);
    return object;
  }
  const auto* list = value.As<Value::List>();
  if (list == nullptr) return nullptr;
  json::Array items;
  for (const Value& item : *list) items.push_back(ToJsonValue(item));
  return items;
}

json::Value ToJsonValue(const CapturedCall::Effect& effect) {
  const Observation& seen = effect.seen;
  json::Object object{{"place", Utf8(seen.place)},
                      {"written", seen.role == Observation::Role::kWritten}};
  if (effect.tensor) {
    object["tensor"] = ToObject(*effect.tensor);
  } else {
    object["text"] = Utf8(seen.text);
  }
  if (seen.alias) {
    object["alias"] = json::Object{{"of", Utf8(seen.alias->of)},
                                   {"offset", seen.alias->offset},
                                   {"strides", json::Array(seen.alias->strides)}};
  }
  return object;
}

json::Value ToJsonValue(const CapturedCall& call) {
  json::Array storages;
  json::Array arguments;
  json::Array effects;
  for (const uint64_t size : call.storage_sizes) storages.push_back(static_cast<int64_t>(size));
  for (const CapturedCall::Argument& each : call.arguments) {
    arguments.push_back(json::Object{{"name", Utf8(each.name)},
                                     {"named", each.named},
                                     {"written", each.written},
                                     {"value", ToJsonValue(each.value)}});
  }
  for (const CapturedCall::Effect& each : call.effects) effects.push_back(ToJsonValue(each));
  return json::Object{{"op", Utf8(call.op)},
                      {"signature", Utf8(call.signature)},
                      {"on_gpu", call.on_gpu},
                      {"ns", static_cast<int64_t>(call.ns)},
                      {"compare_values", call.strictness.values},
                      {"compare_aliasing", call.strictness.aliasing},
                      {"storages", std::move(storages)},
                      {"arguments", std::move(arguments)},
                      {"effects", std::move(effects)}};
}

// ---- Reading ------------------------------------------------------------------------------------

// One value of the file. What is missing or of another kind reads as a blank, and is remembered.
class Field {
 public:
  Field(const json::Value* value, std::string path, std::string& wrong)
      : value_(value), path_(std::move(path)), wrong_(wrong) {}

  Field operator[](const char* key) const {
    const json::Object* object = value_ != nullptr ? value_->getAsObject() : nullptr;
    return {object != nullptr ? object->get(key) : nullptr, Cat(path_, ".", key), wrong_};
  }
  bool exists() const { return value_ != nullptr; }
  bool Is(json::Value::Kind kind) const { return exists() && value_->kind() == kind; }

  template <typename T>
  T Reject() const {
    if (wrong_.empty()) wrong_ = path_.substr(1);
    return {};
  }
  bool Flag() const { return Is(json::Value::Boolean) ? *value_->getAsBoolean() : Reject<bool>(); }
  std::string Text() const {
    return Is(json::Value::String) ? value_->getAsString()->str() : Reject<std::string>();
  }
  int64_t Integer() const {
    return exists() && value_->getAsInteger() ? *value_->getAsInteger() : Reject<int64_t>();
  }
  uint64_t Count() const { return Integer() >= 0 ? Integer() : Reject<uint64_t>(); }
  double Real() const {
    double value = 0;
    return absl::SimpleAtod(Text(), &value) ? value : Reject<double>();
  }
  DType Type() const { return DTypeNamed(Text()) ? *DTypeNamed(Text()) : Reject<DType>(); }
  template <typename Read>
  auto Each(Read read) const {
    std::vector<std::invoke_result_t<Read, const Field&>> items;
    if (!Is(json::Value::Array)) return Reject<decltype(items)>();
    for (const json::Value& item : *value_->getAsArray())
      items.push_back(std::invoke(read, Field(&item, Cat(path_, "[", items.size(), "]"), wrong_)));
    return items;
  }

 private:
  const json::Value* value_;
  std::string path_;
  std::string& wrong_;
};

SavedTensor ReadSavedTensor(const Field& field) {
  SavedTensor tensor = {field["file"].Text(), field["dtype"].Type(),
                        field["shape"].Each(&Field::Integer)};
  return IsDense(tensor.dtype) && Layout::Compact(tensor.shape).ok() ? tensor
                                                                     : field.Reject<SavedTensor>();
}

Value ReadSavedValue(const Field& field) {
  if (field.Is(json::Value::Null)) return {};
  if (field.Is(json::Value::Boolean)) return field.Flag();
  if (field.Is(json::Value::Number)) return field.Integer();
  if (field.Is(json::Value::String)) return field.Text();
  if (field.Is(json::Value::Array)) return field.Each(ReadSavedValue);
  if (field["file"].exists()) {
    return SavedArgument{ReadSavedTensor(field), field["strides"].Each(&Field::Integer),
                         field["storage"].Count(), field["offset"].Count()};
  }
  if (field["imaginary"].exists())
    return std::complex(field["float"].Real(), field["imaginary"].Real());
  if (field["float"].exists()) return field["float"].Real();
  if (field["dtype"].exists()) return field["dtype"].Type();
  if (const Field gpu = field["gpu"]; gpu.exists())
    return gpu.Is(json::Value::Null) ? Device::Cpu() : Device::Gpu(static_cast<int>(gpu.Count()));
  std::string bytes;
  if (llvm::tryGetFromHex(field["hex"].Text(), bytes)) return bytes;
  return field.Reject<Value>();
}

CapturedCall::Effect ReadEffect(const Field& field) {
  using enum Observation::Role;
  CapturedCall::Effect effect = {
      {field["place"].Text(), field["written"].Flag() ? kWritten : kResult}};
  if (field["tensor"].exists()) {
    effect.tensor = ReadSavedTensor(field["tensor"]);
  } else {
    effect.seen.text = field["text"].Text();
  }
  if (const Field alias = field["alias"]; alias.exists())
    effect.seen.alias = {alias["of"].Text(), alias["offset"].Integer(),
                         alias["strides"].Each(&Field::Integer)};
  return effect;
}

CapturedCall::Argument ReadSavedArgument(const Field& field) {
  return {field["name"].Text(), field["named"].Flag(), field["written"].Flag(),
          ReadSavedValue(field["value"])};
}

CapturedCall ReadCall(const Field& field) {
  CapturedCall call = {field["op"].Text(),
                       field["signature"].Text(),
                       field["on_gpu"].Flag(),
                       field["ns"].Count(),
                       {field["compare_values"].Flag(), field["compare_aliasing"].Flag()},
                       field["storages"].Each(&Field::Count),
                       field["arguments"].Each(ReadSavedArgument),
                       field["effects"].Each(ReadEffect)};
  if (!std::ranges::is_sorted(call.arguments, {}, &CapturedCall::Argument::named))
    field["arguments"].Reject<bool>();
  return call;
}

// The parser recurses once for each bracket that is open.
bool IsTooDeep(std::string_view text) {
  constexpr int kDeepest = 100;
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= kDeepest; ++i) {
    if (quoted && text[i] == '\\')
      ++i;
    else if (text[i] == '"')
      quoted = !quoted;
    else if (!quoted && (text[i] == '[' || text[i] == '{'))
      ++depth;
    else if (!quoted && (text[i] == ']' || text[i] == '}'))
      --depth;
  }
  return depth > kDeepest;
}

}  // namespace

// A line for each call.
[[gnu::cold]] std::string ToJson(absl::Span<const CapturedCall> calls) {
  std::string text =
      Cat(R"({"format":")", kCaptureFormat, R"(","version":)", kCaptureVersion, R"(,"calls":[)");
  llvm::raw_string_ostream stream(text);
  for (const CapturedCall& call : calls)
    stream << (&call != calls.data() ? ",\n" : "\n") << ToJsonValue(call);
  stream << "\n]}\n";
  return stream.str();
}

[[gnu::cold]] absl::StatusOr<std::vector<CapturedCall>> CallsFromJson(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);  // An editor may have put it there.
  if (IsTooDeep(text)) return InvalidArgument("is not one that Gangway wrote");
  llvm::Expected<json::Value> parsed = json::parse(text);
  if (!parsed) {
    return absl::DataLossError(
        Cat("is cut short, or is not JSON: ", llvm::toString(parsed.takeError())));
  }
  std::string wrong;
  const Field root(&*parsed, "", wrong);
  if (root["format"].Text() != kCaptureFormat)
    return InvalidArgument("is not one that Gangway wrote");
  if (const int64_t version = root["version"].Integer();
      wrong.empty() && version != kCaptureVersion) {
    return FailedPrecondition("has version ", version, ", and this Gangway reads version ",
                              kCaptureVersion, ". Upgrade Gangway");
  }
  std::vector<CapturedCall> calls = root["calls"].Each(ReadCall);
  if (!wrong.empty()) return absl::DataLossError(Cat("lacks ", wrong, ", or has a wrong one"));
  return calls;
}

}  // namespace gangway::internal
