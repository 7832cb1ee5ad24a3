"""ResNet-18 and a transformer encoder, and a way to run a model through the bridge."""

# mypy: allow-subclassing-any

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import gangway
import gangway.torch


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """Its parameters have the names that published weights use."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()

        def stage(inputs: int, stride: int) -> nn.Module:
            outputs = inputs * stride
            return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))

        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = stage(width, 1)
        self.layer2 = stage(width, 2)
        self.layer3 = stage(2 * width, 2)
        self.layer4 = stage(4 * width, 2)
        self.fc = nn.Linear(8 * width, 1000)

    def forward(self, x: torch.Tensor) -> Any:
        x = torch.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class Encoder(nn.Module):
    """Takes a batch of token numbers below 100."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(100, 32)
        self.positions = nn.Embedding(64, 32)
        layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu")
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens: torch.Tensor) -> Any:
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return self.layers((self.tokens(tokens) + self.positions(positions)).transpose(0, 1))


def check_inference(infer: Callable[[], torch.Tensor]) -> tuple[float, dict[str, Any]]:
    """Checks that `infer` matches PyTorch, mixes native and fallback ops, and copies nothing.

    Returns the largest difference, and the report of one inference.
    """
    expected = infer()
    gangway.reset_report()
    with gangway.torch.dispatch():
        actual = infer()
    report = gangway.report().to_dict()
    torch.testing.assert_close(actual, expected)
    assert report["native_ops"] > 0
    assert report["fallback_ops"] > 0
    assert report["bytes_copied"] == 0
    return float((actual - expected).abs().max()), report
