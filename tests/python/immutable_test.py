"""Immutable values stay as they are, and the copies that keep them so are on the record."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from process_test import run

import gangway
import gangway.torch
from gangway import as_tensor, convert, execute


def aligned(values, past=0):
    values = np.asarray(values, "f")
    memory = np.empty(values.nbytes + 128, np.uint8)
    array = np.ndarray(values.shape, "f", memory, -memory.ctypes.data % 64 + past)
    array[...] = values
    return array


def copies(runtime):
    return {each["reason"]: each["bytes"] for each in runtime.reset_report().to_dict()["copies"]}


@pytest.mark.parametrize("wrap", [lambda x: x, as_tensor, torch.from_numpy])
def test_tensorflow_gets_one_copy_of_memory_that_the_caller_can_write(wrap) -> None:
    runtime, buffer, batches = gangway.Runtime(), aligned([0] * 4), []
    plan = runtime.explain(wrap(buffer), "tensorflow")
    assert (plan.copies, plan.reason) == (1, "writable")
    for i in range(3):
        buffer[:] = i
        batches.append(runtime.convert(wrap(buffer), "tensorflow"))
    variable = tf.Variable(runtime.convert(wrap(buffer), "tensorflow"))
    buffer[:] = 9
    assert [each.numpy()[0] for each in [*batches, variable]] == [0, 1, 2, 2]
    assert copies(runtime) == {"writable": 64}


def test_the_callers_word_shares_and_so_do_ops_that_only_read() -> None:
    strict, buffer = gangway.Runtime(allow_copies=False), aligned([1, 2])
    with pytest.raises(BufferError, match=r"writable.*copy=False"):
        strict.convert(buffer, "tensorflow")
    assert strict.execute("tf.Neg", as_tensor(buffer)).numpy().tolist() == [-1, -2]
    strict.execute("tf.QuantizeV2", buffer, tf.constant(0.0), tf.constant(2.0), T=tf.quint8)
    shared = strict.convert(buffer, "tensorflow", copy=False)
    assert convert(shared, "numpy").ctypes.data == buffer.ctypes.data
    assert strict.execute("tf.Identity", shared).numpy().ctypes.data == buffer.ctypes.data


@pytest.mark.parametrize("wrap", [lambda x: x, as_tensor, torch.from_numpy])
def test_no_result_or_variable_keeps_an_argument(wrap) -> None:
    buffer, variable = aligned([1] * 16), tf.Variable(tf.zeros(16))
    results = [execute("tf.Identity", wrap(buffer)) for _ in range(4)]  # the short paths too
    optional = execute("tf.OptionalFromValue", [wrap(buffer)])
    execute("tf.AssignVariableOp", variable.handle, wrap(buffer))
    buffer[:] = 9
    results += execute(
        "tf.OptionalGetValue", optional, output_types=["float32"], output_shapes=[[16]]
    )
    assert [each.numpy()[0] for each in [*results, variable]] == [1] * 6


def test_a_capsule_with_no_flags_is_read_only() -> None:
    imported = gangway.from_dlpack(tf.experimental.dlpack.to_dlpack(tf.constant(3.0)))
    with pytest.raises(RuntimeError, match="read-only"):
        execute("aten::add_", imported, 39)
    convert(imported, "torch").add_(39)
    assert not imported.numpy().flags.writeable and tf.constant(3.0).numpy() == 3


class Wrapper:
    def __init__(self, tensor):
        self.__dlpack__ = lambda **options: tensor.__dlpack__(**options)
        self.__dlpack_device__ = tensor.__dlpack_device__


def test_read_only_memory_is_exported_as_a_copy_unless_the_consumer_says_not() -> None:
    constant = tf.constant([3.0])
    x = as_tensor(constant)
    torch.from_dlpack(Wrapper(x)).add_(39)
    torch.from_dlpack(x.__dlpack__(max_version=(1, 3))).add_(39)
    assert constant.numpy() == 3
    shared = np.from_dlpack(x, copy=False)
    assert shared.ctypes.data == x.numpy().ctypes.data and not shared.flags.writeable


def test_no_export_aborts_its_consumer() -> None:
    run("""
        import gangway, numpy as np, pytest, tensorflow as tf, torch
        base = gangway.convert(np.arange(64, dtype="f"), "numpy", copy=True)
        misaligned = np.frombuffer(bytearray(b"x" + base.tobytes()), "f", offset=1)
        for array in base[1:], base[::-1], misaligned:
            x = gangway.as_tensor(array)
            theirs = tf.experimental.dlpack.from_dlpack(x.__dlpack__())
            assert np.array_equal(theirs + theirs, array + array)
            theirs = torch.from_dlpack(x.__dlpack__(max_version=(1, 3)))
            assert np.array_equal(theirs + theirs, array + array)
            with pytest.raises(BufferError, match="crash"):
                x.__dlpack__(copy=False)
    """)


def test_casts_and_packed_lists_are_counted_and_can_be_forbidden() -> None:
    def calls(runtime):
        x = runtime.as_tensor(tf.ones(4))
        yield "cast", lambda: runtime.execute("tf.Add", x, np.ones(4, np.float64))
        yield "cast", lambda: np.asarray(x, np.int32)
        yield "packed", lambda: runtime.execute("tf.Neg", [tf.ones(2), tf.ones(2)])
        yield "packed", lambda: runtime.as_tensor([np.ones(2, "f"), torch.ones(2)])

    runtime = gangway.Runtime()
    for reason, call in calls(runtime):
        call()
        assert copies(runtime) == {reason: 16}
    for reason, call in calls(gangway.Runtime(allow_copies=False)):
        with pytest.raises(BufferError, match=reason):
            call()


def under_dispatch(runtime, x):
    with gangway.torch.dispatch(runtime):
        x.sub_(1)


@pytest.mark.parametrize(
    "write",
    [
        under_dispatch,
        lambda runtime, x: runtime.execute("aten::sub_", x, 1),
        lambda _, x: x.sub_(1),
    ],
)
def test_a_copy_on_write_is_counted_and_can_be_forbidden(write) -> None:
    runtime, constant = gangway.Runtime(), tf.ones(4) + 1
    x = runtime.convert(constant, "torch")
    write(runtime, x)
    assert copies(runtime) == {"copy-on-write": 16} and x.tolist() == [1] * 4
    strict = gangway.Runtime(allow_copies=False)
    x = strict.convert(constant, "torch")
    for _ in range(3):
        with pytest.raises(RuntimeError, match="copy-on-write"):
            write(strict, x)
    assert x.tolist() == constant.numpy().tolist() == [2] * 4


def test_a_view_of_a_copy_on_write_tensor_aliases_it() -> None:
    constant = tf.zeros(4) + 1
    x = convert(constant, "torch")
    view = convert(execute("aten::view", x, [2, 2]), "torch")
    view.add_(1)
    x.add_(1)
    assert x.tolist() == view.flatten().tolist() == [3] * 4
    # A view of TensorFlow's own tensor is not that tensor's to change.
    theirs = as_tensor(constant)
    convert(execute("aten::view", theirs, [2, 2]), "torch").add_(1)
    assert execute("aten::sum", theirs).numpy() == 4
