"""Adapts TensorFlow: see `_framework.Framework`.

The plugin runs in Python's own eager context, so handles, resources and functions mean the same on
both sides. TensorFlow has no public way to reach them, so this depends on its version.
"""

import ctypes
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import _pywrap_tensorflow_internal
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import op_def_registry, ops

from gangway._framework import Call, c_function, capsule_pointer
from gangway._native import Bridge, Handle
from gangway._tensor import Tensor

NAME = "tensorflow"
IMMUTABLE = True

if not tf.__version__.startswith("2.19."):
    raise ImportError(f"Gangway needs TensorFlow 2.19, but this is {tf.__version__}")

_pointer = ctypes.c_void_p
_library = ctypes.PyDLL(_pywrap_tensorflow_internal.__file__)
_handle_of = c_function(_library, "_Z18EagerTensor_HandlePK7_object", _pointer, ctypes.py_object)
_tensor_from = c_function(
    _library,
    "_Z21EagerTensorFromHandleP16TFE_TensorHandleb",
    ctypes.py_object,
    _pointer,
    ctypes.c_bool,
)
_share = c_function(_library, "TFE_TensorHandleCopySharingTensor", _pointer, _pointer, _pointer)
_delete = c_function(_library, "TFE_DeleteTensorHandle", None, _pointer)
# Sharing sets it only for a null handle, so one serves every call.
_status = c_function(_library, "TF_NewStatus", _pointer)()


def context() -> int:
    eager.ensure_initialized()
    capsule = eager.context()._handle
    # It has to outlive every tensor that has been in it, and tensors can outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(capsule))
    return capsule_pointer(capsule, None)


def adopt(bridge: Bridge, tensor: Any, /, *, itself: bool) -> Handle:
    if not isinstance(tensor, ops.EagerTensor):
        tensor = tf.convert_to_tensor(tensor)
    if not isinstance(tensor, ops.EagerTensor):
        raise TypeError(
            "a symbolic tensor has no value to share. Call Gangway outside tf.function, or "
            "through tf.py_function."
        )
    address = _share(_handle_of(tensor), _status)
    try:
        return bridge.adopt(NAME, address)
    except (ValueError, RuntimeError, MemoryError):
        _delete(address)
        raise


def wrap(handle: Handle, /) -> Any:
    return _tensor_from(_share(handle.borrow(), _status), False)


def plan(op: str, args: tuple[Any, ...], attrs: dict[str, Any], /) -> Call:
    definition = op_def_registry.get(op.removeprefix("tf."))
    if definition is None:  # a registered function, or a mistake that the library will name
        return Call(op, list(args), attrs, None, keeps_arguments=True)
    parameters = {each.name: each for each in definition.input_arg}
    kinds = {each.name: each.type for each in definition.attr}
    inputs = dict(zip(parameters, args, strict=False))
    named = {}
    for key, value in attrs.items():
        # tf.raw_ops adds an underscore to a name that is a Python keyword.
        name = key if key in parameters or key in kinds else key.removesuffix("_")
        if name in parameters and name not in inputs:
            inputs[name] = value
        elif name != "name" or name in kinds:
            named[name] = _attribute(kinds.get(name, ""), value)
    _make_tensors(definition, inputs, named)

    results = _count_results(definition, inputs, named)
    keeps = (
        definition.is_stateful
        or any(each.type and _is_opaque(each.type) for each in definition.output_arg)
        or any(
            _is_opaque(named[each.type_attr])
            for each in definition.output_arg
            if each.type_attr in named
        )
    )
    values = list(inputs.values())
    named.update(list(inputs.items())[len(args) :])
    return Call(op, [*values[: len(args)], *args[len(values) :]], named, results, (), keeps)


def _is_opaque(dtype: Any) -> bool:
    if dtype is None:
        return False
    dtype = tf.as_dtype(dtype)
    return bool(
        dtype.is_quantized
        or dtype
        in (tf.variant, tf.resource, tf.dtypes.experimental.int4, tf.dtypes.experimental.uint4)
    )


def _attribute(kind: str, value: Any) -> Any:
    if value is None:
        return None
    if kind.startswith("list("):
        return [_attribute(kind[5:-1], item) for item in value]
    if kind == "type":
        return tf.as_dtype(value).name
    if kind == "shape":
        shape = tf.TensorShape(value)
        return None if shape.rank is None else shape.as_list()
    if kind == "tensor" and hasattr(value, "tensor_shape"):  # a TensorProto
        return tf.constant(tf.make_ndarray(value), value.dtype)
    if kind == "tensor" and not _is_tensor(value):
        return tf.constant(value)
    if kind == "func" and isinstance(value, tf.types.experimental.ConcreteFunction):
        value.add_to_graph()
        return value.name
    return value


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor | tf.Tensor | tf.Variable) or hasattr(value, "__dlpack__")


def _dtype_of(tensor: Any) -> Any:
    """TensorFlow's dtype for that of any tensor, or None."""
    dtype = tensor.dtype
    try:
        return tf.as_dtype(
            dtype if isinstance(dtype, np.dtype | tf.DType) else str(dtype).removeprefix("torch.")
        )
    except TypeError:
        return None


def _make_tensors(definition: Any, inputs: dict[str, Any], attrs: dict[str, Any]) -> None:
    """Replaces the numbers, strings and nested lists among `inputs` by tensors of the right type."""

    def items(parameter: Any) -> list[Any]:
        value = inputs[parameter.name]
        is_list = parameter.number_attr or parameter.type_list_attr
        if is_list and not isinstance(value, list | tuple):
            raise TypeError(f"input {parameter.name} of tf.{definition.name} takes a list")
        return list(value) if is_list else [value]

    given = [each for each in definition.input_arg if each.name in inputs]
    for parameter in given:
        values = items(parameter)
        if all(map(_is_tensor, values)):
            continue
        dtype, hint = parameter.type or None, None
        if attr := parameter.type_attr:
            peers = [x for each in given if each.type_attr == attr for x in items(each)]
            peer = next(filter(_is_tensor, peers), None)
            dtype = attrs.get(attr) if peer is None else _dtype_of(peer)
            hint = next(each for each in definition.attr if each.name == attr).default_value.type
        for i, value in enumerate(values):
            if not _is_tensor(value):
                values[i] = tf.convert_to_tensor(value, dtype, hint or None)
                dtype = values[i].dtype if parameter.type_attr else dtype
        is_list = parameter.number_attr or parameter.type_list_attr
        inputs[parameter.name] = values if is_list else values[0]


def _count_results(
    definition: Any, inputs: dict[str, Any], attrs: dict[str, Any]
) -> list[int | None] | None:
    lengths = {
        each.number_attr or each.type_list_attr: inputs.get(each.name)
        for each in definition.input_arg
    } | attrs
    results: list[int | None] = []
    for output in definition.output_arg:
        attr = output.number_attr or output.type_list_attr
        length = lengths.get(attr) if attr else None
        length = len(length) if isinstance(length, list | tuple) else length
        if attr and not (isinstance(length, int) and 0 <= length <= 65536):
            return None
        results.append(length)
    return results or None
