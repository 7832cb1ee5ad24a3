#include "sessions.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <random>

#include "gangway/sdk/wire.h"

namespace gangway::onnx {
namespace {

using sdk::wire::Encode;

constexpr size_t kMostSessions = 256;
constexpr size_t kMostModelBytes = size_t{64} << 20;
constexpr int64_t kOldestOpset = 7;  // that ONNX Runtime has all the kernels for

enum ModelField : uint8_t { kIrVersion = 1, kGraph = 7, kOpsetImport = 8 };
enum NodeField : uint8_t { kInput = 1, kOutput = 2, kOpType = 4, kAttribute = 5, kDomain = 7 };
enum GraphField : uint8_t { kNode = 1, kGraphName = 2, kGraphInput = 11, kGraphOutput = 12 };

// What follows `lead` in an error, up to one of the characters in `end`.
std::optional<std::string> After(const sdk::Error& error, std::string_view lead, const char* end) {
  const std::string_view message = error.what();
  const size_t at = message.find(lead);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = message.substr(at + lead.size());
  return std::string(rest.substr(0, rest.find_first_of(end)));
}

// `graph` has all else. ONNX Runtime gives a domain that is not imported its newest opset.
std::string EncodeModel(const gw_op& op, std::optional<int64_t> opset, std::string node,
                        std::string graph, int64_t outputs) {
  node += Encode(kOpType, op.type) + Encode(kDomain, op.domain);
  for (int64_t i = 0; i < outputs; ++i) {
    node += Encode(kOutput, Cat("output ", i));
    graph += Encode(kGraphOutput, Encode(1, Cat("output ", i)));
  }
  const std::string import =
      Encode(1, opset ? op.domain : "gangway") + Encode(2, opset.value_or(1));
  return Encode(kIrVersion, 8) + Encode(kOpsetImport, import) +
         Encode(kGraph, graph + Encode(kNode, node) + Encode(kGraphName, "gangway"));
}

Owned<OrtSession> Load(const std::string& model) {
  return Make<OrtSession>(ort.api->CreateSessionFromArray, ort.env, model.data(), model.size(),
                          ort.options);
}

// The C API does not say, but the error for an op that does not exist does.
int64_t NewestOpset(const std::string& domain) {
  try {
    Load(EncodeModel(gw_op(domain.empty() ? "None" : domain + ".None"), std::nullopt, "", "", 1));
  } catch (const sdk::Error& error) {
    return std::stoll(After(error, "domain_version of ", " ").value_or("1"));
  }
  return 1;
}

int64_t CountOutputs(const gw_call& call, const Binding& binding) {
  const gw_op& op = *call.op;
  if (binding.outputs) return *binding.outputs;
  if (!op.gives_list()) return op.schema != nullptr ? op.schema->outputs : 1;
  for (const Place& place : binding.attributes) {
    const gw_value& value = place.In(call);
    if (value.kind == GW_VALUE_INT && place.name == "num_outputs") return value.as.integer;
    if (value.kind == GW_VALUE_TENSOR && place.name == "split")
      return static_cast<int64_t>(value.as.tensor.handle->size());
    if (value.kind != GW_VALUE_STRING || op.KindOf(place.name) != 'g') continue;
    const auto fields = sdk::wire::ReadFields({value.as.string.data, value.as.string.size});
    // A loop's first is its condition.
    return std::ranges::count(fields, kGraphOutput, &sdk::wire::Field::number) -
           (op.Is("Loop") ? 1 : 0);
  }
  if (op.Is("Split") && binding.values.size() == 2 &&
      binding.values[1].In(call).kind == GW_VALUE_TENSOR)
    return static_cast<int64_t>(binding.values[1].In(call).as.tensor.handle->size());
  Fail(GW_INVALID_ARGUMENT, "it needs ",
       op.Is("Split") ? "'split', 'num_outputs' or 'outputs'" : "its graph");
}

// One call as a model, and the guesses in that.
class Model {
 public:
  Model(const gw_call& call, const Binding& binding)
      : opset(binding.opset), outputs(CountOutputs(call, binding)), call_(call), binding_(binding) {
    if (outputs < 1 || outputs > kMostOutputs)
      Fail(GW_INVALID_ARGUMENT, "it would have ", outputs, " results, and may have 1 to ",
           kMostOutputs);
  }

  std::string Encoded() const {
    std::string node;
    std::string graph;
    for (const std::string& name : binding_.inputs) node += Encode(kInput, name);
    for (const Place& place : binding_.attributes) {
      const auto told = kinds.find(place.name);
      const char kind = told != kinds.end() ? told->second : call_.op->KindOf(place.name);
      node += Encode(kAttribute, EncodeAttribute(place.name, kind, place.In(call_)));
    }
    if (seed)
      node += Encode(kAttribute, EncodeAttribute("seed", call_.op->KindOf("seed"),
                                                 {GW_VALUE_INT, {.integer = *seed}}));
    for (const Place& place : binding_.values) graph += Declare(place);
    std::string model = EncodeModel(*call_.op, opset, std::move(node), std::move(graph), outputs);
    for (const auto& [domain, version] : binding_.imports)
      model += Encode(kOpsetImport, Encode(1, domain) + Encode(2, version));
    return model;
  }

  std::optional<int64_t> opset;
  int64_t outputs;
  std::map<std::string, char> kinds;  // of attributes, as ONNX Runtime has asked for them
  std::optional<int64_t> seed;
  bool has_shapes = false;

 private:
  std::string TypeOf(const gw_value& value) const {
    if (value.kind == GW_VALUE_TENSOR) {
      const gw_handle& handle = *value.as.tensor.handle;
      if (handle.element == nullptr) return handle.opaque_type;
      return TensorType(handle.element->number, has_shapes ? &handle.shape : nullptr);
    }
    const auto element = [&](size_t i) {
      return ItemsOf(value)[i].as.tensor.handle->element->number;
    };
    if (TakesMap(*call_.op) && value.as.list.size == 2) {
      const std::vector<int64_t> scalar;
      return MapType(element(0), TensorType(element(1), &scalar));
    }
    return SequenceType(TensorType(element(0)));
  }

  // The C API cannot make an empty sequence, so a node does. It takes the type of the next tensor.
  std::string Declare(const Place& place) const {
    const gw_value& value = place.In(call_);
    if (has_shapes && IsPartOfShapes(place, value)) {
      return Encode(kNode, Encode(kOpType, "Constant") + Encode(kOutput, place.name) +
                               Encode(kAttribute, EncodeAttribute("value", 't', value)));
    }
    if (value.kind != GW_VALUE_LIST || value.as.list.size != 0)
      return Encode(kGraphInput, Encode(1, place.name) + Encode(2, TypeOf(value)));
    gw_value dtype = {GW_VALUE_INT, {.integer = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT}};
    if (call_.op->Is("SequenceInsert") && binding_.values.size() > 1) {
      const gw_value& inserted = binding_.values[1].In(call_);
      if (inserted.kind == GW_VALUE_TENSOR && inserted.as.tensor.handle->element != nullptr)
        dtype.as.integer = inserted.as.tensor.handle->element->number;
    }
    return Encode(kNode, Encode(kOpType, "SequenceEmpty") + Encode(kOutput, place.name) +
                             Encode(kAttribute, EncodeAttribute("dtype", 'i', dtype)));
  }

  const gw_call& call_;
  const Binding& binding_;
};

// For an op that is not in the table, ONNX Runtime's errors are its schema.
Owned<OrtSession> LoadAsAsked(Model& model, const Binding& binding) {
  while (true) {
    try {
      return Load(model.Encoded());
    } catch (const sdk::Error& error) {
      const int64_t least =
          std::stoll(After(error, "output size 1 not in range [min=", ",").value_or("0"));
      const auto name = After(error, "Mismatched attribute type in ' : ", "'");
      const char kind = KindNamed(After(error, "Expected: '", "'").value_or(""));
      if (!binding.outputs && least > model.outputs) {
        model.outputs = least;
      } else if (!name || kind == 0 || !model.kinds.emplace(*name, kind).second) {
        throw;
      }
    }
  }
}

Owned<OrtSession> LoadNewest(Model& model, const gw_op& op, const Binding& binding) {
  try {
    return LoadAsAsked(model, binding);
  } catch (const sdk::Error& error) {
    if (binding.opset && *binding.opset > NewestOpset(op.domain)) {
      Fail(GW_INVALID_ARGUMENT, "ONNX Runtime ", ort.version, " supports opsets up to ",
           NewestOpset(op.domain), ", not ", *binding.opset,
           ". Install a later one, or use an earlier opset.");
    }
    if (error.code() != GW_UNIMPLEMENTED && !Says(error, "is deprecated")) throw;
    // Its newest version may have no kernel yet, or be the one that ended it.
    const int64_t oldest = op.schema != nullptr ? std::max(op.schema->same_since, 1) : 1;
    for (int64_t opset = NewestOpset(op.domain) - 1; !binding.opset && opset >= oldest; --opset) {
      if (op.domain.empty() && opset < kOldestOpset) break;
      model.opset = opset;
      try {
        return LoadAsAsked(model, binding);
      } catch (const sdk::Error&) {  // NOLINT(bugprone-empty-catch): the first error says the most
      }
    }
    model.opset = binding.opset;
    if (error.code() != GW_UNIMPLEMENTED) throw;
    const bool is_old = op.domain.empty() && binding.opset.value_or(kOldestOpset) < kOldestOpset;
    Fail(
        GW_UNIMPLEMENTED, "ONNX Runtime ", ort.version, " has no kernel for these dtypes (",
        error.what(), ")",
        is_old
            ? ". It has few for the opsets before 7: convert the model with onnx.version_converter."
            : "");
  }
}

std::shared_ptr<Session> NewSession(Model& model, const gw_op& op, const Binding& binding) {
  auto made = std::make_shared<Session>();
  made->session = LoadNewest(model, op, binding);
  for (int64_t i = 0; i < model.outputs; ++i) {
    const auto type = Make<OrtTypeInfo>(ort.api->SessionGetOutputTypeInfo, made->session.get(), i);
    made->outputs.push_back({Cat("output ", i),
                             Get<ONNXType>(ort.api->GetOnnxTypeFromTypeInfo, type.get()),
                             EncodeType(type.get())});
  }
  for (const Session::Output& each : made->outputs) made->output_names.push_back(each.name.c_str());
  made->is_general = !model.has_shapes && !op.Is("Split");
  return made;
}

class SessionCache {
 public:
  std::shared_ptr<const Session> Find(const std::string& model) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_model_.find(model);
    if (found == by_model_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  void Add(std::string model, std::shared_ptr<const Session> session) {
    Entries evicted;  // dropped after the lock
    const std::scoped_lock lock(mutex_);
    if (by_model_.contains(model)) return;
    bytes_ += model.size();
    entries_.emplace_front(std::move(model), std::move(session));
    by_model_.emplace(entries_.front().first, entries_.begin());
    while (entries_.size() > kMostSessions || (bytes_ > kMostModelBytes && entries_.size() > 1)) {
      bytes_ -= entries_.back().first.size();
      by_model_.erase(entries_.back().first);
      evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
    }
  }

 private:
  using Entries = std::list<std::pair<std::string, std::shared_ptr<const Session>>>;

  std::mutex mutex_;
  Entries entries_;  // the last used first
  std::map<std::string_view, Entries::iterator> by_model_;
  size_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<const Session> SessionFor(const gw_call& call, const Binding& binding,
                                          bool has_shapes) {
  static auto& cache = *new SessionCache;
  const gw_op& op = *call.op;
  Model model(call, binding);
  model.has_shapes = has_shapes;
  // A session's generator moves on, so one seed would not give the same numbers twice.
  if (op.is_random() && std::ranges::count(binding.attributes, "seed", &Place::name) != 0) {
    const std::shared_ptr<Session> once = NewSession(model, op, binding);
    once->is_general = false;
    return once;
  }
  std::string key = model.Encoded();
  if (auto known = cache.Find(key)) return known;
  // Left to itself, each session would draw the same numbers. A float holds this seed exactly.
  if (op.is_random() && !op.Is("Dropout")) model.seed = std::random_device()() >> 8;
  std::shared_ptr<const Session> made = NewSession(model, op, binding);
  cache.Add(std::move(key), made);
  return made;
}

bool IsPartOfShapes(const Place& place, const gw_value& value) {
  constexpr size_t kMostElements = 16;
  if (!place.is_outer || value.kind != GW_VALUE_TENSOR) return false;
  const gw_handle& tensor = *value.as.tensor.handle;
  return tensor.is_dense() && tensor.element->name == "int64" && tensor.size() <= kMostElements;
}

bool IsRegistered(const gw_op& op) {
  try {
    Load(EncodeModel(op, std::nullopt, "", "", 1));
  } catch (const sdk::Error& error) {
    return !op.type.empty() && !Says(error, "No Op registered") &&
           !Says(error, "No opset import") && !Says(error, "not a registered function");
  }
  return true;
}

}  // namespace gangway::onnx
