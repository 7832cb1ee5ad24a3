"""What an op costs in driver calls, which only the simulator can count."""

import pytest
import torch
from device import calls, in_gangway, in_torch, queue, simulator

from gangway.torch import dispatch

pytestmark = pytest.mark.simulator


def calls_of(op):
    """Those of its cheapest run, as in a steady loop whose memory has come back in time."""

    def count():
        # The runtime API's front asks for and sets the context, and Gangway calls neither.
        return simulator.gw_sim_call_count(None) - calls("cuCtxGetCurrent", "cuCtxSetCurrent")

    counts = []
    for _ in range(10):
        before = count()
        op()
        counts.append(count() - before)
    return min(counts)


def pytorchs_own(x):
    """What PyTorch's allocator and the stand-in spend on an op, beyond the launch."""
    return calls_of(x.neg) - 1


def test_an_op_under_dispatch_makes_five(runtime, stream):
    x = in_torch(1)
    allocator, extra = calls_of(lambda: torch.empty_like(x)), pytorchs_own(x)
    with dispatch(runtime):
        assert calls_of(x.relu) - allocator <= 5
        assert calls_of(x.neg) - extra <= 5
        assert calls_of(lambda: torch.addcmul(x, x, x)) - extra <= 5


def test_a_fallback_op_on_the_runtimes_stream_makes_eight(runtime):
    x = in_gangway(runtime, 1)
    # The Python package also asks PyTorch whether it is capturing, which costs two.
    extra = pytorchs_own(in_torch(1)) + 2
    assert calls_of(lambda: queue(runtime, "aten::neg", x)) - extra <= 8
