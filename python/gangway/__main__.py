"""The command `gangway`, which is also `python -m gangway`.

Those that need PyTorch's or TensorFlow's Python package are here. The rest are the native
command's, given this environment's frameworks.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
import traceback
from pathlib import Path

from gangway import _check_kernels, _config, _profile
from gangway._frameworks import onnx
from gangway._torch_build import HEADERS, BuildError, Torch
from gangway._versions import ONNX_RUNTIME, TESTED

_OWN_COMMANDS = """
commands of the Python package:
  profile MODEL          run a model through the bridge, and report what to port next
  check-kernels LIBRARY  run a library's kernels on PyTorch's op database
  cflags                 print the compiler's flags for a kernel library
  build                  build the plugin for this PyTorch now, instead of on first use"""
_DISTRIBUTIONS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")}


def _build(_: argparse.Namespace) -> int:
    if (torch := Torch.find()) is None:
        print("PyTorch is not installed, and nothing else needs building.", file=sys.stderr)
    elif torch.is_prebuilt:
        print(f"This Gangway was built for PyTorch {torch.version} already.", file=sys.stderr)
    else:
        print(torch.build(ahead_of_time=True))
    return 0


def _cflags(_: argparse.Namespace) -> int:
    print(shlex.join(f"-I{folder}" for folder in HEADERS))
    return 0


def _version_of(name: str) -> str | None:
    if importlib.util.find_spec(name) is None:
        return None
    for distribution in _DISTRIBUTIONS.get(name, (name,)):
        for found in importlib.metadata.distributions(name=distribution):
            return found.version
    return str(importlib.import_module(name).__version__)


def _torch_state(torch: Torch) -> str:
    try:
        if torch.is_prebuilt or torch.built():
            return "ready"
        torch.compiler()
    except BuildError as error:
        return f"tensors cross by DLPack, and ops cannot run. {error}"
    return "its plugin will be built on first use, or now by `gangway build`"


def _describe_frameworks() -> None:
    print(f"\nframeworks of {sys.executable}:")
    tested = TESTED | {"onnxruntime": ONNX_RUNTIME}
    for name in ("numpy", "torch", "tensorflow", "onnxruntime", "jax"):
        torch = Torch.find() if name == "torch" else None
        if (version := torch.version if torch else _version_of(name)) is None:
            print(f"  {name:11}  not installed")
            continue
        state = _torch_state(torch) if torch else "ready" if name in tested else "tensors cross"
        if name in tested and version not in tested[name]:
            state = f"not among the tested {tested[name]}" + f": {state}" * bool(torch)
        print(f"  {name:11}  {version}: {state}")


def _torch_plugin(arguments: list[str]) -> Path | None:
    """Its folder, unless the native command finds it by itself. Builds it if it is wanted."""
    if arguments[0] == "replay" or {"-h", "--help"} & {*arguments}:
        return None
    if (torch := Torch.find()) is None or torch.is_prebuilt:
        return None
    named = "torch" in arguments or "--plugin=torch" in arguments
    loads_all = arguments[0] in ("ops", "routes") and "--plugin" not in " ".join(arguments)
    try:
        return torch.build() if named or loads_all else torch.built()
    except BuildError as error:
        if named:
            raise
        if loads_all:
            print(f"gangway: {error}", file=sys.stderr)
        return None


def _run_native(arguments: list[str]) -> int:
    environment = os.environ.copy()
    if (tensorflow := importlib.util.find_spec("tensorflow")) and tensorflow.origin:
        environment.setdefault("GANGWAY_TENSORFLOW_DIR", str(Path(tensorflow.origin).parent))
    if library := onnx.find_library():
        environment[onnx.FOLDER_SETTING] = str(library.parent)
    if folder := _torch_plugin(arguments):
        environment["GANGWAY_PLUGIN_PATH"] = (
            f"{environment.get('GANGWAY_PLUGIN_PATH', '')}:{folder}"
        )
    command = [str((Path(__file__).parent / _config.COMMAND).resolve()), *arguments]
    asks_for_help = arguments[0] in ("-h", "--help", "help")
    if not asks_for_help and (arguments[0] != "info" or {"-h", "--help"} & {*arguments}):
        os.execve(command[0], command, environment)
    status = subprocess.run(command, env=environment, check=False).returncode
    if asks_for_help:
        print(_OWN_COMMANDS)
    elif status != 2:
        _describe_frameworks()
    return status


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="gangway")
    commands = parser.add_subparsers(required=True)
    _profile.add_command(commands.add_parser("profile"))
    _check_kernels.add_command(commands.add_parser("check-kernels"))
    commands.add_parser(
        "cflags", description="Prints the flags with which a compiler finds gangway/kernel_abi.h."
    ).set_defaults(run=_cflags)
    commands.add_parser(
        "build",
        description="Builds the plugin for this environment's PyTorch, inside the environment if "
        "that can be written, and prints its folder. An image made afterwards needs no compiler.",
    ).set_defaults(run=_build)
    try:
        if not arguments:
            _run_native(["--help"])
            return 2
        if arguments[0] not in commands.choices:
            return _run_native(arguments)
        options = commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
        return int(options.run(options))
    except (ValueError, RuntimeError, BufferError, ImportError, MemoryError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if arguments[0] in ("profile", "check-kernels") else 1
    except Exception:  # Python's own status would say that a model's outputs differ.
        traceback.print_exc()
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
