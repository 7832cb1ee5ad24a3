"""Runs PyTorch programs through the bridge. Importing it imports PyTorch."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gangway import _native
from gangway._runtime import DEFAULT, Runtime

__all__ = ["dispatch"]

_thread = threading.local()

# A forked child, such as a data loader's worker, has none of the runtime's threads.
os.register_at_fork(after_in_child=lambda: _native.set_dispatch(None))


@contextmanager
def dispatch(runtime: Runtime | None = None) -> Iterator[None]:
    """Sends every ATen op of this thread through `runtime`, or the default one.

    Tensors stay `torch.Tensor`s, and each op has run when it returns. An op goes to its native
    kernel if it has one, and else on to PyTorch's own. That includes a backward pass.
    """
    runtime = runtime or DEFAULT
    if __name__ not in runtime._front_ends:
        runtime._plugin("torch")
        runtime._front_ends[__name__] = runtime._bridge.torch_dispatch()
        _pass_over_higher_order_ops(runtime._front_ends[__name__].key)
    outer = getattr(_thread, "runtime", None)
    _enter(runtime)
    try:
        yield
    finally:
        _enter(outer)


def _enter(runtime: Runtime | None) -> None:
    _native.set_dispatch(runtime._front_ends[__name__] if runtime else None)
    _thread.runtime = runtime


@functools.cache
def _pass_over_higher_order_ops(key_name: str) -> None:
    """Python dispatches ops such as `cond`, and has no fallbacks. The ops in their bodies cross."""
    key = torch._C._parse_dispatch_key(key_name)
    assert key is not None
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)
