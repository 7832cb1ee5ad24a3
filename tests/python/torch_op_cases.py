"""The float32 entries of PyTorch's op database as calls, with what plain PyTorch makes of each.

Each entry runs as a function, in place and with `out=`, as far as it has those variants.
GANGWAY_TEST_SAMPLES sets how many of its samples run: a number, or "all".
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils._pytree import tree_leaves, tree_map_only

torch.set_num_threads(1)  # The samples are tiny, and other tests run beside this one.

SAMPLES = os.environ.get("GANGWAY_TEST_SAMPLES", "4")
ENTRIES = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}

# They compile CUDA kernels, so plain PyTorch cannot run them on the host.
CANNOT_RUN = {name for name in ENTRIES if name.startswith("jiterator_")}

# Their elements are unspecified, so only the rest is compared.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_quantized


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (is_dense(a) and is_dense(b) and a.numel() and b.numel()):
        return False
    return bool(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())


def copy_in_pytorch(memory: torch.Tensor) -> torch.Tensor:
    return memory.clone()


def duplicate(tree: Any, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Copies the tensors in `tree`, keeping their layouts, their offsets and what they share."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    @functools.cache
    def one(tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense(tensor):
            return tensor.detach().clone()
        storage = tensor.untyped_storage()
        if storage not in storages:
            memory = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage] = copy(memory).untyped_storage()
        return torch.empty(0, dtype=tensor.dtype, device=storages[storage].device).set_(
            storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return tree_map_only(torch.Tensor, one, tree)


@dataclasses.dataclass
class Outcome:
    arguments: Any  # as they are after the call
    result: Any = None
    error: Exception | None = None

    def aliasing(self) -> list[list[tuple[bool, bool]]]:
        """Whether each result is each argument, and whether it shares that argument's memory."""
        arguments = tensors(self.arguments)
        return [[(r is a, shares_memory(r, a)) for a in arguments] for r in tensors(self.result)]


def run(function: Any, arguments: Any, scope: contextlib.AbstractContextManager[Any]) -> Outcome:
    torch.default_generator.manual_seed(0)
    try:
        with scope:
            return Outcome(arguments, result=function(*arguments[0], **arguments[1]))
    except Exception as error:
        return Outcome(arguments, error=error)


def assert_same(actual: Any, expected: Any, *, elements: bool) -> None:
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert repr(got) == repr(wanted)
            continue
        assert (got.dtype, got.shape, got.layout) == (wanted.dtype, wanted.shape, wanted.layout)
        if is_dense(wanted) and wanted.numel():  # The stride of a dimension of one means nothing.
            strides = zip(wanted.shape, got.stride(), wanted.stride(), strict=True)
            assert all(size == 1 or a == b for size, a, b in strides)
        if elements:
            torch.testing.assert_close(got, wanted, equal_nan=True)


@dataclasses.dataclass
class Case:
    name: str
    function: Any
    arguments: Any
    expected: Outcome

    @classmethod
    def of(cls, name: str, function: Any, arguments: Any) -> "Case":
        copied = duplicate(arguments, copy_in_pytorch)
        return cls(name, function, arguments, run(function, copied, contextlib.nullcontext()))


def emptied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0) if is_dense(tensor) else torch.zeros_like(tensor)


def cases_of(op: Any) -> Iterator[Case]:
    set_rng_seed(0)
    # op.sample_inputs gives the same, but walks the call stack for each sample.
    samples = list(enumerate(op.sample_inputs_func(op, "cpu", torch.float32, False)))
    if SAMPLES != "all" and len(samples) > int(SAMPLES):
        samples = samples[:: -(len(samples) // int(SAMPLES))][: int(SAMPLES)]
    for turn, (index, sample) in enumerate(samples):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        plain = Case.of(f"sample {index}", op.op, (args, kwargs))
        yield plain
        if op.inplace_variant is not None:
            yield Case.of(f"sample {index} in place", op.inplace_variant, (args, kwargs))
        result = plain.expected.result
        if op.supports_out and tensors(result):
            outs = {"fitting": torch.zeros_like, "resized": emptied}
            for kind in outs if SAMPLES == "all" or len(samples) == 1 else [list(outs)[turn % 2]]:
                out = tree_map_only(torch.Tensor, outs[kind], result)
                out = out if isinstance(out, torch.Tensor) else tuple(out)
                yield Case.of(f"sample {index}, {kind} out=", op.op, (args, kwargs | {"out": out}))
