"""Runs every Python snippet of the manual as it stands. One may use the names in `given`."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import gangway

ROOT = Path(__file__).resolve().parents[2]
DEVICES = ROOT / "docs" / "devices.md"
SNIPPETS = {
    f"{page.name}:{number}": snippet
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if page != DEVICES
    for number, snippet in enumerate(
        re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE), 1
    )
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs(name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    given: dict[str, Any] = {"gangway": gangway, "np": np, "torch": torch}
    given |= {"x": np.arange(4, dtype=np.int32)}
    given |= {"model": torch.nn.Conv2d(3, 2, 1), "images": torch.ones(1, 3, 2, 2)}
    exec(compile(SNIPPETS[name], name, "exec"), given)


def test_the_page_on_devices_leads_to_a_model_that_trains(tmp_path: Path) -> None:
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", DEVICES.read_text(), re.DOTALL | re.MULTILINE)
    first = dict(reversed(blocks))
    (tmp_path / "npu.c").write_text(first["c"])
    path = f"{Path(gangway.__file__).parents[2] / 'tools'}:{os.environ['PATH']}"
    for command in (["sh", "-ec", first["sh"]], [sys.executable, "-c", first["python"]]):
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
