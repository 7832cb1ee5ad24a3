"""The extension module that links PyTorch. Import PyTorch first.

A handle is the address of an `at::Tensor`, as the plugin takes and gives it.
"""

from typing import Any

def objects() -> object:
    """A capsule for `Bridge.use_torch`."""

def wrap(handle: int, /) -> Any:
    """An alias of the tensor, with a shape of its own and no gradient."""

def carry(generator_stream_or_object: object, /) -> Any:
    """The opaque tensor in which the plugin takes it."""
