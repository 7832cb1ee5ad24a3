"""`gangway check-kernels`: runs a library's kernels on PyTorch's op database, beside PyTorch."""

import argparse
import faulthandler
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from gangway import _options
from gangway._runtime import Runtime

_COUNTS = ("passed", "declined", "wrong")
_MOST_SHOWN = 3


def _tally(op: str, report: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = next((each for each in report["ops"] if each["name"] == op), {})
    return {
        "op": op,
        "passed": row.get("verified_calls", 0) - row.get("mismatched_calls", 0),
        "declined": row.get("declined_calls", 0),
        "wrong": row.get("mismatched_calls", 0),
        "declines": row.get("declines", []),
        "mismatches": [each for each in report["mismatches"] if each["op"] == op],
    }


def _details(row: dict[str, Any]) -> list[str]:
    lines = [f"declined {each['count']}: {each['reason']}" for each in row["declines"]]
    for each in row["mismatches"][:_MOST_SHOWN]:
        lines.append(f"wrong: {row['op']}({each['signature']}): {each['message']}")
    return [*lines, f"not run: {row['not_run']}"] if "not_run" in row else lines


def _check(options: argparse.Namespace) -> int:
    for module in ("torch", "expecttest"):
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"PyTorch's op database needs {module}. Run `pip install {module}`.")
    from gangway._check_kernels import database, layouts
    from gangway.torch import register_device

    runtime = Runtime(verify=True, tolerances=dict(options.tolerances))
    ops = runtime.load_kernels(options.library)
    if not ops:
        raise ValueError(f"{options.library} has no kernel")
    kinds = [each.kind for each in runtime._bridge.devices() if not (each.is_host or each.is_gpu)]
    device = "checked" if kinds else None
    if device:
        register_device(device, runtime, kind=kinds[0])
    calls = database.calls_of([op for op in ops if op.startswith("aten::")])

    faulthandler.enable()
    out = sys.stderr if options.json else sys.stdout
    width = max(map(len, ops))
    print(f"{'op':{width}}", *(f"{name:>8}" for name in _COUNTS), file=out)
    rows = []
    for op in ops:
        print(f"{op:{width}}", end="", file=out, flush=True)  # It is named even if it crashes.
        layouts.run_each(runtime, calls.get(op, []), device)
        rows.append(row := _tally(op, runtime.reset_report().to_dict()))
        if not row["passed"] + row["wrong"]:
            row["not_run"] = (
                "it declined every call" if row["declined"] else database.why_no_calls(op)
            )
        print("", *(f"{row[name]:8}" for name in _COUNTS), file=out)
        for line in _details(row):
            print(f"  {line}", file=out, flush=True)

    totals = {name: sum(row[name] for row in rows) for name in _COUNTS}
    print("\n" + ", ".join(f"{count} {name}" for name, count in totals.items()), file=out)
    if options.json:
        print(json.dumps(totals | {"ops": rows}))
    return 1 if totals["wrong"] else 3 if any("not_run" in row for row in rows) else 0


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs each kernel of a library on the calls that PyTorch's op database makes of its op, in "
        "several dtypes and in awkward layouts, and compares it with PyTorch. Exits with 1 if one "
        "is wrong, with 2 if it cannot run, and with 3 if a kernel took no call."
    )
    parser.add_argument("library", type=Path, help="a kernel library")
    _options.add_tolerances(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.set_defaults(run=_check)
