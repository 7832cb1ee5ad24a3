"""Installs Gangway from git as pip does, and runs it in fresh environments: ./dev test-install."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support import BUILDING, ROOT, SYSTEM, copy_checkout, run

CACHE = Path(BUILDING["CONDA_PREFIX"]).parent
# With what leads pip and conda to their packages.
PLAIN = {
    name: value
    for name, value in BUILDING.items()
    if not re.search(r"^(CC|CXX|CMAKE_.*|CONDA_PREFIX|PKG_CONFIG_PATH|.*FLAGS)$", name)
} | {"PATH": os.environ["PATH"].replace(f"{BUILDING['CONDA_PREFIX']}/bin:", "")}
NUMPY = "numpy<2.6"  # TensorFlow up to 2.22 does not import with a later one.
PEERS = ("jax", "pandas", "pillow", "pyarrow", "transformers")

MAIN_JOB = """
import gangway, gangway.torch, torch
sums = gangway.execute("tf.Cumsum", torch.arange(4.0), 0)
assert gangway.execute("aten::neg", sums).tolist() == [0, -1, -3, -6]
import tensorflow as tf
gangway.convert(constant := tf.zeros(16), "torch").add_(1)
assert not constant.numpy().any()
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
torch.export.save(torch.export.export(model, (torch.ones(1, 3),)), "model.pt2")
tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(2, "relu")]).save("model.keras")
"""
SUITE = [
    f"tests/python/{name}_test.py"
    for name in (
        "exchange",
        "execute",
        "function",
        "matrix",
        "profile",
        "raw_ops",
        "torch_dispatch",
    )
]


@pytest.fixture(scope="session")
def wheel_for(tmp_path_factory):
    """Gives the wheel that pip makes for a Python, from a repository of the working tree."""
    source = copy_checkout(tmp_path_factory.mktemp("source"))
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "The working tree"]):
        run(*git, *arguments)
    wheels = {}

    def build(python):
        if python not in wheels:
            folder = tmp_path_factory.mktemp("wheel")
            pip = [make_venv(python, folder) / "bin/pip", "wheel", "--no-deps", "-w", folder]
            run(*pip, f"git+{source.as_uri()}", env=PLAIN | {"GANGWAY_CACHE": str(CACHE)})
            [wheels[python]] = folder.glob("*.whl")
        return wheels[python]

    return build


def make_venv(python, folder):
    interpreter = sys.executable
    if python != "3.12":
        tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")))
        options = (
            "--yes",
            "--override-channels",
            "-c",
            "conda-forge",
            "--prefix",
            folder / "python",
        )
        run(tool, "create", *options, f"python={python}", env=PLAIN)
        interpreter = folder / "python/bin/python"
    run(interpreter, "-m", "venv", folder / "venv", env=PLAIN)
    return folder / "venv"


@pytest.fixture
def install(wheel_for, tmp_path):
    """Gives a function that runs a command of a new environment, as its user would."""

    def make(python, *packages):
        venv = make_venv(python, tmp_path)
        wheel = wheel_for("3.11" if python == "3.11" else "3.12")
        run(
            venv / "bin/pip",
            "install",
            "--no-cache-dir",
            "--no-compile",
            wheel,
            *packages,
            env=PLAIN,
        )
        user = {"PATH": f"{venv}/bin:{SYSTEM['PATH']}", "HOME": str(tmp_path)}
        return lambda *command: run(venv / "bin" / command[0], *command[1:], env=user, cwd=tmp_path)

    yield make
    shutil.rmtree(tmp_path)  # Each takes several gigabytes.


@pytest.mark.parametrize(
    ("python", "tag"),
    [("3.11", "cp311-cp311"), pytest.param("3.12", "cp312-abi3", marks=pytest.mark.newest)],
)
def test_the_wheel_stands_alone_and_exports_only_entry_points(wheel_for, tmp_path, python, tag):
    wheel = wheel_for(python)
    assert re.search(rf"-{tag}-.*manylinux_2_28_x86_64\.whl$", wheel.name)
    assert wheel.stat().st_size < 25e6
    zipfile.ZipFile(wheel).extractall(tmp_path)
    binaries = [f for f in tmp_path.rglob("*") if f.is_file() and f.read_bytes()[:4] == b"\x7fELF"]
    assert len(binaries) == 6
    for binary in binaries:
        dynamic = run("readelf", "-d", binary)
        assert str(CACHE) not in dynamic
        for needed in re.findall(r"NEEDED.*\[(.*)\]", dynamic):
            assert re.match(r"lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux", needed), binary
        for symbol in run("nm", "-Dj", "--defined-only", binary).split():
            assert re.match(r"PyInit_|gw_|cu[A-Z]|[^@]*@GLIBC_", symbol), binary


@pytest.mark.parametrize(
    "python", ["3.11", pytest.param("3.12", marks=pytest.mark.newest), "3.13", "3.14"]
)
def test_it_works_with_neither_framework(install, python):
    command = install(python)
    program = "import gangway; print(gangway.as_tensor([[1, 2]])[0, ::-1].tolist())"
    assert command("python", "-c", program) == "[2, 1]\n"
    info = command("gangway", "info")
    assert re.search(r"torch +not installed\n +tensorflow +not installed", info)
    assert " 0 failed" in command("gangway", "check", "reference")


@pytest.mark.parametrize(
    "version",
    [
        "1.19",
        *(pytest.param(f"1.{minor}", marks=pytest.mark.between) for minor in range(20, 32)),
        pytest.param("1.32", marks=pytest.mark.newest),
    ],
)
def test_the_onnx_extra_is_enough(install, wheel_for, version):
    command = install("3.12", f"{wheel_for('3.12')}[onnx]", f"onnxruntime=={version}.*")
    program = """if True:
        import gangway, gangway.onnx, numpy, onnx
        print(gangway.execute("onnx.Softmax", numpy.ones(2, "f"), axis=-1).tolist())
        for dtype in ("int4", "uint2", "int2", "float8_e8m0fnu"):
            try:
                narrow = gangway.execute("onnx.Cast", numpy.ones(5, "f"), to=dtype)
                assert (narrow.dtype, narrow.tolist()) == (dtype, [1] * 5), narrow
                assert gangway.execute("onnx.Cast", narrow.numpy(), to="int8").tolist() == [1] * 5
            except (BufferError, ValueError, NotImplementedError):
                pass  # This version lacks it.
        text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) {y = Neg(x)}'
        onnx.save(onnx.parser.parse_model(text), "model.onnx")"""
    assert command("python", "-c", program) == "[0.5, 0.5]\n"
    assert "The outputs match" in command("gangway", "profile", "model.onnx")
    assert " 0 failed" in command("gangway", "check", "onnx")
    assert re.search(rf"onnxruntime +{version}.*ready", command("gangway", "info"))


@pytest.mark.parametrize(
    ("python", "torch", "tensorflow"),
    [
        ("3.11", "2.10", "2.19"),
        pytest.param("3.12", "2.11", "2.20", marks=pytest.mark.between),
        pytest.param("3.12", "2.12", "2.21", marks=pytest.mark.between),
        pytest.param("3.13", "2.13", "2.22", marks=pytest.mark.between),
        pytest.param("3.12", "2.14", "2.19", marks=pytest.mark.between),
        pytest.param("3.11", "2.15", "2.21", marks=pytest.mark.between),
        pytest.param("3.12", "2.16", "2.22", marks=pytest.mark.newest),
    ],
)
def test_it_works_beside_the_frameworks(install, request, python, torch, tensorflow):
    newest = request.node.get_closest_marker("newest") is not None
    frameworks = (f"torch=={torch}.*", f"tensorflow-cpu=={tensorflow}.*", NUMPY)
    command = install(python, *frameworks, "onnxruntime", "pytest", *PEERS * newest)
    assert "will be built on first use" in command("gangway", "info")
    command("python", "-c", MAIN_JOB)
    for model, op in {"model.pt2": "aten::addmm", "model.keras": "tf.MatMul"}.items():
        assert op in command("gangway", "profile", model)
    info = command("gangway", "info")
    for version in (torch, tensorflow):
        assert re.search(rf"version: +{version}\..* {version}\.\S+: ready", info, re.DOTALL)
    for plugin in ("torch", "tensorflow"):
        assert " 0 failed" in command("gangway", "check", plugin, "--driver", "none")
    tests = ["tests/install/in_environment"] if newest else SUITE
    # Triton must come before TensorFlow.
    command(
        "pytest", "-q", "-p", "triton", "-p", "no:cacheprovider", *(ROOT / each for each in tests)
    )
