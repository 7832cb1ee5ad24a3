"""Ownership, immutability, the DLPack protocol, and what is refused."""

import ctypes
import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.autograd import forward_ad

import gangway
from gangway._frameworks.protocol import capsule_pointer


def test_a_tensor_describes_itself() -> None:
    x = gangway.as_tensor(torch.zeros(2, 3, dtype=torch.bfloat16))
    assert (x.shape, x.dtype, x.device) == ((2, 3), "bfloat16", "cpu:0")
    assert x.__dlpack_device__() == (1, 0)
    assert repr(x).endswith("0]] shape=(2, 3) dtype=bfloat16 device=cpu:0 in torch>")


def test_a_plan_and_a_report_name_the_reason_for_a_copy() -> None:
    runtime = gangway.Runtime()
    x = torch.zeros(2, 3).T
    plan = runtime.explain(x, "tensorflow")
    assert (plan.copies, plan.reason) == (1, "strided")
    assert "copies (strided)" in str(plan)
    assert runtime.report().to_dict()["copies"] == []
    runtime.convert(x, "tensorflow")
    assert "strided" in str(runtime.reset_report())
    assert runtime.report().to_dict()["bytes_copied"] == 0


def test_an_immutable_source_is_read_only_in_numpy_and_copy_on_write_in_torch() -> None:
    for source in (tf.constant([1, 2], tf.uint8), np.frombuffer(bytes([1, 2]), np.uint8)):
        assert not gangway.convert(source, "numpy").flags.writeable
        assert gangway.convert(source, "numpy", copy=True).flags.writeable
        assert gangway.convert(source, "torch").add_(1).tolist() == [2, 3]
        assert torch.from_dlpack(gangway.as_tensor(source).__dlpack__()).add_(1).tolist() == [2, 3]
        for argument in (source, gangway.as_tensor(source)):
            with pytest.raises(RuntimeError, match="read-only"):
                gangway.execute("aten::add_.Tensor", argument, 1)
        assert np.asarray(source).tolist() == [1, 2]


@pytest.mark.parametrize(
    "consume", [torch.from_dlpack, torch.as_tensor, torch.asarray, np.from_dlpack]
)
def test_read_only_memory_is_exported_as_a_copy_unless_the_consumer_declines(consume: Any) -> None:
    runtime, constant = gangway.Runtime(), tf.constant([1.0, 2.0])
    x = runtime.as_tensor(constant)
    assert np.shares_memory(np.from_dlpack(x, copy=False), constant._numpy())
    consumed = np.asarray(consume(x))
    assert consumed.tolist() == [1, 2]
    assert not np.shares_memory(consumed, constant._numpy())
    assert constant.numpy().tolist() == [1, 2]
    assert [each["reason"] for each in runtime.report().to_dict()["copies"]] == ["read-only"]


def test_a_structured_field_of_the_highest_rank_crosses() -> None:
    field = np.ones((1,) * 63 + (2,), "i1,f4")["f1"]
    assert np.array_equal(gangway.convert(field, "numpy"), field)


def test_a_variable_gives_a_snapshot() -> None:
    variable = tf.Variable([1.0, 2.0])
    snapshot = gangway.as_tensor(variable)
    variable.assign_add([1.0, 1.0])
    variable[0].assign(7.0)
    assert snapshot.numpy().tolist() == [1, 2]


@pytest.mark.parametrize("to", ["numpy", "torch", "tensorflow", "gangway"])
def test_an_owner_lives_as_long_as_its_memory_is_used(to: Any) -> None:
    memory = np.ones(128, np.uint8)
    owner = weakref.ref(memory)
    result = gangway.Runtime().convert(memory[-memory.ctypes.data % 64 :], to, copy=False)
    del memory
    gc.collect()
    assert owner() is not None
    del result
    assert owner() is None


def test_round_trips_pile_up_no_wrappers() -> None:
    x = gangway.convert(np.arange(4.0), "numpy")
    earlier = weakref.ref(x)
    x = gangway.convert(gangway.convert(x[1:], "torch"), "numpy")
    assert earlier() is None
    assert gangway.convert(x[::-1], "numpy").tolist() == [3, 2, 1]
    x.flags.writeable = False
    assert not gangway.convert(x, "numpy").flags.writeable


def test_a_long_chain_of_foreign_owners_is_released() -> None:
    x: Any = np.ones(1)
    owner = weakref.ref(x)
    for _ in range(500):
        x = np.from_dlpack(gangway.as_tensor(x))
    del x
    assert owner() is None


def test_other_consumers_and_producers_share_memory() -> None:
    x = np.arange(4.0)

    class OldProducer:
        def __dlpack__(self, stream: None = None) -> object:
            return x.__dlpack__()

    for producer in (OldProducer(), x.__dlpack__()):
        shared = gangway.from_dlpack(producer).numpy()
        assert np.shares_memory(shared, x)
        assert not shared.flags.writeable
    tensor = gangway.from_dlpack(x.__dlpack__(max_version=(1, 0)))
    assert np.shares_memory(np.from_dlpack(tensor), x)
    assert np.shares_memory(np.asarray(tensor), x)
    assert torch.from_dlpack(tensor).data_ptr() == x.ctypes.data
    assert not np.shares_memory(np.from_dlpack(tensor, copy=True), x)
    aligned = torch.ones(4)
    back = gangway.from_dlpack(gangway.as_tensor(aligned).__dlpack__()).numpy()
    assert np.shares_memory(back, aligned.numpy())


def test_the_c_exchange_api_exports_imports_and_allocates() -> None:
    table = capsule_pointer(gangway.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    slots = (ctypes.c_void_p * 7).from_address(table)
    assert ctypes.c_uint32.from_address(table).value == 1

    def call(slot: int, *arguments: Any) -> Any:
        out = arguments[1] if slot == 2 else arguments[-1]
        assert ctypes.PYFUNCTYPE(ctypes.c_int)(slots[slot] or 0)(*arguments) == 0
        return out._obj

    def tensor_of(managed: ctypes.c_void_p) -> Any:
        return call(4, managed, ctypes.byref(ctypes.py_object())).value

    x = np.arange(6, dtype=np.int16).reshape(2, 3)
    managed = call(3, ctypes.py_object(gangway.as_tensor(x)), ctypes.byref(ctypes.c_void_p()))
    prototype = ctypes.c_void_p(managed.value + 32)  # its DLTensor
    fresh = tensor_of(call(2, prototype, ctypes.byref(ctypes.c_void_p()), None, None))
    assert (fresh.shape, fresh.dtype) == ((2, 3), "int16")
    assert not np.shares_memory(fresh.numpy(), x)
    assert np.shares_memory(tensor_of(managed).numpy(), x)
    assert call(6, 1, 0, ctypes.byref(ctypes.c_void_p(1))).value is None


def use_twice() -> None:
    capsule = np.ones(1).__dlpack__()
    gangway.from_dlpack(capsule)
    gangway.from_dlpack(capsule)


def ones() -> gangway.Tensor:
    return gangway.as_tensor(tf.ones(2))


REFUSALS: list[tuple[Callable[[], object], type[Exception], str]] = [
    (use_twice, ValueError, "already been consumed.*new one"),
    (lambda: gangway.as_tensor(np.ones(2, ">f4")), BufferError, "big-endian.*astype"),
    (lambda: gangway.as_tensor(torch.ones(2, requires_grad=True)), BufferError, "grad.*detach"),
    (lambda: gangway.as_tensor(np.zeros(2, "M8[s]")), BufferError, "datetime.*astype"),
    (lambda: gangway.as_tensor(np.ma.array([1], mask=True)), TypeError, "mask.*filled"),
    (lambda: gangway.convert([1, 2], "numpy", copy=False), BufferError, "list.*Allow a copy"),
    (lambda: gangway.execute("aten::neg_", ones()), RuntimeError, "Write to a copy .copy=True"),
    (lambda: gangway.Tensor(1, 2), TypeError, "as_tensor"),  # type: ignore[arg-type]
    (lambda: gangway.as_tensor({}), TypeError, "dict"),
    (lambda: gangway.as_tensor([object()]), TypeError, "only str and bytes"),
    (lambda: gangway.from_dlpack([1]), TypeError, "as_tensor"),
    (lambda: tf.function(gangway.as_tensor)(tf.ones(1)), TypeError, "symbolic"),
    (lambda: gangway.convert(torch.eye(2).to_sparse(), "tensorflow"), BufferError, "opaque"),
    (lambda: gangway.convert(ones(), "cupy"), ValueError, "choices"),  # type: ignore[arg-type]
    (lambda: gangway.convert(ones(), "torch", device="tpu:0"), ValueError, "devices are"),
    (lambda: ones().__dlpack__(copy=False), BufferError, "read-only"),
    (lambda: ones().__dlpack__(dl_device=(2, 99)), BufferError, "gpu:99"),
    (lambda: ones().__dlpack__(stream=1), ValueError, "no stream"),
    (
        lambda: gangway.Runtime(allow_copies=False).convert(np.ones(4)[::-1], "torch"),
        BufferError,
        "negative",
    ),
]


@pytest.mark.parametrize(("action", "kind", "message"), REFUSALS)
def test_a_refusal_is_clear(
    action: Callable[[], object], kind: type[Exception], message: str
) -> None:
    with pytest.raises(kind, match=f"(?s){message}"):
        action()


def test_a_tensor_that_a_tape_or_a_dual_level_tracks_is_refused() -> None:
    x, variable = tf.ones(2), tf.Variable([1.0, 2.0])
    with tf.GradientTape() as tape:
        gangway.execute("tf.Square", x)
        tape.watch(x)
        for tracked in (x, variable, variable * 2, [x, x]):
            with pytest.raises(BufferError, match="stop_gradient"):
                gangway.execute("tf.Square", tracked)
            gangway.execute("tf.Square", tf.stop_gradient(tracked))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(BufferError, match="tangent"):
            gangway.as_tensor(dual)
        assert gangway.as_tensor(dual.detach()).shape == (2,)


def test_strings_keep_their_trailing_nuls_and_are_copied_as_planned() -> None:
    for given in (b"a\0", "a\0", [b"a\0"], (["a\0"],)):
        assert gangway.as_tensor(given).numpy().item() == b"a\0"
    runtime, strings = gangway.Runtime(), np.array(["abc"])
    runtime.convert(strings, "tensorflow")
    assert runtime.explain(strings, "tensorflow").copies == 1
    assert len(runtime.report().to_dict()["copies"]) == 1


def test_a_bare_variable_handle_has_no_gradient_in_tensorflow_either() -> None:
    variable = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        plain = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=tf.float32)
        assert gangway.execute("tf.ReadVariableOp", variable.handle, dtype=tf.float32).numpy() == 2
        tape.watch(variable)
        with pytest.raises(BufferError, match="gradient tape"):
            gangway.execute("tf.ReadVariableOp", variable.handle, dtype=tf.float32)
    assert tape.gradient(plain, variable) is None


def test_a_pytorch_import_keeps_the_shape_and_the_storage_that_it_had() -> None:
    x = torch.arange(4.0)
    imported, dropped = gangway.from_dlpack(x), gangway.from_dlpack(x)
    del dropped
    x.unsqueeze_(0).add_(1)
    x.set_(torch.zeros(1))
    assert imported.numpy().tolist() == [1, 2, 3, 4]
    back = gangway.convert(imported, "torch")
    back.unsqueeze_(0).neg_()
    assert imported.numpy().tolist() == [-1, -2, -3, -4]


def test_a_parameter_crosses_when_grad_mode_is_off() -> None:
    weight = torch.nn.Parameter(torch.ones(2))
    with torch.no_grad():
        x = gangway.as_tensor(weight)
        assert gangway.execute("aten::neg", weight).numpy().tolist() == [-1, -1]
    assert gangway.execute("aten::neg", x).numpy().tolist() == [-1, -1]
