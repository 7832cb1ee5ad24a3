"""Adapts PyTorch: see `_framework.Framework`."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gangway import _native
from gangway._framework import Call, Convert, c_function, capsule_pointer
from gangway._native import Bridge, Handle
from gangway._tensor import Tensor

NAME = "torch"
IMMUTABLE = False

_Parameters = list[tuple[int, str]]  # positions and names
_NUMBERS = ("number", "int", "float", "Optional[number]", "Optional[int]", "Optional[float]")

_C: Any = torch._C
_library = ctypes.PyDLL(_C.__file__)
_delete = c_function(_library, "aoti_torch_delete_tensor_object", ctypes.c_int, ctypes.c_void_p)
_duplicate = c_function(
    _library, "aoti_torch_new_tensor_handle", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p
)
_make_capsule = c_function(
    ctypes.pythonapi, "PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3
)


def context() -> int:
    return 0


def adopt(bridge: Bridge, tensor: torch.Tensor, /, *, itself: bool) -> Handle:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise BufferError(
            "this tensor requires grad, and autograd does not cross the bridge. Pass x.detach(), "
            "or work under torch.no_grad()."
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise BufferError(
            "this tensor has a forward-mode tangent, and autograd does not cross the bridge. Pass "
            "x.detach()."
        )
    capsule = _C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor if itself else tensor.detach())
    address = capsule_pointer(capsule, None)
    try:
        return bridge.adopt(NAME, address)
    except (ValueError, RuntimeError, MemoryError):
        _delete(address)
        raise


def wrap(handle: Handle, /) -> Any:
    address = ctypes.c_void_p()
    _duplicate(handle.borrow(), ctypes.byref(address))
    capsule = _make_capsule(address, None, None)
    # The function for a single tensor leaks the handle.
    [tensor] = _C._aoti.alloc_tensors_by_stealing_from_void_ptrs([capsule])
    # An object of the caller's own, to reshape or to give a gradient.
    return tensor.detach()


def plan(op: str, args: tuple[Any, ...], attrs: dict[str, Any], convert: Convert, /) -> Call:
    if "." not in op:
        op = _choose_overload(op, args, attrs)
    results, writes, numbers = _describe(op)
    for i, name in numbers:  # torch.ops takes a tensor of one element for a number.
        if i < len(args) and hasattr(args[i], "__dlpack__"):
            args = (*args[:i], convert(args[i], "numpy").item(), *args[i + 1 :])
        elif name in attrs and hasattr(attrs[name], "__dlpack__"):
            attrs = attrs | {name: convert(attrs[name], "numpy").item()}
    written = tuple(args[i] if i < len(args) else attrs.get(name) for i, name in writes)
    named = {name: _value(value) for name, value in attrs.items()}
    return Call(op.removesuffix(".default"), _value(args), named, results, written)


@functools.lru_cache(4096)
def _describe(op: str) -> tuple[list[int | None] | None, _Parameters, _Parameters]:
    """Call.results, the parameters that the op writes, and those that are numbers."""
    name, _, overload = op.removesuffix(".default").partition(".")
    try:
        schema = _C._get_schema(name, overload)
    except RuntimeError:
        return None, [], []  # The library says what is wrong with the name.
    writes = [(i, each.name) for i, each in enumerate(schema.arguments) if each.is_write]
    numbers = [
        (i, each.name) for i, each in enumerate(schema.arguments) if str(each.type) in _NUMBERS
    ]
    kinds = [str(each.type) for each in schema.returns]
    # Some results of these may be undefined tensors, which are None.
    may_omit = len(kinds) > 1 and ("backward" in name or "::_" in name)
    known = kinds and set(kinds) == {"Tensor"} and not may_omit
    return [None] * len(kinds) if known else None, writes, numbers


def _choose_overload(op: str, args: tuple[Any, ...], attrs: dict[str, Any]) -> str:
    """The overload that `torch.ops` would choose, which goes by the kinds of the arguments."""
    if not _has_overloads(op):
        return op
    try:
        named = {name: _stand_in(value) for name, value in attrs.items()}
        return f"{op}.{_C._jit_resolve_packet(op, *_stand_in(args), **named)}"
    except RuntimeError:
        return op


@functools.lru_cache(4096)
def _has_overloads(op: str) -> bool:
    return any(schema.overload_name for schema in _C._jit_get_schemas_for_operator(op))


_ANY_TENSOR = torch.empty(2, device="cpu")


def _stand_in(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_stand_in(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return _ANY_TENSOR if isinstance(value, Tensor) or hasattr(value, "shape") else value


def _value(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_value(item) for item in value]
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        name = str(value).removeprefix("torch.")
        return _native.dtypes.get(name, name)
    if isinstance(value, torch.Generator):
        if value is torch.default_generator:
            return None
        raise TypeError(
            "a torch.Generator cannot cross the bridge, so random ops use the default one. Leave "
            "it out, and call torch.manual_seed() or torch.set_rng_state(generator.get_state())."
        )
    return str(value) if isinstance(value, torch.device) else value
