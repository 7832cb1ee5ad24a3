"""A call's arguments as the library takes them, and whether its writes will reach the caller."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gangway import _narrow, _numpy
from gangway._foreign import framework_of, is_tensor
from gangway._framework import Call, Framework, StandIn
from gangway._native import Handle
from gangway._tensor import Tensor

if TYPE_CHECKING:
    from gangway._runtime import Runtime


class Arguments:
    """Raises BufferError if the op writes an argument that crosses only as a copy."""

    def __init__(self, runtime: "Runtime", framework: Framework, call: Call) -> None:
        self._runtime = runtime
        self._framework = framework
        self._op = call.op
        # By the argument's position: why it cannot be written, and its arrays.
        self._refusals: dict[int, str] = {}
        self._arrays: dict[int, list[Handle]] = {}
        self.args = [self._lower(value, i) for i, value in enumerate(call.args)]
        named = enumerate(call.attrs.items(), len(self.args))
        self.attrs = {name: self._lower(value, i) for i, (name, value) in named}

        self._shapes: list[tuple[Handle, list[int]]] = []
        if self._refusals or self._arrays:
            for position in runtime._bridge.written(call.op, self.args, self.attrs):
                if position in self._refusals:
                    raise BufferError(f"{call.op} cannot write {self._refusals[position]}")
                self._shapes += [(each, each.shape()) for each in self._arrays.get(position, ())]

    def check_shapes(self) -> None:
        """Raises BufferError if the op has given an array another shape."""
        for handle, shape in self._shapes:
            if handle.shape() != shape:
                raise BufferError(
                    f"{self._op} changed the shape of an array from {tuple(shape)} to "
                    f"{tuple(handle.shape())}, and it cannot follow. Pass one of that shape, "
                    "or a PyTorch or Gangway tensor."
                )

    def _lower(self, value: Any, position: int) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._lower(item, position) for item in value]
        if type(value) is Tensor and not value._handle.is_opaque():
            return value._handle
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, StandIn):
            self._refuse_copy(position, value.reason)
            value = value.tensor
        if not is_tensor(value):
            return value
        if isinstance(value, np.ndarray) and (reason := _numpy.copy_reason(value)):
            self._refuse_copy(position, reason)
        runtime, name = self._runtime, self._framework.NAME
        tensor = runtime._import(value, itself=True)
        handle = tensor._handle
        if tensor._label or (handle.type() != name and _narrow.of_opaque(handle)):
            self._refusals[position] = (
                f"this {tensor.dtype} tensor, which {name} may get as a copy. "
                f'Write to convert(x, "{name}").'
            )
            native = runtime.convert(tensor, "torch" if name == "torch" else "tensorflow")
            return self._framework.adopt(runtime._bridge, native, itself=True)
        if not isinstance(value, Tensor) and not framework_of(value):
            self._arrays.setdefault(position, []).append(handle)
        return handle

    def _refuse_copy(self, position: int, reason: str) -> None:
        self._refusals[position] = (
            f"this array, which crosses only as a copy ({reason}). Write to a compact copy of the "
            "dtype that the op takes, and assign that back."
        )
