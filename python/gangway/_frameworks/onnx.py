"""ONNX Runtime's ops. Only its library is loaded, and not its Python package."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gangway import _narrow
from gangway._frameworks import dtype_name
from gangway._frameworks.protocol import Call, Converter, Ops
from gangway._native import Bridge, Handle
from gangway._tensor import Tensor

FOLDER_SETTING = "GANGWAY_ONNXRUNTIME_DIR"


def find_library() -> Path | None:
    """That of the Python package, unless the user has named another."""
    package = importlib.util.find_spec("onnxruntime")
    if os.environ.get(FOLDER_SETTING) or package is None or package.origin is None:
        return None
    return next(Path(package.origin).parent.glob("capi/libonnxruntime.so*"), None)


@functools.cache
def _preload() -> None:
    if library := find_library():
        ctypes.CDLL(str(library))  # The plugin then finds it by its name.


def load(bridge: Bridge) -> Ops:
    _preload()
    try:
        bridge.load_plugin("onnx", 0)
    except RuntimeError as error:
        raise RuntimeError(f"{error} Or run `pip install gangway[onnx]`.") from None
    return _OPS


def _input(value: Any) -> Any:
    if isinstance(value, np.generic):  # It has a dtype, which a number would lose.
        return np.asarray(value)
    if isinstance(value, Mapping):
        keys, values = np.array([*value]), np.array([*value.values()])
        return [keys, values.astype(np.float32) if values.dtype == float else values]
    return value


def _attribute(name: str, value: Any) -> Any:
    if name in ("imports", "outer") and isinstance(value, Mapping):
        return [[key, _input(each)] for key, each in value.items()]
    if name == "value" and isinstance(value, np.generic):
        return np.array([value])
    if hasattr(value, "SerializeToString"):
        return value.SerializeToString()
    if isinstance(value, type) and issubclass(value, np.generic):
        return np.dtype(value).name
    if type(value).__name__ in ("dtype", "DType") or isinstance(value, np.dtype):
        return dtype_name(value)
    return value


class _OnnxOps(Ops):
    name = "onnx"

    def plan(
        self, op: str, args: tuple[Any, ...], attrs: dict[str, Any], runtime: Converter, /
    ) -> Call:
        named = {name: _attribute(name, value) for name, value in attrs.items()}
        return Call(op, [*map(_input, args)], named, None)

    def take_narrow(self, bridge: Bridge, tensor: Tensor, /) -> Handle:
        handle, label = tensor._carried()
        return _narrow.pack(bridge, handle, label) if label else handle


_OPS = _OnnxOps()
