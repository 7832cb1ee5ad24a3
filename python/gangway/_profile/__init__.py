"""`gangway profile`: runs a saved model through the bridge, and checks it against its framework."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np

from gangway import _options
from gangway._numpy import Array, is_strings
from gangway._profile.files import Kind, identify
from gangway._profile.inputs import Inputs
from gangway._profile.job import Job
from gangway._profile.progress import Progress
from gangway._runtime import Runtime
from gangway._versions import TESTED

# Relative to the largest expected value, by bytes per real number.
_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-9}
_FRAMEWORKS = {Kind.EXPORTED_PROGRAM: "torch", Kind.TORCHSCRIPT: "torch", Kind.ONNX: "onnx"}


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


def _import(module: str) -> ModuleType:
    """As a script in the working folder would, or from a file."""
    folder, name = (
        (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    )
    sys.path.insert(0, str(folder.absolute()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise ValueError(f"cannot import {module}: {type(error).__name__}: {error}") from None


def _profile(options: argparse.Namespace) -> int:
    kind, path = identify(options.model)
    inputs, as_json = Inputs(options.inputs), options.json
    if options.html and (options.html.is_dir() or not options.html.parent.is_dir()):
        raise ValueError(f"cannot write {options.html}. Name a file in a folder that exists.")
    runtime = Runtime(
        verify=options.verify,
        tolerances=dict(options.tolerances),
        force_fallback=[op for ops in options.force_fallback for op in ops.split(",") if op],
    )
    framework = _FRAMEWORKS.get(kind, "tensorflow")
    if framework == "onnx":
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise ValueError(f"{path} needs ONNX Runtime. Run `pip install gangway[onnx]`.")
    elif importlib.util.find_spec(framework) is None:
        raise ValueError(f"{path} needs {TESTED[framework].title}. Run `pip install {framework}`.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if framework == "tensorflow":
        os.environ["KERAS_BACKEND"] = "tensorflow"
    with contextlib.redirect_stdout(sys.stderr), Progress(runtime) as progress:
        runtime._plugin(framework)  # This may build it, and say so.
        progress.stage(f"loading {path.name}")
        modules = [_import(module) for module in options.modules]
        run = importlib.import_module(f"{__name__}.{framework}").run
        for library in options.kernels:
            runtime.load_kernels(library)
        with runtime.capture(options.capture) if options.capture else contextlib.nullcontext():
            actual, expected = run(Job(kind, path, inputs, runtime, progress, modules))
    report = runtime.report()
    print(json.dumps(report.to_dict()) if as_json else report)
    if options.html:
        options.html.write_text(
            report.to_html(path.name), encoding="utf-8", errors="backslashreplace"
        )

    differences = [_difference(*pair) for pair in zip(actual, expected, strict=True)]
    for index, difference in enumerate(differences):
        if difference:
            print(f"output {index} does not match the framework: {difference}", file=sys.stderr)
    for index, each in enumerate(expected):
        if each.size and each.dtype.kind in "fc" and np.isnan(each).all():
            print(
                f"output {index} is all NaN, which checks little. Give other inputs.",
                file=sys.stderr,
            )
    if wrong := dict.fromkeys(each["op"] for each in report.to_dict()["mismatches"]):
        print(f"These kernels do not match the framework: {', '.join(wrong)}", file=sys.stderr)
    if wrong or any(differences):
        return 1
    print("The outputs match the framework.", file=sys.stderr if as_json else sys.stdout)
    return 0


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a model through the bridge, checks its outputs against the framework, and prints the "
        "report. Exits with 1 if they or a verified kernel differ, and with 2 if it cannot run. "
        "Loading a model can run code from its file."
    )
    add_repeated = functools.partial(parser.add_argument, action="append", default=[])
    parser.add_argument(
        "model",
        type=Path,
        help="a PyTorch export, a TorchScript file, a SavedModel, or a Keras or ONNX model",
    )
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="*",
        default=[],
        help="one .npz file, or a .npy file for each input (default: generated)",
    )
    add_repeated(
        "--import",
        dest="modules",
        metavar="MODULE",
        help="import a module that has the model's own classes or ops; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write the report as a page, with a chart"
    )
    add_repeated(
        "--kernels", metavar="LIBRARY", type=Path, help="load a kernel library; may be repeated"
    )
    parser.add_argument(
        "--verify", action="store_true", help="compare each native call with the framework's op"
    )
    _options.add_tolerances(parser)
    add_repeated(
        "--force-fallback",
        metavar="OPS",
        help="pass over the kernels of these ops or patterns, with commas between",
    )
    parser.add_argument(
        "--capture", type=Path, metavar="FOLDER", help="save some calls of each op, for `replay`"
    )
    parser.set_defaults(run=_profile)
