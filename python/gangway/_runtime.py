"""The runtime: conversions, ops and the report."""

import atexit
import contextlib
import importlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, cast, get_args

import numpy as np

from gangway import _narrow, _native, _numpy
from gangway._arguments import Arguments
from gangway._foreign import framework_of, is_tensor
from gangway._framework import Call, Framework
from gangway._native import Device, Handle
from gangway._tensor import DL_CPU, DL_CUDA, DL_CUDA_MANAGED, Tensor, make_tensor

Destination = Literal["numpy", "torch", "tensorflow", "gangway"]

_DESTINATIONS = get_args(Destination)
_SCALARS = (int, float, complex, str, bytes)
_FOR_NUMPY = (np.ndarray, np.generic, list, tuple, *_SCALARS)
_NOTHING = "nothing to do"

atexit.register(_native.shutdown)


@dataclass(frozen=True)
class Plan:
    """What a conversion would do. It prints as one line for each step. Only `explain` makes one."""

    copies: int
    reason: str | None  # why it copies, such as "misaligned"
    _steps: str = field(repr=False)

    def __str__(self) -> str:
        return self._steps.rstrip()


class Report:
    """Every fallback, copy and host wait so far. It prints as a table. Only a runtime makes one."""

    def __init__(self, table: str, as_json: str) -> None:
        self._table = table
        self._json = as_json

    def __repr__(self) -> str:
        return self._table.rstrip()

    def to_dict(self) -> dict[str, Any]:
        """The report's JSON."""
        return cast(dict[str, Any], json.loads(self._json))


class Runtime:
    """A bridge with a policy and a report of its own. Its methods are thread-safe.

    `fallback_ops` names the ops that may fall back, by default all. Whatever is forbidden raises.
    It has the machine's GPUs, or those of the driver that GANGWAY_CUDA_DRIVER names.
    `trace_path` gets a timeline for Perfetto, which is up to date after `synchronize` and at exit.
    Beyond `max_pending_ops` unfinished ops, or `max_pending_bytes` of their inputs, `execute` waits.
    """

    def __init__(
        self,
        *,
        fallback_ops: Iterable[str] | None = None,
        allow_copies: bool = True,
        allow_host_syncs: bool = True,
        allow_host_placement: bool = True,
        trace_path: str | os.PathLike[str] | None = None,
        max_pending_ops: int = 4096,
        max_pending_bytes: int = 1 << 30,
    ) -> None:
        if min(max_pending_ops, max_pending_bytes) < 1:
            raise ValueError("max_pending_ops and max_pending_bytes must each be at least 1")
        if isinstance(fallback_ops, str):
            fallback_ops = [fallback_ops]
        ops = None if fallback_ops is None else list(fallback_ops)
        self._bridge = _native.Bridge(
            ops,
            allow_copies,
            allow_host_syncs,
            allow_host_placement,
            os.fsencode(trace_path or ""),
            max_pending_ops,
            max_pending_bytes,
        )
        self._allow_copies = allow_copies
        self._frameworks: dict[str, Framework] = {}
        self._loading = threading.Lock()
        # The calls, by op and number of tensors, that have proved fit for Bridge.execute_plain.
        self._plain_calls: dict[tuple[str, int], tuple[str, bool]] = {}

    def as_tensor(self, x: object) -> Tensor:
        """Shares an array, a tensor of either framework, or any DLPack producer or capsule.

        A TensorFlow variable gives a snapshot. Numbers, strings and lists are read as NumPy does.
        """
        if (tensor := self._bridge.import_plain(x)) is not None:
            return tensor
        tensor = self._import(x)
        if tensor._bridge is self._bridge:
            return tensor
        return make_tensor(self._bridge, tensor._handle, tensor._label)

    def from_dlpack(
        self, x: object, *, device: str | None = None, copy: bool | None = None
    ) -> Tensor:
        """`as_tensor`, for what is a tensor or a capsule already.

        `device` and `copy` are as in `convert`. A DLPack producer is asked to meet them first.
        """
        if isinstance(x, (list, tuple, *_SCALARS)):
            raise TypeError(f"a {type(x).__name__} is no DLPack producer. Use as_tensor().")
        if device is None and copy is None:
            return self.as_tensor(x)
        return cast(Tensor, self.convert(x, "gangway", device=device, copy=copy))

    def convert(
        self, x: object, to: Destination, *, device: str | None = None, copy: bool | None = None
    ) -> Any:
        """`x` as a tensor of `to`, on `device` or else where its bytes are.

        It shares memory whenever it can. With `copy=True` it never does, and with `copy=False` it
        raises BufferError rather than copy. TensorFlow gets a copy of memory that the caller can
        write, unless `copy=False` gives their word that they will not.
        """
        is_plain = to == "torch" and device is None and copy is None
        if is_plain and (result := self._bridge.export_plain(x)) is not None:
            return result
        if copy is not None and not isinstance(copy, bool):
            raise TypeError(f"copy is {copy!r}, but must be True, False or None")
        if copy is False and isinstance(x, _FOR_NUMPY) and not isinstance(x, np.ndarray):
            raise BufferError(f"a {type(x).__name__} has no memory to share. Allow a copy.")
        if copy and self._allow_copies and _import_copies(x):
            copy = None
        if _is_producer(x):
            x = self._request_capsule(x, device if to == "gangway" else None, copy)
        if _native.is_copied(x):
            if copy is False:
                raise BufferError("the producer made a copy of this tensor. Allow a copy.")
            copy = None
        tensor = self._import(x, may_copy=copy is not False)
        if to == "numpy":
            self._destination(tensor._handle, to, device)
            return tensor._to_numpy(self._bridge, copy)
        handle, label = self._source(tensor, to, device, copy)
        kind, place = self._destination(handle, to, device)
        if to == "gangway":
            if copy or str(place) != str(handle.device()):
                handle = self._bridge.convert(handle, kind, place, copy)
            return make_tensor(self._bridge, handle, label)
        route = label and _narrow.route(handle, label, to)
        if route:
            place = place or (handle.device() if route.recoding else None)
            handle, copy = _narrow.carry(self._bridge, handle, route, copy)
        if to == "torch" and not copy and not handle.is_read_only():
            handle.wait_for_users()  # The caller may write it next.
        framework = self._framework(to)
        result = framework.wrap(self._bridge.convert(handle, kind, place, copy))
        return framework.relabel(result, route.dtype) if route and route.dtype else result

    def explain(self, x: object, to: Destination, *, device: str | None = None) -> Plan:
        """What `convert` would do, without doing it."""
        steps, reasons = "", []
        if reason := _import_copies(x):
            steps, reasons = f"numpy -> gangway on cpu:0: copies ({reason})\n", [reason]
            array = cast(_numpy.Array, x)
            # What the copy would be like, in memory that nothing touches.
            like = np.array(b"") if reason == "strings" else _numpy.aligned_like(array)
            like, label = _narrow.of_array(like)
            x = make_tensor(self._bridge, _numpy.adopt(self._bridge, like, private=True), label)
        handle, label = self._source(self._import(x), to, device, None)
        kind, place = self._destination(handle, to, device)
        legs = []
        if label and to != "gangway":
            route = _narrow.route(handle, label, to)
            if route.recoding:
                place = place or handle.device()
                host = self._bridge.find_device("cpu")
                legs = [self._bridge.explain(handle, "dense_host", host)] if place.is_gpu else []
                legs.append((f"{label.dtype} -> {route.dtype}: copies (format)\n", ["format"]))
                like = _numpy.aligned_like(np.empty(1, np.uint8))
                handle = _numpy.adopt(self._bridge, like, private=True)
            else:
                handle, _ = _narrow.carry(self._bridge, handle, route, None)
        elif to == "numpy":
            _numpy.dtype_for(handle)
        if to != "gangway" or str(place) != str(handle.device()):
            legs.append(self._bridge.explain(handle, kind, place))
        for more_steps, more_reasons in legs:
            if reasons == ["strings"] and more_reasons:
                steps, reasons = "", []  # Reading them is part of the copy that the report counts.
            if not steps or more_steps.strip() != _NOTHING:
                steps, reasons = steps + more_steps, reasons + more_reasons
        return Plan(len(reasons), ", ".join(reasons) or None, steps or _NOTHING)

    def execute(self, op: str, /, *args: object, **attrs: object) -> Any:
        """Runs an op such as "tf.AddV2" or "aten::add.Tensor" on tensors of any framework.

        Arguments are as `tf.raw_ops` or `torch.ops.aten` takes them. Returns a `Tensor`, a scalar,
        a list of them, a tuple if the op has several results, or None if it has none.

        The op has finished if it writes, is stateful or random, or touches memory that the caller
        can write. On a GPU that means that it is ordered with the caller's stream. The results of
        any other op may be pending.
        """
        if not attrs and type(op) is str and (plain := self._plain_calls.get((op, len(args)))):
            result = self._bridge.execute_plain(plain[0], args, plain[1])
            if result is not NotImplemented:
                return result
        if not isinstance(op, str) or not (op.startswith("tf.") or "::" in op):
            raise ValueError(f'{op!r} is not the name of an op, like "tf.AddV2" or "aten::relu"')
        framework = self._framework("tensorflow" if op.startswith("tf.") else "torch")
        call = framework.plan(op, args, attrs, self)
        result = self._issue(framework, call)
        if not attrs and _is_plain(call, args):
            self._plain_calls[op, len(args)] = call.op, framework.IMMUTABLE
        return result

    def synchronize(self) -> None:
        """Waits for every op issued so far, and brings the trace up to date."""
        self._bridge.synchronize()

    def report(self) -> Report:
        """What has happened since the last reset. An op that is still pending may be missing."""
        return Report(*self._bridge.report(False))

    def reset_report(self) -> Report:
        """Returns the report, and starts a new one."""
        return Report(*self._bridge.report(True))

    def _framework(self, name: str) -> Framework:
        """Imports a framework and loads its plugin, the first time."""
        if name not in self._frameworks:
            framework = cast(Framework, importlib.import_module(f"gangway._{name}"))
            with self._loading:
                if name not in self._frameworks:
                    framework.load(self._bridge)
                    self._frameworks[name] = framework
        return self._frameworks[name]

    def _import(self, x: Any, *, may_copy: bool = True, itself: bool = False) -> Tensor:
        """A Tensor is returned as it is, even another runtime's."""
        if isinstance(x, Tensor):
            return x
        if isinstance(x, _FOR_NUMPY):
            array, label = _narrow.of_array(_numpy.as_array(self._bridge, x))
            if not (may_copy and self._allow_copies) and (reason := _numpy.copy_reason(array)):
                raise BufferError(
                    f"cannot share this {array.dtype} array ({reason}). Allow a copy."
                )
            handle = _numpy.adopt(self._bridge, array, private=not isinstance(x, np.ndarray))
            return make_tensor(self._bridge, handle, label)
        if name := framework_of(x):
            return Tensor(self._bridge, self._framework(name).adopt(self._bridge, x, itself=itself))
        if hasattr(x, "__dlpack__"):
            x = self._request_capsule(x)
        elif type(x).__name__ != "PyCapsule":
            raise TypeError(
                f"cannot make a tensor of a {type(x).__name__}. Pass a NumPy array, a dense "
                "PyTorch or TensorFlow tensor, or an object with __dlpack__."
            )
        return make_tensor(self._bridge, *_narrow.of_capsule(self._bridge, x))

    @staticmethod
    def _source(
        tensor: Tensor, to: str, device: str | None, copy: bool | None
    ) -> tuple[Handle, _narrow.Label | None]:
        """What to convert. A narrow tensor that stays in its framework needs no carrier."""
        if device is None and not copy and to in ("gangway", tensor._handle.type()):
            return tensor._handle, tensor._label
        return tensor._carried()

    def _request_capsule(
        self, producer: Any, device: str | None = None, copy: bool | None = None
    ) -> object:
        """Asks for all that is wanted, and then for less. What is left is the caller's to do."""

        def stream_on(kind: int | None, ordinal: int) -> dict[str, Any]:
            if kind not in (DL_CUDA, DL_CUDA_MANAGED):
                return {}
            return {"stream": self._bridge.stream(self._bridge.find_device(f"gpu:{ordinal}"))}

        wishes: dict[str, Any] = {"max_version": (1, 3)} | ({} if copy is None else {"copy": copy})
        if device is not None:
            place = self._bridge.find_device(str(device))
            there = (DL_CUDA if place.is_gpu else DL_CPU, place.ordinal)
            with contextlib.suppress(TypeError, BufferError):
                return producer.__dlpack__(dl_device=there, **wishes, **stream_on(*there))
        options = stream_on(*getattr(producer, "__dlpack_device__", lambda: (None, 0))())
        try:
            return producer.__dlpack__(**wishes, **options)
        except TypeError:  # It is older than DLPack 1.0.
            return producer.__dlpack__(**options)

    def _destination(
        self, handle: Handle, to: str, device: str | None
    ) -> tuple[str, Device | None]:
        """The tensor type and the device to convert to. Waits for the tensor."""
        if to not in _DESTINATIONS:
            raise ValueError(f"cannot convert to {to!r}. The choices are {_DESTINATIONS}.")
        dtype = handle.dtype()
        if to in ("torch", "tensorflow"):
            self._framework(to)
        place = None if device is None else self._bridge.find_device(str(device))
        if to == "numpy":
            if place is not None and place.is_gpu:
                raise BufferError(f"NumPy cannot hold a tensor on {place}. Leave out the device.")
            place = self._bridge.find_device("cpu")
        elif to == "gangway":
            place = place or handle.device()
        else:
            return to, place
        if dtype == "string":
            return "string_host", place
        return "dense_gpu" if place.is_gpu else "dense_host", place

    def _issue(self, framework: Framework, call: Call) -> Any:
        arguments = Arguments(self, framework, call)
        if call.results is None:
            values = self._bridge.execute(call.op, arguments.args, arguments.attrs, None)
        else:
            count = sum(1 if length is None else length for length in call.results)
            flat = iter(self._bridge.execute(call.op, arguments.args, arguments.attrs, count))
            values = [
                next(flat) if length is None else [next(flat) for _ in range(length)]
                for length in call.results
            ]
        arguments.check_shapes()
        results = self._lift(values)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _lift(self, value: Any) -> Any:
        """A result for the caller."""
        if isinstance(value, list):
            return [self._lift(item) for item in value]
        return Tensor(self._bridge, value) if isinstance(value, Handle) else value


def _is_producer(x: object) -> bool:
    """Whether DLPack is the only way to reach it."""
    is_known = isinstance(x, Tensor | np.ndarray) or framework_of(x)
    return not is_known and hasattr(x, "__dlpack__")


def _is_plain(call: Call, args: tuple[Any, ...]) -> bool:
    """Whether the call passes its tensors as they were given, and returns one."""
    return (
        call.results == [None]
        and not call.attrs
        and len(call.args) == len(args) > 0
        and all(a is b for a, b in zip(call.args, args, strict=True))
        and all(map(is_tensor, args))
    )


def _import_copies(x: object) -> str | None:
    return _numpy.copy_reason(x) if isinstance(x, np.ndarray) else None


def leaves(values: Iterable[object]) -> Iterator[Any]:
    """The items of nested lists and tuples."""
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from leaves(value)
        else:
            yield value


_default: Runtime | None = None
_default_lock = threading.Lock()


def _forget_inherited_default() -> None:
    global _default, _default_lock
    _default_lock = threading.Lock()
    if _default is not None and _default._bridge.is_inherited:
        _default = None


os.register_at_fork(after_in_child=_forget_inherited_default)


def default() -> Runtime:
    """The runtime of the module-level functions."""
    global _default
    if _default is None:
        with _default_lock:
            _default = _default or Runtime()
    return _default


def export_for_exchange(tensor: Tensor) -> object:
    """For the C exchange API: a capsule that is ready on the default runtime's stream."""
    return tensor._to_capsule(default()._bridge, tensor._handle.device(), None, None, True)
