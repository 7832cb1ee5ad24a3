"""A PyTorch tensor that has crossed behaves as it did, and none of its ops escapes the report."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch.multiprocessing import get_sharing_strategy, set_sharing_strategy

import gangway
from gangway import as_tensor, convert, execute
from gangway.torch import dispatch


def under_dispatch(x):
    with dispatch():
        return x.view(-1)


CROSSINGS = [
    as_tensor,
    under_dispatch,
    lambda x: execute("aten::t", x),
    lambda x: convert(x, "numpy"),
]


@pytest.fixture(params=["file_descriptor", "file_system"])
def strategy(request):
    before = get_sharing_strategy()
    set_sharing_strategy(request.param)
    yield
    set_sharing_strategy(before)


@pytest.mark.parametrize("cross", CROSSINGS)
def test_shared_memory_stays_shared(cross, strategy) -> None:
    x = torch.zeros(4).share_memory_()
    address, held = x.data_ptr(), cross(x)
    assert held.shape == (4,) and x.is_shared()
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(x)
    queue.get().add_(1)
    assert x.data_ptr() == address and np.asarray(held).tolist() == [1] * 4


@pytest.mark.parametrize("cross", CROSSINGS)
def test_a_mapped_tensor_stays_with_its_file(cross, tmp_path) -> None:
    x = torch.from_file(str(tmp_path / "data"), shared=True, size=4)
    assert cross(x).shape == (4,)
    x.share_memory_().add_(1)
    assert x.untyped_storage().filename == str(tmp_path / "data")
    assert np.fromfile(tmp_path / "data", "f").tolist() == [1] * 4


@pytest.mark.parametrize("cross", CROSSINGS[:3])
@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: execute("aten::add_", x, 1)])
def test_a_lazy_clone_still_works_and_stays_apart(cross, write) -> None:
    x = torch.zeros(4)
    held = cross(x)
    assert held.shape == (4,)
    clone = x._lazy_clone()
    write(x)
    assert clone.tolist() == [0] * 4 and convert(held, "torch").tolist() == [1] * 4
    clone = x._lazy_clone()
    execute("aten::add_", held, 1)
    assert clone.tolist() == [1] * 4 and x.tolist() == [2] * 4


def test_exported_memory_outlives_a_resize_or_a_move_to_shared_memory() -> None:
    for change in (lambda x: x.resize_(1 << 20), torch.Tensor.share_memory_):
        for x in (torch.ones(1 << 16), torch.ones(1 << 16)._lazy_clone()):
            array = convert(x, "numpy")
            change(x).zero_()
            assert array.sum() == 1 << 16


def test_a_write_through_any_name_counts_in_the_version() -> None:
    def check(x, write):
        loss = (torch.ones(4, requires_grad=True) * x).sum()
        before = x._version
        write()
        assert x._version == before + 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    one, own = torch.ones(4), convert(np.ones(4, "f"), "gangway", copy=True)
    for op in ("aten::add_", "aten::sub_"):  # a native kernel, and a fallback
        x = torch.ones(4)
        check(x, lambda: execute(op, x, one))  # noqa: B023
        check(x, lambda: execute(op, convert(x, "numpy"), one))  # noqa: B023
        check(convert(own, "torch"), lambda: execute(op, own, one))  # noqa: B023


def test_a_write_leaves_the_version_of_a_tensor_beside_it() -> None:
    left, right = (half.data for half in torch.zeros(8).chunk(2))
    held = as_tensor(right)
    assert held.shape == (4,)
    execute("aten::sub_", left, 1)
    assert (left._version, right._version) == (1, 0)


@torch.library.custom_op("gangway_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x + x


def quantised():
    return torch.quantize_per_tensor(torch.ones(2, 2), 0.5, 0, torch.quint8)


def unusual_calls():
    shared, q, x = torch.zeros(4).share_memory_(), quantised(), torch.ones(2)
    yield "aten::sub_.Tensor", lambda: shared.sub_(1)
    yield "aten::set_.source_Storage", lambda: x.set_(x.untyped_storage())
    yield "aten::_lazy_clone", x._lazy_clone
    yield "quantized::add", lambda: torch.ops.quantized.add(q, q, 0.5, 0)
    yield "gangway_test::twice", lambda: twice(x)
    if hasattr(x, "refine_names"):
        named = torch.ones(2, names=["n"])
        yield "aten::neg", named.neg


@pytest.mark.filterwarnings("ignore")
def test_every_op_under_dispatch_is_counted_and_can_be_forbidden() -> None:
    for op, call in unusual_calls():
        with (
            pytest.raises(RuntimeError, match="policy"),
            dispatch(gangway.Runtime(fallback_ops=[])),
        ):
            call()
        runtime = gangway.Runtime()
        with dispatch(runtime):
            call()
        counts = {
            each["name"]: each["fallback_calls"] for each in runtime.report().to_dict()["ops"]
        }
        assert counts[op] == 1


def test_storages_and_shared_memory_cross_with_no_warning() -> None:
    shared, x = torch.zeros(4).share_memory_(), torch.arange(4.0)
    with warnings.catch_warnings(action="error"), dispatch():
        shared.add_(copy.deepcopy(x))
        alias = torch.empty(0).set_(shared.untyped_storage())
    assert alias.is_shared() and alias.data_ptr() == shared.data_ptr()
    assert shared.tolist() == x.tolist()


@pytest.mark.filterwarnings("ignore")
def test_execute_takes_any_op_that_the_dispatcher_knows() -> None:
    q = quantised()
    assert execute("aten::dequantize", execute("quantized::add", q, q, 0.5, 0)).numpy().sum() == 8
    assert execute("gangway_test::twice", np.ones(2)).numpy().tolist() == [2, 2]
    weight = torch.quantize_per_tensor(torch.ones(2, 2), 0.5, 0, torch.qint8)
    expected = torch.ops.quantized.linear_prepack(weight, None)
    for packed in (expected, execute("quantized::linear_prepack", weight, None)):
        product = execute("quantized::linear", q, packed, 0.5, 0)
        assert convert(product, "torch").equal(torch.ops.quantized.linear(q, expected, 0.5, 0))
    with pytest.raises(RuntimeError, match="policy"):
        gangway.Runtime(fallback_ops=[]).execute("quantized::add", q, q, 0.5, 0)


def test_an_op_whose_library_has_gone_raises() -> None:
    library = torch.library.Library("gangway_gone", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", torch.clone, "CPU")
    assert execute("gangway_gone::same", torch.ones(1)) == 1
    library._destroy()
    with pytest.raises(RuntimeError, match="removed"):
        execute("gangway_gone::same", torch.ones(1))
