"""Exchanges tensors among NumPy, PyTorch, TensorFlow and JAX, and runs ops on any of them.

The functions here use a default `Runtime`. No framework is imported until it is needed.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from gangway._config import VERSION as _VERSION
from gangway._frameworks import Destination
from gangway._kernels import Decline
from gangway._runtime import DEFAULT as _DEFAULT
from gangway._runtime import Plan, Report, Runtime
from gangway._tensor import Tensor

__all__ = [
    "Decline",
    "Destination",
    "Plan",
    "Report",
    "Runtime",
    "Tensor",
    "add_conversion",
    "add_kernel",
    "as_tensor",
    "capture",
    "convert",
    "execute",
    "explain",
    "from_dlpack",
    "load_kernels",
    "report",
    "reset_report",
    "synchronize",
]


__version__ = _VERSION

as_tensor = _DEFAULT.as_tensor
from_dlpack = _DEFAULT.from_dlpack
convert = _DEFAULT.convert
explain = _DEFAULT.explain
execute = _DEFAULT.execute
add_kernel = _DEFAULT.add_kernel
load_kernels = _DEFAULT.load_kernels
add_conversion = _DEFAULT.add_conversion
capture = _DEFAULT.capture
synchronize = _DEFAULT.synchronize
report = _DEFAULT.report
reset_report = _DEFAULT.reset_report


def __dir__() -> list[str]:
    return __all__


if TYPE_CHECKING:  # A type checker would take any name for one that `__getattr__` gives.
    from gangway import onnx as onnx
    from gangway import tensorflow as tensorflow
    from gangway import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports `gangway.torch` and the like, with their frameworks, on first use."""
        if name in ("onnx", "tensorflow", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
