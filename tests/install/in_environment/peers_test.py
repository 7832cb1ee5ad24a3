"""Other people's arrays and models. wheel_test.py runs this where they are installed."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from PIL import Image

import gangway


@pytest.fixture
def runtime():
    return gangway.Runtime()


def copied(runtime):
    return runtime.reset_report().to_dict()["bytes_copied"]


def private(runtime, array):
    tensor = runtime.convert(array, "gangway", copy=True)
    runtime.reset_report()
    return tensor


@pytest.mark.parametrize("to", ["numpy", "torch", "tensorflow", "jax"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool", "float8_e5m2"])
def test_a_jax_array_is_shared(runtime, to, dtype):
    x = jnp.arange(32).astype(dtype)
    back = runtime.convert(runtime.convert(x, to), "jax")
    assert back.dtype == x.dtype and np.array_equal(back, x)
    if to in ("tensorflow", "jax"):
        assert copied(runtime) == 0 and back.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()


def test_nothing_writes_a_jax_array(runtime):
    x = jnp.zeros(16)
    runtime.convert(x, "torch").add_(1)
    assert not runtime.convert(x, "numpy").flags.writeable
    with pytest.raises(RuntimeError, match="read-only"):
        runtime.execute("aten::add_", x, 1)
    tensor = runtime.as_tensor(x)
    jax.jit(lambda a: a + 1, donate_argnums=0)(x).block_until_ready()
    assert tensor.tolist() == [0] * 16


def test_jax_gets_a_copy_of_what_the_caller_can_write(runtime):
    x = torch.zeros(16)
    assert runtime.explain(x, "jax").reason == "writable"
    kept, through_jnp = runtime.convert(x, "jax"), jnp.asarray(runtime.as_tensor(x))
    assert copied(runtime) == 128
    shared = runtime.convert(x, "jax", copy=False)
    assert shared.unsafe_buffer_pointer() == x.data_ptr()
    x += 1
    assert not kept.any() and not through_jnp.any()


def test_a_write_moves_away_from_what_jax_holds(runtime):
    x = private(runtime, np.zeros(16, "f"))
    kept = runtime.convert(x, "jax")
    assert copied(runtime) == 0
    runtime.execute("aten::add_", x, 1)
    assert x.tolist() == [1] * 16
    kept_later = runtime.convert(x, "jax")
    x.numpy()[:] = 5
    assert (kept.sum(), kept_later.sum()) == (0, 16)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x, None),
        (lambda x: gangway.execute("aten::t", x), None),
        (lambda x: x[:, ::2], "strided"),
        (lambda x: x[::-1], "strided"),
        (lambda x: x[1:], "misaligned"),
        (lambda x: x[:0], None),
    ],
)
def test_jax_shares_the_layouts_that_it_can(view, reason):
    x = view(gangway.convert(np.arange(24, dtype="f").reshape(4, 6), "gangway", copy=True))
    assert gangway.explain(x, "jax").reason == reason
    gangway.reset_report()
    assert gangway.convert(x, "jax").tolist() == x.tolist()
    assert bool(copied(gangway)) == bool(reason)


def test_64_bits_are_not_narrowed_unasked():
    wide = np.array([2**40])
    with pytest.raises(BufferError, match="jax_enable_x64"):
        gangway.convert(wide, "jax")
    with jax.enable_x64():
        assert gangway.convert(wide, "jax").tolist() == [2**40]
    assert jnp.asarray(gangway.as_tensor(np.ones(2))).dtype == jnp.asarray(np.ones(2)).dtype


def test_what_jax_cannot_give_is_refused():
    with pytest.raises(TypeError, match="traced array"):
        jax.grad(lambda x: gangway.as_tensor(x))(1.0)
    with pytest.raises(BufferError, match="JAX exchanges no key"):
        gangway.as_tensor(jax.random.key(0))
    with pytest.raises(BufferError, match="JAX exchanges no string"):
        gangway.convert(tf.constant("text"), "jax")


def test_ops_take_jax_arrays():
    assert gangway.execute("tf.AddV2", jnp.ones(2), 1).tolist() == [2, 2]
    assert gangway.execute("aten::neg", jnp.ones(2)).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("x", "values", "is_shared"),
    [
        (pd.Series([1.0, 2.0]), [1, 2], True),
        (pd.Series(["a", "b"]), [b"a", b"b"], False),
        (pd.DataFrame(np.eye(2)), [[1, 0], [0, 1]], True),
        (pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}), [[1, 0.5], [2, 1.5]], False),
        (pa.array([1, 2, 3])[1:], [2, 3], True),
        (pa.array([True, False]), [True, False], False),
        (pa.chunked_array([[1], [2]]), [1, 2], False),
        (pa.py_buffer(b"\1\2"), [1, 2], True),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_column_or_a_table_crosses(runtime, x, values, is_shared):
    assert runtime.as_tensor(x).tolist() == values
    assert runtime.convert(x, "tensorflow").numpy().tolist() == values
    if is_shared:
        assert np.shares_memory(runtime.convert(x, "numpy", copy=False), np.asarray(x))


def test_tensorflow_keeps_no_column_that_pandas_can_write():
    column = pd.Series(np.zeros(4096))
    kept = gangway.convert(column[-column.to_numpy().ctypes.data % 64 // 8 :], "tensorflow")
    column[:] = 1
    assert not kept.numpy().any()


def test_nothing_writes_an_arrow_array():
    column = pa.array([1, 2])
    gangway.convert(column, "torch").add_(1)
    assert column.to_pylist() == [1, 2]


@pytest.mark.parametrize(
    "x",
    [
        pa.array([1, None]),
        pd.Series([1, None], dtype="Int64"),
        pd.DataFrame({"a": [2**53 + 1], "b": [0.5]}),
    ],
)
def test_integers_lose_no_null_or_digit(x):
    with pytest.raises(TypeError, match="rounded, or its nulls"):
        gangway.as_tensor(x)


def test_an_image_of_one_bit_has_true_booleans():
    image = Image.new("L", (2, 1), 200).convert("1", dither=0)
    assert gangway.execute("tf.LogicalNot", image).tolist() == [[False, False]]


def test_an_image_crosses():
    assert (
        gangway.convert(Image.new("RGB", (3, 2), (1, 2, 3)), "torch").tolist()
        == [[[1, 2, 3]] * 3] * 2
    )


def test_a_hugging_face_export_names_its_class_and_then_runs(tmp_path):
    import transformers

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = transformers.BertModel(config).eval()
    torch.export.save(torch.export.export(model, (torch.ones(1, 4).long(),)), tmp_path / "m.pt2")
    command = [sys.executable, "-m", "gangway", "profile", tmp_path / "m.pt2"]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refused.returncode == 2 and "Traceback" not in refused.stderr
    assert refused.stderr.endswith("--import transformers.modeling_outputs.\n")
    assert b"aten::addmm" in subprocess.check_output(
        [*command, "--import", "transformers.modeling_outputs"]
    )
