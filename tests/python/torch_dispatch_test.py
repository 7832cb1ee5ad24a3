"""Tests `gangway.torch.dispatch()`: what crosses, and that PyTorch behaves as it always does."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
import torch
from torch_models import Encoder, ResNet18, check_inference

import gangway
from gangway.torch import dispatch

HAS_NAMES = hasattr(torch.Tensor, "has_names")  # Later versions have no named tensors.


@pytest.fixture(autouse=True)
def fresh_start() -> Iterator[None]:
    torch.manual_seed(0)
    gangway.reset_report()
    yield


def calls(runtime: Any = gangway) -> dict[str, tuple[int, int]]:
    """The native and the fallback calls of each op."""
    return {
        op["name"]: (op["calls"] - op["fallback_calls"], op["fallback_calls"])
        for op in runtime.report().to_dict()["ops"]
    }


def test_each_op_inside_crosses_once_and_none_outside() -> None:
    x = torch.ones(2, 2)
    with dispatch():
        y = torch.logsumexp(torch.add(x + x, torch.zeros(2, 2), alpha=2), 0)
    y.sin()
    # The kernel of logsumexp calls other ops, which stay in PyTorch.
    assert calls() == {"aten::add.Tensor": (1, 1), "aten::zeros": (0, 1), "aten::logsumexp": (0, 1)}


def test_it_ends_with_an_exception_and_nests() -> None:
    x, other = torch.ones(2), gangway.Runtime()
    with pytest.raises(KeyError), dispatch():
        with dispatch(other):
            x.sin()
        x.cos()
        raise KeyError
    x.tan()
    assert calls(other) == {"aten::sin": (0, 1)}
    assert calls() == {"aten::cos": (0, 1)}


def test_an_op_given_to_execute_inside_it_crosses_once() -> None:
    x = gangway.as_tensor(torch.ones(2))
    with dispatch():
        for _ in range(5):  # An op that has proved quick runs on the issuing thread.
            gangway.execute("aten::sin", x).numpy()
    assert calls() == {"aten::sin": (0, 5)}


def test_other_threads_are_left_alone() -> None:
    x = torch.ones(2)
    with dispatch():
        thread = threading.Thread(target=x.sin)
        thread.start()
        thread.join()
        x.cos()
    assert calls() == {"aten::cos": (0, 1)}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_composite_op_crosses_as_its_parts_in_every_mode(mode: Any) -> None:
    x, bias = torch.ones(2, 2), torch.ones(2)
    with mode(), dispatch():
        assert torch.nn.functional.linear(x, x, bias).contiguous().tolist() == [[3, 3], [3, 3]]
    assert calls() == {"aten::t": (0, 1), "aten::addmm": (0, 1)}


def test_writes_and_views_behave_as_in_pytorch() -> None:
    with dispatch():
        x = torch.zeros(2, 3)
        row = x[1]
        assert row.add_(torch.ones(3)) is row
        assert x.t_() is x
        out = torch.empty(0)
        assert torch.mul(x, 2, out=out) is out
    assert row._base is x
    assert x._version == 2
    assert out.tolist() == [[0, 2]] * 3
    assert calls()["aten::add_.Tensor"] == (1, 0)


def test_a_write_through_a_view_of_read_only_memory_reaches_its_base_only() -> None:
    source = np.zeros(3, np.float32)
    source.flags.writeable = False
    x = gangway.convert(source, "torch", copy=False)
    with dispatch():
        x[1:] += 1
    assert x.tolist() == [0, 1, 1]
    assert source.tolist() == [0, 0, 0]


def test_a_data_loaders_batches_cross_and_stay_in_shared_memory() -> None:
    with dispatch():
        (batch,) = torch.utils.data.DataLoader([torch.ones(2)] * 3, batch_size=3, num_workers=1)
        row = batch[1]
        assert (row + row).tolist() == [2, 2]
    assert batch.is_shared()
    assert row.is_shared()
    assert calls()["aten::add.Tensor"] == (1, 0)


def test_it_waits_for_pending_ops_on_the_same_memory() -> None:
    x = torch.zeros(1 << 18)
    shared = gangway.as_tensor(x)
    for _ in range(50):
        gangway.execute("aten::add_.Scalar", shared, 1)
    with dispatch():
        assert x.min().item() == 50


def test_it_waits_without_the_gil_where_pytorch_would_hold_it() -> None:
    x = torch.zeros(1 << 18)
    shared = gangway.as_tensor(x)
    for _ in range(50):
        # The worker drops the last reference to each addend, and that takes the GIL.
        gangway.execute("aten::sub_.Tensor", shared, gangway.as_tensor(torch.tensor(-1.0)))
    with dispatch():
        assert x[0].item() == 50


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.ones(2, dtype=torch.int32) + 1.5,
        lambda: torch.ones(2, dtype=torch.float16) * torch.tensor(2.0),
        lambda: torch.arange(3, dtype=torch.uint8) + True,
        lambda: (torch.ones(2) * 1j).conj().imag + 1,
        lambda: torch.ones(2, dtype=torch.complex64).sum().item(),
        lambda: torch.ones(1, 2, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last),
        lambda: torch.ones(2, 3)[:, torch.tensor([2, 0])],
        lambda: torch.eye(2).to_sparse_csr().to_dense(),
        lambda: torch.ones(2, device="meta").sin().shape,
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8).qscheme(),
        lambda: torch._foreach_add([torch.ones(1), torch.ones(2)], [1, 2.5]),
        lambda: torch.rand(3).unbind(),
        lambda: torch.rand(2, generator=torch.Generator().manual_seed(1)),
        lambda: torch.ones(2, dtype=torch.int8).view(torch.int4).view(torch.uint8),
        lambda: torch.vmap(torch.dot)(torch.eye(2), torch.ones(2, 2)),
        torch.autocast("cpu")(lambda: torch.ones(2, 2) @ torch.ones(2, 2)),
    ],
)
def test_every_kind_of_value_crosses(program: Callable[[], Any]) -> None:
    expected = program()
    torch.manual_seed(0)
    with dispatch():
        actual = program()
    assert repr(actual) == repr(expected)
    assert calls()


@pytest.mark.parametrize(
    ("program", "error", "text"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "must match the size"),
        (lambda x: x.sum(5), IndexError, "Dimension out of range"),
        (lambda x: torch.linalg.inv(x), torch.linalg.LinAlgError, "singular"),
        (lambda x: x.int().softmax(0), NotImplementedError, "Int"),
    ],
)
def test_errors_keep_their_classes(program: Any, error: type[Exception], text: str) -> None:
    with dispatch():
        x = torch.ones(2, 2)
        with pytest.raises(error, match=text):
            program(x)
        assert x.sum().item() == 4


def test_a_failed_write_leaves_the_tensor_usable() -> None:
    x = torch.ones(2)
    other = gangway.execute("aten::alias", gangway.as_tensor(x))
    with dispatch():
        with pytest.raises(RuntimeError, match="must match the size"):
            x.sub_(torch.ones(3))
        assert x.sum().item() == other.numpy().sum() == 2


@pytest.mark.parametrize("op", [torch.relu, torch.sin], ids=["native", "fallback"])
def test_a_tensor_that_requires_grad_gets_its_gradient(op: Any) -> None:
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    with dispatch():
        op(x).sum().backward()
    assert x.grad.tolist() == torch.autograd.grad(op(x).sum(), x)[0].tolist()


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (lambda: torch.full((1,), 2**63, dtype=torch.uint64), "aten::full"),
        *[(lambda: torch.ones(2, names=["a"]).relu(), "aten::relu")] * HAS_NAMES,
    ],
)
def test_an_op_that_no_kernel_could_take_falls_back_on_the_record(program: Any, op: str) -> None:
    runtime = gangway.Runtime()
    with dispatch(runtime):
        actual = program()
    assert actual.tolist() == program().tolist()
    calls = {each["name"]: each["fallback_calls"] for each in runtime.report().to_dict()["ops"]}
    assert calls[op] == 1


def test_the_policy_forbids_such_an_op_before_it_runs() -> None:
    x = torch.zeros(2)
    with pytest.raises(RuntimeError, match="forbids"), dispatch(gangway.Runtime(fallback_ops=[])):
        x.fill_(2**63)
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_models_match_pytorch_with_mixed_ops_and_no_copies(mode: Any) -> None:
    resnet, images = ResNet18(width=8).eval(), torch.randn(2, 3, 64, 64)
    encoder, tokens = Encoder().eval(), torch.randint(100, (2, 9))
    with mode():
        check_inference(lambda: resnet(images))
        check_inference(lambda: encoder(tokens))
