"""ONNX Runtime's ops, one at a time."""

import os
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gangway
from gangway import execute

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def test_memory_is_shared_both_ways():
    runtime = gangway.Runtime(allow_copies=False)
    result = runtime.execute("onnx.Softmax", X, axis=0)
    assert_allclose(result, softmax(X, 0), rtol=1e-6)
    result.numpy()[:] = 4
    assert runtime.execute("onnx.Sqrt", result).tolist() == [[2] * 3] * 2
    report = runtime.report().to_dict()
    assert (report["bytes_copied"], report["bytes_shared"] >= 2 * X.nbytes) == (0, True)


@pytest.mark.parametrize(
    "run",
    [
        lambda x: execute("onnx.Identity", x),
        lambda x: execute("onnx.Reshape", x, [6]),
        lambda x: execute("onnx.Dropout", x),
        lambda x: execute("onnx.Constant", value=x),
        lambda x: execute("onnx.SequenceAt", [x], 0),
        lambda x: execute("onnx.OptionalGetElement", execute("onnx.Optional", x)),
    ],
)
def test_a_result_is_no_alias(run):
    x = X.copy()
    run(x).numpy()[:] = -1
    assert_array_equal(x, X)
    assert_array_equal(run(x).numpy().ravel(), X.ravel())


def test_optional_and_variadic_inputs_and_outputs():
    assert execute("onnx.Clip", X, None, 2).tolist() == execute("onnx.Clip", X, max=2).tolist()
    assert execute("onnx.Concat", X, X, axis=0).shape == (4, 3)
    assert execute("onnx.Concat", [X, X], axis=1).shape == (2, 6)
    assert [each.shape for each in execute("onnx.Split", X, [1, 2], axis=1)] == [(2, 1), (2, 2)]
    assert len(execute("onnx.Split", X, [1, 1, 1], axis=1)) == 3
    assert execute("onnx.TopK", X, [1])[1].tolist() == [[2], [2]]
    assert execute("onnx.Unique", X).shape == (6,)
    assert execute("onnx.Unique", X, outputs=4)[3].tolist() == [1] * 6
    assert execute("onnx.Slice", X, [1], [2**63 - 1]).tolist() == [[3, 4, 5]]


def test_the_opset_is_the_callers_or_the_newest_that_has_the_op():
    x = X.reshape(1, 2, 3)
    assert_allclose(execute("onnx.Softmax", x), softmax(x), rtol=1e-6)
    assert_allclose(execute("onnx.Softmax", x, opset=11), softmax(x, (1, 2)), rtol=1e-6)
    for opset in (11, 13, None):
        for axes, shape in ([0], (1, 2, 3)), ([2], (2, 3, 1)):
            assert execute("onnx.Unsqueeze", X, axes=axes, opset=opset).shape == shape
    assert execute("onnx.Upsample", X, [1.0, 2.0]).shape == (2, 6)


def test_other_domains_have_their_attributes_and_results_worked_out():
    assert execute("onnx.ai.onnx.ml.Binarizer", X, threshold=3).numpy().sum() == 2
    assert_allclose(execute("onnx.com.microsoft.QuickGelu", X, alpha=0), X / 2)
    assert len(execute("onnx.com.microsoft.Unique", X.ravel())) == 3
    features = {"b": 2.0}, {"string_vocabulary": ["a", "b"]}
    assert execute("onnx.ai.onnx.ml.DictVectorizer", features[0], **features[1]).tolist() == [
        [0, 2]
    ]


def test_numbers_keep_their_precision_and_a_valid_division_runs():
    assert execute("onnx.Pow", np.float64(1e10), 0.1).item() == pytest.approx(10, 1e-12)
    assert execute("onnx.Div", np.int32([-(2**31), 4]), [2, -1]).tolist() == [-(2**30), -4]


def test_a_tensor_attribute_counts_by_its_elements():
    for value in (1, 2, 1):
        filled = execute("onnx.ConstantOfShape", [2], value=np.array([value], np.int16))
        assert (filled.dtype, filled.tolist()) == ("int16", [value] * 2)


def test_a_graph_attribute_uses_values_from_outside():
    negate, double = (
        onnx.parser.parse_graph(f"branch () => (float[2,3] y) {{ y = {body} }}")
        for body in ("Neg(x)", "Add(x, x)")
    )
    for condition, expected in (True, -X), (False, 2 * X):
        [y] = execute("onnx.If", condition, then_branch=negate, else_branch=double, outer={"x": X})
        assert_array_equal(y, expected)


def test_strings_sequences_and_optionals():
    joined = execute("onnx.StringConcat", np.array(["é\0", ""], object), np.array(["b"]))
    assert joined.tolist() == ["é\0b".encode(), b"b"]
    rows = execute("onnx.SplitToSequence", X, keepdims=0)
    assert [each.tolist() for each in rows] == X.tolist()
    for empty in ([], execute("onnx.SequenceEmpty", dtype=np.int64)):
        assert len(empty) == 0
        assert execute("onnx.SequenceInsert", empty, np.int64(3))[0].item() == 3
    assert execute("onnx.OptionalHasElement", execute("onnx.Optional", rows))
    assert not execute("onnx.OptionalHasElement", None)


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "float16",
        "int8",
        "int4",
        "uint4",
        "int2",
        "uint2",
        *(f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    ],
)
def test_narrow_dtypes_go_in_and_out(dtype):
    x = np.array([1, -2, 1] if dtype.startswith("int") else [1, 2, 1], np.float32)
    narrow = execute("onnx.Cast", x, to=dtype)
    assert narrow.dtype == narrow.numpy().dtype.name == dtype
    for given in (narrow, x.astype(getattr(ml_dtypes, dtype, dtype))):
        assert execute("onnx.Cast", given, to=np.float32).tolist() == x.tolist()


def test_a_seed_repeats_and_no_seed_does_not():
    def draw(count, **seed):
        return tuple(execute("onnx.RandomUniform", shape=[count], **seed).tolist()[:3])

    assert draw(3, seed=1) == draw(3, seed=1) != draw(3, seed=2)
    assert len({draw(3), draw(3), draw(4)}) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: execute("onnx.Sofmax", X), "onnx.Sofmax"),
        (lambda: execute("com.microsoft.Gelu", X), "onnx.com.microsoft.Gelu"),
        (lambda: execute("onnx.Relu", X, X), "input size 2"),
        (lambda: execute("onnx.Softmax", X, axes=0), "Unrecognized attribute: axes"),
        (lambda: execute("onnx.Softmax", X, axis="last"), "'axis' needs an integer"),
        (lambda: execute("onnx.Softmax", X, 0), "attributes by name"),
        (lambda: execute("onnx.Add", X, X.T), "broadcast"),
        (lambda: execute("onnx.Add", X, X.astype(int)), "different types"),
        (lambda: execute("onnx.Relu", X, opset=99), "supports opsets up to \\d+, not 99"),
        (lambda: execute("onnx.Relu", X, opset=5), "before 7"),
        (lambda: execute("onnx.Div", np.int32(1), 0), "by zero"),
        (lambda: execute("onnx.Mod", np.int64(-(2**63)), -1), "overflows"),
        (lambda: execute("onnx.Split", X), "'num_outputs'"),
        (lambda: execute("onnx.If", True, then_branch=b"\xff", else_branch=b""), "parse"),
        (lambda: execute("onnx.SequenceLength", [X, X.astype(int)]), "one dtype"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        call()


def test_a_kernel_is_bound_to_the_newest_schema_and_spared_an_older_meaning():
    runtime, seen = gangway.Runtime(verify=True), []

    def concat(inputs, axis):
        seen.append(axis)
        return np.concatenate([each.numpy() for each in inputs], axis)

    runtime.add_kernel("onnx.Concat", concat)
    runtime.add_kernel("onnx.Softmax", lambda x, axis: softmax(x.numpy(), axis))
    runtime.add_kernel("onnx.com.microsoft.QuickGelu", lambda x, alpha: x.numpy() / 2 + alpha)
    runtime.execute("onnx.Concat", X, X, axis=0)
    runtime.execute("onnx.Concat", [X, X], axis=1, opset=11)
    runtime.execute("onnx.Softmax", X)
    runtime.execute("onnx.Softmax", X[None], opset=11)
    runtime.execute("onnx.com.microsoft.QuickGelu", X, alpha=0.0)
    report = runtime.report().to_dict()
    assert (seen, report["native_ops"], report["mismatches"]) == ([0, 1], 4, [])
    assert "another meaning before opset 13" in str(runtime.report())


def test_threads_share_the_sessions():
    sums = {}

    def count(step):
        x = np.float32(0)
        for i in range(300):  # More kinds of call than are kept.
            x = execute("onnx.Add", x, execute("onnx.Constant", value_float=step + i % 150))
        sums[step] = x.item()

    threads = [threading.Thread(target=count, args=[step]) for step in (0, 1, 200)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert sums == {step: 300 * step + 149 * 150 for step in (0, 1, 200)}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_a_large_op():
    x = np.ones((300, 300), np.float32)
    assert execute("onnx.MatMul", x, x)[0, 0].item() == 300
    if (child := os.fork()) == 0:
        os._exit(int(execute("onnx.MatMul", x, x)[0, 0].item()) - 300)
    assert os.waitpid(child, 0)[1] == 0
