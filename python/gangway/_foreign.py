"""Tells whose tensor an object is. A framework that has made one is loaded, so none is imported."""

import inspect
import sys
import warnings

from gangway._tensor import Tensor

_NEVER_FOREIGN = (Tensor, type(None), int, float, complex, str, bytes)


def framework_of(value: object) -> str | None:
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    tf = sys.modules.get("tensorflow")
    if isinstance(value, (getattr(tf, "Tensor", ()), getattr(tf, "Variable", ()))):
        return "tensorflow"
    return "tensorflow" if hasattr(value, "__tf_tensor__") else None


def is_foreign(value: object) -> bool:
    if isinstance(value, _NEVER_FOREIGN):
        return False
    return hasattr(value, "__dlpack__") or framework_of(value) is not None


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or is_foreign(value)


def refuse_capture() -> None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise RuntimeError(
            "PyTorch's current stream is being captured into a CUDA graph, which Gangway's work "
            "cannot join. Do this before or after the capture."
        )


def warn_caller(message: str) -> None:
    """Warns at the line that called Gangway."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == "gangway":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)
