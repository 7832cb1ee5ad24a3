"""Back-pressure, traces and multiprocessing."""

import json
from pathlib import Path

import numpy as np
import pytest
from process_test import run

import gangway


def test_a_trace_is_json_with_each_op(tmp_path: Path) -> None:
    path = tmp_path / "trace.json"
    for _ in range(2):  # the second takes over the file
        runtime = gangway.Runtime(trace_path=path)
        runtime.execute("aten::neg", np.ones(3))
        runtime.synchronize()
        events = json.loads(path.read_bytes())["traceEvents"]
        assert [event["name"] for event in events if event.get("cat") == "op"] == ["aten::neg"]
        del runtime
    with pytest.raises(RuntimeError, match=r"cannot write the trace.*No such file"):
        gangway.Runtime(trace_path=tmp_path / "missing" / "trace.json")


def test_back_pressure_answers_ctrl_c_and_forked_children_finish(tmp_path: Path) -> None:
    path = tmp_path / "trace.json"
    output = run(f"""
        import multiprocessing, signal, gangway, numpy as np, tensorflow as tf
        from gate import Gate, private

        def in_child(function):
            child = multiprocessing.get_context("fork").Process(target=function)
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0

        def refused(function):
            try:
                function()
            except RuntimeError as error:
                return "forked" in str(error)

        traced = gangway.Runtime(trace_path={str(path)!r})
        traced.execute("tf.Neg", np.ones(1))
        big = gangway.as_tensor(np.ones((600, 600), np.float32))
        square = gangway.execute("tf.MatMul", big, big)
        square.numpy()

        def after_idle():
            assert square.numpy()[0, 0] == 600
            assert refused(lambda: gangway.execute("tf.MatMul", big, big).numpy())

        in_child(after_idle)

        gate = Gate([0], np.float64)
        x, one, issued = gate.tensor, private(np.ones(1)), 0

        def interrupt_once_held(*_):
            if issued >= 4095 and interrupt_once_held.seen == issued:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
            interrupt_once_held.seen = issued

        interrupt_once_held.seen = None
        signal.signal(signal.SIGALRM, interrupt_once_held)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        try:
            while issued < 5000:
                x = gangway.execute("tf.AddV2", x, one)
                issued += 1
        except KeyboardInterrupt:
            print(issued)

        def after_busy():
            assert refused(x.numpy) and refused(traced.synchronize)
            assert gangway.convert(np.ones(2), "numpy", copy=True).sum() == 2

        in_child(after_busy)
        gate.open()
        print(x.numpy())
    """)
    assert output == "4095\n[4095.]\n"
    assert "tf.Neg" in [event["name"] for event in json.loads(path.read_bytes())["traceEvents"]]
