"""PyTorch's tensors, and how `torch.ops` reads a call."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gangway import _narrow, _native, _numpy
from gangway._frameworks import is_tensor
from gangway._frameworks.protocol import Call, Converter, Plugin
from gangway._native import Bridge, Device, Handle
from gangway._tensor import Tensor
from gangway._torch_link import aten as _aten
from gangway._torch_link import plugin as _plugin
from gangway._versions import TESTED

_C: Any = torch._C
_STORAGES = (torch.UntypedStorage, torch.storage.TypedStorage)
_OBJECTS = (torch.Generator, torch.Stream, torch.ScriptObject)
_LONGEST_LIST = 64  # of sizes, dimensions and the like, that a tensor may stand for


class Torch(Plugin):
    def load(self, bridge: Bridge, /) -> None:
        bridge.load_plugin(_plugin, 0)
        bridge.use_torch(_aten.objects())

    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        return bridge.adopt_torch(x, False), False

    def adopt_itself(self, bridge: Bridge, tensor: Any, /) -> Handle:
        return bridge.adopt_torch(tensor, True)._handle

    def dtype_name(self, tensor: torch.Tensor, /) -> str:
        return str(tensor.dtype).removeprefix("torch.") if tensor.layout == torch.strided else ""

    def relabel(self, tensor: torch.Tensor, dtype: str, /) -> Any:
        return tensor.view(getattr(torch, dtype))

    def plan(
        self, op: str, args: tuple[Any, ...], attrs: dict[str, Any], runtime: Converter, /
    ) -> Call:
        given = Call(op, list(args), dict(attrs), None)
        if "." not in op and _has_overloads(op):
            op = _choose_overload(given, runtime)
        schema = _describe(op)
        for each in _given_tensors(schema, given):
            each.set(given, _as_numbers(each.of(given), each.type, runtime))
        for each in schema.devices:
            # The current device is this thread's, and the op may run on another.
            if str(each.of(given)) == "cuda" and torch.cuda.is_available():
                each.set(given, f"cuda:{torch.cuda.current_device()}")
        named = {name: _value(value) for name, value in given.attrs.items()}
        return Call(op.removesuffix(".default"), _value(given.args), named, schema.results)


FRAMEWORK = Torch("torch", _aten.wrap)


@dataclass(frozen=True)
class _Parameter:
    position: int
    name: str
    type: str  # without any Optional

    def of(self, call: Call) -> Any:
        is_positional = self.position < len(call.args)
        return call.args[self.position] if is_positional else call.attrs.get(self.name)

    def set(self, call: Call, value: Any) -> None:
        if self.position < len(call.args):
            call.args[self.position] = value
        else:
            call.attrs[self.name] = value


@dataclass(frozen=True)
class _Schema:
    results: list[int | None] | None  # as in Call
    numeric: list[_Parameter]  # numbers, and lists of them
    devices: list[_Parameter]


@functools.lru_cache(4096)
def _describe(op: str) -> _Schema:
    name, _, overload = op.removesuffix(".default").partition(".")
    try:
        schema = _C._get_schema(name, overload)
    except RuntimeError:
        return _Schema(None, [], [])  # The library says what is wrong with the name.
    numeric, devices = [], []
    for position, each in enumerate(schema.arguments):
        kind = str(each.type)
        kind = kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind
        if kind.removeprefix("List[").removesuffix("]") in ("number", "int", "float", "bool"):
            numeric.append(_Parameter(position, each.name, kind))
        elif kind == "Device":
            devices.append(_Parameter(position, each.name, kind))
    kinds = [str(each.type) for each in schema.returns]
    # Some results of these may be undefined tensors, which are None.
    may_omit = len(kinds) > 1 and ("backward" in name or "::_" in name)
    known = kinds and set(kinds) == {"Tensor"} and not may_omit
    return _Schema([None] * len(kinds) if known else None, numeric, devices)


def _given_tensors(schema: _Schema, call: Call) -> list[_Parameter]:
    """The parameters that take numbers, and were given tensors. `torch.ops` reads those."""

    def has_tensor(value: object) -> bool:
        return any(map(is_tensor, value)) if isinstance(value, list | tuple) else is_tensor(value)

    return [each for each in schema.numeric if has_tensor(each.of(call))]


def _as_numbers(value: Any, kind: str, runtime: Converter) -> Any:
    if kind.startswith("List["):
        items = runtime.convert(value, "numpy").tolist() if is_tensor(value) else value
        if not isinstance(items, list | tuple):
            return items
        return [_as_numbers(item, kind[len("List[") : -1], runtime) for item in items]
    array = runtime.convert(value, "numpy") if is_tensor(value) else None
    return array.item() if array is not None and array.size == 1 else value


def _with_stand_ins(value: Any, stand_in: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_stand_ins(item, stand_in) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return stand_in(value) if is_tensor(value) else value


def _choose_overload(call: Call, runtime: Converter) -> str:
    """The overload that `torch.ops` would choose, which goes by the kinds of the arguments."""
    op = call.op

    def resolve(stand_in: Any) -> str | None:
        positional = _with_stand_ins(call.args, stand_in)
        named = {name: _with_stand_ins(value, stand_in) for name, value in call.attrs.items()}
        try:
            return f"{op}.{_C._jit_resolve_packet(op, *positional, **named)}"
        except RuntimeError:
            return None

    def if_it_could_be_numbers(tensor: Any) -> Any:
        shape = tuple(getattr(tensor, "shape", (0, 0)))
        is_short = len(shape) <= 1 and sum(shape) <= _LONGEST_LIST
        return runtime.convert(tensor, "torch") if is_short else _ANY_TENSOR

    # Only a tensor that stands for numbers has to be looked at, and so waited for.
    chosen = resolve(lambda _: _ANY_TENSOR)
    if chosen is None or _given_tensors(_describe(chosen), call):
        chosen = resolve(if_it_could_be_numbers) or chosen
    if chosen is None and not _C._dispatch_has_kernel(op):
        names = sorted(each.overload_name or "default" for each in _schemas(op))
        raise ValueError(
            f"no overload of {op} takes these arguments. Name one to see why: {', '.join(names)}."
        )
    return chosen or op


@functools.lru_cache(4096)
def _has_overloads(op: str) -> bool:
    return any(schema.overload_name for schema in _schemas(op))


def _schemas(op: str) -> list[_C.FunctionSchema]:
    return list(_C._jit_get_schemas_for_operator(op))


_ANY_TENSOR = torch.empty(2, device="cpu")


def _value(value: Any) -> Any:
    if isinstance(value, (list, tuple, range)):
        return [_value(item) for item in value]
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        name = str(value).removeprefix("torch.")
        return name if name in _narrow.INTEGERS else _native.dtypes.get(name, name)
    if isinstance(value, _STORAGES):
        storage = getattr(value, "_untyped_storage", value)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    if isinstance(value, _OBJECTS):
        return _aten.carry(value)
    return str(value) if isinstance(value, torch.device) else value


def _check_read_only_memory_is_safe() -> None:
    """Copy-on-write has changed before, in a way that compiled and then protected nothing."""
    bridge = Bridge(None, True, True, True, b"", 1, 1, False, {}, [])
    FRAMEWORK.load(bridge)
    array = np.zeros(16, np.float32)
    array.flags.writeable = False
    FRAMEWORK.export(bridge, Tensor(bridge, _numpy.adopt(bridge, array)), None, None).add_(1)
    if array.any():
        raise ImportError("it would write read-only memory")


if torch.__version__ not in TESTED["torch"]:
    _check_read_only_memory_is_safe()
