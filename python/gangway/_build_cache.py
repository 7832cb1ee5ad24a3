"""Folders of things that are built on this machine once, for every process that needs them."""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_MANIFEST = "sizes.json"  # of the folder's other files


def roots(*, environment_first: bool = False) -> list[Path]:
    """Where builds go, the best first. One in the environment goes wherever that does."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gangway")  # noqa: PTH111
    environment = Path(sys.prefix, "var/cache/gangway")
    found = [environment, user] if environment_first else [user, environment]
    if named := os.environ.get("GANGWAY_CACHE"):
        found.insert(0, Path(named).absolute())
    # With no home, the user's is not absolute.
    return [root for root in found if root.is_absolute()] + [_temporary_root()]


def _temporary_root() -> Path:
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError:  # None can be written.
        folder = "/tmp"
    return Path(folder, f"gangway-{os.getuid()}")


def _is_trusted(root: Path) -> bool:
    """Anyone can make the temporary one, and its code would run as this user."""
    if root != _temporary_root():
        return True
    status = root.lstat()
    return (
        stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o22
    )


def is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _MANIFEST).read_text())
        whole = all((folder / name).stat().st_size == size for name, size in sizes.items())
        return whole and _is_trusted(folder.parent)
    except (OSError, ValueError):
        return False


def find(name: str) -> Path | None:
    return next((root / name for root in roots() if is_whole(root / name)), None)


@contextlib.contextmanager
def _lock(name: str, candidates: list[Path]) -> Iterator[tuple[Path, int]]:
    """Gives the first root that can be written, and a descriptor that is the lock on the name."""
    for root in candidates:
        try:
            root.mkdir(0o700 if root == _temporary_root() else 0o777, parents=True, exist_ok=True)
            if not _is_trusted(root) or not os.access(root, os.W_OK):
                continue
            descriptor = os.open(root / f"{name}.lock", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError:
            continue
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(
                    f"gangway: waiting for another process to build {root / name}", file=sys.stderr
                )
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield root, descriptor
        finally:
            os.close(descriptor)
        return
    raise PermissionError(
        f"none of {', '.join(map(str, candidates))} can be written. Set GANGWAY_CACHE to a folder "
        "that can"
    )


def make(name: str, candidates: list[Path], build: Callable[[Path, int], None]) -> Path:
    """Calls `build(folder, lock)` unless someone else has by now. Nobody sees half a build.

    The processes that it starts should inherit `lock`, in case they outlive this one.
    """
    with _lock(name, candidates) as (root, lock):
        folder, partial = root / name, root / f"{name}.partial"
        if is_whole(folder):
            return folder
        for stale in (folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial, lock)
            sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
            (partial / _MANIFEST).write_text(json.dumps(sizes))
            return partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
