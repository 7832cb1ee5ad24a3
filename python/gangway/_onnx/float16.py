"""ONNX Runtime computes float16 in float32, and does not round between one such node and the next.

A chain like the parts of LogSoftmax depends on that, so the backend does the same.
"""

import functools
from dataclasses import dataclass
from typing import Any

import onnx

from gangway._runtime import Runtime
from gangway._tensor import Tensor

FLOAT16, _FLOAT32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


@dataclass(frozen=True, slots=True)
class Unrounded:
    """A float16 value of the model's, in float32."""

    tensor: Tensor


def is_in(graph: Any) -> bool:
    types = [each.type.tensor_type.elem_type for each in graph.input]
    types += [each.data_type for each in graph.initializer]
    types += [each.i for node in graph.node for each in node.attribute if each.name == "to"]
    return FLOAT16 in types


@dataclass(frozen=True)
class Widening:
    """Which of an op's inputs and outputs change type with it. The last stands for the rest."""

    inputs: list[bool]
    outputs: list[bool]
    only_moves: bool  # It then starts no chain.


def at(flags: list[bool], index: int) -> bool:
    return flags[min(index, len(flags) - 1)]


@functools.cache
def widening_of(op_type: str, domain: str) -> Widening | None:
    """None unless the op does in float32 what it does in float16."""
    if not onnx.defs.has(op_type, domain):
        return None
    schema = onnx.defs.get_schema(op_type, domain=domain)
    both = {"tensor(float)", "tensor(float16)"}
    first = next((each for each in schema.inputs if both <= each.types), None)
    if first is None or not first.is_homogeneous or op_type in ("BitCast", "SequenceMap"):
        return None
    inputs, outputs = (
        [each.type_str == first.type_str for each in side]
        for side in (schema.inputs, schema.outputs)
    )
    others = (each for each, same in zip(schema.outputs, outputs, strict=True) if not same)
    if op_type != "Cast" and any("float16" in kind for each in others for kind in each.types):
        return None
    return Widening(inputs, outputs, "tensor(string)" in first.types)


def is_half(value: Any) -> bool:
    return type(value) is Unrounded or (isinstance(value, Tensor) and value.dtype == "float16")


def widened(runtime: Runtime, value: Any) -> Any:
    if type(value) is Unrounded:
        return value.tensor
    return runtime.execute("onnx.Cast", value, to=_FLOAT32) if is_half(value) else value


def rounded(runtime: Runtime, value: Any) -> Any:
    is_wide = type(value) is Unrounded
    return runtime.execute("onnx.Cast", value.tensor, to=FLOAT16) if is_wide else value
