"""Runs a SavedModel for `python -m gangway profile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gangway._numpy import Array
from gangway._runtime import Runtime
from gangway.tensorflow import function


def run(path: Path, inputs: Sequence[Array], runtime: Runtime) -> tuple[list[Array], list[Array]]:
    """Returns the model's outputs through `runtime`, and in TensorFlow alone.

    `inputs` has an array for each input, in order of name, or is empty to have them made up.
    """
    # A model may update its variables, so each run has a model of its own.
    (_plain_model, plain), (_bridged_model, bridged) = _load(path), _load(path)
    specs = dict(sorted(plain.structured_input_signature[1].items()))
    if inputs and len(inputs) != len(specs):
        raise ValueError(
            f"the model takes {len(specs)} tensors ({', '.join(specs)}), "
            f"but was given {len(inputs)}"
        )
    generator = np.random.default_rng(0)
    arrays = inputs or [_generate(spec, generator) for spec in specs.values()]
    converter = Runtime()  # Its conversions are no part of the model's report.
    arguments = {}
    for (name, spec), array in zip(specs.items(), arrays, strict=True):
        arguments[name] = tensor = converter.convert(array, "tensorflow")
        if not spec.is_compatible_with(tensor):
            raise ValueError(
                f"input {name} is {tensor.dtype.name}{tensor.shape}, "
                f"not {spec.dtype.name}{spec.shape}"
            )
    try:
        expected = plain(**arguments)
    except tf.errors.OpError as error:
        raise ValueError(f"TensorFlow cannot run {path} on these inputs: {error}") from None
    # A warm-up, since making an op's kernel takes TensorFlow longer than running it.
    function(plain, runtime=converter)(**arguments)
    actual = function(bridged, runtime=runtime)(**arguments)
    return _arrays(actual), _arrays(expected)


def _load(path: Path) -> tuple[Any, Any]:
    """The model, which owns the variables, and its signature."""
    try:
        model = tf.saved_model.load(str(path))
    except Exception as error:
        raise ValueError(f"{path} is not a SavedModel that TensorFlow can load: {error}") from None
    names = list(model.signatures)
    if "serving_default" not in names and len(names) != 1:
        raise ValueError(
            f"{path} needs a signature named serving_default, or just one, but has {names}. "
            "Save it with tf.saved_model.save(model, path, signatures=...)."
        )
    return model, model.signatures[names[0] if len(names) == 1 else "serving_default"]


def _generate(spec: Any, generator: np.random.Generator) -> Array:
    if spec.shape.rank is None:
        raise ValueError(f"input {spec.name} has an unknown rank. Give the inputs as .npy files.")
    shape = [1 if size is None else size for size in spec.shape]
    if spec.dtype == tf.string:
        return np.full(shape, b"0")
    # Integers are often indices, and zero is the likeliest to be valid.
    is_real = spec.dtype.is_floating or spec.dtype.is_complex
    values = generator.standard_normal(shape) if is_real else np.zeros(shape)
    return values.astype(spec.dtype.as_numpy_dtype)


def _arrays(outputs: Any) -> list[Array]:
    return [np.asarray(each) for each in tf.nest.flatten(outputs, expand_composites=True)]
