"""Trains under torchrun, or alone on the whole batch, and saves what each rank has."""

import os
import sys

import torch
import torch.distributed as distributed

import gangway
import gangway.torch


def train(device, rank=0, ranks=1):
    torch.manual_seed(rank)  # DistributedDataParallel gives every rank the first one's weights.
    layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    model = torch.nn.Sequential(*layers).to(device)
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    batch = (
        torch.randn(16, 8, generator=torch.Generator().manual_seed(9)).chunk(ranks)[rank].to(device)
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
        optimiser.step()
    return [each.detach().cpu() for each in model.parameters()]


def exchange(rank):
    """Each tensor was last written by a kernel, and is next read by one."""
    mine = torch.ones(2, device="npu") + rank
    gathered, theirs = [mine * 0, mine * 0], mine * 0
    distributed.all_gather(gathered, mine)
    for work in [distributed.isend(mine, 1 - rank), distributed.irecv(theirs, 1 - rank)]:
        work.wait()
    distributed.all_reduce(mine, async_op=True).wait()
    distributed.barrier()
    return [(each * 1)[0].item() for each in (*gathered, theirs, mine)]


if __name__ == "__main__":
    library, folder = sys.argv[1:]
    runtime = gangway.Runtime()
    runtime.load_kernels(library)
    gangway.torch.register_device("npu", runtime)
    distributed.init_process_group("gloo")
    rank = int(os.environ["RANK"])
    results = train("npu", rank, 2), exchange(rank), runtime.report().to_dict()
    torch.save(results, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
