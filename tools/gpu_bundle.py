"""Packs the GPU tests and benchmarks into a folder that needs only glibc and a CUDA driver."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

MAX_BYTES = 50_000_000
MARKER = ".gangway-gpu-bundle"

# Paths in the build tree.
PROGRAMS = [
    "tests/gpu_runtime/gpu_test",
    "tests/gpu_runtime/libgangway_forwarding_driver.so",
    "tests/gpu_runtime/libgangway_variant.so",
    "tests/gpu_runtime/simulator/simulator_test",
    "benchmarks/gpu/gpu_bench",
]
MODULES = ["gangway/libgangway_reference.so", "gangway/libgangway_simulator.so"]

# These must match the machine's own loader, so they stay behind.
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d+")

RUN_SCRIPT = """\
#!/bin/sh
# Runs Gangway's GPU tests and benchmarks. GANGWAY_CUDA_DRIVER=simulated runs them with no GPU.
set -eu
lib=$(dirname "$(readlink -f "$0")")/lib
# A broken driver must not pass as a run on the simulator.
export GANGWAY_CUDA_DRIVER="${GANGWAY_CUDA_DRIVER:-real}"
command=${1:-all}
[ $# -eq 0 ] || shift
case $command in
  all) "$lib/simulator_test"; "$lib/gpu_test"; "$lib/gpu_bench" ;;
  test) exec "$lib/gpu_test" "$@" ;;
  bench) exec "$lib/gpu_bench" "$@" ;;
  *) echo "usage: $0 [test [CATCH2 ARGUMENTS] | bench [BENCHMARK ARGUMENTS]]" >&2; exit 2 ;;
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
    """The libraries beyond glibc that the loader finds for `binary`, with no search path set."""
    listing = output_of("ldd", binary, env={"PATH": "/usr/bin:/bin"})
    found = {}
    for name, path in re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE):
        if path == "not found":
            raise BundleError(f"{binary} needs {name}, which the loader cannot find")
        if not GLIBC.fullmatch(name):
            found[name] = Path(path).resolve()
    return found


def set_search_path(binary: Path, new: str) -> None:
    """Overwrites the RPATH in place, if it names anything but the binary's own folder."""
    match = re.search(r"\((?:RPATH|RUNPATH)\).*?\[(.*)\]", output_of("readelf", "-d", binary))
    if match is None or match[1] in ("$ORIGIN", "$ORIGIN/."):
        return
    old = match[1].encode()
    if len(new) > len(old):
        raise BundleError(f"the search path of {binary.name} has no room for {new}")
    # The linker may have stored a symbol's name in the string's tail, so that stays as it is.
    patched = (new.encode() + b"\0" + old[len(new) + 1 :])[: len(old)]
    binary.write_bytes(binary.read_bytes().replace(old + b"\0", patched + b"\0"))


def install(source: Path, destination: Path, search_path: str) -> None:
    output_of("strip", "--strip-unneeded", "-o", destination, source.resolve())
    destination.chmod(0o755)
    set_search_path(destination, search_path)


def oldest_glibc(binaries: list[Path]) -> str:
    versions = re.findall(r"GLIBC_(\d+)\.(\d+)", output_of("readelf", "-V", *binaries))
    return "{}.{}".format(*max((int(major), int(minor)) for major, minor in versions))


def make_empty(folder: Path) -> None:
    if (folder / MARKER).exists():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise BundleError(f"{folder} holds something other than a bundle. Choose another folder.")
    (folder / "lib/gangway").mkdir(parents=True)
    (folder / MARKER).touch()


def make_bundle(build: Path, folder: Path) -> str:
    """Fills `folder`, checks that it stands alone, and describes it."""
    libraries: dict[str, Path] = {}
    for name in PROGRAMS + MODULES:
        if not (build / name).exists():
            raise BundleError(f"there is no {build / name}. Use ./dev gpu-bundle, which builds it.")
        libraries |= dependencies(build / name)

    make_empty(folder)
    lib = folder / "lib"
    for name in MODULES:
        install(build / name, lib / name, "$ORIGIN/..")
        # A second copy of the simulator would be a second driver.
        libraries.pop(Path(name).name, None)
    for name in PROGRAMS:
        install(build / name, lib / Path(name).name, "$ORIGIN:$ORIGIN/gangway")
    for name, source in libraries.items():
        install(source, lib / name, "$ORIGIN")
    (folder / "run").write_text(RUN_SCRIPT)
    (folder / "run").chmod(0o755)

    binaries = sorted(path for path in lib.rglob("*") if path.is_file())
    for binary in binaries:
        for name, path in dependencies(binary).items():
            if not path.is_relative_to(folder):
                raise BundleError(f"{binary} finds {name} outside the bundle, at {path}")
    size = sum(binary.stat().st_size for binary in binaries)
    if size > MAX_BYTES:
        raise BundleError(f"the bundle takes {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return (
        f"{folder}: {size / 1e6:.0f} MB. Copy it to a machine with glibc {oldest_glibc(binaries)} "
        "or later and a driver for CUDA 13, and start its ./run."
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
