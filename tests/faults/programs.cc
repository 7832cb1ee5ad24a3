#include "tests/faults/programs.h"

#include "absl/cleanup/cleanup.h"
#include "gangway/views.h"
#include "tests/faults/embedder.h"
#include "tests/faults/tables.h"

namespace gangway::test {
namespace {

using Outcome = absl::StatusOr<Floats>;

TensorType DenseType(const Stage& on) {
  return on.device.is_gpu() ? kTypeOf<DenseGpuTensor> : kTypeOf<DenseHostTensor>;
}

// 1, 2, 3, 4 on the stage's device, in memory from the runtime's allocator.
absl::StatusOr<DenseTensor> Fresh(const Stage& on) {
  GW_ASSIGN_OR_RETURN(const AnyTensor copy,
                      on.runtime.Get(Host({4}, {1, 2, 3, 4}), DenseType(on),
                                     {.device = on.device, .copy = CopyPolicy::kAlways}));
  if (on.device.is_gpu()) return *copy.As<DenseGpuTensor>();
  return *copy.As<DenseHostTensor>();
}

TensorHandle Handle(const absl::StatusOr<DenseTensor>& tensor) {
  if (!tensor.ok()) return absl::StatusOr<AnyTensor>(tensor.status());
  if (tensor->device().is_gpu()) return DenseGpuTensor::From(*tensor);
  return DenseHostTensor::From(*tensor);
}

TensorHandle Input(const Stage& on) { return Handle(Fresh(on)); }

TensorHandle Issue(const Stage& on, std::string_view op, absl::Span<const Value> args) {
  return on.runtime.Execute(op, args)[0];
}

TensorHandle Call(const Stage& on, std::string_view op, absl::Span<const Value> args) {
  const absl::StatusOr<Values> results = on.runtime.ExecuteSync(op, args);
  if (!results.ok()) return absl::StatusOr<AnyTensor>(results.status());
  return *results->front().As<TensorHandle>();
}

// The elements of all the tensors. It waits for every one of them, even after an error.
Outcome Elements(const Stage& on, std::initializer_list<TensorHandle> tensors) {
  Floats all;
  absl::Status status;
  for (const TensorHandle& tensor : tensors) {
    const absl::StatusOr<DenseHostTensor> host = on.runtime.Get<DenseHostTensor>(tensor);
    status.Update(host.status());
    if (host.ok()) std::ranges::copy(Ok(host->ToVector<float>()), std::back_inserter(all));
  }
  GW_RETURN_IF_ERROR(status);
  return all;
}

Outcome AfterWrite(const Stage& on, const Results& write, const TensorHandle& written) {
  const absl::Status status = write.Await().status();
  const Outcome now = Elements(on, {written});
  return status.ok() ? now : status;
}

// ---- Conversions ----

Outcome Share(const Stage& on) {
  const TensorHandle lent = on.runtime.Convert(Input(on), on.ops.plugin);
  return Elements(on,
                  {lent, on.runtime.Convert(lent, on.ops.plugin, {.copy = CopyPolicy::kAlways})});
}

Outcome CopyBackwards(const Stage& on) {
  GW_ASSIGN_OR_RETURN(const DenseTensor x, Fresh(on));
  return Elements(on, {Issue(on, on.ops.add, {Handle(x), Handle(Slice(x, 0, 3, 4, -1))})});
}

Outcome Strings(const Stage& on) {
  const TensorHandle same = Issue(on, on.ops.strings, {StringHostTensor::Create({2}, {"1", "25"})});
  GW_ASSIGN_OR_RETURN(const auto back, on.runtime.Get<StringHostTensor>(same));
  return Floats{std::stof(back.strings().at(0)), std::stof(back.strings().at(1))};
}

Outcome OwnType(const Stage& on) {
  std::optional<TensorHandle> own;
  // Gangway reads a tensor's description as it is wrapped, which here is the program's own call.
  try {
    own = FaultyTensor({1, 2}, on.faults);
  } catch (const std::runtime_error& error) {
    return absl::UnknownError(error.what());
  }
  const TensorHandle sum = Issue(on, on.ops.add, {*own, Call(on, "own.Same", {*own})});
  return Elements(on, {on.runtime.Convert(sum, kTypeOf<FaultyTensor>)});
}

Outcome Continuations(const Stage& on) {
  Promise<AnyTensor> promise;
  const Results sum = on.runtime.Execute(on.ops.add, {TensorHandle(promise.async()), Input(on)});
  const auto observe = [&faults = on.faults](const absl::StatusOr<Values>& /*values*/) {
    faults.PassOrThrow("async.OnReady");
  };
  sum.values().OnReady(observe);
  const TensorHandle chained = sum.values().Then([&faults = on.faults](const Values& values) {
    faults.PassOrThrow("async.Then");
    return values.front().As<TensorHandle>()->Read();
  });
  promise.Set(AnyTensor(Host({4}, {1, 1, 1, 1})));
  Outcome result = Elements(on, {chained});
  sum.values().OnReady(observe);
  return result;
}

// ---- Ops ----

template <auto kRun>
Outcome Chain(const Stage& on) {
  const TensorHandle weight = Input(on);
  const TensorHandle twice = kRun(on, on.ops.add, {weight, weight});
  const TensorHandle thrice = kRun(on, on.ops.add, {twice, weight});
  const TensorHandle native = kRun(on, "tf.AddV2", {thrice, weight});
  return Elements(on, {kRun(on, on.ops.add, {native, Input(on)})});
}

Outcome TwoStreams(const Stage& on) {
  const TensorHandle input = Input(on);
  const TensorHandle x = Call(on, "tf.Relu", {input});
  const TensorHandle there =
      on.runtime.Execute(on.ops.add, {x, x}, {}, {.stream = on.other_stream})[0];
  return Elements(on, {Issue(on, "tf.AddV2", {there, x})});
}

Outcome ListOfResults(const Stage& on) {
  const Results halves = on.runtime.Execute(on.ops.split, {Input(on), 2});
  return Elements(on, {halves[1], halves[0]});
}

Outcome OnTheHost(const Stage& on) { return Elements(on, {Issue(on, on.ops.sum, {Input(on)})}); }

Outcome Lazy(const Stage& on) {
  return Elements(on, {Issue(on, on.ops.lazy_negation, {Input(on)})});
}

Outcome Opaque(const Stage& on) {
  const TensorHandle sparse = Issue(on, on.ops.to_sparse, {Input(on)});
  GW_RETURN_IF_ERROR(on.runtime.Execute("aten::neg_", {sparse}).Await().status());
  return Elements(on, {Issue(on, "aten::_values", {sparse})});
}

// ---- Writes ----

Outcome WriteThroughView(const Stage& on) {
  const TensorHandle x = Input(on);
  const TensorHandle view = Issue(on, on.ops.transpose, {x});
  return AfterWrite(on, on.runtime.Execute(on.ops.add_in_place, {view, Input(on)}), x);
}

Outcome WriteBack(const Stage& on) {
  GW_ASSIGN_OR_RETURN(const DenseTensor x, Fresh(on));
  const TensorHandle backwards = Handle(Slice(x, 0, 3, 4, -1));
  return AfterWrite(on, on.runtime.Execute(on.ops.add_in_place, {backwards, Input(on)}), Handle(x));
}

// An immutable runtime's value stays as it was, so `x` has to move.
Outcome WriteWhileLent(const Stage& on) {
  const TensorHandle x = Input(on);
  const TensorHandle lent = on.runtime.Convert(x, on.ops.plugin);
  const TensorHandle before = Issue(on, on.ops.add, {lent, lent});
  GW_RETURN_IF_ERROR(AfterWrite(on, on.runtime.Execute("aten::mul_.Tensor", {x, x}), x).status());
  return Elements(on, {before, x});
}

Outcome Variables(const Stage& on) {
  const Variable variable(DType::kFloat32, on.device);
  const TensorHandle x = Input(on);
  absl::Status assigned = on.runtime.Assign(variable, x).Await().status();
  const TensorHandle first = on.runtime.Read(variable);
  assigned.Update(on.runtime.Assign(variable, Issue(on, on.ops.add, {first, x})).Await().status());
  // An assign that is refused leaves the variable as it was.
  Outcome values = Elements(on, {first, on.runtime.Read(variable)});
  GW_RETURN_IF_ERROR(assigned);
  return values;
}

// ---- The outside ----

// Hides that a tensor is Gangway's own, behind a deleter that is a site.
template <typename Managed>
Managed* Disguise(Faults& faults, Managed* exported) {
  struct Foreign : Managed {
    Managed* exported;
  };
  auto* foreign = new Foreign{*exported, exported};
  faults.Give("a DLPack tensor", foreign);
  foreign->manager_ctx = &faults;
  foreign->deleter = [](Managed* managed) {
    auto& faults = *static_cast<Faults*>(managed->manager_ctx);
    const std::unique_ptr<Foreign> self(static_cast<Foreign*>(managed));
    faults.TakeBack("a DLPack tensor", self.get());
    self->exported->deleter(self->exported);
    faults.PassOrThrow("dlpack.deleter");
  };
  return foreign;
}

Outcome ThroughDLPack(const Stage& on) {
  GW_ASSIGN_OR_RETURN(auto* versioned, on.runtime.ToDLPack(Input(on)));
  GW_ASSIGN_OR_RETURN(const TensorHandle x, on.runtime.FromDLPack(Disguise(on.faults, versioned)));
  GW_ASSIGN_OR_RETURN(auto* old, on.runtime.ToUnversionedDLPack(Issue(on, on.ops.add, {x, x})));
  GW_ASSIGN_OR_RETURN(const TensorHandle y,
                      on.runtime.FromUnversionedDLPack(Disguise(on.faults, old)));
  return Elements(on, {y});
}

Outcome BorrowAndAdopt(const Stage& on) {
  GW_ASSIGN_OR_RETURN(const AnyTensor lent, on.runtime.Get(Input(on), on.ops.plugin));
  GW_ASSIGN_OR_RETURN(void* borrowed, lent.As<LegacyTensor>()->Borrow());
  void* handle = RetainHandle(borrowed);
  absl::Cleanup unless_taken = [&] { ReleaseHandle(handle); };
  GW_ASSIGN_OR_RETURN(const TensorHandle x, on.runtime.Adopt(on.ops.plugin, handle));
  std::move(unless_taken).Cancel();
  // A native write, which the plugin is told of.
  if (!on.ops.lazy_negation.empty())
    GW_RETURN_IF_ERROR(on.runtime.Execute("aten::relu_", {x}).Await().status());
  return Elements(on, {Issue(on, on.ops.add, {x, x})});
}

}  // namespace

const std::vector<Program>& Programs() {
  static const std::vector<Program> programs = {
      {"share", Share, {1, 2, 3, 4, 1, 2, 3, 4}},
      {"copy", CopyBackwards, {5, 5, 5, 5}},
      {"strings", Strings, {1, 25}, &Dialect::strings},
      {"own type", OwnType, {2, 4}},
      {"continuations", Continuations, {2, 3, 4, 5}},
      {"queued chain", Chain<Issue>, {5, 10, 15, 20}},
      {"synchronous chain", Chain<Call>, {5, 10, 15, 20}},
      {"two streams", TwoStreams, {3, 6, 9, 12}},
      {"list of results", ListOfResults, {3, 4, 1, 2}, &Dialect::split},
      {"host placement", OnTheHost, {10}, &Dialect::sum},
      {"lazy value", Lazy, {-1, -2, -3, -4}, &Dialect::lazy_negation},
      {"opaque value", Opaque, {-1, -2, -3, -4}, &Dialect::to_sparse},
      {"write through a view", WriteThroughView, {2, 4, 6, 8}, &Dialect::transpose},
      {"write back", WriteBack, {5, 5, 5, 5}, &Dialect::add_in_place},
      {"write while lent", WriteWhileLent, {2, 4, 6, 8, 1, 4, 9, 16}},
      {"variables", Variables, {1, 2, 3, 4, 2, 4, 6, 8}},
      {"DLPack", ThroughDLPack, {2, 4, 6, 8}},
      {"borrow and adopt", BorrowAndAdopt, {2, 4, 6, 8}},
  };
  return programs;
}

void AddCallbacks(Runtime& runtime, Faults& faults) {
  using Context = const ConversionContext&;
  Ok(runtime.registry().Add(
      "faulty_to_host", Cost::kCopy,
      [&faults](const FaultyTensor& tensor, Context) -> absl::StatusOr<DenseHostTensor> {
        GW_RETURN_IF_ERROR(faults.Pass("conversion.sync"));
        return DenseHostTensor::FromValues<float>(tensor.shape(), tensor.values());
      }));
  Ok(runtime.registry().Add("host_to_faulty", Cost::kCopy,
                            [&faults, pool = MakeThreadPool(1)](const DenseHostTensor& tensor,
                                                                Context) -> Async<FaultyTensor> {
                              GW_RETURN_IF_ERROR(faults.Pass("conversion.async"));
                              Promise<FaultyTensor> promise;
                              Async<FaultyTensor> result = promise.async();
                              pool->Submit([&faults, values = *tensor.ToVector<float>(),
                                            promise = std::move(promise)]() mutable {
                                promise.Set(FaultyTensor(std::move(values), faults));
                              });
                              return result;
                            }));
  Ok(runtime.AddKernel("own.Same", [&faults](KernelCall& call) -> absl::StatusOr<Values> {
    GW_ASSIGN_OR_RETURN(const DenseTensor x, call.Dense(call.args()[0]));
    GW_RETURN_IF_ERROR(faults.Pass("kernel.run"));
    return Values{DenseHostTensor::From(x)};
  }));
}

}  // namespace gangway::test
