"""Reads a model and its external data, or says what is wrong with them."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _graphs(graph: Any) -> Iterator[Any]:
    """A graph or a function, and all the graphs in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _graphs(inner)


def _nodes(model: Any) -> Iterator[Any]:
    for top in (model.graph, *model.functions):
        for graph in _graphs(top):
            yield from graph.node


def _tensors(model: Any) -> Iterator[Any]:
    for graph in _graphs(model.graph):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in _nodes(model):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _read_data(tensor: Any, folder: Path) -> None:
    """ONNX's own loader refuses links, and a model hub's cache is made of those."""
    entries = {each.key: each.value for each in tensor.external_data}
    location = os.path.normpath(entries.get("location", ""))
    if Path(location).is_absolute() or Path(location).parts[:1] in ((), ("..",)):
        raise ValueError(
            f"the data of {tensor.name!r} is at {location}, outside the model's folder"
        )
    path = folder / location
    if not path.is_file():
        raise ValueError(
            f"the model's external data file {path} is missing. Keep that beside the model's file."
        )
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise ValueError(
            f"the model's external data file {path} is cut short: it has {size} bytes, and "
            f"{tensor.name!r} ends at {offset + length}. Copy it again."
        )
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def load(source: Any) -> Any:
    """With its external data. `source` is a path, bytes or a ModelProto, and is unchanged."""
    is_file = isinstance(source, str)
    model, name = source, source if is_file else "the model"
    if is_file or isinstance(source, bytes):
        try:
            model = onnx.ModelProto.FromString(Path(source).read_bytes() if is_file else source)
        except DecodeError:
            raise ValueError(
                f"{name} is corrupt, cut short, or no ONNX model: it does not parse"
            ) from None
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"a model is a ModelProto, its bytes or its file, not a {type(model).__name__}"
        )
    if not model.graph.output:
        raise ValueError(
            f"{name} is corrupt, empty, or no ONNX model: it has no graph with outputs"
        )
    if model is not source and not model.opset_import and model.ir_version >= 3:
        raise ValueError(f"{name} is corrupt or cut short: it names no opset")
    if model is source and any(map(_is_external, _tensors(model))):
        model = copy.deepcopy(model)
    for tensor in filter(_is_external, _tensors(model)):
        _read_data(tensor, Path(source).parent if is_file else Path())
    return model


def without_functions(model: Any) -> Any:
    """ONNX's inliner drops a function's defaults, and passes over one of another opset."""
    if not model.functions:
        return model
    model = copy.deepcopy(model)
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    for node in _nodes(model):
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given = {each.name for each in node.attribute}
            node.attribute.extend(e for e in function.attribute_proto if e.name not in given)
    try:
        typed = onnx.shape_inference.infer_shapes(model)  # Converting a function needs types.
        return onnx.inliner.inline_local_functions(typed, convert_version=True)
    except Exception as error:
        raise ValueError(f"the model's functions cannot be inlined: {error}") from None
