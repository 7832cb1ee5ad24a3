"""Every direction among NumPy, PyTorch and TensorFlow, over every dtype and layout."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import gangway
from gangway import Destination

FRAMEWORKS: list[Destination] = ["numpy", "torch", "tensorflow"]
EVERYWHERE = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2"),
]
FNUZ = ["float8_e4m3fnuz", "float8_e5m2fnuz"]
DTYPES = {
    "numpy": [
        *EVERYWHERE,
        *FNUZ,
        "float8_e8m0fnu",
        "float8_e4m3b11fnuz",
        "float8_e3m4",
        "float8_e4m3",
    ],
    "torch": [*EVERYWHERE, *FNUZ, "float8_e8m0fnu"],
    "tensorflow": [*EVERYWHERE, *FNUZ, "float8_e4m3b11fnuz"],
}

# Views of a [2,3,4,5] tensor, in either NumPy or PyTorch.
VIEWS: dict[str, Callable[[Any], Any]] = {
    "compact": lambda x: x,
    "rank 0": lambda x: x[0, 0, 0, 0, ...],
    "empty": lambda x: x[:, :0],
    "high rank": lambda x: x.reshape((1,) * 60 + (2, 3, 4, 5)),
    "transposed": lambda x: x.reshape(6, 20).T,
    "channels last": lambda x: x.swapaxes(1, 3).swapaxes(2, 3),
    "stepped": lambda x: x[..., ::2],
    "offset": lambda x: x.reshape(-1)[1:],
}


def placed(name: str, offset: int = 0) -> Any:
    """A [2,3,4,5] array that starts `offset` bytes past a 64-byte boundary."""
    values = (np.arange(120) * 7 % 11).reshape(2, 3, 4, 5)
    values = values + 1j * values[::-1] if "complex" in name else values
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    memory = np.empty(120 * dtype.itemsize + 128, np.uint8)
    array = np.ndarray(values.shape, dtype, memory, -memory.ctypes.data % 64 + offset)
    array[...] = values.astype(dtype)
    return array


def sources(framework: str, name: str) -> Iterator[tuple[str, Any, Any]]:
    """The layout's name, a tensor made without Gangway, and an array of its values."""
    base = placed(name)
    if framework == "numpy":
        read_only = base.view()
        read_only.flags.writeable = False
        arrays = {layout: view(base) for layout, view in VIEWS.items()} | {
            "broadcast": np.broadcast_to(base[:1], base.shape),
            "reversed": base[:, ::-1],
            "misaligned": placed(name, 1),
            "read-only": read_only,
        }
        yield from ((layout, array, array) for layout, array in arrays.items())
    elif framework == "torch":
        tensor = torch.tensor(base.view(np.uint8)).view(getattr(torch, name))
        yield from ((layout, view(tensor), view(base)) for layout, view in VIEWS.items())
        yield "broadcast", tensor[:1].expand(base.shape), np.broadcast_to(base[:1], base.shape)
        if name.startswith("complex"):
            yield "conjugated", tensor.conj(), base.conj()
            yield "negated", tensor.conj().imag, -base.imag
    else:
        for layout in ("compact", "rank 0", "empty", "high rank"):
            yield layout, tf.constant(VIEWS[layout](base)), VIEWS[layout](base)


def address(x: Any) -> int:
    """Of the first element. Unlike `data_ptr`, this does not count as a write."""
    if isinstance(x, torch.Tensor):
        return int(torch._C._data_address(x) + x.storage_offset() * x.itemsize)
    return int((x if isinstance(x, np.ndarray) else tf.reshape(x, [-1])._numpy()).ctypes.data)


def described(x: Any) -> tuple[str, tuple[int, ...], bytes]:
    """The dtype, shape and elements, as the tensor's own framework reads them with an op."""
    if isinstance(x, torch.Tensor):
        flat = torch.empty(x.numel(), dtype=x.dtype).copy_(x.reshape(-1))
        name = str(x.dtype).removeprefix("torch.")
        return name, tuple(x.shape), flat.view(torch.uint8).numpy().tobytes()
    if isinstance(x, np.ndarray):
        return x.dtype.name, x.shape, x.copy().tobytes()
    flat = tf.reshape(x, [-1])
    if x.dtype.name.endswith("fnuz"):
        pass  # TensorFlow has no kernel that computes on these.
    elif x.dtype.name.startswith("float8"):
        flat = tf.cast(tf.cast(flat, tf.float32), x.dtype)
    else:
        as_bytes = tf.cast(flat, tf.uint8) if x.dtype == tf.bool else tf.bitcast(flat, tf.uint8)
        flat = tf.bitwise.bitwise_or(as_bytes, 0)
    return x.dtype.name, tuple(x.shape), flat._numpy().tobytes()


def can_share(layout: str, x: Any, values: Any, to: str) -> bool:
    if layout in ("conjugated", "negated"):
        return False
    if to == "torch":
        return layout != "reversed" and address(x) % values.itemsize == 0
    return to == "numpy" or (values.flags.c_contiguous and address(x) % 64 == 0)


@pytest.mark.parametrize(("source", "to"), list(itertools.permutations(FRAMEWORKS, 2)))
def test_every_tensor_arrives_and_is_shared_if_it_can_be(source: str, to: Destination) -> None:
    runtime = gangway.Runtime()
    for name in DTYPES[source]:
        for layout, x, values in sources(source, name):
            case = f"{name}, {layout}"
            if name not in DTYPES[to]:
                with pytest.raises(BufferError, match=name):
                    runtime.convert(x, to)
                continue
            plan = runtime.explain(x, to)
            runtime.reset_report()
            y = runtime.convert(x, to)
            copied = runtime.report().to_dict()["bytes_copied"]
            assert described(y) == described(values), case
            assert described(runtime.convert(y, "numpy")) == described(values), case
            if values.size == 0:
                continue
            if can_share(layout, x, values, to):
                if to == "tensorflow" and source != to:
                    assert (plan.reason, copied) == ("writable", values.nbytes), case
                else:
                    assert (address(y), plan.copies, copied) == (address(x), 0, 0), case
                assert address(runtime.convert(x, to, copy=False)) == address(x), case
            else:
                assert (plan.copies, copied) == (1, values.nbytes), case
                assert plan.reason, case
                with pytest.raises(BufferError):
                    runtime.convert(x, to, copy=False)
            private = runtime.convert(x, to, copy=True)
            assert address(private) != address(x), case
            assert described(private) == described(values), case


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize(
    "consume",
    [np.from_dlpack, torch.from_dlpack, lambda x: torch.from_dlpack(x.__dlpack__())],
    ids=["numpy", "torch", "capsule"],
)
def test_a_frameworks_own_dlpack_function_takes_every_layout(source: str, consume: Any) -> None:
    for name in ("bool", "int16", "float32", "complex128"):
        for layout, x, values in sources(source, name):
            assert described(consume(gangway.as_tensor(x))) == described(values), (name, layout)


def test_pytorch_is_refused_a_layout_that_it_cannot_share() -> None:
    for x in (np.arange(4.0)[::-1], placed("float32", 1)):
        with pytest.raises(BufferError, match="some consumers crash on"):
            torch.from_dlpack(gangway.as_tensor(x), copy=False)


@pytest.mark.parametrize("source", FRAMEWORKS)
def test_either_frameworks_op_takes_every_layout(source: str) -> None:
    for name in ("int32", "bfloat16", "float32", "complex64"):
        for layout, x, values in sources(source, name):
            for op in ("tf.Neg", "aten::neg"):
                assert np.array_equal(gangway.execute(op, x).numpy(), -values), (name, layout, op)


def test_a_rank_beyond_numpys_crosses_between_the_others() -> None:
    x = torch.arange(2.0).reshape((1,) * 99 + (2,))
    y = gangway.convert(x, "tensorflow")
    assert (y.shape.rank, tf.reshape(y, [-1]).numpy().tolist()) == (100, [0, 1])
    with pytest.raises(BufferError, match="rank"):
        gangway.convert(y, "numpy")
    with pytest.raises(BufferError, match="at most 254"):
        gangway.convert(x.reshape((1,) * 254 + (2,)), "tensorflow")


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_a_field_of_a_structured_array_is_copied_once(to: Destination) -> None:
    field = np.array([(1, 2.5), (3, 4.5)], "i1,f4")["f1"]
    gangway.reset_report()
    assert np.asarray(gangway.convert(field, to)).tolist() == [2.5, 4.5]
    assert gangway.report().to_dict()["bytes_copied"] == 8
    assert gangway.explain(field, to).copies == 1
    with pytest.raises(BufferError):
        gangway.convert(field, to, copy=False)


def test_strings_cross_between_numpy_and_tensorflow() -> None:
    strings = [[b"", b"a\0"], ["é".encode(), b"\xff"]]
    tensor = gangway.as_tensor(tf.constant(strings))
    assert (tensor.dtype, tensor.shape, tensor.numpy().tolist()) == ("string", (2, 2), strings)
    assert gangway.convert(tensor.numpy(), "tensorflow").numpy().tolist() == strings
    assert gangway.convert(np.array("é"), "tensorflow").numpy() == "é".encode()
    with pytest.raises(BufferError, match="string"):
        gangway.convert(tensor, "torch")
