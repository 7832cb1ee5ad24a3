"""Times the Python rows beside their peers, and prints a line of JSON for each, as main.cc does.

Usage: python_rows.py --list | ROW...
"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import repeat
from pathlib import Path
from typing import Any

TURN_NS = 1e6  # or one call, if that is longer
ROW_NS = 3e9
FEWEST_TURNS = 21


@dataclass(frozen=True)
class Contest:
    """Each side does the work once, and returns its result."""

    ours: Callable[[], Any]
    peer: Callable[[], Any]
    # Whether a result is right. The last of every turn is checked, off the clock.
    is_right: Callable[[Any], bool]


# Each row imports only what it uses, so that --list is quick and no idle framework has threads.


def python_import() -> Contest:
    import numpy as np
    import torch

    import gangway

    tvm_ffi = import_module("tvm_ffi")
    x = torch.arange(16.0)

    def is_shared(result: Any) -> bool:
        array = np.from_dlpack(result)
        return bool(array.shape == (16,) and array.ctypes.data == x.data_ptr())

    return Contest(lambda: gangway.from_dlpack(x), lambda: tvm_ffi.from_dlpack(x), is_shared)


def python_round_trip() -> Contest:
    """Gangway adopts an import when it is first used, so this row shows that cost too."""
    import torch

    from gangway import convert, from_dlpack

    tvm_ffi = import_module("tvm_ffi")
    x = torch.arange(16.0)
    return Contest(
        lambda: convert(from_dlpack(x), "torch"),
        lambda: torch.from_dlpack(tvm_ffi.from_dlpack(x)),
        lambda result: bool(result.shape == x.shape and result.data_ptr() == x.data_ptr()),
    )


def python_foreign_op() -> Contest:
    import tensorflow as tf
    import torch
    from torch.utils.dlpack import from_dlpack, to_dlpack

    from gangway import convert, execute

    a, b = torch.arange(16.0), torch.ones(16)
    into_tf, out_of_tf = tf.experimental.dlpack.from_dlpack, tf.experimental.dlpack.to_dlpack
    add = tf.add
    return Contest(
        # Gangway has no kernel of its own for tf.Add, as it has for tf.AddV2.
        lambda: convert(execute("tf.Add", a, b), "torch"),
        lambda: from_dlpack(out_of_tf(add(into_tf(to_dlpack(a)), into_tf(to_dlpack(b))))),
        lambda result: bool(torch.equal(result, a + b)),
    )


def resnet18() -> Contest:
    import torch

    from gangway.torch import dispatch

    sys.path.append(str(Path(__file__).parent.parent / "tests" / "python"))
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, image = import_module("torch_models").ResNet18().eval(), torch.randn(1, 3, 224, 224)
    expected = model(image)

    def bridged() -> Any:
        with dispatch():
            return model(image)

    return Contest(bridged, lambda: model(image), lambda y: bool(torch.allclose(y, expected)))


def mobilenet_v2() -> Contest:
    import keras
    import numpy as np
    import tensorflow as tf

    from gangway.tensorflow import function

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    # With Keras's initial variances of one, the activations would vanish and any result would do.
    images = tf.random.normal((2, 224, 224, 3))
    for layer in model.layers:
        layer.momentum = 0.0
    model(images, training=True)
    image, bridged = images[:1], function(model)
    expected = model(image).numpy()
    return Contest(
        lambda: bridged(image),
        lambda: model(image),
        lambda y: bool(expected.std() > 0.01 and np.allclose(y, expected, atol=1e-4)),
    )


ROWS: dict[str, tuple[str, Callable[[], Contest]]] = {
    "python_import": ("tvm_ffi.from_dlpack", python_import),
    "python_round_trip": ("tvm_ffi.from_dlpack, then torch.from_dlpack", python_round_trip),
    "python_foreign_op": ("tf.experimental.dlpack around tf.add", python_foreign_op),
    "resnet18": ("PyTorch eager", resnet18),
    "mobilenet_v2": ("Keras eager", mobilenet_v2),
}


def ns_per_call(contest: Contest, work: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter_ns()
    for _ in repeat(None, calls - 1):
        work()
    result = work()
    elapsed = time.perf_counter_ns() - start
    if not contest.is_right(result):
        sys.exit(f"error: a wrong result: {result}")
    return elapsed / calls


def calls_per_turn(contest: Contest, work: Callable[[], Any]) -> int:
    """Runs the work until it has warmed up, and gives the calls that fill a turn."""
    ns_per_call(contest, work, 3)
    calls = 1
    while ns_per_call(contest, work, calls) * calls < TURN_NS:
        calls *= 2
    return calls


def measure(contest: Contest) -> tuple[float, float]:
    """The medians of the two sides, which take turns."""
    calls_per_turn(contest, contest.ours)
    calls = calls_per_turn(contest, contest.peer)
    gc.freeze()  # A collection would walk the frameworks' modules, in one side's turn.
    ours: list[float] = []
    peer: list[float] = []
    spent = 0.0
    while spent < ROW_NS or len(ours) < FEWEST_TURNS:
        ours.append(ns_per_call(contest, contest.ours, calls))
        peer.append(ns_per_call(contest, contest.peer, calls))
        spent += (ours[-1] + peer[-1]) * calls
    return statistics.median(ours), statistics.median(peer)


def main(names: list[str]) -> None:
    for name in names:
        if name == "--list":
            print(*ROWS, sep="\n")
        elif name in ROWS:
            peer, set_up = ROWS[name]
            ours_ns, peer_ns = measure(set_up())
            row = {"name": name, "ours_ns": round(ours_ns, 1), "peer": peer}
            row |= {"peer_ns": round(peer_ns, 1), "ratio": round(ours_ns / peer_ns, 3)}
            print(json.dumps(row), flush=True)
        else:
            sys.exit(f"error: there is no row {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
