#include "signature.h"

#include <sys/resource.h>

#include <bit>
#include <charconv>
#include <ctime>

#include "absl/hash/hash.h"
#include "absl/strings/escaping.h"
#include "handler.h"
#include "llvm/Support/JSON.h"

namespace gangway::internal {
namespace {

using TensorText = absl::FunctionRef<std::string(const TensorHandle&)>;

// Its memory, unless it is compact or there is no telling without a wait.
const DenseTensor* IfStrided(TensorBox& box) {
  if (box.memory() == nullptr) {
    LegacyValue* legacy = AsLegacy(box);
    if (legacy == nullptr || !legacy->strided() || legacy->NeedsWait()) return nullptr;
    legacy->FindMemory().IgnoreError();
  }
  const DenseTensor* memory = box.memory();
  return memory != nullptr && !memory->layout().is_compact() ? memory : nullptr;
}

// ---- As text ------------------------------------------------------------------------------------

// With a point, so that it differs from an integer.
std::string FloatText(double value) {
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), value).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string ToText(const Value& value, TensorText describe) {
  constexpr size_t kMostItems = 8;
  constexpr size_t kMostBytes = 64;
  if (const auto* tensor = value.As<TensorHandle>()) return describe(*tensor);
  if (const auto* flag = value.As<bool>()) return *flag ? "true" : "false";
  if (const auto* integer = value.As<int64_t>()) return Cat(*integer);
  if (const auto* real = value.As<double>()) return FloatText(*real);
  if (const auto* z = value.As<std::complex<double>>())
    return Cat(FloatText(z->real()), std::signbit(z->imag()) ? "" : "+", FloatText(z->imag()), "i");
  if (const auto* dtype = value.As<DType>()) return Cat(*dtype);
  if (const auto* device = value.As<Device>()) return Cat(*device);
  if (const auto* text = value.As<std::string>()) {
    size_t shown = std::min(text->size(), kMostBytes);
    while (shown != 0 && shown < text->size() && ((*text)[shown] & 0xc0) == 0x80) --shown;
    const std::string start = text->substr(0, shown);
    // A serialized message, say. The report has to stay text.
    if (!llvm::json::isUTF8(start) || start.find_first_of("\x01\x02\x12") != std::string::npos)
      return Cat("<", text->size(), " bytes>");
    return Cat("\"", absl::Utf8SafeCEscape(start), shown < text->size() ? "...\"" : "\"");
  }
  const auto* list = value.As<Value::List>();
  if (list == nullptr) return "none";
  std::vector<std::string> items;
  for (size_t i = 0; i < std::min(list->size(), kMostItems); ++i)
    items.push_back(ToText((*list)[i], describe));
  if (list->size() > kMostItems) items.push_back(Cat(list->size() - kMostItems, " more"));
  return Cat("[", Join(items, ","), "]");
}

// ---- As a hash ----------------------------------------------------------------------------------

class SignatureHash {
 public:
  explicit SignatureHash(const Invocation& invocation) {
    for (const Operand& operand : invocation.operands) {
      TensorBox& box = operand.tensor.box();
      Add(static_cast<uint64_t>(box.dtype()) | box.shape().size() << 8 |
          static_cast<uint64_t>(box.device().kind_number() + box.device().ordinal() * 16) << 20 |
          uint64_t{operand.argument} << 32);
      for (const int64_t size : box.shape()) Add(size);
      if (const DenseTensor* strided = IfStrided(box)) [[unlikely]] {
        for (const int64_t stride : strided->strides()) Add(stride);
      }
    }
    for (const Value& value : invocation.call.args) {
      if (value.As<TensorHandle>() == nullptr) AddOther(value);
    }
    for (const Attr& attr : invocation.call.attrs) {
      AddText(attr.name);
      if (attr.value.As<TensorHandle>() == nullptr) AddOther(attr.value);
    }
  }

  uint64_t value() const { return hash_; }

 private:
  void Add(uint64_t word) { hash_ = (std::rotl(hash_, 23) ^ word) * 0x9e3779b97f4a7c15; }
  void Add(uint64_t kind, uint64_t word) {
    Add(kind);
    Add(word);
  }
  void AddText(std::string_view text) { Add(absl::HashOf(text)); }

  [[gnu::noinline]] void AddOther(const Value& value) {
    if (const auto* integer = value.As<int64_t>()) return Add(GW_VALUE_INT, *integer);
    if (const auto* flag = value.As<bool>()) return Add(GW_VALUE_BOOL, *flag ? 1 : 0);
    if (const auto* real = value.As<double>())
      return Add(GW_VALUE_FLOAT, std::bit_cast<uint64_t>(*real));
    if (const auto* list = value.As<Value::List>()) {
      Add(GW_VALUE_LIST, list->size());
      for (const Value& item : *list) {
        if (item.As<TensorHandle>() == nullptr) AddOther(item);
      }
    } else if (const auto* dtype = value.As<DType>()) {
      Add(GW_VALUE_DTYPE, static_cast<uint64_t>(*dtype));
    } else if (const auto* text = value.As<std::string>()) {
      Add(GW_VALUE_STRING, absl::HashOf(*text));
    } else {
      AddText(value.As<Value::None>() != nullptr ? "-" : internal::ToText(value));
    }
  }

  uint64_t hash_ = 1;
};

// ---- Counting them ------------------------------------------------------------------------------

// Leaves out the time for which other programs had this thread's core. That is known only if the
// thread never chose to wait.
class UndisturbedStopwatch {
 public:
  uint64_t ElapsedNs() const {
    const uint64_t wall = wall_.ElapsedNs();
    const uint64_t running = RunningNs() - running_;
    return Waits() == waits_ ? std::min(wall, running) : wall;
  }

 private:
  static int64_t Waits() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  }
  static uint64_t RunningNs() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec;
  }

  const int64_t waits_ = Waits();
  const uint64_t running_ = RunningNs();
  const Stopwatch wall_;
};

class TallyHandler final : public Handler {
 public:
  explicit TallyHandler(Pointer next) : next_(std::move(next)) {}

  [[gnu::flatten]] absl::Status Run(Invocation& invocation, Values& results) const override {
    constexpr uint64_t kTimedCalls = 32;
    const Call& call = invocation.call;
    const uint64_t hash =
        call.signature_hash != 0 ? call.signature_hash : SignatureHash(invocation).value();
    SignatureCounts* counts =
        call.counters->signatures.Find(hash, [&] { return SignatureOf(invocation); });
    absl::Status status = counts != nullptr && counts->total() < kTimedCalls
                              ? RunTimed(invocation, results, *counts)
                              : next_->Run(invocation, results);
    if (counts != nullptr && invocation.counted)
      counts->calls[invocation.fell_back ? 1 : 0].fetch_add(1, std::memory_order_relaxed);
    return status;
  }

 private:
  [[gnu::noinline]] absl::Status RunTimed(Invocation& invocation, Values& results,
                                          SignatureCounts& counts) const {
    const UndisturbedStopwatch stopwatch;
    absl::Status status = next_->Run(invocation, results);
    if (invocation.counted && status.ok())
      counts.NoteTime(invocation.fell_back,
                      invocation.own_ns != 0 ? invocation.own_ns : stopwatch.ElapsedNs());
    return status;
  }

  const Pointer next_;
};

}  // namespace

std::string SignatureOf(DType dtype, Dims shape, Dims strides, Device device) {
  const absl::StatusOr<Layout> layout = Layout::Strided(shape, strides);
  const bool compact = strides.empty() || (layout.ok() && layout->is_compact());
  return Cat(dtype, ToString(shape), compact ? "" : " strides " + ToString(strides),
             device.is_host() ? "" : Cat(" on ", device));
}

[[gnu::noinline]] std::string ToText(const Value& value) {
  return ToText(value, [](const TensorHandle& /*tensor*/) { return "a tensor"; });
}

[[gnu::cold, gnu::noinline]] std::string SignatureOf(const Schema* schema,
                                                     absl::Span<const Value> args,
                                                     absl::Span<const Attr> attrs,
                                                     TensorText describe) {
  std::vector<std::string> parts;
  if (BoundArguments bound; schema != nullptr && bound.Bind(schema, args, attrs).ok()) {
    for (size_t i = 0; const Parameter& parameter : schema->parameters()) {
      const Value& value =
          i < bound.args.size() ? bound.args[i] : bound.attrs[i - bound.args.size()].value;
      ++i;
      if (!parameter.otherwise || !SameValue(value, *parameter.otherwise))
        parts.push_back(Cat(parameter.name, "=", ToText(value, describe)));
    }
    return Join(parts, ", ");
  }
  for (const Value& value : args) parts.push_back(ToText(value, describe));
  for (const Attr& attr : attrs) parts.push_back(Cat(attr.name, "=", ToText(attr.value, describe)));
  return Join(parts, ", ");
}

[[gnu::cold, gnu::noinline]] std::string SignatureOf(Invocation& invocation) {
  const Call& call = invocation.call;
  if (call.signature_hash != 0) return call.original->Signature(call.schema);
  return SignatureOf(call.schema, call.args, call.attrs, [&](const TensorHandle& handle) {
    TensorBox& box = invocation.Find(&handle.state())->tensor.box();
    const DenseTensor* strided = IfStrided(box);
    return SignatureOf(box.dtype(), box.shape(), strided != nullptr ? strided->strides() : Dims(),
                       box.device());
  });
}

Handler::Pointer Tallied(Handler::Pointer next) {
  return std::make_unique<TallyHandler>(std::move(next));
}

}  // namespace gangway::internal
