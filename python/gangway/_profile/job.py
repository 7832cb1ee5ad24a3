"""What running a model takes and gives, whatever its framework."""

from dataclasses import dataclass
from pathlib import Path

from gangway._numpy import Array
from gangway._profile.files import Kind
from gangway._profile.inputs import Inputs
from gangway._profile.progress import Progress
from gangway._runtime import Runtime

Outputs = tuple[list[Array], list[Array]]  # through the runtime, and in the framework alone

IMPORT_HINT = "If it needs code of your own, name its module with --import MODULE."


@dataclass(frozen=True)
class Job:
    kind: Kind
    path: Path
    inputs: Inputs
    runtime: Runtime
    progress: Progress


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
