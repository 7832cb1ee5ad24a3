"""Checks that includes go one way. docs/architecture.md has the map that this holds the code to."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

# Lowest first. A file may include those of its own folder, and of the ones before it.
ORDER = [
    "host_runtime/include",
    *(f"host_runtime/*/{part}" for part in ("base", "memory", "tensor", "async", "kernels")),
    *(f"registry/{part}" for part in ("include", "internal", "src")),
    *(f"gpu_runtime/{part}" for part in ("include", "internal", "src", "simulator")),
    *(f"bridge/{part}" for part in ("include", "internal")),
    *(
        f"bridge/src/{part}"
        for part in ("legacy", "schedule", "handlers", "checks", "dispatch", "api")
    ),
    "bridge/plugins/sdk",
    "bridge/plugins/*",
    "bridge/testing",
    "bridge/frontends",
    "gpu_runtime/simulator/aten",
    "python",
    "tools",
]
# All that a plugin sees of the library.
C_HEADERS = ("plugin_abi.h", "c_types.h", "simulator.h")
# What is compiled against PyTorch besides its plugin, and all that it sees besides.
FRONT_ENDS = ("/bridge/frontends", "/python/src/torch", "/python/src/torch_objects.h")
FRONT_END_HEADERS = (*C_HEADERS, "intercept_abi.h")


def _folder(file: PurePosixPath) -> PurePosixPath | None:
    return next((f for f in file.parents for pattern in ORDER if f.match(f"/{pattern}")), None)


def _rank(folder: PurePosixPath) -> int:
    return next(i for i, pattern in enumerate(ORDER) if folder.match(f"/{pattern}"))


def fault(source: str, header: str) -> str | None:
    """Why one file must not include the other. Both paths are from the checkout's root."""
    file, included = PurePosixPath("/", source), PurePosixPath("/", header)
    own, theirs = _folder(file), _folder(included)
    if own is None or theirs is None:
        return "its folder has no place in tools/layers.py"
    if _rank(theirs) > _rank(own):
        return "that folder is above its own"
    if "include" in file.parts and "include" not in included.parts:
        return "a public header includes only public ones"
    if "src" in included.parts and included.parts[1] != file.parts[1]:
        return "that is another layer's src/"
    is_plugin = file.is_relative_to("/bridge/plugins")
    if is_plugin and theirs != own and theirs.name != "sdk" and included.name not in C_HEADERS:
        return "a plugin sees only the SDK and the C headers"
    visible = (*FRONT_ENDS, "/bridge/plugins/sdk", "/bridge/plugins/torch")
    is_visible = included.name in FRONT_END_HEADERS or any(map(included.is_relative_to, visible))
    if any(map(file.is_relative_to, FRONT_ENDS)) and not is_visible:
        return "a front end sees only its framework's plugin and the C headers"
    return None


def faults(root: Path, files: Iterable[Path]) -> Iterator[str]:
    """Of the product's own code. Tests, benchmarks and examples may include anything."""
    names = {str(file.relative_to(root)) for file in files}
    public = {name.split("/include/")[1]: name for name in names if "/include/" in name}
    for source in sorted(names):
        if source.startswith(("tests/", "benchmarks/", "examples/")):
            continue
        for text in re.findall(r'^#include "(.*)"', (root / source).read_text(), re.MULTILINE):
            beside = str((root / source).parent.joinpath(text).resolve().relative_to(root))
            header = next((n for n in (beside, text, public.get(text)) if n in names), None)
            if header and (why := fault(source, header)):
                yield f"{source} must not include {header}: {why}"
