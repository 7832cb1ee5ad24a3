"""Models with seeded weights, which need no download."""

import pytest
import torch
from model_check import check_model
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_models import Encoder, ResNet18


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
