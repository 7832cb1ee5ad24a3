"""Times Gangway beside PyTorch on a GPU, and prints a JSON list of rows.

Each row checks its result first. On the simulator that is all that it does, on small tensors.
"""

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch_models import ResNet18

import gangway
from gangway.torch import dispatch

SIMULATED = os.environ.get("GANGWAY_CUDA_DRIVER") == "simulated"
SIDE = 256 if SIMULATED else 8192
DTYPES = (torch.uint8, torch.float16, torch.float32, torch.float64, torch.complex128)
ROUNDS, CALLS = 5, 10

Row = dict[str, Any]
runtime = gangway.Runtime()


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS


def compare(
    name: str, ours: Callable[[], object], theirs: Callable[[], object], most: float
) -> Row:
    """`ratio` is Gangway's time over PyTorch's: the median of rounds in which they take turns."""
    if SIMULATED:
        return {"name": name, "at_most": most, "ratio": None}
    seconds(ours), seconds(theirs)
    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
    ratio = statistics.median(a / b for a, b in rounds)
    return {
        "name": name,
        "at_most": most,
        "ratio": ratio,
        "met": ratio <= most,
        "seconds": statistics.median(a for a, _ in rounds),
    }


def views(flat: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    def batch(*shape: int) -> torch.Tensor:
        size = math.prod(shape)
        return flat[: flat.numel() // size * size].view(-1, *shape)

    pixels = SIDE * SIDE // 256
    yield "transpose", flat.view(SIDE, -1).t()
    yield "nhwc_to_nchw_3", batch(pixels, 3).transpose(1, 2)
    yield "nhwc_to_nchw_64", batch(pixels, 64).transpose(1, 2)
    yield "nchw_to_nhwc_3", batch(3, pixels).transpose(1, 2)
    yield "crop", batch(SIDE)[:, 1:-2]


def copy_row(name: str, view: torch.Tensor) -> Row:
    shared = runtime.as_tensor(view)
    out = torch.empty(view.shape, dtype=view.dtype, device="cuda")

    def ours() -> Any:
        return runtime.convert(shared, "gangway", copy=True)

    copied = runtime.convert(ours(), "torch")
    if not torch.equal(copied.view(torch.uint8), out.copy_(view).view(torch.uint8)):
        sys.exit(f"{name} is wrong")
    return compare(name, ours, lambda: out.copy_(view), 1.0)


def resnet_row() -> Row:
    model = ResNet18(width=8 if SIMULATED else 64).eval().cuda()
    images = torch.randn((2, 3, 64, 64) if SIMULATED else (32, 3, 224, 224), device="cuda")

    def ours() -> Any:
        with dispatch(runtime):
            return model(images)

    torch.testing.assert_close(ours(), model(images), rtol=1e-3, atol=1e-3)
    return compare("resnet18", ours, lambda: model(images), 1.05)


def main() -> None:
    torch.set_grad_enabled(False)
    rows = [resnet_row()]
    data = torch.randint(256, (8 * SIDE * SIDE,), dtype=torch.uint8, device="cuda")
    for dtype in DTYPES:
        for name, view in views(data.view(dtype)):
            rows.append(copy_row(f"copy_/{name}/{dtype.itemsize}", view))
    json.dump(rows, sys.stdout)


if __name__ == "__main__":
    main()
