"""Tensors that stay pending for as long as a test wants."""

import threading

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

import gangway


def private(values) -> gangway.Tensor:
    """A tensor that only Gangway can write."""
    return gangway.convert(values, "gangway", copy=True)


class Gate:
    """The result of a pure op that returns `values` when the test says so."""

    def __init__(self, values=(1.0, 2.0), dtype=np.float32) -> None:
        opened = self._opened = threading.Event()
        self._body = lambda _: opened.wait() and np.array(values, dtype)
        token = script_ops._py_funcs.insert(self._body)
        [self.tensor] = gangway.execute(
            "tf.PyFuncStateless", [private(0)], token=token, Tout=[tf.as_dtype(dtype)]
        )

    def open(self) -> None:
        self._opened.set()
