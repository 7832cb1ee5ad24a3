"""What takes processes of its own: two ranks, the commands, and another extension."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch

HERE = Path(__file__).parent


def run(*words, **settings):
    words = list(map(str, words))
    return subprocess.run(
        words, capture_output=True, text=True, env=os.environ | settings, timeout=300, check=False
    )


def test_the_example_is_short():
    assert len((HERE.parents[2] / "examples/opencl/opencl.c").read_text().splitlines()) < 400


def test_two_ranks_train_as_one_process_does(library, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = run(*torchrun, *loopback, HERE / "ranks.py", library, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        weights, exchanged, report = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(weights, ranks.train("npu"))
        torch.testing.assert_close(weights, ranks.train("cpu"))
        assert exchanged == [1, 2, 2 - rank, 3]
        assert report["native_ops"] > 0
        assert {op["name"]: op["fallback_calls"] for op in report["ops"]}["c10d::allreduce_"] >= 10


def test_the_device_passes_its_conformance_suite(library, shared):
    done = run(library.parents[2] / "tools" / "gangway", "check", library)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("ok       device: ") == 7 + shared


@pytest.mark.parametrize(("flaw", "check"), [("offset", "a copy moves"), ("crash", "too large")])
def test_the_suite_names_a_flaw(faulty, flaw, check):
    done = run(faulty.parents[2] / "tools" / "gangway", "check", faulty, GANGWAY_FLAW=flaw)
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert (done.returncode, len(failed), check in failed[0]) == (1, 1, True), done.stdout


def test_each_call_can_fail_with_no_wrong_value_and_no_leak(faulty):
    done = run(sys.executable, HERE / "sweep.py", faulty)
    assert done.returncode == 0, done.stderr
    assert [int(errors) > 5 for errors in done.stdout.split()] == [True, True]


def test_another_extension_keeps_its_place(library):
    done = run(
        sys.executable,
        "-c",
        f"""if True:
        import torch, gangway, gangway.torch
        torch.utils.rename_privateuse1_backend("theirs")
        runtime = gangway.Runtime()
        runtime.load_kernels({json.dumps(str(library))})
        gangway.torch.register_device("npu", runtime)""",
    )
    assert "RuntimeError" in done.stderr
    assert "another extension holds PrivateUse1, as theirs" in done.stderr
