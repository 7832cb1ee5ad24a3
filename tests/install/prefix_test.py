"""Installs the build in GANGWAY_TEST_BUILD, moves the prefix, and uses it as a stranger would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import BUILDING, CC, CXX, ROOT, check_python, check_quick_start, make_consumer, run

BUILD = Path(os.environ["GANGWAY_TEST_BUILD"])
# The installed files must lead the compiler to all that they need.
NO_FLAGS = {name: value for name, value in BUILDING.items() if not name.endswith("FLAGS")}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("install")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder / "staged")
    (header,) = folder.rglob("include/gangway/runtime.h")
    return header.parents[2].rename(folder / "moved")


@pytest.fixture(scope="module")
def lib(prefix: Path) -> Path:
    (library,) = prefix.rglob("libgangway.so.0")
    return library.parent


def pkg_config(lib: Path, *arguments: str) -> list[str]:
    path = f"{lib}/pkgconfig:{BUILDING['PKG_CONFIG_PATH']}"
    return shlex.split(run("pkg-config", *arguments, env=NO_FLAGS | {"PKG_CONFIG_PATH": path}))


def test_the_library_is_versioned(lib: Path) -> None:
    assert (lib / "libgangway.so").readlink() == Path("libgangway.so.0")
    assert "soname: [libgangway.so.0]" in run("readelf", "-d", lib / "libgangway.so")


def test_no_search_path_leads_back_to_the_build_or_the_checkout(prefix: Path) -> None:
    for file in filter(Path.is_file, prefix.rglob("*")):
        if file.read_bytes().startswith(b"\x7fELF"):
            text = "".join(re.findall(r"R(?:UN)?PATH.*", run("readelf", "-d", file)))
        else:
            text = file.read_text(errors="replace") if file.suffix in (".pc", ".cmake") else ""
        for place in (BUILD, f"{ROOT}/", "/usr/local"):
            assert str(place) not in text, file


def test_a_consumer_builds_through_pkg_config(lib: Path, tmp_path: Path) -> None:
    source = make_consumer(tmp_path / "consumer") / "quick_start.cc"
    flags = pkg_config(lib, "--cflags", "--libs", "gangway")
    run(*CXX, "-std=c++20", source, *flags, "-o", tmp_path / "program", env=NO_FLAGS)
    check_quick_start(tmp_path / "program")


def test_a_c_program_builds_through_pkg_config(lib: Path, tmp_path: Path) -> None:
    source, program = ROOT / "tests/bridge/core/c_api_test.c", tmp_path / "program"
    flags = pkg_config(lib, "--cflags", "--libs", "gangway")
    run(*CC, "-std=c99", source, *flags, "-ldl", "-o", program, env=NO_FLAGS)
    assert "checks held" in run(program, lib / "gangway/libgangway_reference.so", "ref.Add", env={})


def test_the_manual_s_recipe_makes_a_plugin(prefix: Path, lib: Path, tmp_path: Path) -> None:
    manual = (ROOT / "docs/plugins.md").read_text()
    recipe = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)[0]
    env = NO_FLAGS | {"PKG_CONFIG_PATH": f"{lib}/pkgconfig", "CXX": shlex.join(CXX)}
    env["PATH"] = f"{prefix}/bin:{env['PATH']}"
    assert " passed, 0 failed" in run("sh", "-ec", recipe, env=env, cwd=tmp_path)


def test_a_program_checks_a_conversion_through_pkg_config(lib: Path, tmp_path: Path) -> None:
    source, program = ROOT / "examples/checked_conversion.cc", tmp_path / "program"
    flags = pkg_config(lib, "--cflags", "--libs", "gangway")
    run(*CXX, "-std=c++20", source, *flags, "-o", program, env=NO_FLAGS)
    assert "ok       values" in run(program, env={})


def test_a_consumer_builds_through_cmake(prefix: Path, tmp_path: Path) -> None:
    source, build = make_consumer(tmp_path / "consumer"), tmp_path / "build"
    env = NO_FLAGS | {"CMAKE_PREFIX_PATH": str(prefix), "CXX": CXX[-1]}
    run("cmake", "-G", "Ninja", "-S", source, "-B", build, env=env)
    run("cmake", "--build", build, env=env)
    check_quick_start(build / "quick_start")


def test_the_cmake_package_serves_earlier_versions_and_no_later_one(
    prefix: Path, lib: Path, tmp_path: Path
) -> None:
    (version,) = pkg_config(lib, "--modversion", "gangway")
    asked = {"": 1, "0.0.1": 1, f"{version} EXACT": 1, "0.0.1...9": 1}
    asked |= {"0.999": 0, "9": 0, "0.0.1 EXACT": 0, f"0.0.1...<{version}": 0}
    lines = ["cmake_minimum_required(VERSION 3.20)", "project(versions C)"]
    for request in asked:
        lines.append(f"find_package(gangway {request} QUIET PATHS {prefix})")
        lines.append(f'message(STATUS "[{request}] ${{gangway_FOUND}}")')
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    output = run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build")
    assert {asked: int(found) for asked, found in re.findall(r"\[(.*)\] (\d)", output)} == asked


def test_a_c_program_finds_the_modules_after_it_leaves_its_folder(lib: Path) -> None:
    program = """
import ctypes, os
gangway = ctypes.CDLL("./libgangway.so.0")
os.chdir("/")
class Options(ctypes.Structure):
    _fields_ = [("struct_size", ctypes.c_size_t), ("cuda_driver", ctypes.c_char_p)]
runtime, options = ctypes.c_void_p(), Options(ctypes.sizeof(Options), b"simulated")
assert not gangway.gw_runtime_create(ctypes.byref(options), ctypes.byref(runtime))
assert not gangway.gw_runtime_load_plugin(runtime, b"reference", None)
gangway.gw_runtime_destroy(runtime)
print(open("/proc/self/maps").read())
"""
    maps = run(sys.executable, "-c", program, env={}, cwd=lib)
    for module in ("simulator", "reference"):
        assert f"{lib}/gangway/libgangway_{module}.so" in maps


def test_a_program_links_the_simulator_in_place_of_the_driver(lib: Path, tmp_path: Path) -> None:
    source = tmp_path / "main.cc"
    source.write_text('#include "gangway/simulator.h"\nint main() { return gw_sim_check_leaks(); }')
    flags = pkg_config(lib, "--cflags", "--libs", "gangway-simulator")
    run(*CXX, source, *flags, "-o", tmp_path / "program", env=NO_FLAGS)
    assert subprocess.run(tmp_path / "program", env={}, check=False).returncode == 0


def test_the_command_finds_the_plugins_and_the_simulator(prefix: Path, lib: Path) -> None:
    command = prefix / "bin/gangway"
    assert f"{lib}/gangway/libgangway_torch.so" in run(command, "info", env={})
    run(command, "check", "reference", "--driver", "simulated", env={})


def test_the_python_package_runs_from_the_prefix(prefix: Path) -> None:
    (package,) = prefix.rglob("gangway/__init__.py")
    check_python(sys.executable, prefix, PYTHONPATH=str(package.parents[1]))
