"""How pip builds Gangway: by ./dev wheel, so that an install from git gives the very same wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_NOT_SOURCES = (".cache", ".git", "__pycache__", "build", "dist")


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    if sysconfig.get_platform() != "linux-x86_64" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("Gangway needs Linux on x86-64, and a CPython that has the GIL.")
    python = "3.11" if sys.version_info.minor == 11 else "3.12"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"GANGWAY_DIST": folder}
        if subprocess.run(["bash", ROOT / "dev", "wheel", python], env=environment).returncode != 0:
            sys.exit("./dev wheel failed.")
        [wheel] = Path(folder).iterdir()
        shutil.copy(wheel, wheel_directory)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    name = f"gangway-{version}"

    def if_source(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name in _NOT_SOURCES else member

    with tarfile.open(Path(sdist_directory, f"{name}.tar.gz"), "w:gz") as archive:
        archive.add(ROOT, name, filter=if_source)
    return f"{name}.tar.gz"
