"""Checks the sources with clang-format, clang-tidy, ruff and mypy, and the direction of includes.

`./dev lint` runs it. Most of clang-tidy's time goes on library headers, so it reads each Meson
target as one translation unit that includes all the target's sources.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import layers

ROOT = Path(__file__).resolve().parent.parent
COMPILED = {".c", ".cc"}
FORMATTED = COMPILED | {".h", ".cu"}
PYTHON = {".py", ".pyi"}
# Flags that would fail clang-tidy on what is no fault of the code.
GCC_ONLY = ("-Werror", "-mstringop-strategy", "-fno-align-", "-fno-tree-loop-")


@dataclass(frozen=True)
class Unit:
    """Sources that clang-tidy reads together, and the command that compiles them."""

    name: str
    sources: tuple[Path, ...]
    command: tuple[str, ...]


def project_files() -> list[Path]:
    """Every file that git tracks or would offer to."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sorted({ROOT / name for name in names if (ROOT / name).is_file()})


def having(suffixes: set[str], files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.suffix in suffixes]


def built_units(build: Path, sources: set[Path]) -> list[Unit]:
    """One unit for each target and language. A source of two targets goes to the first."""
    remaining = set(sources)
    units = []
    for target in json.loads((build / "meson-info" / "intro-targets.json").read_text()):
        for group in target["target_sources"]:
            if (suffix := {"c": ".c", "cpp": ".cc"}.get(group.get("language"))) is None:
                continue
            listed = {Path(name).resolve() for name in group["sources"] + group["unity_sources"]}
            own = tuple(having({suffix}, sorted(listed & remaining)))
            remaining -= set(own)
            # The compiler's path tells clang which standard library to use.
            compiler = shutil.which(group["compiler"][-1]) or group["compiler"][-1]
            # Warnings differ between compilers, and are the build's business.
            flags = [flag for flag in group["parameters"] if not flag.startswith(GCC_ONLY)]
            if own:
                units.append(Unit(target["name"], own, (compiler, *flags)))
    return units


def unbuilt_unit(source: Path, built: Sequence[Unit]) -> Unit | None:
    """A source that only another configuration builds gets the command of one beside it."""
    scripts = [folder / "meson.build" for folder in source.parents if folder.is_relative_to(ROOT)]
    if not any(script.exists() and f"{source.name}'" in script.read_text() for script in scripts):
        return None
    for unit in built:
        if any(source.parent == each.parent for each in having({source.suffix}, unit.sources)):
            return replace(unit, name=source.name, sources=(source,))
    return None


def check(name: str, command: Sequence[str | Path]) -> bool:
    """Runs a tool, and shows its output if it fails."""
    start = time.monotonic()
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, check=False)
    passed = result.returncode == 0
    output = "" if passed else result.stdout + result.stderr
    verdict = "ok" if passed else "FAILED"
    print(f"{output}{verdict}: {name} ({time.monotonic() - start:.0f} s)", flush=True)
    return passed


def includes_go_one_way(files: Sequence[Path]) -> bool:
    faults = list(layers.faults(ROOT, having(FORMATTED, files)))
    print(*faults, f"{'FAILED' if faults else 'ok'}: the direction of includes", sep="\n")
    return not faults


def text_suits_every_abseil(files: Sequence[Path]) -> bool:
    """See host_runtime/internal/base/text.h."""
    own = [
        f for f in files if f.relative_to(ROOT).parts[0] not in ("tests", "benchmarks", "examples")
    ]
    faults = [
        f"{file.relative_to(ROOT)} must use Cat, not absl::StrCat or absl::StrAppend"
        for file in having(FORMATTED, own)
        if file.name != "text.h" and re.search(r"absl::Str(Cat|Append)\(", file.read_text())
    ]
    print(*faults, f"{'FAILED' if faults else 'ok'}: the joining of text", sep="\n")
    return not faults


def tidy_command(unit: Unit, folder: Path) -> list[str | Path]:
    """Writes the unit's translation unit and compilation database into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"unit{unit.sources[0].suffix}"
    note = "// NOLINT(bugprone-suspicious-include)"
    file.write_text("".join(f'#include "{source}"  {note}\n' for source in unit.sources))
    arguments = [*unit.command, "-c", str(file)]
    entry = {"directory": str(folder), "file": str(file), "arguments": arguments}
    (folder / "compile_commands.json").write_text(json.dumps([entry]))
    return ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", "-p", folder, file]


def tidy_sees_included_sources(folder: Path) -> bool:
    """A wrong header filter would pass everything, so this plants a fault and looks for it."""
    folder.mkdir(parents=True, exist_ok=True)
    planted = folder / "planted.cc"
    planted.write_text("int* pointer = 0;\n")
    command = tidy_command(Unit("planted", (planted,), ("c++",)), folder)
    result = subprocess.run(command, text=True, capture_output=True, check=False)
    if result.returncode != 0 and "modernize-use-nullptr" in result.stdout:
        return True
    print(f"{result.stdout}{result.stderr}FAILED: clang-tidy missed the fault in {planted}")
    return False


def tidy(build: Path, files: Sequence[Path], selected: set[Path], jobs: int) -> bool:
    """Lints the units that have a selected source, or a source beside a selected header."""
    sources = set(having(COMPILED, files))
    built = built_units(build, sources)
    units = list(built)
    passed = tidy_sees_included_sources(build / "lint" / "planted")
    for source in sorted(sources.difference(*(unit.sources for unit in built))):
        if unit := unbuilt_unit(source, built):
            units.append(unit)
        elif source in selected:
            print(f"FAILED: no target of {build} compiles {source.relative_to(ROOT)}")
            passed = False

    # A public header is in include/gangway/, and its sources are in src/.
    folders = {
        Path(str(header.parent).split("/include/")[0]) for header in having({".h"}, selected)
    }
    folders |= {Path(str(folder).split("/internal")[0]) / "src" for folder in folders}
    units = [
        unit
        for unit in units
        if any(s in selected or not folders.isdisjoint(s.parents) for s in unit.sources)
    ]
    units.sort(key=lambda unit: -sum(source.stat().st_size for source in unit.sources))

    def lint(unit: Unit) -> bool:
        folder = build / "lint" / unit.sources[0].relative_to(ROOT)
        return check(f"clang-tidy {unit.name}", tidy_command(unit, folder))

    with ThreadPoolExecutor(jobs) as pool:
        return all([passed, *pool.map(lint, units)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a Meson build folder with every feature enabled")
    parser.add_argument("paths", type=Path, nargs="*", help="check only these files and folders")
    parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's fixes")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_intermixed_args()
    build = options.build.resolve()
    if not (build / "meson-info").is_dir():
        parser.error(f"{options.build} is not a Meson build folder")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    files = project_files()
    selected = set()
    for path in options.paths or [ROOT]:
        under = [file for file in files if file.is_relative_to(path.resolve())]
        if not under:
            parser.error(f"{path} has no file of the project")
        selected.update(under)

    results = []
    if formatted := having(FORMATTED, sorted(selected)):
        mode = ["-i"] if options.fix else ["--dry-run", "--Werror"]
        results.append(check("clang-format", ["clang-format", *mode, *formatted]))
        results += [includes_go_one_way(files), text_suits_every_abseil(files)]
    if python := having(PYTHON, sorted(selected)):
        fix, show = (["--fix"], []) if options.fix else ([], ["--diff"])
        results.append(check("ruff check", ["ruff", "check", *fix, *python]))
        results.append(check("ruff format", ["ruff", "format", *show, *python]))
        if typed := [file for file in python if not file.is_relative_to(ROOT / "tests")]:
            results.append(check("mypy", ["mypy", *typed]))
    if formatted:
        results.append(tidy(build, files, selected, options.jobs))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
