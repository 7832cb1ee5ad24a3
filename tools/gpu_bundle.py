"""Packs all that can run on a GPU into a folder that needs only glibc, a driver and PyTorch."""

import argparse
import importlib.util
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAX_BYTES = 60 << 20
MARKER = ".gangway-gpu-bundle"

# Paths in the build tree.
PROGRAMS = [
    "tests/gpu_runtime/gpu_test",
    "tests/gpu_runtime/libgangway_forwarding_driver.so",
    "tests/gpu_runtime/libgangway_variant.so",
    "benchmarks/gpu/gpu_bench",
    "tools/gangway",
]
MODULES = [
    "gangway_aten.so",
    "gangway_aten_cuda.so",
    "gangway_cudart.so",
    "libgangway_reference.so",
    "libgangway_simulator.so",
    "libgangway_torch.so",
]
# Paths in the source tree, each with its folder in the bundle.
SCRIPTS = {
    "benchmarks/gpu/torch_bench.py": ".",
    "tests/python/torch_models.py": "python",
    "tools/gpu_suite.py": ".",
    "tools/run_cuda.py": ".",
}
# These need the network or the checkout.
TESTS_LEFT_OUT = ("pretrained_test.py", "toolchain_test.py", "__pycache__")
# The machine need not have pytest.
PACKAGES = ["_pytest", "iniconfig", "packaging", "pluggy", "py", "pygments", "pytest"]

# glibc must match the machine's own loader, and PyTorch is the machine's.
LEFT_BEHIND = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d+|ld-linux.*|lib(c10|torch|shm).*")

RUN_SCRIPT = """\
#!/bin/sh
# Runs Gangway's GPU tests and benchmarks. GANGWAY_CUDA_DRIVER=simulated runs them with no GPU.
set -eu
here=$(dirname "$(readlink -f "$0")")
# A broken driver must not pass as a run on the simulator.
export GANGWAY_CUDA_DRIVER="${GANGWAY_CUDA_DRIVER:-real}"
case ${1:-} in
  test) shift && exec "$here/lib/gpu_test" "$@" ;;
  bench) shift && exec "$here/lib/gpu_bench" "$@" ;;
  *) exec "${PYTHON:-python3}" -B "$here/gpu_suite.py" "$@" ;;
esac
"""


class BundleError(Exception):
    """A failure whose message is for the user."""


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    if result.returncode != 0:
        raise BundleError(f"{' '.join(map(str, command))} failed: {result.stderr.strip()}")
    return result.stdout


def dependencies(binary: Path) -> dict[str, Path]:
    """The libraries that `binary` needs beside it, as the loader finds them with no search path."""
    listing = output_of("ldd", binary.resolve(), env={"PATH": "/usr/bin:/bin"})
    paths = dict(re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE))
    found: dict[str, Path] = {}
    users = [binary]
    while users:
        for name in output_of("patchelf", "--print-needed", users.pop()).split():
            if name in found or LEFT_BEHIND.fullmatch(name):
                continue
            if paths.get(name, "not found") == "not found":
                raise BundleError(f"{binary} needs {name}, which the loader cannot find")
            found[name] = Path(paths[name]).resolve()
            users.append(found[name])
    return found


def install(source: Path, destination: Path, search_path: str) -> None:
    output_of("strip", "--strip-unneeded", "-o", destination, source.resolve())
    destination.chmod(0o755)
    output_of("patchelf", "--force-rpath", "--set-rpath", search_path, destination)


def oldest_glibc(binaries: list[Path]) -> str:
    versions = re.findall(r"GLIBC_(\d+)\.(\d+)", output_of("readelf", "-V", *binaries))
    return "{}.{}".format(*max((int(major), int(minor)) for major, minor in versions))


def make_empty(folder: Path) -> None:
    if (folder / MARKER).exists():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise BundleError(f"{folder} holds something other than a bundle. Choose another folder.")
    for part in ("lib/gangway", "python/gangway"):
        (folder / part).mkdir(parents=True)
    (folder / MARKER).touch()


def add_binaries(build: Path, folder: Path) -> list[Path]:
    lib = folder / "lib"
    # The name gangway is taken there, by the modules' folder.
    names = {name: re.sub("^gangway$", "gangway_command", Path(name).name) for name in PROGRAMS}
    binaries = {lib / names[name]: (build / name, "$ORIGIN:$ORIGIN/gangway") for name in PROGRAMS}
    for name in MODULES:
        binaries[lib / "gangway" / name] = build / "gangway" / name, "$ORIGIN:$ORIGIN/.."
    for module in (build / "python/gangway").glob("*.so"):
        binaries[folder / "python/gangway" / module.name] = module, "$ORIGIN/../../lib"
    for source, _ in list(binaries.values()):
        if not source.exists():
            raise BundleError(f"there is no {source}. Use ./dev gpu-bundle, which builds it.")
        for name, path in dependencies(source).items():
            if name not in MODULES:  # A second copy of the simulator would be a second driver.
                binaries[lib / name] = path, "$ORIGIN"
    for destination, (source, search_path) in binaries.items():
        install(source, destination, search_path)
    for binary in binaries:
        for name, path in dependencies(binary).items():
            if not path.is_relative_to(folder):
                raise BundleError(f"{binary} finds {name} outside the bundle, at {path}")
    return list(binaries)


def add_python(build: Path, folder: Path) -> None:
    package = "python/gangway"
    not_sources = shutil.ignore_patterns(
        "*.so", "*.pyi", "py.typed", "__pycache__", "_torch_sources"
    )
    shutil.copytree(build / package, folder / package, ignore=not_sources, dirs_exist_ok=True)
    for name, place in SCRIPTS.items():
        shutil.copy(ROOT / name, folder / place)
    left_out = shutil.ignore_patterns(*TESTS_LEFT_OUT)
    shutil.copytree(ROOT / "tests/cuda", folder / "tests", ignore=left_out)
    for name in PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise BundleError(f"this Python has no {name}. Use ./dev gpu-bundle.")
        if spec.submodule_search_locations is None:
            shutil.copy(spec.origin, folder / "python")
        else:
            shutil.copytree(Path(spec.origin).parent, folder / "python" / name, ignore=left_out)
    (folder / "pytest.ini").touch()  # Or pytest would read the settings of the folders above.


def make_bundle(build: Path, folder: Path) -> str:
    """Fills `folder`, checks that it stands alone, and describes it."""
    make_empty(folder)
    binaries = add_binaries(build, folder)
    add_python(build, folder)
    (folder / "run").write_text(RUN_SCRIPT)
    (folder / "run").chmod(0o755)

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size > MAX_BYTES:
        raise BundleError(f"the bundle takes {size:,} bytes, and the limit is {MAX_BYTES:,}")
    torch = runpy.run_path(str(folder / "python/gangway/_config.py"))["TORCH"]
    return (
        f"{folder}: {size / 2**20:.0f} MiB. Copy it to a machine with glibc "
        f"{oldest_glibc(binaries)} or later, Python 3.12 with ml_dtypes and PyTorch {torch}, and "
        "start its ./run."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a release build tree")
    parser.add_argument("folder", type=Path, help="a new or empty folder, or an earlier bundle")
    arguments = parser.parse_args()
    try:
        print(make_bundle(arguments.build.resolve(), arguments.folder.resolve()))
    except (BundleError, OSError) as error:
        sys.exit(f"gpu_bundle: {error}")


if __name__ == "__main__":
    main()
