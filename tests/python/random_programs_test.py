"""Seeded programs that mix ops with the caller's own actions, held against the plain frameworks."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
from process_test import run

import gangway

SIZE = 20_000  # too large to run as it is issued


class Plain:
    """Every value is a PyTorch tensor."""

    def share(self, array):
        return torch.from_numpy(array)

    def aten(self, name, *args):
        return getattr(torch.ops.aten, name)(*args)

    def tf_op(self, name, x):
        return torch.tensor(self.to_tensorflow(x, getattr(tf, name.lower())).numpy())

    def to_tensorflow(self, x, then=tf.identity):
        return then(tf.constant(x.numpy().copy()))

    def read(self, variable):
        return torch.tensor(variable.numpy())

    def writable(self, x, to):
        return x.numpy() if to == "numpy" else x


class Bridged:
    def __init__(self):
        self.runtimes = [gangway.Runtime(), gangway.Runtime(max_pending_ops=3)]

    @property
    def runtime(self):
        self.runtimes.reverse()
        return self.runtimes[0]

    def share(self, array):
        return self.runtime.as_tensor(array)

    def aten(self, name, *args):
        return self.runtime.execute(f"aten::{name}", *args)

    def tf_op(self, name, x):
        return self.runtime.execute(f"tf.{name}", x)

    def to_tensorflow(self, x):
        return self.runtime.convert(x, "tensorflow")

    def read(self, variable):
        return self.runtime.execute("tf.ReadVariableOp", variable.handle, dtype=tf.float32)

    def writable(self, x, to):
        return self.runtime.convert(x, to)


def program(seed, side, last=None):
    """Gives every value. It ends with a write to `last`, which nothing waits for."""
    dice = random.Random(seed)
    arrays = [gangway.convert(np.full(SIZE, i, "f"), "numpy", copy=True) for i in range(2)]
    variable = tf.Variable(tf.zeros(SIZE))
    mutable, immutable, theirs = [side.share(each) for each in arrays], [], []
    torch.manual_seed(seed)
    for step in range(40):
        target, x, y = dice.choice(mutable), *dice.choices(mutable + immutable, k=2)
        match dice.choice("ppppvwwrrshhtttkae"):
            case "p":
                mutable.append(side.aten(dice.choice(["add", "sub", "maximum"]), x, y))
            case "v":
                mutable.append(side.aten("view", target, [-1]))
            case "w":
                side.aten(dice.choice(["add_", "sub_"]), target, x)
            case "r":
                dice.choice(arrays)[:] = step
            case "s":
                torch.manual_seed(step)
                mutable.append(side.aten("rand_like", x))
            case "h":
                # What TensorFlow holds is handed out read-only, so write it first.
                side.aten("add_", target, 1)
                side.writable(target, dice.choice(["numpy", "torch"]))[:] = step
            case "t":
                immutable.append(side.tf_op(dice.choice(["Identity", "Abs"]), x))
            case "k":
                theirs.append(side.to_tensorflow(x))
            case "a":
                variable.assign(side.to_tensorflow(x))
                immutable.append(side.read(variable))
            case "e":
                with pytest.raises((ValueError, RuntimeError)):
                    side.aten("add_", target, dice.choice([torch.ones(3), "a"]))
    if last is not None:
        return side.aten("copy_", side.share(last), side.aten("add", mutable[-1], mutable[-2]))
    return [each.numpy() for each in [*mutable, *immutable, *theirs, variable]] + arrays


@pytest.mark.parametrize("seed", range(int(os.environ.get("GANGWAY_TEST_PROGRAMS", "40"))))
def test_a_program_gives_the_plain_frameworks_values(seed) -> None:
    for i, values in enumerate(zip(program(seed, Bridged()), program(seed, Plain()), strict=True)):
        assert np.array_equal(*values), f"value {i}"


def test_so_do_programs_that_end_the_process(tmp_path) -> None:
    run(f"""
        import sys
        sys.path.append({str(Path(__file__).parent)!r})
        from random_programs_test import *
        file = np.memmap({str(tmp_path / "data")!r}, "f", "w+", shape=(5, SIZE))
        for seed in range(5):
            program(seed, Bridged(), file[seed])
    """)
    expected = np.zeros((5, SIZE), "f")
    for seed in range(5):
        program(seed, Plain(), expected[seed])
    assert expected.any() and np.array_equal(np.fromfile(tmp_path / "data", "f"), expected.ravel())
