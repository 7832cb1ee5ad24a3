"""Runs PyTorch programs through the bridge. Importing it imports PyTorch."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gangway._runtime import DEFAULT, Runtime
from gangway._torch_link import aten as _aten

__all__ = ["dispatch"]

_thread = threading.local()


def _pass_over_higher_order_ops(key_name: str) -> None:
    """Python dispatches ops such as `cond`, and has no fallbacks. The ops in their bodies cross."""
    key = torch._C._parse_dispatch_key(key_name)
    assert key is not None
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)


_pass_over_higher_order_ops(_aten.dispatch_key())

# A forked child, such as a data loader's worker, has none of the runtime's threads.
os.register_at_fork(after_in_child=lambda: _aten.set_dispatch(None))


@contextmanager
def dispatch(runtime: Runtime | None = None) -> Iterator[None]:
    """Sends every ATen op of this thread through `runtime`, or the default one.

    Tensors stay `torch.Tensor`s, and each op has run when it returns. An op goes to its native
    kernel if it has one, and else on to PyTorch's own.
    """
    runtime = runtime or DEFAULT
    if __name__ not in runtime._front_ends:
        runtime._plugin("torch")
        runtime._front_ends[__name__] = runtime._bridge.torch_dispatch()
    outer = getattr(_thread, "runtime", None)
    _enter(runtime)
    try:
        yield
    finally:
        _enter(outer)


def _enter(runtime: Runtime | None) -> None:
    _aten.set_dispatch(runtime and runtime._front_ends[__name__])
    _thread.runtime = runtime
