// Reads the C API's structs of options.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "bridge/src/legacy/abi.h"
#include "c_objects.h"

namespace gangway::internal {
namespace {

// The struct as this library knows it, whichever release the caller was built against.
template <typename Options>
absl::StatusOr<Options> AsKnown(const Options* given, std::string_view name) {
  static_assert(std::has_unique_object_representations_v<Options>, "padding could hide a field");
  constexpr size_t kLargestStruct = 1024;
  Options known{};
  if (given == nullptr) return known;
  const size_t size = given->struct_size;
  if (size == 0 || size % sizeof(size_t) != 0 || size > kLargestStruct)
    return InvalidArgument(name, "::struct_size is ", size, ". Set it to sizeof(", name, ").");
  const auto* bytes = reinterpret_cast<const char*>(given);
  const size_t common = std::min(size, sizeof(known));
  if (std::any_of(bytes + common, bytes + size, [](char byte) { return byte != 0; }))
    return InvalidArgument(name, " sets a field that only a later Gangway has");
  std::memcpy(&known, bytes, common);
  return known;
}

absl::Status CheckStrings(const char* const* strings, size_t count, std::string_view name) {
  if (count != 0 && (strings == nullptr || std::count(strings, strings + count, nullptr) != 0))
    return InvalidArgument(name, " is null, or has a null string");
  return absl::OkStatus();
}

absl::StatusOr<Policy> PolicyOf(const gw_runtime_options& given) {
  if (given.forbidden >= uint64_t{2} * GW_FORBID_FALLBACK)
    return InvalidArgument("gw_runtime_options::forbidden has a bit that is not a GW_FORBID_*");
  Policy policy = {.allow_copies = (given.forbidden & GW_FORBID_COPIES) == 0,
                   .allow_host_syncs = (given.forbidden & GW_FORBID_HOST_SYNCS) == 0,
                   .allow_host_placement = (given.forbidden & GW_FORBID_HOST_PLACEMENT) == 0};
  if ((given.forbidden & GW_FORBID_FALLBACK) != 0) {
    GW_RETURN_IF_ERROR(CheckStrings(given.fallback_ops, given.num_fallback_ops, "fallback_ops"));
    policy.fallback_ops.emplace(given.fallback_ops, given.fallback_ops + given.num_fallback_ops);
  } else if (given.num_fallback_ops != 0) {
    return InvalidArgument("fallback_ops are the exceptions to GW_FORBID_FALLBACK. Set that too.");
  }
  return policy;
}

}  // namespace

absl::StatusOr<RuntimeOptions> FromC(const gw_runtime_options* options) {
  GW_ASSIGN_OR_RETURN(const auto given, AsKnown(options, "gw_runtime_options"));
  RuntimeOptions result;
  GW_ASSIGN_OR_RETURN(result.policy, PolicyOf(given));
  if (given.max_pending_ops != 0) result.max_pending_ops = given.max_pending_ops;
  if (given.max_pending_bytes != 0) result.max_pending_bytes = given.max_pending_bytes;
  if (given.on_error != nullptr) {
    result.on_error = [given](const absl::Status& error) {
      const gw_status status = ToC(error);
      given.on_error(given.handler_context, &status);
    };
  }
  if (given.on_warning != nullptr) {
    result.on_warning = [given](std::string_view message) {
      given.on_warning(given.handler_context, std::string(message).c_str());
    };
  }
  result.verify = given.verify != 0;
  if (given.num_tolerances != 0 && given.tolerances == nullptr)
    return InvalidArgument("tolerances is null");
  for (const gw_tolerance& each : absl::MakeSpan(given.tolerances, given.num_tolerances)) {
    GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(each.dtype));
    result.tolerances[dtype] = {each.relative, each.absolute};
  }
  GW_RETURN_IF_ERROR(
      CheckStrings(given.force_fallback, given.num_force_fallback, "force_fallback"));
  result.force_fallback.assign(given.force_fallback,
                               given.force_fallback + given.num_force_fallback);
  if (given.trace_path != nullptr) result.trace_path = given.trace_path;
  if (given.cuda_driver != nullptr) {
    GW_ASSIGN_OR_RETURN(result.gpu, Gpu::Open({.driver = given.cuda_driver}));
  }
  return result;
}

absl::StatusOr<PluginOptions> FromC(const gw_plugin_options* options) {
  GW_ASSIGN_OR_RETURN(const auto given, AsKnown(options, "gw_plugin_options"));
  GW_RETURN_IF_ERROR(CheckStrings(given.setting_keys, given.num_settings, "setting_keys"));
  GW_RETURN_IF_ERROR(CheckStrings(given.setting_values, given.num_settings, "setting_values"));
  PluginOptions result = {.context = given.context};
  for (size_t i = 0; i < given.num_settings; ++i)
    result.settings[given.setting_keys[i]] = given.setting_values[i];
  return result;
}

absl::StatusOr<CallOptions> FromC(const gw_call_options* options) {
  GW_ASSIGN_OR_RETURN(const auto given, AsKnown(options, "gw_call_options"));
  constexpr std::optional<CopyPolicy> kPolicies[] = {std::nullopt, CopyPolicy::kNever,
                                                     CopyPolicy::kIfNeeded, CopyPolicy::kAlways};
  if (given.copy >= std::size(kPolicies))
    return InvalidArgument("gw_call_options::copy, ", given.copy, ", is not a GW_COPY_*");
  CallOptions result = {.copy = kPolicies[given.copy]};
  if (given.device != nullptr) {
    GW_ASSIGN_OR_RETURN(result.device, FromDLDevice(*given.device));
  }
  return result;
}

}  // namespace gangway::internal
