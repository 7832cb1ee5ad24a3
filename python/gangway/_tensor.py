"""Gangway's own tensor, and its side of the DLPack protocol."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gangway import _narrow, _native, _numpy, _values
from gangway._narrow import Label
from gangway._native import Bridge, Consumer, Device, Handle

DL_CPU, DL_CUDA, DL_CUDA_MANAGED = 1, 2, 13
_LEGACY_STREAM, _PER_THREAD_STREAM, _NO_STREAM = 1, 2, -1


class Tensor(_native.TensorBase):
    """A tensor in any framework's memory, which may still be pending.

    Whatever needs its shape, dtype, device or values waits for it, and raises its op's error.
    """

    __slots__ = ("__weakref__",)
    __dlpack_c_exchange_api__ = _native.exchange_api
    _label: Label | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._handle.shape())

    @property
    def dtype(self) -> str:
        """Such as "float32", "bfloat16" or "string". A value with no dense form is "opaque"."""
        label = self._label or _narrow.of_opaque(self._handle)
        return label.dtype if label else self._handle.dtype()

    @property
    def device(self) -> str:
        """Where its bytes are: "cpu:0", or "gpu:" and a CUDA ordinal."""
        return str(self._handle.device())

    @property
    def ndim(self) -> int:
        return len(self._handle.shape())

    @property
    def nbytes(self) -> int:
        """What its elements would take end to end."""
        return self._carried()[0].size_bytes()

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as NumPy's are."""
        handle, _ = self._carried()
        if (size := _values.item_size(handle)) is None:
            raise BufferError(f"the elements of this {self.dtype} tensor have no strides in bytes")
        return tuple(size * step for step in _values.dense(self._bridge, handle).strides())

    def item(self) -> Any:
        """Its one element, as a Python value."""
        if math.prod(self.shape) != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one value. Use tolist().")
        return _values.read(self).item()

    def tolist(self) -> Any:
        return _values.read(self).tolist()

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise TypeError("a tensor of rank 0 has no length. Use item().")
        return shape[0]

    def __getitem__(self, index: Any) -> "Tensor":
        """As in NumPy: integers, slices, `...` and `None` give a view, and other indices a copy."""
        handle, label = self._carried()
        index = index if isinstance(index, tuple) else (index,)
        if _values.is_basic(index) and _values.item_size(handle):
            return make_tensor(self._bridge, _values.select(self._bridge, handle, index), label)
        parts = tuple(_values.read(part) if isinstance(part, Tensor) else part for part in index)
        is_packed = label is not None and label.packing == "packed"
        whole = self.numpy() if is_packed else _numpy.wrap(self._bridge, handle, None)
        array = np.array(whole[parts], whole.dtype, order="C")
        array.flags.writeable = not _values.is_basic(index)  # A write would not reach this tensor.
        self._bridge.record_copy("gather the elements of an index", "packed", array.nbytes)
        if is_packed:
            array, label = _narrow.of_array(array)
        part = _numpy.adopt(self._bridge, array, private=True)
        if not (device := handle.device()).is_host:
            part = self._bridge.convert(part, device.dense_type, device, None)
        return make_tensor(self._bridge, part, label)

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or not self.dtype.startswith(("int", "uint")):
            raise TypeError("only an integer tensor of rank 0 is an index")
        return int(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _values.unpickle, _values.pickled(self)

    def numpy(self) -> _numpy.Array:
        """An array that shares its memory if it can. It is read-only if the tensor is."""
        return self._to_numpy(self._bridge, None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _numpy.Array:
        wanted = None if dtype is None else np.dtype(dtype)
        casts = wanted is not None and wanted.name != self.dtype
        try:
            array = self._to_numpy(self._bridge, None if casts and copy else copy)
        except BufferError as error:
            raise ValueError(*error.args) if copy is False else error from None
        if wanted is None or wanted == array.dtype:
            return array.copy() if casts and copy else array
        what = f"cast a {self.dtype} tensor to {wanted}"
        if copy is False:
            raise ValueError(f"cannot {what} without a copy")
        self._bridge.record_copy(what, "cast", array.size * wanted.itemsize)
        return array.astype(wanted)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        """Through `__array__`, TensorFlow would keep memory that can still be written."""
        from gangway._frameworks import load

        tf, framework = sys.modules["tensorflow"], load("tensorflow", self._bridge)
        casts = dtype is not None and tf.as_dtype(dtype).name != self.dtype
        value = self.numpy() if casts else framework.export(self._bridge, self, None, None)
        return tf.convert_to_tensor(value, dtype, name=name)

    def __jax_array__(self) -> Any:
        """The same goes for JAX."""
        from gangway._frameworks.jax import FRAMEWORK

        return FRAMEWORK.as_array(self)

    def __eq__(self, other: object) -> Any:
        """Compares elements on the host, as NumPy does."""
        return self._compare(np.equal, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(np.not_equal, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(_values.read(self))

    def __copy__(self) -> "Tensor":
        return self

    def __repr__(self) -> str:
        """Never waits for an op, or raises. `str` and `print` wait."""
        return str(self) if self._handle.is_ready() else "<gangway.Tensor, pending>"

    def __str__(self) -> str:
        start, errors = "<gangway.Tensor ", (ValueError, RuntimeError, MemoryError, BufferError)
        try:
            facts = f"shape={self.shape} dtype={self.dtype} device={self.device}"
            facts += f" in {self._handle.type()}>"
        except errors as error:
            return f"<gangway.Tensor, failed: {error}>"
        try:
            return f"{start}{_values.describe(self, start)} {facts}"
        except errors:  # It is opaque, or the policy keeps its values where they are.
            return start + facts

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._handle.device()
        return (DL_CUDA, device.ordinal) if device.is_gpu else (DL_CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule, as the array API defines it.

        A tensor that some consumer would wrongly write or crash on goes as a copy: one that is
        read-only, misaligned or has a negative stride. `copy=False` shares a read-only one.
        """
        device = consumer_device(self._bridge, self._handle.device())
        if dl_device is not None:
            kind, ordinal = dl_device
            if kind not in (DL_CPU, DL_CUDA):
                raise BufferError(f"DLPack device type {kind} is neither the host nor CUDA")
            try:
                device = self._bridge.find_device(
                    f"{'gpu' if kind == DL_CUDA else 'cpu'}:{ordinal}"
                )
            except ValueError as error:
                raise BufferError(*error.args) from None
        versioned = max_version is not None and max_version[0] >= 1
        return self._to_capsule(
            self._bridge, device, copy, dlpack_stream(stream, device), versioned
        )

    def _compare(self, compare: np.ufunc, other: Any) -> Any:
        if isinstance(other, str) and self.dtype == "string":
            other = other.encode()
        is_value = isinstance(other, int | float | complex | bytes | list | tuple)
        if not (is_value or hasattr(other, "__array__")):
            return NotImplemented
        return compare(self.numpy(), other if is_value else np.asanyarray(other))

    def _carried(self) -> tuple[Handle, Label | None]:
        """Its carrier and its label if it is narrow, and else its handle. Waits for it."""
        if label := not self._label and _narrow.of_opaque(self._handle):
            return _narrow.carrier_of_opaque(self._bridge, self._handle, label), label
        return self._handle, self._label or _narrow.of_packed(self._handle)

    def _for(self, plugin: str, *, moves: bool) -> tuple[Handle, Label | None]:
        """`_carried`, but a narrow tensor that stays as it is in its framework needs no carrier."""
        handle = self._handle
        if handle.is_opaque() and not moves and handle.type() == plugin:
            return handle, self._label
        return self._carried()

    def _to_numpy(self, bridge: Bridge, copy: bool | None) -> _numpy.Array:
        handle, label = self._carried()
        if label:
            return _narrow.to_numpy(bridge, handle, label, copy)
        array, device = _numpy.wrap(bridge, handle, copy), handle.device()
        # Some such devices share their memory and some do not, so a write must not just be lost.
        is_added = not (device.is_host or device.is_gpu)
        if is_added and not copy and bridge.explain(handle, "dense_host", None)[1]:
            array.flags.writeable = False
        return array

    def _to_capsule(
        self, bridge: Bridge, device: Device, copy: bool | None, stream: int | None, versioned: bool
    ) -> object:
        handle, label = self._carried()
        dtype = _narrow.dlpack_type(label, versioned) if label else None
        consumer = Consumer.VERSIONED if versioned else Consumer.UNVERSIONED
        return bridge.to_capsule(handle, device, copy, stream, consumer, dtype)


class _LabelledTensor(Tensor):
    """Its class keeps the extension module from taking it for its carrier."""

    __slots__ = ("_label",)


def consumer_device(bridge: Bridge, device: Device) -> Device:
    """No DLPack consumer knows an added device, so it gets such a tensor on the host."""
    return device if device.is_gpu else bridge.find_device("cpu")


def dlpack_stream(stream: int | None, device: Device) -> int | None:
    """The CUstream that the keyword of `__dlpack__` names, if any."""
    if stream == _NO_STREAM:
        return None
    if not device.is_gpu:
        if stream is not None:
            raise ValueError("a tensor on the host has no stream. Pass stream=None.")
        return None
    if stream is not None and stream <= 0:
        raise ValueError(f"DLPack forbids stream={stream}. Pass 1 for the default stream.")
    # Gangway's threads cannot name this thread's stream, but the legacy one orders with it.
    return _LEGACY_STREAM if stream in (None, _PER_THREAD_STREAM) else stream


def make_tensor(bridge: Bridge, handle: Handle, label: Label | None) -> Tensor:
    if label is None:
        return Tensor(bridge, handle)
    tensor = _LabelledTensor(bridge, handle)
    tensor._label = label
    return tensor


_native.set_tensor_class(Tensor)
