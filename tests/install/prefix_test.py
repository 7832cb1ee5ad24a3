"""Installs the build in GANGWAY_TEST_BUILD, moves the prefix, and uses it as a stranger would."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BUILDING, ROOT, SYSTEM, check_python, check_quick_start, make_consumer, run

BUILD = Path(os.environ["GANGWAY_TEST_BUILD"])
TOOLCHAIN = Path(BUILDING["CONDA_PREFIX"])
CMAKE = (TOOLCHAIN / "bin/cmake", "-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={TOOLCHAIN}/bin/ninja")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("install")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder / "staged")
    (header,) = folder.rglob("include/gangway/runtime.h")
    run(sys.executable, ROOT / "packaging/add_runtime.py", TOOLCHAIN, header.parents[2])
    return header.parents[2].rename(folder / "moved")


@pytest.fixture(scope="module")
def lib(prefix: Path) -> Path:
    (library,) = prefix.rglob("libgangway.so.0")
    return library.parent


def pkg_config(lib: Path, *arguments: str) -> list[str]:
    env = {"PKG_CONFIG_LIBDIR": f"{lib}/pkgconfig"}
    return shlex.split(run(TOOLCHAIN / "bin/pkg-config", *arguments, env=SYSTEM | env))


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
    run("g++", "-std=c++20", source, *flags, "-o", tmp_path / "program", env=SYSTEM)
    check_quick_start(tmp_path / "program")


def test_a_c_program_builds_through_pkg_config(lib: Path, tmp_path: Path) -> None:
    source, program = ROOT / "tests/bridge/core/c_api_test.c", tmp_path / "program"
    flags = pkg_config(lib, "--cflags", "--libs", "gangway-c")
    assert "abs" not in str(flags).replace(str(lib), "")
    assert not [*(lib / "gangway/runtime").glob("[il]*/*absl*")]
    run("gcc", "-std=c99", source, *flags, "-ldl", "-o", program, env=SYSTEM)
    assert "checks held" in run(program, lib / "gangway/libgangway_reference.so", "ref.Add", env={})


def test_a_short_c_program_runs_an_onnx_op_with_nothing_else(lib: Path, tmp_path: Path) -> None:
    source, program = ROOT / "examples/onnx_op.c", tmp_path / "program"
    assert len(source.read_text().splitlines()) < 60
    run(
        "gcc",
        source,
        *pkg_config(lib, "--cflags", "--libs", "gangway-c"),
        "-o",
        program,
        env=SYSTEM,
    )
    output = run(program, env={"GANGWAY_ONNXRUNTIME_DIR": str(TOOLCHAIN)})
    assert output == "0.119 0.119 0.881 0.881\n"


def test_the_manual_s_recipe_makes_a_plugin(prefix: Path, lib: Path, tmp_path: Path) -> None:
    manual = (ROOT / "docs/plugins.md").read_text()
    recipe = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)[0]
    env = {"PKG_CONFIG_PATH": f"{lib}/pkgconfig", "CXX": "g++"}
    env["PATH"] = f"{prefix}/bin:{SYSTEM['PATH']}:{TOOLCHAIN}/bin"
    assert " passed, 0 failed" in run("sh", "-ec", recipe, env=env, cwd=tmp_path)


def test_a_program_checks_a_conversion_through_pkg_config(lib: Path, tmp_path: Path) -> None:
    source, program = ROOT / "examples/checked_conversion.cc", tmp_path / "program"
    flags = pkg_config(lib, "--cflags", "--libs", "gangway")
    run("g++", "-std=c++20", source, *flags, "-o", program, env=SYSTEM)
    assert "ok       values" in run(program, env={})


def test_a_consumer_builds_through_cmake(prefix: Path, tmp_path: Path) -> None:
    source, build = make_consumer(tmp_path / "consumer"), tmp_path / "build"
    run(*CMAKE, "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", env=SYSTEM)
    run(CMAKE[0], "--build", build, env=SYSTEM)
    check_quick_start(build / "quick_start")


def test_a_c_project_builds_through_cmake(prefix: Path, lib: Path, tmp_path: Path) -> None:
    source, build = ROOT / "tests/install/c_consumer", tmp_path / "build"
    run(*CMAKE, "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", env=SYSTEM)
    run(CMAKE[0], "--build", build, env=SYSTEM)
    plugin = lib / "gangway/libgangway_tensorflow.so"
    assert "checks held" in run(build / "program", plugin, "tf.Add", env={})


def test_only_the_frameworks_come_from_the_toolchain(prefix: Path, lib: Path) -> None:
    for binary in (prefix / "bin/gangway", lib / "gangway/libgangway_tensorflow.so"):
        assert str(TOOLCHAIN) not in run("ldd", binary, env=SYSTEM)
    packages = [file.stem for file in (lib / "pkgconfig").iterdir()]
    assert str(TOOLCHAIN) not in str(pkg_config(lib, "--cflags", "--libs", *packages))


def test_another_abseil_is_a_compile_error_with_a_remedy(lib: Path, tmp_path: Path) -> None:
    other = shutil.copytree(TOOLCHAIN / "include/absl", tmp_path / "absl") / "base/options.h"
    other.write_text(re.sub(r"lts_\d+", "lts_20990101", other.read_text()))
    flags = pkg_config(lib, "--cflags", "gangway")
    command = ["g++", "-std=c++20", "-E", f"-I{tmp_path}", *flags, ROOT / "examples/quick_start.cc"]
    done = subprocess.run(command, env=SYSTEM, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert re.search("error.*was built with abseil .* build Gangway from source", done.stderr)


def test_a_cmake_project_with_another_abseil_gets_a_remedy(prefix: Path, tmp_path: Path) -> None:
    lines = ["cmake_minimum_required(VERSION 3.20)", "project(other CXX)"]
    lines += ["add_library(absl::base INTERFACE IMPORTED)", "find_package(gangway REQUIRED)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    command = [*CMAKE, "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}"]
    done = subprocess.run(command, env=SYSTEM, capture_output=True, text=True, check=False)
    assert done.returncode != 0 and "gangway-c" in done.stderr


HOST = """
#include <cstdio>
#include "gangway/c_api.h"
namespace google::protobuf { void ShutdownProtobufLibrary() {} }
int main() {
  gw_runtime* runtime;
  gw_runtime_create(nullptr, &runtime);
  std::printf("%s", gw_status_message(gw_runtime_load_plugin(runtime, "tensorflow", nullptr)));
}
"""


@pytest.mark.parametrize("exports", [True, False])
def test_a_host_that_exports_a_protobuf_is_told(lib: Path, tmp_path: Path, exports: bool) -> None:
    (tmp_path / "host.cc").write_text(HOST)
    flags = [*pkg_config(lib, "--cflags", "--libs", "gangway-c"), *["-rdynamic"] * exports]
    run("g++", "host.cc", *flags, "-o", "host", env=SYSTEM, cwd=tmp_path)
    message = run(tmp_path / "host", env={})
    assert "host exports a protobuf of its own" in message if exports else message == ""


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
    run("g++", source, *flags, "-o", tmp_path / "program", env=SYSTEM)
    assert subprocess.run(tmp_path / "program", env={}, check=False).returncode == 0


def test_the_command_finds_the_plugins_and_the_simulator(prefix: Path, lib: Path) -> None:
    command = prefix / "bin/gangway"
    assert f"{lib}/gangway/libgangway_torch.so" in run(command, "info", env={})
    run(command, "check", "reference", "--driver", "simulated", env={})


def test_the_python_package_runs_from_the_prefix(prefix: Path) -> None:
    (package,) = prefix.rglob("gangway/__init__.py")
    check_python(sys.executable, prefix, PYTHONPATH=str(package.parents[1]))
