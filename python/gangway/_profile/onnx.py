"""Runs an ONNX model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime

from gangway._numpy import Array
from gangway._onnx import files, values
from gangway._profile.job import Job, Outputs
from gangway.onnx import Backend


def run(job: Job) -> Outputs:
    model = files.load(str(job.path))
    prepared = Backend.prepare(model, runtime=job.runtime)
    weights = {each.name for each in model.graph.initializer}
    declared = [each for each in model.graph.input if each.name not in weights]
    names = [each.name for each in declared]
    generator = np.random.default_rng(0)
    arrays = job.inputs.matched_to(names) or [_generate(job, each, generator) for each in declared]
    inputs = dict(zip(names, arrays, strict=True))

    job.progress.stage("running it in ONNX Runtime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # It would refuse external data behind a link, and takes no model above 2 GB but from a file.
    is_large = sum(len(each.raw_data) for each in model.graph.initializer) > 1.9e9
    try:
        source = str(job.path) if is_large else model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot load {job.path}: {error}") from None
    try:
        expected = session.run(None, inputs)
    except Exception as error:
        raise job.cannot_run("ONNX Runtime", error) from None
    job.progress.stage("running it through Gangway")
    return [*_arrays(prepared.run(inputs))], [*_arrays(expected)]


def _generate(job: Job, declared: Any, generator: np.random.Generator) -> Array:
    tensor = declared.type.tensor_type
    if not tensor.HasField("shape"):
        raise ValueError(
            f"{job.path} does not give the shape of its input {declared.name}. Give your own "
            "inputs in a .npz file."
        )
    dtype = values.dtype_of(tensor.elem_type)
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    shape = [size or (32 if index else 1) for index, size in enumerate(sizes)]
    if None in sizes:
        job.progress.note(f"The model leaves sizes open. Picked: {declared.name} {dtype}{shape}")
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape), dtype)
    return np.full(shape, "a" if dtype.hasobject else int("mask" in declared.name), dtype)


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, dict):
        value = [np.array([*value]), np.array([*value.values()], np.float32)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
    elif value is not None:
        yield value
