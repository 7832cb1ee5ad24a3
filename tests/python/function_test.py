"""`gangway.tensorflow.function`, and `python -m gangway profile` on SavedModels."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import gangway
from gangway.__main__ import main
from gangway.tensorflow import function


def calls(runtime: gangway.Runtime) -> dict[str, int]:
    return {op["name"]: op["calls"] for op in runtime.report().to_dict()["ops"]}


def test_a_graph_is_issued_op_by_op_with_its_variables_in_order() -> None:
    runtime, variable, traces = gangway.Runtime(), tf.Variable([1.0, 2.0]), []
    inner = tf.function(lambda x: tf.nn.relu(x * variable))

    def step(x: Any, *, scale: float) -> Any:
        traces.append(scale)
        before = inner(x["a"])
        variable.assign_add(x["b"] * scale)
        return {"before": before, "after": [inner(x["a"]), None]}

    bridged = function(step, runtime=runtime)
    for expected in ([1, 2], [2, 3]):
        result = bridged({"a": np.ones(2, np.float32), "b": torch.ones(2)}, scale=1.0)
        assert result["before"].numpy().tolist() == expected
        assert result["after"][0].numpy().tolist() == variable.numpy().tolist()
        assert result["after"][1] is None
    assert calls(runtime) == {
        "tf.ReadVariableOp": 4,
        "tf.Mul": 6,
        "tf.Relu": 4,
        "tf.AssignAddVariableOp": 2,
    }
    bridged({"a": tf.ones(2), "b": tf.ones(2)}, scale=2.0)
    assert (traces, variable.numpy().tolist()) == ([1, 2], [5, 6])


def branch(x: Any) -> Any:
    if tf.reduce_sum(x) > 0:
        return x + 1
    return x - 1


def seeded(x: Any) -> Any:
    return x + tf.random.uniform([2], seed=1) - tf.random.uniform([2], seed=1)


@pytest.mark.parametrize("fn", [branch, seeded, tf.function(lambda x: x * 2, jit_compile=True)])
def test_anything_but_dataflow_falls_back_whole(fn: Any) -> None:
    runtime, x = gangway.Runtime(), tf.constant([1.0, 2.0])
    assert np.array_equal(function(fn, runtime=runtime)(x), tf.function(fn)(x))
    [(name, count)] = calls(runtime).items()
    assert (name.startswith("tf.__inference"), count) == (True, 1)


def test_a_failed_check_is_raised_though_nothing_uses_it() -> None:
    def checked(x: Any) -> Any:
        tf.debugging.check_numerics(x, "not finite")
        return x

    with pytest.raises(ValueError, match="not finite"):
        function(checked)(tf.constant(np.nan))


def test_an_effect_does_not_happen_after_its_control_input_fails() -> None:
    variable = tf.Variable(0.0)

    def guarded(x: Any) -> Any:
        checked = tf.debugging.check_numerics(x, "not finite")
        with tf.control_dependencies([checked]):
            gate = tf.no_op()
        with tf.control_dependencies([gate]):
            variable.assign_add(1.0)
        return checked

    bridged = function(guarded)
    bridged(tf.constant(0.0))
    with pytest.raises(ValueError, match="not finite"):
        bridged(tf.constant(np.nan))
    assert variable.numpy() == 1


def test_a_call_that_a_tape_would_record_is_refused() -> None:
    x, weight, fixed = tf.ones(1), tf.Variable(2.0), tf.Variable(2.0, trainable=False)
    with tf.GradientTape() as tape:
        assert function(lambda x: x * fixed)(x) == 2
        with pytest.raises(BufferError, match="gradient tape"):
            function(lambda x: x * weight)(x)
        tape.watch(x)
        with pytest.raises(BufferError, match="gradient tape"):
            function(tf.square)(x)
        with tape.stop_recording():
            assert function(lambda x: x * weight)(x) == 2


def test_other_arguments_are_traced_by_value() -> None:
    traces = []

    def count(items: Any) -> Any:
        traces.append(len(items))
        return tf.constant(len(items))

    bridged, items = function(count), {1}
    assert bridged(items) == 1
    items.add(2)
    assert bridged(items) == 2
    assert bridged(tf.TensorShape([1, 1, 1])) == bridged(tf.TensorShape([1, 1, 1])) == 3
    assert traces == [1, 2, 3]
    with pytest.raises(TypeError, match="unhashable"):
        bridged(SimpleNamespace())


def test_a_result_does_not_alias_a_foreign_argument() -> None:
    x = torch.ones(16)
    y = function(lambda x: x)(x)
    x.zero_()
    assert y.numpy().sum() == 16


def test_ragged_tensors_and_variables_are_arguments_too() -> None:
    result = function(lambda x, v: x + v)(tf.ragged.constant([[1], [2, 3]]), tf.Variable(1))
    assert result.to_list() == [[2], [3, 4]]


def test_mobilenet_matches_keras_and_copies_no_weight() -> None:
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(
        (32, 32, 3), 0.35, weights=None, classifier_activation=None
    )
    # With Keras's initial variances of one, the activations would vanish.
    images = tf.random.normal((8, 32, 32, 3))
    for layer in model.layers:
        layer.momentum = 0.0
    model(images, training=True)
    runtime = gangway.Runtime()
    bridged = function(model, runtime=runtime)
    for image in (images[:1], images[1:2]):
        expected = model(image).numpy()
        assert expected.std() > 0.01
        np.testing.assert_allclose(bridged(image), expected, atol=1e-4)
    report = runtime.report().to_dict()
    assert report["native_ops"] > 0
    assert calls(runtime)["tf.Conv2D"] == 2 * 35
    assert report["bytes_copied"] == 0


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> str:
    tf.random.set_seed(None)
    model = tf.Module()
    model.weight = tf.Variable(tf.ones((3, 2)))

    def serve(x: Any, noise: Any) -> Any:
        model.weight.assign_add(tf.ones((3, 2)))
        return tf.nn.relu(x @ model.weight) + tf.cast(noise, tf.float32) * tf.random.normal([2])

    specs = [tf.TensorSpec((None, 3)), tf.TensorSpec((), tf.int64)]
    path = str(tmp_path_factory.mktemp("model"))
    tf.saved_model.save(model, path, tf.function(serve, input_signature=specs))
    return path


def test_profile_reports_on_generated_inputs(saved: str, capsys: Any) -> None:
    assert main(["profile", saved, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {"tf.MatMul", "tf.Relu", "tf.ReadVariableOp"} <= {op["name"] for op in report["ops"]}


def test_profile_checks_inputs_and_outputs(saved: str, tmp_path: Path, capsys: Any) -> None:
    arrays: dict[str, Any] = {"x": np.ones((4, 3), np.float32), "quiet": 0, "noisy": 1}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    for inputs, status, message in [
        (["quiet", "x"], 0, "outputs match"),
        (["noisy", "x"], 1, "output 0 does not match"),
        (["x", "quiet"], 2, "input noise is float32(4, 3), not int64()"),
        (["x"], 2, "takes 2 tensors (noise, x)"),
        (["missing"], 2, "cannot read"),
    ]:
        assert main(["profile", saved, *(f"{tmp_path / name}.npy" for name in inputs)]) == status
        assert message in "".join(capsys.readouterr())
    assert main(["profile", str(tmp_path)]) == 2
    assert "not a SavedModel" in capsys.readouterr().err
