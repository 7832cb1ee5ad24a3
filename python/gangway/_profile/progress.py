"""What a long run is doing, on one line of a terminal."""

import sys
import threading
import time
from typing import Self

from gangway._runtime import Runtime

_INTERVAL = 0.5  # seconds
_CLEAR = "\r\x1b[K"


class Progress:
    """Shows nothing unless stderr is a terminal, or before the first interval is over."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._stage = ""
        self._lock = threading.Lock()
        self._shown = False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        self.stage("")

    def stage(self, what: str) -> None:
        """With nothing, the line stays clear for others to write on."""
        with self._lock:
            self._stage = what
            if self._shown:
                print(_CLEAR, end="", file=sys.stderr, flush=True)
            self._shown = False

    def note(self, text: str) -> None:
        """Prints a line that stays, terminal or not."""
        with self._lock:
            print(_CLEAR * self._shown + text, file=sys.stderr, flush=True)
            self._shown = False

    def _show(self) -> None:
        start = time.monotonic()
        while not self._done.wait(_INTERVAL):
            report = self._runtime.report().to_dict()
            ops = report["native_ops"] + report["fallback_ops"]
            counts = f"{time.monotonic() - start:.0f} s" + f", {ops:,} ops" * bool(ops)
            with self._lock:
                if self._stage:
                    print(f"{_CLEAR}{self._stage} ({counts})", end="", file=sys.stderr, flush=True)
                    self._shown = True
