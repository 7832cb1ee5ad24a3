"""What takes a process of its own: imports, signals, forks and exit."""

import subprocess
import sys
import textwrap
from pathlib import Path


def run(script: str, status: int = 0) -> str:
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=300, check=False, cwd=Path(__file__).parent
    )
    assert result.returncode == status, result.stderr
    return result.stdout


def test_no_framework_is_imported_until_needed_and_exit_drops_pending_work() -> None:
    output = run("""
        import atexit, os, sys
        atexit.register(lambda: print(gangway.execute("aten::add_.Tensor", small, 1).numpy()))
        import gangway, numpy as np
        small = gangway.as_tensor(np.ones(1))
        small.numpy(), gangway.report()
        assert not {"torch", "tensorflow"} & set(sys.modules)
        gangway.execute("aten::add_.Tensor", small, 1).numpy()
        assert "tensorflow" not in sys.modules
        if os.fork() == 0:
            gangway.execute("aten::add_.Tensor", small, 1).numpy()
            os._exit(0)
        assert os.wait()[1] == 0

        import torch
        x = gangway.convert(torch.from_numpy(np.eye(1000)), "gangway", copy=True)
        live = gangway.convert(np.ones(4), "torch"), gangway.Runtime().as_tensor(np.ones(1))
        for _ in range(3000):
            x = gangway.execute("aten::mm", x, x)
    """)
    assert output == "[3.]\n"


def test_waits_answer_ctrl_c_and_exit_leaves_an_op_that_never_ends() -> None:
    output = run(
        """
        import tensorflow as tf
        import os, signal, sys, gangway, numpy as np
        from gate import Gate, private
        gate = Gate([1], np.float64)
        never, x = gate.tensor, private(np.ones(1))
        reader = gangway.execute("tf.Sub", x, never)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for wait in (never.numpy, x.numpy, lambda: gangway.execute("tf.Sub", never, np.ones(1))):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        if os.fork() == 0:
            for wait in (never.numpy, x.numpy, lambda: gangway.convert(x, "numpy")):
                try:
                    wait()
                    os._exit(1)
                except RuntimeError as error:
                    assert "forked" in str(error)
            os._exit(0)
        assert os.wait()[1] == 0
        assert "torch" not in sys.modules
        print(gangway.execute("aten::neg", tf.ones(1)).numpy())

        import torch
        written = torch.ones(1, dtype=torch.float64)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            gangway.execute("aten::add_.Tensor", written, never)
        except KeyboardInterrupt:
            with gangway.torch.dispatch():
                print(written.neg_().item())
        sys.exit(3)
        """,
        status=3,
    )
    assert output == "interrupted\n" * 3 + "[-1.]\n-1.0\n"


def test_ctrl_c_leaves_an_op_that_blocks_and_its_failure_is_heard_later() -> None:
    output = run("""
        import signal, time, gangway, tensorflow as tf
        runtime, queue = gangway.Runtime(), tf.queue.FIFOQueue(1, [tf.float64])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        runtime.execute("tf.QueueSizeV2", queue.queue_ref)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            runtime.execute("tf.QueueDequeueV2", queue.queue_ref, component_types=[tf.float64])
        except KeyboardInterrupt:
            queue.close()
        try:
            for _ in range(1000):
                runtime.synchronize()
                time.sleep(0.01)
        except ValueError as error:
            print(error)
    """)
    assert "tf.QueueDequeueV2" in output
    assert "is closed" in output


def test_exit_survives_a_daemon_thread_that_is_inside_gangway() -> None:
    run("""
        import threading, gangway, numpy as np
        x, started = np.eye(300), threading.Event()
        def convert():
            while True:
                gangway.convert(x, "numpy", copy=True)
                started.set()
        threading.Thread(target=convert, daemon=True).start()
        started.wait()
    """)


def test_an_op_that_has_returned_holds_nothing_that_could_stop_the_next_write() -> None:
    output = run("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Waking preempts the worker.
        import gangway, torch
        x = torch.zeros(1 << 15)  # too large for an op to run on this thread
        for _ in range(3000):
            gangway.execute("tf.Identity", x)
            gangway.execute("aten::add_.Tensor", x, 1)
        print(int(x[0]))
    """)
    assert output == "3000\n"
