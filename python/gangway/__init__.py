"""Exchanges tensors among NumPy, PyTorch and TensorFlow, and runs any framework's ops on them.

The functions here use a default `Runtime`. No framework is imported until it is needed.
"""

import importlib
from types import ModuleType
from typing import Any

from gangway import _runtime
from gangway._runtime import Destination, Plan, Report, Runtime
from gangway._runtime import default as _default
from gangway._tensor import Tensor

__all__ = [
    "Destination",
    "Plan",
    "Report",
    "Runtime",
    "Tensor",
    "as_tensor",
    "convert",
    "execute",
    "explain",
    "from_dlpack",
    "report",
    "reset_report",
]


def as_tensor(x: object) -> Tensor:
    """See `Runtime.as_tensor`."""
    return _default().as_tensor(x)


def from_dlpack(x: object, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """See `Runtime.from_dlpack`."""
    # Each Python call on the way would add a tenth to the import of a PyTorch tensor.
    runtime = _runtime._default
    if (
        device is copy is None
        and runtime
        and (tensor := runtime._bridge.import_plain(x)) is not None
    ):
        return tensor
    return _default().from_dlpack(x, device=device, copy=copy)


def convert(
    x: object, to: Destination, *, device: str | None = None, copy: bool | None = None
) -> Any:
    """See `Runtime.convert`."""
    return _default().convert(x, to, device=device, copy=copy)


def explain(x: object, to: Destination, *, device: str | None = None) -> Plan:
    """See `Runtime.explain`."""
    return _default().explain(x, to, device=device)


def execute(op: str, /, *args: object, **attrs: object) -> Any:
    """See `Runtime.execute`."""
    return _default().execute(op, *args, **attrs)


def report() -> Report:
    """See `Runtime.report`."""
    return _default().report()


def reset_report() -> Report:
    """See `Runtime.reset_report`."""
    return _default().reset_report()


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> ModuleType:
    """Imports `gangway.torch` and `gangway.tensorflow`, with their frameworks, on first use."""
    if name in ("tensorflow", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
