"""What PyTorch's users do with a device."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gangway
import gangway.torch


def agree(program):
    """`program(device)` gives tensors, which must be on the device, and as on the host."""
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    actual = program("npu")
    assert {each.device for each in actual} == {torch.device("npu:0")}
    assert_close([each.cpu() for each in actual], list(expected))


def test_factories_and_seeds():
    agree(
        lambda device: [
            torch.zeros(2, 3, device=device),
            torch.full((2,), 7, device=device),
            torch.arange(0, 1, 0.25, device=device),
            torch.eye(2, device=device),
            torch.tensor([[1.5, 2]], device=device),
            torch.randn(5, device=device),
            torch.randperm(9, device=device),
            torch.rand(3, device=device, generator=torch.Generator(device).manual_seed(5)),
            nn.functional.dropout(torch.ones(20, device=device)),
        ]
    )
    state = torch.npu.get_rng_state()
    first = torch.rand(3, device="npu")
    with torch.random.fork_rng(device_type="npu"):
        torch.rand(3, device="npu")
    torch.npu.set_rng_state(state)
    assert torch.equal(first, torch.rand(3, device="npu"))


def test_views_and_writes_stay_aliases_between_kernels_and_fallback():
    def program(device):
        x = torch.arange(12.0).to(device) + 1  # The additions and products have kernels.
        rows = x.view(3, 4)
        rows[1].sin_()
        doubled = x * 2
        rows.t()[2] = torch.tensor([5.0, 6, 7])
        torch.add(x[:4], x[4:8], out=rows[2])
        x[::5].copy_(torch.arange(3))
        rows[torch.tensor([0, 2]), 1] = -1
        return x, rows, doubled, x + x, torch.view_as_complex(x.view(6, 2)).conj() * 1j

    agree(program)


def test_resize_keeps_values_and_aliases():
    def program(device):
        x = torch.arange(4.0, device=device) * 2
        alias = x[1:]
        x.resize_(1000)[4:] = 1
        out = torch.empty(0, device=device)
        torch.cos(x, out=out)
        alias.neg_()
        return x + x, alias, out + out

    agree(program)


def test_printing_and_reading():
    x = torch.tensor([1.0, 2.5], device="npu") * 2
    assert repr(x) == "tensor([2., 5.], device='npu:0')"
    assert (x[1].item(), x.tolist(), x.is_npu, x.cpu().npu().device.type) == (
        5,
        [2, 5],
        True,
        "npu",
    )
    with pytest.raises(TypeError, match="cpu"):
        x.numpy()


def test_saving_and_loading_keep_the_device_and_the_aliases():
    x = torch.arange(6.0, device="npu") * 2
    file = io.BytesIO()
    torch.save([x, x[2:]], file)
    for whole, part in (
        torch.load(io.BytesIO(file.getvalue())),
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu"),
        copy.deepcopy([x, x[2:]]),
    ):
        part.zero_()
        assert (whole + whole).tolist() == [0, 4, 0, 0, 0, 0]
    assert torch.load(io.BytesIO(file.getvalue()))[0].device == x.device
    assert torch.equal(pickle.loads(pickle.dumps(x)), x)

    old = io.BytesIO()
    torch.save(x.cpu(), old, _use_new_zipfile_serialization=False)
    loaded = torch.load(io.BytesIO(old.getvalue()), map_location="npu", weights_only=False)
    assert torch.equal(loaded * 1, x)


def test_moving_a_module_keeps_its_tied_weights():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
    model[1].weight = model[0].weight
    for device in ("npu", "cpu"):
        model.to(device)
        assert model[1].weight is model[0].weight
        assert model[0].weight.device.type == device


def test_autocast_follows_the_hosts_rules():
    def program(device):
        layer, x = nn.Linear(4, 4).to(device), torch.randn(2, 4).to(device)
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
            loss = nn.functional.mse_loss(y, x)
        torch.amp.GradScaler(device).scale(loss).backward()
        assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
        return y, loss, layer.weight.grad

    agree(program)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)),
        lambda: nn.LSTM(8, 4),
        lambda: nn.GRU(8, 4),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    ],
    ids=["convolution", "lstm", "gru", "transformer"],
)
def test_gradients(make):
    def program(device):
        model, x = make().to(device), torch.randn(2, 3, 8).to(device).requires_grad_()
        y = model(x)
        (y[0] if isinstance(y, tuple) else y).sin().mean().backward()
        return [x.grad, *(each.grad for each in model.parameters()), *model.buffers()]

    agree(program)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("Adam", {}),
        ("AdamW", {"foreach": True}),
        ("Adam", {"fused": True}),
        ("RMSprop", {}),
    ],
)
def test_optimisers(name, options):
    def program(device):
        model, x = nn.Linear(3, 2).to(device), torch.randn(5, 3).to(device)
        optimiser = getattr(torch.optim, name)(model.parameters(), lr=0.1, **options)
        for _ in range(3):
            optimiser.zero_grad()
            model(x).tanh().square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
        return list(model.parameters())

    agree(program)


def test_compile_with_aot_eager(runtime):
    def program(device):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.LayerNorm(4)).to(device)
        y = torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(2, 3).to(device))
        y.sin().sum().backward()
        return y, model[0].weight.grad

    runtime.reset_report()
    agree(program)
    assert runtime.report().to_dict()["native_ops"] > 0


def test_threads_train_at_once():
    def train(results):
        weight = torch.ones(8, 8, device="npu", requires_grad=True)
        for _ in range(20):
            (weight @ weight).tanh().sum().backward()
        results.append(weight.grad.cpu())

    results = []
    threads = [threading.Thread(target=train, args=[results]) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    train(results)
    assert_close(results[:3], results[3:] * 3)


def test_threads_write_different_rows_of_one_tensor():
    x = torch.zeros(2, 64, device="npu")

    def by_kernel():
        for _ in range(100):
            x[0].copy_((x[0] + 1).cpu())

    def by_fallback():
        for _ in range(100):
            x[1].sub_(1)

    threads = [threading.Thread(target=each) for each in (by_kernel, by_fallback)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert x[:, 0].tolist() == [100, -100]


def test_an_optimisers_step_is_seen_by_a_later_backward():
    weight = torch.ones(2, device="npu", requires_grad=True)
    loss, weight.grad = weight.square().sum(), torch.ones(2, device="npu")
    torch.optim.SGD([weight], lr=1, foreach=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_synchronize_waits_for_the_kernels(runtime):
    x = torch.ones(200, 200, device="npu")
    product = x @ x
    torch.npu.synchronize()
    runtime.reset_report()
    assert product.sum().item() == 200**3
    assert runtime.report().to_dict()["host_syncs"] == 0


def test_an_array_of_a_tensor_is_its_alias_or_is_read_only(runtime, shared):
    x = torch.ones(200, 200, device="npu") + 0
    array = runtime.convert(x, "numpy")
    product = x @ x
    assert array.flags.writeable == shared
    if shared:
        array[:] = 0
    assert (product.min().item(), x.sum().item()) == (200, 0 if shared else 200**2)


def test_what_is_pinned_says_so():
    x = torch.ones(3)
    assert (x.is_pinned(), x.pin_memory().is_pinned()) == (False, True)


def test_a_chain_of_fallback_ops_crosses_once_and_a_weight_once(runtime, shared):
    x, weight = torch.ones(256).to("npu"), torch.ones(256).to("npu")
    runtime.reset_report()
    for _ in range(2):
        y = x + x
        for _ in range(10):
            y = y - weight
        y = y + y
    report = runtime.report().to_dict()
    assert (report["native_ops"], report["fallback_ops"]) == (4, 20)
    assert report["bytes_copied"] == (0 if shared else 5 * 1024)
    assert y[0].item() == -16


def test_the_runtime_takes_the_devices_tensors_and_python_kernels(runtime):
    x = torch.arange(3.0, device="npu") + 1
    assert runtime.as_tensor(x).device == "opencl:0"
    runtime.execute("aten::mul_.Tensor", x, x)
    assert (x + x).tolist() == [2, 8, 18]
    runtime.add_kernel("aten::sinh", lambda x: np.sinh(x.numpy()), device="opencl")
    assert_close(x.sinh().cpu(), x.cpu().sinh())
    [op] = [op for op in runtime.report().to_dict()["ops"] if op["name"] == "aten::sinh"]
    assert op["calls"] > op["fallback_calls"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: torch.ones(2, device="npu") - torch.ones(2), "same device"),
        (lambda: torch.ones(2, device="npu") + torch.ones(2), "same device"),
        (lambda: torch.ones(2, device="npu:1"), "there is no npu:1"),
        (lambda: torch.empty(1 << 50, device="npu"), "memory"),
        (lambda: torch.ones(2, device="npu").to_sparse(), "cannot be on npu"),
        (lambda: gangway.torch.register_device("tpu", gangway.Runtime()), "no device of its own"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((RuntimeError, MemoryError), match=message):
        mistake()


@pytest.mark.parametrize("name", ["npu", "tpu"])
def test_a_second_registration_is_refused(runtime, name):
    with pytest.raises(RuntimeError, match="has registered npu already"):
        gangway.torch.register_device(name, runtime)
