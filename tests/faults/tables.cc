#include "tests/faults/tables.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

void* SymbolOf(const std::string& library, const char* name) {
  void* module = dlopen(library.c_str(), RTLD_NOW);
  if (module == nullptr) FAIL(dlerror());
  return dlsym(module, name);
}

// A table's functions have no context to keep this in.
struct {
  gw_plugin inner;
  Faults* faults;
  gw_legacy* legacy;
} faulty;

void GiveHandles(absl::Span<const gw_value> values) {
  for (const gw_value& value : values) {
    if (value.kind == GW_VALUE_TENSOR) faulty.faults->Give("a handle", value.as.tensor.handle);
    if (value.kind == GW_VALUE_LIST) GiveHandles({value.as.list.items, value.as.list.size});
  }
}

gw_owner Counted(gw_owner owner) {
  auto* kept = new gw_owner(owner);
  faulty.faults->Give("an owner", kept);
  return {kept, [](void* context) {
            faulty.faults->TakeBack("an owner", context);
            const std::unique_ptr<gw_owner> dropped(static_cast<gw_owner*>(context));
            if (dropped->drop != nullptr) dropped->drop(dropped->context);
          }};
}

// Passes an argument on, and then notes the references that a successful call gave through it.
template <typename T>
struct Watched {
  T Pass() { return argument; }
  void Succeeded() const {
    if constexpr (std::same_as<T, gw_handle**>) faulty.faults->Give("a handle", *argument);
    if constexpr (std::same_as<T, gw_memory*>) argument->owner = Counted(argument->owner);
    if constexpr (std::same_as<T, gw_legacy**>) {
      faulty.legacy = *argument;
      faulty.faults->Give("a runtime", *argument);
    }
  }

  T argument;
};

template <>
struct Watched<gw_result_sink*> : gw_result_sink {
  explicit Watched(gw_result_sink* sink) : gw_result_sink{&Set}, sink(sink) {}
  gw_result_sink* Pass() { return this; }
  void Succeeded() const {}

  static void Set(gw_result_sink* self, const gw_value* results, size_t count) {
    GiveHandles({results, count});
    gw_result_sink* sink = static_cast<Watched*>(self)->sink;
    sink->set(sink, results, count);
  }

  gw_result_sink* sink;
};

template <auto kFunction>
const char* site_of = nullptr;

template <auto kFunction, typename... Args>
gw_code Intercept(Args... args) {
  if (const absl::Status fault = faulty.faults->Pass(site_of<kFunction>); !fault.ok()) {
    auto* error = std::get<gw_error*>(std::tuple(args...));
    error->set(error, kInjected);
    return fault.raw_code();
  }
  const auto call = [](Watched<Args>... watched) {
    const gw_code code = (faulty.inner.*kFunction)(watched.Pass()...);
    if (code == GW_OK) (watched.Succeeded(), ...);
    return code;
  };
  return call(Watched<Args>(args)...);
}

template <auto kFunction>
void MakeSite(gw_plugin& table, const char* site) {
  site_of<kFunction> = site;
  if (table.*kFunction != nullptr) table.*kFunction = Intercept<kFunction>;
}

}  // namespace

std::string Built(std::string_view path) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../.." / path;
}

const gw_plugin& TableOf(std::string_view plugin) {
  const std::string library = Built(absl::StrCat(
      plugin == "variant" ? "tests/gpu_runtime" : "gangway", "/libgangway_", plugin, ".so"));
  return *reinterpret_cast<decltype(&gw_get_plugin)>(SymbolOf(library, "gw_get_plugin"))();
}

absl::Status LoadTable(Runtime& runtime, const gw_plugin* table, const PluginOptions& options) {
  static const std::string library = Built("tests/faults/libgangway_any_table.so");
  static auto* const slot = static_cast<const gw_plugin**>(SymbolOf(library, "gw_test_table"));
  *slot = table;
  return runtime.LoadPlugin(library, options);
}

gw_plugin FaultyTable(const gw_plugin& inner, Faults& faults) {
  faulty = {inner, &faults};
  gw_plugin table = inner;
  MakeSite<&gw_plugin::create>(table, "plugin.create");
  MakeSite<&gw_plugin::wrap>(table, "plugin.wrap");
  MakeSite<&gw_plugin::inspect>(table, "plugin.inspect");
  MakeSite<&gw_plugin::view>(table, "plugin.view");
  MakeSite<&gw_plugin::resolve>(table, "plugin.resolve");
  MakeSite<&gw_plugin::make_strings>(table, "plugin.make_strings");
  MakeSite<&gw_plugin::read_strings>(table, "plugin.read_strings");
  MakeSite<&gw_plugin::find_op>(table, "plugin.find_op");
  MakeSite<&gw_plugin::effects>(table, "plugin.effects");
  MakeSite<&gw_plugin::place>(table, "plugin.place");
  MakeSite<&gw_plugin::execute>(table, "plugin.execute");
  MakeSite<&gw_plugin::fence>(table, "plugin.fence");
  MakeSite<&gw_plugin::follow>(table, "plugin.follow");
  MakeSite<&gw_plugin::parts>(table, "plugin.parts");
  MakeSite<&gw_plugin::note_write>(table, "plugin.note_write");
  table.destroy = [](gw_legacy* legacy) {
    faulty.faults->TakeBack("a runtime", legacy);
    faulty.inner.destroy(legacy);
  };
  table.retain = [](gw_legacy* /*legacy*/, gw_handle* handle) {
    return static_cast<gw_handle*>(RetainHandle(handle));
  };
  table.release = [](gw_legacy* /*legacy*/, gw_handle* handle) { ReleaseHandle(handle); };
  return table;
}

void* RetainHandle(void* handle) {
  gw_handle* retained = faulty.inner.retain(faulty.legacy, static_cast<gw_handle*>(handle));
  faulty.faults->Give("a handle", retained);
  return retained;
}

void ReleaseHandle(void* handle) {
  faulty.faults->TakeBack("a handle", handle);
  faulty.inner.release(faulty.legacy, static_cast<gw_handle*>(handle));
}

}  // namespace gangway::test
