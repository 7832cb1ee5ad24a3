"""Runs the benchmarks, and shows each row beside its target. `./dev bench` runs it.

A source of rows is a program: `--list` names its rows, and given names it prints a line of JSON for
each. The sources are the executables gangway_bench_* and the scripts *_rows.py.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from chart import ratio_chart

Result = dict[str, Any]
Command = list[str | Path]

# The highest ratio that each row may have, in the order in which they are shown.
TARGETS = {
    "share_to_tensorflow": 1.5,
    "share_to_torch": 1.2,
    "share_again": 0.4,
    "share_1gib": 1.1,
    "registry_1000": 1.1,
    "fallback_tensorflow": 0.95,
    "fallback_torch": 0.95,
    "fallback_onnx": 1.1,
    "fallback_own_type": 1.1,
    "op_in_place": 1.4,
    "op_out": 1.4,
    "op_view": 1.4,
    "op_list": 1.4,
    "op_attributes": 1.4,
    "chain_tensorflow": 1.15,
    "chain_torch": 1.4,
    "native_small": 0.4,
    "native_large": 1.0,
    "own_kernel": 1.1,
    "overlap": 0.6,
    "two_threads": 1.2,
    "transpose": 0.5,
    "channels_last": 0.5,
    "flat_4mib": 1.0,
    "broadcast_rows": 1.0,
    "every_other_column": 1.0,
    "python_round_trip": 1.0,
    "python_foreign_op": 0.45,
    "dispatch_small": 1.6,
    "dispatch_small_add": 1.6,
    "dispatch_large_add": 1.0,
    "dispatch_large_relu": 1.0,
    "device_fallback_small": 0.5,
    "device_fallback_large": 0.75,
    "device_fallback_chain": 0.8,
    "gpt2_tiny": 1.3,
    "resnet18": 1.03,
    "mobilenet_v2": 0.5,
    "minilm_onnx": 1.15,
}
ROW_KEYS = ("name", "ours_ns", "peer", "peer_ns", "ratio")
MEMORY = "memory"  # stands for all the figures of gangway_bench_memory and scaling_rows.py


class BenchmarkError(Exception):
    pass


def output_of(command: Command, build: Path) -> list[str]:
    """The lines that a source prints. Its stderr passes through."""
    paths = [str(build / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if command[0] != sys.executable:
        # By default PyTorch's idle workers spin for 200 ms, which is all through Gangway's turn.
        # This still keeps them awake from one of the peer's calls to the next.
        environment.setdefault("KMP_BLOCKTIME", "3")
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        raise BenchmarkError(f"{' '.join(map(str, command))} ended with {result.returncode}")
    return result.stdout.splitlines()


def executables(build: Path) -> dict[str, Path]:
    """The benchmarks that Meson builds today, by name. A build folder may hold older ones too."""
    targets = json.loads((build / "meson-info" / "intro-targets.json").read_text())
    return {
        target["name"].removeprefix("gangway_bench_"): Path(target["filename"][0])
        for target in targets
        if target["type"] == "executable" and target["name"].startswith("gangway_bench_")
    }


def find_rows(build: Path) -> dict[str, Command]:
    """Each row's source, with the rows that have targets first."""
    sources: list[Command] = [[path] for name, path in executables(build).items() if name != MEMORY]
    sources += [[sys.executable, path] for path in sorted(Path(__file__).parent.glob("*_rows.py"))]
    found = {name: source for source in sources for name in output_of([*source, "--list"], build)}
    return {name: found[name] for name in [*TARGETS, *found] if name in found}


def measure(rows: dict[str, Command], build: Path) -> Iterator[Result]:
    """Each row has a process of its own, so that no row's threads or heap slow another."""
    for name, source in rows.items():
        [line] = output_of([*source, name], build)
        row = json.loads(line)
        yield {key: row[key] for key in ROW_KEYS}


def duration(ns: float) -> str:
    for unit, scale in (("ms", 1e6), ("us", 1e3)):
        if ns >= scale:
            return f"{ns / scale:.2f} {unit}"
    return f"{ns:.1f} ns"


def verdict(value: float, limit: float | None) -> str:
    return "" if limit is None else f"{limit:>7g}  {'holds' if value <= limit else 'MISSED'}"


def print_rows(names: Sequence[str], results: Iterator[Result]) -> list[Result]:
    """Prints each row as soon as it is measured."""
    width = max(map(len, names))
    print(f"{'row':{width}} {'Gangway':>10} {'peer':>10} {'ratio':>6} {'target':>7}", flush=True)
    rows = []
    for row in results:
        print(
            f"{row['name']:{width}} {duration(row['ours_ns']):>10} {duration(row['peer_ns']):>10}"
            f" {row['ratio']:6.3f} {verdict(row['ratio'], TARGETS.get(row['name'])):15}"
            f"  {row['peer']}",
            flush=True,
        )
        rows.append(row)
    return rows


def print_memory(figures: Sequence[Result]) -> None:
    width = max(len(each["name"]) for each in figures)
    units = max(len(each["unit"]) for each in figures)
    print(f"{MEMORY:{width}} {'value':>10} {'':{units}} {'limit':>7}")
    for each in figures:
        print(
            f"{each['name']:{width}} {each['value']:10g} {each['unit']:{units}}"
            f" {verdict(each['value'], each['limit'])}"
        )


def run(build: Path, names: Sequence[str], as_json: bool, chart: Path | None) -> None:
    rows, memory = find_rows(build), executables(build).get(MEMORY)
    known = [*rows, MEMORY] if memory else list(rows)
    if unknown := [name for name in names if name not in known]:
        raise BenchmarkError(f"there is no row {unknown[0]}. The rows are: {', '.join(known)}")
    if names:
        rows = {name: source for name, source in rows.items() if name in names}
    if chart and not any(name in TARGETS for name in rows):
        raise BenchmarkError("a chart needs a row that has a target")
    if chart and not chart.parent.is_dir():
        raise BenchmarkError(f"cannot write {chart}: its folder does not exist")

    measured = measure(rows, build)
    results = print_rows(list(rows), measured) if rows and not as_json else list(measured)
    if chart:
        charted = [row for row in results if row["name"] in TARGETS]
        chart.write_text(
            ratio_chart([(r["name"], r["ratio"], TARGETS[r["name"]]) for r in charted])
        )
    figures = []
    if memory and (MEMORY in names or not (names or as_json)):
        scaling: Command = [sys.executable, Path(__file__).with_name("scaling_rows.py"), "--memory"]
        lines = output_of([memory], build) + output_of(scaling, build)
        figures = [json.loads(line) for line in lines]
    if as_json:
        print(json.dumps(results + figures, indent=2))
    elif figures:
        if results:
            print()
        print_memory(figures)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        usage="%(prog)s [--json] [--chart FILE.svg] [ROW...]",
        description="Times Gangway beside its peers.",
    )
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a row's name, or {MEMORY}")
    parser.add_argument("--json", action="store_true", help="print a list of the rows as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw ratios and targets")
    options = parser.parse_intermixed_args()
    try:
        run(options.build.resolve(), options.rows, options.json, options.chart)
    except (BenchmarkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
