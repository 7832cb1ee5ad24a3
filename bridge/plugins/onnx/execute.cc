#include "execute.h"

#include <algorithm>
#include <forward_list>
#include <limits>

namespace gangway::onnx {
namespace {

// Whether `test` holds for the indices of any two elements that broadcasting brings together. `a`
// and `b` are the indices within the dimensions that have been passed.
bool AnyPair(std::span<const int64_t> left, std::span<const int64_t> right, size_t a, size_t b,
             const auto& test) {
  if (left.empty() && right.empty()) return test(a, b);
  const bool in_left = left.size() >= right.size();
  const bool in_right = right.size() >= left.size();
  const size_t m = in_left ? left[0] : 1;
  const size_t n = in_right ? right[0] : 1;
  for (size_t i = 0; i < std::max(m, n); ++i) {
    if (AnyPair(left.subspan(in_left), right.subspan(in_right), a * m + i % m, b * n + i % n, test))
      return true;
  }
  return false;
}

// The processor traps on these, and not every ONNX Runtime looks first.
template <typename T>
void CheckDivisor(const gw_handle& dividend, const gw_handle& divisor) {
  const auto has = [](const gw_handle& tensor, T value) {
    return std::ranges::count(std::span(static_cast<const T*>(tensor.data), tensor.size()),
                              value) != 0;
  };
  if (dividend.size() != 0 && has(divisor, 0))
    Fail(GW_INVALID_ARGUMENT, "it would divide an integer by zero");
  if constexpr (std::is_signed_v<T> && sizeof(T) >= 4) {
    constexpr T kLowest = std::numeric_limits<T>::min();
    if (!has(divisor, -1) || !has(dividend, kLowest)) return;
    const auto overflows = [&](size_t a, size_t b) {
      return static_cast<const T*>(dividend.data)[a] == kLowest &&
             static_cast<const T*>(divisor.data)[b] == -1;
    };
    if (AnyPair(dividend.shape, divisor.shape, 0, 0, overflows))
      Fail(GW_INVALID_ARGUMENT, "it would divide the lowest integer by -1, which overflows");
  }
}

void CheckDivision(const gw_value& a, const gw_value& b) {
  if (a.kind != GW_VALUE_TENSOR || b.kind != GW_VALUE_TENSOR) return;
  const gw_handle& dividend = *a.as.tensor.handle;
  const gw_handle& divisor = *b.as.tensor.handle;
  if (!divisor.is_dense() || dividend.element != divisor.element) return;
  const DLDataType dtype = divisor.element->dtype;
  const bool is_signed = dtype.code == kDLInt;
  if (!is_signed && dtype.code != kDLUInt) return;
  if (dtype.bits == 8) CheckDivisor<uint8_t>(dividend, divisor);
  if (dtype.bits == 16) CheckDivisor<uint16_t>(dividend, divisor);
  if (dtype.bits == 32)
    (is_signed ? CheckDivisor<int32_t> : CheckDivisor<uint32_t>)(dividend, divisor);
  if (dtype.bits == 64)
    (is_signed ? CheckDivisor<int64_t> : CheckDivisor<uint64_t>)(dividend, divisor);
}

Owned<OrtValue> Pack(const gw_op& op, const gw_value& list) {
  std::vector<const OrtValue*> items;
  for (const gw_value& item : ItemsOf(list)) {
    if (!TakesMap(op) &&
        item.as.tensor.handle->element != ItemsOf(list)[0].as.tensor.handle->element)
      Fail(GW_INVALID_ARGUMENT, "the tensors of a sequence must have one dtype");
    items.push_back(item.as.tensor.handle->value.get());
  }
  return Make<OrtValue>(ort.api->CreateValue, items.data(), items.size(),
                        TakesMap(op) ? ONNX_TYPE_MAP : ONNX_TYPE_SEQUENCE);
}

// A call's results, which are its own until the sink has them.
class Results {
 public:
  explicit Results(const gw_call& call) : call_(call) {}

  gw_value Add(Owned<OrtValue> value, const Session::Output& output) {
    if (output.kind == ONNX_TYPE_OPTIONAL) return Opaque(std::move(value), output.type, {});
    if (output.kind == ONNX_TYPE_SEQUENCE && Get<size_t>(ort.api->GetValueCount, value.get()) == 0)
      return Opaque(std::move(value), output.type, {0});
    return Unpack(std::move(value));
  }

  gw_value List(std::vector<gw_value> items) {
    const std::vector<gw_value>& kept = lists_.emplace_front(std::move(items));
    return {GW_VALUE_LIST, {.list = {kept.data(), kept.size()}}};
  }

  void Deliver(std::span<const gw_value> values, gw_result_sink* sink) {
    sink->set(sink, values.data(), values.size());
    for (Handle& handle : handles_) std::ignore = handle.release();
  }

 private:
  gw_value Keep(Handle handle) {
    return {GW_VALUE_TENSOR, {.tensor = {handles_.emplace_back(std::move(handle)).get()}}};
  }

  // A map is its keys and its values.
  gw_value Unpack(Owned<OrtValue> value) {
    if (Get<int>(ort.api->IsTensor, value.get()) != 0) return Keep(AdoptTensor(std::move(value)));
    std::vector<gw_value> items(Get<size_t>(ort.api->GetValueCount, value.get()));
    for (size_t i = 0; i < items.size(); ++i)
      items[i] = Unpack(
          Make<OrtValue>(ort.api->GetValue, value.get(), static_cast<int>(i), ort.allocator));
    return List(std::move(items));
  }

  gw_value Opaque(Owned<OrtValue> value, const std::string& type, std::vector<int64_t> shape) {
    Handle handle(
        new gw_handle{.value = std::move(value), .shape = std::move(shape), .opaque_type = type});
    // ONNX Runtime puts a sequence in an optional without copying its tensors.
    if (handle->shape.empty()) HoldSequences({call_.args, call_.num_args}, false, *handle);
    return Keep(std::move(handle));
  }

  static void HoldSequences(std::span<const gw_value> values, bool in_list, gw_handle& holder) {
    for (const gw_value& each : values) {
      if (each.kind == GW_VALUE_LIST) HoldSequences(ItemsOf(each), true, holder);
      if (each.kind == GW_VALUE_TENSOR && (in_list || !each.as.tensor.handle->parts.empty()))
        holder.parts.push_back(Share(each.as.tensor.handle));
    }
  }

  const gw_call& call_;
  std::vector<Handle> handles_;
  std::forward_list<std::vector<gw_value>> lists_;
};

void Run(const gw_call& call, gw_prepared& prepared, gw_result_sink* sink) {
  const gw_op& op = *call.op;
  const Binding& binding = prepared.binding;
  std::shared_ptr<const Session> own;
  if (!prepared.session) own = SessionFor(call, binding, prepared.needs_shapes);
  if (own && own->is_general && !binding.varies) prepared.session = own;
  const Session& session = own ? *own : *prepared.session;
  if (binding.values.size() == 2 && (op.Is("Div") || op.Is("Mod")))
    CheckDivision(binding.values[0].In(call), binding.values[1].In(call));

  std::vector<Owned<OrtValue>> packed;
  prepared.names.clear();
  prepared.inputs.clear();
  for (const Place& place : binding.values) {
    const gw_value& value = place.In(call);
    if (prepared.needs_shapes && IsPartOfShapes(place, value)) continue;
    if (value.kind == GW_VALUE_LIST) {
      if (value.as.list.size == 0) continue;  // The model makes it.
      prepared.inputs.push_back(packed.emplace_back(Pack(op, value)).get());
    } else {
      const gw_handle& handle = *value.as.tensor.handle;
      if (handle.element == nullptr && Get<int>(ort.api->HasValue, handle.value.get()) == 0)
        continue;
      prepared.inputs.push_back(handle.value.get());
    }
    prepared.names.push_back(place.name.c_str());
  }

  const size_t count = session.outputs.size();
  prepared.outputs.assign(count, nullptr);
  Check(ort.api->Run(session.session.get(), ort.run_options, prepared.names.data(),
                     prepared.inputs.data(), prepared.inputs.size(), session.output_names.data(),
                     count, prepared.outputs.data()));
  if (count == 1 && session.outputs[0].kind == ONNX_TYPE_TENSOR && !op.gives_list()) {
    const gw_value result = {
        GW_VALUE_TENSOR, {.tensor = {AdoptTensor(Owned<OrtValue>(prepared.outputs[0])).release()}}};
    return sink->set(sink, &result, 1);
  }
  std::vector<Owned<OrtValue>> outputs(prepared.outputs.begin(), prepared.outputs.end());
  Results results(call);
  std::vector<gw_value> values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = results.Add(std::move(outputs[i]), session.outputs[i]);
  if (op.gives_list()) values = {results.List(std::move(values))};
  results.Deliver(values, sink);
}

}  // namespace

void Execute(const gw_call& call, gw_prepared& prepared, gw_result_sink* sink) {
  try {
    return Run(call, prepared, sink);
  } catch (const sdk::Error& error) {
    const bool wants_shapes =
        error.code() == GW_UNIMPLEMENTED || Says(error, "must have the shape set");
    if (prepared.needs_shapes || !wants_shapes) throw;
  }
  prepared.session = nullptr;
  prepared.needs_shapes = true;
  Run(call, prepared, sink);
}

}  // namespace gangway::onnx
