"""Trains a small model on the OpenCL device, and shows what to port next.

./dev run python examples/opencl/train.py build/release/examples/opencl/libgangway_opencl.so
./dev run torchrun --standalone --nproc-per-node 2 examples/opencl/train.py LIBRARY
"""

import os
import sys

import torch

import gangway
import gangway.torch


def main(library: str) -> None:
    runtime = gangway.Runtime()
    runtime.load_kernels(library)
    gangway.torch.register_device("opencl", runtime)

    torch.manual_seed(0)
    model: torch.nn.Module = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    ).to("opencl")
    inputs = torch.randn(64, 8, device="opencl")
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        inputs = inputs.chunk(ranks)[rank]
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    print(f"rank {rank} of {ranks}: loss {loss.item():.4f}\n{runtime.report()}", flush=True)
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
