"""The frameworks whose ops Gangway runs, and the versions that it has been tested with."""

import re
from dataclasses import dataclass


def minor_of(version: str) -> tuple[int, ...]:
    """(2, 10) for "2.10.1+cu130"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@dataclass(frozen=True)
class Tested:
    title: str
    oldest: str
    newest: str

    def __contains__(self, version: str) -> bool:
        return minor_of(self.oldest) <= minor_of(version) <= minor_of(self.newest)

    def __str__(self) -> str:
        return f"{self.title} {self.oldest} to {self.newest}"


ONNX_RUNTIME = Tested("ONNX Runtime", "1.19", "1.32")
TESTED = {
    "tensorflow": Tested("TensorFlow", "2.19", "2.22"),
    "torch": Tested("PyTorch", "2.10", "2.16"),
}
