"""Runs a command on the GPU if there is one, and else on the simulator, whose reports fail it.

GANGWAY_CUDA_DRIVER=simulated or real makes the choice. The command finds it in that variable.
"""

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

SHOWN_REPORTS = 10


def has_gpu() -> bool:
    """Whether there is one, usable or not: a broken driver must not pass as the simulator."""
    no_device, stub_library = 100, 34
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) not in (no_device, stub_library)
    except OSError:
        return False


def choose_driver() -> str:
    return os.environ.get("GANGWAY_CUDA_DRIVER") or ("real" if has_gpu() else "simulated")


def prepended(variable: str, path: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))}


def simulated_environment(modules: Path, log: Path) -> dict[str, str]:
    """What puts a program on the simulator. `modules` is the folder gangway/ beside the library."""
    # LD_PRELOAD would split a path at its spaces, so the loader is left to find the library.
    search_path = Path(f"{modules / 'driver'}{os.pathsep}{modules}")
    return {
        "GANGWAY_SIMULATOR_LOG": str(log),
        **prepended("LD_LIBRARY_PATH", search_path),
        **prepended("LD_PRELOAD", Path("gangway_cudart.so")),
    }


def run(modules: Path, command: list[str]) -> int:
    driver = choose_driver()
    print(f"CUDA driver: {driver}", file=sys.stderr, flush=True)
    with tempfile.NamedTemporaryFile("r", prefix="gangway-reports-") as log:
        environment = os.environ | {"GANGWAY_CUDA_DRIVER": driver}
        if driver == "simulated":
            environment |= simulated_environment(modules, Path(log.name))
        try:
            child = subprocess.Popen(command, env=environment)
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return 127
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the command as well.
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
        reports = log.read().splitlines()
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
