"""A model's inputs, weights and outputs, between the caller's forms and the plugin's."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import onnx

from gangway._runtime import Runtime
from gangway._tensor import Tensor

ONE = np.ones(1, np.float32)


def dtype_of(element: int) -> np.dtype[Any]:
    try:
        return cast(np.dtype[Any], onnx.helper.tensor_dtype_to_np_dtype(element))
    except KeyError:
        raise ValueError(f"the model has the unknown element type {element}") from None


def _shared(runtime: Runtime, x: Any) -> Tensor:
    """A narrow one is packed now, and not by each op."""
    tensor = runtime.as_tensor(x)
    if tensor._label is None:
        return tensor
    return Tensor(runtime._bridge, runtime._plugin("onnx").take_narrow(runtime._bridge, tensor))


def constant(runtime: Runtime, proto: Any) -> Tensor:
    """Of a TensorProto or a SparseTensorProto."""
    is_sparse = isinstance(proto, onnx.SparseTensorProto)
    dense = proto.values if is_sparse else proto
    try:
        array = onnx.numpy_helper.to_array(dense)
        if is_sparse:
            indices = onnx.numpy_helper.to_array(proto.indices)
            elements, array = array, np.zeros(proto.dims, array.dtype)
            (array.flat if indices.ndim == 1 else array)[tuple(np.atleast_2d(indices.T))] = elements
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise ValueError(f"the model's tensor {dense.name!r} is corrupt: {error}") from None
    array.flags.writeable = False
    return _shared(runtime, array)


def _take_tensor(runtime: Runtime, name: str, declared: Any, given: Any) -> Tensor:
    dtype = dtype_of(declared.elem_type) if declared.elem_type else None
    is_literal = isinstance(given, int | float | list)
    if (
        is_literal
        and dtype is not None
        and np.can_cast(np.asarray(given).dtype, dtype, "same_kind")
    ):
        given = np.array(given, dtype)
    tensor = _shared(runtime, given)
    wanted = tensor.dtype if dtype is None else "string" if dtype.hasobject else dtype.name
    if tensor.dtype != wanted:
        raise ValueError(f"input {name!r} is {tensor.dtype}, and the model takes {wanted}")
    sizes = [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in declared.shape.dim
    ]
    pairs = zip(sizes, tensor.shape, strict=False)
    if sizes and (len(sizes) != tensor.ndim or any(type(a) is int and a != b for a, b in pairs)):
        raise ValueError(
            f"input {name!r} has the shape {[*tensor.shape]}, and the model takes {sizes}"
        )
    return tensor


def take(runtime: Runtime, name: str, declared: Any, given: Any) -> Any:
    """`declared` is a TypeProto, which may be blank."""
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        inner = declared.optional_type.elem_type
        if given is None:
            return runtime.execute("onnx.Optional", type=inner)
        return runtime.execute("onnx.Optional", take(runtime, name, inner, given))
    if given is None:
        raise ValueError(f"input {name!r} is missing")
    if kind == "map_type" and isinstance(given, Mapping):
        elements = declared.map_type.key_type, declared.map_type.value_type.tensor_type.elem_type
        parts = zip(([*given], [*given.values()]), elements, strict=True)
        return [runtime.as_tensor(np.array(part, dtype_of(element))) for part, element in parts]
    if kind == "sequence_type" or (kind is None and isinstance(given, list)):
        inner = declared.sequence_type.elem_type
        items = [take(runtime, name, inner, each) for each in given]
        return items or runtime.execute(
            "onnx.SequenceEmpty", dtype=inner.tensor_type.elem_type or 1
        )
    return _take_tensor(runtime, name, declared.tensor_type, given)


def give(runtime: Runtime, declared: Any, value: Any, *, copy: bool) -> Any:
    """With `copy`, the value is a weight or an input, which the caller must not get an alias of."""
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if isinstance(value, Tensor) and value.dtype == "opaque":
        if value.shape:
            return []
        if not runtime.execute("onnx.OptionalHasElement", value):
            return None
        return give(runtime, declared, runtime.execute("onnx.OptionalGetElement", value), copy=copy)
    if isinstance(value, list):
        items = [give(runtime, declared.sequence_type.elem_type, each, copy=copy) for each in value]
        if declared.HasField("map_type"):
            return dict(zip(items[0].tolist(), items[1].tolist(), strict=True))
        return items
    array = runtime.convert(value, "numpy", copy=copy or None)
    if array.dtype.hasobject:
        texts = [each.decode(errors="surrogateescape") for each in array.flat]
        return np.array(texts, object).reshape(array.shape)
    return array
