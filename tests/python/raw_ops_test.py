"""TensorFlow's raw ops give the same through `gangway.execute` as through `tf.raw_ops`."""

import inspect
from typing import Any

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

import gangway

generator = np.random.default_rng(0)


def floats(*shape: int) -> Any:
    return generator.uniform(0.1, 0.9, shape).astype(np.float32)


def traced(fn: Any) -> Any:
    return tf.function(fn).get_concrete_function(tf.TensorSpec(None))


X, Y, SQUARE, IMAGE = floats(3, 4), floats(3, 4), floats(3, 3), floats(1, 4, 4, 4)
INTS = generator.integers(1, 9, (3, 4), np.int32)
TEXT = np.array([b"a b", b"Cd\0e"], object)
NEGATE, DOUBLE = traced(lambda x: -x), traced(lambda x: x + x)
WINDOW = {"strides": [1, 2, 2, 1], "padding": "SAME"}
FEATURE = tf.train.Feature(float_list=tf.train.FloatList(value=[1, 2]))
EXAMPLE = tf.train.Example(features=tf.train.Features(feature={"x": FEATURE})).SerializeToString()

UNARY = """Abs Acos Asin Atan Ceil Cos Cosh Digamma Elu Erf Exp Expm1 Floor Identity IsFinite IsNan
    L2Loss Lgamma Log Log1p LogSoftmax Neg OnesLike Rank Reciprocal Relu Relu6 Round Rsqrt Selu
    Shape Sigmoid Sign Sin Size Softmax Softplus Sqrt Square Tan Tanh ZerosLike"""
BINARY = """AddV2 Atan2 Complex DivNoNan Equal FloorDiv FloorMod Greater Less Maximum Minimum Mul
    NotEqual Pow RealDiv SquaredDifference Sub Xlogy"""
REDUCTIONS = "Max Mean Min Prod Sum"
INTEGER = "BitwiseAnd BitwiseOr BitwiseXor LeftShift TruncateDiv"

CASES: dict[str, tuple[list[Any], dict[str, Any]]] = {
    **{op: ([X], {}) for op in UNARY.split()},
    **{op: ([X, Y], {}) for op in BINARY.split()},
    **{op: ([X, [1]], {"keep_dims": True}) for op in REDUCTIONS.split()},
    **{op: ([INTS, 2], {}) for op in INTEGER.split()},
    "AddN": ([[X, Y, X]], {}),
    "ArgMax": ([X, 1], {"output_type": tf.int32}),
    "AsString": ([X], {"precision": 2, "scientific": True}),
    "AvgPool": ([IMAGE], {"ksize": (1, 2, 2, 1), **WINDOW}),
    "BatchMatMulV2": ([IMAGE, IMAGE], {"adj_y": True}),
    "BiasAdd": ([IMAGE, [1, 2, 3, 4]], {"data_format": b"NHWC"}),
    "Bitcast": ([X], {"type": np.uint8}),
    "Bucketize": ([X], {"boundaries": [0.25, 0.5, 1]}),
    "Case": ([1, [X]], {"Tout": [tf.float32], "branches": [NEGATE, DOUBLE]}),
    "Cast": ([X], {"DstT": tf.bfloat16}),
    "ConcatV2": ([[X, Y], -1], {}),
    "Const": ([], {"value": tf.make_tensor_proto(X), "dtype": tf.float32}),
    "Conv2D": ([IMAGE, floats(2, 2, 4, 3)], WINDOW),
    "Cumsum": ([X, 0], {"exclusive": True, "reverse": True}),
    "DecodeCSV": ([["1;a"], [[0], [""]]], {"field_delim": ";"}),
    "DynamicPartition": ([X, [0, 1, 0]], {"num_partitions": 2}),
    "Einsum": ([[X, Y]], {"equation": "ij,kj->ik"}),
    "EnsureShape": ([X], {"shape": tf.TensorShape([None, 4])}),
    "FFT": ([X + 1j * Y], {}),
    "Fill": ([[2, 2], 1.5], {}),
    "GatherV2": ([X, [2, 0], 0], {"batch_dims": np.int64(0)}),
    "IdentityN": ([[X, INTS, TEXT]], {}),
    "If": ([False, [X]], {"Tout": [tf.float32], "then_branch": NEGATE, "else_branch": DOUBLE}),
    "LeakyRelu": ([X - 0.5], {"alpha": 0.3}),
    "LRN": ([IMAGE], {"depth_radius": 1, "bias": 2, "beta": np.float32(0.75)}),
    "MatMul": ([X], {"b": Y, "transpose_a": True, "name": "product"}),
    "MatrixInverse": ([SQUARE], {"adjoint": None}),
    "MirrorPad": ([X, [[1, 1], [0, 2]]], {"mode": "REFLECT"}),
    "OneHot": ([INTS, 9, 1.0, 0], {"axis": 0}),
    "Pack": ([[X[0], [1, 2, 3, 4]]], {"axis": 1}),
    "ParseSingleExample": (
        [EXAMPLE, [np.zeros(2, np.float32)]],
        {
            "num_sparse": 0,
            "sparse_keys": [],
            "sparse_types": [],
            "dense_keys": ["x"],
            "dense_shapes": [[2]],
        },
    ),
    "Qr": ([SQUARE], {}),
    "Range": ([0, 5, 2], {}),
    "SelectV2": ([X > Y, X, 0], {}),
    "ShapeN": ([[X, IMAGE]], {"out_type": "int64"}),
    "Split": ([1, X], {"num_split": 2}),
    "Squeeze": ([IMAGE], {"axis": [0]}),
    "StatelessRandomUniform": ([[3], [1, 2]], {"dtype": tf.float64}),
    "StridedSlice": ([X, [0, 3], [2, 0], [1, -2]], {"end_mask": 2}),
    "StringJoin": ([[TEXT, "z"]], {"separator": "é"}),
    "StringSplitV2": ([TEXT, " "], {}),
    "Transpose": ([X, [1, 0]], {}),
    "Unique": ([INTS[0]], {"out_idx": tf.int64}),
    "Where": ([X > Y], {}),
}


def expected(op: str) -> list[Any]:
    args, attrs = CASES[op]
    raw = getattr(tf.raw_ops, op)
    named = dict(zip(inspect.signature(raw).parameters, args, strict=False)) | attrs
    # Python passes a tensor attribute only to a graph.
    return list(
        tf.nest.flatten(tf.function(lambda: raw(**named))() if op == "Const" else raw(**named))
    )


@pytest.mark.parametrize("op", CASES)
def test_an_op_matches_tf_raw_ops(op: str) -> None:
    args, attrs = CASES[op]
    for wrap in (np.asarray, gangway.as_tensor):
        given = tf.nest.map_structure(
            lambda x, w=wrap: w(x) if isinstance(x, np.ndarray) else x, args
        )
        results = tf.nest.flatten(gangway.execute(f"tf.{op}", *given, **attrs))
        for actual, wanted in zip(results, expected(op), strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype.name, tuple(wanted.shape))
            assert np.array_equal(actual.numpy(), np.asarray(wanted))


def test_the_cases_cover_every_kind_of_attribute() -> None:
    given = {
        each.type
        for op, (_, attrs) in CASES.items()
        for each in op_def_registry.get(op).attr
        if each.name in attrs
    }
    everything = {
        each.type
        for op in dir(tf.raw_ops)
        if op[0].isupper() and "TPU" not in op and op_def_registry.get(op)
        for each in op_def_registry.get(op).attr
    }
    assert given == everything
    assert len(CASES) >= 100
