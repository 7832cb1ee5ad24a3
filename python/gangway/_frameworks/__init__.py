"""One module for each kind of tensor that Python has, behind `protocol.Framework`.

This one tells them apart. It imports no framework, since one that has made a tensor is loaded.
"""

import functools
import importlib
import sys
from typing import Literal, cast, get_args

import numpy as np

from gangway._frameworks.protocol import Framework
from gangway._native import TensorBase

Destination = Literal["numpy", "torch", "tensorflow", "gangway"]

DESTINATIONS = get_args(Destination)
SCALARS = (int, float, complex, str, bytes)


@functools.cache
def named(name: str) -> Framework:
    """Imports it."""
    return cast(Framework, importlib.import_module(f"{__name__}.{name}").FRAMEWORK)


def plugin_of(value: object) -> str | None:
    """The framework whose own tensor it is, if that has a plugin."""
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    tf = sys.modules.get("tensorflow")
    if isinstance(value, (getattr(tf, "Tensor", ()), getattr(tf, "Variable", ()))):
        return "tensorflow"
    is_keras = hasattr(value, "__tf_tensor__") and not isinstance(value, TensorBase)
    return "tensorflow" if is_keras else None


def source_of(value: object) -> str:
    """The framework that can make a tensor of it, if any can."""
    if isinstance(value, TensorBase):
        return "gangway"
    if isinstance(value, (np.ndarray, np.generic, list, tuple, *SCALARS)):
        return "numpy"
    return plugin_of(value) or "dlpack"


def owner_of(op: object) -> str:
    if not isinstance(op, str) or not (op.startswith("tf.") or "::" in op):
        raise ValueError(f'{op!r} is not the name of an op, like "tf.AddV2" or "aten::relu"')
    return "tensorflow" if op.startswith("tf.") else "torch"


def is_tensor(value: object) -> bool:
    if value is None or isinstance(value, SCALARS):
        return False
    return hasattr(value, "__dlpack__") or plugin_of(value) is not None
