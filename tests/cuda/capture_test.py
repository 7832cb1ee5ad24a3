"""Inside torch.cuda.graph, Gangway's own work is refused, and the capture goes on unharmed."""

import gc
from contextlib import contextmanager

import pytest
import torch
from device import (
    in_gangway,
    in_torch,
    let_releases_run,
    queue,
    stalled,
    stream_of,
    value_of,
)

import gangway
from gangway.torch import dispatch


@contextmanager
def capture_that_must_replay(stream=None):
    """Unlike torch.cuda.graph, it does not wait for the device first."""
    counter, graph = in_torch(0), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin()
        try:
            counter.add_(1)
            yield
            counter.mul_(2)
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    graph.replay()
    graph.replay()
    assert value_of(counter) == 6


@pytest.mark.parametrize("op", [torch.relu_, torch.abs_], ids=["native", "fallback"])
def test_an_op_under_dispatch_is_captured_as_pytorchs_own(runtime, op):
    x, graph = in_torch(-1), torch.cuda.CUDAGraph()
    runtime.reset_report()
    with torch.cuda.graph(graph), dispatch(runtime):
        op(x)
    assert value_of(x) == -1
    report = runtime.report().to_dict()
    assert (report["native_ops"], report["fallback_ops"]) == (0, 1)
    for start in (-2, -3):
        x.fill_(start)
        graph.replay()
        assert value_of(x) == op(torch.tensor(start))


@pytest.mark.parametrize(
    "call",
    [
        lambda runtime, theirs, ours: runtime.execute("aten::neg", theirs),
        lambda runtime, theirs, ours: runtime.execute("aten::relu_", ours),
        lambda runtime, theirs, ours: runtime.as_tensor(theirs),
        lambda runtime, theirs, ours: runtime.convert(ours, "torch"),
        lambda runtime, theirs, ours: torch.from_dlpack(ours),
        lambda runtime, theirs, ours: runtime.synchronize(),
    ],
    ids=["raw", "own", "as_tensor", "convert", "from_dlpack", "synchronize"],
)
def test_a_call_is_refused(runtime, call):
    theirs, ours = in_torch(1), in_gangway(runtime, 1)
    runtime.convert(runtime.execute("aten::abs", ours), "torch")
    with capture_that_must_replay(), pytest.raises(Exception, match="being captured"):
        call(runtime, theirs, ours)


def test_gangways_threads_carry_on_beside_a_capture(runtime):
    x, theirs, stream = in_gangway(runtime, 1), in_torch(1), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        lent = [runtime.convert(in_gangway(runtime, 1), "torch"), runtime.as_tensor(theirs)]
        lent.append(torch.from_dlpack(in_gangway(runtime, 1)))
        lent += [queue(runtime, op, x) for op in ("aten::relu", "aten::abs")]
    with capture_that_must_replay(stream):
        lent.clear()
        let_releases_run()


@pytest.mark.parametrize("when", ["before", "inside"])
def test_an_export_may_be_dropped_in_a_capture_when_its_runtime_ends(when):
    gc.collect()
    runtimes = [gangway.Runtime()]
    lent = [torch.from_dlpack(in_gangway(runtimes[0], 1))]
    if when == "before":
        runtimes.clear()
    with capture_that_must_replay():
        lent.clear()
        let_releases_run()
        runtimes.clear()
        let_releases_run()


def test_memory_stays_held_while_a_capture_hides_whether_its_work_has_finished(runtime):
    x, counter, graph = in_torch(1), in_torch(0), torch.cuda.CUDAGraph()
    adopted, side = runtime.as_tensor(x), torch.cuda.Stream()
    with stalled(stream_of(runtime)):
        read = queue(runtime, "aten::neg", adopted)
        with torch.cuda.stream(side):
            graph.capture_begin()
            counter.add_(1)
            del x, adopted
            let_releases_run()
            graph.capture_end()
        nines = [torch.full_like(counter, 9) for _ in range(4)]
    assert (value_of(read), value_of(nines[0])) == (-1, 9)
