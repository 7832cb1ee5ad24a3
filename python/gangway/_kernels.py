"""A user's kernels, as the extension module calls them."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from gangway._runtime import Runtime

Answer = tuple[Literal["results"], list[Any]] | tuple[Literal["declined", "failed"], str]


@dataclass(frozen=True)
class Decline:
    """What a kernel or a conversion returns in place of `NotImplemented`, to give a reason.

    The report counts each reason, so leave sizes and values out of it.
    """

    reason: str


def reason_for_declining(answer: object) -> str | None:
    if type(answer) is Decline:
        return str(answer.reason)
    return "" if answer is NotImplemented else None


class Kernel:
    def __init__(self, runtime: "Runtime", op: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"the kernel for {op} is a {type(function).__name__}, not a function")
        self.op, self.bridge, self.lower = op, runtime._bridge, runtime._lower
        self._as_tensor, self._function = runtime.as_tensor, function
        self._depths = self.bridge.tensor_depths_of_results(op)
        self._keywords = _keyword_only(function)

    def __call__(self, arguments: dict[Any, Any]) -> Answer:
        """`arguments` are in the order of the schema. With none, inputs have numbers for names."""
        keywords = [n for n in arguments if type(n) is str] if 0 in arguments else self._keywords
        named = {name: arguments.pop(name) for name in keywords if name in arguments}
        doing = "raised"
        try:
            answer = self._function(*arguments.values(), **named)
            if (reason := reason_for_declining(answer)) is not None:
                return "declined", _encodable(reason)
            doing = "returned what is no tensor:"
            return "results", self._results(answer)
        except Exception as error:
            summary = f"its kernel {doing} {type(error).__name__}: {error}"
            return "failed", _encodable(f"{summary}\n{traceback.format_exc().rstrip()}")

    def _results(self, answer: Any) -> list[Any]:
        """The library checks their number and kinds."""
        if len(self._depths) == 1:
            # `as_tensor` would stack several tensors, where they are more results than the op has.
            may_stack = self._depths == [1] and type(answer) is tuple
            is_several = may_stack and any(hasattr(each, "shape") for each in answer)
        elif answer is None:
            return []
        else:
            is_several = isinstance(answer, tuple | list)
        results = list(answer) if is_several else [answer]
        depths = self._depths + [1] * len(results)
        return [self._read(each, depth) for each, depth in zip(results, depths, strict=False)]

    def _read(self, result: Any, depth: int) -> Any:
        if depth == 0 or result is None:
            return result
        if depth == 2 and isinstance(result, tuple | list):
            return [self._read(each, 1) for each in result]
        return self._as_tensor(result)


def _keyword_only(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # It is built in.
        return []
    return [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
