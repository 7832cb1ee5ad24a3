"""Dtypes that the library's dense tensors do not store as the frameworks do.

These are the dtypes of under 8 bits, which the library packs, and TensorFlow's quantised ones. Such
a tensor crosses as a tensor of plain integers, its carrier, with a label that says what they mean.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from gangway import _native, _numpy
from gangway._native import Bridge, Device, ElementType, Handle

if TYPE_CHECKING:
    from gangway._frameworks.protocol import Plugin

Leg = tuple[str, list[str]]  # a part of a plan: its steps as text, and the reason for each copy

FLOAT4 = "float4_e2m1fn"
FLOAT4_PAIR = "float4_e2m1fn_x2"  # PyTorch's, of which each element is two

INTEGERS = {f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (1, 2, 4)}
_BITS = INTEGERS | {FLOAT4: 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}
# They have no scale: TensorFlow's ops take the range as tensors of its own.
_QUANTISED = ("qint8", "quint8", "qint16", "quint16", "qint32")
_KNOWN_TO = {
    "tensorflow": ("int4", "uint4", *_QUANTISED),
    "torch": (*INTEGERS, FLOAT4_PAIR),
}


@dataclass(frozen=True)
class Label:
    dtype: str
    # Each element has the low bits of a byte, or all of it, with the sign extended as PyTorch has
    # it. A packed tensor needs no carrier, and has the dtype itself.
    packing: Literal["padded", "extended", "packed"] = "padded"

    @property
    def carrier(self) -> str:
        return self.dtype[1:] if self.dtype in _QUANTISED else "uint8"


@dataclass(frozen=True)
class Route:
    """How a labelled tensor gets to a framework."""

    dtype: str | None  # there, unless it is the carrier's
    shape: list[int]
    # If it has to be repacked: the bits of its slots before and after, those of its elements, and
    # whether their signs are extended.
    recoding: tuple[int, int, int, bool] | None = None


def leg(step: str, reason: str | None) -> Leg:
    """One step that the library does not take. It shares unless there is a reason to copy."""
    return (f"{step}: copies ({reason})\n", [reason]) if reason else (f"{step}: shares\n", [])


def of_array(array: _numpy.Array) -> tuple[_numpy.Array, Label | None]:
    """The array's carrier and label."""
    dtype = array.dtype
    if dtype.kind != "V":
        return array, None
    if dtype.name in _BITS:
        return array.view(np.uint8), Label(dtype.name)
    for name in _QUANTISED:
        if dtype.names == (name,) and dtype == np.dtype([(name, name[1:])]):
            return array.view(name[1:]), Label(name)
    return array, None


def of_capsule(bridge: Bridge, capsule: object) -> tuple[Handle, Label | None]:
    """Imports a DLPack capsule."""
    if name := _native.narrow_name(capsule):
        return bridge.from_capsule(capsule, _native.dtypes["uint8"]), Label(name)
    handle = bridge.from_capsule(capsule, None)
    return handle, of_packed(handle)


def of_packed(handle: Handle) -> Label | None:
    name = handle.dtype()
    return Label(name, "packed") if name in _BITS else None


def pack(bridge: Bridge, handle: Handle, label: Label) -> Handle:
    """The tensor in the library's own dtype."""
    if label.packing == "packed":
        return handle
    if (bits := _BITS.get(label.dtype)) not in (2, 4):
        raise BufferError(f"cannot pack a tensor of {label.dtype}. Widen it first.")
    shape = handle.shape()
    packed = bridge.recode(handle, 8, bits, bits, False, [(math.prod(shape) * bits + 7) // 8])
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return cast(Handle, packed.view(_native.dtypes[label.dtype], shape, strides, None))


def of_opaque(handle: Handle) -> Label | None:
    """The label of a value that the library knows only as a framework's own."""
    if not handle.is_opaque() or handle.type() not in _KNOWN_TO:
        return None
    try:
        name = _plugin(handle).dtype_name(_plugin(handle).wrap(handle.borrow()))
    except RuntimeError:  # It cannot be borrowed, so it is made of other tensors.
        return None
    if name not in _KNOWN_TO[handle.type()]:
        return None
    return Label(name, "extended" if handle.type() == "torch" else "padded")


def carrier_of_opaque(bridge: Bridge, handle: Handle, label: Label) -> Handle:
    plugin = _plugin(handle)
    plugin.load(bridge)
    return plugin.adopt_itself(bridge, plugin.relabel(plugin.wrap(handle.borrow()), label.carrier))


def _plugin(handle: Handle) -> "Plugin":
    from gangway._frameworks import named

    return cast("Plugin", named(handle.type()))


def route(handle: Handle, label: Label, to: str) -> Route:
    """Raises BufferError if `to` has no dtype for the elements."""
    name, shape, packed = label.dtype, handle.shape(), label.packing == "packed"
    if name in _QUANTISED:
        return Route(name if to == "tensorflow" else None, shape)
    if to == "torch" and name == FLOAT4:
        if not shape or shape[-1] % 2:
            raise BufferError(
                f"PyTorch stores {name} in pairs along the last dimension, so it cannot hold the "
                f"shape {tuple(shape)}. Pad the tensor, or widen its dtype."
            )
        shared = packed and handle.device().is_host
        recoding = None if shared else (4 if packed else 8, 4, 4, False)
        return Route(FLOAT4_PAIR, [*shape[:-1], shape[-1] // 2], recoding)
    if to == "numpy" and name == FLOAT4_PAIR:
        return Route(FLOAT4, [*shape[:-1], 2 * shape[-1]] if shape else [2], (4, 8, 4, False))
    if not (_numpy.has_ml_dtype(name) if to == "numpy" else name in _KNOWN_TO[to]):
        raise BufferError(f"{to} has no dtype {name}. Widen the tensor first, as with astype().")
    extend = to == "torch" and name.startswith("int") and label.packing != "extended"
    if packed or extend:
        return Route(name, shape, (_BITS[name] if packed else 8, 8, _BITS[name], extend))
    return Route(name, shape)


def carry(
    bridge: Bridge, handle: Handle, route: Route, copy: bool | None
) -> tuple[Handle, bool | None]:
    """The carrier as its destination stores it, and what remains of `copy`."""
    if route.recoding:
        if copy is False:
            raise BufferError(
                f"cannot share the tensor as {route.dtype}, which stores its elements differently "
                "(format). Allow a copy."
            )
        return bridge.recode(handle, *route.recoding, route.shape), None
    if handle.dtype() == FLOAT4:
        strides = [int(np.prod(route.shape[dim + 1 :])) for dim in range(len(route.shape))]
        handle = handle.view(_native.dtypes["uint8"], route.shape, strides, None) or handle
    return handle, copy


def explain(
    bridge: Bridge, handle: Handle, label: Label, to: str, device: Device | None
) -> tuple[Handle, list[Leg]]:
    """The copies that `carry` would make, and a carrier like the one that it would give."""
    way = route(handle, label, to)
    if not way.recoding:
        return carry(bridge, handle, way, None)[0], []
    moves = not (device or handle.device()).is_host
    legs = [bridge.explain(handle, "dense_host", bridge.find_device("cpu"))] if moves else []
    legs.append(leg(f"{label.dtype} -> {way.dtype}", "format"))
    return _numpy.adopt(bridge, _numpy.aligned_like(np.empty(1, np.uint8)), private=True), legs


def to_numpy(bridge: Bridge, handle: Handle, label: Label, copy: bool | None) -> _numpy.Array:
    way = route(handle, label, "numpy")
    array = _numpy.wrap(bridge, *carry(bridge, handle, way, copy))
    return array.view(_numpy.ml_dtype(way.dtype)) if way.dtype else array


def dlpack_type(label: Label, versioned: bool) -> ElementType | None:
    """What the carrier is exported as, unless that is its own dtype."""
    if label.packing == "packed" or label.dtype in _QUANTISED:
        return None
    if label.dtype == FLOAT4_PAIR:
        return _native.float4_pair
    if not versioned:
        raise BufferError(
            f"each {label.dtype} element has a byte to itself, which this consumer's DLPack cannot "
            "say. Use gangway.convert(), or pass max_version=(1, 1)."
        )
    return _native.dtypes[label.dtype]
