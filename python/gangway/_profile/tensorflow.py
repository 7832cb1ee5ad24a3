"""Runs a SavedModel or a Keras model."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gangway._numpy import Array
from gangway._profile.files import Kind
from gangway._profile.job import Job, Outputs, first_line
from gangway._runtime import Runtime
from gangway.tensorflow import function

# For the first unknown dimension of an input and for the others, in the order in which they are
# tried. Convolutions and pooling need some room, and reshaping may need it to divide.
_SIZES = ((1, 32), (1, 224), (32, 32), (1, 8), (2, 2), (1, 1), (12, 12))


@dataclass(frozen=True)
class _Model:
    specs: dict[str, Any]  # of its tensors, in order
    call: Callable[..., Any]  # takes those
    owner: object = None  # of its variables


def run(job: Job) -> Outputs:
    tf.get_logger().setLevel("ERROR")
    converter = Runtime()  # Its conversions are no part of the model's report.
    load = _load_saved_model if job.kind == Kind.SAVED_MODEL else _load_keras
    plain = load(job)
    given = job.inputs.matched_to(list(plain.specs))
    job.progress.stage("running it in TensorFlow")
    arrays = given or _generate(job, plain)
    arguments = [converter.convert(array, "tensorflow") for array in arrays]
    for (name, spec), tensor in zip(plain.specs.items(), arguments, strict=True):
        if not spec.is_compatible_with(tensor):
            raise ValueError(f"input {name} is {_describe(tensor)}, not {_describe(spec)}")
    # A model may update its variables, so each run that counts has a model of its own.
    fresh, bridged = plain if given else load(job), load(job)
    try:
        expected = fresh.call(*arguments)
    except (tf.errors.OpError, ValueError) as error:
        raise job.cannot_run("TensorFlow", error) from None
    job.progress.stage("running it through Gangway")
    # A warm-up, since making an op's kernel takes TensorFlow longer than running it.
    function(plain.call, runtime=converter)(*arguments)
    actual = function(bridged.call, runtime=job.runtime)(*arguments)
    return _arrays(actual), _arrays(expected)


def _load_saved_model(job: Job) -> _Model:
    path = job.path
    try:
        model = tf.saved_model.load(str(path))
    except Exception as error:
        raise job.cannot_load("TensorFlow", error) from None
    names = list(model.signatures)
    if "serving_default" not in names and len(names) != 1:
        raise ValueError(
            f"{path} needs a signature named serving_default, or just one, but has {names}. "
            "Save it with tf.saved_model.save(model, path, signatures=...)."
        )
    signature = model.signatures[names[0] if len(names) == 1 else "serving_default"]
    specs = dict(sorted(signature.structured_input_signature[1].items()))
    return _Model(
        specs, lambda *tensors: signature(**dict(zip(specs, tensors, strict=True))), model
    )


def _load_keras(job: Job) -> _Model:
    import keras

    own = {name: each for m in job.modules for name, each in vars(m).items() if callable(each)}
    # Keras goes by the name.
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "model.h5" if job.kind == Kind.KERAS_HDF5 else "model.keras")
        link.symlink_to(job.path.resolve())
        try:
            path = job.path if job.path.is_dir() else link
            model = keras.saving.load_model(path, own, compile=False, safe_mode=False)
        except Exception as error:
            raise _keras_error(job, error) from None

    specs, structure = _keras_inputs(job, model)

    def call(*tensors: Any) -> Any:
        return model(keras.tree.pack_sequence_as(structure, list(tensors)), training=False)

    return _Model(specs, call)


def _keras_error(job: Job, error: BaseException) -> ValueError:
    if "No model config found" in str(error):
        return ValueError(
            f"{job.path} has a model's weights, and not its layers. Make the model, and save it:\n"
            f'  model.load_weights({str(job.path)!r}); model.save("model.keras")'
        )
    while error.__context__ is not None and "could not be deserialized" in str(error):
        error = error.__context__
    return job.cannot_load("Keras", error)


def _keras_inputs(job: Job, model: Any) -> tuple[dict[str, Any], Any]:
    """Their specs, and how the model wants them nested."""
    if inputs := getattr(model, "inputs", None):
        structure = getattr(model, "_inputs_struct", inputs)
        specs = {each.name: tf.TensorSpec(each.shape, each.dtype) for each in inputs}
        return specs, inputs[0] if structure is inputs and len(inputs) == 1 else structure
    # A subclass has at most the shapes that it was built for.
    if job.inputs:
        names = job.inputs.names or [f"input {index}" for index in range(len(job.inputs.arrays))]
        given = (tf.TensorSpec(None, array.dtype) for array in job.inputs.arrays)
        structure = dict.fromkeys(names, 0) if job.inputs.names else names
        return dict(zip(names, given, strict=True)), 0 if len(names) == 1 else structure
    shape = (model.get_build_config() or {}).get("input_shape")
    if not shape or not all(size is None or isinstance(size, int) for size in shape):
        raise ValueError(f"{job.path} does not say what its inputs are. Give them in a .npz file.")
    return {"input": tf.TensorSpec(shape, model.input_dtype)}, 0


def _generate(job: Job, model: _Model) -> list[Array]:
    """Inputs of sizes that the model can run on."""
    for name, spec in model.specs.items():
        if spec.shape.rank is None:
            raise ValueError(f"input {name} has an unknown rank. Give the inputs in a .npz file.")
    tried: list[list[tuple[int, ...]]] = []
    errors = []
    for first, other in _SIZES:
        shapes = [
            tuple(
                size if size is not None else other if dim else first
                for dim, size in enumerate(spec.shape)
            )
            for spec in model.specs.values()
        ]
        if shapes in tried:
            continue
        tried.append(shapes)
        generator = np.random.default_rng(0)
        arrays = [
            _values(s.dtype, shape, generator)
            for s, shape in zip(model.specs.values(), shapes, strict=True)
        ]
        invented = [
            f"{name} {spec.dtype.name}{list(shape)}"
            for (name, spec), shape in zip(model.specs.items(), shapes, strict=True)
            if not spec.shape.is_fully_defined()
        ]
        if not invented:
            return arrays
        try:
            outputs = _arrays(model.call(*map(tf.constant, arrays)))
        except (tf.errors.OpError, ValueError) as error:
            errors.append(f"{', '.join(invented)}: {_cause(error)}")
            continue
        if all(each.size for each in outputs) or (first, other) == _SIZES[-1]:
            job.progress.note(f"The model leaves sizes open. Picked: {', '.join(invented)}")
            return arrays
        errors.append(f"{', '.join(invented)}: an output is empty")
    raise ValueError(
        f"{job.path} leaves sizes open, and runs on none that Gangway picked. Give the inputs in a "
        ".npz file. It tried:\n  " + "\n  ".join(errors)
    )


def _cause(error: Exception) -> str:
    """TensorFlow puts a graph's traceback first, and the node last."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line[0].isspace()]
    return re.sub(r"{{.*?}} *", "", lines[-1])[:200] if lines else first_line(error)


def _values(dtype: Any, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    if dtype == tf.string:
        return np.full(shape, b"0")
    # Integers are often indices, and zero is the likeliest to be valid.
    is_real = dtype.is_floating or dtype.is_complex
    values = generator.standard_normal(shape) if is_real else np.zeros(shape)
    return values.astype(dtype.as_numpy_dtype)


def _describe(tensor: Any) -> str:
    return f"{tensor.dtype.name}{tensor.shape}"


def _arrays(outputs: Any) -> list[Array]:
    return [np.asarray(each) for each in tf.nest.flatten(outputs, expand_composites=True)]
