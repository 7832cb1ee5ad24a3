"""Exchange with CuPy, whose built-in CUDA runtime runs only on a real GPU."""

import gc

import cupy
import torch
from device import COUNT, in_gangway, queue, stalled, stream_of, value_of


def test_gangway_reads_what_cupy_is_still_computing(runtime):
    with cupy.cuda.Stream(non_blocking=True) as own:
        theirs = cupy.ones(COUNT, "float32")
        theirs *= 1  # compiles its kernel
        with stalled(torch.cuda.ExternalStream(own.ptr)):
            theirs *= 3
            ours = queue(runtime, "aten::neg", runtime.from_dlpack(theirs))
        assert value_of(ours) == -3


def test_cupy_reads_what_gangway_is_still_computing(runtime):
    x = in_gangway(runtime, 1)
    cupy.ones(COUNT, "float32") + 1  # compiles its kernel
    runtime.reset_report()
    with cupy.cuda.Stream(non_blocking=True), stalled(stream_of(runtime)):
        theirs = cupy.from_dlpack(queue(runtime, "aten::add.Tensor", x, x)) + 1
        assert set(theirs.tolist()) == {3}
    assert runtime.report().to_dict()["bytes_copied"] == 0


def test_cupys_stream_may_be_collected_before_the_tensor(runtime):
    x = in_gangway(runtime, 1)
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.from_dlpack(x)
        theirs += 1
    gc.collect()
    assert value_of(queue(runtime, "aten::add_.Tensor", x, x)) == 4
    assert set(theirs.tolist()) == {4}
    del theirs, x
    runtime.synchronize()
