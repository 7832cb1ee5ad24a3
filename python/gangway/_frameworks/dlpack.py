"""Any other DLPack producer, and bare capsules. A Tensor is a producer itself."""

import contextlib
from typing import Any

from gangway import _narrow, _native, _numpy
from gangway._frameworks import numpy
from gangway._frameworks.protocol import Source
from gangway._native import Bridge, Device
from gangway._tensor import DL_CPU, DL_CUDA, DL_CUDA_MANAGED, Tensor, make_tensor


class DLPack(Source):
    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        if hasattr(x, "__dlpack__"):
            try:
                x = _request_capsule(bridge, x, device, copy)
            except TypeError:  # Arrow's, for one, has no form for booleans, strings or nulls.
                if not _numpy.is_array_like(x):
                    raise
                return numpy.FRAMEWORK.adopt(bridge, x, device, copy)
        elif type(x).__name__ != "PyCapsule":
            raise TypeError(
                f"cannot make a tensor of a {type(x).__name__}. Pass a framework's dense tensor, "
                "or an object with __dlpack__, __array__ or the buffer protocol."
            )
        copied = _native.is_copied(x)
        if copied and copy is False:
            raise BufferError("the producer made a copy of this tensor. Allow a copy.")
        return make_tensor(bridge, *_narrow.of_capsule(bridge, x)), copied


def stream_for(bridge: Bridge, kind: int | None, ordinal: int) -> dict[str, Any]:
    """The keyword of `__dlpack__` that orders a tensor on that device with Gangway's work."""
    if kind not in (DL_CUDA, DL_CUDA_MANAGED):
        return {}
    return {"stream": bridge.stream(bridge.find_device(f"gpu:{ordinal}"))}


def _request_capsule(
    bridge: Bridge, producer: Any, device: Device | None, copy: bool | None
) -> object:
    """Asks for all that is wanted, and then for less. What is left is the caller's to do."""

    wishes: dict[str, Any] = {"max_version": (1, 3)} | ({} if copy is None else {"copy": copy})
    if device is not None and (device.is_host or device.is_gpu):
        there = (DL_CUDA if device.is_gpu else DL_CPU, device.ordinal)
        with contextlib.suppress(TypeError, BufferError):
            return producer.__dlpack__(dl_device=there, **wishes, **stream_for(bridge, *there))
    options = stream_for(bridge, *getattr(producer, "__dlpack_device__", lambda: (None, 0))())
    try:
        return producer.__dlpack__(**wishes, **options)
    except TypeError as error:
        if type(error) is not TypeError:  # It is the producer's own, and not about the keywords.
            raise
    return producer.__dlpack__(**options)  # It is older than DLPack 1.0.


FRAMEWORK = DLPack()
