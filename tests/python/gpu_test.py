"""The simulated GPU, which TensorFlow reaches through the tests' PluggableDevice."""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import load_library

import gangway
from gangway._framework import capsule_pointer

load_library.load_pluggable_device_library(os.environ["GANGWAY_TEST_DEVICE"])
simulator = ctypes.CDLL(os.environ["GANGWAY_TEST_DRIVER"])
CUDA = 2


@pytest.fixture(autouse=True)
def _checked_by_the_simulator() -> Iterator[None]:
    yield
    assert simulator.gw_sim_report_count() == 0


def device_of(capsule: object) -> tuple[int, ...]:
    return tuple(
        (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor_versioned") + 40)
    )


def test_a_tensor_goes_to_a_gpu_runs_there_and_comes_back() -> None:
    runtime, values = gangway.Runtime(), np.arange(-2, 2, dtype=np.float32)
    assert runtime.explain(values, "gangway", device="gpu:1").reason == "other-device"
    with pytest.raises(BufferError):
        runtime.convert(values, "gangway", device="gpu:1", copy=False)
    x = runtime.convert(values, "gangway", device="gpu:1")
    y = runtime.execute("tf.Relu", x)
    assert (y.device, y.__dlpack_device__()) == ("gpu:1", (CUDA, 1))
    assert y.numpy().tolist() == [0, 0, 0, 1]
    assert np.from_dlpack(y, device="cpu").tolist() == [0, 0, 0, 1]
    with pytest.raises(BufferError, match="NumPy cannot"):
        runtime.convert(y, "numpy", device="gpu:1")


def test_a_gpu_producer_is_given_the_stream_that_will_use_it() -> None:
    first, second = gangway.Runtime(), gangway.Runtime()
    x = first.convert(np.ones(4, np.float32), "gangway", device="gpu:0")
    stream = ctypes.c_void_p(first._bridge.stream(first._bridge.find_device("gpu:0")))
    assert simulator.gw_sim_hold_stream(stream) & 1
    y = first.execute("tf.AddV2", x, x)

    class Producer:
        __dlpack__, __dlpack_device__ = y.__dlpack__, y.__dlpack_device__

    product = second.execute("tf.Mul", *[second.from_dlpack(Producer())] * 2)
    assert product.device == "gpu:0"
    simulator.gw_sim_release_stream(stream)
    assert product.numpy().tolist() == [4] * 4
    for given in (None, 1, 2, -1):
        assert device_of(y.__dlpack__(stream=given, max_version=(1, 0))) == (CUDA, 0)
    with pytest.raises(ValueError, match="forbids"):
        y.__dlpack__(stream=0)


@pytest.mark.parametrize("allowed", [True, False])
def test_the_wait_for_a_foreign_tensor_is_counted_or_forbidden(allowed: bool) -> None:
    runtime = gangway.Runtime(allow_host_syncs=allowed)
    x = runtime.convert(np.ones(4, np.float32), "gangway", device="gpu:0")

    class Producer:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    runtime.reset_report()
    if allowed:
        runtime.execute("tf.Relu", Producer())
    else:
        with pytest.raises(RuntimeError, match="allow_host_syncs"):
            runtime.execute("tf.Relu", Producer())
    report = runtime.report().to_dict()
    assert report["host_syncs"] == allowed
    assert any(op["name"] == "tf.Relu" and op["calls"] for op in report["ops"]) == allowed


def test_gpu_memory_is_shared_with_tensorflow() -> None:
    x = gangway.convert(np.ones(4, np.float32), "gangway", device="gpu:0")
    shared = gangway.convert(x, "tensorflow", copy=False)
    assert shared.backing_device.endswith("GPU:0")
    doubled = gangway.convert(shared + shared, "gangway", device="gpu:0", copy=False)
    assert doubled.numpy().tolist() == [2] * 4


def add(x: Any) -> Any:
    return x + x


@pytest.mark.parametrize(
    ("fn", "place"),
    [(add, "GPU:0"), (tf.function(add), "GPU:0"), (tf.function(add, jit_compile=True), "CPU:0")],
    ids=["eager", "function", "XLA, which cannot compile for this device"],
)
def test_an_int32_asked_for_on_the_gpu_exports_as_cuda(fn: Any, place: str) -> None:
    with tf.device(place):
        result = fn(tf.constant([1, 2]))
    x = gangway.as_tensor(result)
    assert x.device == ("gpu:0" if "GPU" in result.backing_device else "cpu:0")
    asked = gangway.convert(result, "gangway", device="gpu:0")
    assert asked.__dlpack_device__() == (CUDA, 0)
    for capsule in (
        asked.__dlpack__(max_version=(1, 3)),
        x.__dlpack__(max_version=(1, 3), dl_device=(CUDA, 0)),
    ):
        assert device_of(capsule) == (CUDA, 0)
        # An import asks the driver where the bytes are.
        assert gangway.from_dlpack(capsule).numpy().tolist() == [2, 4]
