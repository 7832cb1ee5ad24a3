"""TensorFlow's tensors, and how `tf.raw_ops` reads a call.

The plugin runs in Python's own eager context, so handles, resources and functions mean the same on
both sides. TensorFlow has no public way to reach them, so this uses its private parts.
"""

import ctypes
import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import _pywrap_tensorflow_internal, pywrap_tfe
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.ops import resource_variable_ops

from gangway import _numpy
from gangway._frameworks import is_tensor, plugin_of
from gangway._frameworks.protocol import (
    Call,
    Converter,
    Plugin,
    StandIn,
    c_function,
    capsule_name,
    capsule_pointer,
)
from gangway._native import Bridge, Device, Handle
from gangway._tensor import Tensor

_MAX_RESULTS = 65536  # the plugin's limit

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
_new_status = c_function(_library, "TF_NewStatus", _pointer)
_status = _new_status()
_delete_status = c_function(_library, "TF_DeleteStatus", None, _pointer)
_code = c_function(_library, "TF_GetCode", ctypes.c_int, _pointer)
_message = c_function(_library, "TF_Message", ctypes.c_char_p, _pointer)
_resolve = c_function(_library, "TFE_TensorHandleResolve", _pointer, _pointer, _pointer)
_new_handle = c_function(_library, "TFE_NewTensorHandle", _pointer, _pointer, _pointer)
_delete_tensor = c_function(_library, "TF_DeleteTensor", None, _pointer)
_bitcast = c_function(
    _library,
    "TF_TensorBitcastFrom",
    None,
    _pointer,
    ctypes.c_int,
    _pointer,
    _pointer,
    ctypes.c_int,
    _pointer,
)


class TensorFlow(Plugin):
    def load(self, bridge: Bridge, /) -> None:
        eager.ensure_initialized()
        capsule = eager.context()._handle
        # It must outlive every tensor that has been in it, and those can outlive the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(capsule))
        bridge.load_plugin(self.name, capsule_pointer(capsule, capsule_name(capsule)))

    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        return Tensor(bridge, self.adopt_itself(bridge, x)), False

    def adopt_itself(self, bridge: Bridge, tensor: Any, /) -> Handle:
        if not isinstance(tensor, ops.EagerTensor):
            tensor = tf.convert_to_tensor(tensor)
        if not isinstance(tensor, ops.EagerTensor):
            raise TypeError(
                "a symbolic tensor has no value to share. Call Gangway outside tf.function, or "
                "through tf.py_function."
            )
        _refuse_if_recorded([tensor])
        address = _share(_handle_of(tensor), _status)
        try:
            return bridge.adopt(self.name, address)
        except (BufferError, ValueError, RuntimeError, MemoryError):
            _delete(address)
            raise

    def dtype_name(self, tensor: Any, /) -> str:
        return str(tensor.dtype.name)

    def relabel(self, tensor: Any, dtype: str, /) -> Any:
        """Only for the host. tf.bitcast refuses int4."""
        _refuse_if_recorded([tensor])
        if "CPU" not in tensor.backing_device:
            raise BufferError(
                "TensorFlow's 4-bit and quantised dtypes cross only on the host. Move it there."
            )
        status, own = _new_status(), None

        def checked(result: Any) -> Any:
            if _code(status):
                raise BufferError(_message(status).decode())
            return result

        try:
            own = checked(_resolve(_handle_of(tensor), status))
            shape = (ctypes.c_int64 * tensor.ndim)(*tensor.shape)
            checked(
                _bitcast(own, tf.as_dtype(dtype).as_datatype_enum, own, shape, len(shape), status)
            )
            return _tensor_from(checked(_new_handle(own, status)), False)
        finally:
            _delete_tensor(own)
            _delete_status(status)

    def plan(
        self, op: str, args: tuple[Any, ...], attrs: dict[str, Any], runtime: Converter, /
    ) -> Call:
        signature = _signature(op)
        if signature is None:  # a registered function, or a mistake that the library will name
            return Call(op, list(args), attrs, None)
        inputs = dict(zip(signature.input_names, args, strict=False))
        named = {}
        for key, value in attrs.items():
            name = signature.renamed.get(key, key)
            if name in signature.input_names and name not in inputs:
                inputs[name] = value
            elif name != "name" or name in signature.kinds:
                named[name] = attribute(signature.kinds.get(name, ""), value)
        if not all(map(_has_fixed_dtype, inputs.values())):
            _make_tensors(signature, inputs, named, runtime)

        results = _count_results(signature, inputs, named)
        values = list(inputs.values())
        named.update(list(inputs.items())[len(args) :])
        return Call(op, [*values[: len(args)], *args[len(values) :]], named, results)


FRAMEWORK = TensorFlow("tensorflow", lambda handle: _tensor_from(_share(handle, _status), False))


def _refuse_if_recorded(tensors: list[Any]) -> None:
    if pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes(tensors):
        raise BufferError(
            "a gradient tape is recording this tensor or variable, and gradients do not cross the "
            "bridge. Pass tf.stop_gradient(x), or work under tape.stop_recording()."
        )


def check_variables(variables: Iterable[Any]) -> None:
    """Raises if a tape would record a use of any of them."""
    if not pywrap_tfe.TFE_Py_TapeSetIsEmpty():
        for variable in variables:
            resource_variable_ops.variable_accessed(variable)
            _refuse_if_recorded([variable.handle])


@dataclass(frozen=True)
class _Argument:
    """An input or an output of an op."""

    name: str
    dtype: int  # 0 unless it is fixed
    type_attr: str
    length_attr: str  # empty unless it is a list


class _Signature:
    """An op's definition, in a form that is quick to read."""

    def __init__(self, definition: Any) -> None:
        self.inputs, self.outputs = (
            [
                _Argument(x.name, x.type, x.type_attr, x.number_attr or x.type_list_attr)
                for x in side
            ]
            for side in (definition.input_arg, definition.output_arg)
        )
        self.input_names = [each.name for each in self.inputs]
        self.kinds = {each.name: each.type for each in definition.attr}
        self.default_types = {each.name: each.default_value.type for each in definition.attr}
        # tf.raw_ops has other names for some, such as `axis` for `squeeze_dims`, in the same order.
        inferred = {name for each in self.inputs for name in (each.type_attr, each.length_attr)}
        attrs = sorted(definition.attr, key=lambda each: each.HasField("default_value"))
        own = self.input_names + [each.name for each in attrs if each.name not in inferred]
        raw_op = getattr(tf.raw_ops, definition.name, None)
        raw = list(inspect.signature(raw_op).parameters)[:-1] if raw_op else own
        self.renamed = {new: old for new, old in zip(raw, own, strict=False) if new not in own}


@functools.lru_cache(4096)
def _signature(op: str) -> _Signature | None:
    definition = op_def_registry.get(op.removeprefix("tf."))
    return definition and _Signature(definition)


def attribute(kind: str, value: Any) -> Any:
    """An attribute of the given type in an op's definition, as the plugin takes it."""
    if value is None:
        return None
    if kind.startswith("list("):
        return [attribute(kind[5:-1], item) for item in value]
    if kind == "type":
        return tf.as_dtype(value).name
    if kind == "shape":
        shape = tf.TensorShape(value)
        return None if shape.rank is None else shape.as_list()
    if kind == "tensor" and hasattr(value, "tensor_shape"):  # a TensorProto
        return tf.constant(tf.make_ndarray(value), value.dtype)
    if kind == "tensor" and not is_tensor(value):
        return tf.constant(value)
    if kind == "func" and isinstance(value, tf.types.experimental.ConcreteFunction):
        value.add_to_graph()
        return value.name
    return value


def _has_fixed_dtype(value: object) -> bool:
    """tf.raw_ops gives an array, like a list, the dtype that the op needs."""
    return is_tensor(value) and type(value) is not np.ndarray


def _with_own_tensors(value: Any, runtime: Converter) -> Any:
    """A nested list that TensorFlow can pack."""
    if isinstance(value, (list, tuple)):
        return [_with_own_tensors(item, runtime) for item in value]
    if _has_fixed_dtype(value) and plugin_of(value) != "tensorflow":
        return runtime.convert(value, "tensorflow")
    return value


def _dtype_of(tensor: Any) -> Any:
    """TensorFlow's dtype for that of any tensor, or None."""
    dtype = getattr(tensor, "dtype", None)
    try:
        return tf.as_dtype(
            dtype if isinstance(dtype, np.dtype | tf.DType) else str(dtype).removeprefix("torch.")
        )
    except TypeError:
        return None


def _make_tensors(
    signature: _Signature, inputs: dict[str, Any], attrs: dict[str, Any], runtime: Converter
) -> None:
    """Replaces numbers, strings, nested lists, and arrays of the wrong dtype by tensors."""

    def items(parameter: _Argument) -> list[Any]:
        value = inputs[parameter.name]
        if parameter.length_attr and not isinstance(value, (list, tuple)):
            raise TypeError(f"input {parameter.name} takes a list of tensors")
        return list(value) if parameter.length_attr else [value]

    given = [each for each in signature.inputs if each.name in inputs]
    for parameter in given:
        values = items(parameter)
        if all(map(_has_fixed_dtype, values)):
            continue
        dtype: Any = parameter.dtype or None
        if attr := parameter.type_attr:
            peers = [x for each in given if each.type_attr == attr for x in items(each)]
            peer = next(filter(is_tensor, peers), None)
            peer = next(filter(_has_fixed_dtype, peers), peer)
            dtype = attrs.get(attr) if peer is None else _dtype_of(peer)
        for i, value in enumerate(values):
            if not is_tensor(value):
                hint = signature.default_types.get(attr) or None
                packs = _numpy.holds_tensors(value)
                value = _with_own_tensors(value, runtime) if packs else value
                values[i] = tf.convert_to_tensor(value, dtype, hint)
                dtype = values[i].dtype if attr else dtype
                if packs:
                    size = values[i].shape.num_elements() * values[i].dtype.size
                    runtime._bridge.record_copy(f"pack input {parameter.name}", "packed", size)
            elif type(value) is np.ndarray and value.dtype.kind in "iufc":
                if dtype and _dtype_of(value) not in (None, dtype):
                    wanted = tf.as_dtype(dtype)
                    what = f"cast input {parameter.name} from {value.dtype} to {wanted.name}"
                    runtime._bridge.record_copy(what, "cast", value.size * wanted.size)
                    values[i] = StandIn(tf.convert_to_tensor(value, dtype), "cast")
        inputs[parameter.name] = values if parameter.length_attr else values[0]


def _count_results(
    signature: _Signature, inputs: dict[str, Any], attrs: dict[str, Any]
) -> list[int | None] | None:
    results: list[int | None] = []
    for output in signature.outputs:
        length = None
        if attr := output.length_attr:
            lists = (inputs.get(each.name) for each in signature.inputs if each.length_attr == attr)
            length = attrs.get(attr, next(lists, None))
            length = len(length) if isinstance(length, (list, tuple)) else length
            if not (isinstance(length, int) and 0 <= length <= _MAX_RESULTS):
                return None
        results.append(length)
    return results or None
