#include "interceptor.h"

#include "absl/cleanup/cleanup.h"
#include "bridge/src/handlers/convert.h"
#include "bridge/src/handlers/fallback.h"
#include "bridge/src/handlers/signature.h"
#include "bridge/src/legacy/copy_on_write.h"
#include "dispatch.h"

namespace gangway::internal {
namespace {

// Takes the handle, even if it fails.
absl::StatusOr<TensorHandle> TakeHandle(Plugin& plugin, gw_handle* handle,
                                        const CallOptions& options) {
  absl::StatusOr<Ref<LegacyValue>> value = LegacyValue::Adopt(plugin, handle, options);
  if (value.ok()) return TensorHandle(LegacyTensor(*std::move(value)));
  plugin.table().release(plugin.legacy(), handle);
  return value.status();
}

}  // namespace
}  // namespace gangway::internal

// Gives one call's native kernel its GPU memory from the framework's allocator.
struct gw_call_memory final : gangway::Allocator {
  struct Block {
    const void* data;
    gw_handle* storage;
    gangway::TensorHandle pin;  // has `storage`, and keeps the bytes even if that is resized
  };

  gw_call_memory(gangway::internal::Plugin& plugin, const gw_front_end& front_end,
                 gangway::Ref<gangway::Stream> stream, int64_t stream_number)
      : Allocator({stream->device(), gangway::MemoryKind::kDevice}),
        plugin(plugin),
        front_end(front_end),
        options{.stream = std::move(stream), .intercepted = true},
        stream_number(stream_number) {}

  absl::StatusOr<void*> Allocate(size_t size, gangway::Stream* stream) override {
    if (size == 0) return nullptr;
    void* data = nullptr;
    gw_handle* storage = nullptr;
    // A conversion may go on from another thread.
    const int64_t* on = stream->entered() ? nullptr : &stream_number;
    GW_RETURN_IF_ERROR(gangway::internal::CallAbi([&](gw_error* error) {
      return front_end.allocate(info().device.ordinal(), on, size, &data, &storage, error);
    }));
    GW_ASSIGN_OR_RETURN(auto pin, gangway::internal::TakeHandle(plugin, storage, options));
    const std::lock_guard lock(mutex);
    blocks.push_back({data, storage, std::move(pin)});
    return data;
  }

  void Deallocate(void* data, size_t /*size*/, gangway::Stream* /*stream*/) override {
    Block freed{};  // dropped after the lock
    const std::lock_guard lock(mutex);
    const auto found = std::ranges::find(blocks, data, &Block::data);
    if (found == blocks.end()) return;
    freed = std::move(*found);
    blocks.erase(found);
  }

  bool stream_ordered() const override { return true; }
  bool foreign() const override { return true; }

  gangway::internal::Plugin& plugin;
  const gw_front_end& front_end;
  const gangway::CallOptions options;
  const int64_t stream_number;
  std::mutex mutex;
  std::vector<Block> blocks;
};

namespace gangway::internal {
namespace {

const Op& OpOf(const gw_intercepted_op* op) { return *reinterpret_cast<const Op*>(op); }

// Stands for a tensor in a signature.
struct ShownTensor {
  static constexpr std::string_view kTypeName = "shown";
  DType dtype() const { return DTypeFromDLPack(shown->dtype).value_or(DType::kOpaque); }
  Dims shape() const { return {shown->shape, static_cast<size_t>(shown->ndim)}; }
  Device device() const { return FromDLDevice(shown->device).value_or(Device::Cpu()); }

  const DLTensor* shown;
};

// Takes the named ones out of `values`.
std::vector<Attr> TakeAttributes(const gw_shown_values& shown, Values& values) {
  std::vector<Attr> attrs;
  for (size_t i = 0; i < shown.size; ++i) {
    if (shown.names[i] != nullptr) attrs.push_back({shown.names[i], std::move(values[i])});
  }
  values.resize(values.size() - attrs.size());
  return attrs;
}

}  // namespace

// One call that the framework's user has made.
class Interceptor::Intercepted final : Original {
 public:
  Intercepted(Interceptor& owner, gw_interception& given)
      : owner_(owner), core_(owner.core_), plugin_(owner.plugin_), given_(given) {}

  absl::Status Issue() {
    GW_RETURN_IF_ERROR(core_.CheckProcess());
    if (given_.device.device_type >= kAddedDeviceTypes) return IssueOnAddedDevice();
    if (given_.results == nullptr) return FallBack(owner_.on_host_);
    return given_.device.device_type == kDLCUDA ? CrossOnGpu() : Cross(owner_.on_host_);
  }

 private:
  absl::Status Run(Values* results) override {
    ran_original_ = true;
    GW_RETURN_IF_ERROR(CallAbi([&](gw_error* error) { return given_.original(&given_, error); }));
    return results != nullptr ? ReadResults(*results) : absl::OkStatus();
  }

  [[gnu::cold]] std::string Signature(const Schema* schema) override {
    gw_shown_values shown{};
    if (!CallAbi([&](gw_error* error) { return given_.show(&given_, &shown, error); }).ok())
      return "arguments that Gangway has no values for";
    Values args;
    AbiResults reader(args);
    reader.sink()->set(reader.sink(), shown.values, shown.size);
    for (size_t i = 0; i < reader.tensors.size(); ++i)
      reader.tensors[i].Fill(ShownTensor{&shown.tensors[i]});
    const std::vector<Attr> attrs = TakeAttributes(shown, args);
    return SignatureOf(schema, args, attrs, [](const TensorHandle& handle) {
      const ShownTensor tensor = *handle.state().Latest()->As<ShownTensor>();
      const Dims strides(tensor.shown->strides,
                         tensor.shown->strides != nullptr ? tensor.shown->ndim : 0);
      return SignatureOf(tensor.dtype(), tensor.shape(), strides, tensor.device());
    });
  }

  [[gnu::noinline]] absl::Status ReadResults(Values& results) {
    gw_shown_values shown{};
    GW_RETURN_IF_ERROR(
        CallAbi([&](gw_error* error) { return given_.show(&given_, &shown, error); }));
    return Read(shown, results);
  }

  absl::Status Read(const gw_shown_values& shown, Values& values) {
    AbiResults reader(values);
    reader.sink()->set(reader.sink(), shown.values, shown.size);
    const DLTensor* described = shown.tensors;
    for (const AbiResults::Tensor& tensor : reader.tensors) {
      GW_ASSIGN_OR_RETURN(const Device device, FromDLDevice(described++->device));
      GW_ASSIGN_OR_RETURN(const CallOptions options, owner_.OptionsOn(device));
      gw_handle* own = plugin_.table().retain(plugin_.legacy(), tensor.handle);
      GW_ASSIGN_OR_RETURN(*tensor.slot, TakeHandle(plugin_, own, options));
    }
    return absl::OkStatus();
  }

  [[gnu::flatten]] absl::Status Dispatch(Call& call, Values& results) {
    call.args_given_up = true;
    call.original = this;
    call.signature_hash = given_.signature_hash | 1;
    call.tiny = given_.tiny != 0;
    call.may_fall_back = owner_.options_.may_fall_back;
    GW_ASSIGN_OR_RETURN(const Chains* chains, Resolve(core_, OpOf(given_.op), call));
    const Team::Borrowed threads(owner_.front_end_.loop);
    return Invocation(core_, call, nullptr, Invocation::Patience::kInTurn)
        .Run(chains->first, results);
  }

  absl::Status FallBack(const CallOptions& options) {
    Values none;
    Call call = {.options = &options, .lacks_args = true};
    return Dispatch(call, none);
  }

  [[gnu::noinline]] absl::Status IssueOnAddedDevice() {
    const Device device =
        Device::Numbered(given_.device.device_type - kAddedDeviceTypes, given_.device.device_id);
    const CallOptions options = {.device = device, .intercepted = true};
    return given_.results == nullptr ? FallBack(options) : Cross(options);
  }

  [[gnu::noinline]] absl::Status CrossOnGpu() {
    const Device device = Device::Gpu(given_.device.device_id);
    int64_t number = 0;
    GW_ASSIGN_OR_RETURN(CallOptions options, owner_.OptionsOn(device, &number));
    options.device = device;
    options.allocator = MakeRef<gw_call_memory>(plugin_, owner_.front_end_, options.stream, number);
    // All that the call holds is dropped in here too, which gives it back to the framework at once.
    absl::Status crossed;
    const absl::Status entered = options.stream->Run([&] {
      crossed = Cross(options);
      return absl::OkStatus();
    });
    // A stream that is being captured takes the framework's own kernels, and no native one.
    if (absl::IsFailedPrecondition(entered)) return FallBack(owner_.on_host_);
    return entered.ok() ? crossed : Annotate(entered, OpOf(given_.op).key);
  }

  [[gnu::noinline]] absl::Status Cross(const CallOptions& options) {
    Values args;
    GW_RETURN_IF_ERROR(Read(given_.args, args));
    const std::vector<Attr> attrs = TakeAttributes(given_.args, args);
    Values results;
    Call call = {args, attrs, &options};
    GW_RETURN_IF_ERROR(Dispatch(call, results));
    if (ran_original_) return absl::OkStatus();
    return Deliver(results, options);
  }

  absl::Status Deliver(Values& results, const CallOptions& call) {
    auto* memory = static_cast<gw_call_memory*>(call.allocator.get());
    for (size_t i = 0; i < std::min<size_t>(results.size(), 64); ++i) {
      if ((given_.known_results >> i & 1) != 0) results[i] = Value();
    }
    AbiCall abi(nullptr, results, {}, Device::Cpu());
    absl::InlinedVector<AnyTensor, 1> lent;
    bool wrappers = true;
    const auto lend = [&](const TensorHandle& tensor) -> absl::Status {
      GW_ASSIGN_OR_RETURN(AnyTensor value, ValueOf(tensor, HandleState::kNow));
      wrappers &= value.type() != plugin_.type();
      Router::Converted result = {std::move(value), false};
      Router::Request request = core_.router().RequestFor(plugin_.type(), {});
      // Its kernel may have made it on the host.
      if (call.device && call.device->is_added()) request.device = call.device;
      request.op = &OpOf(given_.op).counters;
      GW_RETURN_IF_ERROR(ConvertNow(core_, result, request, {}));
      GW_ASSIGN_OR_RETURN(const CallOptions options, owner_.OptionsOn(result.tensor.device()));
      GW_ASSIGN_OR_RETURN(void* handle, AsLegacy(result.tensor)->Borrow(options));
      abi.SetHandle(lent.size(), static_cast<gw_handle*>(handle));
      lent.push_back(std::move(result.tensor));
      return absl::OkStatus();
    };
    absl::Status status;
    for (const Value& result : results) {
      ForEachTensor(result, [&](const TensorHandle& tensor) {
        if (status.ok()) status = lend(tensor);
      });
    }
    if (!status.ok()) return Annotate(status, OpOf(given_.op).key);
    return CallAbi([&](gw_error* error) {
      return given_.results(&given_, abi.args, abi.num_args, memory, wrappers ? 1 : 0, error);
    });
  }

  Interceptor& owner_;
  Core& core_;
  Plugin& plugin_;
  gw_interception& given_;
  bool ran_original_ = false;
};

template <typename Body>
gw_code Interceptor::Answer(gw_error* error, Body body) const {
  const auto status = Guarded<absl::Status>(body);
  return status.ok() ? GW_OK : Report(status, error);
}

[[gnu::cold, gnu::noinline]] gw_code Interceptor::Report(const absl::Status& status,
                                                         gw_error* error) const {
  const std::string_view text = MessageOf(status);
  error->set(error,
             (options_.reword != nullptr ? options_.reword(text) : std::string(text)).c_str());
  return status.raw_code();
}

absl::StatusOr<CallOptions> Interceptor::OptionsOn(Device device, int64_t* stream_number) {
  if (!device.is_gpu()) return on_host_;
  GW_RETURN_IF_ERROR(core_.host.devices->Check(device));
  void* native = nullptr;
  int64_t number = 0;
  GW_RETURN_IF_ERROR(CallAbi([&](gw_error* error) {
    return front_end_.current_stream(device.ordinal(), &native, &number, error);
  }));
  if (stream_number != nullptr) *stream_number = number;
  const std::lock_guard lock(mutex_);
  Ref<Stream>& stream = streams_[{device, native}];
  if (!stream) {
    GW_ASSIGN_OR_RETURN(stream, core_.gpu()->AdoptStream(device, native));
  }
  return CallOptions{.stream = stream, .intercepted = true};
}

absl::StatusOr<std::shared_ptr<Interceptor>> Interceptor::Create(Core& core, Plugin& plugin,
                                                                 Options options) {
  const gw_front_end* front_end = plugin.table().front_end;
  if (front_end == nullptr || front_end->abi_version != GW_INTERCEPT_ABI_VERSION) {
    return FailedPrecondition("plugin ", plugin.type().name(),
                              " is not of this release of Gangway. Build it again.");
  }
  std::shared_ptr<Interceptor> made(new Interceptor(core, plugin, options));
  GW_RETURN_IF_ERROR(CallAbi([&](gw_error* error) {
    return front_end->open(made.get(), &made->state_, &made->key_, error);
  }));
  return made;
}

Interceptor::Interceptor(Core& core, Plugin& plugin, Options options)
    : gw_interceptor{},
      core_(core),
      plugin_(plugin),
      front_end_(*plugin.table().front_end),
      options_(options) {
  bind = [](gw_interceptor* self, const char* name, const gw_intercepted_op** op, gw_error* error) {
    return Of(self).Answer(error, [&] {
      GW_RETURN_IF_ERROR(Of(self).core_.CheckProcess());
      const absl::StatusOr<const Op*> found = Of(self).core_.ops.Find(name);
      if (found.ok()) *op = reinterpret_cast<const gw_intercepted_op*>(*found);
      return Annotate(found.status(), "cannot bind ", name);
    });
  };
  needs_arguments = [](gw_interceptor* self, const gw_intercepted_op* op) {
    const Chains& chains = *OpOf(op).chains.load(std::memory_order_acquire);
    return chains.needs_arguments || Of(self).core_.capture.active() ? 1 : 0;
  };
  run = [](gw_interceptor* self, gw_interception* call, gw_error* error) {
    return Of(self).Answer(error, [&] { return Intercepted(Of(self), *call).Issue(); });
  };
  run_as_writer = [](gw_interceptor* self, void (*write)(void*), void* context) {
    const Core& core = Of(self).core_;
    const WriterScope writer(core.rows.copy_on_write, core.policy.allow_copies, nullptr);
    write(context);
  };
  storage_at = [](gw_call_memory* memory, const void* data) {
    const std::lock_guard lock(memory->mutex);
    const auto found = std::ranges::find(memory->blocks, data, &gw_call_memory::Block::data);
    return found != memory->blocks.end() ? found->storage : nullptr;
  };
}

Interceptor::~Interceptor() {
  if (state_ != nullptr) front_end_.close(state_);
}

Handler::Pointer InParts(const std::shared_ptr<Interceptor>& interceptor,
                         const Handler::Pointer& next) {
  return HandlerOf([interceptor, next](Invocation& invocation, Values& results) {
    if (invocation.call.options->intercepted) return next->Run(invocation, results);
    if (invocation.Defer(/*quick=*/false)) return absl::OkStatus();
    Fallback fallback(invocation, *invocation.call.legacy, invocation.device, GW_CALL_INTERCEPTS);
    if (invocation.device.is_gpu() && !fallback.Place().ok()) return next->Run(invocation, results);
    const absl::Cleanup leave = [&, outer = interceptor->Enter()] { interceptor->Leave(outer); };
    return fallback.Run(results);
  });
}

}  // namespace gangway::internal
