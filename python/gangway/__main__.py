"""The command `python -m gangway`."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import numpy as np

from gangway._numpy import Array, is_strings, ml_dtype
from gangway._runtime import Runtime

# Relative to the largest expected value, by bytes per real number.
_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-9}


def _difference(actual: Array, expected: Array) -> str | None:
    """How two outputs differ by more than rounding explains, or None."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return (
            f"it is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        )
    if is_strings(expected) or expected.dtype.kind in "biu":
        wrong = actual != expected
    else:
        tolerance = _TOLERANCES[expected.itemsize // (2 if expected.dtype.kind == "c" else 1)]
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        wrong = ~np.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    return f"{np.sum(wrong)} of {expected.size} elements differ" if np.any(wrong) else None


def _read(path: Path) -> Array:
    try:
        array = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path} as a .npy file: {error}") from None
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{path} is an archive. Give each input as a .npy file.")
    if array.dtype == np.dtype("V2"):  # A .npy file has no name for bfloat16.
        return array.view(ml_dtype("bfloat16"))
    if array.dtype.kind == "V":
        raise ValueError(f"{path} has elements of dtype {array.dtype}, which no model takes")
    return array.astype(array.dtype.newbyteorder("="))


def _profile(model: Path, inputs: list[Path], as_json: bool) -> int:
    if not model.exists():
        raise ValueError(f"{model} does not exist")
    arrays = [_read(path) for path in inputs]
    if model.is_dir():
        from gangway._saved_model import run
    elif model.suffix == ".pt2":
        from gangway._exported_program import run
    else:
        raise ValueError(f"{model} is neither a SavedModel's folder nor a .pt2 file")
    runtime = Runtime()
    with contextlib.redirect_stdout(sys.stderr):
        actual, expected = run(model, arrays, runtime)
    report = runtime.report()
    print(json.dumps(report.to_dict()) if as_json else report)

    differences = [_difference(*pair) for pair in zip(actual, expected, strict=True)]
    for index, difference in enumerate(differences):
        if difference:
            print(f"output {index} does not match the framework: {difference}", file=sys.stderr)
    if any(differences):
        return 1
    print("The outputs match the framework.", file=sys.stderr if as_json else sys.stdout)
    return 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gangway")
    profile = parser.add_subparsers(required=True, dest="command").add_parser(
        "profile",
        help="run a model through the bridge, and report what to port next",
        description="Runs a model through the bridge, checks its outputs against the framework, "
        "and prints the report. Exits with 1 if they differ, and with 2 if it cannot run.",
    )
    profile.add_argument("model", type=Path, help="a SavedModel's folder, or a .pt2 file")
    profile.add_argument(
        "inputs",
        type=Path,
        nargs="*",
        default=[],
        help="a .npy file for each input, in order of name for a SavedModel (default: generated)",
    )
    profile.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(arguments)
    try:
        return _profile(options.model, options.inputs, options.json)
    except (ValueError, RuntimeError, BufferError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
