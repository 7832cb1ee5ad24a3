"""A tensor's elements: selecting them, reading them into Python, and pickling them.

Reading hands no memory out, so it neither moves nor exposes any.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gangway import _native, _numpy
from gangway._narrow import Label
from gangway._native import Bridge, Consumer, Device, Handle

if TYPE_CHECKING:
    from gangway._tensor import Tensor

_PICKLE_VERSION = 1


def dense_type(handle: Handle, device: Device) -> str:
    """The library's own type for the tensor, on that device."""
    return "string_host" if handle.dtype() == "string" else device.dense_type


def dense(bridge: Bridge, handle: Handle) -> Handle:
    """In the library's own type, where its bytes are."""
    return bridge.convert(handle, dense_type(handle, handle.device()), None, None)


def item_size(handle: Handle) -> int | None:
    """In bytes, unless its elements have no addresses: strings, and those that are packed."""
    dtype = _native.dtypes.get(handle.dtype())
    return dtype.bits // 8 if dtype is not None and dtype.bits % 8 == 0 else None


def _view(base: Handle, shape: Sequence[int], strides: Sequence[int], offset: int) -> Handle:
    dtype = _native.dtypes[base.dtype()]
    first = base.address() + offset * dtype.bits // 8 if math.prod(shape) else None
    view = base.view(dtype, shape, strides, first)
    assert view is not None
    return view


def is_basic(index: tuple[Any, ...]) -> bool:
    """Whether NumPy would give a view for it."""
    return all(
        part is None
        or part is ...
        or (isinstance(part, int | np.integer | slice) and not isinstance(part, bool))
        for part in index
    )


def select(bridge: Bridge, handle: Handle, index: tuple[Any, ...]) -> Handle:
    """A view, for a basic index. NumPy works it out, on an array of bytes that nothing reads."""
    base = dense(bridge, handle)
    if bridge.explain(handle, base.type(), None)[1]:
        # It is a copy, as of a lazy conjugate. A write to that would be lost, so it is read-only.
        capsule = bridge.to_capsule(base, base.device(), None, None, Consumer.IMMUTABLE, None)
        base = bridge.from_immutable_capsule(capsule)
    whole = as_strided(np.empty(1, np.uint8), base.shape(), base.strides())
    part = whole[index if any(each is ... for each in index) else (*index, ...)]
    return _view(base, part.shape, part.strides, part.ctypes.data - whole.ctypes.data)


def _bytes_of(bridge: Bridge, handle: Handle) -> bytes:
    return bridge.convert(handle, "dense_host", bridge.find_device("cpu"), None).to_bytes()


def read(tensor: "Tensor") -> _numpy.Array:
    """The values, in an array of their own or a read-only one."""
    handle, label = tensor._carried()
    if label or item_size(handle) is None:
        return tensor.numpy()
    dtype = _numpy.dtype_for(handle)
    return np.frombuffer(_bytes_of(tensor._bridge, handle), dtype).reshape(tensor.shape)


def describe(tensor: "Tensor", prefix: str) -> str:
    """As NumPy prints them. Of a large tensor it reads only the elements that are shown."""
    options = np.get_printoptions()
    handle, label = tensor._carried()
    if label or item_size(handle) is None or math.prod(tensor.shape) <= options["threshold"]:
        return np.array2string(read(tensor), separator=", ", prefix=prefix)
    # One more at each end than is shown, so that NumPy leaves some out.
    edge = options["edgeitems"] + 1
    base = dense(tensor._bridge, handle)
    shape, strides = list[int](), list[int]()
    for size, stride in zip(base.shape(), base.strides(), strict=True):
        shape += [2, edge] if size > 2 * edge else [size]
        strides += [(size - edge) * stride, stride] if size > 2 * edge else [stride]
    data = _bytes_of(tensor._bridge, _view(base, shape, strides, 0))
    edges = np.frombuffer(data, _numpy.dtype_for(handle))
    edges = edges.reshape([min(size, 2 * edge) for size in tensor.shape])
    return np.array2string(edges, separator=", ", prefix=prefix, threshold=0)


def pickled(tensor: "Tensor") -> tuple[Any, ...]:
    """The arguments of `unpickle`, all of Python's own types."""
    handle, label = tensor._carried()
    tensor._bridge.record_copy("pickle or copy a tensor", "packed", handle.size_bytes())
    data: bytes | list[bytes]
    if handle.dtype() == "string":
        data = dense(tensor._bridge, handle).strings()
    else:
        data = _bytes_of(tensor._bridge, handle)
    meaning = label and (label.dtype, label.packing)
    return _PICKLE_VERSION, handle.dtype(), meaning, tensor.shape, tensor.device, data


# Pickles name this function, so it cannot move.
def unpickle(version: int, *fields: Any) -> "Tensor":
    from gangway._runtime import DEFAULT
    from gangway._tensor import make_tensor

    if version != _PICKLE_VERSION:
        raise ValueError(f"this pickled tensor has version {version}. Install a later Gangway.")
    dtype, meaning, shape, device, data = fields
    bridge = DEFAULT._bridge
    if dtype == "string":
        return make_tensor(bridge, _native.from_strings(shape, data), None)
    array = _numpy.aligned_like(np.frombuffer(data, np.uint8))
    array[:] = np.frombuffer(data, np.uint8)
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    whole = _numpy.adopt(bridge, array, private=True)
    handle = whole.view(_native.dtypes[dtype], shape, strides, None)
    if handle is None:
        raise ValueError(f"this pickled tensor has too few bytes for the shape {shape}")
    if device != "cpu:0":
        place = bridge.find_device(device)
        handle = bridge.convert(handle, place.dense_type, place, None)
    return make_tensor(bridge, handle, meaning and Label(*meaning))
