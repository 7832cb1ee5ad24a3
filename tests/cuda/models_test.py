"""Models with seeded weights, which need no download."""

import torch
from model_check import check_model
from torch_models import Encoder, ResNet18


def test_resnet18(runtime, stream):
    torch.manual_seed(0)
    check_model(runtime, ResNet18(width=8), torch.randn(2, 3, 64, 64))


def test_a_transformer(runtime, stream):
    torch.manual_seed(0)
    check_model(runtime, Encoder(), torch.randint(100, (2, 9)))
