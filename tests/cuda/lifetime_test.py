"""Memory is not reused while a stream may touch it, and comes back once none can."""

import ctypes
import gc
import time

import pytest
import torch
from device import (
    COUNT,
    driver,
    expected_reports,
    in_gangway,
    in_torch,
    let_releases_run,
    queue,
    simulator,
    stalled,
    value_of,
)

import gangway
from gangway.torch import dispatch


def reuse_memory(runtime, nine):
    """Has both allocators write whatever blocks they think are free."""
    let_releases_run()
    ops = ["aten::relu", "aten::abs"] * 3
    return [queue(runtime, op, nine) for op in ops] + [
        torch.full((COUNT,), 9.0, device="cuda") for _ in ops
    ]


def read_a_borrowed_result_late(runtime, stream, op="aten::abs"):
    one, nine = in_gangway(runtime, 1), in_gangway(runtime, 9)
    result = runtime.convert(runtime.execute(op, one), "torch")
    with stalled(stream):
        read = result.neg()
        del result
        reuse_memory(runtime, nine)
        let_releases_run()
    return read


@pytest.mark.parametrize("op", ["aten::relu", "aten::abs"], ids=["native", "fallback"])
def test_a_borrowed_result_outlives_the_borrowers_work(runtime, stream, op):
    assert value_of(read_a_borrowed_result_late(runtime, stream, op)) == -1


def allocated():
    torch.cuda.synchronize()  # With cudaMallocAsync, a free counts once its stream has reached it.
    return torch.cuda.memory_allocated()


def adopted_and_dropped(runtime):
    x = in_torch(1)
    runtime.execute("aten::abs", runtime.as_tensor(x))
    runtime.synchronize()
    return [x]


def still_adopted(runtime):
    x = in_torch(1)
    return [x, runtime.as_tensor(x)]


def an_argument_under_dispatch(runtime):
    x = in_torch(1)
    with dispatch(runtime):
        x.neg()
    return [x]


def a_fallback_result_under_dispatch(runtime):
    with dispatch(runtime):
        return [in_torch(1).abs()]


def a_native_result_under_dispatch(runtime):
    with dispatch(runtime):
        return [in_torch(1).relu()]


def a_borrowed_fallback_result(runtime):
    return [runtime.convert(runtime.execute("aten::abs", in_gangway(runtime, 1)), "torch")]


def gangways_own_memory(runtime):
    return [runtime.convert(in_gangway(runtime, 1), "torch")]


IN_PYTORCHS_MEMORY = [
    adopted_and_dropped,
    still_adopted,
    an_argument_under_dispatch,
    a_fallback_result_under_dispatch,
    a_native_result_under_dispatch,
    a_borrowed_fallback_result,
]


def read_on_a_recorded_stream(runtime, make, *, record=True):
    nine, side = in_gangway(runtime, 9), torch.cuda.Stream()
    held = make(runtime)
    side.wait_stream(torch.cuda.current_stream())
    with stalled(side):
        with torch.cuda.stream(side):
            read = held[0].neg()
        if record:
            held[0].record_stream(side)
        held.clear()
        reuse_memory(runtime, nine)
        let_releases_run()
    return read


@pytest.mark.parametrize("make", IN_PYTORCHS_MEMORY)
def test_record_stream_holds_for_a_tensor_that_has_crossed(runtime, make):
    assert value_of(read_on_a_recorded_stream(runtime, make)) == -1


def test_gangways_memory_outlives_a_borrowers_work_on_any_stream(runtime):
    assert value_of(read_on_a_recorded_stream(runtime, gangways_own_memory, record=False)) == -1


@pytest.mark.simulator
def test_a_missing_record_stream_is_reported(runtime):
    with expected_reports() as reports:
        read_on_a_recorded_stream(runtime, a_native_result_under_dispatch, record=False)
    assert reports


@pytest.mark.parametrize("make", IN_PYTORCHS_MEMORY)
def test_pytorch_gets_its_memory_back(runtime, make):
    gc.collect()
    before = allocated()
    held = make(runtime)
    assert allocated() > before
    held.clear()
    runtime.synchronize()
    assert allocated() == before


def test_a_chain_of_ops_holds_no_more_than_in_pytorch(runtime, stream):
    def peak():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        y = x
        with stalled(stream):
            for _ in range(20):
                y = y.relu().neg()
        return torch.cuda.max_memory_allocated()

    x = in_torch(1)
    plain = peak()
    with dispatch(runtime):
        assert peak() == plain


@pytest.mark.parametrize("size", [0, 64 * COUNT])
def test_exported_memory_outlives_a_resize_of_its_storage(runtime, size):
    x, nine = in_torch(1), in_gangway(runtime, 9)
    exported = runtime.from_dlpack(runtime.as_tensor(x).__dlpack__(max_version=(1, 0)))
    view = torch.from_dlpack(exported)
    x.untyped_storage().resize_(size)
    reuse_memory(runtime, nine)
    assert value_of(view) == 1


def test_an_export_that_outlives_every_runtime_is_released():
    gc.collect()
    before, runtime = allocated(), gangway.Runtime()
    view = torch.from_dlpack(runtime.as_tensor(in_torch(1)))
    del runtime
    let_releases_run()
    del view
    deadline = time.monotonic() + 20
    while allocated() > before:
        assert time.monotonic() < deadline
        let_releases_run()


def test_a_result_outlives_its_runtime():
    runtime = gangway.Runtime()
    result = runtime.convert(runtime.execute("aten::abs", in_gangway(runtime, 1)), "torch")
    runtime.synchronize()
    del runtime
    gc.collect()
    let_releases_run()
    assert value_of(result) == 1
    del result  # cudaMallocAsync frees it on the runtime's stream.
    assert value_of(in_torch(2)) == 2


def read_an_export_late(runtime, named):
    """As JAX does, which names one stream and computes on another."""
    x, nine, other = in_gangway(runtime, 1), in_gangway(runtime, 9), torch.cuda.Stream()
    spare = in_gangway(runtime, 0)
    exported = torch.from_dlpack(x.__dlpack__(stream=named, max_version=(1, 0)))
    torch.cuda.synchronize()
    with stalled(other):
        with torch.cuda.stream(other):
            read = exported.neg()
        del x, exported
        let_releases_run()
        spare.__dlpack__(max_version=(1, 0))  # An export starts the return of earlier ones.
        reuse_memory(runtime, nine)
    return read


@pytest.mark.parametrize("named", [None, -1, "a stream"])
def test_an_export_outlives_work_on_a_stream_that_was_not_named(runtime, named):
    named = torch.cuda.Stream().cuda_stream if named == "a stream" else named
    assert value_of(read_an_export_late(runtime, named)) == -1


@pytest.mark.simulator
def test_an_export_is_reported_when_the_wait_for_its_return_is_removed(runtime):
    with expected_reports() as reports:
        assert simulator.gw_sim_skip_calls(b"cuCtxRecordEvent")
        read_an_export_late(runtime, None)
    assert reports


def test_a_consumers_stream_may_be_destroyed_before_the_tensor(runtime):
    """As CuPy's is when it is collected."""
    x, handle = in_gangway(runtime, 1), ctypes.c_void_p()
    in_torch(0)  # makes a context current
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    exported = torch.from_dlpack(x.__dlpack__(stream=handle.value, max_version=(1, 0)))
    assert driver.cuStreamDestroy_v2(handle) == 0
    assert value_of(queue(runtime, "aten::add_.Tensor", x, x)) == 2
    del exported, x
    runtime.synchronize()
