"""Runs every float32 entry of PyTorch's op database through the bridge, against plain PyTorch.

Each entry runs as a function, in place and with `out=`, as far as it has those variants.
GANGWAY_TEST_SAMPLES sets how many of its samples run: a number, or "all".
"""

# mypy: allow-subclassing-any

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gangway
import gangway.torch

torch.set_num_threads(1)  # The samples are tiny, and other tests run beside this one.

SAMPLES = os.environ.get("GANGWAY_TEST_SAMPLES", "4")
ENTRIES = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}

# They compile CUDA kernels, so plain PyTorch cannot run them on the host.
CANNOT_RUN = {name for name in ENTRIES if name.startswith("jiterator_")}

# These may reach no kernel, in plain PyTorch too, which leaves nothing to cross.
CALL_NO_OP = {
    "broadcast_shapes",  # It takes no tensor. The others return their argument.
    "conj",
    "contiguous",
    "nn.functional.alpha_dropout",
    "nn.functional.feature_alpha_dropout.without_train",
    "positive",
    "real",
    "resolve_conj",
    "resolve_neg",
}

# Their elements are unspecified, so only the rest is compared.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}

# PyTorch leaves their out= unwritten under any TorchDispatchMode, with or without Gangway. The run
# on buffers uses such a mode, so only dispatch() checks that variant.
NO_OUT_UNDER_A_MODE = {"linalg.matrix_rank", "linalg.matrix_rank.hermitian"}

# Each is one op outside aten, written in Python, which the run on buffers leaves to PyTorch.
OUTSIDE_ATEN = {name for name in ENTRIES if "linear_cross_entropy.chunked" in name}


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_quantized


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (is_dense(a) and is_dense(b) and a.numel() and b.numel()):
        return False
    return bool(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())


def copy_in_pytorch(memory: torch.Tensor) -> torch.Tensor:
    return memory.clone()


def copy_in_gangway(memory: torch.Tensor) -> torch.Tensor:
    return gangway.convert(gangway.convert(memory, "gangway", copy=True), "torch", copy=False)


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
        return torch.empty(0, dtype=tensor.dtype).set_(
            storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return tree_map_only(torch.Tensor, one, tree)


class ExecuteOnBuffers(TorchDispatchMode):
    """Gives each op to `gangway.execute`, with dense tensors of Gangway's own for PyTorch's.

    The plugin then sees none of the caller's handles: it has to wrap the memory afresh.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten":
            return func(*args, **kwargs)

        @functools.cache
        def lower(tensor: torch.Tensor) -> gangway.Tensor:
            adopted = gangway.as_tensor(tensor)
            if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
                return adopted
            # The public ways either keep PyTorch's handle, or lose the rest of its storage.
            bridge = adopted._bridge
            return gangway.Tensor(
                bridge, bridge.convert(adopted._handle, "dense_host", None, False)
            )

        def lift(result: gangway.Tensor) -> torch.Tensor:
            tensor = gangway.convert(result, "torch")
            # PyTorch's own code tells aliases by their storage objects, not by their addresses.
            for base in tensors((args, kwargs)):
                if shares_memory(tensor, base):
                    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                    return tensor.set_(base.untyped_storage(), *layout)
            return tensor

        lowered_args, lowered_kwargs = tree_map_only(torch.Tensor, lower, (args, kwargs))
        try:
            results = gangway.execute(func.name(), *lowered_args, **lowered_kwargs)
        except BufferError:
            if func.name() != "aten::addbmm_":  # It broadcasts `self`, which only PyTorch can grow.
                raise
            gangway.execute(func.name(), *args, **kwargs)
            return args[0]
        results = tree_map_only(gangway.Tensor, lift, results)

        # An op may have given a written tensor another shape, or other memory.
        schema = func._schema
        given = dict(zip([each.name for each in schema.arguments], args, strict=False)) | kwargs
        for parameter in schema.arguments:
            if parameter.is_write:
                for tensor in filter(is_dense, tensors(given.get(parameter.name))):
                    tensor.set_(lift(lower(tensor)))
        return results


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


@pytest.fixture(scope="module", params=ENTRIES)
def entry(request: pytest.FixtureRequest) -> tuple[str, list[Case]]:
    with warnings.catch_warnings(action="ignore"):
        return request.param, list(cases_of(ENTRIES[request.param]))


@pytest.mark.filterwarnings("ignore", "error:.*cannot cross the bridge")
@pytest.mark.parametrize("on_buffers", [False, True], ids=["dispatch", "buffers"])
def test_entry_matches_pytorch(entry: tuple[str, list[Case]], on_buffers: bool) -> None:
    name, cases = entry
    assert all(case.expected.error for case in cases) == (name in CANNOT_RUN)
    gangway.reset_report()
    for case in cases:
        if on_buffers and name in NO_OUT_UNDER_A_MODE and "out" in case.arguments[1]:
            continue
        expected = case.expected
        arguments = duplicate(case.arguments, copy_in_gangway if on_buffers else copy_in_pytorch)
        scope = ExecuteOnBuffers() if on_buffers else gangway.torch.dispatch()
        actual = run(case.function, arguments, scope)
        try:
            if expected.error is not None:
                assert actual.error is not None, f"PyTorch raises {expected.error!r}"
                assert on_buffers or type(actual.error) is type(expected.error)
            elif actual.error is not None:
                raise actual.error
            else:
                assert_same(actual.result, expected.result, elements=name not in UNINITIALISED)
                assert_same(
                    actual.arguments, expected.arguments, elements=name not in UNINITIALISED
                )
                assert actual.aliasing() == expected.aliasing()
        except Exception as error:
            error.add_note(f"in {case.name} of {name}")
            raise

    if name not in CANNOT_RUN and not (on_buffers and name in OUTSIDE_ATEN):
        report = gangway.report().to_dict()
        assert report["native_ops"] + report["fallback_ops"] > 0 or name in CALL_NO_OP
        assert not any(op["bytes_copied"] for op in report["ops"])
