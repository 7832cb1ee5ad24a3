"""What the tests of packaging share: running commands, and the project that consumes Gangway."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CC = shlex.split(os.environ.get("CC", "cc"))
CXX = shlex.split(os.environ.get("CXX", "c++"))

# For building: the toolchain, but nothing that leads to a build tree.
BUILDING = {
    name: value
    for name, value in os.environ.items()
    if name not in ("LD_LIBRARY_PATH", "PYTHONPATH") and not name.startswith("GANGWAY_")
}
BUILDING["PKG_CONFIG_PATH"] = ":".join(
    folder
    for folder in os.environ.get("PKG_CONFIG_PATH", "").split(":")
    if "meson-uninstalled" not in folder
)

# A machine with its own compiler, and no variable set.
SYSTEM = {"PATH": "/usr/local/bin:/usr/bin:/bin"}

# Runs an op of each framework, and shows where the library and the plugins came from.
PYTHON_PROGRAM = """
import gangway, numpy, pathlib
sums = gangway.execute("tf.Cumsum", numpy.arange(4.0), 0)
assert gangway.execute("aten::neg", sums).numpy().tolist() == [0, -1, -3, -6]
assert gangway.report().to_dict()["fallback_ops"] == 2
import gangway.torch
maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
print(*{line.split(maxsplit=5)[5] for line in maps if "libgangway" in line}, sep="\\n")
"""


def run(*command: str | Path, env: Mapping[str, str] = BUILDING, cwd: Path | str = "/") -> str:
    """The output of a command that must succeed."""
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, check=False)
    shown = shlex.join(map(str, command))
    assert done.returncode == 0, f"{shown}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def copy_checkout(folder: Path) -> Path:
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def make_consumer(folder: Path) -> Path:
    """A project outside the checkout, whose program is the README's."""
    shutil.copytree(ROOT / "tests/install/consumer", folder)
    for name in ("quick_start.cc", "support.h"):
        shutil.copy(ROOT / "examples" / name, folder)
    return folder


def check_quick_start(program: Path) -> None:
    """Runs it from another folder, with no variable set."""
    output = run(program, env={})
    assert "{0.7310586, 0.2689414" in output
    assert "ops: 1 native, 2 fallback" in output


def check_python(python: str | Path, home: Path, **variables: str) -> None:
    """Runs fallback ops from another folder, with nothing of Gangway's from outside `home`."""
    loaded = run(python, "-c", PYTHON_PROGRAM, env=variables).splitlines()
    assert len(loaded) >= 3
    assert all(Path(library).is_relative_to(home) for library in loaded), loaded
