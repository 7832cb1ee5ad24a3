"""Compiles what has to match the installed PyTorch: its plugin, and the module `_aten`.

PyTorch has no stable interface to its dispatcher, so the package has their sources. Nothing here
imports PyTorch.
"""

import contextlib
import hashlib
import importlib.util
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from gangway import _build_cache, _config
from gangway._versions import TESTED, minor_of

PLUGIN, MODULE = "libgangway_torch.so", "_aten.so"
_SOURCES = Path(__file__).parent / "_torch_sources"
_PLUGIN_SOURCES = _SOURCES / "bridge/plugins/torch"
_FOLDERS = ("bridge/plugins/torch", "bridge/frontends/torch", "python/src/torch")
HEADERS = (_SOURCES / "bridge/include", _SOURCES)  # Gangway's in C, and DLPack's
_FAILURE = "failure.txt"
_failures: dict[str, str] = {}  # of this process, by the name of the build


class BuildError(ImportError):
    """Says why, and what to do."""


@dataclass(frozen=True)
class Torch:
    """The PyTorch that `import torch` would give."""

    folder: Path
    version: str

    @staticmethod
    def find() -> "Torch | None":
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            return None
        folder = Path(spec.origin).parent.resolve()
        return Torch(folder, runpy.run_path(str(folder / "version.py"))["__version__"])

    @property
    def is_prebuilt(self) -> bool:
        return minor_of(self.version) == minor_of(_config.TORCH)

    def build_name(self) -> str:
        """Differs if anything does that goes into a build."""
        library = self.folder / "lib/libtorch_python.so"
        size = library.stat().st_size if library.exists() else 0
        facts = (_config.VERSION, self.folder, size, sysconfig.get_config_var("SOABI"))
        digest = hashlib.sha256(repr(facts).encode())
        for folder in (*_FOLDERS, "bridge/include"):
            for source in sorted((_SOURCES / folder).rglob("*.[ch]*")):
                digest.update(source.read_bytes())
        return f"torch-{self.version}-{digest.hexdigest()[:12]}"

    def built(self) -> Path | None:
        """The folder of an earlier build. Raises BuildError if that failed, and would again."""
        folder = _build_cache.find(self.build_name())
        return folder and _unless_failed(folder)

    def build(self, *, ahead_of_time: bool = False) -> Path:
        """The folder that has PLUGIN and MODULE. Raises BuildError."""
        name = self.build_name()
        if ahead_of_time:  # The cause of a failure may have been put right.
            for root in _build_cache.roots():
                if (root / name / _FAILURE).exists():
                    shutil.rmtree(root / name, ignore_errors=True)
        elif folder := self.built():
            return folder
        if name in _failures and not ahead_of_time:
            raise BuildError(_failures[name])
        roots = _build_cache.roots(environment_first=ahead_of_time)
        try:
            return _unless_failed(_build_cache.make(name, roots, self._compile))
        except OSError as error:
            _failures[name] = str(self._cannot(f"{error}."))
        except BuildError as error:
            _failures[name] = str(error)
        raise BuildError(_failures[name])

    def _cannot(self, why: str) -> BuildError:
        return BuildError(f"Gangway cannot build its plugin for PyTorch {self.version}: {why}")

    def compiler(self) -> list[str]:
        if minor_of(self.version) < minor_of(TESTED["torch"].oldest):
            raise self._cannot(f"it is too old. Install {TESTED['torch']}.")
        elsewhere = "or run `gangway build` where this environment is made."
        compiler = shlex.split(os.environ.get("CXX", "")) or [
            next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")
        ]
        if not shutil.which(compiler[0]):
            raise self._cannot(
                f"there is no C++ compiler named {compiler[0]}. Install g++ 12 or later, set CXX "
                f"to one, {elsewhere}"
            )
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise self._cannot(f"Python.h is missing. Install python3-dev or its like, {elsewhere}")
        return compiler

    def _commands(self) -> list[tuple[list[Path], list[str]]]:
        """The sources of each library, which are compiled as one, and its command."""
        lib = self.folder / "lib"
        common = [
            *self.compiler(),
            *("-std=c++20", "-O2", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS", "-w", "-Wfatal-errors"),
            *("-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-pthread", "-s"),
            *(f"-I{folder}" for folder in (*HEADERS, _SOURCES / "bridge/plugins/sdk/include")),
            *(f"-I{self.folder / 'include'}", f"-I{sysconfig.get_path('include')}"),
            # Where conda has the headers that PyTorch's include.
            *("-idirafter", f"{sys.base_prefix}/include"),
            *("-x", "c++", "-", "-x", "none", f"-L{lib}", "-Xlinker", f"-rpath={lib}"),
            # Nothing refers to libtorch itself, but in a CUDA build it loads the CUDA kernels.
            *("-Wl,--no-as-needed", "-lc10", "-ltorch_cpu", "-ltorch", "-lshm", "-ldl"),
        ]
        plugin, front_end, module = (sorted((_SOURCES / f).glob("*.cc")) for f in _FOLDERS)
        loader = _PLUGIN_SOURCES / "loader.cc"
        plugin.remove(loader)
        return [
            (plugin + front_end, [*common, "-o", "gangway_aten.so"]),
            ([*module, _PLUGIN_SOURCES / "error.cc"], [*common, "-ltorch_python", "-o", MODULE]),
            ([loader], [*common, "-o", PLUGIN]),
        ]

    def _compile(self, folder: Path, lock: int) -> None:
        commands = self._commands()
        print(
            f"gangway: building the plugin for PyTorch {self.version}, once, in {folder.parent}. "
            "It takes about a minute.",
            file=sys.stderr,
            flush=True,
        )
        log = folder / "log.txt"
        with contextlib.ExitStack() as stack, log.open("a") as output:
            compilers = []
            for sources, command in commands:
                compiler = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=os.environ | {"TMPDIR": str(folder)},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock],
                    process_group=0,
                )
                stack.callback(_stop, compiler)
                assert compiler.stdin is not None
                with contextlib.suppress(BrokenPipeError), compiler.stdin as unit:
                    unit.writelines(b'#include "%s"\n' % os.fsencode(each) for each in sources)
                compilers.append(compiler)
            status = next(filter(None, (compiler.wait() for compiler in compilers)), 0)
        if status != 0:
            self._fail(folder, commands[0][1][0], status, log.read_text(errors="replace"))

    def _fail(self, folder: Path, compiler: str, status: int, log: str) -> None:
        lines = log.strip().splitlines()
        cause = next((line for line in lines if "error" in line), " ".join(lines[-1:]))
        kept = folder.with_suffix(".log")
        kept.write_text(log)
        why = f"{compiler} ended with {status}: {cause}\n{kept} has the rest. "
        if self.version in TESTED["torch"]:
            raise self._cannot(
                f"{why}It needs g++ 12 or later, which CXX can name, and 2 GB of memory."
            )
        error = self._cannot(
            f"{why}It has been tested with {TESTED['torch']}. Install one of those or a later "
            "Gangway, or try again with `gangway build`."
        )
        # Every process would spend as long on finding that out.
        (folder / _FAILURE).write_text(str(error))


def _unless_failed(folder: Path) -> Path:
    if (folder / _FAILURE).exists():
        raise BuildError((folder / _FAILURE).read_text())
    return folder


def _stop(compiler: "subprocess.Popen[bytes]") -> None:
    if compiler.poll() is None:
        os.killpg(compiler.pid, signal.SIGKILL)
        compiler.wait()
