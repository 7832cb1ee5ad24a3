"""What the runtime needs to know of a framework, and of one call of its ops."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gangway._native import Bridge, Handle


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


class Framework(Protocol):
    """A module that adapts a framework. Importing it imports the framework."""

    NAME: str  # of the plugin, and of its tensor type
    IMMUTABLE: bool

    def load(self, bridge: Bridge, /) -> None:
        """Loads its plugin."""

    def adopt(self, bridge: Bridge, tensor: Any, /, *, itself: bool) -> Handle:
        """Shares a tensor. With `itself`, an op's change of shape shows in the caller's object."""

    def wrap(self, handle: Handle, /) -> Any:
        """The framework's Python object for a tensor that is already in the framework."""

    def dtype_name(self, tensor: Any, /) -> str: ...

    def relabel(self, tensor: Any, dtype: str, /) -> Any:
        """The tensor's memory, as another dtype of the same size."""

    def plan(
        self, op: str, args: tuple[Any, ...], attrs: dict[str, Any], runtime: Converter, /
    ) -> Call:
        """Reads a call as the framework's own Python API would."""


def c_function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of a library that is already loaded."""
    function = library[name]
    function.restype = result
    function.argtypes = arguments
    return function


def capsule_pointer(capsule: object, name: bytes | None) -> int:
    """The address that a capsule holds."""
    return int(_get_pointer(capsule, name))


_get_pointer = c_function(
    ctypes.pythonapi, "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
