"""What the extension module asks of Python."""

import sys
import warnings

_FOLDER = __file__.removesuffix("_hooks.py")


def refuse_capture() -> None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise RuntimeError(
            "PyTorch's current stream is being captured into a CUDA graph, which Gangway's work "
            "cannot join. Do this before or after the capture."
        )


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called Gangway."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
