"""What the extension module asks of Python."""

import inspect
import sys
import warnings

_PACKAGES = ("gangway", "gangway._frameworks")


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
    while frame is not None and frame.f_globals.get("__package__") in _PACKAGES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)
