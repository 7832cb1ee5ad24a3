"""Runs every float32 entry of PyTorch's op database through the bridge, against plain PyTorch."""

# mypy: allow-subclassing-any

import functools
import warnings
from typing import Any

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch_op_cases import (
    CANNOT_RUN,
    ENTRIES,
    UNINITIALISED,
    Case,
    assert_same,
    cases_of,
    copy_in_pytorch,
    duplicate,
    is_dense,
    run,
    shares_memory,
    tensors,
)

import gangway
import gangway.torch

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

# PyTorch leaves their out= unwritten under any TorchDispatchMode, with or without Gangway. The run
# on buffers uses such a mode, so only dispatch() checks that variant.
NO_OUT_UNDER_A_MODE = {"linalg.matrix_rank", "linalg.matrix_rank.hermitian"}

# Each is one op outside aten, written in Python, which the run on buffers leaves to PyTorch.
OUTSIDE_ATEN = {name for name in ENTRIES if "linear_cross_entropy.chunked" in name}


def copy_in_gangway(memory: torch.Tensor) -> torch.Tensor:
    return gangway.convert(gangway.convert(memory, "gangway", copy=True), "torch", copy=False)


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
