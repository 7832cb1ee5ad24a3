"""Tests how `python -m gangway profile` runs an exported PyTorch program."""

# mypy: allow-subclassing-any

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import gangway
from gangway.__main__ import main
from gangway._profile import torch as profile
from gangway._profile.files import Kind
from gangway._profile.inputs import Inputs
from gangway._profile.job import Job
from gangway._profile.progress import Progress


def run(path: Path, arrays: list[Any], runtime: gangway.Runtime) -> Any:
    inputs = Inputs([])
    inputs.arrays = arrays
    return profile.run(Job(Kind.EXPORTED_PROGRAM, path, inputs, runtime, Progress(runtime)))


class Stateful(torch.nn.Module):
    """Writes an input and its buffers, draws random numbers, and takes more than tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(4, 3)
        self.norm = torch.nn.BatchNorm1d(3)

    def forward(self, x: torch.Tensor, scale: int, *, rows: torch.Tensor) -> Any:
        y = self.norm(x.sub_(1) + self.table(rows)) * scale
        return {"y": torch.dropout(y, 0.5, True), "mean": self.norm.running_mean.bfloat16(), "x": x}


@pytest.fixture(scope="module", params=["with examples", "without examples"])
def program(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    batch = {0: torch.export.Dim("batch", min=2)}
    exported = torch.export.export(
        Stateful(),
        (torch.ones(5, 3), 2),
        {"rows": torch.ones(5, dtype=torch.int64)},
        dynamic_shapes={"x": batch, "scale": None, "rows": batch},
    )
    if request.param == "without examples":
        exported.example_inputs = None
    path = tmp_path_factory.mktemp("program") / "stateful.pt2"
    torch.export.save(exported, path)
    return path


@pytest.mark.parametrize("given", [False, True], ids=["generated", "given"])
def test_a_program_matches_pytorch_and_only_its_ops_are_reported(
    program: Path, given: bool
) -> None:
    runtime = gangway.Runtime()
    inputs: list[Any] = [np.full((4, 3), 3, np.float32), np.arange(4)] if given else []
    actual, expected = run(program, inputs, runtime)
    assert len(actual) == 3
    for got, wanted in zip(actual, expected, strict=True):
        assert got.tobytes() == wanted.tobytes()
    assert not given or actual[2].tolist() == [[2] * 3] * 4
    report = runtime.report().to_dict()
    assert report["native_ops"] > 0
    assert report["bytes_copied"] == 0
    assert [op["calls"] for op in report["ops"] if op["name"] == "aten::embedding"] == [1]


def test_the_command_prints_the_report(program: Path, capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["profile", str(program), "--json"]) == 0
    assert "aten::embedding" in [op["name"] for op in json.loads(capsys.readouterr().out)["ops"]]


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ([np.ones((4, 3), np.float32)], r"takes 2 tensors \(x, rows\), but was given 1"),
        ([np.ones((4, 3)), np.arange(4)], "input x is torch.float64, not torch.float32"),
        ([np.ones((4, 7), np.float32), np.arange(4)], "PyTorch cannot run .* on these inputs"),
    ],
)
def test_wrong_inputs_are_named(program: Path, inputs: list[Any], text: str) -> None:
    with pytest.raises(ValueError, match=text):
        run(program, inputs, gangway.Runtime())


class Branching(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> Any:
        y = torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a.cos(), (x,))
        loop = torch._higher_order_ops.while_loop
        return loop(lambda i, a: i < 3, lambda i, a: (i + 1, a * 2), (torch.tensor(0), y))[1]


def test_the_ops_inside_control_flow_cross(tmp_path: Path, capsys: Any) -> None:
    x = torch.ones(2, dtype=torch.bfloat16)
    with gangway.torch.dispatch():
        exported = torch.export.export(Branching(), (x,))
        assert torch.equal(Branching()(x), x.sin() * 8)
    torch.export.save(exported, tmp_path / "branching.pt2")
    np.save(tmp_path / "x.npy", gangway.convert(-x, "numpy"))
    assert main(["profile", f"{tmp_path}/branching.pt2", f"{tmp_path}/x.npy", "--json"]) == 0
    ops = {op["name"] for op in json.loads(capsys.readouterr().out)["ops"]}
    assert {"aten::cos", "aten::mul.Tensor"} <= ops
    assert "aten::sin" not in ops
