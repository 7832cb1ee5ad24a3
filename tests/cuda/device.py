"""What the tests need of the device, whether that is a GPU or the simulator."""

import ctypes
import os
import threading
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from gangway._frameworks.protocol import capsule_pointer

SIMULATED = os.environ["GANGWAY_CUDA_DRIVER"] == "simulated"
COUNT = 1024  # elements in a test's tensor

driver = simulator = ctypes.CDLL("libcuda.so.1")
if SIMULATED:
    simulator.gw_sim_call_count.restype = ctypes.c_uint64
    for name in ("hold_stream", "take_report", "skip_calls"):
        getattr(simulator, f"gw_sim_{name}").restype = ctypes.c_bool


class _Report(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("message", ctypes.c_char * 1024))


def take_reports():
    report, messages = _Report(), []
    while simulator.gw_sim_take_report(ctypes.byref(report)):
        messages.append(report.message.decode())
    return messages


@contextmanager
def expected_reports():
    """Gives a list that gets the block's reports. They fail neither the test nor the run."""
    reports = []
    with mock.patch.dict(os.environ, GANGWAY_SIMULATOR_LOG=os.devnull):
        try:
            yield reports
        finally:
            simulator.gw_sim_finish()
            reports += take_reports()


def calls(*entry_points):
    return sum(simulator.gw_sim_call_count(name.encode()) for name in entry_points)


def host_waits():
    return calls("cuCtxSynchronize", "cuEventSynchronize", "cuStreamSynchronize")


@contextmanager
def stalled(stream, *, host_may_wait=False):
    """Keeps the work that the block queues on `stream` pending, so that no order is accidental.

    A GPU is only kept busy for a while, so there a missing wait shows as a wrong value.
    """
    if not SIMULATED:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(400_000_000)
        yield
        return
    handle = ctypes.c_void_p(stream.cuda_stream)
    assert simulator.gw_sim_hold_stream(handle)

    def release():
        torch.cuda.set_device(stream.device)  # The default stream's handle needs a context.
        simulator.gw_sim_release_stream(handle)

    timer = threading.Timer(0.3 if host_may_wait else 30, release)
    timer.start()
    try:
        yield
        assert host_may_wait or timer.is_alive(), "the host waited for a stalled stream"
    finally:
        timer.cancel()
        timer.join()
        simulator.gw_sim_release_stream(handle)


def let_releases_run():
    """Gives Gangway's threads time to give memory back, if they wrongly can."""
    time.sleep(0.05)


def stream_of(runtime):
    bridge = runtime._bridge
    return torch.cuda.ExternalStream(bridge.stream(bridge.find_device("gpu:0")))


def in_torch(value):
    """A tensor in PyTorch's memory, which is ready on every stream."""
    tensor = torch.full((COUNT,), float(value), device="cuda")
    torch.cuda.synchronize()
    return tensor


def in_gangway(runtime, value):
    """The same in Gangway's memory."""
    tensor = runtime.convert(np.full(COUNT, value, np.float32), "gangway", device="gpu:0")
    runtime.synchronize()
    return tensor


def as_read_only(capsule):
    """Sets the flag in a versioned capsule."""
    ctypes.c_uint64.from_address(capsule_pointer(capsule, b"dltensor_versioned") + 24).value |= 1
    return capsule


def queue(runtime, op, *args, **attrs):
    """Returns once the op's work is on the device's queue."""
    result = runtime.execute(op, *args, **attrs)
    assert result.device == "gpu:0"
    return result


def value_of(tensor):
    """The one value that all the elements have."""
    torch.cuda.synchronize()
    (value,) = np.unique((tensor.cpu() if torch.is_tensor(tensor) else tensor).numpy())
    return value
