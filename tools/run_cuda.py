"""Runs a command on the GPU if there is one, and else on the simulator, whose reports fail it.

GANGWAY_CUDA_DRIVER=simulated or real makes the choice. The command finds it in that variable.
"""

import argparse
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

SHOWN_REPORTS = 10


def has_gpu() -> bool:
    """Whether there is one, usable or not: a broken driver must not pass as the simulator."""
    no_device, stub_library = 100, 34
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) not in (no_device, stub_library)
    except OSError:
        return False


def prepend(environment: dict[str, str], variable: str, *paths: Path) -> None:
    parts = [*map(str, paths), environment.get(variable)]
    environment[variable] = os.pathsep.join(filter(None, parts))


@contextmanager
def on_simulator(modules: Path, environment: dict[str, str]) -> Iterator[Path]:
    """Changes `environment` to put a program on it, and gives the file that gets its reports.

    `modules` is the folder gangway/ beside the library.
    """
    with tempfile.TemporaryDirectory(prefix="gangway-simulator-") as name:
        folder = Path(name)
        simulator = modules / "libgangway_simulator.so"
        (folder / "libcuda.so.1").symlink_to(simulator)
        (folder / "libnvidia-ml.so.1").symlink_to(modules / "gangway_cudart.so")
        # A program of the system's, such as a debugger, would load an older C++ library first.
        listing = subprocess.check_output(["ldd", simulator], text=True)
        for soname, path in re.findall(r"(libstdc\+\+\.so\.6) => (.+) \(", listing):
            (folder / soname).symlink_to(path)
        (log := folder / "reports").touch()
        environment["GANGWAY_SIMULATOR_LOG"] = str(log)
        prepend(environment, "LD_LIBRARY_PATH", folder, modules)
        # LD_PRELOAD would split a path at its spaces, so the loader is left to find the library.
        prepend(environment, "LD_PRELOAD", Path("gangway_cudart.so"))
        yield log


def run(modules: Path, command: list[str]) -> int:
    driver = os.environ.get("GANGWAY_CUDA_DRIVER") or ("real" if has_gpu() else "simulated")
    print(f"CUDA driver: {driver}", file=sys.stderr, flush=True)
    environment = os.environ | {"GANGWAY_CUDA_DRIVER": driver}
    with on_simulator(modules, environment) if driver == "simulated" else nullcontext() as log:
        try:
            child = subprocess.Popen(command, env=environment)
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return 127
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the command as well.
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
        reports = log.read_text().splitlines() if log else []
    if reports:
        heading = f"The simulator made {len(reports)} report{'s' * (len(reports) > 1)}:"
        print(heading, *reports[:SHOWN_REPORTS], sep="\n  ", file=sys.stderr)
    return 128 - status if status < 0 else status or int(bool(reports))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", type=Path, help="the folder gangway/ beside libgangway.so")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("there is no command to run")
    return run(arguments.modules.resolve(), arguments.command)


if __name__ == "__main__":
    sys.exit(main())
