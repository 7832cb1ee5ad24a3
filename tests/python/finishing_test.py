"""What has finished when `execute` returns, and what a failed call leaves behind."""

import threading

import numpy as np
import pytest
import tensorflow as tf
import torch
from gate import private
from process_test import run

import gangway
from gangway import as_tensor, convert, execute


def slow_op_on(x, runtime=gangway):
    """Has the value of `x`, a second or so from now."""
    slow = runtime.execute("aten::logcumsumexp", private(np.zeros(4_000_000)), 0)
    return runtime.execute("aten::add.Tensor", x, runtime.execute("aten::min", slow))


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize("op", ["aten::sum", "tf.Sum"])
@pytest.mark.parametrize(
    "share",
    [
        as_tensor,
        lambda x: as_tensor(torch.from_numpy(x)),
        lambda x: as_tensor(read_only(x)),
        lambda x: execute("aten::alias", x),
    ],
)
def test_a_refill_after_the_call_changes_no_result(op, share) -> None:
    buffer, sums = np.zeros(1_000_000), []
    for i in range(10):
        buffer[:] = i
        sums.append(execute(op, share(buffer), *([0] if op == "tf.Sum" else [])))
    assert [each.numpy() for each in sums] == [i * 1e6 for i in range(10)]


@pytest.mark.parametrize("to", ["numpy", "torch"])
def test_memory_that_was_handed_out_is_the_callers_to_write(to) -> None:
    x, sums = private(np.zeros(1_000_000)), []
    mine = convert(x, to)
    for i in range(5):
        mine[:] = i
        sums.append(execute("aten::sum", x))
    assert [each.numpy() for each in sums] == [i * 1e6 for i in range(5)]


@pytest.mark.parametrize("hand_out", [np.asarray, torch.from_dlpack, lambda x: convert(x, "torch")])
def test_handing_out_memory_waits_for_its_readers_in_every_runtime(hand_out) -> None:
    x = private(np.ones(4))
    y = slow_op_on(x, gangway.Runtime())
    hand_out(x)[:] = 7
    assert y.numpy().tolist() == [1] * 4


def test_set_waits_for_the_readers_of_what_it_hands_out() -> None:
    x, mine = private(np.ones(4)), torch.empty(0, dtype=torch.float64)
    y = slow_op_on(x)
    execute("aten::set_.source_Tensor", mine, x)
    mine.fill_(7)
    assert y.numpy().tolist() == [1] * 4


def test_a_pure_op_on_private_or_immutable_memory_is_left_pending() -> None:
    entered, leave = threading.Event(), threading.Event()

    def hold(x):
        entered.set()
        assert leave.wait(60)
        return x

    function = tf.function(lambda x: tf.numpy_function(hold, [x], tf.float64, stateful=False))
    graph = function.get_concrete_function(tf.TensorSpec([1], tf.float64)).graph
    [token] = [op.get_attr("token") for op in graph.get_operations() if "PyFunc" in op.type]
    once_exported = private(np.ones(1))
    assert once_exported.numpy() == 1
    for x in (private(np.ones(1)), once_exported, tf.ones(1, tf.float64), as_tensor([1.0])):
        entered.clear(), leave.clear()
        [y] = gangway.Runtime().execute("tf.PyFuncStateless", [x], token=token, Tout=[tf.float64])
        assert entered.wait(60) and "pending" in repr(y)
        leave.set()
        assert y.numpy() == 1


def test_random_ops_draw_from_the_seed_that_was_set_before_them() -> None:
    p, shape, draws = private(np.full(50_000, 0.5, "f")), as_tensor(tf.constant([50_000])), []
    for seed in range(8):
        torch.manual_seed(seed)
        tf.random.set_seed(seed)
        uniform = execute("tf.RandomUniform", shape, dtype=tf.float32, seed=1, seed2=2)
        draws.append((execute("aten::bernoulli", p), uniform))
    for seed, (bernoulli, uniform) in enumerate(draws):
        torch.manual_seed(seed)
        tf.random.set_seed(seed)
        assert np.array_equal(bernoulli, torch.bernoulli(torch.full((50_000,), 0.5)))
        expected = tf.raw_ops.RandomUniform(shape=[50_000], dtype=tf.float32, seed=1, seed2=2)
        assert np.array_equal(uniform, expected)


def test_a_variable_is_read_before_the_next_assign() -> None:
    variable, reads = tf.Variable(tf.zeros(100_000)), []
    handle = as_tensor(variable.handle)
    for i in range(20):
        variable.assign(tf.fill([100_000], float(i)))
        reads.append(execute("tf.ReadVariableOp", handle, dtype=tf.float32))
    assert [each.numpy()[-1] for each in reads] == list(range(20))


def test_a_write_happens_while_a_tensorflow_result_of_its_memory_lives() -> None:
    array, one = convert(np.zeros(16, "f"), "numpy", copy=True), private(np.ones(16, "f"))
    w = as_tensor(array)
    kept = execute("tf.Reshape", w, [4, 4])
    for _ in range(100):
        execute("aten::add_", w, one)
    assert array.tolist() == [100] * 16 and not kept.numpy().any()


def test_a_refused_write_raises() -> None:
    array = convert(np.zeros(16, "f"), "numpy", copy=True)
    kept = convert(array, "tensorflow", copy=False)
    with pytest.raises(RuntimeError, match="still holds"):
        execute("aten::add_", as_tensor(array), 1)
    with pytest.raises(RuntimeError, match="read-only"):
        execute("aten::add_", execute("tf.Neg", kept), 1)
    assert not array.any()


def test_a_script_that_ends_with_a_write_has_made_it(tmp_path) -> None:
    run(f"""
        import gangway, numpy as np
        file = np.memmap({str(tmp_path / "data")!r}, "f", "w+", shape=1_000_000)
        x = gangway.convert(np.zeros(1_000_000, "f"), "gangway", copy=True)
        for _ in range(20):
            x = gangway.execute("aten::add", x, 1)
        gangway.execute("aten::copy_", gangway.as_tensor(file), x)
    """)
    assert (np.fromfile(tmp_path / "data", "f") == 20).all()


@pytest.mark.parametrize("wrap", [lambda x: x, as_tensor])
def test_an_out_that_is_too_small_for_shared_memory_raises(wrap) -> None:
    out = np.zeros(2, "f")
    with pytest.raises(BufferError, match="shape"):
        execute("aten::add.out", np.ones(8, "f"), 1, out=wrap(out))
    assert not out.any()


def test_a_hidden_write_to_an_array_that_crosses_as_a_copy_is_refused() -> None:
    def packed(count):
        return np.zeros(count, [("pad", "u1"), ("x", "f4")])["x"]

    ones = tf.ones((1,))
    with pytest.raises(BufferError, match=r"only as a copy \(strided"):
        execute("tf.InplaceAdd", packed(4), [0], ones)
    with pytest.raises(BufferError, match=r"only as a copy \(cast"):
        execute("tf.InplaceAdd", np.zeros(4, np.float64), [0], ones)
    x, variance = np.ones((2, 3), "f"), np.ones(3, "f")
    with pytest.raises(BufferError, match="only as a copy"):
        execute("aten::native_batch_norm", x, None, None, packed(3), variance, True, 0.5, 1e-5)
    execute("aten::native_batch_norm", x, None, None, packed(3), variance, False, 0.5, 1e-5)


def test_tensorflows_write_counts_in_pytorchs_version() -> None:
    x = torch.ones(4)
    execute("tf.InplaceAdd", x, np.array([0], np.int32), torch.ones(1))
    assert (x.tolist(), x._version) == ([2, 1, 1, 1], 1)


def test_a_hidden_write_in_a_function_reaches_the_array() -> None:
    stored = tf.Variable(tf.zeros(4))

    @tf.function(input_signature=[tf.TensorSpec([4])])
    def bump(x):
        return stored.assign(tf.raw_ops.InplaceAdd(x=x, i=[0], v=[1.0])).handle

    concrete = bump.get_concrete_function()
    concrete.add_to_graph()
    array = convert(np.zeros(4, "f"), "numpy", copy=True)
    execute(f"tf.{concrete.name.decode()}", array, *concrete.captured_inputs)
    assert array.tolist() == [1, 0, 0, 0]
    array[:] = 9
    assert stored.numpy().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("make", [private, as_tensor, torch.from_numpy])
@pytest.mark.parametrize("mistake", [np.ones(3), "a"])
def test_a_mistake_leaves_the_tensor_and_its_views_usable(make, mistake) -> None:
    x = make(np.ones(4))
    view = execute("aten::view", x, [2, 2])
    with pytest.raises(ValueError):
        execute("aten::add_.Tensor", x, mistake)
    with pytest.raises(ValueError):
        execute("aten::add_.Tensor", x, execute("aten::mm", private(np.ones(2)), view))
    execute("aten::add_", x, 1)
    assert view.numpy().tolist() == [[2, 2], [2, 2]]


def test_another_threads_mistake_never_reaches_a_reader() -> None:
    x, wrong, done = torch.ones(4), torch.ones(3), threading.Event()

    def make_mistakes():
        for _ in range(300):
            with pytest.raises(ValueError):
                execute("aten::sub_", x, wrong)
        done.set()

    threading.Thread(target=make_mistakes).start()
    while not done.is_set():
        assert execute("aten::sum", x).numpy() == 4


def test_ctrl_c_withdraws_a_write_and_leaves_its_tensor() -> None:
    run("""
        import signal, gangway, numpy as np
        x = gangway.convert(np.ones(1), "gangway", copy=True)
        slow = gangway.convert(np.zeros(4_000_000), "gangway", copy=True)
        for _ in range(10):
            slow = gangway.execute("aten::logcumsumexp", slow, 0)
        slow = gangway.execute("aten::min", slow)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            gangway.execute("aten::add_.Tensor", x, slow, alpha=2)
            raise SystemExit("it was not interrupted")
        except KeyboardInterrupt:
            pass
        gangway.execute("aten::add_", x, 1)
        assert x.numpy() == 2
        gangway.synchronize()
    """)


def test_a_stateful_op_runs_inside_another_ops_callback() -> None:
    run("""
        import threading, gangway, gangway.tensorflow, numpy as np, tensorflow as tf
        variable = tf.Variable(0.0)

        def bump():
            gangway.execute("tf.AssignAddVariableOp", variable.handle, 1.0)

        def callback(x):
            bump()
            helper = threading.Thread(target=bump)
            helper.start()
            helper.join()
            return gangway.execute("aten::neg", x).numpy()

        function = gangway.tensorflow.function(lambda x: tf.numpy_function(callback, [x], x.dtype))
        assert function(np.ones(2, "f")).numpy().tolist() == [-1, -1] and variable == 2
    """)


def test_back_pressure_is_set_by_keyword() -> None:
    runtime = gangway.Runtime(max_pending_bytes=1 << 20)
    results = [runtime.execute("aten::cumsum", private(np.ones(1 << 20)), 0) for _ in range(8)]
    assert sum("pending" in repr(each) for each in results) <= 1
    with pytest.raises(ValueError, match="at least 1"):
        gangway.Runtime(max_pending_ops=0)


def test_a_file_is_read_before_the_caller_can_change_it(tmp_path) -> None:
    file, contents = tmp_path / "file", []
    for i in range(50):
        file.write_text(str(i))
        contents.append(execute("tf.ReadFile", str(file)))
    assert [each.numpy().item() for each in contents] == [b"%d" % i for i in range(50)]


@pytest.mark.parametrize("hand_out", [np.asarray, torch.from_dlpack, lambda x: convert(x, "torch")])
def test_a_write_to_memory_that_was_handed_out_reaches_it_though_tensorflow_held_it(hand_out):
    w = execute("aten::zeros", [16])
    held = execute("tf.Reshape", w, [4, 4])
    hand_out(w)[0] += 1
    assert w.numpy()[0] == 1
    assert not held.numpy().any()


def test_tensorflow_s_own_conversion_keeps_the_value_that_it_was_given() -> None:
    w = execute("aten::zeros", [16])
    taken = [tf.convert_to_tensor(w), tf.identity(w), tf.convert_to_tensor(w, tf.float64)]
    execute("aten::add_", w, 4)
    assert not any(each.numpy().any() for each in taken)


def test_an_op_that_only_checks_raises_at_once() -> None:
    with pytest.raises(ValueError, match="nonzero"):
        execute("aten::_assert_async", private(np.zeros(1)))


def test_an_op_has_finished_while_a_setting_of_pytorch_s_is_changed() -> None:
    x = private(np.zeros(4_000_000))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert "pending" not in repr(execute("aten::logcumsumexp", x, 0))


def test_a_callback_may_synchronize_the_runtime_that_runs_it() -> None:
    runtime = gangway.Runtime()

    def callback(x):
        runtime.synchronize()
        return x

    call = gangway.tensorflow.function(
        lambda x: tf.numpy_function(callback, [x], tf.float32), runtime=runtime
    )
    assert call(np.float32(1)) == 1


def test_calls_that_look_alike_are_each_read_for_themselves() -> None:
    x = torch.arange(6.0).reshape(2, 3)
    for _ in range(2):
        for other in (2, 2.5, True, torch.tensor(2), torch.ones(3), np.float32(2)):
            expected = x * (other.item() if isinstance(other, np.generic) else other)
            assert torch.equal(convert(execute("aten::mul", x, other), "torch"), expected)
        for size in (torch.tensor(1), torch.tensor(2), 3):
            assert execute("aten::narrow", x, 1, 0, size).shape == (2, int(size))
        for count in (1, 3):
            assert len(execute("tf.Split", as_tensor(np.int32(1)), x, num_split=count)) == count
        for dtype in (np.float32, np.float64):
            assert execute("tf.Add", x, np.ones(3, dtype)).dtype == "float32"
