"""Builds Gangway as others do, without optimisation. `./dev test-install` runs these."""

import shutil
from pathlib import Path

import pytest
from support import BUILDING, ROOT, SYSTEM, check_quick_start, copy_checkout, make_consumer, run

QUICKLY = ("-Doptimization=0", "-Ddebug=false", "-Dunity=on", "-Dunity_size=1000")


@pytest.fixture
def env(tmp_path: Path) -> dict[str, str]:
    """Keeps temporary files in the test's, and lets ccache see past that folder's name."""
    (tmp_path / "tmp").mkdir()
    return BUILDING | {"TMPDIR": str(tmp_path / "tmp"), "CCACHE_BASEDIR": str(tmp_path)}


def test_a_meson_project_builds_it_as_a_subproject(tmp_path: Path, env: dict[str, str]) -> None:
    consumer, build = make_consumer(tmp_path / "consumer"), tmp_path / "build"
    copy_checkout(consumer / "subprojects/gangway")
    run("meson", "setup", build, consumer, *QUICKLY, env=env)
    run("meson", "compile", "-C", build, env=env)
    check_quick_start(build / "quick_start")
    for folder in ("tests", "examples", "benchmarks", "python"):
        assert not (build / "subprojects/gangway" / folder).exists()


def test_it_builds_with_the_system_s_compiler_and_packages(tmp_path: Path) -> None:
    """On Debian 12 those are g++, libabsl-dev, libhwy-dev, llvm-dev and pkg-config."""
    source, build, prefix = (
        copy_checkout(tmp_path / "source"),
        tmp_path / "build",
        tmp_path / "prefix",
    )
    toolchain = Path(BUILDING["CONDA_PREFIX"])
    # As its wrap would unpack it.
    dlpack = shutil.copytree(
        ROOT / "subprojects/packagefiles/dlpack", source / "subprojects/dlpack-1.3"
    )
    shutil.copytree(toolchain / "include/dlpack", dlpack / "include/dlpack")
    env = SYSTEM | {"NINJA": str(toolchain / "bin/ninja")}
    features = ("-Dauto_features=disabled", "-Dreference=enabled", "-Dtensorflow=enabled")
    meson = toolchain / "bin/meson"
    run(meson, "setup", build, source, f"--prefix={prefix}", *features, *QUICKLY, env=env)
    run(meson, "install", "-C", build, env=env)
    assert " 0 failed" in run(
        prefix / "bin/gangway", "check", "reference", "--driver", "none", env={}
    )
    env["PKG_CONFIG_PATH"] = f"{prefix}/lib/pkgconfig"
    command = "g++ -std=c++20 $0 $(pkg-config --cflags --libs gangway) && ./a.out"
    example = ROOT / "examples/checked_conversion.cc"
    assert "ok       values" in run("sh", "-c", command, example, env=env, cwd=tmp_path)
