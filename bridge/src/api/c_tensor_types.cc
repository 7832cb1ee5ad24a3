// Tensor types and conversions that are written against gangway/kernel_abi.h.
#include "c_library.h"

namespace gangway::internal {

struct ObjectType {
  std::string name;
  gw_tensor_type functions;
};

namespace {

// Owns one object, and keeps the memory that it was made to share.
struct Object {
  Object(std::shared_ptr<const ObjectType> type, void* pointer, Ref<Buffer> shared)
      : type(std::move(type)), pointer(pointer), shared(std::move(shared)) {}
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  ~Object() {
    GuardedInBackground("gw_tensor_type::release", [&] { type->functions.release(pointer); });
  }

  const std::shared_ptr<const ObjectType> type;
  void* const pointer;
  const Ref<Buffer> shared;  // may be null
};

class ObjectBox final : public TensorBox {
 public:
  static absl::StatusOr<AnyTensor> Make(Core& core, std::shared_ptr<const Object> object,
                                        DType dtype, Dims shape) {
    auto box = Ref<ObjectBox>::Adopt(new ObjectBox(std::move(object), dtype, shape));
    const gw_tensor_type& functions = box->object_->type->functions;
    gw_buffer buffers[GW_MAX_BUFFERS] = {};
    const size_t count =
        functions.buffers != nullptr ? functions.buffers(box->pointer(), buffers) : 0;
    for (const gw_buffer& each : absl::MakeSpan(buffers, std::min<size_t>(count, GW_MAX_BUFFERS))) {
      auto size = static_cast<int64_t>(each.size);
      GW_ASSIGN_OR_RETURN(
          DenseTensor bytes,
          box->View({.data = each.data, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size}));
      // Its owner may wrap the same memory again.
      if (bytes.buffer() != box->object_->shared) core.host.exposed->Add(bytes.buffer());
      box->buffers_.push_back(std::move(bytes));
    }
    OrderWithBuffers(*box);
    return AnyTensor(Ref<TensorBox>(std::move(box)));
  }

  void* pointer() const { return object_->pointer; }
  absl::Span<const DenseTensor> buffers() const override { return buffers_; }
  MemoryTraits traits() override {
    return {.read_only = object_->shared && object_->shared->read_only()};
  }

  // Of some of the object's memory. What Gangway knows already keeps its buffer.
  absl::StatusOr<DenseTensor> View(const DLTensor& view) const {
    if (object_->shared) {
      if (absl::StatusOr<DenseTensor> known = ViewIn(object_->shared, view); known.ok())
        return known;
    }
    for (const DenseTensor& part : buffers_) {
      if (absl::StatusOr<DenseTensor> known = ViewIn(part.buffer(), view); known.ok()) return known;
    }
    GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(view.dtype));
    GW_ASSIGN_OR_RETURN(const Layout layout, LayoutOf(view));
    GW_ASSIGN_OR_RETURN(const AddressRange span, SpanOf(view, dtype, layout));
    GW_ASSIGN_OR_RETURN(const Ref<Buffer> buffer, Buffer::Adopt(reinterpret_cast<void*>(span.begin),
                                                                span.end - span.begin, object_));
    return ViewIn(buffer, view);
  }

 private:
  ObjectBox(std::shared_ptr<const Object> object, DType dtype, Dims shape)
      : TensorBox(Kind::kOther, TensorType(object->type->name)),
        object_(std::move(object)),
        dims_(shape.begin(), shape.end()) {
    Describe(dtype, Device::Cpu(), dims_, DenseSizeBytes(dtype, dims_));
  }

  const std::shared_ptr<const Object> object_;
  const absl::InlinedVector<int64_t, 4> dims_;
  absl::InlinedVector<DenseTensor, 1> buffers_;
};

absl::StatusOr<std::shared_ptr<const ObjectType>> FindObjectType(Core& core,
                                                                 std::string_view name) {
  const std::lock_guard lock(core.object_types_mutex);
  const auto found = core.object_types.find(name);
  if (found != core.object_types.end()) return found->second;
  return absl::NotFoundError(Cat("no gw_tensor_type is named ", name));
}

absl::Status StatusOf(const gw_conversion& conversion, gw_code code, const char* why) {
  if (code == GW_UNIMPLEMENTED && conversion.copies == 0) return Decline(why != nullptr ? why : "");
  return StatusFromC(code, why);
}

absl::StatusOr<AnyTensor> DenseToObject(Core& core, const gw_conversion& conversion,
                                        const std::shared_ptr<const ObjectType>& type,
                                        const DenseTensor& source,
                                        const ConversionContext& context) {
  GW_RETURN_IF_ERROR(context.WaitOnHost(*source.buffer(), Access::kRead));
  const DLTensor dense = DescribeForCaller(source, Device::Cpu());
  void* pointer = nullptr;
  const char* why = nullptr;
  const gw_code code = conversion.from_dense(conversion.context, &dense, &pointer, &why);
  GW_RETURN_IF_ERROR(StatusOf(conversion, code, why));
  auto object =
      std::make_shared<Object>(type, pointer, conversion.copies != 0 ? nullptr : source.buffer());
  return ObjectBox::Make(core, std::move(object), source.dtype(), source.shape());
}

absl::StatusOr<DenseHostTensor> ObjectToDense(const gw_conversion& conversion,
                                              const ObjectBox& source,
                                              const ConversionContext& context) {
  GW_ASSIGN_OR_RETURN(const Layout compact, Layout::Compact(source.shape()));
  std::vector<int64_t> strides(compact.strides().begin(), compact.strides().end());
  absl::StatusOr<DenseTensor> result;
  DLTensor dense = {.device = {kDLCPU, 0},
                    .ndim = static_cast<int32_t>(compact.rank()),
                    .dtype = *ToDLPack(source.dtype()),
                    .shape = const_cast<int64_t*>(compact.shape().data()),
                    .strides = strides.data()};
  if (conversion.copies != 0) {
    GW_ASSIGN_OR_RETURN(result, context.Allocate(source.dtype(), source.shape()));
    GW_ASSIGN_OR_RETURN(dense.data, result->MutableData());
  }
  const char* why = nullptr;
  const gw_code code = conversion.to_dense(conversion.context, source.pointer(), &dense, &why);
  GW_RETURN_IF_ERROR(StatusOf(conversion, code, why));
  if (conversion.copies == 0) result = source.View(dense);
  GW_RETURN_IF_ERROR(result.status());
  return DenseHostTensor::From(*std::move(result));
}

}  // namespace

absl::StatusOr<DenseTensor> ViewIn(const Ref<Buffer>& buffer, const DLTensor& view) {
  GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(view.dtype));
  GW_ASSIGN_OR_RETURN(Layout layout, LayoutOf(view));
  if (view.device.device_type >= kAddedDeviceTypes && layout.num_elements() != 0) {
    if (view.data != buffer->handle())
      return InvalidArgument("a view has another handle than its base");
    return DenseTensor::Create(buffer, dtype, std::move(layout), view.byte_offset);
  }
  GW_ASSIGN_OR_RETURN(const AddressRange span, SpanOf(view, dtype, layout));
  const AddressRange whole = RangeOf(*buffer->allocation());
  if (span.begin == span.end) return DenseTensor::Create(buffer, dtype, std::move(layout));
  if (!whole.Contains(span)) return InvalidArgument("a view lies outside the memory of its base");
  return DenseTensor::Create(
      buffer, dtype, std::move(layout),
      reinterpret_cast<uintptr_t>(view.data) + view.byte_offset - whole.begin);
}

absl::Status AddTypeFromC(Core& core, const gw_tensor_type& type) {
  if (type.name == nullptr || type.release == nullptr)
    return InvalidArgument("a gw_tensor_type needs a name and `release`");
  Requirements requirements = {.dtypes = DenseDTypes(),
                               .alignment = std::max<size_t>(type.alignment, 1),
                               .aligned_elements = true,
                               .compact = (type.flags & GW_TYPE_COMPACT) != 0,
                               .negative_strides = false,
                               .respects_read_only = (type.flags & GW_TYPE_WRITABLE) == 0};
  if (type.dtypes != nullptr) requirements.dtypes->clear();
  for (size_t i = 0; type.dtypes != nullptr && i < type.num_dtypes; ++i) {
    GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(type.dtypes[i]));
    requirements.dtypes->push_back(dtype);
  }
  GW_RETURN_IF_ERROR(core.registry.AddType(Trusted(), type.name, typeid(ObjectBox), requirements));
  const std::lock_guard lock(core.object_types_mutex);
  core.object_types[type.name] = std::make_shared<ObjectType>(ObjectType{type.name, type});
  return absl::OkStatus();
}

absl::Status AddConversionFromC(Core& core, const gw_conversion& conversion) {
  if (conversion.name == nullptr || conversion.type == nullptr ||
      (conversion.from_dense == nullptr) == (conversion.to_dense == nullptr)) {
    return InvalidArgument("a gw_conversion needs a name, a type, and one of its two functions");
  }
  GW_ASSIGN_OR_RETURN(const auto type, FindObjectType(core, conversion.type));
  const Cost cost = conversion.copies != 0 ? Cost::kCopy : Cost::kShare;
  if (conversion.from_dense != nullptr) {
    return core.router().AddConversion(
        conversion.name, cost, kTypeOf<DenseHostTensor>, typeid(DenseHostTensor),
        TensorType(type->name), typeid(ObjectBox), /*replace=*/false,
        [&core, conversion, type](const AnyTensor& source, const ConversionContext& context,
                                  Produced& result) {
          return result.Set(DenseToObject(core, conversion, type, *source.box().memory(), context));
        });
  }
  return core.router().AddConversion(
      conversion.name, cost, TensorType(type->name), typeid(ObjectBox), kTypeOf<DenseHostTensor>,
      typeid(DenseHostTensor), /*replace=*/false,
      [conversion](const AnyTensor& source, const ConversionContext& context, Produced& result) {
        GW_RETURN_IF_ERROR(ObjectOf(source).status());
        return result.Set(
            ObjectToDense(conversion, static_cast<ObjectBox&>(source.box()), context));
      });
}

absl::StatusOr<AnyTensor> TensorOfObject(Core& core, std::string_view type, void* object,
                                         const DLTensor& description) {
  GW_ASSIGN_OR_RETURN(auto found, FindObjectType(core, type));
  auto owned = std::make_shared<Object>(std::move(found), object, nullptr);
  GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(description.dtype));
  GW_ASSIGN_OR_RETURN(const Layout layout,
                      LayoutOf({.ndim = description.ndim, .shape = description.shape}));
  return ObjectBox::Make(core, std::move(owned), dtype, layout.shape());
}

absl::StatusOr<void*> ObjectOf(const AnyTensor& tensor) {
  if (const auto* box = dynamic_cast<const ObjectBox*>(&tensor.box())) return box->pointer();
  return InvalidArgument(tensor.type().name(), " is not a gw_tensor_type");
}

}  // namespace gangway::internal
