"""An op's arguments: those that the extension module cannot read, and what calls have in common."""

from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gangway import _frameworks, _narrow, _numpy
from gangway._frameworks import numpy
from gangway._frameworks.protocol import Call, Ops, Plugin, StandIn
from gangway._frameworks.user import Argument
from gangway._tensor import Tensor

if TYPE_CHECKING:
    from gangway._runtime import Runtime

_BY_VALUE = frozenset((bool, int, str))
_SCALARS = _BY_VALUE | {float, complex, bytes, type(None)}
_LISTS = frozenset((list, tuple))
_MOST_LEAVES = 64  # of a call whose plan is worth keeping


def with_arrays(runtime: "Runtime", value: Any) -> Any:
    """Replaces each array-like that is no tensor, such as a DataFrame, and each user's object."""
    kind = type(value)
    if kind in _LISTS and not _SCALARS.issuperset(map(type, value)):
        return kind(with_arrays(runtime, item) for item in value)
    if kind in _SCALARS or kind in _LISTS:
        return value
    if runtime._conversions and (source := runtime._user_class(kind)):
        return source.as_argument(runtime._bridge, value)
    return value if _frameworks.is_tensor(value) else numpy.read(runtime._bridge, value, None)


def lower(runtime: "Runtime", plugin: Ops, value: Any) -> Any:
    """A tensor gives its handle and a limit on writes to it. Anything else gives a Python value.

    The limit is None, or says why it cannot be written, or is empty if only its shape is fixed.
    It may also be a function that gives that text.
    """
    if isinstance(value, np.generic):
        return value.item()
    reason = None
    if isinstance(value, StandIn):
        value, reason = value.tensor, value.reason
    if not _frameworks.is_tensor(value):
        return value
    bridge, source = runtime._bridge, runtime._source(value)
    if isinstance(source, Plugin):
        tensor = Tensor(bridge, source.adopt_itself(bridge, value))
    else:
        tensor, _ = source.adopt(bridge, value, None, None)
    handle = tensor._handle
    if tensor._label or (handle.type() != plugin.name and _narrow.of_opaque(handle)):
        return plugin.take_narrow(bridge, tensor), (
            f"this {tensor.dtype} tensor, which {plugin.name} may get as a copy. "
            f'Write to convert(x, "{plugin.name}").'
        )
    if reason := reason or (isinstance(value, np.ndarray) and _numpy.copy_reason(value)) or None:
        return handle, (
            f"this array, which crosses only as a copy ({reason}). Write to a compact copy of the "
            "dtype that the op takes, and assign that back."
        )
    if isinstance(value, Argument):
        return handle, value.why_not_writable
    return handle, None if isinstance(source, Plugin) or isinstance(value, Tensor) else ""


def signature(values: Iterable[Any]) -> Hashable:
    """Equal for two calls that a framework reads alike, if it leaves their arguments as given."""
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind in _BY_VALUE:
            parts.append((kind, value))
        else:
            parts.append(signature(value) if kind in _LISTS else kind)
    return tuple(parts)


def is_as_given(call: Call, args: tuple[Any, ...], attrs: dict[str, Any]) -> bool:
    """Whether the plan passes on the caller's arguments, as it would any with their signature."""
    given, passed = [*args, *attrs.values()], [*call.args, *call.attrs.values()]
    if list(attrs) != list(call.attrs) or signature(given) != signature(passed):
        return False
    pairs = list(zip(leaves(given), leaves(passed), strict=True))
    return len(pairs) <= _MOST_LEAVES and all(a is b and _is_told_by_type(a) for a, b in pairs)


def _is_told_by_type(value: object) -> bool:
    """An array, for one, is cast or not according to its dtype."""
    is_scalar = value is None or type(value) in (*_BY_VALUE, float)
    return is_scalar or isinstance(value, Tensor) or _frameworks.plugin_of(value) is not None


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    """The items of nested lists and tuples, of no subclass."""
    for value in values:
        if type(value) in _LISTS:
            yield from leaves(value)
        else:
            yield value
