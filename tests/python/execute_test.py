"""`gangway.execute`: arguments, results, asynchrony, and the caller's own memory."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import pytest
import tensorflow as tf
import torch
from gate import Gate, private

import gangway
from gangway import as_tensor, execute


def listed(x: Any) -> Any:
    return x.numpy().tolist() if isinstance(x, gangway.Tensor) else type(x)(map(listed, x))


@pytest.mark.parametrize("wrap", [as_tensor, np.asarray, torch.as_tensor, tf.constant])
def test_results_are_grouped_as_the_framework_groups_them(wrap: Any) -> None:
    x = wrap(np.array([3.0, 1.0], np.float32))
    assert listed(execute("aten::sort", x)) == ([1, 3], [1, 0])
    assert listed(execute("aten::unbind.int", x)) == [3, 1]
    assert listed(execute("tf.Unpack", x, num=2)) == [3, 1]
    assert listed(execute("tf.Split", 0, x, num_split=1)) == [[3, 1]]
    assert listed(execute("tf.TopKV2", x, 1)) == ([3], [0])
    assert execute("aten::equal", x, x) is True
    assert execute("aten::item", execute("aten::sum", x)) == 4.0
    assert execute("tf.Assert", True, [x]) is None


def test_aten_arguments_are_those_of_torch_ops() -> None:
    x = np.arange(4.0).reshape(2, 2)
    assert listed(execute("aten::add", x, tf.ones(2, tf.float64), alpha=2)) == [[2, 3], [4, 5]]
    assert listed(execute("aten::sum", x, (0,), keepdim=True)) == [[2, 4]]
    assert listed(execute("aten::index.Tensor", x, [None, np.array([1])])) == [[1], [3]]
    assert listed(execute("aten::mul.Scalar", x[0], np.float32(2))) == [0, 2]
    assert listed(execute("aten::relu.default", x[0])) == [0, 1]
    assert listed(execute("aten::full", [2], torch.tensor(3.0))) == [3, 3]
    assert listed(execute("aten::add.Tensor", x[0], x[0], alpha=as_tensor(2))) == [0, 3]
    assert execute("aten::rand", [2], generator=torch.default_generator).shape == (2,)
    options = {"dtype": torch.int8, "layout": torch.strided, "device": torch.device("cpu")}
    assert execute("aten::ones", torch.Size([2]), **options).dtype == "int8"
    assert (
        execute("aten::clone", x.T, memory_format=torch.contiguous_format)
        .numpy()
        .flags.c_contiguous
    )


@pytest.mark.parametrize("wrap", [torch.as_tensor, as_tensor])
def test_a_tensor_stands_for_numbers_where_torch_ops_lets_it(wrap: Any) -> None:
    x, t = torch.arange(6.0).reshape(1, 2, 3), torch.tensor

    def wrapped(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(wrapped, value))
        return wrap(value) if isinstance(value, torch.Tensor) else value

    for op, *args in [
        ("sum", [t(1)]),
        ("sum", [1], t(True)),
        ("sum", range(2)),
        ("view", [t(3), 2]),
        ("view", t([3, 2])),
        ("view", np.array([3, 2])),
        ("squeeze", t(0)),
        ("softmax", t(1)),
    ]:
        expected = getattr(torch.ops.aten, str(op))(x, *args).tolist()
        assert listed(execute(f"aten::{op}", wrap(x), *wrapped(args))) == expected, op
    assert execute("aten::sum", x, [0], dtype=7).dtype == "float64"
    with pytest.raises(RuntimeError, match="failed to match any schema"):
        torch.ops.aten.sum(x, t(1))
    with pytest.raises(ValueError, match="schema"):
        execute("aten::sum", x, wrap(t(1)))


def test_generators_storages_and_streams_cross() -> None:
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    default = torch.get_rng_state()
    x = as_tensor(np.zeros(1 << 16, np.float32))
    execute("aten::uniform_", x, generator=ours)
    after = torch.rand(3, generator=ours)  # The op has finished with it.
    assert np.array_equal(x, torch.empty(x.shape).uniform_(generator=theirs))
    assert torch.equal(after, torch.rand(3, generator=theirs))
    drawn = execute("aten::randn", [3], generator=ours)
    assert np.array_equal(drawn, torch.randn(3, generator=theirs))
    assert torch.equal(default, torch.get_rng_state())

    source = torch.arange(4.0)
    for target in (torch.empty(0), as_tensor(np.zeros(1, np.float32))):
        execute("aten::set_", target, source.untyped_storage(), 1, [2])
        execute("aten::neg_", target)
        assert np.array_equal(as_tensor(target), source[1:3])
    assert source.tolist() == [0, 1, 2, 3]

    with pytest.raises(ValueError, match="needs a tensor, but was given a generator"):
        execute("aten::add.Tensor", source, ours)
    with pytest.raises(ValueError, match="no overload of aten::add takes"):
        execute("aten::add", source, ours)
    with pytest.raises(RuntimeError, match=r"Could not run 'aten::record_stream'.*CPU"):
        execute("aten::record_stream", source, torch.Stream("cpu"))


@pytest.mark.parametrize("wrap", [torch.as_tensor, as_tensor])
def test_a_repeated_call_does_what_the_first_did(wrap: Any) -> None:
    runtime, memory = gangway.Runtime(), torch.ones(16)
    x, results = wrap(memory), []
    for _ in range(3):
        assert listed(runtime.execute("tf.Sub", x, torch.ones(16))) == [0] * 16
        assert listed(runtime.execute("aten::sub", x, x)) == [0] * 16
        results.append(runtime.execute("tf.Identity", memory))
        with pytest.raises(ValueError, match="Incompatible shapes"):
            runtime.execute("tf.Sub", x, wrap(torch.ones(3))).numpy()
        with pytest.raises(BufferError, match="requires grad"):
            runtime.execute("tf.Sub", x, torch.ones(16, requires_grad=True))
        lazy = torch.full([16], 1j).conj().imag
        assert listed(runtime.execute("tf.Sub", x, lazy)) == [2] * 16
    memory.zero_()
    assert [sum(listed(each)) for each in results] == [16] * 3


def test_a_write_shows_in_the_callers_tensor_on_return() -> None:
    array, out = np.ones(2), torch.empty(0, dtype=torch.float64)
    execute("aten::add_.Tensor", array, 1)
    execute("aten::neg.out", array, out=out)
    assert (array.tolist(), out.tolist()) == ([2, 2], [-2, -2])


def test_a_write_that_the_callers_array_would_miss_is_refused() -> None:
    with pytest.raises(BufferError, match="only as a copy"):
        execute("aten::add_", np.zeros(2, "i1,f4")["f1"], 1)
    with pytest.raises(BufferError, match=r"from \(0,\) to \(2,\)"):
        execute("aten::neg", np.ones(2), out=np.zeros(0))


def test_ctrl_c_waits_for_an_op_that_is_writing_the_callers_tensor() -> None:
    x, out = torch.ones(1500, 1500), torch.zeros(1500, 1500)
    seen = out.numpy()

    def interrupt_once_started(*_: object) -> None:
        if seen[0, 0] or seen[-1, -1]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    def multiply_until_interrupted() -> None:
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        execute("aten::mm", x, x, out=out)
        interrupt_once_started()

    previous = signal.signal(signal.SIGALRM, interrupt_once_started)
    try:
        with pytest.raises(KeyboardInterrupt):
            multiply_until_interrupted()
        assert seen[-1, -1] == seen.min() == 1500
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_tensorflow_inputs_are_read_as_raw_ops_reads_them() -> None:
    for two in (as_tensor(np.int32(2)), torch.tensor(2, dtype=torch.int32)):
        assert execute("tf.Reshape", tf.ones(4), [two, 2]).shape == (2, 2)
    for x, y in [(tf.ones(2), np.ones(2)), (np.ones(2), tf.ones(2)), (np.ones(2, "f"), np.ones(2))]:
        assert execute("tf.AddV2", x, y).dtype == tf.raw_ops.AddV2(x=x, y=y).dtype.name
    assert execute("tf.Split", np.array(0), np.ones(2), num_split=1)[0].shape == (2,)


def test_one_op_name_is_a_policy_of_one_op() -> None:
    runtime = gangway.Runtime(fallback_ops="tf.Neg")
    assert listed(runtime.execute("tf.Neg", np.ones(1))) == [-1]
    with pytest.raises(RuntimeError, match="the runtime's fallback_ops"):
        runtime.execute("tf.Abs", np.ones(1))


@pytest.mark.parametrize("x", [np.ones(2), torch.ones(2)])
def test_a_failed_write_leaves_the_callers_tensor_usable(x: Any) -> None:
    other = as_tensor(x)
    with pytest.raises((ValueError, RuntimeError), match="size"):
        execute("aten::add_.Tensor", x, np.ones(3))
    assert listed(execute("aten::neg", x)) == listed(execute("aten::neg", other)) == [-1, -1]


@pytest.mark.parametrize("wrap", [torch.Tensor.numpy, torch.as_tensor])
def test_a_later_write_changes_no_tensorflow_result_or_variable(wrap: Any) -> None:
    memory = torch.ones(16)
    x, variable = wrap(memory), tf.Variable(tf.zeros(16))
    results = [execute("tf.Identity", x), execute("tf.Reshape", x, [4, 4])]
    results += execute("tf.IdentityN", [x])
    execute("tf.AssignVariableOp", variable.handle, x)
    empty = execute("tf.EmptyTensorList", [16], -1, element_dtype=tf.float32)
    items = execute("tf.TensorListPushBack", empty, x)
    memory.zero_()
    results.append(execute("tf.TensorListGetItem", items, 0, [16], element_dtype=tf.float32))
    assert [each.numpy().sum() for each in (*results, variable)] == [16] * 5
    execute("aten::add_.Tensor", x, 1)  # TensorFlow holds none of it.


@pytest.mark.parametrize("make", [torch.ones, lambda n: np.ones(n, np.float32)])
@pytest.mark.parametrize("view", [("aten::view", [4]), ("aten::contiguous",), ("aten::mul_", 1)])
def test_a_view_of_a_raw_tensor_is_as_safe_to_write_as_the_tensor(make: Any, view: Any) -> None:
    for _ in range(2):  # The second call takes the short path.
        x, variable = make(4), tf.Variable(tf.zeros(4))
        alias = execute("aten::alias", execute(view[0], x, *view[1:]))
        execute("tf.AssignVariableOp", variable.handle, alias)
        results = [execute("tf.Identity", alias), execute("tf.Squeeze", [alias])]
        results.append(gangway.tensorflow.function(tf.identity)(alias))
        x += 1
        assert listed(alias) == [2] * 4
        assert [each.numpy().tolist() for each in (variable, *results)] == [[1] * 4] * 4


def test_a_part_of_a_raw_sparse_or_narrow_tensor_is_as_safe_to_write() -> None:
    x = torch.ones(2, dtype=torch.uint8)
    indices = torch.tensor([[0, 1]])
    views = [
        execute("aten::_values", torch.sparse_coo_tensor(indices, x, [2])),
        execute("aten::_values", execute("aten::_sparse_coo_tensor_unsafe", indices, x, [2])),
        execute("aten::alias", x.view(torch.uint4)),
    ]
    results = [execute("tf.Identity", view) for view in views]
    x += 1
    assert [listed(each) for each in views + results] == [[2, 2]] * 3 + [[1, 1]] * 3


def test_a_failed_write_to_a_view_leaves_the_callers_tensor_usable() -> None:
    x = torch.ones(4)
    view = execute("aten::alias", x)
    with pytest.raises(ValueError, match="size"):
        execute("aten::add_.Tensor", view, torch.ones(3))
    assert listed(execute("aten::neg", x)) == [-1] * 4


def test_tensorflow_keeps_writable_memory_only_on_the_callers_word() -> None:
    runtime, x = gangway.Runtime(allow_copies=False), torch.ones(4)
    alias = runtime.execute("aten::view", x, [2, 2])
    for writable in (alias, runtime.as_tensor(alias)):
        with pytest.raises(BufferError, match="copy=False"):
            runtime.execute("tf.Identity", writable)
    kept = runtime.execute("tf.Identity", runtime.convert(alias, "tensorflow", copy=False))
    assert np.shares_memory(kept.numpy(), x.numpy())


def test_a_tensorflow_variable_is_a_tensor_to_either_frameworks_op() -> None:
    variable = tf.Variable([1, 2], dtype=tf.float64)
    assert listed(execute("aten::add", variable, 1)) == [2, 3]
    assert listed(execute("aten::add", torch.ones(2), variable)) == [2, 3]
    assert listed(execute("tf.Mul", 2, variable)) == [2, 4]
    assert listed(execute("tf.Neg", [variable, variable])) == [[-1, -2]] * 2


def test_an_argument_that_no_result_aliases_is_not_copied() -> None:
    runtime = gangway.Runtime(allow_copies=False)
    runtime.execute("tf.Neg", torch.ones(16))
    assert runtime.report().to_dict()["bytes_copied"] == 0
    with pytest.raises(BufferError, match="forbids copies"):
        runtime.execute("tf.Identity", torch.ones(16))


def test_pure_ops_on_private_memory_do_not_wait() -> None:
    gate = Gate()
    total = execute("aten::sum", execute("tf.Mul", gate.tensor, gate.tensor))
    failed = execute("aten::view", gate.tensor, [3])
    assert repr(total) == "<gangway.Tensor, pending>"
    gate.open()
    assert listed(total) == 5
    with pytest.raises((ValueError, RuntimeError), match="aten::view"):
        execute("tf.Neg", failed).numpy()
    assert "failed: aten::view" in repr(failed)


@pytest.mark.parametrize("to", ["numpy", "torch"])
def test_a_writable_conversion_comes_after_pending_readers(to: Any) -> None:
    x = private(np.ones(2, np.float32))
    gate = Gate()
    total = execute("aten::dot", x, gate.tensor)
    with ThreadPoolExecutor() as pool:
        write = pool.submit(lambda: gangway.convert(x, to).__imul__(0))
        assert not wait([write], timeout=0.05).done
        gate.open()
        write.result()
    assert (listed(total), listed(x)) == (3, [0, 0])


def test_a_dropped_runtime_finishes_its_ops() -> None:
    x, gate = private(np.ones(2, np.float32)), Gate()
    difference = gangway.Runtime().execute("aten::sub.Tensor", x, gate.tensor)
    gate.open()
    assert listed(difference) == [0, -1]


def test_threads_may_share_a_runtime_and_drop_python_owners() -> None:
    def work(seed: int) -> float:
        x = as_tensor(np.zeros(2))
        for _ in range(100):
            x = execute("tf.AddV2", x, as_tensor(torch.from_numpy(np.full(2, float(seed)))))
            x = execute("aten::sub.Tensor", x, as_tensor(np.ones(2)))
        return float(x.numpy()[0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [-100, 0, 100, 200]


def test_a_mistake_is_named() -> None:
    x = np.ones(2)
    for op, message in [("tf.AddV3", "AddV2"), ("aten::rleu", "relu"), ("Add", "name of an op")]:
        with pytest.raises(ValueError, match=message):
            execute(op, x, x)
    with pytest.raises(TypeError, match="cannot take a dict"):
        execute("aten::neg", {})
    with pytest.raises(OverflowError):
        execute("aten::add.Scalar", x, 1 << 70)
    with pytest.raises(RuntimeError, match=r"tf\.Neg"):
        gangway.Runtime(fallback_ops=[]).execute("tf.Neg", x)


def test_one_program_mixes_three_frameworks_on_the_same_memory():
    runtime = gangway.Runtime(allow_copies=False)
    x = runtime.execute("onnx.Neg", torch.arange(16.0))
    x = runtime.execute("tf.Cumsum", runtime.execute("aten::abs", x), 0)
    x = runtime.execute("onnx.Add", x, tf.ones(16))
    assert runtime.convert(x, "torch")[:4].tolist() == [1, 2, 4, 7]
