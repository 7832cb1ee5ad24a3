#include "binding.h"

#include <algorithm>
#include <utility>

#include "values.h"

namespace gangway::onnx {
namespace {

using Path = std::vector<size_t>;

bool HasTensor(const gw_value& value) {
  return value.kind == GW_VALUE_TENSOR ||
         (value.kind == GW_VALUE_LIST && std::ranges::any_of(ItemsOf(value), HasTensor));
}

std::optional<int64_t> CountNamed(const gw_call& call, std::string_view name, int64_t most) {
  for (size_t i = 0; i < call.num_args; ++i) {
    const gw_value& value = call.args[i];
    if (call.names[i] == nullptr || call.names[i] != name || value.kind == GW_VALUE_NONE) continue;
    if (value.kind != GW_VALUE_INT || value.as.integer < 1 || value.as.integer > most)
      Fail(GW_INVALID_ARGUMENT, "'", name, "' needs an integer from 1 to ", most);
    return value.as.integer;
  }
  return std::nullopt;
}

std::vector<std::string> NamesOfPairs(std::string_view argument, const gw_value& pairs) {
  const auto is_pair = [](const gw_value& each) {
    return each.kind == GW_VALUE_LIST && each.as.list.size == 2 &&
           ItemsOf(each)[0].kind == GW_VALUE_STRING;
  };
  if (pairs.kind != GW_VALUE_LIST || !std::ranges::all_of(ItemsOf(pairs), is_pair))
    Fail(GW_INVALID_ARGUMENT, "'", argument, "' needs a list of pairs of a name and a value");
  std::vector<std::string> names;
  for (const gw_value& pair : ItemsOf(pairs))
    names.emplace_back(ItemsOf(pair)[0].as.string.data, ItemsOf(pair)[0].as.string.size);
  return names;
}

}  // namespace

Binding::Binding(const gw_call& call)
    : opset(CountNamed(call, "opset", INT32_MAX)),
      outputs(CountNamed(call, "outputs", kMostOutputs)) {
  const std::span<const Input> known =
      call.op->schema != nullptr ? call.op->schema->inputs : std::span<const Input>();
  std::vector<Path> given;  // by position, and empty for one that is left out
  for (size_t i = 0; i < call.num_args; ++i) {
    if (call.names[i] == nullptr) {
      given.push_back({i});
      continue;
    }
    const std::string_view name = call.names[i];
    if (name == "opset" || name == "outputs" || call.args[i].kind == GW_VALUE_NONE) continue;
    const auto input = std::ranges::find(known, name, &Input::name);
    if (name == "outer") {
      for (size_t item = 0; std::string& each : NamesOfPairs(name, call.args[i]))
        values.push_back({std::move(each), {i, item++, 1}, /*is_outer=*/true});
    } else if (name == "imports") {
      for (size_t item = 0; std::string& domain : NamesOfPairs(name, call.args[i])) {
        const gw_value& version = ItemsOf(ItemsOf(call.args[i])[item++])[1];
        if (version.kind != GW_VALUE_INT)
          Fail(GW_INVALID_ARGUMENT, "each opset in 'imports' needs an integer");
        imports.emplace_back(std::move(domain), version.as.integer);
      }
    } else if (input != known.end() && opset.value_or(INT32_MAX) >= input->input_since) {
      const size_t position = input - known.begin();
      given.resize(std::max(given.size(), position + 1));
      if (!std::exchange(given[position], {i}).empty())
        Fail(GW_INVALID_ARGUMENT, "input '", name, "' is given twice");
    } else {
      attributes.push_back({std::string(name), {i}});
      varies |= HasTensor(call.args[i]);
    }
  }
  if (!known.empty() && known.back().arity == '*' && given.size() == known.size() &&
      call.args[given.back().front()].kind == GW_VALUE_LIST) {
    const size_t list = given.back().front();
    given.pop_back();
    for (size_t i = 0; i < call.args[list].as.list.size; ++i) given.push_back({list, i});
  }
  for (Path& path : given) {
    // No name in a graph attribute may be the same.
    Place place = {Cat("input ", inputs.size()), std::move(path)};
    const bool is_given = !place.path.empty() && place.In(call).kind != GW_VALUE_NONE;
    inputs.push_back(is_given ? place.name : "");
    if (is_given) values.push_back(std::move(place));
  }
  // An earlier opset may have fewer inputs. Loop wants its two optional ones named.
  while (!inputs.empty() && inputs.back().empty() && inputs.size() > (call.op->Is("Loop") ? 2 : 0))
    inputs.pop_back();
  for (const Place& place : values) {
    const gw_value& value = place.In(call);
    const auto is_tensor = [](const gw_value& each) {
      return each.kind == GW_VALUE_TENSOR && each.as.tensor.handle->element != nullptr;
    };
    if (value.kind != GW_VALUE_TENSOR &&
        (value.kind != GW_VALUE_LIST || !std::ranges::all_of(ItemsOf(value), is_tensor)))
      Fail(GW_INVALID_ARGUMENT, place.name,
           " needs a tensor, or a list of them for a sequence. Give attributes by name.");
    varies |= value.kind == GW_VALUE_TENSOR && !is_tensor(value);
  }
}

}  // namespace gangway::onnx
