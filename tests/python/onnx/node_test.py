"""ONNX's own node tests. Gangway must pass each one that ONNX Runtime passes in the same run."""

import collections
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import gangway
from gangway.onnx import Backend


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [*map(plain, value)]
    return value if value is None else np.asarray(value)


def in_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(
        None, {each.name: x for each, x in zip(model.graph.input, inputs, strict=False)}
    )


def in_gangway(model, inputs):
    return Backend.prepare(model, runtime=RUNTIME).run(inputs)


def failure(run, case):
    try:
        for inputs, outputs in case.data_sets:
            actual = [*run(case.model, [*map(plain, inputs)])]
            Runner.assert_similar_outputs([*map(plain, outputs)], actual, case.rtol, case.atol)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:400]
    return None


RUNTIME = gangway.Runtime()


def test_gangway_passes_whatever_onnx_runtime_does(capsys):
    counts, lost = collections.Counter(), {}
    with warnings.catch_warnings(action="ignore"):
        for case in load_model_tests(kind="node"):
            theirs, ours = failure(in_onnx_runtime, case), failure(in_gangway, case)
            counts.update(tests=1, onnxruntime=theirs is None, gangway=ours is None)
            if ours and not theirs:
                lost[case.name] = ours
    with capsys.disabled():
        print(f"\nONNX {onnx.__version__}, ONNX Runtime {onnxruntime.__version__}: {dict(counts)}")
    assert counts["onnxruntime"] > 1000
    assert not lost, "\n".join(f"{name}: {why}" for name, why in lost.items())
