"""Where an op runs, and whose kernel runs it, changes none of its bits."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import torch
from process_test import run

import gangway
from gangway import convert, execute

SPECIAL = np.array([0, 1e-45, 1e-40, 1.2e-38, 1e-20, 1, 1e38, 3.4e38, np.inf, np.nan], "f")
PAIRS = np.array(list(itertools.product([*SPECIAL, *-SPECIAL], repeat=2)), "f")
OPS = {
    "tf.AddV2": lambda a, b: tf.raw_ops.AddV2(x=a, y=b),
    "tf.Mul": lambda a, b: tf.raw_ops.Mul(x=a, y=b),
    "tf.Relu": lambda a: tf.raw_ops.Relu(features=a),
    "aten::add.Tensor": lambda a, b: torch.tensor(a) + torch.tensor(b),
    "aten::mul.Tensor": lambda a, b: torch.tensor(a) * torch.tensor(b),
    "aten::relu": lambda a: torch.tensor(a).relu(),
}


def private(values) -> gangway.Tensor:
    return convert(values, "gangway", copy=True)


def bits(values):
    """Neither framework says which of two NaNs an op gives."""
    array = np.asarray(values.numpy())
    return np.where(np.isnan(array), np.float32("nan"), array).view(np.uint32)


@pytest.fixture
def flushing():
    torch.ones(1 << 20).sum()  # PyTorch's threads would keep the mode that they start in.
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


def check_against_framework(op, size) -> None:
    native = gangway.Runtime(fallback_ops=[])
    for start in range(0, len(PAIRS), size):
        pairs = np.resize(np.roll(PAIRS, -start, 0), (size, 2))
        inputs = [pairs[:, i].copy() for i in range(1 if "elu" in op else 2)]
        ours = native.execute(op, *map(private, inputs))
        assert np.array_equal(bits(ours), bits(OPS[op](*inputs))), (op, size, start)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("size", [1, 19, 400, 300_003])
def test_a_built_in_gives_its_frameworks_bits(op, size) -> None:
    check_against_framework(op, size)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("size", [19, 20_000])
def test_so_it_does_while_the_caller_flushes_denormals(op, size, flushing) -> None:
    check_against_framework(op, size)


def test_a_worker_flushes_denormals_only_for_a_caller_who_does() -> None:
    tiny = private(np.full(20_000, 1e-40, "f"))
    for flush in (False, True, False):
        torch.set_flush_denormal(flush)
        result = gangway.Runtime().execute("aten::div", tiny, 0.5)
        torch.set_flush_denormal(False)
        assert bool(result.numpy().any()) != flush


def test_a_worker_uses_the_callers_number_of_threads() -> None:
    torch.manual_seed(0)
    x, before = torch.randn(1_000_000), torch.get_num_threads()
    ours, theirs, own = [], [], private(x)
    for threads in (1, 3, 2, 5, 1):
        torch.set_num_threads(threads)
        ours.append([execute("aten::sum", own), execute("aten::dot", own, own)])
        theirs.append([x.sum().item(), x.dot(x).item()])
    torch.set_num_threads(before)
    assert len({each[0] for each in theirs}) > 1
    assert [[each.numpy() for each in pair] for pair in ours] == theirs


def test_a_stateful_op_follows_tensorflows_asynchronous_mode() -> None:
    run("""
        import gangway, tensorflow as tf
        variable, big = tf.Variable(0.0), tf.ones((600, 600))
        handle = gangway.as_tensor(variable.handle)
        tf.config.experimental.set_synchronous_execution(False)
        for i in range(1, 6):
            variable.assign((big @ big)[0, 0] * i)
            assert gangway.execute("tf.ReadVariableOp", handle, dtype=tf.float32) == 600 * i
    """)
