"""Runs an exported PyTorch program (.pt2) for `python -m gangway profile`."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, TensorArgument
from torch.utils._pytree import tree_leaves, tree_unflatten

from gangway._numpy import Array
from gangway._runtime import Runtime
from gangway.torch import dispatch


def run(path: Path, inputs: Sequence[Array], runtime: Runtime) -> tuple[list[Array], list[Array]]:
    """Returns the program's outputs through `runtime`, and in PyTorch alone.

    `inputs` has an array for each tensor that the program takes, or is empty to have them made up.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about PyTorch's own code.
            program = torch.export.load(path)
            # A program may write its buffers or its inputs, so each run gets its own.
            plain, bridged = program.module(), copy.deepcopy(program.module())
    except Exception as error:
        raise ValueError(f"{path} is not a program that torch.export.save wrote: {error}") from None
    converter = Runtime()  # Its conversions are no part of the program's report.
    arguments = tree_unflatten(_arguments(program, inputs, converter), program.call_spec.in_spec)
    plain_arguments = copy.deepcopy(arguments)
    with torch.no_grad():
        torch.manual_seed(0)
        try:
            expected = plain(*plain_arguments[0], **plain_arguments[1])
        except Exception as error:
            raise ValueError(f"PyTorch cannot run {path} on these inputs: {error}") from None
        torch.manual_seed(0)
        with dispatch(runtime):
            actual = bridged(*arguments[0], **arguments[1])
    return _arrays(actual, converter), _arrays(expected, converter)


def _arguments(program: Any, inputs: Sequence[Array], converter: Runtime) -> list[Any]:
    """The leaves of the program's arguments."""
    specs = program.graph_signature.input_specs
    parameters = [each.arg for each in specs if each.kind == InputKind.USER_INPUT]
    names = [each.name for each in parameters if isinstance(each, TensorArgument)]
    if inputs and len(inputs) != len(names):
        raise ValueError(
            f"the program takes {len(names)} tensors ({', '.join(names)}), "
            f"but was given {len(inputs)}"
        )
    given = dict(zip(names, inputs, strict=False))
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    examples = tree_leaves(program.example_inputs) if program.example_inputs else []
    generator = torch.Generator().manual_seed(0)

    def argument(index: int, parameter: Any) -> Any:
        value: Any = traced.get(parameter.name)
        example = examples[index] if len(examples) == len(parameters) else None
        if not isinstance(parameter, TensorArgument):
            return getattr(parameter, "value", _size(value) if example is None else example)
        if parameter.name in given:
            tensor = converter.convert(given[parameter.name], "torch", copy=True)
            if tensor.dtype != value.dtype:
                raise ValueError(f"input {parameter.name} is {tensor.dtype}, not {value.dtype}")
            return tensor.to(value.device)
        shape = [_size(size) for size in value.shape] if example is None else example.shape
        if value.is_floating_point() or value.is_complex():
            return torch.randn(shape, generator=generator).to(value.device, value.dtype)
        # Integers are often indices, and only the example says which are valid.
        return (
            torch.zeros(shape, dtype=value.dtype).to(value.device) if example is None else example
        )

    return [argument(index, parameter) for index, parameter in enumerate(parameters)]


def _size(size: Any) -> Any:
    """A dynamic size as it was traced."""
    return size.node.hint or 2 if isinstance(size, torch.SymInt) else size


def _arrays(outputs: Any, converter: Runtime) -> list[Array]:
    leaves = [torch.as_tensor(each) for each in tree_leaves(outputs) if each is not None]
    return [converter.convert(each.detach().to_dense(), "numpy") for each in leaves]
