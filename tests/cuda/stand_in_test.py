"""The runtime API's front, and what stands in for PyTorch's kernels."""

import ctypes

import pytest
import torch
from device import expected_reports, host_waits, in_torch, stalled, value_of

pytestmark = pytest.mark.simulator


def test_a_call_that_the_front_lacks_fails_by_name():
    with expected_reports() as reports, pytest.raises(RuntimeError, match="cudaHostRegister"):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(64, 64, 0))
    ctypes.CDLL(None).cudaGetLastError()
    assert reports == ["not simulated: Gangway's CUDA simulator has no cudaHostRegister."]


def test_an_op_with_no_cpu_kernel_fails_by_name():
    x = torch.ones(1, 1, 2, 2, device="cuda")
    with pytest.raises(NotImplementedError, match="cannot run aten::batch_norm_stats"):
        torch.batch_norm_stats(x, 1e-5)


def test_a_kernel_with_no_stand_in_fails_by_name():
    with expected_reports() as reports, pytest.raises(RuntimeError, match="simulator has no"):
        torch.cuda._sleep(1)
    ctypes.CDLL(None).cudaGetLastError()
    assert "Kernel" in reports[0]


def test_an_op_runs_when_its_stream_gets_to_it_and_the_host_does_not_wait(stream):
    x, copy = in_torch(1), torch.zeros(1024).pin_memory()
    waits = host_waits()
    with stalled(stream):
        copy.copy_(torch.div(x.long() + 5, x.long() * 2, rounding_mode="floor").float(), True)
        assert copy.sum() == 0
    assert host_waits() == waits
    assert value_of(copy) == 3


@pytest.mark.parametrize(("column", "races"), [(0, True), (1, False)])
def test_two_streams_race_only_on_the_same_elements(column, races):
    x = in_torch(1).view(-1, 2)
    with expected_reports() as reports:
        x[:, 0].neg_()
        with torch.cuda.stream(torch.cuda.Stream()):
            x[:, column].abs()
    assert [report.split()[1] for report in reports] == (["aten::neg_"] if races else [])


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.t().softmax(0),
        lambda x: x[x > 2],
        lambda x: x.max(1),
        lambda x: torch.mul(x, 2, out=x.new_empty(0)),
        lambda x: torch._foreach_add([x, x[0]], 1),
        lambda x: (x * 1j).conj().resolve_conj(),
        lambda x: x.expand(2, 2, 3).nonzero(),
        lambda x: torch.autocast(x.device.type, torch.bfloat16)(torch.mm)(x, x.t()),
    ],
)
def test_ops_give_the_hosts_values(program):
    x = torch.arange(6.0).view(2, 3)
    torch.testing.assert_close(program(x.cuda()), program(x), check_device=False)


def test_random_ops_follow_the_devices_seed():
    draws = []
    for seed in (1, 1, 2):
        torch.cuda.manual_seed(seed)
        draws.append([torch.rand(4, device="cuda").tolist() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][1]
