"""ResNet-18, a transformer encoder and a small GPT-2, and a way to run one through the bridge."""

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


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, cache: list[torch.Tensor]) -> Any:
        parts = self.attend(self.ln_1(x)).split(x.shape[2], dim=2)
        q, *new = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        is_first = not cache
        cache[:] = new if is_first else [torch.cat(p, 2) for p in zip(cache, new, strict=True)]
        y = nn.functional.scaled_dot_product_attention(q, *cache, is_causal=is_first)
        x = x + self.project(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class TinyGPT2(nn.Module):
    """GPT-2's architecture, with two layers of width 32 and a cache of keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 32), nn.Embedding(64, 32)
        self.blocks = nn.ModuleList(DecoderBlock(32, 2) for _ in range(2))
        self.ln_f = nn.LayerNorm(32)

    def generate(self, text: torch.Tensor, count: int) -> torch.Tensor:
        """Greedily."""
        caches: list[list[torch.Tensor]] = [[] for _ in self.blocks]
        new = text
        for _ in range(count):
            end = text.shape[1]
            x = self.tokens(new) + self.positions(torch.arange(end - new.shape[1], end))
            for block, cache in zip(self.blocks, caches, strict=True):
                x = block(x, cache)
            logits = nn.functional.linear(self.ln_f(x[:, -1]), self.tokens.weight)
            new = logits.argmax(1, keepdim=True)
            text = torch.cat([text, new], 1)
        return text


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
