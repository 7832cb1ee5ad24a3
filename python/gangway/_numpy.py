"""NumPy arrays in and out, with the dtypes and layouts that NumPy's own DLPack refuses."""

import contextlib
import inspect
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gangway import _native
from gangway._native import Bridge, Handle

Array = NDArray[Any]

_MAX_RANK = 64
_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_STRING_KINDS = "SUOT"
_STRING_BYTES = 64  # the least that each string takes on its way in
_NUMBERS = {bool, int, float, complex, str, bytes}
_OWN = {np.dtype(code) for code in "?bhiqBHIQefdFD"}  # what NumPy's own DLPack takes
_OWN_BY_NAME = {dtype.name: np.dtype(dtype.name) for dtype in _OWN}


class _Capsule:
    """Gives np.from_dlpack a capsule."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


class _Export:
    """The base of the arrays that Gangway makes. It is how one is known when it comes back."""

    __slots__ = ("__array_interface__", "_array", "handle")

    def __init__(self, capsule: object, handle: Handle) -> None:
        # Before 2.2.5, NumPy makes every array of a capsule read-only.
        is_read_only = _native.is_read_only(capsule)
        array = np.from_dlpack(_Capsule(capsule))
        self.__array_interface__ = array.__array_interface__
        self.__array_interface__["data"] = self.__array_interface__["data"][0], is_read_only
        self._array = array
        self.handle = handle


def _comes_from_ml_dtypes(name: str) -> bool:
    return name.startswith(("bfloat16", "float8_"))


def is_strings(array: Array) -> bool:
    return array.dtype.kind in _STRING_KINDS


def _refuse_mask(array: object) -> None:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask. Pass x.filled() or x.data.")


def holds_tensors(x: Any) -> bool:
    """Whether it is a nested list with an array or a tensor in it. Raises for a masked one."""
    if not isinstance(x, list | tuple) or set(map(type, x)) <= _NUMBERS:
        return False
    found = False
    for item in x:
        if isinstance(item, list | tuple):
            found |= holds_tensors(item)
        elif hasattr(item, "__array__") and not isinstance(item, np.generic):
            _refuse_mask(item)
            found = True
    return found


def is_array_like(x: Any) -> bool:
    """Whether NumPy reads it through `__array__`, an array interface or the buffer protocol."""
    if isinstance(x, bytes | np.generic | type):
        return False
    if any(hasattr(type(x), name) for name in _PROTOCOLS) or "__array_interface__" in getattr(
        x, "__dict__", ()
    ):
        return True
    try:
        memoryview(x).release()
    except TypeError:
        return False
    return True


def _takes_copy(method: Any) -> bool:
    """Those from before NumPy 2 do not."""
    try:
        parameters = inspect.signature(method).parameters.values()
    except ValueError:
        return True
    return any(each.name == "copy" or each.kind == each.VAR_KEYWORD for each in parameters)


def _ask_for_array(x: Any) -> tuple[Array, bool]:
    if not hasattr(x, "__array__") or _takes_copy(x.__array__):
        with contextlib.suppress(ValueError):
            return np.asanyarray(x, copy=False), False
        return np.asanyarray(x), True
    array = np.asanyarray(x)
    return array, not np.may_share_memory(array, np.asanyarray(x))


def _refuse_rounding(x: Any, array: Array) -> None:
    """A column or a table turns integers into floats, to make room for nulls or other columns."""
    kinds = getattr(x, "dtypes" if array.ndim == 2 else "dtype", getattr(x, "type", None))
    if array.dtype.kind != "f" or not array.size or array.ndim not in (1, 2) or kinds is None:
        return
    columns = array.reshape(len(array), -1).T
    for kind, column in zip(kinds if array.ndim == 2 else [kinds], columns, strict=False):
        if str(kind).lower().startswith(("int", "uint")) and not np.all(abs(column) < 2**53):
            raise TypeError(
                f"this {type(x).__name__} would have its {kind} values rounded, or its nulls made "
                "NaN. Fill the nulls, and give it one dtype."
            )


def read_array_like(x: Any) -> tuple[Array, bool]:
    """Its array, and whether that is a copy. A copy is read-only, since a write would be lost."""
    array, copied = _ask_for_array(x)
    if copied:
        _refuse_rounding(x, array)
    # An image of one bit has 255 for true, and TensorFlow would take that for a third value.
    if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
        array, copied = array.view(np.uint8) != 0, True
    if copied:
        array = array.view()
        array.flags.writeable = False
    return array, copied


def as_array(bridge: Bridge, x: Any) -> Array:
    """Reads numbers, strings and lists. NumPy's own string dtypes would drop trailing NULs."""
    array = np.asanyarray(x)
    if holds_tensors(x):
        bridge.record_copy("pack the tensors in a list", "packed", array.nbytes)
    return np.array(x, object) if array is not x and is_strings(array) else array


def copy_reason(array: Array) -> str | None:
    """Why `adopt` has to copy the array, or None if it shares it."""
    if is_strings(array):
        return "strings"
    if array.flags.c_contiguous:
        return None
    steps = (step for size, step in zip(array.shape, array.strides, strict=True) if size > 1)
    return "strided" if any(step % array.itemsize for step in steps) else None


def adopt(bridge: Bridge, array: Array, *, private: bool = False) -> Handle:
    """With `private`, nobody else has the array."""
    dtype = array.dtype
    _refuse_mask(array)
    if is_strings(array):
        # A broadcast can stand for any number of them.
        needed = array.size * max(dtype.itemsize // 4, _STRING_BYTES)
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise MemoryError(
                f"a tensor stores each of these {array.size} strings, which would take more memory "
                "than this machine has. Pass fewer."
            )
        return _native.from_strings(array.shape, [_encode(item) for item in array.flat])
    if not dtype.isnative:
        raise BufferError(
            f"cannot share an array of dtype {dtype.str}: it is big-endian, and tensors are in "
            'native byte order. Convert it with x.astype(x.dtype.newbyteorder("=")).'
        )
    relabel = None
    if dtype not in _OWN:
        if not _comes_from_ml_dtypes(dtype.name) or dtype.name not in _native.dtypes:
            raise BufferError(
                f"cannot share an array of dtype {dtype}: no tensor stores elements that way. "
                "Convert it with x.astype(), or reinterpret it with x.view()."
            )
        relabel = _native.dtypes[dtype.name]
        array = array.view(f"u{dtype.itemsize}")
    if copy_reason(array):
        # Its strides are no whole number of elements. As bytes it can be copied, on the record.
        as_bytes = adopt(bridge, array.squeeze()[..., None].view(np.uint8))
        array = wrap(bridge, as_bytes, True).view(array.dtype).reshape(array.shape)
    if view := _unwrap(array, dtype):
        return view
    capsule = array.__dlpack__(max_version=(1, 3))
    if private:
        _native.mark_copied(capsule)
    return bridge.from_capsule(capsule, relabel)


def _unwrap(array: Array, dtype: np.dtype[Any]) -> Handle | None:
    """A view of the buffer that the array came from, so that round trips pile up no wrappers."""
    base: object = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if not (isinstance(base, _Export) and base.handle.is_ready()):
        return None
    if array.flags.writeable == base.handle.is_read_only():
        return None
    strides = [step // dtype.itemsize for step in array.strides]
    return base.handle.view(_native.dtypes[dtype.name], array.shape, strides, array.ctypes.data)


def aligned_like(array: Array) -> Array:
    """An uninitialised array, laid out as a copy by Gangway is."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)


def _encode(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    raise TypeError(f"an array of objects may hold only str and bytes, not {type(item).__name__}")


def dtype_for(handle: Handle) -> np.dtype[Any]:
    """The dtype of the tensor as an array. Raises BufferError if no array can hold it."""
    name = handle.dtype()
    if len(handle.shape()) > _MAX_RANK:
        raise BufferError(f"NumPy takes a rank of at most {_MAX_RANK}. Reshape the tensor first.")
    if name in _OWN_BY_NAME:
        return _OWN_BY_NAME[name]
    if name == "string":
        return np.dtype(object)
    if not _comes_from_ml_dtypes(name):
        raise BufferError(
            f"cannot make an array of a tensor of dtype {name}. Make a dense one of another dtype "
            "first, with an op such as tf.Cast, aten::to_dense or aten::dequantize."
        )
    return ml_dtype(name)


def has_ml_dtype(name: str) -> bool:
    import ml_dtypes

    return hasattr(ml_dtypes, name)


def ml_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def wrap(bridge: Bridge, handle: Handle, copy: bool | None) -> Array:
    dtype = dtype_for(handle)
    if dtype.hasobject:
        if copy is False:
            raise BufferError("NumPy cannot share strings. Allow a copy.")
        strings = bridge.convert(handle, "string_host", None, None).strings()
        return np.array(strings, dtype).reshape(handle.shape())
    relabel = None if dtype in _OWN else _native.dtypes[f"uint{8 * dtype.itemsize}"]
    host = bridge.find_device("cpu")
    dense = bridge.convert(handle, "dense_host", host, copy)
    capsule = bridge.to_numpy_capsule(dense, relabel)
    array = np.asarray(_Export(capsule, dense))
    return array if relabel is None else array.view(dtype)
