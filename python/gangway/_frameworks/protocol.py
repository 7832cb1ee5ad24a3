"""What the runtime needs to know of a framework, and of one call of its ops."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gangway import _narrow
from gangway._narrow import Leg
from gangway._native import Bridge, Device, Handle
from gangway._tensor import Tensor


@dataclass(slots=True)
class Call:
    """A call of an op. Its arguments are tensors of any framework, plain values, and lists."""

    op: str
    args: list[Any]
    attrs: dict[str, Any]
    # For each result, None if it is a tensor, or the length of its list. With no such knowledge,
    # the call has to wait for its results.
    results: list[int | None] | None


@dataclass(frozen=True, slots=True)
class StandIn:
    """A tensor that takes the place of an argument, which a write to it would not reach."""

    tensor: Any
    reason: str


class Converter(Protocol):
    """The part of a runtime that reading a call may need."""

    def convert(
        self, x: object, to: Any, *, device: str | None = None, copy: bool | None = None
    ) -> Any: ...

    @property
    def _bridge(self) -> Bridge: ...


class Source(ABC):
    """A kind of tensor that Gangway takes. `device` and `copy` are as in `Runtime.convert`."""

    @abstractmethod
    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        """Makes a Tensor of `x`, and says if it is a copy. `device` and `copy=True` are wishes."""

    def explain_adopt(self, bridge: Bridge, x: Any, /) -> tuple[Tensor, list[Leg]]:
        """The copies that `adopt` would make, and a tensor like the one that it would give."""
        return self.adopt(bridge, x, None, None)[0], []


class Framework(Source):
    """One that it also gives."""

    # Whether a DLPack producer should be asked to move its tensor, on its way to this framework.
    moves_at_source = False
    why_no_ops = ""  # unless it is a Plugin

    def load(self, bridge: Bridge, /) -> None:
        """Comes before any other method for that bridge, perhaps more than once."""

    @abstractmethod
    def export(
        self, bridge: Bridge, tensor: Tensor, device: Device | None, copy: bool | None, /
    ) -> Any: ...

    @abstractmethod
    def explain_export(
        self, bridge: Bridge, tensor: Tensor, device: Device | None, /
    ) -> list[Leg]: ...


class Ops(ABC):
    """The ops behind one of the library's plugins."""

    name: str  # of the plugin, and of its tensor type

    @abstractmethod
    def plan(
        self, op: str, args: tuple[Any, ...], attrs: dict[str, Any], runtime: Converter, /
    ) -> Call:
        """Reads a call as the framework's own Python API would."""

    @abstractmethod
    def take_narrow(self, bridge: Bridge, tensor: Tensor, /) -> Handle:
        """A tensor of a narrow dtype, as the plugin stores that."""


class Plugin(Framework, Ops):
    """A framework that has both: tensors in Python, and a plugin."""

    def __init__(self, name: str, wrap: Callable[[int], Any]) -> None:
        self.name = name
        self.wrap = wrap  # gives the framework's Python object for a C handle, which it borrows

    @abstractmethod
    def adopt_itself(self, bridge: Bridge, tensor: Any, /) -> Handle:
        """Shares a tensor so that an op's change of its shape shows in the caller's object."""

    @abstractmethod
    def dtype_name(self, tensor: Any, /) -> str: ...

    @abstractmethod
    def relabel(self, tensor: Any, dtype: str, /) -> Any:
        """The tensor's memory, as another dtype of the same size."""

    def take_narrow(self, bridge: Bridge, tensor: Tensor, /) -> Handle:
        return self.adopt_itself(bridge, self.export(bridge, tensor, None, None))

    def export(
        self, bridge: Bridge, tensor: Tensor, device: Device | None, copy: bool | None, /
    ) -> Any:
        if not tensor._may_be_narrow:
            return bridge.hand_out(tensor, self.name, device, copy, self.wrap)
        handle, label = tensor._for(self.name, moves=device is not None or bool(copy))
        if not label:
            return bridge.hand_out(handle, self.name, device, copy, self.wrap)
        route = _narrow.route(handle, label, self.name)
        device = device or (handle.device() if route.recoding else None)
        handle, copy = _narrow.carry(bridge, handle, route, copy)
        carrier = bridge.hand_out(handle, self.name, device, copy, self.wrap)
        return self.relabel(carrier, route.dtype) if route.dtype else carrier

    def explain_export(self, bridge: Bridge, tensor: Tensor, device: Device | None, /) -> list[Leg]:
        handle, label = tensor._for(self.name, moves=device is not None)
        if not label:
            return [bridge.explain(handle, self.name, device)]
        carrier, legs = _narrow.explain(bridge, handle, label, self.name, device)
        return [
            *legs,
            bridge.explain(carrier, self.name, device or (handle.device() if legs else None)),
        ]


def c_function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of a library that is already loaded."""
    function = library[name]
    function.restype = result
    function.argtypes = arguments
    return function


def capsule_pointer(capsule: object, name: bytes | None) -> int:
    """The address that a capsule holds."""
    return int(_get_pointer(capsule, name))


capsule_name = c_function(ctypes.pythonapi, "PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_get_pointer = c_function(
    ctypes.pythonapi, "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
