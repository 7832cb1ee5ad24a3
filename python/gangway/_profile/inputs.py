"""A model's inputs, from NumPy's files."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gangway._numpy import Array, ml_dtype


class Inputs:
    """Arrays in order, or by name. False if there are none, and they are to be made up."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.arrays: list[Array] = []
        self.names: list[str] | None = None
        for path in paths:
            loaded = _load(path)
            if not isinstance(loaded, dict):
                self.arrays.append(_checked(loaded, path))
                continue
            if len(paths) > 1 or not loaded:
                raise ValueError(f"{path} is an archive, so it must have all of the inputs")
            unnamed = [f"arr_{index}" for index in range(len(loaded))]
            self.names = None if loaded.keys() == set(unnamed) else list(loaded)
            self.arrays = [_checked(loaded[name], path) for name in self.names or unnamed]

    def __bool__(self) -> bool:
        return bool(self.arrays)

    def matched_to(self, wanted: Sequence[str]) -> list[Array]:
        """An array for each of a model's tensors, or none."""
        takes = f"the model takes {len(wanted)} tensors ({', '.join(wanted)})"
        # An export has its names in lower case.
        names = [name if name in wanted else name.lower() for name in self.names or ()]
        if names and len(wanted) > 1 and sorted(names) != sorted(wanted):
            raise ValueError(
                f"{takes}, but was given {', '.join(names)}. Save them under its names, or in "
                "that order with none."
            )
        if self.arrays and len(self.arrays) != len(wanted):
            raise ValueError(f"{takes}, but was given {len(self.arrays)}")
        if names and len(wanted) > 1:
            return [self.arrays[names.index(name)] for name in wanted]
        return self.arrays


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is neither. Write it with numpy.save or numpy.savez.")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path} as a .npy or .npz file: {error}") from None


def _checked(array: object, path: Path) -> Array:
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{path} is an archive, but not one that numpy.savez wrote")
    if array.dtype == np.dtype("V2"):  # NumPy's files have no name for bfloat16.
        return array.view(ml_dtype("bfloat16"))
    if array.dtype.kind == "V":
        raise ValueError(f"{path} has elements of dtype {array.dtype}, which no model takes")
    return array.astype(array.dtype.newbyteorder("="))
