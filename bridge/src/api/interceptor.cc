// The library's side of gangway/intercept_abi.h.
#include "gangway/interceptor.h"

#include <deque>
#include <map>
#include <mutex>

#include "bridge/internal/front_end.h"
#include "bridge/src/dispatch/dispatch.h"
#include "bridge/src/legacy/abi_call.h"

namespace gangway::internal {
namespace {

// Runtime::Adopt, which takes the handle even if it fails.
absl::StatusOr<TensorHandle> TakeHandle(Runtime& runtime, const Plugin& plugin, gw_handle* handle,
                                        const CallOptions& options) {
  absl::StatusOr<TensorHandle> tensor = runtime.Adopt(plugin.type(), handle, options);
  if (!tensor.ok()) plugin.table().release(plugin.legacy(), handle);
  return tensor;
}

}  // namespace
}  // namespace gangway::internal

struct gw_intercepted_op {
  const gangway::internal::Op& op;
};

// Gives one call's native kernel its GPU memory from the framework's allocator.
struct gw_call_memory final : gangway::Allocator {
  struct Block {
    const void* data;
    gw_handle* storage;
    gangway::TensorHandle pin;  // has `storage`, and keeps the bytes even if that is resized
  };

  gw_call_memory(gangway::Runtime& runtime, const gangway::internal::Plugin& plugin,
                 const gw_front_end& front_end, gangway::Ref<gangway::Stream> stream,
                 int64_t stream_number)
      : Allocator({stream->device(), gangway::MemoryKind::kDevice}),
        runtime(runtime),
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
    GW_ASSIGN_OR_RETURN(auto pin, gangway::internal::TakeHandle(runtime, plugin, storage, options));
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

  gangway::Runtime& runtime;
  const gangway::internal::Plugin& plugin;
  const gw_front_end& front_end;
  const gangway::CallOptions options;
  const int64_t stream_number;
  std::mutex mutex;
  std::vector<Block> blocks;
};

namespace gangway {
namespace internal {
namespace {

class Interceptor : public gw_interceptor {
 public:
  Interceptor(Runtime& runtime, std::string_view plugin, std::string (*reword)(std::string_view));

 private:
  static Interceptor& Of(gw_interceptor* self) { return *static_cast<Interceptor*>(self); }

  template <typename Body>
  gw_code Answer(gw_error* error, Body body) const {
    const auto status = Guarded<absl::Status>(body);
    return status.ok() ? GW_OK : Report(status, error);
  }

  [[gnu::cold, gnu::noinline]] gw_code Report(const absl::Status& status, gw_error* error) const {
    const std::string_view text = MessageOf(status);
    error->set(error, (reword_ != nullptr ? reword_(text) : std::string(text)).c_str());
    return status.raw_code();
  }

  absl::Status Bind(const char* name, const gw_intercepted_op** op) {
    GW_RETURN_IF_ERROR(core_.CheckProcess());
    const absl::StatusOr<const Op*> found = core_.ops.Find(name);
    if (!found.ok()) return Annotate(found.status(), "cannot bind ", name);
    const std::lock_guard lock(mutex_);
    *op = &ops_.emplace_back(**found);
    return absl::OkStatus();
  }

  absl::Status Run(gw_interception& given) {
    GW_RETURN_IF_ERROR(core_.CheckProcess());
    if (given.results == nullptr) return FallBack(given);
    const LoadedPlugin* loaded = core_.plugins.Find(type_);
    if (loaded == nullptr) return FailedPrecondition("plugin ", plugin_, " is not loaded");
    const Plugin& plugin = *loaded->plugin;
    return given.device.device_type == kDLCUDA ? CrossOnGpu(given, plugin)
                                               : Cross(given, plugin, on_host_);
  }

  // `results` stays empty if the original ran.
  [[gnu::flatten]] absl::Status Dispatch(gw_interception& given, Call call, Values& results,
                                         bool& fell_back) {
    const auto run_original = [&] {
      fell_back = true;
      return CallAbi([&](gw_error* error) { return given.original(&given, error); });
    };
    const absl::FunctionRef<absl::Status()> original = run_original;
    call.args_given_up = true;
    call.original = &original;
    call.tiny = given.tiny != 0;
    GW_ASSIGN_OR_RETURN(const Chains* chains, Resolve(core_, given.op->op, call));
    const Team::Borrowed threads(front_end->loop);
    return Invocation(core_, call, nullptr, Invocation::Patience::kAny).Run(chains->first, results);
  }

  absl::Status FallBack(gw_interception& given) {
    Values none;
    bool fell_back = false;
    return Dispatch(given, {.options = &on_host_, .lacks_args = true}, none, fell_back);
  }

  [[gnu::noinline]] absl::Status CrossOnGpu(gw_interception& given, const Plugin& plugin) {
    const Device device = Device::Gpu(given.device.device_id);
    int64_t number = 0;
    GW_ASSIGN_OR_RETURN(CallOptions options, OptionsOn(device, &number));
    options.device = device;
    options.allocator =
        MakeRef<gw_call_memory>(runtime_, plugin, *front_end, options.stream, number);
    // All that the call holds is dropped in here too, which gives it back to the framework at once.
    absl::Status crossed;
    const absl::Status entered = options.stream->Run([&] {
      crossed = Cross(given, plugin, options);
      return absl::OkStatus();
    });
    // A stream that is being captured takes the framework's own kernels, and no native one.
    if (absl::IsFailedPrecondition(entered)) return FallBack(given);
    return entered.ok() ? crossed : Annotate(entered, given.op->op.key);
  }

  [[gnu::noinline]] absl::Status Cross(gw_interception& given, const Plugin& plugin,
                                       const CallOptions& options) {
    Values args;
    GW_RETURN_IF_ERROR(ReadArguments(given, plugin, args));
    std::vector<Attr> attrs;
    for (size_t i = 0; i < given.num_args; ++i) {
      if (given.names[i] != nullptr) attrs.push_back({given.names[i], std::move(args[i])});
    }
    args.resize(args.size() - attrs.size());
    Values results;
    bool fell_back = false;
    GW_RETURN_IF_ERROR(Dispatch(given, {args, attrs, &options}, results, fell_back));
    if (fell_back) return absl::OkStatus();
    return Deliver(given, results, static_cast<gw_call_memory*>(options.allocator.get()));
  }

  absl::Status ReadArguments(const gw_interception& given, const Plugin& plugin, Values& args) {
    AbiResults reader(args);
    reader.sink()->set(reader.sink(), given.args, given.num_args);
    const DLDevice* place = given.tensor_devices;
    for (const AbiResults::Tensor& tensor : reader.tensors) {
      GW_ASSIGN_OR_RETURN(const Device device, FromDLDevice(*place++));
      GW_ASSIGN_OR_RETURN(const CallOptions options, OptionsOn(device));
      gw_handle* own = plugin.table().retain(plugin.legacy(), tensor.handle);
      GW_ASSIGN_OR_RETURN(*tensor.slot, TakeHandle(runtime_, plugin, own, options));
    }
    return absl::OkStatus();
  }

  absl::Status Deliver(gw_interception& given, Values& results, gw_call_memory* memory) {
    for (size_t i = 0; i < std::min<size_t>(results.size(), 64); ++i) {
      if ((given.known_results >> i & 1) != 0) results[i] = Value();
    }
    AbiCall abi(nullptr, results, {}, Device::Cpu());
    absl::InlinedVector<AnyTensor, 1> lent;
    const auto lend = [&](const TensorHandle& tensor) -> absl::Status {
      GW_ASSIGN_OR_RETURN(AnyTensor result, runtime_.Get(tensor, type_));
      GW_ASSIGN_OR_RETURN(const CallOptions options, OptionsOn(result.device()));
      GW_ASSIGN_OR_RETURN(void* handle, result.As<LegacyTensor>()->Borrow(options));
      abi.SetHandle(lent.size(), static_cast<gw_handle*>(handle));
      lent.push_back(std::move(result));
      return absl::OkStatus();
    };
    absl::Status status;
    for (const Value& result : results) {
      ForEachTensor(result, [&](const TensorHandle& tensor) {
        if (status.ok()) status = lend(tensor);
      });
    }
    GW_RETURN_IF_ERROR(status);
    return CallAbi([&](gw_error* error) {
      return given.results(&given, abi.args, abi.num_args, memory, error);
    });
  }

  // For a call, or a tensor, on `device`.
  absl::StatusOr<CallOptions> OptionsOn(Device device, int64_t* stream_number = nullptr) {
    if (!device.is_gpu()) return on_host_;
    GW_RETURN_IF_ERROR(core_.host.devices->Check(device));
    void* native = nullptr;
    int64_t number = 0;
    GW_RETURN_IF_ERROR(CallAbi([&](gw_error* error) {
      return front_end->current_stream(device.ordinal(), &native, &number, error);
    }));
    if (stream_number != nullptr) *stream_number = number;
    const std::lock_guard lock(mutex_);
    Ref<Stream>& stream = streams_[{device, native}];
    if (!stream) {
      GW_ASSIGN_OR_RETURN(stream, core_.gpu()->AdoptStream(device, native));
    }
    return CallOptions{.stream = stream, .intercepted = true};
  }

  Runtime& runtime_;
  Core& core_;
  const std::string plugin_;
  const TensorType type_{plugin_};
  std::string (*const reword_)(std::string_view);
  const CallOptions on_host_ = {.intercepted = true};
  std::mutex mutex_;
  std::deque<gw_intercepted_op> ops_;
  // The same one for the same CUstream, so that ops on it need no events between them.
  std::map<std::pair<Device, void*>, Ref<Stream>> streams_;
};

Interceptor::Interceptor(Runtime& runtime, std::string_view plugin,
                         std::string (*reword)(std::string_view))
    : gw_interceptor{},
      runtime_(runtime),
      core_(FrontEnd(runtime).core()),
      plugin_(plugin),
      reword_(reword) {
  destroy = [](gw_interceptor* self) { delete &Of(self); };
  bind = [](gw_interceptor* self, const char* name, const gw_intercepted_op** op, gw_error* error) {
    return Of(self).Answer(error, [&] { return Of(self).Bind(name, op); });
  };
  needs_arguments = [](const gw_intercepted_op* op) {
    return op->op.chains.load(std::memory_order_acquire)->only_falls_back ? 0 : 1;
  };
  run = [](gw_interceptor* self, gw_interception* call, gw_error* error) {
    return Of(self).Answer(error, [&] { return Of(self).Run(*call); });
  };
  run_as_writer = [](gw_interceptor* self, void (*write)(void*), void* context) {
    FrontEnd(Of(self).runtime_).RunAsWriter([&] { write(context); });
  };
  storage_at = [](gw_call_memory* memory, const void* data) {
    const std::lock_guard lock(memory->mutex);
    const auto found = std::ranges::find(memory->blocks, data, &gw_call_memory::Block::data);
    return found != memory->blocks.end() ? found->storage : nullptr;
  };
}

}  // namespace
}  // namespace internal

gw_interceptor* NewInterceptor(Runtime& runtime, std::string_view plugin,
                               std::string (*reword)(std::string_view)) {
  return new internal::Interceptor(runtime, plugin, reword);
}

}  // namespace gangway
