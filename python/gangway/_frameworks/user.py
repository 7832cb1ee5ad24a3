"""The classes that `Runtime.add_conversion` has been told of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gangway import _values
from gangway._frameworks.protocol import Source
from gangway._kernels import reason_for_declining
from gangway._narrow import Leg, leg
from gangway._native import Bridge, Device
from gangway._tensor import Tensor


@dataclass(frozen=True)
class Conversion:
    function: Callable[[Any], Any]
    copies: bool


class Argument(Tensor):
    """An op's argument that was an object of such a class."""

    __slots__ = ("_label", "why_not_writable")
    why_not_writable: Callable[[], str]


class UserClass(Source):
    """`source_of` gives the source of what its conversions return."""

    def __init__(
        self, conversions: list[Conversion], source_of: Callable[[object], Source]
    ) -> None:
        self._conversions = sorted(conversions, key=lambda each: each.copies)
        self._source_of = source_of

    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        array, copies = self._unwrap(x, may_copy=copy is not False and bridge.allows_copies)
        tensor, copied = self._source_of(array).adopt(
            bridge, array, device, None if copies else copy
        )
        if copies:
            bridge.record_copy(f"convert a {type(x).__name__}", "format", tensor.nbytes)
        return tensor, copied or copies

    def explain_adopt(self, bridge: Bridge, x: Any, /) -> tuple[Tensor, list[Leg]]:
        array, copies = self._unwrap(x, may_copy=True)
        tensor, legs = self._source_of(array).explain_adopt(bridge, array)
        step = f"{type(x).__name__} -> {type(array).__name__}"
        return tensor, [leg(step, "format" if copies else None), *legs]

    def as_argument(self, bridge: Bridge, x: Any) -> Argument:
        tensor, copied = self.adopt(bridge, x, None, None)

        def why_not_writable() -> str:
            # One that copies and does not say so gives other memory each time.
            if copied or _address(tensor) != _address(self.adopt(bridge, x, None, None)[0]):
                name = type(x).__name__
                return f"this {name}, which crosses only as a copy. Write to its own array."
            return ""

        argument = Argument(bridge, tensor._handle)
        argument._label, argument.why_not_writable = tensor._label, why_not_writable
        return argument

    def _unwrap(self, x: Any, *, may_copy: bool) -> tuple[Any, bool]:
        reasons = []
        for conversion in self._conversions:
            if conversion.copies and not may_copy:
                reasons.append("one copies (format), which is not allowed")
                continue
            answer = conversion.function(x)
            if type(answer) is type(x):
                raise TypeError(f"the conversion of a {type(x).__name__} returned another one")
            if (reason := reason_for_declining(answer)) is None:
                return answer, conversion.copies
            reasons.append(f"one declined: {reason}" if reason else "one declined")
        raise BufferError(f"no conversion takes this {type(x).__name__}: {'; '.join(reasons)}")


def _address(tensor: Tensor) -> int:
    return _values.dense(tensor._bridge, tensor._handle).address() if tensor.nbytes else 0
