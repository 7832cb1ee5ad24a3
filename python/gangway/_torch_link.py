"""Imports the extension module that links PyTorch, which it builds for this one if it has to."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

# First, so that the extension module finds the libraries that Python's PyTorch has loaded.
import torch

from gangway import _torch_build

__all__ = ["aten", "plugin"]

_torch = _torch_build.Torch(Path(torch.__file__).parent.resolve(), str(torch.__version__))
plugin = "torch"  # as Bridge.load_plugin takes it

if TYPE_CHECKING or _torch.is_prebuilt:
    from gangway import _aten as aten
else:
    _folder = _torch.build()
    plugin = str(_folder / _torch_build.PLUGIN)
    _spec = importlib.util.spec_from_file_location("gangway._aten", _folder / _torch_build.MODULE)
    aten = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(aten)
