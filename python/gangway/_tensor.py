"""Gangway's own tensor, and its side of the DLPack protocol."""

from typing import Any

import numpy as np

from gangway import _native, _numpy
from gangway._native import Bridge, Handle

DL_CPU, DL_CUDA, DL_CUDA_MANAGED = 1, 2, 13
_LEGACY_STREAM, _PER_THREAD_STREAM, _NO_STREAM = 1, 2, -1


class Tensor:
    """A tensor in any framework's memory, which may still be pending.

    Whatever needs its shape, dtype, device or values waits for it, and raises its op's error.
    """

    __slots__ = ("__weakref__", "_bridge", "_handle")
    __dlpack_c_exchange_api__ = _native.exchange_api

    def __init__(self, bridge: Bridge, handle: Handle) -> None:
        if not isinstance(handle, Handle):
            raise TypeError("make a gangway.Tensor with gangway.as_tensor()")
        self._bridge = bridge
        self._handle = handle

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._handle.shape())

    @property
    def dtype(self) -> str:
        """Such as "float32", "bfloat16" or "string". A value with no dense form is "opaque"."""
        return self._handle.dtype()

    @property
    def device(self) -> str:
        """Where its bytes are: "cpu:0", or "gpu:" and a CUDA ordinal."""
        return str(self._handle.device())

    def numpy(self) -> _numpy.Array:
        """An array that shares its memory if it can. It is read-only if the tensor is."""
        return _numpy.wrap(self._bridge, self._handle, None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _numpy.Array:
        array = _numpy.wrap(self._bridge, self._handle, copy)
        return np.asarray(array, dtype, copy=False if copy is False else None)

    def __bool__(self) -> bool:
        return bool(self.numpy())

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

        Without `max_version` the capsule cannot be marked read-only, so such a tensor is copied.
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
        return self._bridge.to_capsule(self._handle, device, copy, stream, versioned, None)
