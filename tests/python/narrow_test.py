"""Dtypes of under 8 bits, and quantised ones."""

import ctypes
import itertools
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import gangway
from gangway._frameworks.protocol import capsule_pointer

FLOAT4 = "float4_e2m1fn"
BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, FLOAT4: 4}
BITS |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}
HOLDS = {
    "numpy": list(BITS),
    "tensorflow": ["int4", "uint4"],
    "torch": ["int2", "uint2", "int4", "uint4", FLOAT4],
}
DLPACK_CODES = {"int": 0, "uint": 1, "float6_e2m3fn": 15, "float6_e3m2fn": 16, FLOAT4: 17}


def every_value(name: str, shape: tuple[int, ...] = (8, 16)) -> Any:
    """An array on a 64-byte boundary."""
    memory = np.empty(256, np.uint8)
    codes = np.ndarray(shape, np.uint8, memory, -memory.ctypes.data % 64)
    codes[...] = (np.arange(codes.size) * 3 % (1 << BITS[name])).reshape(shape)
    return codes.view(getattr(ml_dtypes, name))


def packed(array: Any) -> Any:
    bits = np.unpackbits(array.view(np.uint8).reshape(-1, 1), axis=1, bitorder="little")
    return np.packbits(bits[:, : BITS[array.dtype.name]], bitorder="little")


def made_in(framework: str, array: Any) -> Any:
    """Without Gangway."""
    name = array.dtype.name
    if framework == "dlpack":
        capsule = packed(array).__dlpack__(max_version=(1, 3))
        tensor = capsule_pointer(capsule, b"dltensor_versioned") + 32
        dtype = (ctypes.c_uint8 * 2).from_address(tensor + 20)
        dtype[:] = [DLPACK_CODES.get(name, DLPACK_CODES.get(name[:-1], -1)), BITS[name]]
        ctypes.POINTER(ctypes.c_int64).from_address(tensor + 24)[0] = array.size
        return gangway.from_dlpack(capsule)
    if framework != "torch":
        return array if framework == "numpy" else tf.constant(array)
    if name == FLOAT4:
        pairs = packed(array).reshape(*array.shape[:-1], array.shape[-1] // 2)
        return torch.tensor(pairs).view(torch.float4_e2m1fn_x2)
    return torch.tensor(array.astype(np.int8)).view(getattr(torch, name))


def described(x: Any) -> tuple[str, tuple[int, ...], Any]:
    if isinstance(x, torch.Tensor):
        return str(x.dtype), tuple(x.shape), x.view(torch.int8).tolist()
    array = x if isinstance(x, np.ndarray) else tf.cast(x, tf.int8).numpy()
    return x.dtype.name, tuple(x.shape), array.astype(np.float32).tolist()


@pytest.mark.parametrize(("source", "to"), list(itertools.product([*HOLDS, "dlpack"], HOLDS)))
def test_a_narrow_tensor_arrives_wherever_there_is_a_dtype_for_it(source: str, to: Any) -> None:
    runtime = gangway.Runtime()
    for name in HOLDS.get(source, BITS):
        values = every_value(name, (128,) if source == "dlpack" else (8, 16))
        raw = made_in(source, values)
        own = runtime.convert(raw, "gangway", copy=True)
        for x in (raw, runtime.as_tensor(raw), own):
            if name not in HOLDS[to]:
                with pytest.raises(BufferError, match=f"no dtype {name}"):
                    runtime.convert(x, to)
                continue
            if name == FLOAT4:
                copies = (source in ("torch", "dlpack")) != (to == "torch")
            else:
                signs = to == "torch" and source != to and name.startswith("int")
                copies = source == "dlpack" or signs
            plan = runtime.explain(x, to)
            runtime.reset_report()
            assert described(runtime.convert(x, to)) == described(made_in(to, values)), name
            reasons = [each["reason"] for each in runtime.report().to_dict()["copies"]]
            writable = to == "tensorflow" != source and x is not own and not copies
            assert reasons == ["format"] * copies + ["writable"] * writable, name
            assert (plan.copies, plan.reason) == (len(reasons), "".join(reasons) or None), name
            if copies:
                with pytest.raises(BufferError, match="Allow a copy"):
                    runtime.convert(x, to, copy=False)


@pytest.mark.parametrize("to", list(HOLDS))
def test_a_narrow_array_crosses_in_any_layout(to: Any) -> None:
    values = every_value("int4")
    for array in (values.T, values[::-1, 1::2], values[0, 5, ...], values[:0]):
        y = gangway.convert(array, to)
        assert described(y) == described(made_in(to, array.copy()))
        assert described(gangway.convert(y, "numpy")) == described(array)


def test_a_narrow_tensor_names_its_dtype_and_shares_through_dlpack() -> None:
    array = every_value("float6_e2m3fn")
    x = gangway.as_tensor(array)
    assert (x.dtype, x.shape) == ("float6_e2m3fn", (8, 16))
    back = gangway.from_dlpack(x.__dlpack__(max_version=(1, 3))).numpy()
    assert back.dtype == array.dtype
    assert np.shares_memory(back, array)
    with pytest.raises(BufferError, match="max_version"):
        x.__dlpack__()

    pairs = made_in("torch", every_value(FLOAT4))
    for x in (gangway.as_tensor(pairs), gangway.from_dlpack(pairs.__dlpack__(max_version=(1, 0)))):
        assert (x.dtype, x.shape) == ("float4_e2m1fn_x2", (8, 8))
        back = torch.from_dlpack(x)
        assert (back.dtype, back.data_ptr()) == (pairs.dtype, pairs.data_ptr())


@pytest.mark.parametrize("source", [*HOLDS, "dlpack"])
def test_ops_take_and_return_narrow_tensors(source: str) -> None:
    values = every_value("int4", (16,))
    raw, expected = made_in(source, values), values.astype(np.int8).tolist()
    for x in (raw, gangway.as_tensor(values)):
        assert gangway.execute("tf.Cast", x, DstT=tf.int8).numpy().tolist() == expected
        assert gangway.execute("aten::view.dtype", x, torch.int8).numpy().tolist() == expected
    wide = np.array(expected, np.int8)
    for result in (
        gangway.execute("tf.Cast", wide, DstT="int4"),
        gangway.execute("aten::view.dtype", wide, torch.int4),
    ):
        assert (result.dtype, result.numpy().tolist()) == ("int4", expected)


@pytest.mark.parametrize("name", ["qint8", "quint8", "qint16", "quint16", "qint32"])
def test_tensorflows_quantised_dtypes_cross_as_their_integers(name: str) -> None:
    runtime, source = gangway.Runtime(allow_copies=False), tf.constant([1, 127], name)
    assert runtime.as_tensor(source).dtype == name
    for array in (
        runtime.convert(source, "numpy"),
        np.from_dlpack(runtime.as_tensor(source), copy=False),
    ):
        assert (array.dtype, array.tolist()) == (source.numpy().dtype, [1, 127])
    assert runtime.convert(source, "torch").tolist() == [1, 127]
    structured = runtime.convert(source, "numpy").view(source.dtype.as_numpy_dtype)
    back = runtime.convert(structured, "tensorflow")
    assert (back.dtype, back.numpy().tolist()) == (source.dtype, [1, 127])
    expected = tf.raw_ops.Dequantize(input=source, min_range=0, max_range=1)
    assert np.array_equal(gangway.execute("tf.Dequantize", structured, 0, 1), expected)


def test_what_cannot_be_represented_is_refused() -> None:
    scaled = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    with pytest.raises(BufferError, match="dequantize"):
        gangway.convert(scaled, "numpy")
    with pytest.raises(BufferError, match="in pairs"):
        gangway.convert(every_value(FLOAT4, (3,)), "torch")
    with pytest.raises(BufferError, match="no dtype int1"):
        gangway.convert(torch.empty(2, dtype=torch.int1), "tensorflow")
    with pytest.raises(BufferError, match="cannot write this int4"):
        gangway.execute("aten::zero_", every_value("int4"))
    with pytest.raises(BufferError, match="format"):
        gangway.Runtime(allow_copies=False).convert(every_value("int4"), "torch")
