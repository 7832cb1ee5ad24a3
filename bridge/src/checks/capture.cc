#include "capture.h"

#include <map>

#include "bridge/src/handlers/signature.h"
#include "capture_folder.h"
#include "placement.h"
#include "random_state.h"

namespace gangway::internal {

// Saves one call: its arguments before it runs, and its effects afterwards.
class Capture::Recorder {
 public:
  Recorder(Invocation& invocation, CaptureFolder& folder, std::string signature)
      : invocation_(invocation),
        call_(invocation.call),
        folder_(folder),
        observer_(invocation.services, *call_.options),
        random_(invocation),
        saved_{std::string(call_.name), std::move(signature), !invocation.device.is_host()} {}

  // Whether a replay could make the call. It has no framework, so only dense tensors will do.
  static bool CanSave(const Invocation& invocation) {
    BoundArguments bound;
    return !invocation.ViewsALazyTensor() &&
           bound.Bind(invocation.call.schema, invocation.call.args, invocation.call.attrs).ok() &&
           std::ranges::all_of(invocation.operands,
                               [](const Operand& each) { return IsDense(each.tensor.dtype()); });
  }

  absl::Status SaveArguments() {
    GW_ASSIGN_OR_RETURN(const auto tensors, SaveTensors());
    BoundArguments bound;
    GW_RETURN_IF_ERROR(bound.Bind(call_.schema, call_.args, call_.attrs));
    for (size_t i = 0; i < bound.args.size(); ++i) {
      saved_.arguments.push_back({call_.schema != nullptr ? call_.schema->parameters()[i].name : "",
                                  /*named=*/false, call_.Writes(i) && i < call_.args.size(),
                                  bound.args[i]});
    }
    for (const Attr& attr : bound.attrs)
      saved_.arguments.push_back({attr.name, /*named=*/true, /*written=*/false, attr.value});
    for (CapturedCall::Argument& argument : saved_.arguments) {
      const auto* given = std::ranges::find(call_.attrs, argument.name, &Attr::name);
      if (given != call_.attrs.end())
        argument.written = call_.Writes(call_.args.size() + (given - call_.attrs.begin()));
      ForEachTensor(argument.value, [&](TensorHandle& each) { each = tensors.at(&each.state()); });
    }
    GW_ASSIGN_OR_RETURN(seeds_, random_.Get());
    return absl::OkStatus();
  }

  absl::StatusOr<CapturedCall> SaveEffects(const Values& results, uint64_t ns) && {
    GW_ASSIGN_OR_RETURN(const RandomState::States seeds, random_.Get());
    saved_.ns = ns;
    saved_.strictness = {
        .values = !call_.Is(GW_OP_UNINITIALISED) && RandomState::IsKnown(call_) && seeds == seeds_,
        .aliasing = call_.legacy == nullptr || !call_.legacy->plugin().immutable()};
    GW_ASSIGN_OR_RETURN(Outcome outcome, observer_.Observe(call_, results));
    for (Observation& seen : outcome) {
      if (seen.role == Observation::Role::kOnlyRead) continue;
      CapturedCall::Effect& effect = saved_.effects.emplace_back(std::move(seen));
      if (!effect.seen.tensor) continue;
      GW_ASSIGN_OR_RETURN(DenseHostTensor tensor,
                          Presentable(*std::exchange(effect.seen.tensor, {})));
      GW_ASSIGN_OR_RETURN(effect.tensor, folder_.Save(tensor));
    }
    return std::move(saved_);
  }

 private:
  // Uninitialised memory may hold anything of the process's.
  absl::StatusOr<DenseHostTensor> Presentable(DenseHostTensor tensor) const {
    if (!call_.Is(GW_OP_UNINITIALISED)) return tensor;
    const std::string zeros(tensor.size_bytes(), '\0');
    return DenseHostTensor::FromBytes(tensor.dtype(), tensor.shape(), zeros.data(), zeros.size());
  }

  absl::StatusOr<std::map<const HandleState*, TensorHandle>> SaveTensors() {
    std::vector<DenseTensor> dense;
    for (const Operand& operand : invocation_.operands) {
      GW_ASSIGN_OR_RETURN(DenseTensor each, observer_.Dense(operand.tensor));
      dense.push_back(std::move(each));
    }
    const Placement placement(dense);
    saved_.storage_sizes.assign(placement.storage_sizes.begin(), placement.storage_sizes.end());
    std::map<const HandleState*, TensorHandle> tensors;
    for (size_t i = 0; const Operand& operand : invocation_.operands) {
      GW_ASSIGN_OR_RETURN(const DenseHostTensor host, observer_.OnHost(operand.tensor));
      GW_ASSIGN_OR_RETURN(SavedTensor file, folder_.Save(host));
      tensors[operand.handle] =
          SavedArgument{std::move(file),
                        {dense[i].strides().begin(), dense[i].strides().end()},
                        placement.places[i].storage,
                        placement.places[i].offset};
      ++i;
    }
    return tensors;
  }

  Invocation& invocation_;
  const Call& call_;
  CaptureFolder& folder_;
  Observer observer_;
  const RandomState random_;
  RandomState::States seeds_;
  CapturedCall saved_;
};

class Capture::Session {
 public:
  Session(std::unique_ptr<CaptureFolder> folder, const CaptureOptions& options)
      : folder_(std::move(folder)), options_(options) {
    for (const CapturedCall& call : folder_->calls) ++taken_[call.op][call.signature];
  }

  CaptureFolder& folder() const { return *folder_; }

  // Takes a place for a call, if there is room. Give it back with Add.
  bool Reserve(std::string_view op, const std::string& signature) {
    const std::lock_guard lock(mutex_);
    std::map<std::string, size_t>& signatures = taken_[std::string(op)];
    if (!error_.ok() ||
        (!signatures.contains(signature) && signatures.size() >= options_.signatures_per_op) ||
        signatures[signature] >= options_.calls_per_signature) {
      return false;
    }
    ++signatures[signature];
    return true;
  }
  // For a call that has failed.
  void Release(std::string_view op, const std::string& signature) {
    const std::lock_guard lock(mutex_);
    std::map<std::string, size_t>& signatures = taken_[std::string(op)];
    if (--signatures[signature] == 0) signatures.erase(signature);
  }
  void Add(std::string_view op, absl::StatusOr<CapturedCall> call) {
    const std::lock_guard lock(mutex_);
    error_.Update(Annotate(call.status(), "cannot capture ", op));
    if (call.ok()) folder_->calls.push_back(*std::move(call));
  }

  // What was saved before an error is kept.
  absl::Status Finish() {
    const std::lock_guard lock(mutex_);
    error_.Update(folder_->Commit());
    return error_;
  }

 private:
  const std::unique_ptr<CaptureFolder> folder_;
  const CaptureOptions options_;
  std::mutex mutex_;
  std::map<std::string, std::map<std::string, size_t>> taken_;
  absl::Status error_;
};

class Capture::SavingHandler final : public Handler {
 public:
  SavingHandler(Capture& capture, Pointer checked, Pointer next)
      : capture_(capture), checked_(std::move(checked)), next_(std::move(next)) {}

  absl::Status Run(Invocation& invocation, Values& results) const override {
    if (!capture_.active() || invocation.call.lacks_args) return next_->Run(invocation, results);
    if (invocation.Defer(/*quick=*/false)) return absl::OkStatus();
    const std::shared_ptr<Session> session = [&] {
      const std::lock_guard lock(capture_.mutex_);
      return capture_.session_;
    }();
    const std::string_view op = invocation.call.name;
    const std::string signature = SignatureOf(invocation);
    if (!session || !Recorder::CanSave(invocation) || !session->Reserve(op, signature))
      return next_->Run(invocation, results);

    Recorder recorder(invocation, session->folder(), signature);
    if (auto saved = Guarded<absl::Status>([&] { return recorder.SaveArguments(); }); !saved.ok()) {
      session->Add(op, std::move(saved));
      return next_->Run(invocation, results);
    }
    Call inner = invocation.call;
    inner.wants_results = true;
    absl::Status status = invocation.RunInstead(std::move(inner), *checked_, results);
    if (invocation.fell_back) invocation.own_ns = invocation.legacy_ns;
    if (!status.ok()) {
      session->Release(op, signature);
      return status;
    }
    session->Add(op, Guarded<absl::StatusOr<CapturedCall>>([&] {
                   return std::move(recorder).SaveEffects(results, invocation.legacy_ns);
                 }));
    return status;
  }

 private:
  Capture& capture_;
  const Pointer checked_;
  const Pointer next_;
};

[[gnu::cold]] absl::Status Capture::Start(const std::string& folder,
                                          const CaptureOptions& options) {
  if (options.calls_per_signature == 0 || options.signatures_per_op == 0)
    return InvalidArgument(
        "a capture's calls_per_signature and signatures_per_op must be at least 1");
  const std::lock_guard lock(mutex_);
  if (session_) return FailedPrecondition("this runtime is capturing already");
  GW_ASSIGN_OR_RETURN(auto opened, CaptureFolder::OpenToAdd(folder));
  session_ = std::make_shared<Session>(std::move(opened), options);
  active_ = true;
  return absl::OkStatus();
}

[[gnu::cold]] absl::Status Capture::Finish() {
  const std::lock_guard lock(mutex_);
  if (!session_) return FailedPrecondition("this runtime is not capturing");
  active_ = false;
  return std::exchange(session_, nullptr)->Finish();
}

Handler::Pointer Capture::Saving(Handler::Pointer checked, Handler::Pointer next) {
  return std::make_unique<SavingHandler>(*this, std::move(checked), std::move(next));
}

}  // namespace gangway::internal
