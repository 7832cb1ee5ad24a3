"""One module for each kind of tensor that Python has, behind `protocol.Framework`.

This one tells them apart. It imports no framework, since one that has made a tensor is loaded.
"""

import functools
import importlib
import importlib.util
import sys
from typing import Any, Literal, cast, get_args

import numpy as np

from gangway import _hooks, _numpy
from gangway._frameworks.protocol import Framework, Ops, Source
from gangway._native import Bridge, TensorBase
from gangway._versions import TESTED

Destination = Literal["numpy", "torch", "tensorflow", "jax", "gangway"]

DESTINATIONS = get_args(Destination)
SCALARS = (int, float, complex, str, bytes)
LITERALS = (list, tuple, *SCALARS)
BUILT_IN = (np.ndarray, np.generic, *LITERALS)  # the classes that need no framework


@functools.cache
def named(name: str) -> Framework:
    """Imports it."""
    return cast(Framework, importlib.import_module(f"{__name__}.{name}").FRAMEWORK)


_stand_ins: dict[str, Framework] = {}


def import_triton_early() -> None:
    """PyTorch imports it late, and that crashes once another library has exported an LLVM.

    TensorFlow up to 2.21 does, and so may a device's driver.
    """
    if "tensorflow" not in sys.modules and importlib.util.find_spec("triton"):
        importlib.import_module("triton")


def load(name: str, bridge: Bridge) -> Framework:
    """Imports it and loads its plugin. Without one, its tensors still cross by DLPack."""
    if name not in TESTED:
        return named(name)
    if name == "tensorflow" and "torch" in sys.modules:
        import_triton_early()
    version = importlib.import_module(name).__version__
    if name not in _stand_ins:
        # Its private parts, or those of its library, may be other than those that Gangway knows.
        surprises = () if version in TESTED[name] else (Exception,)
        try:
            named(name).load(bridge)
            return named(name)
        except (ImportError, *surprises) as error:
            why = str(error)
            if not why.startswith("Gangway"):
                why = (
                    f"Gangway's plugin does not work with {TESTED[name].title} {version} ({why}). "
                    f"It has been tested with {TESTED[name]}."
                )
        from gangway._frameworks.by_dlpack import STAND_INS

        _stand_ins[name] = STAND_INS[name](name, why)
        _hooks.warn_caller(
            f"{why} Its tensors cross by DLPack, and its ops cannot run.", RuntimeWarning
        )
    return _stand_ins[name]


def load_ops(name: str, bridge: Bridge) -> Ops:
    """Fails if there is no plugin."""
    if name == "onnx":  # It has no tensors in Python.
        from gangway._frameworks import onnx

        return onnx.load(bridge)
    framework = load(name, bridge)
    if not isinstance(framework, Ops):
        raise RuntimeError(framework.why_no_ops)
    return framework


def before_kernel_library(bridge: Bridge) -> None:
    if "torch" in sys.modules:  # Its plugin then checks the names now, not at the first op.
        load("torch", bridge)
    import_triton_early()


def plugin_of(value: object) -> str | None:
    """The framework whose own tensor it is, if that has a plugin."""
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    tf = sys.modules.get("tensorflow")
    if isinstance(value, (getattr(tf, "Tensor", ()), getattr(tf, "Variable", ()))):
        return "tensorflow"
    is_keras = hasattr(value, "__tf_tensor__") and not isinstance(value, TensorBase)
    return "tensorflow" if is_keras else None


def of_class(value: object) -> str | None:
    """The framework that makes tensors of every object of its class."""
    if isinstance(value, TensorBase):
        return "gangway"
    if isinstance(value, BUILT_IN):
        return "numpy"
    if isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):
        return "jax"
    return plugin_of(value)


def by_protocol(value: object) -> Source:
    """For an object of any other class."""
    is_array_like = not hasattr(value, "__dlpack__") and _numpy.is_array_like(value)
    return named("numpy" if is_array_like else "dlpack")


def dtype_name(dtype: Any) -> str:
    """Of any framework's dtype."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    return name.removeprefix("torch.")


def owner_of(op: object) -> str:
    if isinstance(op, str):
        if owner := {"tf": "tensorflow", "onnx": "onnx"}.get(op.partition(".")[0]):
            return owner
        if "::" in op:
            return "torch"
    raise ValueError(
        f'{op!r} is not the name of an op, like "tf.AddV2", "aten::relu", "onnx.Conv" or '
        '"onnx.com.microsoft.Gelu"'
    )


def is_tensor(value: object) -> bool:
    if value is None or isinstance(value, SCALARS):
        return False
    return hasattr(value, "__dlpack__") or plugin_of(value) is not None
