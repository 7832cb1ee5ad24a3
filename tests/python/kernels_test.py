"""Kernels and conversions that are written in Python, and training on them."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch

import gangway
from gangway.torch import dispatch


@pytest.fixture
def runtime():
    return gangway.Runtime()


def row(runtime, op):
    return next(each for each in runtime.report().to_dict()["ops"] if each["name"] == op)


def addmm(bias, a, b, beta, alpha):
    return beta * np.asarray(bias) + alpha * (np.asarray(a) @ np.asarray(b))


def test_a_kernel_gets_its_arguments_in_the_schemas_order(runtime):
    seen = []

    def kernel(*arguments):
        seen.append([type(each) for each in arguments[:3]] + list(arguments[3:]))
        return addmm(*arguments)

    runtime.add_kernel("aten::addmm.default", kernel)
    x = torch.arange(4.0).reshape(2, 2)
    got = runtime.execute("aten::addmm", x, mat2=x, alpha=2, mat1=x)
    with dispatch(runtime):
        dispatched = torch.addmm(x, x, x, alpha=2)
    assert got.numpy().tolist() == dispatched.tolist() == torch.addmm(x, x, x, alpha=2).tolist()
    assert seen == [[gangway.Tensor] * 3 + [1, 2]] * 2


@pytest.mark.parametrize(
    ("op", "hint"), [("aten::_softmaxx", "_softmax"), ("aten::sub", "sub.Tensor")]
)
def test_a_wrong_name_is_refused(runtime, op, hint):
    with pytest.raises(ValueError, match=hint):
        runtime.add_kernel(op, print)


def test_each_reason_for_declining_is_counted(runtime):
    runtime.add_kernel(
        "aten::neg", lambda x: gangway.Decline("a matrix") if x.ndim == 2 else NotImplemented
    )
    with dispatch(runtime):
        results = [torch.ones(shape).neg().sum().item() for shape in [(2, 2), (2, 2), (3,)]]
    assert results == [-4, -4, -3]
    neg = row(runtime, "aten::neg")
    assert neg["declined_calls"] == 3
    assert neg["declines"][0] == {"reason": "a matrix", "count": 2}
    assert [each["count"] for each in neg["signatures"]] == [2, 1]


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: (x, x), "result"),
        (lambda x: None, "result"),
        (lambda x: object(), "no tensor"),
    ],
)
def test_a_kernels_fault_is_the_ops_error(runtime, kernel, cause):
    runtime.add_kernel("aten::neg", kernel)
    x = torch.ones(2)
    with pytest.raises(Exception, match=f"(?s)aten::neg.*{cause}"):
        runtime.execute("aten::neg", x).numpy()
    with dispatch(runtime), pytest.raises(RuntimeError, match=f"(?s)aten::neg.*{cause}"):
        x.neg()


def test_a_kernel_writes_in_place_and_may_use_pytorch(runtime):
    runtime.add_kernel("aten::neg_", lambda x: (torch.from_dlpack(x).neg_(), x)[1])
    x = torch.arange(3.0)
    with dispatch(runtime):
        assert x.neg_() is x
    assert x.tolist() == [0, -1, -2]
    assert row(runtime, "aten::neg_")["fallback_calls"] == 0


def subtract_one_by_one(x, y, alpha):
    into, other = np.asarray(x), np.asarray(y)
    for index in np.ndindex(into.shape):
        into[index] -= alpha * other[index]
    return x


@pytest.mark.parametrize("intercepted", [True, False])
@pytest.mark.parametrize(
    ("views", "refusal"),
    [
        (lambda a: (a[1:], a[:-1]), "refer to a single memory location"),
        (lambda a: (a, a.t()), "refer to a single memory location"),
        (lambda a: (a[0].expand(3, 3), torch.ones(3, 3)), "more than one element"),
        (lambda a: (a[None], a), "refer to a single memory location"),
        (lambda a: (a, a), None),
        (lambda a: (a[0], a[1]), None),
        (lambda a: (a[:, 0], a[:, 1]), None),
    ],
    ids=["shifted", "transposed", "broadcast", "reshaped", "same", "adjacent", "interleaved"],
)
def test_a_kernel_never_writes_what_pytorch_refuses_to(runtime, views, refusal, intercepted):
    runtime.add_kernel("aten::sub_.Tensor", subtract_one_by_one)
    a, expected = torch.arange(9.0).reshape(3, 3), torch.arange(9.0).reshape(3, 3)

    def subtract(x, y):
        if not intercepted:
            return runtime.execute("aten::sub_.Tensor", x, y)
        with dispatch(runtime):
            return x.sub_(y)

    if refusal:
        with pytest.raises((RuntimeError, ValueError), match=refusal):
            subtract(*views(a))
    else:
        subtract(*views(a))
        torch.Tensor.sub_(*views(expected))
    assert a.equal(expected)
    assert row(runtime, "aten::sub_.Tensor")["fallback_calls"] == (1 if refusal else 0)


def test_a_kernel_never_reads_a_broadcast_of_what_it_writes(runtime):
    runtime.add_kernel("aten::sub_.Tensor", subtract_one_by_one)
    a, expected = torch.arange(1.0, 33), torch.arange(1.0, 33)
    with dispatch(runtime):
        a.sub_(a[0].expand(32))
    assert a.equal(expected.sub_(expected[0].expand(32)))
    assert row(runtime, "aten::sub_.Tensor")["fallback_calls"] == 1


def test_an_empty_view_overlaps_nothing(runtime):
    def subtract_all(xs, ys, alpha):
        for x, y in zip(xs, ys, strict=True):
            subtract_one_by_one(x, y, alpha)

    runtime.add_kernel("aten::_foreach_sub_.List", subtract_all)
    b = torch.full((8,), 3.0)
    runtime.execute("aten::_foreach_sub_.List", [b[3:3], b], [torch.ones(0), torch.ones(8)])
    assert b.tolist() == [2] * 8
    assert row(runtime, "aten::_foreach_sub_.List")["fallback_calls"] == 0


def test_arrays_with_gaps_are_refused_only_if_they_could_share_an_element(runtime):
    random = np.random.default_rng(0)

    def views():
        rows, columns = random.integers(1, 4, 2)
        return [
            tuple(
                slice(start, start + count * step, step)
                for count in (rows, columns)
                for start, step in [random.integers((0, 1), (4, 4))]
            )
            for _ in range(2)
        ]

    interleaved = [(np.s_[:, 0], np.s_[:, 1]), (np.s_[:, :6], np.s_[:, 6:]), np.s_[::2, 1::2]]
    for first, second in [*interleaved, *(views() for _ in range(300))]:
        a = random.random((12, 12), np.float32)
        before, expected = a.copy(), a.copy()
        expected[first] -= expected[second]
        try:
            runtime.execute("aten::sub_.Tensor", a[first], a[second])
        except ValueError:
            assert (first, second) not in interleaved
            assert np.array_equal(a, before)
        else:
            assert np.shares_memory(a[first], a[second]) or np.array_equal(a, expected)
            # One that lies inside the other is PyTorch's to judge.
            x, y = (np.lib.array_utils.byte_bounds(a[each]) for each in (first, second))
            assert x[0] <= y[0] <= y[1] <= x[1] or not np.shares_memory(a[first], a[second])


def test_a_kernel_that_forgets_to_write_is_an_error(runtime):
    runtime.add_kernel("aten::neg_", lambda x: -x.numpy())
    runtime.add_kernel("aten::neg.out", lambda x, out: -x.numpy())
    x = torch.ones(2)
    for call in (x.neg_, lambda: torch.neg(torch.ones(2), out=torch.empty(0))):
        with dispatch(runtime), pytest.raises(RuntimeError, match="returned a new tensor"):
            call()


def test_a_result_has_memory_of_its_own_if_the_ops_would(runtime):
    runtime.add_kernel("aten::ones_like", lambda x, *_: np.broadcast_to(np.float32(1), x.shape))
    with dispatch(runtime):
        ones = torch.ones_like(torch.zeros(3))
    ones[0] = 5
    assert ones.tolist() == [5, 1, 1]

    runtime.add_kernel("tf.Reshape", lambda x, shape: x.numpy().reshape(shape.tolist()))
    array = np.ones(2, np.float32)
    reshaped = runtime.execute("tf.Reshape", array, [1, 2])
    array[:] = 5
    assert reshaped.tolist() == [[1, 1]]


def test_a_view_of_a_lazy_conjugate_stays_a_view(runtime):
    runtime.add_kernel("aten::t", lambda x: x.numpy().T)
    z = torch.tensor([[1 + 2j]])
    with dispatch(runtime):
        view = z.conj().t()
    z.mul_(2)
    assert view.resolve_conj().tolist() == [[2 - 4j]]


def test_a_composite_op_reaches_the_kernel(runtime):
    runtime.add_kernel("aten::addmm", addmm)
    x, weight, bias = torch.ones(2, 3), torch.ones(4, 3), torch.ones(4)
    assert runtime.execute("aten::linear", x, weight, bias).numpy().tolist() == [[4] * 4] * 2
    assert (
        row(runtime, "aten::addmm")["calls"],
        row(runtime, "aten::addmm")["fallback_calls"],
    ) == (1, 0)


def test_a_runtime_whose_kernel_refers_to_it_is_collected():
    runtime = gangway.Runtime()
    runtime.add_kernel("aten::neg", lambda x, own=runtime: own.execute("aten::neg", x))
    assert runtime.execute("aten::neg", torch.ones(1)).numpy().tolist() == [-1]
    gone = weakref.ref(runtime)
    del runtime
    gc.collect()
    assert gone() is None


def test_a_result_goes_where_it_is_told(runtime):
    place = np.zeros(2, np.float32)
    runtime.execute("aten::neg", torch.ones(2), into=place)
    assert place.tolist() == [-1, -1]
    assert runtime.report().to_dict()["bytes_copied"] == 0


class Box:
    def __init__(self, values, *, shareable=True):
        self.array, self.shareable = np.array(values, np.float32), shareable


def test_a_users_class_is_read_and_written(runtime):
    runtime.add_conversion(Box, lambda box: box.array.copy(), copies=True)
    runtime.add_conversion(Box, lambda box: box.array if box.shareable else NotImplemented)
    shared, copied = Box([1, 2]), Box([10, 20], shareable=False)
    runtime.execute("aten::add_.Tensor", shared, copied)
    assert shared.array.tolist() == [11, 22]
    assert runtime.report().to_dict()["bytes_copied"] == 8
    with pytest.raises(Exception, match="only as a copy"):
        runtime.execute("aten::add_.Tensor", copied, shared)
    assert copied.array.tolist() == [10, 20]


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.AdamW])
def test_training_gives_pytorchs_gradients(runtime, optimiser):
    def train(model):
        steps = optimiser(model.parameters(), lr=0.1)
        torch.manual_seed(1)
        for _ in range(3):
            steps.zero_grad()
            torch.nn.functional.cross_entropy(
                model(torch.randn(8, 4)), torch.arange(8) % 3
            ).backward()
            steps.step()
        return [(each.detach(), each.grad) for each in model.parameters()]

    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(4, 5), nn.LayerNorm(5), nn.ReLU(), nn.Dropout(), nn.Linear(5, 3)
    )
    expected = train(copy.deepcopy(model))
    runtime.add_kernel("aten::addmm", addmm)
    runtime.add_kernel("aten::mm", lambda a, b: np.asarray(a) @ np.asarray(b))
    with dispatch(runtime):
        actual = train(model)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert (row(runtime, "aten::mm")["calls"], row(runtime, "aten::mm")["fallback_calls"]) == (9, 0)
    assert row(runtime, "aten::native_layer_norm_backward")["fallback_calls"] == 3


def test_autograd_sees_a_native_kernels_write(runtime):
    runtime.add_kernel("aten::neg_", lambda x: (np.negative(x.numpy(), out=x.numpy()), x)[1])
    with dispatch(runtime):
        y = torch.ones(2, requires_grad=True).exp()
        y.neg_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
