"""Runs TensorFlow programs through the bridge."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.op_selector import UnliftableError

from gangway._graph import Program
from gangway._runtime import DEFAULT, Runtime

__all__ = ["function"]


def function(fn: Callable[..., Any], *, runtime: Runtime | None = None) -> Callable[..., Any]:
    """Like `tf.function`, but the traced graph's ops are issued one by one through the bridge.

    A graph that is not plain dataflow, such as one with control flow or XLA, falls back whole.
    Arguments may be tensors of any framework, and results are TensorFlow's. `fn` is traced once for
    each set of shapes, dtypes and other arguments.
    """
    traces: dict[Hashable, tuple[Program, list[Any]]] = {}
    tracing = threading.RLock()

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return fn(*args, **kwargs)  # It is part of a larger graph.
        bridge = runtime or DEFAULT
        structure = (args, kwargs)
        leaves = [_to_tensorflow(bridge, leaf) for leaf in tf.nest.flatten(structure)]
        tensors = [leaf for leaf in leaves if _is_traced(leaf)]
        key = (repr(tf.nest.map_structure(lambda _: 0, structure)), *map(_key, leaves))
        arguments = tf.nest.flatten(tensors, expand_composites=True)
        with tracing:
            if key not in traces:
                # Keeping the leaves keeps their ids from being used again.
                kept = [leaf for leaf in leaves if not _is_traced(leaf)]
                first, later = _trace(fn, structure, leaves)
                results = None if first is None else Program(bridge, first).run(arguments)
                traces[key] = Program(bridge, later), kept
                if first is not None:
                    return results
        return traces[key][0].run(arguments)

    return call


def _to_tensorflow(runtime: Runtime, leaf: Any) -> Any:
    if isinstance(leaf, tf.Tensor) or not (
        isinstance(leaf, np.generic) or hasattr(leaf, "__dlpack__")
    ):
        return leaf
    return runtime.convert(leaf, "tensorflow")


def _is_traced(leaf: object) -> bool:
    """Whether it is an input of the graph, and not a part of it."""
    is_tensor = isinstance(leaf, tf.Tensor | tf.__internal__.CompositeTensor)
    return is_tensor and not isinstance(leaf, tf.Variable)


def _key(leaf: object) -> Hashable:
    if _is_traced(leaf):
        spec: Hashable = tf.type_spec_from_value(leaf)
        return type(spec), spec
    if isinstance(leaf, int | float | complex | str | bytes):
        return type(leaf), repr(leaf)
    if isinstance(leaf, set | frozenset):
        return type(leaf), frozenset(map(_key, leaf))
    if isinstance(leaf, tf.Variable) or hasattr(leaf, "__tf_tensor__"):  # Keras has its own.
        return id(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"a {type(leaf).__name__} is unhashable, so a change would not be traced. Pass its "
            "contents, or a frozen object."
        ) from None
    return type(leaf), leaf


def _trace(fn: Callable[..., Any], structure: Any, leaves: list[Any]) -> tuple[Any, Any]:
    """The graph for the first call, if that needs one of its own, and the graph for the rest."""
    fixed = [(_is_traced(leaf), None if _is_traced(leaf) else leaf) for leaf in leaves]
    skeleton = tf.nest.map_structure(lambda _: 0, structure)

    def traced(*inputs: Any) -> Any:
        remaining = iter(inputs)
        flat = [next(remaining) if is_input else leaf for is_input, leaf in fixed]
        args, kwargs = tf.nest.pack_sequence_as(skeleton, flat)
        return fn(*args, **kwargs)

    specs = [tf.type_spec_from_value(leaf) for leaf in leaves if _is_traced(leaf)]
    graphs = tf.function(traced)
    try:
        return None, graphs.get_concrete_function(*specs)
    except UnliftableError:
        # A variable's first value depends on an argument. TensorFlow has traced a graph to set it.
        first = graphs._concrete_variable_creation_fn
        return first, graphs.get_concrete_function(*specs)
