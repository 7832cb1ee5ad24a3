"""The runtime: conversions, ops and the report."""

import atexit
import contextlib
import json
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast, overload

from gangway import _arguments, _frameworks, _native, _page
from gangway._frameworks import Destination
from gangway._frameworks.protocol import Call, Framework, Ops, Source
from gangway._frameworks.user import Conversion, UserClass
from gangway._kernels import Kernel
from gangway._native import Device
from gangway._numpy import Array
from gangway._tensor import Tensor, consumer_device

_NOTHING = "nothing to do"
_MOST_PLANS = 4096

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

    def to_html(self, title: str = "Gangway's report") -> str:
        """One page that needs no other file."""
        return _page.render(self.to_dict(), title)


class Runtime:
    """A bridge with a policy and a report of its own. Its methods are thread-safe.

    `fallback_ops` names the ops that may fall back, by default all. Whatever is forbidden raises.
    It has the machine's GPUs, or those of the driver that GANGWAY_CUDA_DRIVER names.
    `trace_path` gets a timeline for Perfetto, which is up to date after `synchronize` and at exit.
    Beyond `max_pending_ops` pending ops, or `max_pending_bytes` of their inputs, `execute` waits.

    `verify` runs the framework's op beside each native call, puts what differs in the report's
    `mismatches`, and goes on with the framework's result. `tolerances` gives `(relative, absolute)`
    by dtype. The ops that `force_fallback` names or matches pass over their native kernels.
    """

    # Slots stay quick to read in the default runtime, which changes its class.
    _STATE = (
        "_bridge",
        "_destinations",
        "_sources",
        "_plugins",
        "_plans",
        "_front_ends",
        "_kernels",
        "_native_ops",
        "_conversions",
    )
    __slots__ = (*_STATE, "__dict__", "__weakref__")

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
        verify: bool = False,
        tolerances: Mapping[Any, tuple[float, float]] | None = None,
        force_fallback: Iterable[str] = (),
    ) -> None:
        if min(max_pending_ops, max_pending_bytes) < 1:
            raise ValueError("max_pending_ops and max_pending_bytes must each be at least 1")
        self._bridge = _native.Bridge(
            None if fallback_ops is None else _names(fallback_ops),
            allow_copies,
            allow_host_syncs,
            allow_host_placement,
            os.fsencode(trace_path or ""),
            max_pending_ops,
            max_pending_bytes,
            bool(verify),
            {
                _frameworks.dtype_name(key): _tolerance(each)
                for key, each in (tolerances or {}).items()
            },
            _names(force_fallback),
        )
        # Those that are loaded: by the name that `convert` takes, by tensor class, and by plugin.
        self._destinations: dict[str, Framework] = {}
        self._sources: dict[type, Source] = {}
        self._plugins: dict[str, Ops] = {}
        # By signature, the op and the results of calls that need no reading: see `execute`.
        self._plans: dict[Hashable, tuple[str, list[int | None] | None]] = {}
        self._front_ends: dict[str, Any] = {}  # what each has made for it, by its module
        self._kernels: dict[tuple[str, str], Kernel] = {}
        self._native_ops: set[str] = set()  # that the user has given kernels, in any language
        self._conversions: dict[type, list[Conversion]] = {}

    def as_tensor(self, x: object) -> Tensor:
        """Shares an array, a framework's tensor, a DLPack producer or capsule, or an array-like.

        A TensorFlow variable gives a snapshot. Numbers, strings and lists are read as NumPy does.
        """
        source = self._sources.get(type(x)) or self._source(x)
        return source.adopt(self._bridge, x, None, None)[0]

    def from_dlpack(
        self, x: object, *, device: str | None = None, copy: bool | None = None
    ) -> Tensor:
        """`as_tensor`, for what is a tensor or a capsule already.

        `device` and `copy` are as in `convert`. A DLPack producer is asked to meet them first.
        """
        kind = type(x)
        if not hasattr(kind, "__dlpack__") and issubclass(kind, _frameworks.LITERALS):
            raise TypeError(f"a {kind.__name__} is no DLPack producer. Use as_tensor().")
        if device is not None or copy is not None:
            return self.convert(x, "gangway", device=device, copy=copy)
        return (self._sources.get(kind) or self._source(x)).adopt(self._bridge, x, None, None)[0]

    @overload
    def convert(
        self,
        x: object,
        to: Literal["numpy"],
        *,
        device: str | None = None,
        copy: bool | None = None,
    ) -> Array: ...
    @overload
    def convert(
        self,
        x: object,
        to: Literal["gangway"],
        *,
        device: str | None = None,
        copy: bool | None = None,
    ) -> Tensor: ...
    @overload
    def convert(
        self, x: object, to: Destination, *, device: str | None = None, copy: bool | None = None
    ) -> Any: ...
    def convert(
        self, x: object, to: Destination, *, device: str | None = None, copy: bool | None = None
    ) -> Any:
        """`x` as a tensor of `to`, on `device` or else where its bytes are.

        It shares memory whenever it can. With `copy=True` it never does, and with `copy=False` it
        raises BufferError rather than copy. TensorFlow and JAX get a copy of memory that the
        caller can write, unless `copy=False` gives their word that they will not.
        """
        if copy is not None and not isinstance(copy, bool):
            raise TypeError(f"copy is {copy!r}, but must be True, False or None")
        destination = self._destinations.get(to) or self._destination(to)
        place = None if device is None else self._device(device)
        if not isinstance(x, Tensor):
            source = self._sources.get(type(x)) or self._source(x)
            wish = place if destination.moves_at_source else None
            x, copied = source.adopt(self._bridge, x, wish, copy)
            copy = None if copied else copy
        return destination.export(self._bridge, x, place, copy)

    def explain(self, x: object, to: Destination, *, device: str | None = None) -> Plan:
        """What `convert` would do, without doing it."""
        destination = self._destination(to)
        tensor, legs = self._source(x).explain_adopt(self._bridge, x)
        legs += destination.explain_export(self._bridge, tensor, self._device(device))
        steps, reasons = "", list[str]()
        for more_steps, more_reasons in legs:
            if reasons == ["strings"] and more_reasons:
                steps, reasons = "", []  # Reading them is part of the copy that the report counts.
            if more_steps.strip() != _NOTHING:
                steps, reasons = steps + more_steps, reasons + more_reasons
        return Plan(len(reasons), ", ".join(reasons) or None, steps or _NOTHING)

    def execute(self, op: str, /, *args: object, **attrs: object) -> Any:
        """Runs an op such as "tf.AddV2", "aten::add.Tensor" or "onnx.Add" on any tensors.

        Arguments are as `tf.raw_ops` or `torch.ops.aten` takes them, or as ONNX's inputs and
        attributes. Returns a `Tensor`, a scalar, a list of them, a tuple if the op has several
        results, or None if it has none.

        `into` is a tensor, or a list of them, that the op's first results are to be written into.

        The op has finished if it writes, is stateful or random, or touches memory that the caller
        can write. On a GPU that means that it is ordered with the caller's stream. The results of
        any other op may be pending.
        """
        key = str(op), _arguments.signature((*args, *attrs.items()) if attrs else args)
        if known := self._plans.get(key):
            return self._bridge.execute(known[0], args, attrs, known[1], self._lower)
        named = {name: _arguments.with_arrays(self, value) for name, value in attrs.items()}
        into = named.pop("into", None)
        call = self._owner(op).plan(op, _arguments.with_arrays(self, args), named, self)
        if into is not None:
            call.attrs["into"] = into
        result = self._issue(call)
        if _arguments.is_as_given(call, args, attrs):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = call.op, call.results
        return result

    def add_kernel(
        self,
        op: str,
        function: Callable[..., Any],
        *,
        on_gpu: bool = False,
        device: str | None = None,
        replace: bool = False,
    ) -> None:
        """Gives `op` a native kernel, for the host, for GPUs, or for the kind that `device` names.

        It runs on the thread that calls.
        It gets the op's arguments in the order of its schema, with defaults filled in and tensors
        as `Tensor`s. It returns what `as_tensor` takes, or a tuple for several results. To let the
        call fall back it returns `NotImplemented`, or a `Decline`.
        """
        self._owner(op)
        op = op.removesuffix(".default")
        kernel = Kernel(self, op, function)
        if on_gpu and device is not None:
            raise ValueError("give on_gpu or device, and not both")
        kind = "gpu" if on_gpu else device or "cpu"
        self._bridge.add_kernel(op, kernel, kind, replace)
        self._kernels[op, kind] = kernel
        self._native_ops.add(op)

    def load_kernels(self, path: str | os.PathLike[str]) -> list[str]:
        """Adds a library's devices and kernels (see gangway/kernel_abi.h), and gives their ops."""
        _frameworks.before_kernel_library(self._bridge)
        ops = self._bridge.load_kernels(os.fsencode(path))
        self._native_ops.update(ops)
        return ops

    def add_conversion(
        self, cls: type, function: Callable[[Any], Any], *, copies: bool = False
    ) -> None:
        """Lets objects of `cls` stand wherever tensors do.

        `function` returns what `as_tensor` takes, which shares the object's memory unless `copies`
        is set. It may return `NotImplemented` or a `Decline`, and the class's next one is tried.
        """
        if not isinstance(cls, type) or not callable(function):
            raise TypeError("add_conversion takes a class and a function")
        if issubclass(Tensor, cls) or cls in _frameworks.BUILT_IN:
            raise TypeError(f"Gangway reads a {cls.__name__} itself. Name a class of your own.")
        self._conversions.setdefault(cls, []).append(Conversion(function, copies))
        self._sources.clear()
        self._plans.clear()

    @contextlib.contextmanager
    def capture(
        self,
        folder: str | os.PathLike[str],
        *,
        calls_per_signature: int = 2,
        signatures_per_op: int = 64,
    ) -> Iterator[None]:
        """Saves some calls of each op in the block, with the framework's results, for `replay`.

        The folder must be new, empty, or a capture, which this adds to when the block ends.
        """
        if min(calls_per_signature, signatures_per_op) < 1:
            raise ValueError("calls_per_signature and signatures_per_op must each be at least 1")
        self._bridge.start_capture(os.fsencode(folder), calls_per_signature, signatures_per_op)
        try:
            yield
        finally:
            self._bridge.finish_capture()

    def synchronize(self) -> None:
        """Waits for every op issued so far, and brings the trace up to date."""
        self._bridge.synchronize()

    def report(self) -> Report:
        """What has happened since the last reset. An op that is still pending may be missing."""
        return Report(*self._bridge.report(False))

    def reset_report(self) -> Report:
        """Returns the report, and starts a new one."""
        return Report(*self._bridge.report(True))

    def _destination(self, name: str) -> Framework:
        """Imports a framework and loads its plugin, the first time."""
        if name not in self._destinations:
            if name not in _frameworks.DESTINATIONS:
                choices = _frameworks.DESTINATIONS
                raise ValueError(f"cannot convert to {name!r}. The choices are {choices}.")
            self._destinations[name] = _frameworks.load(name, self._bridge)
        return self._destinations[name]

    def _user_class(self, kind: type) -> UserClass | None:
        conversions = next(filter(None, map(self._conversions.get, kind.__mro__)), None)
        return UserClass(conversions, self._source) if conversions else None

    def _source(self, x: object) -> Source:
        if self._conversions and (source := self._user_class(type(x))):
            return source
        if name := _frameworks.of_class(x):
            return self._sources.setdefault(type(x), self._destination(name))
        return _frameworks.by_protocol(x)

    def _owner(self, op: str) -> Ops:
        return self._plugin(_frameworks.owner_of(op))

    def _plugin(self, name: str) -> Ops:
        if name not in self._plugins:
            self._plugins[name] = _frameworks.load_ops(name, self._bridge)
        return self._plugins[name]

    def _device(self, name: str | None) -> Device | None:
        return None if name is None else self._bridge.find_device(str(name))

    def _issue(self, call: Call, here: bool = False) -> Any:
        """With `here` it runs on this thread, which is quicker, and which a signal cannot leave."""
        return self._bridge.execute(call.op, call.args, call.attrs, call.results, self._lower, here)

    def _lower(self, op: str, value: object) -> Any:
        return _arguments.lower(self, self._owner(op), value)


def _names(ops: Iterable[str]) -> list[str]:
    return [ops] if isinstance(ops, str) else list(ops)


def _tolerance(given: Any) -> tuple[float, float]:
    try:
        relative, absolute = given
        return float(relative), float(absolute)
    except (TypeError, ValueError):
        raise TypeError(f"a tolerance is a pair (relative, absolute), not {given!r}") from None


class _Unstarted(Runtime):
    """The default runtime until its first use. Its methods are the module's functions."""

    lock = threading.RLock()

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        with _Unstarted.lock:
            if type(self) is _Unstarted and not name.startswith("__"):
                Runtime.__init__(self)
                self.__class__ = Runtime  # type: ignore[assignment]
        return object.__getattribute__(self, name)


DEFAULT: Runtime = _Unstarted()


def _forget_inherited_default() -> None:
    _Unstarted.lock = threading.RLock()
    if type(DEFAULT) is _Unstarted or DEFAULT._bridge.is_inherited:
        for name in Runtime._STATE:
            with contextlib.suppress(AttributeError):
                delattr(DEFAULT, name)
        DEFAULT.__class__ = _Unstarted


os.register_at_fork(after_in_child=_forget_inherited_default)


def export_for_exchange(tensor: Tensor) -> object:
    """For the C exchange API: a capsule that is ready on the default runtime's stream."""
    device = consumer_device(DEFAULT._bridge, tensor._handle.device())
    return tensor._to_capsule(DEFAULT._bridge, device, None, None, True)
