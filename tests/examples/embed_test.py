"""Runs the embedding example, with a log of who starts each thread."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

SOURCES = Path(__file__).resolve().parents[2] / "examples/embed"


@pytest.fixture(scope="module")
def output() -> str:
    env = {"LD_PRELOAD": os.environ["GANGWAY_TEST_THREAD_LOG"]}
    program = os.environ["GANGWAY_TEST_PROGRAM"]
    done = subprocess.run(program, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")  # the simulator's reports would be there
    return done.stdout


def gangways_threads(output: str) -> list[str]:
    return re.findall(r"thread from (libgangway(?!_simulator).*)", output)


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_both_frameworks_serve_the_engine(output: str, place: str) -> None:
    x = np.array([[[1, -1], [0, 2]], [[1, 0], [1, 1]]])
    powers = np.exp(np.linalg.inv(x @ x))
    expected = (powers / powers.sum(axis=2, keepdims=True)).reshape(2, 4)
    found = [line.split() for line in re.findall(f"^{place}: (.*)", output, re.MULTILINE)]
    np.testing.assert_allclose(np.array(found, float), expected, rtol=1e-5)
    assert "ops: 0 native, 12 fallback" in output


def test_gangway_allocates_from_the_engine_and_gives_it_all_back(output: str) -> None:
    ((given, returned),) = re.findall(r"gave (\d+) blocks and got back (\d+)", output)
    assert int(given) > 4  # the inputs of the four requests
    assert given == returned


def test_gangway_starts_no_thread_until_it_has_a_device_to_watch(output: str) -> None:
    on_the_host, on_the_gpu = output.split("host: ", 1)
    assert on_the_host.count("thread from embed") == 2
    assert gangways_threads(on_the_host) == []
    # One polls events, and one runs what waited for them. That one gets a stand-in when it waits.
    assert 2 <= len(gangways_threads(on_the_gpu)) <= 4


def test_the_engine_knows_nothing_of_gangway_and_gains_it_in_under_100_lines() -> None:
    assert "gangway/" not in (SOURCES / "engine.h").read_text()
    assert len((SOURCES / "fallback.h").read_text().splitlines()) < 100
