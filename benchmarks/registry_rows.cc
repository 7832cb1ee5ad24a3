// Shows that a conversion's cost does not depend on how much else is registered.
#include <memory>

#include "absl/strings/str_cat.h"
#include "rows.h"

namespace gangway::bench {
namespace {

struct Wrapper {
  static constexpr std::string_view kTypeName = "wrapper";

  DType dtype() const { return dense.dtype(); }
  Dims shape() const { return dense.shape(); }
  Device device() const { return Device::Cpu(); }

  DenseHostTensor dense;
};

// Converts to the last of `count` types, each of which converts to and from dense_host.
std::function<void()> ConvertAmong(int count) {
  const auto registry = std::make_shared<Registry>();
  for (int i = 1; i <= count; ++i) {
    const std::string name = i < count ? absl::StrCat("type_", i) : "wrapper";
    Must(registry->Add(
        "to_" + name, Cost::kShare,
        [](const DenseHostTensor& dense, const ConversionContext&) { return Wrapper{dense}; },
        {.to = TensorType(name)}));
    Must(registry->Add(
        "from_" + name, Cost::kShare,
        [](const Wrapper& wrapper, const ConversionContext&) { return wrapper.dense; },
        {.from = TensorType(name)}));
  }
  return [registry, tensor = AnyTensor(Small(1))] {
    const AnyTensor wrapped = Must(registry->Convert(tensor, kTypeOf<Wrapper>).Await());
    Expect(First(wrapped.As<Wrapper>()->dense) == 1, "a wrong value");
  };
}

}  // namespace

std::vector<Row> RegistryRows() {
  return {{"registry_1000", "with 10 types",
           [] { return Contest{ConvertAmong(1000), ConvertAmong(10)}; }}};
}

}  // namespace gangway::bench
