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
from gangway._frameworks.protocol import capsule_pointer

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


def test_an_op_and_a_producers_own_stream_are_ordered_with_no_host_wait() -> None:
    runtime = gangway.Runtime(allow_host_syncs=False)
    context, stream, memory = (ctypes.c_void_p() for _ in range(3))
    simulator.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    simulator.cuCtxPushCurrent_v2(context)
    simulator.cuStreamCreate(ctypes.byref(stream), 1)
    simulator.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(16))
    # Only NumPy's description is used: it never reads this memory.
    array = np.ctypeslib.as_array(ctypes.cast(memory, ctypes.POINTER(ctypes.c_float)), (4,))
    capsule = array.__dlpack__(max_version=(1, 0))
    ctypes.c_int32.from_address(capsule_pointer(capsule, b"dltensor_versioned") + 40).value = CUDA
    x, results = runtime.from_dlpack(capsule), []
    fills = np.array([[0] * 4, [0x3F] * 4, [0x40] * 4], np.uint8)
    for fill in fills[:, 0].tolist():
        assert simulator.cuMemsetD8Async(memory, fill, ctypes.c_size_t(16), stream) == 0
        results.append(runtime.execute("tf.AddV2", x, x))
    simulator.cuCtxPopCurrent_v2(ctypes.byref(context))
    assert runtime.report().to_dict()["host_syncs"] == 0
    sums = [gangway.convert(each, "numpy")[0] for each in results]
    assert sums == (2 * fills.view(np.float32)[:, 0]).tolist()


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
