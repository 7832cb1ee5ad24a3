"""Makes a call with its tensors in each of the layouts that kernels forget."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gangway._check_kernels.database import Call
from gangway._runtime import Runtime
from gangway.torch import dispatch


def _filler(like: Tensor, *shape: int) -> Tensor:
    """What lies between the elements shows in a result."""
    return like.new_full(shape, torch.nan if like.is_floating_point() else 1)


def _compact(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _transposed(x: Tensor) -> Tensor:
    reverse = tuple(reversed(range(x.dim())))
    return _compact(x.permute(reverse)).permute(reverse)


def _gapped(x: Tensor) -> Tensor:
    return _filler(x, *x.shape, 2)[..., 1].copy_(x)


def _padded_rows(x: Tensor) -> Tensor:
    if x.dim() == 0:
        return _gapped(x)
    return _filler(x, *x.shape[:-1], x.shape[-1] + 3)[..., : x.shape[-1]].copy_(x)


def _offset(x: Tensor) -> Tensor:
    return _filler(x, x.numel() + 1)[1:].view(x.shape).copy_(x)


def _broadcast(x: Tensor) -> Tensor:
    """Integers keep their values, which may be indices or lengths."""
    return _compact(x[:1]).expand(x.shape) if x.dim() and x.is_floating_point() else _compact(x)


# A write into a broadcast has no meaning, so that layout is only for ops that write nothing.
_WRITABLE = (_compact, _transposed, _gapped, _padded_rows, _offset)


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_quantized


def _on(device: str, x: Tensor) -> Tensor:
    """With all of its storage, so that it lies as it did."""
    if not _is_dense(x):
        return x
    whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device)
    return whole.new_empty(0, dtype=x.dtype).set_(
        whole.untyped_storage(), x.storage_offset(), x.shape, x.stride()
    )


def _arguments(call: Call, layout: Callable[[Tensor], Tensor]) -> Any:
    """Fresh positional and named ones."""
    return tree_map_only(
        Tensor, lambda x: layout(x) if _is_dense(x) else x.clone(), (call.args, call.kwargs)
    )


def run_each(runtime: Runtime, calls: Iterable[Call], device: str | None) -> None:
    """On the host, and on `device` if there is one. The report has what came of them."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for call in calls:
            for layout in _WRITABLE if call.op._schema.is_mutable else (*_WRITABLE, _broadcast):
                # What PyTorch refuses in this layout says nothing of a kernel.
                with contextlib.suppress(RuntimeError, IndexError, ValueError):
                    args, kwargs = _arguments(call, layout)
                    call.op(*args, **kwargs)
                    args, kwargs = _arguments(call, layout)
                    if device is not None:
                        moved = tree_map_only(Tensor, lambda x: _on(device, x), (args, kwargs))
                        call.op(*moved[0], **moved[1])
                    with dispatch(runtime):
                        call.op(*args, **kwargs)
