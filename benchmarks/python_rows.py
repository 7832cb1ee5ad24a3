"""Times the Python rows beside their peers, and prints a line of JSON for each, as main.cc does.

Usage: python_rows.py --list | ROW...
"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
    # What each of our turns runs inside, which is entered off the clock.
    our_scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    # A pause before each turn, in which the other side's idle workers stop spinning.
    rest_s: float = 0


# Each row imports only what it uses, so that --list is quick and no idle framework has threads.


def python_round_trip() -> Contest:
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


def dispatched(work: Callable[[], Any]) -> Contest:
    """The same PyTorch code, under `dispatch()` and not."""
    import torch

    from gangway.torch import dispatch

    torch.set_grad_enabled(False)
    expected = work().clone()
    return Contest(lambda: work(), lambda: work(), lambda y: torch.allclose(y, expected), dispatch)


def small_ops() -> dict[str, Callable[[], Any]]:
    import torch

    a, b, out = torch.arange(16.0).reshape(4, 4), torch.ones(4, 4), torch.empty(4, 4)
    zeros, index = torch.zeros(4, 4), torch.tensor([2, 0])
    return {
        "t": lambda: a.t(),
        "view": lambda: a.view(16),
        "select": lambda: a.select(0, 1),
        "sum": lambda: a.sum(1),
        "softmax": lambda: a.softmax(1),
        "cat": lambda: torch.cat([a, b]),
        "index_select": lambda: a.index_select(0, index),
        "sub_": lambda: a.sub_(zeros),
        "sub_out": lambda: torch.sub(a, b, out=out),
        "mm": lambda: a @ b,
    }


def dispatch_small() -> list[Contest]:
    return [dispatched(op) for op in small_ops().values()]


def dispatch_native(op: str, size: int) -> Contest:
    import torch

    a, b = torch.randn(size), torch.randn(size)
    return dispatched((lambda: a + b) if op == "add" else a.relu)


def test_models() -> Any:
    import torch

    sys.path.append(str(Path(__file__).parent.parent / "tests" / "python"))
    torch.manual_seed(0)
    return import_module("torch_models")


def gpt2_tiny() -> Contest:
    import torch

    model, prompt = test_models().TinyGPT2().eval(), torch.arange(8)[None]
    return dispatched(lambda: model.generate(prompt, 16))


def resnet18() -> Contest:
    import torch

    model, image = test_models().ResNet18().eval(), torch.randn(1, 3, 224, 224)
    return dispatched(lambda: model(image))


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


def minilm_onnx(batch: int, length: int) -> Contest:
    import numpy as np
    import onnxruntime

    from gangway.onnx import Backend

    download = import_module("huggingface_hub").hf_hub_download
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, prepared = onnxruntime.InferenceSession(path, options), Backend.prepare(path)
    expected = session.run(None, inputs)[0]
    return Contest(
        lambda: prepared.run(inputs),
        lambda: session.run(None, inputs),
        lambda outputs: bool(np.allclose(outputs[0], expected, atol=2e-5)),
        rest_s=0.15,
    )


# A row of several contests shows its worst.
ROWS: dict[str, tuple[str, Callable[[], Contest | list[Contest]]]] = {
    "python_round_trip": ("tvm_ffi.from_dlpack, then torch.from_dlpack", python_round_trip),
    "python_foreign_op": ("tf.experimental.dlpack around tf.add", python_foreign_op),
    "dispatch_small": ("plain PyTorch", dispatch_small),
    "dispatch_small_add": ("plain PyTorch", lambda: dispatch_native("add", 16)),
    "dispatch_large_add": ("plain PyTorch", lambda: dispatch_native("add", 1 << 20)),
    "dispatch_large_relu": ("plain PyTorch", lambda: dispatch_native("relu", 1 << 20)),
    "gpt2_tiny": ("plain PyTorch", gpt2_tiny),
    "resnet18": ("PyTorch eager", resnet18),
    "mobilenet_v2": ("Keras eager", mobilenet_v2),
    "minilm_onnx": ("a whole-model session", lambda: minilm_onnx(8, 128)),
    "minilm_onnx_short": ("a whole-model session", lambda: minilm_onnx(1, 16)),
}


def ns_per_call(contest: Contest, work: Callable[[], Any], calls: int) -> float:
    if contest.rest_s:
        time.sleep(contest.rest_s)
        work()
    with contest.our_scope() if work is contest.ours else nullcontext():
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


def measure(contest: Contest, budget_ns: float) -> tuple[float, float]:
    """The medians of the two sides, which take turns."""
    calls_per_turn(contest, contest.ours)
    calls = calls_per_turn(contest, contest.peer)
    gc.freeze()  # A collection would walk the frameworks' modules, in one side's turn.
    ours: list[float] = []
    peer: list[float] = []
    spent = 0.0
    while spent < budget_ns or len(ours) < FEWEST_TURNS:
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
            made = set_up()
            contests = made if isinstance(made, list) else [made]
            times = [measure(contest, ROW_NS / len(contests)) for contest in contests]
            ours_ns, peer_ns = max(times, key=lambda pair: pair[0] / pair[1])
            row = {"name": name, "ours_ns": round(ours_ns, 1), "peer": peer}
            row |= {"peer_ns": round(peer_ns, 1), "ratio": round(ours_ns / peer_ns, 3)}
            print(json.dumps(row), flush=True)
        else:
            sys.exit(f"error: there is no row {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
