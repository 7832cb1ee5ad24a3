"""Python's own protocols, and the array API's."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import gangway
import gangway.tensorflow
from gangway import as_tensor, execute, from_dlpack


def test_equality_compares_elements() -> None:
    x = as_tensor(3)
    assert (
        x == 3 and x != 4 and x == as_tensor(3.0) and x == torch.tensor(3) and as_tensor("a") == "a"
    )
    assert (as_tensor([1, 2]) == [1, 3]).tolist() == [True, False]
    assert x not in (None, "three") and x in {x}


def test_a_masked_array_is_refused_at_any_depth() -> None:
    masked = np.ma.array([1.0, 2.0], mask=[True, False])
    for x in (masked, [masked, masked], ([masked], [masked]), [1.0, np.ma.masked]):
        for call in (as_tensor, lambda x: execute("tf.Neg", x)):
            with pytest.raises(TypeError, match="mask"):
                call(x)


class Producer:
    def __init__(self, always_copies=False):
        self.array, self.always_copies, self.asked = np.arange(4.0), always_copies, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.asked.append(options)
        return self.array.__dlpack__(**options | ({"copy": True} if self.always_copies else {}))


class OldProducer(Producer):
    def __dlpack__(self):
        return self.array.__dlpack__()


def test_from_dlpack_passes_copy_and_device_on_and_copies_once() -> None:
    runtime, producer = gangway.Runtime(), Producer()
    copied = runtime.from_dlpack(producer, copy=True, device="cpu")
    assert producer.asked == [{"max_version": (1, 3), "copy": True, "dl_device": (1, 0)}]
    assert runtime.report().to_dict()["bytes_copied"] == 0
    shared = runtime.from_dlpack(producer, copy=False)
    producer.array[0] = 9
    assert (copied.numpy()[0], shared.numpy()[0]) == (0, 9)
    with pytest.raises(BufferError, match="producer made a copy"):
        from_dlpack(Producer(always_copies=True), copy=False)


def test_from_dlpack_does_what_the_producer_cannot() -> None:
    old, theirs = OldProducer(), torch.arange(4.0)
    copies = [from_dlpack(x, copy=True, device="cpu") for x in (old, theirs, old.array)]
    old.array[0] = theirs[0] = 9
    assert [each.numpy()[0] for each in copies] == [0] * 3


def test_an_array_that_cannot_be_had_without_a_copy_raises_value_error() -> None:
    for x, dtype in (
        (as_tensor(["a"]), None),
        (as_tensor(torch.ones(2, dtype=torch.cfloat).conj()), None),
    ):
        with pytest.raises(ValueError):
            np.asarray(x, dtype, copy=False)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(as_tensor([1.0]), np.int32, copy=False)


@pytest.mark.parametrize("make", [torch.ones, lambda size: as_tensor([1.0] * size)])
def test_a_kernels_warning_is_a_python_warning(make, capfd) -> None:
    with pytest.warns(UserWarning, match="degrees of freedom") as caught:
        execute("aten::var.correction", make(1), None, correction=1).numpy()
    assert caught[0].filename == __file__ and capfd.readouterr().err == ""


def test_a_broadcast_of_too_many_strings_is_refused() -> None:
    with pytest.raises(MemoryError, match="1099511627776 strings"):
        as_tensor(np.broadcast_to(np.array(b"a"), 2**40))


def test_a_function_makes_a_variable_from_its_first_argument() -> None:
    def accumulator():
        made = []

        def accumulate(x):
            if not made:
                made.append(tf.Variable(2 * x))
            return made[0].assign_add(x) + 0

        return accumulate

    ours, theirs = gangway.tensorflow.function(accumulator()), tf.function(accumulator())
    for x in ([1.0, 2.0], [3.0, 4.0], [5.0, 6.0]):
        assert np.array_equal(ours(tf.constant(x)), theirs(tf.constant(x)))
