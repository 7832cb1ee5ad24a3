"""The ways to get Gangway that compile it again. `./dev test-install` runs these.

Each starts from a repository of the working tree's files, and builds without optimisation.
"""

import shutil
import sys
from pathlib import Path

import pytest
from support import BUILDING, ROOT, check_python, check_quick_start, make_consumer, run

QUICKLY = "-Csetup-args=-Doptimization=0"


def copy_checkout(folder: Path) -> Path:
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def env(tmp_path: Path) -> dict[str, str]:
    """Keeps pip's own folders in the test's, and lets ccache see past that folder's name."""
    (tmp_path / "tmp").mkdir()
    return BUILDING | {"TMPDIR": str(tmp_path / "tmp"), "CCACHE_BASEDIR": str(tmp_path)}


@pytest.fixture
def venv(tmp_path: Path) -> Path:
    """An environment of its own, which sees the toolchain's frameworks."""
    run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", tmp_path / "venv")
    return tmp_path / "venv"


def test_a_meson_project_builds_it_as_a_subproject(tmp_path: Path, env: dict[str, str]) -> None:
    consumer, build = make_consumer(tmp_path / "consumer"), tmp_path / "build"
    copy_checkout(consumer / "subprojects/gangway")
    quickly = ("-Doptimization=0", "-Ddebug=false", "-Dunity=on", "-Dunity_size=1000")
    run("meson", "setup", build, consumer, *quickly, env=env)
    run("meson", "compile", "-C", build, env=env)
    check_quick_start(build / "quick_start")
    for folder in ("tests", "examples", "benchmarks", "python"):
        assert not (build / "subprojects/gangway" / folder).exists()


def test_a_wheel_runs_without_its_build(tmp_path: Path, env: dict[str, str], venv: Path) -> None:
    source, python = copy_checkout(tmp_path / "source"), venv / "bin/python"
    options = ("--no-build-isolation", "--no-deps", QUICKLY)
    run(sys.executable, "-m", "pip", "wheel", *options, "-w", tmp_path, source, env=env)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("gangway-*.whl")
    run(python, "-m", "pip", "install", "--no-index", wheel, env=env)
    shutil.rmtree(env["TMPDIR"])
    check_python(python, venv)


def test_pip_installs_from_git(tmp_path: Path, env: dict[str, str], venv: Path) -> None:
    """pip fetches meson-python and nanobind for this."""
    source, python = copy_checkout(tmp_path / "source"), venv / "bin/python"
    git = ("git", "-C", str(source), "-c", "user.name=test", "-c", "user.email=")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "-m", "The working tree")
    run(python, "-m", "pip", "install", QUICKLY, f"git+{source.as_uri()}", env=env)
    shutil.rmtree(source)
    shutil.rmtree(env["TMPDIR"])
    check_python(python, venv)
