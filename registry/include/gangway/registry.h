// Maps pairs of tensor types to conversion functions, and plans the cheapest route between any two.
#ifndef GANGWAY_REGISTRY_H_
#define GANGWAY_REGISTRY_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gangway/any_tensor.h"
#include "gangway/async.h"
#include "gangway/context.h"
#include "gangway/report.h"

namespace gangway {

// What a conversion does with the bytes. A kShare or kCopy conversion stays on its device, unless
// there is no kind of device that both of its types live on.
enum class Cost : uint8_t {
  kShare,     // the result uses the source's memory
  kCopy,      // from a type to itself, this is the copy that makes a tensor compact and aligned
  kTransfer,  // a copy to another device
};

// Where a tensor type lives, and what it needs of memory that it adopts. The planner shares into
// the type only when all of it holds, and otherwise copies first and records what did not.
struct Requirements {
  // These also say where the type lives: pageable on the host, device on GPUs.
  std::vector<MemoryKind> memory_kinds = {MemoryKind::kPageable, MemoryKind::kPinned};
  // Narrows that. A type lives on an added kind of device only if this lists it.
  std::optional<std::vector<Device>> devices;
  std::optional<std::vector<DType>> dtypes;  // by default, any
  size_t alignment = 1;                      // of the first element: a power of two, up to 64
  bool aligned_elements = false;             // each element is aligned to its own size
  bool compact = false;
  bool negative_strides = true;  // whether they are accepted
  bool respects_read_only = true;
};

struct ConversionOptions {
  // Takes the place of a conversion with the same name, or the same types and cost.
  bool replace = false;
  // For a LegacyTensor in the signature: which legacy runtime.
  std::optional<TensorType> from;
  std::optional<TensorType> to;
};

// A conversion, as it was registered.
struct ConversionInfo {
  std::string name;
  std::string from;
  std::string to;
  Cost cost;
};

// A route, as planned for one tensor.
struct Plan {
  struct Step {
    std::string conversion;
    std::string from;
    std::string to;
    Device device;                     // of the step's result
    std::optional<CopyReason> reason;  // set if the step copies
  };

  int copies() const;
  // One line for each step.
  std::string ToString() const;

  std::vector<Step> steps;
};

namespace internal {

class Router;

// What a conversion that has not failed gives: one or the other.
struct Produced {
  template <typename T>
  absl::Status Set(T tensor) {
    ready.emplace(std::move(tensor));
    return absl::OkStatus();
  }
  template <typename T>
  absl::Status Set(absl::StatusOr<T>&& tensor) {
    if (!tensor.ok()) return std::move(tensor).status();
    ready.emplace(*std::move(tensor));
    return absl::OkStatus();
  }
  template <typename T>
  absl::Status Set(Async<T> tensor) {
    if (tensor.IsReady()) return Set(std::move(tensor).Await());
    pending = std::make_unique<Async<AnyTensor>>(
        tensor.Then([](const T& value) { return AnyTensor(value); }));
    return absl::OkStatus();
  }

  std::optional<AnyTensor> ready;
  std::unique_ptr<Async<AnyTensor>> pending;
};

using ConversionFunction =
    std::function<absl::Status(const AnyTensor&, const ConversionContext&, Produced&)>;

// Declared only to deduce a conversion's types from its std::function.
template <typename Result, typename Source>
std::type_identity<std::pair<std::remove_cvref_t<Source>, typename Payload<Result>::type>> TypesOf(
    const std::function<Result(Source, const ConversionContext&)>&);

}  // namespace internal

// Every method is thread-safe, and registering while other threads convert is too.
class Registry {
 public:
  // A host-only registry, with the types dense_host and string_host. A Runtime has a fuller one.
  Registry();
  ~Registry();

  // Needed only for a type whose requirements are not the defaults, before its first conversion.
  template <TensorLike T>
  absl::Status AddType(const Requirements& requirements) {
    return AddType(internal::Trusted(), kTypeOf<T>, typeid(T), requirements);
  }

  // Registers `function(const Source&, const ConversionContext&)`, which returns a Destination, a
  // StatusOr of one or an Async of one. It may be called on any thread, concurrently. An async
  // function must copy its source if it needs it later. A kShare one may return Decline() at once.
  template <typename Function>
  absl::Status Add(std::string_view name, Cost cost, Function function,
                   const ConversionOptions& options = {}) {
    using Types = decltype(internal::TypesOf(std::function(function)))::type;
    using Source = Types::first_type;
    using Destination = Types::second_type;
    using Result = std::decay_t<
        std::invoke_result_t<const Function&, const Source&, const ConversionContext&>>;
    static_assert(TensorLike<Source> && TensorLike<Destination>,
                  "a tensor type needs kTypeName, dtype(), shape() and device()");
    return Add(
        name, cost, options.from.value_or(kTypeOf<Source>), typeid(Source),
        options.to.value_or(kTypeOf<Destination>), typeid(Destination), options.replace,
        [function = std::move(function)](const AnyTensor& tensor, const ConversionContext& context,
                                         internal::Produced& result) {
          const Source* source = tensor.As<Source>();
          if (source == nullptr) return tensor.IsNot(internal::Trusted(), tensor.type());
          return result.Set(Result(function(*source, context)));
        });
  }

  // Runs the cheapest route on this thread, as far as its steps are synchronous. It knows nothing
  // of pending ops: for a tensor that ops write, use Runtime::Convert. The registry must outlive
  // the route's steps, and abandoning the result does not end one that has begun.
  Async<AnyTensor> Convert(const AnyTensor& tensor, TensorType to,
                           const CallOptions& options = {}) const;

  // What Convert would do. To find that out it tries the shares to and from your own types, and
  // makes no copy. So it takes a copy that your function makes for compact and aligned.
  absl::StatusOr<Plan> Explain(const AnyTensor& tensor, TensorType to,
                               const CallOptions& options = {}) const;

  // In order of name.
  std::vector<ConversionInfo> ListConversions() const;
  Report report() const;

  // For the library's own use.
  explicit Registry(internal::Environment environment);
  absl::Status AddType(internal::Trusted key, TensorType type, const std::type_info& cpp_type,
                       const Requirements& requirements);
  internal::Router& router() const { return *router_; }

 private:
  absl::Status Add(std::string_view name, Cost cost, TensorType from,
                   const std::type_info& from_class, TensorType to, const std::type_info& to_class,
                   bool replace, internal::ConversionFunction function);

  const std::unique_ptr<internal::Router> router_;
};

}  // namespace gangway

#endif  // GANGWAY_REGISTRY_H_
