"""Gives an installed prefix its own copy of what it needs of ./dev's toolchain.

That is abseil, DLPack's header and the C++ library, in lib/gangway/runtime. A program built by any
compiler then links and loads them from there.
"""

import argparse
import os
import re
import shutil
import subprocess
from pathlib import Path

RUNTIME = "gangway/runtime"  # in the prefix's lib
# By its folder in that. Abseil is apart, since a caller of the C API may have its own.
FILES = {
    ".": ("include/dlpack", "lib/libstdc++.so*", "lib/libgcc_s.so.1"),
    "abseil": ("include/absl", "lib/cmake/absl", "lib/libabsl_*.so*"),
}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def copy_files(toolchain: Path, runtime: Path) -> None:
    for folder, patterns in FILES.items():
        for file in (each for pattern in patterns for each in toolchain.glob(pattern)):
            copy = runtime / folder / file.relative_to(toolchain)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if file.is_dir():
                shutil.copytree(file, copy)
            else:
                shutil.copy(file, copy, follow_symlinks=False)
    (runtime / "lib/libgcc_s.so").symlink_to("libgcc_s.so.1")


def search_runtime_first(binary: Path, runtime: Path) -> None:
    """The toolchain stays on the path, since its frameworks serve if the program has none."""
    own = [
        f"$ORIGIN/{os.path.relpath(runtime / folder / 'lib', binary.parent)}" for folder in FILES
    ]
    path = ":".join(filter(None, [*own, output_of("patchelf", "--print-rpath", binary)]))
    output_of("patchelf", "--force-rpath", "--set-rpath", path, binary)


def point_at_runtime(package: Path, toolchain: Path) -> None:
    """Rewrites a pkg-config file."""
    text = package.read_text()
    abseil = re.findall(r"absl_\w+", text)
    folders = [f"${{libdir}}/{RUNTIME}", *[f"${{libdir}}/{RUNTIME}/abseil"] * bool(abseil)]
    cflags = " ".join(f"-isystem {folder}/include" for folder in folders)
    libs = " ".join(f"-L{folder}/lib -Wl,-rpath,{folder}/lib" for folder in folders)
    if abseil:
        libs += " " + output_of("pkg-config", "--libs-only-l", *abseil)
    text = re.sub(r"^Requires: absl_.*\n", "", text, flags=re.MULTILINE)
    text = re.sub(rf" \S*{re.escape(str(toolchain))}\S*", "", text)
    text = re.sub(r"^Cflags:.*", rf"\g<0> {cflags}", text, flags=re.MULTILINE)
    if "\nlibdir=" not in text:
        text = text.replace("\nincludedir=", "\nlibdir=${prefix}/lib\nincludedir=")
    text = re.sub(r"^Libs:.*-lgangway.*", rf"\g<0> {libs}", text, flags=re.MULTILINE)
    package.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolchain", type=Path)
    parser.add_argument("prefix", type=Path, help="as `meson install` has just left it")
    options = parser.parse_args()
    runtime = options.prefix / "lib" / RUNTIME
    for file in options.prefix.rglob("*"):
        if file.suffix == ".pc":
            point_at_runtime(file, options.toolchain)
        elif file.is_file() and not file.is_symlink() and file.read_bytes().startswith(b"\x7fELF"):
            search_runtime_first(file, runtime)
    copy_files(options.toolchain, runtime)


if __name__ == "__main__":
    main()
