"""What running a model takes and gives, whatever its framework."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from gangway._numpy import Array
from gangway._profile.files import Kind
from gangway._profile.inputs import Inputs
from gangway._profile.progress import Progress
from gangway._runtime import Runtime

Outputs = tuple[list[Array], list[Array]]  # through the runtime, and in the framework alone


@dataclass(frozen=True)
class Job:
    kind: Kind
    path: Path
    inputs: Inputs
    runtime: Runtime
    progress: Progress
    modules: Sequence[ModuleType] = ()  # that --import named

    def cannot_load(self, framework: str, error: BaseException) -> ValueError:
        return ValueError(
            f"{framework} cannot load {self.path}: {first_line(error)}. If it needs code of your "
            "own, name its module with --import MODULE."
        )

    def cannot_run(self, framework: str, error: Exception) -> ValueError:
        if self.inputs:
            return ValueError(f"{framework} cannot run {self.path} on these inputs: {error}")
        return ValueError(
            f"{framework} cannot run {self.path} on made-up inputs: {first_line(error)}. Give your "
            "own in a .npz file."
        )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
