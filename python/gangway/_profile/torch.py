"""Runs an exported PyTorch program or a TorchScript file."""

import contextlib
import copy
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, TensorArgument
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_unflatten

from gangway._numpy import Array
from gangway._profile.files import Kind
from gangway._profile.job import Job, Outputs
from gangway._runtime import Runtime
from gangway.torch import dispatch

# Two of the model, since it may write its buffers, and their positional and named arguments.
_Loaded = tuple[Callable[..., Any], Callable[..., Any], Any]


def run(job: Job) -> Outputs:
    converter = Runtime()  # Its conversions are no part of the program's report.
    load = _load_script if job.kind == Kind.TORCHSCRIPT else _load_program
    with warnings.catch_warnings(action="ignore"):  # They are about PyTorch's own code.
        plain, bridged, arguments = load(job, converter)
    plain_arguments = copy.deepcopy(arguments)
    # TorchScript would otherwise fuse ops into code of its own.
    with torch.no_grad(), torch.jit.optimized_execution(False):
        job.progress.stage("running it in PyTorch")
        torch.manual_seed(0)
        try:
            expected = plain(*plain_arguments[0], **plain_arguments[1])
        except Exception as error:
            raise job.cannot_run("PyTorch", error) from None
        job.progress.stage("running it through Gangway")
        torch.manual_seed(0)
        with dispatch(job.runtime):
            actual = bridged(*arguments[0], **arguments[1])
    return _arrays(actual, converter), _arrays(expected, converter)


def _load_script(job: Job, converter: Runtime) -> _Loaded:
    from torch.jit._serialization import load  # Later versions have no public name for it.

    place = None if torch.cuda.is_available() else "cpu"
    try:
        plain, bridged = (load(str(job.path), place).eval() for _ in range(2))
        parameters = plain.forward.schema.arguments[1:]
    except Exception as error:
        raise job.cannot_load("PyTorch", error) from None
    device = next((each.device for each in plain.parameters()), "cpu")
    if job.inputs:
        required = sum(not each.has_default_value() for each in parameters)
        names = [each.name for each in parameters[: max(required, len(job.inputs.arrays))]]
        arrays = job.inputs.matched_to(names)
        tensors = [converter.convert(each, "torch", copy=True).to(device) for each in arrays]
        return plain, bridged, (tensors, {})
    # A trace has the shapes and dtypes of its example.
    restored = load(str(job.path), place, _restore_shapes=True)
    kinds = [each.type() for each in restored.graph.inputs()][1:]
    if not all(kind.kind() == "TensorType" and kind.sizes() is not None for kind in kinds):
        fields = ", ".join(f"{p.name}=..." for p in parameters if not p.has_default_value())
        raise ValueError(
            f"{job.path} is TorchScript, which does not say what its inputs are. Save some, and "
            f'give that file after it:\n  numpy.savez("inputs.npz", {fields})'
        )
    generator = torch.Generator().manual_seed(0)
    tensors = [_generate(kind.sizes(), kind.dtype(), generator).to(device) for kind in kinds]
    return plain, bridged, (tensors, {})


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[BaseException]]:
    """torch.export.load logs why it has failed, tries an older format, and raises that failure."""
    errors: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        arguments = record.args if isinstance(record.args, tuple) else ()
        errors.extend(e for e in (*(record.exc_info or ()), *arguments) if isinstance(e, Exception))
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep)
    try:
        yield errors
    finally:
        logger.removeFilter(keep)


def _read_program(job: Job) -> Any:
    # Given a path, it would go by the name.
    with _logged_errors() as errors, job.path.open("rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            cause = errors[0] if errors else error
    missing = re.search(r"Deserializing ([\w.]+)\.(\w+) ", str(cause))
    if missing is None:
        raise job.cannot_load("PyTorch", cause)
    module, name = missing.groups()
    if module not in sys.modules:
        raise ValueError(
            f"{job.path} takes or returns a {module}.{name}, and that class has not been imported. "
            f"Run this again with --import {module}."
        )
    # Its module registers it later, or never. Only the tensors in it matter here.
    kind = type(name, (tuple,), {})
    register_pytree_node(
        kind,
        lambda items: (list(items), None),
        lambda items, _: kind(items),
        serialized_type_name=f"{module}.{name}",
    )
    return _read_program(job)


def _load_program(job: Job, converter: Runtime) -> _Loaded:
    program = _read_program(job)
    arguments = tree_unflatten(_arguments(job, program, converter), program.call_spec.in_spec)
    return program.module(), copy.deepcopy(program.module()), arguments


def _arguments(job: Job, program: Any, converter: Runtime) -> list[Any]:
    """The leaves of the program's arguments."""
    specs = program.graph_signature.input_specs
    parameters = [each.arg for each in specs if each.kind == InputKind.USER_INPUT]
    names = [each.name for each in parameters if isinstance(each, TensorArgument)]
    given = dict(zip(names, job.inputs.matched_to(names), strict=False))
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
        if any(isinstance(size, torch.SymInt) for size in value.shape):
            picked = f"{parameter.name} {str(value.dtype).removeprefix('torch.')}{list(shape)}"
            job.progress.note(f"The model leaves sizes open. Picked, as it was exported: {picked}")
        if example is not None:  # Only it says which values are valid.
            return example.detach()
        return _generate(shape, value.dtype, generator).to(value.device)

    return [argument(index, parameter) for index, parameter in enumerate(parameters)]


def _generate(shape: Any, dtype: Any, generator: Any) -> Any:
    is_real = dtype.is_floating_point or dtype.is_complex
    return (torch.randn(shape, generator=generator) if is_real else torch.zeros(shape)).to(dtype)


def _size(size: Any) -> Any:
    """A dynamic size as it was traced."""
    return size.node.hint or 2 if isinstance(size, torch.SymInt) else size


def _arrays(outputs: Any, converter: Runtime) -> list[Array]:
    return [
        converter.convert(each.detach().to_dense(), "numpy")
        if torch.is_tensor(each)
        else np.array(each)
        for each in tree_leaves(outputs)
        if each is not None
    ]
