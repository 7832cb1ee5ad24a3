"""Whole models, and `gangway profile` on them. It downloads all-MiniLM-L6-v2."""

import json

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gangway
from gangway.__main__ import main
from gangway.onnx import Backend

X = np.array([[1, -2]], np.float32)


def model_of(body, signature="(float[N,2] x) => (float[N,2] y)", opset=17):
    imports = f'["": {opset}, "ai.onnx.ml": 1, "mine": 1]'
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports}> g {signature} {body}")


def layer(opset=17):
    model = model_of("{ h = MatMul(x, w)  y = Relu(h) }", opset=opset)
    model.graph.initializer.append(onnx.numpy_helper.from_array(3 * np.eye(2, dtype="f"), "w"))
    return model


@pytest.fixture
def saved(tmp_path):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(layer(), tmp_path / "model.onnx", **options)
    return tmp_path / "model.onnx"


def test_pretrained_minilm_gives_onnx_runtimes_outputs_and_copies_nothing():
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.array([[101, 1037, 6080, 4576, 102], [101, 2911, 102, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": np.minimum(ids, 1), "token_type_ids": ids * 0}
    runtime = gangway.Runtime(allow_copies=False)
    [actual] = Backend.prepare(path, runtime=runtime).run(inputs)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert_allclose(
        actual, onnxruntime.InferenceSession(path, options).run(None, inputs)[0], atol=2e-5
    )
    report = runtime.report().to_dict()
    assert (report["bytes_copied"], report["fallback_ops"] > 400) == (0, True)


def test_kernels_verify_and_capture_apply(tmp_path):
    runtime = gangway.Runtime(verify=True)
    runtime.add_kernel("onnx.Relu", lambda x: abs(x.numpy()))
    with runtime.capture(tmp_path):
        assert Backend.run_model(layer(), X, runtime=runtime).y.tolist() == [[3, 0]]
    assert [each["op"] for each in runtime.report().to_dict()["mismatches"]] == ["onnx.Relu"]
    calls = json.loads((tmp_path / "capture.json").read_text())["calls"]
    assert sorted(each["op"] for each in calls) == ["onnx.MatMul", "onnx.Relu"]


@pytest.mark.parametrize(("axis", "native"), [(1, 1), (0, 0)])
def test_an_old_softmax_has_its_kernel_only_if_it_means_the_same(axis, native):
    runtime = gangway.Runtime()
    runtime.add_kernel(
        "onnx.Softmax", lambda x, axis: runtime.execute("onnx.Softmax", x, axis=axis)
    )
    model = model_of(f"{{ y = Softmax<axis={axis}>(x) }}", opset=11)
    [y] = Backend.run_model(model, np.ones((2, 2), "f"), runtime=runtime)
    assert (y[0, 0], runtime.report().to_dict()["native_ops"]) == (0.25 * (axis + 1), native)


def test_a_float16_kernel_gets_float16():
    runtime, seen = gangway.Runtime(), []
    runtime.add_kernel("onnx.Neg", lambda x: seen.append(x.dtype) or -x.numpy())
    body = "{ a = Mul(x, x)  b = Div(a, x)  y = Neg(b) }"  # Rounded, `a` would be infinite.
    model = model_of(body, "(float16[1] x) => (float16[1] y)")
    [y] = Backend.run_model(model, np.array([1000], np.float16), runtime=runtime)
    assert (y.dtype, y[0], seen) == (np.float16, -1000, ["float16"])


def test_models_as_exporters_write_them():
    unsorted = model_of("{ y = Neg(h)  h = Abs(x) }")
    function = '<domain: "mine", opset_import: ["": 17]> F (a) => (b) { c = Abs(a)  b = Neg(c) }'
    for model in (unsorted, model_of("{ y = mine.F(x) }" + function), unsorted.SerializeToString()):
        assert_array_equal(Backend.run_model(model, [X])[0], -abs(X))
    classes = model_of(
        '{ y = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(x) }',
        "(float[N,2] x) => (seq(map(string, float)) y)",
    )
    assert Backend.run_model(classes, X).y == [{"a": 1, "b": -2}]


def agree(model, *inputs):
    runtime = gangway.Runtime()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = session.run(
        None, dict(zip([i.name for i in model.graph.input], inputs, strict=True))
    )
    assert_allclose(Backend.run_model(model, inputs, runtime=runtime)[0], expected[0], rtol=1e-3)
    return runtime


@pytest.mark.parametrize(
    "body",
    [
        "{ a = Mul(x, x)  b = Transpose(a)  c = Sqrt(b)  y = Cast<to=1>(c) }",
        "{ a = Mul(x, x)  y = Cast<to=1>(a) }",
    ],
)
def test_float16_is_not_rounded_on_its_way(body):
    agree(model_of(body, "(float16[1] x) => (float[1] y)"), np.array([300], np.float16))


@pytest.mark.parametrize("opset", [16, 17])
def test_a_function_keeps_its_defaults_and_its_opset(opset):
    function = f"""<domain: "mine", opset_import: ["": {opset}]>
        F<slope: float = 0.5> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}"""
    agree(model_of("{ y = mine.F(x) }" + function), X)


def test_a_branch_keeps_its_weights_and_its_opsets_and_the_report_stays_text():
    branch = "b () => (float[N,2] z) { h = Add(x, w)  m = ReduceSum<keepdims=1>(h)  z = Mul(x, m) }"
    other = "b () => (float[N,2] z) { z = ai.onnx.ml.Binarizer<threshold=0.5>(x) }"
    body = f"{{ y = If<then_branch={branch}, else_branch={other}>(c) }}"
    model = model_of(body, "(float[N,2] x, bool c) => (float[N,2] y)")
    weights = onnx.numpy_helper.from_array(np.ones((5000, 2), "f"), "w")
    model.graph.node[0].attribute[0].g.initializer.append(weights)
    for condition in (True, False):
        report = agree(model, X, np.array(condition)).report()
        assert "bytes>" in str(report) and "float32[5000,2]" in str(report)


def test_a_seeded_node_moves_on_between_runs():
    prepared = Backend.prepare(model_of("{ y = RandomNormalLike<seed=3.0>(x) }"))
    assert prepared.run(X).y.tolist() != prepared.run(X).y.tolist()


def test_a_kernels_view_of_an_input_does_not_follow_it():
    runtime, x = gangway.Runtime(), X.copy()
    runtime.add_kernel("onnx.Identity", lambda x: x.numpy())
    [y] = Backend.run_model(model_of("{ y = Identity(x) }"), x, runtime=runtime)
    x[:] = 0
    assert_array_equal(y, X)


def test_an_output_is_no_alias_of_a_weight():
    model = layer()
    model.graph.output[0].name = "w"
    prepared = Backend.prepare(model)
    prepared.run(X)[0][:] = 0
    assert prepared.run(X)[0].sum() == 6


def test_one_node():
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert Backend.run_node(node, [X, np.float32(0)])[0].tolist() == [[0, -2]]
    assert (Backend.supports_device("CPU"), Backend.supports_device("CUDA")) == (True, False)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X, X], "takes 1 inputs"),
        ({"z": X}, "no input 'z'"),
        ({}, "'x' is missing"),
        (X.astype(float), "is float64, and the model takes float32"),
        (X.T, "has the shape \\[2, 1\\]"),
    ],
)
def test_a_wrong_input_is_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        Backend.run_model(layer(), inputs)


def test_profile_takes_external_data_even_behind_a_link(saved, capfd):
    (saved.parent / "weights").rename(saved.parent / "blob")
    (saved.parent / "weights").symlink_to("blob")
    assert main(["profile", str(saved.rename(saved.with_suffix(".bin"))), "--json"]) == 0
    assert {op["name"] for op in json.loads(capfd.readouterr().out)["ops"]} == {
        "onnx.MatMul",
        "onnx.Relu",
    }


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "corrupt"),
        (lambda path: path.write_text("<html>"), "corrupt"),
        (lambda path: path.write_text(""), "empty"),
        (lambda path: (path.parent / "weights").unlink(), "weights is missing"),
        (lambda path: (path.parent / "weights").write_bytes(b"1234"), "weights is cut short"),
        (lambda path: onnx.save(layer(opset=99), path), "supports opsets up to"),
        (lambda path: onnx.save(model_of("{ y = Nig(x) }"), path), "onnx.Nig"),
        (lambda path: onnx.save(model_of("{ y = Neg(x)  y = Abs(x) }"), path), "make one value"),
        (lambda path: onnx.save(model_of("{ y = Neg(z) }"), path), "nothing makes 'z'"),
        (lambda path: onnx.save(model_of("{ y = Neg(z)  z = Neg(y) }"), path), "cycle"),
    ],
)
def test_a_model_that_cannot_run_gets_its_cause(saved, spoil, message, capfd):
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        Backend.prepare(saved)
    assert main(["profile", str(saved)]) == 2
    assert message in capfd.readouterr().err
