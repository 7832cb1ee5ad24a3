"""Finds the calls of some ops that the samples of PyTorch's op database lead to."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_OTHER_DTYPES = (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool)
# Enough to tell whether an entry leads to an op at all.
_FIRST_SAMPLES = 3
# From the entry that is named for the op, and from each other, in one dtype.
_MOST_OWN_CALLS, _MOST_OTHER_CALLS = 200, 6
_MOST_OTHER_ENTRIES = 12


@dataclass(frozen=True)
class Call:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Sees ops as `dispatch()` does, below autograd."""

    def __init__(self, ops: set[str]) -> None:
        super().__init__()
        self.calls: dict[str, list[Call]] = {}
        self._ops = ops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.name() not in self._ops:
            return op(*args, **kwargs)
        call = Call(op, *tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs)))
        result = op(*args, **kwargs)
        self.calls.setdefault(op.name(), []).append(call)
        return result


def _run(entry: Any, sample: Any) -> None:
    """In each way that leads to other ops. The database has samples that PyTorch refuses."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    with contextlib.suppress(Exception):
        result = entry.op(*args, **kwargs)
        if tracked := [x for x in tree_leaves(result) if getattr(x, "requires_grad", False)]:
            with contextlib.suppress(Exception):
                torch.autograd.backward(tracked, [torch.randn_like(x) for x in tracked])
        with torch.no_grad():
            if entry.supports_out:
                with contextlib.suppress(Exception):
                    entry.op(
                        *args, **kwargs, out=tree_map_only(torch.Tensor, torch.zeros_like, result)
                    )
            if entry.inplace_variant is not None and not sample.broadcasts_input:
                entry.inplace_variant(sample.input.detach().clone(), *args[1:], **kwargs)


def _record(entry: Any, dtype: Any, ops: set[str], most: int | None) -> dict[str, list[Call]]:
    if not entry.supports_dtype(dtype, "cpu"):
        return {}
    torch.manual_seed(0)
    recorder = _Recorder(ops)
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    with contextlib.suppress(Exception):
        samples = entry.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False)
        for sample in itertools.islice(samples, most):
            with recorder:
                _run(entry, sample)
    return recorder.calls


def _stem(name: str) -> str:
    """Equal for "aten::_softmax_backward_data" and "softmax"."""
    return name.strip("_").removeprefix("native_").partition("_backward")[0]


def _is_named_for(entry: Any, op: str) -> bool:
    return _stem(entry.name.rpartition(".")[2]) == _stem(
        op.removeprefix("aten::").partition(".")[0]
    )


def _spread(calls: list[Call], most: int) -> list[Call]:
    return calls[:: -(-len(calls) // most)]


def _entries_for(ops: set[str]) -> Iterator[tuple[Any, set[str]]]:
    """Each entry that is named for some of the ops, and a few more that lead to each."""
    others = dict.fromkeys(ops, _MOST_OTHER_ENTRIES)
    for entry in op_db:
        own = {op for op in ops if _is_named_for(entry, op)}
        wanted = {op for op in ops - own if others[op]}
        reached = set(_record(entry, torch.float32, wanted, _FIRST_SAMPLES)) if wanted else set()
        for op in reached:
            others[op] -= 1
        if own | reached:
            yield entry, own | reached


def calls_of(ops: list[str]) -> dict[str, list[Call]]:
    """Their tensors are copies from before each call."""
    found: dict[str, list[Call]] = {}
    with warnings.catch_warnings(action="ignore"):
        for entry, reached in _entries_for(set(ops)):
            for dtype in (torch.float32, *_OTHER_DTYPES):
                most = None if dtype == torch.float32 else _MOST_OTHER_CALLS
                for op, calls in _record(entry, dtype, reached, most).items():
                    limit = _MOST_OWN_CALLS if _is_named_for(entry, op) else _MOST_OTHER_CALLS
                    found.setdefault(op, []).extend(_spread(calls, limit))
    return found


def why_no_calls(op: str) -> str:
    if not op.startswith("aten::"):
        return "the database has only ATen's ops. Use `replay`, or `verify`"
    if torch._C._dispatch_has_kernel_for_dispatch_key(op, "CompositeImplicitAutograd"):
        return "PyTorch takes this op apart before `dispatch()` sees it. Port its parts"
    return "no sample on the host leads to this kernel. Use `replay`, or `verify`"
