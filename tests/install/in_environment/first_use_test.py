"""The build on first use, and what happens without it. wheel_test.py runs this after a real build.

The compiler here only hands out that build's files, and notes each call.
"""

import os
import signal
import subprocess
import sys
import time

import pytest

from gangway._torch_build import Torch

COMPILER = """#!/bin/sh
for last; do :; done
cat >/dev/null
echo "$last" >>"{calls}"
while [ -e "{gate}" ]; do sleep 0.05; done
[ -z "$FAIL" ] || {{ echo "x.h:1: error: no such member" >&2; exit 1; }}
cp "{built}/$last" .
"""
USE = "import gangway, torch; assert gangway.execute('aten::neg', torch.ones(1)).item() == -1"
BY_DLPACK = """
import gangway, numpy as np, pytest
with pytest.warns(RuntimeWarning, match="cross by DLPack"):
    x = torch.ones(4)
    shared = gangway.convert(x, "numpy")
shared[0] = 2
assert gangway.convert(shared, "torch").data_ptr() == x.data_ptr() and x[0] == 2
assert gangway.explain(torch.tensor([1j]).conj(), "numpy").reason == "lazy"
with pytest.raises(BufferError, match="int4"):
    gangway.as_tensor(torch.empty(2, dtype=torch.int4))
assert gangway.as_tensor(torch.tensor([1j]).conj().imag).tolist() == [-1]
gangway.convert(memoryview(data := bytes(4)), "torch").add_(1)
assert data == bytes(4)
with pytest.raises(RuntimeError, match="not resizable"):
    x.resize_(1000)
gangway.execute("aten::neg", shared)
"""


@pytest.fixture
def env(tmp_path):
    built = Torch.find().built()
    assert built is not None
    compiler = tmp_path / "compiler"
    compiler.write_text(
        COMPILER.format(calls=tmp_path / "calls", gate=tmp_path / "gate", built=built)
    )
    compiler.chmod(0o755)
    (tmp_path / "calls").touch()
    return {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), "CXX": str(compiler)}


def start(env, program=USE, version=None):
    # A job in the background would inherit a handler that ignores Ctrl-C.
    prefix = "import signal, torch\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    prefix += f"torch.__version__ = {version!r}\n" * bool(version)
    command = [sys.executable, "-c", prefix + program]
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == status, errors
    return errors


def builds(tmp_path):
    return (tmp_path / "calls").read_text().count("gangway_aten.so\n")


def wait_for_a_build(tmp_path):
    deadline = time.monotonic() + 120
    while not builds(tmp_path):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_processes_that_start_together_build_once(env, tmp_path):
    (tmp_path / "gate").touch()
    first = start(env)
    wait_for_a_build(tmp_path)
    second = start(env)
    assert "waiting for another process" in second.stderr.readline()
    (tmp_path / "gate").unlink()
    assert "building the plugin for PyTorch" in finish(first)
    assert finish(second) == finish(start(env)) == ""
    assert builds(tmp_path) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_build_starts_again(env, tmp_path, how):
    (tmp_path / "gate").touch()
    first = start(env)
    wait_for_a_build(tmp_path)
    first.send_signal(how)
    first.wait(60)
    (tmp_path / "gate").unlink()
    first.stderr.close()
    finish(start(env))
    assert builds(tmp_path) == 2


def test_a_build_that_was_cut_short_on_disk_is_made_again(env, tmp_path):
    command = [sys.executable, "-m", "gangway", "build"]
    env |= {"GANGWAY_CACHE": str(tmp_path / "cache")}
    folder = subprocess.check_output(command, env=env, text=True).strip()
    os.truncate(f"{folder}/_aten.so", 5000)
    finish(start(env))
    assert builds(tmp_path) == 2


def test_with_no_home_to_write_it_builds_in_the_environment_and_then_needs_no_compiler(env):
    env |= {"HOME": "/proc/self"}
    try:
        assert f"in {sys.prefix}/var/cache/gangway" in finish(start(env))
        finish(start(env | {"CXX": "none"}))
    finally:
        subprocess.run(["rm", "-r", f"{sys.prefix}/var/cache/gangway"], check=True)


def test_without_a_compiler_tensors_cross_and_ops_say_why_not(env):
    errors = finish(start(env | {"CXX": "no-such-c++"}, BY_DLPACK), status=1)
    assert "RuntimeError: Gangway cannot build" in errors and "named no-such-c++" in errors


def test_an_upgraded_pytorch_gets_a_build_of_its_own(env, tmp_path):
    finish(start(env))
    assert "PyTorch 2.99.0" in finish(start(env, version="2.99.0"))
    assert builds(tmp_path) == 2


def test_a_version_that_does_not_compile_is_tried_once(env, tmp_path):
    for _ in range(2):
        errors = finish(start(env | {"FAIL": "1"}, BY_DLPACK, "2.99.0"), status=1)
        assert "no such member" in errors and "tested with PyTorch 2.10 to 2.16" in errors
    assert builds(tmp_path) == 1


def test_a_tensorflow_whose_private_parts_have_moved_still_exchanges_tensors(env):
    program = """if True:
        import sys, numpy as np, pytest, tensorflow as tf, gangway
        tf.__version__ = "2.99.0"
        sys.modules["tensorflow.python"]._pywrap_tensorflow_internal.__file__ = "libc.so.6"
        x = tf.range(32.0)
        with pytest.warns(RuntimeWarning, match="cross by DLPack"):
            array = gangway.convert(x, "numpy")
        assert not array.flags.writeable and np.shares_memory(array, memoryview(x))
        assert np.shares_memory(array, memoryview(gangway.convert(x, "tensorflow")))
        mine = np.zeros((4, 4))
        kept = gangway.convert(mine, "tensorflow")
        mine += 1
        assert not kept.numpy().any()
        gangway.execute("tf.Neg", x)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=env)
    assert "RuntimeError: Gangway's plugin does not work with TensorFlow 2.99.0" in done.stderr
