"""Fails each call of faulty.c's device in turn: under a runtime, and then as PyTorch's device."""

import contextlib
import ctypes
import gc
import itertools
import sys
import time

import torch

import gangway
import gangway.torch

LIBRARY = sys.argv[1]
until_failure, waits_may_fail, live = (
    ctypes.c_int.in_dll(ctypes.CDLL(LIBRARY), name)
    for name in ("calls_until_failure", "waits_may_fail", "live_objects")
)


def sweep(program, expected, settle):
    errors = 0
    for call in itertools.count():
        until_failure.value = call
        try:
            assert program() == expected, f"a wrong result after call {call} failed"
        except (BufferError, RuntimeError) as error:
            assert "as planned" in str(error), error
            errors += 1
        spare, until_failure.value = until_failure.value, -1
        deadline = time.monotonic() + 30
        while live.value != 0:  # Another thread gives memory back.
            settle()
            assert time.monotonic() < deadline, f"a leak after call {call} failed"
        if spare >= 0:
            return errors


def under_a_runtime():
    runtime = gangway.Runtime()
    runtime.load_kernels(LIBRARY)
    try:
        x = runtime.convert(torch.arange(4.0), "gangway", device="opencl")
        y = runtime.execute("aten::add.Tensor", x, x)
        runtime.execute("aten::sub_.Tensor", runtime.execute("aten::slice.Tensor", y, 0, 2), 1)
        return runtime.execute("aten::add.Tensor", y, x).numpy().tolist()
    finally:
        with contextlib.suppress(RuntimeError):
            runtime.synchronize()


def train(device):
    weight = torch.arange(4.0).to(device).requires_grad_()
    for _ in range(2):
        hidden = weight + weight
        hidden[2:].sub_(1)
        (hidden + weight).square().sum().backward()
        weight.data.sub_(weight.grad)
    grown = (weight.detach() + 1).resize_(8)[:4]
    return grown.tolist()


print(sweep(under_a_runtime, [0, 3, 5, 8], gc.collect))

runtime = gangway.Runtime()
runtime.load_kernels(LIBRARY)
gangway.torch.register_device("npu", runtime)
waits_may_fail.value = 0  # A process has one such device, and a failed wait is the end of it.
print(sweep(lambda: train("npu"), train("cpu"), torch.npu.synchronize))

waits_may_fail.value, until_failure.value = 1, 0
for attempt in (torch.npu.synchronize, lambda: train("npu")):
    with contextlib.suppress(RuntimeError):
        attempt()
        sys.exit("a failed device has gone on")
