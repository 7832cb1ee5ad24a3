// A kernel that is written against gangway/kernel_abi.h.
#include <deque>

#include "c_library.h"

namespace gangway::internal {
namespace {

class CallInC final : gw_kernel_call {
 public:
  CallInC(Core& core, KernelCall& call) : gw_kernel_call(Table()), core_(core), call_(call) {
    const auto add = [&](const Value& value, const char* name) {
      operands_.push_back(owned_.Add(value));
      operands_.back().name = name;
    };
    // The names are a schema's, and so end with a NUL.
    for (size_t i = 0; i < call.args().size(); ++i)
      add(call.args()[i],
          call.name(i).empty() ? nullptr : call.name(i).data());  // NOLINT(*-data-usage)
    for (const Attr& attr : call.attrs()) add(attr.value, attr.name.c_str());
    args = operands_.data();
    num_args = operands_.size();
    device = ToDLDevice(call.context().device());
  }

  absl::StatusOr<Values> Run(const gw_kernel& kernel) {
    const gw_code code = kernel.run(this, kernel.context);
    if (code == GW_OK) return std::move(results_);
    if (code == error_.raw_code()) return error_;
    if (code == GW_UNIMPLEMENTED) return Decline();
    return absl::UnknownError(Cat("its kernel returned the code ", code, " with no message"));
  }

 private:
  // Runs `body(CallInC&)`, unless one of the pointers that it needs is null.
  template <typename Body>
  static gw_code Answer(gw_kernel_call* self, std::initializer_list<const void*> required,
                        Body body) {
    auto& call = *static_cast<CallInC*>(self);
    const absl::Status status = std::ranges::count(required, nullptr) != 0
                                    ? InvalidArgument("its kernel gave Gangway a null pointer")
                                    : Guarded<absl::Status>([&] { return body(call); });
    if (!status.ok()) call.error_ = status;
    return status.raw_code();
  }

  static gw_kernel_call Table();

  static absl::StatusOr<Value> Argument(const gw_operand& operand) {
    if (operand.kind != GW_OPERAND_TENSOR) return Decline("an argument is no tensor");
    return FromOperand(operand);
  }

  absl::Status Peek(const gw_operand& operand, DLTensor& description) {
    GW_ASSIGN_OR_RETURN(const Value value, Argument(operand));
    GW_ASSIGN_OR_RETURN(AnyTensor tensor, call_.Peek(value));
    description = {.device = ToDLDevice(tensor.device()),
                   .ndim = static_cast<int32_t>(tensor.shape().size()),
                   .dtype = ToDLPack(tensor.dtype()).value_or(DLDataType{}),
                   .shape = const_cast<int64_t*>(tensor.shape().data())};
    kept_.push_back(std::move(tensor));
    return absl::OkStatus();
  }

  // A kernel in C has no way to take a tensor that has no dense form.
  absl::StatusOr<Value> DenseArgument(const gw_operand& operand) const {
    GW_ASSIGN_OR_RETURN(Value value, Argument(operand));
    GW_ASSIGN_OR_RETURN(const AnyTensor tensor, call_.Peek(value));
    if (!IsDense(tensor.dtype())) return Decline("a tensor has no dense form");
    return value;
  }

  DLTensor Keep(DenseTensor tensor, Access access) {
    const DenseTensor& kept = dense_.emplace_back(std::move(tensor));
    uses_.push_back({kept.buffer().get(), access});
    return DescribeForCaller(kept, call_.context().device());
  }

  absl::Status Dense(const gw_operand& operand, DLTensor& dense) {
    GW_ASSIGN_OR_RETURN(const Value value, DenseArgument(operand));
    GW_ASSIGN_OR_RETURN(DenseTensor tensor, call_.Dense(value));
    dense = Keep(std::move(tensor), call_.Writes(value) ? Access::kWrite : Access::kRead);
    return absl::OkStatus();
  }

  absl::Status Object(const gw_operand& operand, const char* type, void*& object) {
    GW_ASSIGN_OR_RETURN(const Value value, DenseArgument(operand));
    GW_ASSIGN_OR_RETURN(AnyTensor tensor, call_.Convert(value, type));
    GW_ASSIGN_OR_RETURN(object, ObjectOf(tensor));
    kept_.push_back(std::move(tensor));
    return absl::OkStatus();
  }

  absl::Status AddOutput(const DLTensor& wanted, DLTensor& dense) {
    GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(wanted.dtype));
    GW_ASSIGN_OR_RETURN(const Layout layout, LayoutOf(wanted));
    GW_ASSIGN_OR_RETURN(const DenseTensor output,
                        call_.Output(num_tensors_, dtype, layout.shape()));
    dense = Keep(output, Access::kWrite);
    return Add(OnDevice(output, call_.context().device()));
  }

  absl::Status AddView(const gw_operand& base, const DLTensor& view) {
    GW_ASSIGN_OR_RETURN(const Value value, DenseArgument(base));
    GW_ASSIGN_OR_RETURN(const DenseTensor whole, call_.Dense(value));
    DLTensor placed = view;
    placed.device = device;
    GW_ASSIGN_OR_RETURN(DenseTensor part, ViewIn(whole.buffer(), placed));
    return Add(OnDevice(std::move(part), call_.context().device()));
  }

  template <typename T>
  absl::Status Add(absl::StatusOr<T> result) {
    GW_RETURN_IF_ERROR(result.status());
    ForEachTensor(results_.emplace_back(*std::move(result)),
                  [&](TensorHandle& /*each*/) { ++num_tensors_; });
    return absl::OkStatus();
  }

  absl::Status Group(size_t count) {
    if (count > results_.size())
      return InvalidArgument("its kernel grouped ", count, " of ", results_.size(), " results");
    Value::List list(results_.end() - count, results_.end());
    results_.resize(results_.size() - count);
    results_.emplace_back(std::move(list));
    return absl::OkStatus();
  }

  absl::Status Submit(gw_code (*enqueue)(void*, void*), void* context) {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, call_.context().stream());
    const auto run = [&] {
      const gw_code code = enqueue(context, stream->native());
      if (code == GW_OK) return absl::OkStatus();
      return code == error_.raw_code() ? error_
                                       : absl::UnknownError("its kernel could not queue its work");
    };
    return stream->Submit(uses_, run).status();
  }

  Core& core_;
  KernelCall& call_;
  Operands owned_;
  absl::InlinedVector<gw_operand, 8> operands_;
  absl::InlinedVector<AnyTensor, 4> kept_;
  std::deque<DenseTensor> dense_;
  absl::InlinedVector<BufferUse, 4> uses_;
  Values results_;
  size_t num_tensors_ = 0;
  absl::Status error_;
};

gw_kernel_call CallInC::Table() {
  using Self = gw_kernel_call*;
  using Operand = const gw_operand*;
  // clang-format off
  return {
      .peek = [](Self self, Operand tensor, DLTensor* description) {
        return Answer(self, {tensor, description},
                      [&](CallInC& call) { return call.Peek(*tensor, *description); });
      },
      .dense = [](Self self, Operand tensor, DLTensor* dense) {
        return Answer(self, {tensor, dense},
                      [&](CallInC& call) { return call.Dense(*tensor, *dense); });
      },
      .object = [](Self self, Operand tensor, const char* type, void** object) {
        return Answer(self, {tensor, type, static_cast<void*>(object)},
                      [&](CallInC& call) { return call.Object(*tensor, type, *object); });
      },
      .add_output = [](Self self, DLDataType dtype, int32_t rank, const int64_t* shape,
                       DLTensor* dense) {
        const DLTensor wanted = {.ndim = rank, .dtype = dtype, .shape = const_cast<int64_t*>(shape)};
        return Answer(self, {dense}, [&](CallInC& call) { return call.AddOutput(wanted, *dense); });
      },
      .add_value = [](Self self, Operand value) {
        return Answer(self, {value}, [&](CallInC& call) { return call.Add(FromOperand(*value)); });
      },
      .add_view = [](Self self, Operand base, const DLTensor* view) {
        return Answer(self, {base, view}, [&](CallInC& call) { return call.AddView(*base, *view); });
      },
      .add_object = [](Self self, const char* type, void* object, const DLTensor* description) {
        return Answer(self, {type, description}, [&](CallInC& call) {
          return call.Add(TensorOfObject(call.core_, type, object, *description));
        });
      },
      .group = [](Self self, size_t count) {
        return Answer(self, {}, [&](CallInC& call) { return call.Group(count); });
      },
      .submit = [](Self self, gw_code (*enqueue)(void*, void*), void* context) {
        return Answer(self, {reinterpret_cast<void*>(enqueue)},
                      [&](CallInC& call) { return call.Submit(enqueue, context); });
      },
      .decline = [](Self self, const char* reason) {
        return Answer(self, {}, [&](CallInC&) { return Decline(reason != nullptr ? reason : ""); });
      },
      .fail = [](Self self, gw_code code, const char* message) {
        if (code == GW_OK) code = GW_UNKNOWN;
        return Answer(self, {message}, [&](CallInC&) { return StatusFromC(code, message); });
      },
  };
  // clang-format on
}

}  // namespace

Kernel KernelFromC(Core& core, const gw_kernel& kernel) {
  if (kernel.run == nullptr) return nullptr;
  return [&core, kernel](KernelCall& call) { return CallInC(core, call).Run(kernel); };
}

}  // namespace gangway::internal
