"""NumPy's arrays, and whatever else NumPy can read: numbers, strings, lists and array-likes."""

from typing import Any

import numpy as np

from gangway import _narrow, _numpy
from gangway._frameworks.protocol import Framework
from gangway._narrow import Leg, leg
from gangway._native import Bridge, Device
from gangway._tensor import Tensor, make_tensor
from gangway._values import dense_type


class NumPy(Framework):
    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        x = read(bridge, x, copy)
        is_array = isinstance(x, np.ndarray)
        if copy is False and not is_array:
            raise BufferError(f"a {type(x).__name__} has no memory to share. Allow a copy.")
        array, label = _narrow.of_array(_numpy.as_array(bridge, x))
        reason = _numpy.copy_reason(array)
        if reason and (copy is False or not bridge.allows_copies):
            raise BufferError(f"cannot share this {array.dtype} array ({reason}). Allow a copy.")
        handle = _numpy.adopt(bridge, array, private=not is_array)
        return make_tensor(bridge, handle, label), is_array and reason is not None

    def explain_adopt(self, bridge: Bridge, x: Any, /) -> tuple[Tensor, list[Leg]]:
        if not isinstance(x, np.ndarray) and _numpy.is_array_like(x):
            array, copied = _numpy.read_array_like(x)
            tensor, legs = self.explain_adopt(bridge, array)
            return tensor, [leg(f"{type(x).__name__} -> numpy on cpu:0", "packed")] * copied + legs
        reason = _numpy.copy_reason(x) if isinstance(x, np.ndarray) else None
        if not reason:
            return super().explain_adopt(bridge, x)
        # What the copy would be like, in memory that nothing touches.
        like, label = _narrow.of_array(
            np.array(b"") if reason == "strings" else _numpy.aligned_like(x)
        )
        tensor = make_tensor(bridge, _numpy.adopt(bridge, like, private=True), label)
        return tensor, [leg("numpy -> gangway on cpu:0", reason)]

    def export(
        self, bridge: Bridge, tensor: Tensor, device: Device | None, copy: bool | None, /
    ) -> _numpy.Array:
        _refuse_device(device)
        return tensor._to_numpy(bridge, copy)

    def explain_export(self, bridge: Bridge, tensor: Tensor, device: Device | None, /) -> list[Leg]:
        _refuse_device(device)
        host = bridge.find_device("cpu")
        handle, label = tensor._carried()
        legs: list[Leg] = []
        if label:
            handle, legs = _narrow.explain(bridge, handle, label, "numpy", host)
        else:
            _numpy.dtype_for(handle)
        return [*legs, bridge.explain(handle, dense_type(handle, host), host)]


def read(bridge: Bridge, x: Any, copy: bool | None) -> Any:
    """The array of an array-like, on the record if it is a copy. Anything else stays as it is."""
    if isinstance(x, np.ndarray) or not _numpy.is_array_like(x):
        return x
    array, copied = _numpy.read_array_like(x)
    if copied and copy is False:
        raise BufferError(f"this {type(x).__name__} has no one array to share. Allow a copy.")
    if copied:
        bridge.record_copy(f"make one array of this {type(x).__name__}", "packed", array.nbytes)
    return array


def _refuse_device(device: Device | None) -> None:
    if device is not None and not device.is_host:
        raise BufferError(f"NumPy cannot hold a tensor on {device}. Leave out the device.")


FRAMEWORK = NumPy()
