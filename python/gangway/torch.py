"""Runs PyTorch programs through the bridge. Importing it imports PyTorch."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gangway import _native
from gangway._runtime import DEFAULT, Runtime
from gangway._torch_device import DeviceModule

__all__ = ["dispatch", "register_device"]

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


def register_device(name: str, runtime: Runtime | None = None, *, kind: str | None = None) -> None:
    """Makes a kind of device that `runtime` has loaded PyTorch's device `name`, for good.

    Its ops go to their native kernels, and else to PyTorch's own on the host. `kind` may be left
    out if it is `name`, or if the runtime has only one. A process has room for one such device.
    """
    runtime = runtime or DEFAULT
    if hasattr(torch, name) and torch._C._get_privateuse1_backend_name() != name:
        raise ValueError(f"cannot register the PyTorch device {name}: torch.{name} exists")
    runtime._plugin("torch")
    runtime._bridge.register_torch_device(name, kind or "")
    module = DeviceModule(name)
    module.runtime = runtime  # type: ignore[attr-defined]  # which has to live on
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.empty(0, device=name)  # This has PyTorch call `_lazy_init`.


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
