"""Imports the extension module that links PyTorch, but only beside the version that it is for."""

# First, so that the extension module finds the libraries that Python's PyTorch has loaded.
import torch

from gangway._built_for import TORCH

__all__ = ["aten"]

if (_found := ".".join(torch.__version__.split(".")[:2])) != TORCH:
    raise ImportError(
        f"Gangway was built for PyTorch {TORCH}, and this process has PyTorch {_found}. "
        f"Build Gangway against that one, or install PyTorch {TORCH}."
    )

from gangway import _aten as aten
