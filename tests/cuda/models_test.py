"""Models with seeded weights, which need no download."""

import pytest
import torch
from model_check import check_model
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_models import Encoder, ResNet18

import gangway
from gangway.torch import dispatch


def test_resnet18(runtime, stream):
    torch.manual_seed(0)
    check_model(runtime, ResNet18(width=8), torch.randn(2, 3, 64, 64))


def test_a_transformer(runtime, stream):
    torch.manual_seed(0)
    check_model(runtime, Encoder(), torch.randint(100, (2, 9)))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_model_on_packed_sequences(runtime, stream, kind):
    def forward(model, inputs):
        packed = pack_padded_sequence(inputs.relu(), [3, 5], enforce_sorted=False)
        return pad_packed_sequence(model(packed)[0])[0]

    torch.manual_seed(0)
    check_model(runtime, kind(4, 6, num_layers=2), torch.randn(5, 2, 4), forward)


@pytest.mark.parametrize("verify", [False, True])
def test_training_gives_pytorchs_gradients(stream, verify):
    def gradients():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).cuda()
        x = torch.randn(3, 4).cuda()
        with torch.enable_grad():
            (model(x) * x).sum().backward()
        return [each.grad.cpu() for each in model.parameters()]

    runtime = gangway.Runtime(verify=verify)
    with dispatch(runtime):
        actual = gradients()
    torch.testing.assert_close(actual, gradients())
    report = runtime.report().to_dict()
    assert "aten::threshold_backward" in {op["name"] for op in report["ops"]}
    assert sum(op["verified_calls"] for op in report["ops"]) == report["native_ops"] * verify
    assert (report["native_ops"] > 0, report["mismatches"]) == (True, [])


def test_a_composite_op_reaches_a_kernel_and_its_place(runtime, stream):
    runtime.add_kernel(
        "aten::mm", lambda a, b: torch.from_dlpack(a) @ torch.from_dlpack(b), on_gpu=True
    )
    x, place = torch.arange(4.0).reshape(2, 2).cuda(), torch.zeros(2, 2).cuda()
    runtime.execute("aten::matmul", x, x, into=place)
    assert place.tolist() == [[2, 3], [6, 11]]
    fallbacks = {op["name"]: op["fallback_calls"] for op in runtime.report().to_dict()["ops"]}
    assert fallbacks["aten::mm"] == 0
