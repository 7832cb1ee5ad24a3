"""Turns a traced TensorFlow function into a list of ops for the bridge."""

import graphlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import op_def_registry

from gangway._arguments import leaves
from gangway._frameworks import tensorflow as _tensorflow
from gangway._frameworks.protocol import Call
from gangway._runtime import Runtime

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# Stateful ops that change nothing.
_READS = ("CheckNumerics", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")


class _NotDataflowError(Exception):
    """The graph would not mean the same op by op."""


@dataclass
class _Step:
    """An op. Its tensors are numbered slots."""

    op: str
    inputs: list[int | list[int]]
    attrs: dict[str, Any]
    results: list[int | None] | None
    outputs: list[int]
    has_effect: bool = False
    last_uses: list[int] = field(default_factory=list)


class Program:
    """A concrete function, with its calls of other functions inlined."""

    def __init__(self, runtime: Runtime, concrete: Any) -> None:
        concrete.add_to_graph()
        self._runtime = runtime
        self._concrete = concrete
        definition = concrete.function_def
        inputs = list(range(len(definition.signature.input_arg)))
        self._num_slots = len(inputs)
        self._constants: dict[int, Any] = {}
        self._steps: list[_Step] = []
        try:
            self._outputs = self._inline(definition, inputs)
        except _NotDataflowError:
            self._constants = {}
            self._outputs = self._new_slots(len(definition.signature.output_arg))
            name = f"tf.{definition.signature.name}"
            self._steps = [_Step(name, [*inputs], {}, None, self._outputs)]
        # A tensor is dropped after its last use, so that memory is reused as in TensorFlow.
        needed = set(self._outputs)
        for step in reversed(self._steps):
            step.last_uses = list({*step.outputs, *leaves(step.inputs)} - needed)
            needed.update(step.last_uses)

    def run(self, arguments: list[Any]) -> Any:
        runtime = self._runtime
        runtime._plugin("tensorflow")
        _tensorflow.check_variables(self._concrete.trainable_variables)
        inputs = map(runtime.as_tensor, [*arguments, *self._concrete.captured_inputs])
        slots = dict(enumerate(inputs)) | self._constants
        # An op's error reaches the ops that use its results, so these hold every error so far.
        unchecked: dict[int, Any] = {}
        for step in self._steps:
            if step.has_effect:  # It must not happen if a control input has failed.
                _check(unchecked)
            args = [[slots[i] for i in x] if isinstance(x, list) else slots[x] for x in step.inputs]
            values = runtime._issue(Call(step.op, args, step.attrs, step.results))
            slots.update(zip(step.outputs, leaves([values]), strict=False))
            for slot in leaves(step.inputs):
                unchecked.pop(slot, None)
            if step.outputs:
                kept = [slot for slot in step.outputs if slot not in step.last_uses]
                unchecked.update((slot, slots[slot]) for slot in kept or step.outputs[:1])
            for slot in step.last_uses:
                del slots[slot]
        _check(unchecked)
        outputs = [runtime.convert(slots[slot], "tensorflow") for slot in self._outputs]
        return self._concrete.function_type.pack_output(outputs)

    def _new_slots(self, count: int) -> list[int]:
        self._num_slots += count
        return list(range(self._num_slots - count, self._num_slots))

    def _inline(self, function: Any, arguments: list[int]) -> list[int]:
        """Adds the steps of a FunctionDef, and returns the slots of its results."""
        if _is_compiled(function):
            raise _NotDataflowError
        signature = function.signature
        slots = {each.name: slot for each, slot in zip(signature.input_arg, arguments, strict=True)}
        for node in _in_order(function):
            inputs = [slots[name] for name in node.input if not name.startswith("^")]
            for output, group in self._add(node, inputs).items():
                slots.update((f"{node.name}:{output}:{i}", slot) for i, slot in enumerate(group))
        return [slots[function.ret[each.name]] for each in signature.output_arg]

    def _add(self, node: Any, inputs: list[int]) -> dict[str, list[int]]:
        """Adds a node, and returns the slots of each of its outputs."""
        definition = op_def_registry.get(node.op)
        if definition is None or _is_compiled(node) or "GPU" in node.device.upper():
            raise _NotDataflowError
        if node.op in _CALLS:
            callee = eager.context().get_function_def(node.attr["f"].func.name)
            return {"output": self._inline(callee, inputs)}
        if node.op in ("Identity", "IdentityN", "NoOp"):
            return {"output": inputs}
        attrs = {
            each.name: _read(each.type, node.attr.get(each.name, each.default_value))
            for each in definition.attr
        }
        if node.op == "Const":
            [slot] = self._new_slots(1)
            self._constants[slot] = self._runtime.as_tensor(attrs["value"])
            return {"output": [slot]}
        if not _is_same_when_eager(definition, attrs):
            raise _NotDataflowError

        results = [_length(each, attrs) for each in definition.output_arg]
        outputs = {
            each.name: self._new_slots(1 if length is None else length)
            for each, length in zip(definition.output_arg, results, strict=True)
        }
        remaining = iter(inputs)
        grouped = [_take(remaining, _length(each, attrs)) for each in definition.input_arg]
        # What follows from the inputs is left out, as native kernels expect.
        for each, group in zip(definition.input_arg, grouped, strict=True):
            for name in (each.type_attr, each.number_attr, each.type_list_attr):
                if group != []:
                    attrs.pop(name, None)
        flat = list(leaves(outputs.values()))
        has_effect = definition.is_stateful and node.op not in _READS
        self._steps.append(
            _Step(f"tf.{node.op}", grouped, attrs, results if flat else None, flat, has_effect)
        )
        return outputs


def _check(tensors: dict[int, Any]) -> None:
    """Waits for the tensors, raises the first error among them, and forgets them."""
    for tensor in tensors.values():
        tensor._handle.dtype()
    tensors.clear()


def _is_compiled(node_or_function: Any) -> bool:
    return "_XlaMustCompile" in node_or_function.attr and node_or_function.attr["_XlaMustCompile"].b


def _is_same_when_eager(definition: Any, attrs: dict[str, Any]) -> bool:
    """False for an op with state of its own: a graph has that for each node, and eager mode not."""
    if not definition.is_stateful or definition.name in ("Assert", "CheckNumerics", "PrintV2"):
        return True
    if "seed2" in attrs:
        return bool(attrs["seed"] == attrs["seed2"] == 0)
    return any(each.type == tf.resource.as_datatype_enum for each in definition.input_arg)


def _in_order(function: Any) -> list[Any]:
    """The nodes that the function's results and effects need, each after those it depends on."""
    nodes = {node.name: node for node in function.node_def}

    def producers(names: Any) -> list[str]:
        return [n for name in names if (n := name.lstrip("^").partition(":")[0]) in nodes]

    needs: dict[str, list[str]] = {}
    wanted = producers([*function.ret.values(), *function.control_ret.values()])
    while wanted:
        if (name := wanted.pop()) not in needs:
            needs[name] = producers(nodes[name].input)
            wanted += needs[name]
    try:
        sorter = graphlib.TopologicalSorter({name: needs[name] for name in nodes if name in needs})
        return [nodes[name] for name in sorter.static_order()]
    except graphlib.CycleError:
        raise _NotDataflowError from None


def _length(argument: Any, attrs: dict[str, Any]) -> int | None:
    """The length of an input or an output that is a list."""
    if argument.type_list_attr:
        return len(attrs[argument.type_list_attr])
    return attrs[argument.number_attr] if argument.number_attr else None


def _take(slots: Iterator[int], length: int | None) -> int | list[int]:
    return next(slots) if length is None else [next(slots) for _ in range(length)]


def _read(kind: str, value: Any) -> Any:
    """An AttrValue, as the plugin takes it."""
    item = kind.removeprefix("list(").removesuffix(")")
    if item == "func":
        raise _NotDataflowError
    name = item if item in ("type", "shape", "tensor") else item[0]
    return _tensorflow.attribute(kind, getattr(value if item == kind else value.list, name))
