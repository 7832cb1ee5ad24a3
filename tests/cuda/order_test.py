"""Gangway's work and PyTorch's are in order, and each wait that makes them so is needed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from device import (
    as_read_only,
    calls,
    expected_reports,
    in_gangway,
    in_torch,
    queue,
    simulator,
    stalled,
    stream_of,
    value_of,
)

from gangway.torch import dispatch

IN_PLACE = [torch.Tensor.add_, torch.Tensor.copy_, lambda x, y: torch.abs(y, out=x)]


@pytest.mark.parametrize("write", IN_PLACE, ids=["native", "fallback", "out"])
def test_a_write_under_dispatch_comes_before_later_work(runtime, stream, write):
    x, one = in_torch(0), in_torch(1)
    with stalled(stream_of(runtime)):
        with dispatch(runtime):
            write(x, one)
        after = x.neg()
    assert value_of(after) == -1


def test_ops_under_dispatch_run_on_the_current_stream_alone(runtime, stream):
    x = in_torch(2)
    with stalled(stream_of(runtime)), dispatch(runtime):
        assert (x + x).neg_().sum().item() == -4 * x.numel()


def test_ops_under_dispatch_run_on_their_tensors_device(runtime):
    last = torch.cuda.device_count() - 1
    x = torch.ones(4, device=f"cuda:{last}")
    with dispatch(runtime):
        y, here = (x + x).neg(), torch.ones_like(x, device="cuda")
        moved = y.to("cuda:0")
    assert (y.device.index, here.device.index, torch.cuda.current_device()) == (last, 0, 0)
    assert (moved + here).tolist() == [-1] * 4
    assert runtime.report().to_dict()["bytes_copied"] == 0


@pytest.mark.simulator
@pytest.mark.parametrize("op", [torch.relu, torch.neg], ids=["native", "fallback"])
def test_a_programs_own_race_is_reported(runtime, op):
    x = in_torch(1)
    with expected_reports() as reports, dispatch(runtime):
        x.neg_()
        with torch.cuda.stream(torch.cuda.Stream()):
            op(x)
    assert len(reports) == 1
    assert reports[0].startswith("race: aten::neg_")


# Each of these crosses between two streams once, in `crossing`, and returns what it then computed
# from a 1 that had been made a 2.


def adopting(runtime, stream, crossing):
    x = in_torch(1)
    with stalled(stream):
        x.mul_(2)
        with crossing:
            return queue(runtime, "aten::abs", runtime.as_tensor(x))


def using_an_adopted_tensor_again(runtime, stream, crossing):
    x = in_torch(1)
    adopted = runtime.as_tensor(x)
    with stalled(stream):
        x.mul_(2)
        with crossing:
            return queue(runtime, "aten::abs", adopted)


def borrowing_a_result(runtime, stream, crossing):
    x = in_gangway(runtime, 1)
    with stalled(stream_of(runtime)):
        doubled = queue(runtime, "aten::mul.Scalar", x, 2)
        with crossing:
            borrowed = runtime.convert(doubled, "torch")
        return borrowed.abs(), borrowed


def using_a_borrowed_tensor_again(runtime, stream, crossing):
    x = in_gangway(runtime, 1)
    borrowed = runtime.convert(x, "torch")
    with stalled(stream):
        borrowed.mul_(2)
        with crossing:
            return queue(runtime, "aten::relu", x), borrowed


def dispatching_after_execute(runtime, stream, crossing):
    x = in_torch(1)
    adopted = runtime.as_tensor(x)
    with stalled(stream_of(runtime)):
        with crossing:
            queue(runtime, "aten::mul_.Scalar", adopted, 2)
        with dispatch(runtime):
            return x.abs(), adopted


def executing_after_a_fallback(runtime, stream, crossing):
    x = in_torch(1)
    adopted = runtime.as_tensor(x)
    with stalled(stream):
        with dispatch(runtime):
            x.mul_(2)
        with crossing:
            return queue(runtime, "aten::abs", adopted)


def executing_after_a_native_kernel(runtime, stream, crossing):
    x = in_torch(1)
    adopted = runtime.as_tensor(x)
    with stalled(stream):
        with dispatch(runtime):
            x.add_(x)
        with crossing:
            return queue(runtime, "aten::abs", adopted)


def exporting(runtime, stream, crossing):
    x = in_gangway(runtime, 1)
    with stalled(stream_of(runtime)):
        doubled = queue(runtime, "aten::add.Tensor", x, x)
        with crossing:
            exported = torch.from_dlpack(doubled)
        return exported.abs(), exported


def using_an_exported_tensor_again(runtime, stream, crossing):
    x = in_gangway(runtime, 1)
    exported = torch.from_dlpack(x)
    with stalled(stream):
        exported.mul_(2)
        with crossing:
            return queue(runtime, "aten::relu", x), exported


CROSSINGS = [
    adopting,
    using_an_adopted_tensor_again,
    borrowing_a_result,
    using_a_borrowed_tensor_again,
    dispatching_after_execute,
    executing_after_a_fallback,
    executing_after_a_native_kernel,
    exporting,
    using_an_exported_tensor_again,
]


@pytest.mark.parametrize("program", CROSSINGS)
def test_a_crossing_is_ordered_with_no_host_wait(runtime, stream, program):
    result = program(runtime, stream, nullcontext())
    assert runtime.report().to_dict()["host_syncs"] == 0
    assert value_of(result[0] if isinstance(result, tuple) else result) == 2


@contextmanager
def without_waits():
    before = calls("cuStreamWaitEvent")
    assert simulator.gw_sim_skip_calls(b"cuStreamWaitEvent")
    try:
        yield
    finally:
        simulator.gw_sim_skip_calls(None)
    assert calls("cuStreamWaitEvent") > before


@pytest.mark.simulator
@pytest.mark.parametrize("program", CROSSINGS)
def test_a_crossing_is_reported_when_its_wait_is_removed(runtime, stream, program):
    with expected_reports() as reports:
        kept = program(runtime, stream, without_waits())
    assert kept is not None
    assert any(report.startswith("race") for report in reports)


class Producer:
    """A framework that Gangway knows only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("kind", [lambda x: x, Producer], ids=["torch", "dlpack"])
@pytest.mark.parametrize("to", ["gangway", "torch"])
@pytest.mark.parametrize("device", ["gpu:0", pytest.param("gpu:1", marks=pytest.mark.simulator)])
def test_a_source_may_be_refilled_after_convert_has_copied_it(runtime, stream, kind, to, device):
    x = in_torch(1)
    with stalled(stream_of(runtime), host_may_wait=kind is Producer):
        copy = runtime.convert(kind(x), to, device=device, copy=True)
        x.fill_(7)
    assert value_of(copy) == 1


@pytest.mark.simulator
@pytest.mark.parametrize("device", ["cuda", torch.device("cuda")])
def test_execute_takes_cuda_for_the_callers_current_device(runtime, device):
    with torch.cuda.device(1):
        assert runtime.execute("aten::ones", [2], device=device).device == "gpu:1"
    assert value_of(runtime.execute("aten::ones", [2], device=device)) == 1


def test_a_new_thread_can_run_ops(runtime):
    def dispatching():
        with dispatch(runtime):
            return x.neg().relu()

    x = in_torch(-1)
    for program in (x.neg, dispatching, lambda: runtime.execute("aten::neg", x)):
        with ThreadPoolExecutor(1) as thread:
            assert value_of(thread.submit(program).result()) == 1


def test_a_write_to_read_only_memory_copies_it_in_stream_order(runtime, stream):
    source = in_gangway(runtime, 0)
    with stalled(stream_of(runtime)):
        queue(runtime, "aten::add_.Scalar", source, 1)
        capsule = source.__dlpack__(max_version=(1, 0), stream=stream_of(runtime).cuda_stream)
        read_only = runtime.from_dlpack(as_read_only(capsule))
        borrowed = runtime.convert(read_only, "torch", copy=False)
        borrowed.add_(1)
    assert (value_of(borrowed), value_of(source)) == (2, 1)
