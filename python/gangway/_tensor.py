"""Gangway's own tensor, and its side of the DLPack protocol."""

import sys
from typing import Any

import numpy as np

from gangway import _narrow, _native, _numpy
from gangway._narrow import Label
from gangway._native import Bridge, Device, Handle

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
        self._bridge.record_copy(what, True, array.size * wanted.itemsize)
        return array.astype(wanted)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        """Through `__array__`, TensorFlow would keep memory that can still be written."""
        from gangway._frameworks import named

        tf, framework = sys.modules["tensorflow"], named("tensorflow")
        framework.load(self._bridge)
        casts = dtype is not None and tf.as_dtype(dtype).name != self.dtype
        value = self.numpy() if casts else framework.export(self._bridge, self, None, None)
        return tf.convert_to_tensor(value, dtype, name=name)

    def __eq__(self, other: object) -> Any:
        """Compares elements on the host, as NumPy does."""
        return self._compare(np.equal, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(np.not_equal, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __copy__(self) -> "Tensor":
        return self

    def __repr__(self) -> str:
        """Never waits or copies."""
        if not self._handle.is_ready():
            return "<gangway.Tensor, pending>"
        try:
            return (
                f"<gangway.Tensor shape={self.shape} dtype={self.dtype} device={self.device}"
                f" in {self._handle.type()}>"
            )
        except (ValueError, RuntimeError, MemoryError) as error:
            return f"<gangway.Tensor, failed: {error}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._handle.device()
        return (DL_CUDA if device.is_gpu else DL_CPU, device.ordinal)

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
        device = self._handle.device()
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
        if stream == _NO_STREAM:
            stream = None
        elif not device.is_gpu:
            if stream is not None:
                raise ValueError("a tensor on the host has no stream. Pass stream=None.")
        elif stream is None or stream == _PER_THREAD_STREAM:
            # Gangway's threads cannot name this thread's stream, but the legacy one orders with it.
            stream = _LEGACY_STREAM
        elif stream <= 0:
            raise ValueError(f"DLPack forbids stream={stream}. Pass 1 for the default stream.")
        versioned = max_version is not None and max_version[0] >= 1
        return self._to_capsule(self._bridge, device, copy, stream, versioned)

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
        return self._handle, self._label

    def _for(self, plugin: str, *, moves: bool) -> tuple[Handle, Label | None]:
        """`_carried`, but a narrow tensor that stays as it is in its framework needs no carrier."""
        handle = self._handle
        if not handle.is_opaque() or (not moves and handle.type() == plugin):
            return handle, self._label
        return self._carried()

    def _to_numpy(self, bridge: Bridge, copy: bool | None) -> _numpy.Array:
        handle, label = self._carried()
        if label:
            return _narrow.to_numpy(bridge, handle, label, copy)
        return _numpy.wrap(bridge, handle, copy)

    def _to_capsule(
        self, bridge: Bridge, device: Device, copy: bool | None, stream: int | None, versioned: bool
    ) -> object:
        handle, label = self._carried()
        dtype = _narrow.dlpack_type(label, versioned) if label else None
        return bridge.to_capsule(handle, device, copy, stream, versioned, dtype)


class _LabelledTensor(Tensor):
    """Its class keeps the extension module from taking it for its carrier."""

    __slots__ = ("_label",)


def make_tensor(bridge: Bridge, handle: Handle, label: Label | None) -> Tensor:
    if label is None:
        return Tensor(bridge, handle)
    tensor = _LabelledTensor(bridge, handle)
    tensor._label = label
    return tensor


_native.set_tensor_class(Tensor)
