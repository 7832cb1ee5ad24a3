"""What needs the checkout's build and its tools: run-cuda, versions, and the kernels' code."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import gangway
from gangway._config import TORCH

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(gangway.__file__).parents[2]
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"


def run(*command, **env):
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, check=False
    )


def run_cuda(*command):
    tool = ROOT / "tools/run_cuda.py"
    return run(sys.executable, tool, BUILD / "gangway", *command, GANGWAY_CUDA_DRIVER="simulated")


def test_run_cuda_fails_on_a_race_that_is_still_queued_at_exit():
    racy = """if True:
        import torch
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            x.neg()"""
    result = run_cuda("python", "-c", racy)
    assert result.returncode == 1
    assert re.search(r"1 report:\n  race: aten::fill_.* aten::neg", result.stderr)


@pytest.mark.parametrize(("command", "status"), [("true", 0), ("false", 1), ("no-such-one", 127)])
def test_run_cuda_gives_the_commands_status(command, status):
    assert run_cuda(command).returncode == status


def test_beside_another_pytorch_the_plugin_names_both():
    program = "gangway.Runtime()._bridge.load_plugin('torch', 0)"
    toolchain_python = Path(os.environ["CONDA_PREFIX"]) / "bin/python"
    script = f"import torch, gangway; print(torch.__version__, flush=True); {program}"
    result = run(toolchain_python, "-c", script)
    other = ".".join(result.stdout.split(".")[:2])
    if other == TORCH:  # Another build of the same version has to work.
        assert result.returncode == 0, result.stderr
    else:
        assert result.returncode == 1
        assert f"built for PyTorch {TORCH}, and this process has PyTorch {other}." in result.stderr


@pytest.mark.simulator
def test_python_says_why_a_gpu_cannot_be_used():
    script = """if True:
        import ctypes, gangway, numpy
        ctypes.CDLL("libcuda.so.1").gw_sim_set_driver_version(11080)
        assert gangway.as_tensor(numpy.ones(1)).shape == (1,)
        gangway.convert(numpy.ones(1), "gangway", device="gpu:0")"""
    errors = run(sys.executable, "-c", script, GANGWAY_CUDA_DRIVER="").stderr
    assert re.search(r"RuntimeWarning: Gangway cannot use the GPU: .* is for CUDA 11.8", errors)
    assert re.search(r"no device .gpu:0.* is for CUDA 11.8", errors.splitlines()[-1])


@pytest.mark.parametrize("header", ["gpu_runtime/kernels", "bridge/plugins/reference/elementwise"])
def test_the_oldest_cuda_12_can_assemble_the_embedded_ptx(header, tmp_path):
    ptxas = NVIDIA / "cuda_nvcc/bin/ptxas"
    assert "release 12.0" in run(ptxas, "--version").stdout
    text = (BUILD / f"{header}.ptx.h").read_text()
    (tmp_path / "in.ptx").write_text(text[text.index('R"ptx(') + 6 : text.rindex(')ptx"')])
    for gpu in ("sm_75", "sm_90"):
        result = run(ptxas, "-arch", gpu, tmp_path / "in.ptx", "-o", tmp_path / "out")
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
def test_the_kernels_machine_code_has_wide_accesses_and_no_division_or_spill(gpu):
    fatbin, tools = BUILD / "gpu_runtime/kernels.fatbin", NVIDIA / "cu13/bin"
    listing = run(tools / "cuobjdump", "-sass", "-arch", gpu, fatbin, PATH=str(tools)).stdout
    kernels = {code.split()[0]: code for code in listing.split("Function : ")[1:]}
    assert len(kernels) == 13
    for name, code in kernels.items():
        assert "STG.E.128" in code, name
        # A gather's neighbouring elements are not neighbours in its source.
        assert "LDG.E.128" in code or name.startswith("gw_gather"), name
        # A division starts from a reciprocal, and a spill goes to local memory.
        assert not re.search(r"\b(MUFU|I2F|LDL|STL)\b", code), name
