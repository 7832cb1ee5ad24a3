"""Runs every float32 entry of PyTorch's op database on the device, against the host."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch_op_cases import (
    CANNOT_RUN,
    ENTRIES,
    UNINITIALISED,
    assert_same,
    cases_of,
    duplicate,
    is_dense,
    run,
    tensors,
)

# Each with part of its error. docs/devices.md lists them.
REFUSED = {
    "sparse.mm.reduce": "'SparseCsrnpu' backend",
    "sparse.sampled_addmm": "'SparseCsrnpu' backend",
    "to_sparse": "a sparse tensor cannot be on npu",
    "tensor_split": "expected tensor_indices_or_sections to be on cpu",
}
LEAVE_THE_DEVICE = {"to"}  # Its samples name the host.
RUN_ON_HOST = sorted(set(ENTRIES) - CANNOT_RUN)


def to_device(case):
    copied = duplicate(case.arguments, lambda memory: memory.to("npu"))
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("npu"), copied)
    is_factory = "device" in kwargs or (tensors(case.expected.result) and not tensors(copied))
    return args, kwargs | ({"device": "npu"} if is_factory else {})


def to_host(tree):
    def one(tensor):
        if not is_dense(tensor):
            return tensor
        whole = tensor.untyped_storage().cpu()
        moved = torch.empty(0, dtype=tensor.dtype).set_(
            whole, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        torch._C._set_conj(moved, tensor.is_conj())
        torch._C._set_neg(moved, tensor.is_neg())
        return moved

    return tree_map_only(torch.Tensor, one, tree)


def check(name, case):
    actual = run(case.function, to_device(case), contextlib.nullcontext())
    if case.expected.error is not None:
        assert actual.error is not None, f"the host raises {case.expected.error!r}"
        return
    if actual.error is not None:
        raise actual.error
    elements = name not in UNINITIALISED
    assert_same(to_host(actual.result), case.expected.result, elements=elements)
    assert_same(
        to_host(tensors(actual.arguments)), tensors(case.expected.arguments), elements=elements
    )
    assert all(each.is_npu for each in tensors(actual.result)) or name in LEAVE_THE_DEVICE
    assert actual.aliasing() == case.expected.aliasing()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RUN_ON_HOST)
def test_entry_matches_the_host_or_is_refused(name):
    refusals = 0
    for case in cases_of(ENTRIES[name]):
        try:
            check(name, case)
        except Exception as error:
            error.add_note(f"in {case.name} of {name}")
            if isinstance(error, AssertionError) or REFUSED.get(name, "\0") not in str(error):
                raise
            refusals += 1
    assert bool(refusals) == (name in REFUSED)


def test_at_least_99_in_100_match():
    assert len(REFUSED.keys() & set(RUN_ON_HOST)) <= len(RUN_ON_HOST) / 100
