"""Makes a call with its tensors in each of the layouts that kernels forget."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable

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


def _laid_out(layout: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: layout(x) if x.layout == torch.strided and not x.is_quantized else x.clone()


def _on(device: str, x: Tensor) -> Tensor:
    """With all of its storage, so that it lies as it did."""
    if x.layout != torch.strided or x.is_quantized:
        return x
    whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device)
    return whole.new_empty(0, dtype=x.dtype).set_(
        whole.untyped_storage(), x.storage_offset(), x.shape, x.stride()
    )


def run_each(runtime: Runtime, calls: Iterable[Call], device: str | None) -> None:
    """On the host, and on `device` if there is one. The report has what came of them."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for call in calls:
            writes = call.op._schema.is_mutable
            layouts = (
                _compact,
                _transposed,
                _gapped,
                _padded_rows,
                _offset,
                *[_broadcast] * (not writes),
            )
            for layout in map(_laid_out, layouts):
                # What PyTorch refuses in this layout says nothing of a kernel.
                with contextlib.suppress(RuntimeError, IndexError, ValueError):
                    args, kwargs = tree_map_only(Tensor, layout, (call.args, call.kwargs))
                    call.op(*args, **kwargs)
                    args, kwargs = tree_map_only(Tensor, layout, (call.args, call.kwargs))
                    if device is not None:
                        moved = tree_map_only(
                            Tensor, functools.partial(_on, device), (args, kwargs)
                        )
                        call.op(*moved[0], **moved[1])
                    with dispatch(runtime):
                        call.op(*args, **kwargs)
