"""Runs all of the GPU bundle that it is in, goes on past a failure, and writes one results file.

GANGWAY_CUDA_DRIVER=simulated rehearses it with no GPU. It exits with 1 if a step failed, and else
with 3 if one could not run.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from run_cuda import on_simulator, prepend

BUNDLE = Path(__file__).resolve().parent
LIB = BUNDLE / "lib"
SIMULATED = os.environ.get("GANGWAY_CUDA_DRIVER") == "simulated"
RESULTS_VERSION = 1
TIME_LIMIT = 470  # seconds, for all the steps together
KEPT_OUTPUT = 20_000  # characters of each step's

Row = dict[str, Any]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str | Path]
    limit: float  # seconds
    uses_torch: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    read_rows: Callable[[str], list[Row]] | None = None  # from its standard output
    obstacle: str | None = None  # why it cannot run, even with PyTorch


def benchmark_rows(output: str) -> list[Row]:
    """`ratio` is Gangway's share of the driver's bandwidth."""
    rows = []
    for run in json.loads(output)["benchmarks"]:
        row = {"name": run["name"].split("/iterations")[0].removesuffix("/manual_time")}
        row |= {"ratio": run.get("ratio"), "GB/s": run.get("GB/s"), "at_least": run.get("target")}
        rows.append(row | ({"met": run["ratio"] >= run["target"]} if "target" in run else {}))
    return rows


def lacks(module: str) -> str | None:
    return None if importlib.util.find_spec(module) else f"this Python has no {module}"


def pytest_step(name: str, tests: list[str], obstacle: str | None = None, **env: str) -> Step:
    command: list[str | Path] = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests]
    return Step(name, command, 90, True, env, obstacle=obstacle)


def all_steps() -> list[Step]:
    hardware_only = "it needs a GPU" if SIMULATED else None
    driver = "simulated" if SIMULATED else "real"
    steps = [
        Step("C++ tests", [LIB / "gpu_test"], 120),
        Step(
            "benchmarks beside the driver",
            [LIB / "gpu_bench", "--benchmark_format=json", "--benchmark_min_time=0.1s"],
            120,
            read_rows=benchmark_rows,
        ),
        Step(
            "benchmarks beside PyTorch",
            [sys.executable, "torch_bench.py"],
            90,
            uses_torch=True,
            read_rows=json.loads,
        ),
    ]
    for setting in ("backend:native", "expandable_segments:True", "backend:cudaMallocAsync"):
        name = f"PyTorch tests with {setting}"
        steps.append(
            pytest_step(name, ["tests", "--ignore=tests/peers"], PYTORCH_ALLOC_CONF=setting)
        )
    for peer in ("jax", "cupy"):
        tests, obstacle = [f"tests/peers/{peer}_test.py"], hardware_only or lacks(peer)
        steps.append(
            pytest_step(f"exchange with {peer}", tests, obstacle, XLA_PYTHON_CLIENT_PREALLOCATE="0")
        )
    for plugin in ("reference", "torch"):
        command: list[str | Path] = [LIB / "gangway_command", "check", plugin, "--driver", driver]
        steps.append(Step(f"check {plugin}", command, 90, uses_torch=plugin == "torch"))
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    for tool in ("memcheck", "racecheck"):
        steps.append(
            Step(
                f"compute-sanitizer {tool}",
                [sanitizer or "", "--tool", tool, "--error-exitcode", "1", LIB / "gpu_bench"],
                60,
                environment={"GANGWAY_BENCH_SMALL": "1"},
                obstacle=hardware_only or (None if sanitizer else "it is not on the PATH"),
            )
        )
    return steps


def environment_for(step: Step) -> dict[str, str]:
    environment = os.environ | step.environment
    if not step.uses_torch:
        return environment
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    # The bundle's C++ library has to come before the system's, which PyTorch would load.
    prepend(environment, "LD_LIBRARY_PATH", LIB, Path(torch.origin).parent / "lib")
    prepend(environment, "PYTHONPATH", BUNDLE / "python")
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return environment


def run_step(step: Step, limit: float) -> dict[str, Any]:
    start = time.monotonic()
    environment = environment_for(step)
    simulated = SIMULATED and step.uses_torch
    with on_simulator(LIB / "gangway", environment) if simulated else nullcontext() as log:
        child = subprocess.Popen(
            step.command,
            cwd=BUNDLE,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, errors = child.communicate(timeout=limit)
            why = f"it exited with {child.returncode}" if child.returncode != 0 else None
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(child.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            output, errors = child.communicate()
            why = f"it was stopped after {limit:.0f} s"
        if reported := log and log.read_text():
            why, errors = why or "the simulator made reports", errors + reported
    result: dict[str, Any] = {"seconds": round(time.monotonic() - start, 1)}
    if step.read_rows:
        try:
            result["rows"], output = step.read_rows(output), ""
        except ValueError:
            why = why or "its output is not JSON"
    result |= {"status": "failed", "why": why} if why else {"status": "passed"}
    return result | {"output": (errors + output)[-KEPT_OUTPUT:]}


def describe_machine() -> str:
    if SIMULATED:
        return "the simulator"
    query = "nvidia-smi --query-gpu=name,driver_version --format=csv,noheader; nproc"
    return subprocess.getoutput(query)


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--only", default="", metavar="TEXT", help="steps with this in their names")
    arguments = parser.parse_args()
    steps = [step for step in all_steps() if arguments.only in step.name]
    if not steps:
        parser.error(f"no step has {arguments.only!r} in its name")

    deadline = time.monotonic() + TIME_LIMIT
    done: list[dict[str, Any]] = []
    results = {"version": RESULTS_VERSION, "machine": describe_machine(), "steps": done}

    def save() -> None:
        try:
            arguments.results.write_text(json.dumps(results, indent=1) + "\n")
        except OSError as error:
            parser.error(f"cannot write {arguments.results}: {error.strerror}. Use --results.")

    save()
    result: dict[str, Any]
    for step in steps:
        limit = min(step.limit, deadline - time.monotonic())
        obstacle = (step.uses_torch and lacks("torch")) or step.obstacle
        try:
            if obstacle or limit < 1:
                result = {"status": "not run", "why": obstacle or "there was no time left"}
            else:
                result = run_step(step, limit)
        except OSError as error:
            result = {"status": "failed", "why": str(error)}
        done.append({"name": step.name} | result)
        save()
        note = result.get("why") or f"{result['seconds']} s"
        print(f"{result['status']:8} {step.name} ({note})")
        for row in result.get("rows", []):
            if "met" in row:
                print(f"  {'met' if row['met'] else 'MISSED':6} {row['name']}: {row['ratio']:.2f}")
        sys.stdout.flush()
    print(f"The results are in {arguments.results}.")
    statuses = {result["status"] for result in done}
    return 1 if "failed" in statuses else 3 if "not run" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
