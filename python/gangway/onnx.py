"""ONNX's backend interface. A model is issued node by node, so kernels and the report apply."""

# mypy: allow-subclassing-any

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from gangway._onnx import files, graph, values
from gangway._runtime import DEFAULT, Runtime

__all__ = ["Backend", "BackendRep"]


class BackendRep(base.BackendRep):
    """A model that is ready to run, on any number of threads. Only `Backend.prepare` makes one."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self._runtime = runtime
        self._program = graph.Program(model, runtime)
        self._inputs = {each.name: each.type for each in model.graph.input}
        self._required = [name for name in self._inputs if name not in self._program.constants]
        self._outputs = [(each.name, each.type) for each in model.graph.output]
        self._tuple = base.namedtupledict("Outputs", [name for name, _ in self._outputs])

    def run(self, inputs: Any = (), **_: Any) -> tuple[Any, ...]:
        """`inputs` are any framework's tensors, in order or by name.

        The outputs are arrays, by position or by name. A sequence is a list, a map is a dict, and
        an empty optional is None.
        """
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [*self._inputs] if len(given) == len(self._inputs) else self._required
            if len(given) != len(names):
                raise ValueError(f"the model takes {len(names)} inputs {names}, not {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        if unknown := [name for name in inputs if name not in self._inputs]:
            raise ValueError(f"the model has no input {unknown[0]!r}. It takes {self._required}.")
        fed = {}
        for name, declared in self._inputs.items():
            if name in inputs or name in self._required:
                fed[name] = values.take(self._runtime, name, declared, inputs.get(name))
        known = self._program.run(fed)
        outputs = (
            values.give(self._runtime, declared, known[name], copy=name not in self._program.made)
            for name, declared in self._outputs
        )
        return self._tuple(*outputs)  # type: ignore[no-any-return]


class Backend(base.Backend):
    """Runs on the host, with ONNX Runtime's CPU kernels for the ops that have no native one."""

    @classmethod
    def prepare(
        cls,
        model: Any,
        device: str = "CPU",
        *,
        runtime: Runtime | None = None,
        **_: Any,
    ) -> BackendRep:
        """`model` is a ModelProto, its bytes, or its file. Raises ValueError if it cannot run."""
        if not cls.supports_device(device):
            raise ValueError(f"Gangway runs ONNX's ops only on the CPU, not on {device}")
        loaded = files.load(os.fspath(model) if isinstance(model, os.PathLike) else model)
        runtime = runtime or DEFAULT
        runtime._plugin("onnx")
        if opset := graph.opsets_of(loaded).get(""):
            _check_opset(opset)
        return BackendRep(files.without_functions(loaded), runtime)

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except ValueError:
            return False
        return True

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> Any:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: Any,
        inputs: Sequence[Any] | Mapping[str, Any],
        device: str = "CPU",
        outputs_info: Any = None,
        *,
        opset_version: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """At `opset_version`, or else the newest."""
        given, wanted = ([name for name in names if name] for names in (node.input, node.output))
        if not isinstance(inputs, Mapping) and len(inputs) == len(given):
            inputs = dict(zip(given, inputs, strict=True))
        untyped = (
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names)]
            for names in (given, wanted)
        )
        model = onnx.ModelProto(graph=onnx.helper.make_graph([node], "node", *untyped))
        if opset_version is not None:
            model.opset_import.add(domain=node.domain, version=opset_version)
        return cls.run_model(model, inputs, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper().partition(":")[0] == "CPU"


@functools.cache
def _check_opset(opset: int) -> None:
    """In a runtime of its own, so that the user's report does not show it."""
    try:
        Runtime().execute("onnx.Identity", values.ONE, opset=opset)
    except ValueError as error:
        raise ValueError(
            f"the model's opset is not supported: {str(error).partition(': ')[2]}"
        ) from None
