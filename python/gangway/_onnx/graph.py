"""A graph as a list of calls."""

import copy
import graphlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from gangway._frameworks.protocol import Call
from gangway._onnx import files, float16, values
from gangway._runtime import Runtime

_MOST_INLINE_BYTES = 1024
_GIVE_A_LIST = {"onnx.If", "onnx.Loop", "onnx.Scan", "onnx.SequenceMap", "onnx.Split"}
# Before opset 13 these flatten their input at `axis`, which changes nothing if that is the last.
_FLATTENED = {"onnx.Hardmax", "onnx.LogSoftmax", "onnx.Softmax"}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(model: Any) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in model.opset_import}


def _outer_names(node: Any) -> list[str]:
    """What its graphs use, and do not define."""
    names: dict[str, None] = {}
    for graph in files.subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)} | {""}
        own |= {each.values.name for each in graph.sparse_initializer}
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in (*inner.input, *_outer_names(inner))]
        used += [each.name for each in graph.output]
        names |= dict.fromkeys(name for name in used if name not in own)
    return [*names]


def _rename(graph: Any, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in files.subgraphs(node):
            _rename(inner, names)


def _hoist_weights(node: Any, tensors: dict[str, Any]) -> None:
    """Moves its graphs' large weights to `tensors`, or every call would pass them as bytes."""
    for graph in files.subgraphs(node):
        ends = {each.name for each in (*graph.input, *graph.output)}
        names = {}
        for index in reversed(range(len(graph.initializer))):
            weight = graph.initializer[index]
            if weight.ByteSize() > _MOST_INLINE_BYTES and weight.name not in ends:
                names[weight.name] = f"weight {len(tensors)} {weight.name}"
                tensors[names[weight.name]] = copy.deepcopy(weight)
                del graph.initializer[index]
        _rename(graph, names)
        for inner in graph.node:
            _hoist_weights(inner, tensors)


def _schema(node: Any) -> Any:
    """The newest, or None for an op that is not ONNX's own."""
    domain = _domain(node.domain)
    has = onnx.defs.has(node.op_type, domain)
    return onnx.defs.get_schema(node.op_type, domain=domain) if has else None


@dataclass(slots=True)
class _Step:
    label: str
    op: str
    inputs: list[str]
    outer: list[str]
    outputs: list[str]
    attrs: dict[str, Any]
    variadic_at: int | None = None
    widening: float16.Widening | None = None
    runs: Iterator[int] = field(default_factory=itertools.count)
    last_uses: list[str] = field(default_factory=list)

    def call(self, known: dict[str, Any]) -> Call:
        args, attrs = [known[name] for name in self.inputs], self.attrs
        if self.variadic_at is not None:
            args += [None] * (self.variadic_at - len(args))
            args[self.variadic_at :] = [args[self.variadic_at :]]
        if self.outer:
            attrs = attrs | {"outer": [[name, known[name]] for name in self.outer]}
        is_flattened = self.op in _FLATTENED and attrs.get("opset", 13) < 13
        if is_flattened and attrs.get("axis", 1) in (-1, args[0].ndim - 1):
            attrs = {"opset": 13}  # So it can have a kernel.
        if "seed" in attrs:  # Or each run would draw the same numbers.
            attrs = attrs | {"seed": attrs["seed"] + next(self.runs)}
        return Call(self.op, args, attrs, None)


def _attribute(runtime: Runtime, attribute: Any) -> Any:
    def lower(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(lower, value)]
        if isinstance(value, onnx.TensorProto):
            return values.constant(runtime, value)
        return value.SerializeToString() if hasattr(value, "SerializeToString") else value

    return lower(onnx.helper.get_attribute_value(attribute))


def _step(runtime: Runtime, node: Any, opsets: dict[str, int]) -> _Step:
    domain, schema, outputs = _domain(node.domain), _schema(node), [*node.output]
    while outputs and not outputs[-1]:
        outputs.pop()
    op = ".".join(filter(None, ("onnx", domain, node.op_type)))
    attrs = {each.name: _attribute(runtime, each) for each in node.attribute}
    step = _Step(
        node.name or ", ".join(outputs), op, [*node.input], _outer_names(node), outputs, attrs
    )
    if domain in opsets and (schema is not None or opsets[domain] != 1):
        attrs["opset"] = opsets[domain]
    if schema is not None and schema.inputs and schema.inputs[-1].option.name == "Variadic":
        step.variadic_at = len(schema.inputs) - 1
    step.widening = float16.widening_of(node.op_type, domain)
    runtime._bridge.tensor_depths_of_results(op)  # It raises if there is no such op.
    if any(files.subgraphs(node)):
        attrs["imports"] = [[name, version] for name, version in opsets.items() if name != domain]
    if op == "onnx.Split" and not any(step.inputs[1:]) and "split" not in attrs:
        attrs |= {"num_outputs": len(outputs), "opset": max(attrs.get("opset", 18), 18)}
    if op not in _GIVE_A_LIST and len(outputs) != max(schema.min_output if schema else 1, 1):
        attrs["outputs"] = len(outputs)
    return step


def _in_order(steps: list[_Step], given: set[str]) -> list[_Step]:
    """Some exporters do not sort their nodes."""
    makers = {name: index for index, step in enumerate(steps) for name in step.outputs if name}
    if len(makers) != sum(bool(name) for step in steps for name in step.outputs):
        raise ValueError("the model is corrupt: two of its nodes make one value")
    needs = {}
    for index, step in enumerate(steps):
        names = [name for name in (*step.inputs, *step.outer) if name not in given]
        if missing := [name for name in names if name not in makers]:
            raise ValueError(f"the model is corrupt: nothing makes {missing[0]!r}, for {step.op}")
        needs[index] = [makers[name] for name in names]
    if all(need < index for index in needs for need in needs[index]):
        return steps
    try:
        return [steps[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ValueError("the model is corrupt: its nodes form a cycle") from None


class Program:
    def __init__(self, model: Any, runtime: Runtime) -> None:
        graph, opsets = model.graph, opsets_of(model)
        self._runtime = runtime
        tensors = {each.name: each for each in graph.initializer}
        tensors |= {each.values.name: each for each in graph.sparse_initializer}
        steps = []
        for node in graph.node:
            if any(files.subgraphs(node)):
                node = copy.deepcopy(node)
                _hoist_weights(node, tensors)
            is_constant = node.op_type == "Constant" and not _domain(node.domain)
            if is_constant and [each.name for each in node.attribute] in (
                ["value"],
                ["sparse_value"],
            ):
                tensors[node.output[0]] = onnx.helper.get_attribute_value(node.attribute[0])
            else:
                steps.append(_step(runtime, node, opsets))
        self.constants = {name: values.constant(runtime, each) for name, each in tensors.items()}
        self.made = {name for step in steps for name in step.outputs}
        given = {"", *self.constants, *(each.name for each in graph.input)}
        self._steps = _in_order(steps, given)

        wanted = {"", *(each.name for each in graph.output)}
        if missing := wanted - self.made - given:
            raise ValueError(f"the model is corrupt: nothing makes its output {min(missing)!r}")
        self._outputs = [*wanted]
        self._has_float16 = float16.is_in(graph)
        self._widened = {name for step in steps if step.widening for name in step.inputs}
        for step in reversed(self._steps):
            step.last_uses = [*{*step.inputs, *step.outer, *step.outputs} - wanted]
            wanted.update(step.last_uses)

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Gives the outputs. Every other value goes after its last use."""
        known: dict[str, Any] = {"": None} | self.constants | inputs
        run_step = self._run_with_float16 if self._has_float16 else self._run_step
        for step in self._steps:
            known.update(zip(step.outputs, run_step(step, known), strict=False))
            known[""] = None
            for name in step.last_uses:
                del known[name]
        return {name: float16.rounded(self._runtime, known[name]) for name in self._outputs}

    def _run_step(self, step: _Step, known: dict[str, Any]) -> Sequence[Any]:
        try:
            result = self._runtime._issue(step.call(known), here=True)
            results = result if type(result) is tuple or step.op in _GIVE_A_LIST else [result]
            if len(results) < len(step.outputs):
                raise ValueError(f"{step.op} gave {len(results)} results, not {len(step.outputs)}")
        except Exception as error:
            error.add_note(f"in the model's node {step.label!r}")
            raise
        return results

    def _run_with_float16(self, step: _Step, known: dict[str, Any]) -> Sequence[Any]:
        runtime, names = self._runtime, (*step.inputs, *step.outer)
        is_unrounded = any(type(known[name]) is float16.Unrounded for name in names)
        if is_unrounded and step.op == "onnx.Cast" and step.attrs["to"] == float16.FLOAT16:
            return [known[names[0]]]
        halves = [index for index, name in enumerate(step.inputs) if float16.is_half(known[name])]
        # A native kernel gets the model's own dtypes.
        widening = step.widening if halves and step.op not in runtime._native_ops else None
        if widening is not None and all(float16.at(widening.inputs, each) for each in halves):
            starts_chain = not widening.only_moves and not self._widened.isdisjoint(step.outputs)
            if is_unrounded or starts_chain:
                wide = {name: float16.widened(runtime, known[name]) for name in names}
                return [
                    float16.Unrounded(each) if float16.at(widening.outputs, index) else each
                    for index, each in enumerate(self._run_step(step, wide))
                ]
        return self._run_step(step, {name: float16.rounded(runtime, known[name]) for name in names})
