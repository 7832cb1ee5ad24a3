"""Times work beside a tenth of it, and prints a line of JSON for each row, as python_rows.py does.

Each time is that of one item, so a ratio of 1 means that ten times the work took ten times as long.

Usage: scaling_rows.py --list | --memory | ROW...
"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gangway

# Given a count, it prepares that many items, and gives the work.
Row = Callable[[int], Callable[[], Any]]

TURNS = 7


def overlapping_imports(count: int) -> Callable[[], Any]:
    matrix = np.zeros((8, count), np.float32)
    return lambda: [gangway.as_tensor(column) for column in matrix.T]


def imports_after_large(count: int) -> Callable[[], Any]:
    runtime, small = gangway.Runtime(), [np.zeros(4) for _ in range(count)]
    first = runtime.as_tensor(np.zeros(4))
    runtime.as_tensor(np.empty(1 << 30, np.uint8))
    return lambda: [first, *map(runtime.as_tensor, small)]


def list_op(name: str) -> Row:
    def prepare(count: int) -> Callable[[], Any]:
        import torch

        from gangway.torch import dispatch

        rows, ones = torch.zeros(count, 4), [torch.ones(4) for _ in range(count)]
        targets = [torch.zeros(4) for _ in range(count)]
        calls: dict[str, Callable[[], Any]] = {
            "foreach_add": lambda: torch._foreach_add(targets, ones),
            "foreach_add_": lambda: torch._foreach_add_(targets, ones),
            "cat": lambda: torch.cat(ones),
            "unbind": rows.unbind,
        }

        def work() -> Any:
            with dispatch():
                return calls[name]()

        return work

    return prepare


def set_in_a_loop(count: int) -> Callable[[], Any]:
    import torch

    x = gangway.as_tensor(torch.zeros(4))

    def work() -> None:
        for _ in range(count):
            gangway.execute("aten::set_.source_Tensor", x, torch.ones(4))

    return work


ROWS: dict[str, tuple[int, Row]] = {
    "overlapping_imports": (3_000, overlapping_imports),
    "imports_after_large": (30_000, imports_after_large),
    "long_foreach_add": (10_000, list_op("foreach_add")),
    "long_foreach_add_": (10_000, list_op("foreach_add_")),
    "long_cat": (10_000, list_op("cat")),
    "long_unbind": (10_000, list_op("unbind")),
    "set_in_a_loop": (20_000, set_in_a_loop),
}


def ns_per_item(row: Row, count: int) -> float:
    work = row(count)
    start = time.perf_counter_ns()
    work()
    return (time.perf_counter_ns() - start) / count


def measure(name: str) -> dict[str, Any]:
    count, row = ROWS[name]
    ns_per_item(row, count)
    gc.freeze()
    turns = [(ns_per_item(row, count), ns_per_item(row, count // 10)) for _ in range(TURNS)]
    ours, peer = (statistics.median(side) for side in zip(*turns, strict=True))
    result = {
        "name": name,
        "ours_ns": round(ours, 1),
        "peer": f"one of {count // 10:,}, not {count:,}",
    }
    return result | {"peer_ns": round(peer, 1), "ratio": round(ours / peer, 3)}


def resident_kib(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_mib(work: Callable[[], Any]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_kib("VmRSS")
    work()
    return (resident_kib("VmHWM") - before) / 1024


def memory_figures() -> list[dict[str, Any]]:
    work = set_in_a_loop(50_000)
    work()
    before = resident_kib("VmRSS")
    work()
    lost = (resident_kib("VmRSS") - before) * 1024 / 50_000

    def fresh() -> gangway.Tensor:
        result: gangway.Tensor = gangway.convert(ones, "gangway", copy=True)
        return result

    def slow_sum_of(term: Callable[[], gangway.Tensor]) -> None:
        total = fresh()
        for _ in range(150):
            total = gangway.execute("aten::logaddexp", total, term())
        total.numpy()

    ones = np.ones(4 << 20, np.float32)
    weight = fresh()
    inputs = peak_mib(lambda: slow_sum_of(fresh))
    results = peak_mib(lambda: slow_sum_of(lambda: gangway.execute("aten::neg", weight)))
    return [
        {"name": "set_in_a_loop_leak", "value": round(lost, 1), "unit": "B a step", "limit": 8},
        {"name": "pending_inputs", "value": round(inputs), "unit": "MiB", "limit": 1536},
        {"name": "unread_results", "value": round(results), "unit": "MiB", "limit": 1536},
    ]


def main(names: list[str]) -> None:
    for name in names:
        if name == "--list":
            print(*ROWS, sep="\n")
        elif name == "--memory":
            print(*map(json.dumps, memory_figures()), sep="\n")
        elif name in ROWS:
            print(json.dumps(measure(name)), flush=True)
        else:
            sys.exit(f"error: there is no row {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
