"""GPU ops with arguments or results on the host."""

import pytest
import torch
from device import COUNT, in_gangway, in_torch, let_releases_run, stalled, stream_of, value_of
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gangway
from gangway.torch import dispatch


def test_a_non_blocking_download_is_ready_only_when_it_has_arrived(runtime):
    x = in_gangway(runtime, 7)
    with stalled(stream_of(runtime), host_may_wait=True):
        copy = runtime.execute("aten::_to_copy", x, device="cpu", non_blocking=True)
        assert set(copy.numpy().tolist()) == {7}
    assert runtime.report().to_dict()["host_syncs"] == 1


def test_a_pinned_source_may_be_refilled_after_a_non_blocking_upload(runtime):
    shared = runtime.as_tensor(torch.ones(COUNT).pin_memory())
    with stalled(torch.cuda.default_stream(), host_may_wait=True):
        target = runtime.execute("aten::_to_copy", shared, device="cuda", non_blocking=True)
        assert runtime.execute("aten::fill_.Scalar", shared, 9).shape == (COUNT,)
    assert value_of(target) == 1


def test_the_wait_for_a_non_blocking_download_can_be_forbidden():
    runtime = gangway.Runtime(allow_host_syncs=False)
    x = in_gangway(runtime, 7)
    with pytest.raises(RuntimeError, match="allow_host_syncs"):
        runtime.execute("aten::_to_copy", x, device="cpu", non_blocking=True).numpy()


def test_non_blocking_copies_under_dispatch_do_not_block(runtime, stream):
    source, target = torch.full((COUNT,), 3.0).pin_memory(), torch.zeros(COUNT).pin_memory()
    with stalled(stream), dispatch(runtime):
        x = source.to("cuda", non_blocking=True)
        copy = x.to("cpu", non_blocking=True)
        target.copy_(x, non_blocking=True)
    assert value_of(copy) == value_of(target) == 3
    report = runtime.report().to_dict()
    assert (report["bytes_copied"], report["host_syncs"]) == (0, 0)


@pytest.mark.parametrize("upload", [True, False], ids=["upload", "download"])
def test_pinned_memory_that_has_crossed_outlives_a_non_blocking_copy_of_a_part(runtime, upload):
    x, batch = in_torch(1), torch.ones(2, COUNT).pin_memory()
    address = batch.data_ptr()
    with stalled(torch.cuda.current_stream()):
        with dispatch(runtime):
            target, source = (x, batch[1]) if upload else (batch[1], x)
            target.copy_(source, non_blocking=True)
        del batch, target, source
        let_releases_run()
        later = [torch.full((2, COUNT), 9.0, pin_memory=True) for _ in range(8)]
    assert address not in [each.data_ptr() for each in later]
    assert (value_of(x), value_of(torch.stack(later))) == (1, 9)
    later += [torch.empty(2, COUNT, pin_memory=True) for _ in range(64)]
    assert address in [each.data_ptr() for each in later], "the block never came back"


def grid():
    return torch.arange(6.0, device="cuda").reshape(3, 2)


@pytest.mark.parametrize(
    "program",
    [
        lambda: pad_packed_sequence(pack_padded_sequence(grid(), torch.tensor([3, 1])))[0],
        lambda: grid()[torch.tensor([2, 0]), torch.tensor([1, 1], device="cuda")],
        lambda: grid().tensor_split(torch.tensor([1]))[1],
        lambda: torch.tensor(2.0) * grid(),
        lambda: torch.tensor(2.0) + grid().sum(),
        lambda: torch.maximum(grid(), torch.tensor(2.0)),
        lambda: grid().cpu().cuda().t().cpu(),
        lambda: torch.zeros(3, 2).copy_(grid()),
        lambda: grid().copy_(torch.ones(2)),
    ],
)
def test_under_dispatch_each_tensor_stays_where_the_program_put_it(runtime, program):
    expected = program()
    with dispatch(runtime):
        actual = program()
    torch.testing.assert_close(actual, expected)
    assert runtime.report().to_dict()["bytes_copied"] == 0


@pytest.mark.parametrize("op", [torch.add, torch.sub], ids=["native", "fallback"])
def test_under_dispatch_a_mix_of_devices_is_pytorchs_error(runtime, op):
    with pytest.raises(RuntimeError, match="same device"), dispatch(runtime):
        op(in_torch(1), torch.ones(COUNT))


@pytest.mark.parametrize(
    ("op", "host_arguments"),
    [
        ("_pack_padded_sequence.default", lambda: (torch.tensor([3, 1]), False)),
        ("_pad_packed_sequence.default", lambda: (torch.tensor([2, 1]), False, 0, 2)),
        ("tensor_split.tensor_indices_or_sections", lambda: (torch.tensor([1]),)),
        ("sub.Tensor", lambda: (torch.tensor(2.0),)),
    ],
)
def test_execute_leaves_on_the_host_what_the_kernel_takes_there(runtime, op, host_arguments):
    name, overload = op.split(".")
    expected = getattr(getattr(torch.ops.aten, name), overload)(grid(), *host_arguments())
    actual = runtime.execute(f"aten::{op}", grid(), *host_arguments())
    assert runtime.report().to_dict()["bytes_copied"] == 0
    if isinstance(actual, gangway.Tensor):
        actual, expected = [actual], [expected]
    torch.testing.assert_close([runtime.convert(x, "torch") for x in actual], list(expected))


def test_execute_uploads_any_other_host_tensor(runtime):
    assert value_of(runtime.execute("aten::sub.Tensor", in_torch(3), torch.ones(COUNT))) == 2
    assert runtime.report().to_dict()["bytes_copied"] >= 4 * COUNT
