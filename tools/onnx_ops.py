"""Prints bridge/plugins/onnx/ops.inc, from the schemas of the `onnx` package. Use its newest.

An op's row has its name, the opset since which it has had its present meaning, the number of its
required outputs (0 for a list), whether they are tensors, its inputs and its attributes.

An input has its name, its type constraint, the element type for numbers, its arity (' ',
'?' for optional or '*' for variadic), and the opset before which it was an attribute.

An attribute has its name, its kind, its use (' ', '!' for required or '~' for earlier opsets only)
and its default. The kinds are in KINDS, and a capital is a list.
"""

import collections
import json
from typing import Any

import onnx

KINDS = {"INT": "i", "FLOAT": "f", "STRING": "s", "TENSOR": "t", "GRAPH": "g"}
KINDS |= {f"{name}S": letter.upper() for name, letter in KINDS.items()}
KINDS |= {"SPARSE_TENSOR": "z", "TYPE_PROTO": "p"}
ARITIES = {"Single": " ", "Optional": "?", "Variadic": "*"}
# Changes of meaning that no default shows.
CHANGED_IN = {
    "DFT": 20,
    "Dropout": 7,
    "GroupNormalization": 21,
    "Resize": 11,
    "RoiAlign": 16,
    "Scan": 9,
}


def default_of(attribute: Any) -> str | None:
    if not attribute.default_value.type:
        return None
    value = onnx.helper.get_attribute_value(attribute.default_value)
    items = value if isinstance(value, list) else [value]
    return ",".join(each.decode() if isinstance(each, bytes) else repr(each) for each in items)


def text(value: str | None) -> str:
    return "{}" if value is None else json.dumps(value)


def holds_tensors(parameter: Any) -> bool:
    return all(each.startswith("tensor(") for each in parameter.types)


def input_row(parameter: Any, versions: list[Any]) -> str:
    element = 7 if parameter.types == {"tensor(int32)", "tensor(int64)"} else 0
    if holds_tensors(parameter) and len(parameter.types) == 1:
        element = onnx.TensorProto.DataType.Value(next(iter(parameter.types))[7:-1].upper())
    last = max((v.since_version for v in versions if parameter.name in v.attributes), default=None)
    since = 0 if last is None else min(v.since_version for v in versions if v.since_version > last)
    constraint = text(parameter.type_str if holds_tensors(parameter) else None)
    if versions[-1].name == "Pow":  # A number for its exponent keeps the precision of its base.
        constraint = text("T")
    arity = ARITIES[parameter.option.name]
    return f"{{{text(parameter.name)},{constraint},{element},'{arity}',{since}}}"


def row(versions: list[Any]) -> str:
    newest = versions[-1]
    same_since = CHANGED_IN.get(newest.name, 0)
    attributes = {}
    for version, following in zip(versions, [*versions[1:], newest], strict=True):
        for name, each in version.attributes.items():
            now = newest.attributes.get(name)
            if now and default_of(each) not in (None, default_of(now)):
                same_since = max(same_since, following.since_version)
            use = "~" if now is None else "!" if each.required else " "
            attributes[name] = (
                f"{{{text(name)},'{KINDS[each.type.name]}','{use}',{text(default_of(each))}}}"
            )
    arities = [each.option.name for each in newest.outputs]
    fields = [
        text(f"{newest.domain}.{newest.name}".lstrip(".")),
        same_since,
        0 if "Variadic" in arities else max(arities.count("Single"), 1),
        str(all(map(holds_tensors, newest.outputs))).lower(),
        "{" + ",".join(input_row(each, versions) for each in newest.inputs) + "}",
        "{" + ",".join(attributes[name] for name in sorted(attributes)) + "}",
    ]
    return "{" + ", ".join(map(str, fields)) + "},"


def main() -> None:
    ops = collections.defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if "training" not in schema.domain:
            ops[schema.domain, schema.name].append(schema)
    print(f"// Written by tools/onnx_ops.py, from the schemas of ONNX {onnx.__version__}.")
    for key in sorted(ops):
        print(row(sorted(ops[key], key=lambda each: each.since_version)))


if __name__ == "__main__":
    main()
