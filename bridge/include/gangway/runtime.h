// The bridge itself: runs ops natively where it can and in a legacy runtime where it cannot, on the
// same memory.
#ifndef GANGWAY_RUNTIME_H_
#define GANGWAY_RUNTIME_H_

#include <dlpack/dlpack.h>

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/bound_op.h"
#include "gangway/device_kind.h"
#include "gangway/gpu.h"
#include "gangway/gpu_tensor.h"
#include "gangway/kernel.h"
#include "gangway/legacy_tensor.h"
#include "gangway/registry.h"
#include "gangway/results.h"
#include "gangway/string_tensor.h"
#include "gangway/variable.h"
#include "gangway/work_queue.h"

namespace gangway {

namespace internal {
struct Core;
}

class FrontEnd;

// What a runtime may do. Whatever is forbidden fails, and names what it would have taken.
struct Policy {
  // The ops that may fall back: all of them by default, and none if the set is empty.
  std::optional<std::set<std::string, std::less<>>> fallback_ops;
  bool allow_copies = true;
  bool allow_host_syncs = true;
  // Whether a device's op whose plugin has no kernel for it may run on the host.
  bool allow_host_placement = true;
};

struct RuntimeOptions {
  Policy policy;
  // Without it, the runtime has only the host.
  Ref<Gpu> gpu;
  // Each replaces the default for its device.
  std::vector<Ref<Stream>> streams;
  std::vector<Ref<Allocator>> allocators;
  // By default, a pool with a thread per core, which starts none until an op needs one.
  // ExecuteSync and Get never use that. A queue given here is offered parts of their large copies
  // and built-in kernels, and they do whatever it has not begun.
  std::shared_ptr<WorkQueue> work_queue;
  // Gangway's own float32 add, multiply and relu, under their TensorFlow and ATen names.
  bool builtin_kernels = true;
  // Back-pressure: a call that issues an op beyond this many unfinished ones waits for some to
  // finish. Ops that depend on an unset promise do not count. Workers, kernels and continuations
  // never wait. At least 1.
  size_t max_pending_ops = 4096;
  // Asked every 20 ms by a thread that back-pressure or `exit` holds. True lets it go on, and an op
  // that it was issuing is issued.
  std::function<bool()> interrupted;
  // Unless empty, the file that gets a timeline for Perfetto. It is up to date after Synchronize
  // and after the destructor.
  std::string trace_path;
  // Back-pressure also starts beyond this many bytes of unfinished ops' inputs, which include the
  // results that they have yet to read. One op is always let through. At least 1.
  size_t max_pending_bytes = size_t{1} << 30;
  // Given the error of each write or stateful op that has failed with nobody told: when the runtime
  // ends or the process exits, or once over a thousand wait. By default they go to stderr.
  std::function<void(const absl::Status&)> on_error;
  // Given each warning of a framework's kernel, on the thread that runs it. By default the
  // framework prints its own.
  std::function<void(std::string_view)> on_warning;
  // Runs the legacy op beside each native call, puts what differs in Report::mismatches, and goes
  // on with the legacy result. The report counts such a call as native.
  bool verify = false;
  // Each replaces the default for its dtype, here and in Replay.
  std::map<DType, Tolerance> tolerances;
  // Ops that pass over their native kernels: names, or patterns such as "aten::add*".
  // GANGWAY_FORCE_FALLBACK adds more, with commas between.
  std::vector<std::string> force_fallback;
};

struct PluginOptions {
  // Your framework context, such as a TFE_Context. It must outlive the runtime, and every tensor
  // that has been in it.
  void* context = nullptr;
  std::map<std::string, std::string> settings;  // each plugin documents its own
};

// Bounds a capture.
struct CaptureOptions {
  size_t calls_per_signature = 2;
  size_t signatures_per_op = 64;
};

// The plugins that Runtime::LoadPlugin finds by name, each with its library's path. Loads none.
std::map<std::string, std::string> ListPlugins();

// How an op can run.
struct OpInfo {
  std::string name;
  bool native_on_host = false;
  bool native_on_gpu = false;
  std::string plugin;                        // that owns its prefix, if one is loaded
  absl::Status fallback;                     // why it cannot fall back, if it cannot
  std::vector<std::string> native_on_added;  // kinds of device
};

// Every method is thread-safe. Results are those of running ops one at a time, in issue order.
class Runtime {
 public:
  using Location = std::source_location;

  // The process's exit first lets its runnable ops finish.
  static absl::StatusOr<std::unique_ptr<Runtime>> Create(RuntimeOptions options = {});
  // Finishes the writes and stateful ops that can run, and the ops that they need. Cancels the
  // others that have not started, and waits for the rest. If a plugin uses your context, it also
  // waits for that plugin's memory to be given back. Tensors may outlive it.
  // Inside one of its own kernels it cannot wait for that op, so the rest happens when the op ends.
  ~Runtime();

  // In a forked child, the parent's runtime fails every call and has an empty report, and its
  // destructor does nothing. This makes it usable on the host, unless an op was pending at the
  // fork. Call it only if no other thread was using the runtime then, and before any does.
  absl::Status ResumeAfterFork();

  // ---- Setting up ----

  // Loads "tensorflow", "torch", "reference", another plugin in a folder of GANGWAY_PLUGIN_PATH,
  // or the library at a path. That adds a tensor type, its conversions, and its ops.
  absl::Status LoadPlugin(std::string_view name, const PluginOptions& options = {});
  Registry& registry();
  // Adds a kind of device, and gives the first of them. Its tensors are of the type dense_device.
  // An op that has no kernel for it runs on the host.
  absl::StatusOr<Device> AddDevice(DeviceKind kind);
  // The host, the GPUs, and then those that have been added.
  std::vector<Device> ListDevices() const;
  // Registers a kernel under the legacy name of the op that it replaces. A name that has a plugin's
  // prefix and is not one of its ops is an error: here, or when that plugin is loaded.
  absl::Status AddKernel(std::string_view op, Kernel kernel, const KernelOptions& options = {});
  // Adds the devices, kernels, types and conversions of a library: see gangway/kernel_abi.h. Gives
  // the names of its ops.
  absl::StatusOr<std::vector<std::string>> LoadKernels(const std::string& path);

  // Takes "gpu:0", "cuda:0", "cpu", "npu:0" and "npu", or a loaded plugin's own name for a device
  // in its long or short form. A plugin's "GPU:0" need not be gpu:0.
  absl::StatusOr<Device> FindDevice(std::string_view name) const;

  // ---- Ops ----

  // Looks an op up once, for many calls with these attributes and options. Fails if no kernel or
  // plugin has it.
  absl::StatusOr<BoundOp> Bind(std::string_view op, absl::Span<const Attr> attrs = {},
                               const CallOptions& options = {});

  // Issues an op, and never waits for an input. A cheap op with ready inputs runs here and now.
  // It may wait for room: see RuntimeOptions::max_pending_ops.
  //
  // It orders the op with all that goes through Gangway, and with nothing else. So wait for the op
  // before your own code writes its arguments, reads those that it writes, or changes the state
  // that it draws on, such as a framework's seed, variables or settings. And do not write memory
  // while an immutable runtime holds a value that is made of it.
  Results Execute(std::string_view op, absl::Span<const Value> args,
                  absl::Span<const Attr> attrs = {}, const CallOptions& options = {},
                  Location location = Location::current());
  // Runs an op on this thread, after any earlier op that it depends on. It needs no work queue. GPU
  // work is queued when it returns, not finished.
  absl::StatusOr<Values> ExecuteSync(std::string_view op, absl::Span<const Value> args,
                                     absl::Span<const Attr> attrs = {},
                                     const CallOptions& options = {},
                                     Location location = Location::current());
  // Arguments in braces are given up. If one is the last handle to its tensor, as `std::move(x)`
  // can be, then the op may reuse its memory.
  Results Execute(std::string_view op, std::initializer_list<Value>&& args,
                  absl::Span<const Attr> attrs = {}, const CallOptions& options = {},
                  Location location = Location::current());
  absl::StatusOr<Values> ExecuteSync(std::string_view op, std::initializer_list<Value>&& args,
                                     absl::Span<const Attr> attrs = {},
                                     const CallOptions& options = {},
                                     Location location = Location::current());

  // ---- Conversions, in order with the ops ----

  // A shared result is an alias: a later write to either shows in both. The exception is an
  // immutable runtime such as TensorFlow, whose values never change and come back read-only.
  TensorHandle Convert(const TensorHandle& tensor, TensorType to, const CallOptions& options = {},
                       Location location = Location::current());
  // Convert, on this thread. A handle remembers what it has shared, so sharing it again is cheap.
  absl::StatusOr<AnyTensor> Get(const TensorHandle& tensor, TensorType to,
                                const CallOptions& options = {});
  absl::StatusOr<AnyTensor> Get(const DenseHostTensor& tensor, TensorType to,
                                const CallOptions& options = {});
  template <TensorLike T>
  absl::StatusOr<T> Get(const TensorHandle& tensor, const CallOptions& options = {}) {
    static_assert(!T::kTypeName.empty(), "say which legacy runtime: Get(tensor, \"tensorflow\")");
    return internal::Unboxed<T>(Get(tensor, kTypeOf<T>, options));
  }

  // ---- Tensors from and to the outside ----

  // Makes a tensor of a plugin's own C handle, such as a TFE_TensorHandle, and takes that handle
  // unless it fails. Gangway's work on it comes after what the framework has queued by then. Of
  // `options`, only `stream`, `intercepted` and `eager` count.
  absl::StatusOr<TensorHandle> Adopt(TensorType plugin, void* handle,
                                     const CallOptions& options = {});
  // Shares a DLPack tensor, and takes it: its deleter runs once, even on failure. A GPU tensor must
  // be ready on the stream of `options`, or else on the runtime's. It is copied only if `options`
  // names another device, or CopyPolicy::kAlways and it is not flagged as a copy already.
  absl::StatusOr<TensorHandle> FromDLPack(DLManagedTensorVersioned* tensor,
                                          const CallOptions& options = {});
  // Waits for the tensor and shares it. The caller must call the deleter. A GPU tensor is ready on
  // the stream of `options`, or else on the runtime's. Gangway's later work on it follows that of
  // the stream of `options`, or without one that of the whole device. After the deleter, the memory
  // is reused only once the whole device has finished with it.
  absl::StatusOr<DLManagedTensorVersioned*> ToDLPack(const TensorHandle& tensor,
                                                     const CallOptions& options = {});
  // The same for DLPack before 1.0, which cannot say whether memory may be written. So an import is
  // read-only, and a read-only tensor is exported as a copy. So is one that its usual consumers
  // crash on: with a negative stride, misaligned elements, or compact and off a 64-byte boundary.
  absl::StatusOr<TensorHandle> FromUnversionedDLPack(DLManagedTensor* tensor,
                                                     const CallOptions& options = {});
  absl::StatusOr<DLManagedTensor*> ToUnversionedDLPack(const TensorHandle& tensor,
                                                       const CallOptions& options = {});

  // ---- Variables ----

  // The variable's value at this point, read-only. Later assigns do not change it.
  TensorHandle Read(const Variable& variable, Location location = Location::current());
  // Adopts the value's buffer if `value` is its last reference, so move it in. Else copies it: into
  // the variable's own buffer if nobody shares that and it is large enough, or into a new one.
  Results Assign(const Variable& variable, TensorHandle value, const CallOptions& options = {},
                 Location location = Location::current());

  // ---- Observing ----

  // Waits for every op issued so far, for the runtime's own streams, and for the memory that was
  // waiting on them to be given back. Fails if a write or a stateful op has, and nobody has been
  // given that error yet. It also fails if a device has, if the trace could not be written, or
  // inside one of the ops that it would wait for.
  absl::Status Synchronize();
  // The stream that ops use on a device unless they are given another.
  absl::StatusOr<Ref<Stream>> stream(Device device);
  // Every op that has a native kernel or that a loaded plugin lists, in order of name. It looks
  // each one up in its plugin, which is slow.
  std::vector<OpInfo> ListOps() const;
  Report report() const;
  // Returns the report, and starts a new one.
  Report ResetReport();

  // Saves some calls of each op from now on, with their legacy results, for gangway/replay.h. The
  // folder must be new, empty, or a capture, which this adds to. Both wait for the ops issued so
  // far.
  absl::Status StartCapture(const std::string& folder, const CaptureOptions& options = {});
  // The folder shows the new calls only after this, or the destructor. Fails if any could not be
  // written.
  absl::Status FinishCapture();

 private:
  friend class FrontEnd;

  explicit Runtime(std::unique_ptr<internal::Core> core);

  std::unique_ptr<internal::Core> core_;
};

}  // namespace gangway

#endif  // GANGWAY_RUNTIME_H_
