"""A Tensor as a Python value, and the array-likes that become one."""

import array
import copy
import ctypes
import pickle
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import gangway
from gangway import as_tensor, convert, execute

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
HOMES = {"numpy": np.array, "torch": torch.tensor, "tensorflow": tf.constant}


@pytest.fixture(params=HOMES)
def grid(request):
    return as_tensor(HOMES[request.param](GRID))


def test_its_facts_are_numpy_s(grid):
    assert (len(grid), grid.ndim, grid.nbytes, grid.strides) == (2, 3, 96, GRID.strides)
    assert grid.tolist() == GRID.tolist()
    assert [row.tolist() for row in grid] == GRID.tolist()


@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        (0, 2, 3),
        np.s_[:, ::-2],
        np.s_[..., 1:3],
        np.s_[None, 1, :, None],
        np.s_[5:],
        (),
        ...,
    ],
    ids=str,
)
def test_a_basic_index_gives_a_view(grid, index):
    before = gangway.report().to_dict()["bytes_copied"]
    part = grid[index]
    assert (part.shape, part.tolist()) == (GRID[index].shape, GRID[index].tolist())
    assert np.shares_memory(part.numpy(), grid.numpy()) or not GRID[index].size
    assert gangway.report().to_dict()["bytes_copied"] == before


def test_a_write_to_a_view_reaches_its_base_in_order():
    base = convert(np.zeros((300, 300), np.float32), "gangway", copy=True)
    before = execute("aten::sum", base)
    execute("aten::add_", base[1:, 0], 1)
    assert (float(before), float(execute("aten::sum", base))) == (0, 299)


@pytest.mark.parametrize("index", [[1, 0], GRID > 20, (0, [2, 2]), True], ids=range(4))
def test_any_other_index_gives_a_counted_copy(index):
    runtime = gangway.Runtime()
    assert runtime.as_tensor(GRID)[index].tolist() == GRID[index].tolist()
    assert runtime.report().to_dict()["bytes_copied"] == GRID[index].nbytes


def test_a_part_that_cannot_be_a_view_cannot_be_written():
    lazy = as_tensor(torch.tensor([1 + 2j, 3j]).conj())
    assert lazy[:1].tolist() == [1 - 2j]
    with pytest.raises(RuntimeError, match="read-only"):
        execute("aten::fill_.Scalar", lazy[:1], 5)


def test_a_gathered_part_keeps_its_dtype():
    quantised = as_tensor(tf.constant([1, 2], tf.qint8))
    assert (quantised[[1]].dtype, quantised[[1]].tolist()) == ("qint8", [2])
    assert as_tensor(["a", "b"])[1].item() == b"b"


def test_it_formats_and_contains_as_an_array_does():
    assert f"{as_tensor(GRID)[0, 0, 1]:.2f}" == "1.00"
    assert 3 in as_tensor(GRID) and 99 not in as_tensor(GRID)


def test_a_deep_copy_can_be_forbidden():
    with pytest.raises(BufferError, match="forbids copies"):
        copy.deepcopy(gangway.Runtime(allow_copies=False).as_tensor(GRID))


def test_a_tensor_is_an_index():
    assert as_tensor(GRID)[as_tensor([1, 0]), as_tensor(2)].tolist() == GRID[[1, 0], 2].tolist()
    assert "abc"[as_tensor(1)] == "b"


def test_one_element_is_a_number(grid):
    assert (grid[1, 2, 3].item(), float(grid[0, 0, 1:2]), int(grid[0, 1, 0])) == (23.0, 1.0, 4)
    assert complex(as_tensor(torch.tensor(1 + 2j).conj())) == 1 - 2j
    assert as_tensor(np.uint64(2**64 - 1)).item() == 2**64 - 1
    assert type(as_tensor(torch.tensor(1.5).bfloat16()).item()) is float


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda x: x[2], IndexError),
        (lambda x: x[0, 0, 0, 0], IndexError),
        (lambda x: x[0.5], IndexError),
        (lambda x: x.item(), ValueError),
        (lambda x: len(x[0, 0, 0]), TypeError),
        (lambda x: iter(x[0, 0, 0]), TypeError),
        (lambda x: range(x[0, 0, 1]), TypeError),
    ],
)
def test_a_misuse_raises(use, error):
    with pytest.raises(error):
        use(as_tensor(GRID))


def test_repr_shows_the_values_as_numpy_does():
    assert repr(as_tensor(np.arange(3))) == (
        "<gangway.Tensor [0, 1, 2] shape=(3,) dtype=int64 device=cpu:0 in dense_host>"
    )
    large = np.arange(4 * 70_000).reshape(400, 7, 100).T
    assert np.array2string(large, separator=", ", prefix="<gangway.Tensor ") in repr(
        as_tensor(large)
    )
    assert "b'text'" in repr(as_tensor(["text"]))
    assert "dtype=opaque" in repr(as_tensor(torch.eye(2).to_sparse()))


def test_print_waits_for_the_values():
    ones = convert(np.ones((500, 500), np.float32), "gangway", copy=True)
    assert "500., 500." in str(execute("aten::mm", ones, ones))


def test_looking_moves_no_memory():
    runtime = gangway.Runtime()
    x = runtime.convert(np.ones(16, np.float32), "gangway", copy=True)
    held = runtime.convert(x, "tensorflow")
    runtime.reset_report()
    assert repr(x) and x.tolist() == held.numpy().tolist() and x[0].item() == 1
    assert runtime.report().to_dict()["bytes_copied"] == 0


@pytest.mark.parametrize(
    "value",
    [
        GRID.T,
        np.zeros((0, 3)),
        np.array(True),
        np.array([b"a\0", b""], object),
        np.array([1.5], ml_dtypes.bfloat16),
        np.array([[-8, 7]], ml_dtypes.int4),
    ],
    ids=lambda value: str(value.dtype),
)
def test_a_pickle_and_a_deep_copy_have_the_values_in_memory_of_their_own(value):
    x = as_tensor(value)
    for restored in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert (restored.dtype, restored.shape) == (x.dtype, x.shape)
        assert restored.tolist() == value.tolist()
        assert not np.shares_memory(restored.numpy(), value)
    assert x[...].tolist() == value.tolist()


def test_a_pickle_of_version_1_opens():
    numbers, texts, narrow = pickle.loads(
        (Path(__file__).parent / "tensors_v1.pickle").read_bytes()
    )
    assert (numbers.dtype, numbers.tolist()) == ("float32", [[0, 1, 2], [3, 4, 5]])
    assert texts.tolist() == [b"a", b"\xff"]
    assert (narrow.dtype, narrow.tolist()) == ("int4", [-8, 7])


def test_the_version_is_the_project_s():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert gangway.__version__ == project["version"]
    assert (Path(gangway.__file__).parent / "py.typed").exists()


class Holder:
    def __init__(self):
        self.values = np.arange(3.0)

    def __array__(self, dtype=None, copy=None):
        return self.values


class OlderHolder(Holder):
    def __array__(self, dtype=None):
        return self.values


class Maker:
    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("it has to copy")
        return np.arange(3.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: array.array("d", [0, 1, 2]),
        lambda: memoryview(array.array("i", [0, 9, 1, 9, 2]))[::2],
        lambda: bytearray([0, 1, 2]),
        lambda: (ctypes.c_float * 3)(0, 1, 2),
        Holder,
        OlderHolder,
    ],
)
def test_an_array_like_is_shared(make):
    x = make()
    assert gangway.explain(x, "torch").copies == 0
    convert(x, "torch", copy=False).add_(1)
    execute("aten::mul_", x, 2)
    assert as_tensor(x).tolist() == np.asarray(x).tolist() == [2, 4, 6]


def test_a_read_only_buffer_stays_so():
    data = bytes(3)
    convert(memoryview(data), "torch").add_(1)
    assert data == b"\0\0\0"


def test_an_array_like_s_copy_is_counted_and_cannot_be_written():
    runtime = gangway.Runtime()
    assert runtime.explain(Maker(), "numpy").copies == 1
    assert runtime.as_tensor(Maker()).tolist() == [0, 1, 2]
    assert runtime.report().to_dict()["bytes_copied"] == 24
    with pytest.raises(BufferError, match="Maker has no one array"):
        convert(Maker(), "numpy", copy=False)
    with pytest.raises(RuntimeError, match="read-only"):
        execute("aten::neg_", Maker())


def test_the_frameworks_still_take_a_tensor_whole():
    x = convert(GRID, "gangway", copy=True)
    assert np.array_equal(tf.add(x, 1), GRID + 1)
    assert np.array_equal(np.stack([x, x]), np.stack([GRID, GRID]))
    assert torch.equal(torch.asarray(x), torch.tensor(GRID))
