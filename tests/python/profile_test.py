"""`gangway profile` on models as people save them."""

import json
import os
import pty
import shutil
import subprocess
import sys
import warnings
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from gangway.__main__ import main

X = torch.ones(2, 3)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with warnings.catch_warnings(action="ignore"):  # of TorchScript's and HDF5's age
        yield


@pytest.fixture
def profile(capsys):
    """Gives the ops that ran, and stderr."""

    def run(*arguments, status=0):
        capsys.readouterr()
        ended = main(["profile", "--json", *arguments])
        out, err = capsys.readouterr()
        assert ended == status, err
        return {op["name"] for op in json.loads(out or '{"ops": []}')["ops"]}, err

    return run


class Pair(torch.nn.Module):
    def forward(self, left, right):
        return left @ right


@pytest.mark.parametrize("name", ["MODEL.PT2", "model.pt", "my model"])
def test_an_export_runs_under_any_name(profile, name):
    torch.export.save(torch.export.export(torch.nn.Linear(3, 2), (X,)), "model.pt2")
    shutil.move("model.pt2", name)
    assert "aten::addmm" in profile(name)[0]


def test_inputs_may_be_one_archive(profile):
    left, right = np.ones((2, 3), "f"), np.ones((3, 4), "f")
    torch.export.save(torch.export.export(Pair(), (X, torch.ones(3, 4))), "pair.pt2")
    np.savez("ordered", left, right)
    np.savez_compressed("named", right=right, left=left)
    np.savez("misnamed", a=left, b=right)
    assert (
        profile("pair.pt2", "ordered.npz")[0] == profile("pair.pt2", "named.npz")[0] == {"aten::mm"}
    )
    assert "(left, right), but was given a, b" in profile("pair.pt2", "misnamed.npz", status=2)[1]
    assert "Give the model first" in profile("named.npz", "pair.pt2", status=2)[1]


def test_torchscript_runs_on_its_traced_or_given_inputs(profile):
    torch.jit._trace.trace(torch.nn.Linear(3, 2), X).save("traced.pt")
    assert "aten::addmm" in profile("traced.pt")[0]
    torch.jit._script.script(torch.nn.Linear(3, 2)).save("scripted.pt")
    assert 'numpy.savez("inputs.npz", input=...)' in profile("scripted.pt", status=2)[1]
    np.savez("inputs.npz", input=X.numpy())
    assert "aten::addmm" in profile("scripted.pt", "inputs.npz")[0]


@pytest.mark.parametrize("as_archive", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_a_state_dict_or_a_pickled_module_gets_a_line_that_converts_it(profile, whole, as_archive):
    model = torch.nn.Linear(3, 2)
    saved = model if whole else model.state_dict()
    torch.save(saved, "it's.pth", _use_new_zipfile_serialization=as_archive)
    message = profile("it's.pth", status=2)[1]
    assert ("pickled module" if whole else "state dict") in message
    exec(message.splitlines()[-1].strip(), {"torch": torch, "model": model, "example_input": X})
    assert "aten::addmm" in profile("model.pt2")[0]


def test_a_checkpoint_gets_a_line_that_finds_its_weights(profile):
    model = torch.nn.Linear(3, 2)
    torch.save({"epoch": 1, "model": model.state_dict()}, "last.ckpt")
    line = profile("last.ckpt", status=2)[1].splitlines()[-1].strip()
    exec(line, {"torch": torch, "model": model, "example_input": X})
    torch.save(X, "tensor.pt")
    assert "pickle of something else" in profile("tensor.pt", status=2)[1]


class Fussy(torch.nn.Module):
    def forward(self, myInput):
        return torch.nn.functional.binary_cross_entropy(myInput, myInput), 3, (-myInput).log()


def test_an_export_runs_on_its_example_and_may_return_anything(profile):
    torch.export.save(torch.export.export(Fussy(), (X / 2,)), "model.pt2")
    assert "output 2 is all NaN" in profile("model.pt2")[1]


OWN_LAYER = """
import keras
class Twice(keras.layers.Layer):
    def call(self, x):
        return x * 2
"""


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_keras_finds_an_imported_layer(profile, tmp_path, name):
    (tmp_path / "layers.py").write_text(OWN_LAYER)
    exec(OWN_LAYER, names := {"__name__": "elsewhere"})
    keras.Sequential([keras.Input((2,)), names["Twice"]()]).save(name)
    assert "--import" in profile(name, status=2)[1]
    assert "tf.Mul" in profile(name, "--import", "layers")[0]


OWN_CLASS = """
import dataclasses, torch
@dataclasses.dataclass
class Output:
    y: torch.Tensor
torch.export.register_dataclass(Output, serialized_type_name="mine.Output")
class Model(torch.nn.Module):
    def forward(self, x):
        return Output(x.sin())
"""


def test_a_class_that_was_not_imported_is_named(profile, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CLASS)
    export = "torch.export.save(torch.export.export(mine.Model(), (torch.ones(2),)), 'model.pt2')"
    subprocess.run([sys.executable, "-c", f"import mine, torch; {export}"], check=True)
    message = profile("model.pt2", status=2)[1]
    assert "mine.Output" in message and "--import mine" in message and "Traceback" not in message
    assert "cannot import yours" in profile("model.pt2", "--import", "yours", status=2)[1]
    assert profile("model.pt2", "--import", "mine")[0] == {"aten::sin"}


def convolution():
    layers = [keras.layers.Conv2D(2, 3), keras.layers.MaxPool2D(), keras.layers.GlobalAvgPool2D()]
    return keras.Sequential([keras.Input((None, None, 3), name="image"), *layers])


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_keras_model_runs_under_any_name_and_its_sizes_are_told(profile, name):
    convolution().save(name)
    shutil.move(name, "MODEL")
    ops, message = profile("MODEL")
    assert "tf.Conv2D" in ops
    assert "image float32[1, 32, 32, 3]" in message


def test_a_keras_model_takes_its_inputs_by_name(profile):
    inputs = {"b": keras.Input((2,), name="b"), "a": keras.Input((3,), name="a")}
    keras.Model(inputs, keras.layers.Concatenate()([*inputs.values()])).save("model.keras")
    np.savez("inputs", b=np.ones((5, 2), "f"), a=np.ones((5, 3), "f"))
    assert "tf.ConcatV2" in profile("model.keras", "inputs.npz")[0]


def test_keras_weights_get_a_line_that_converts_them(profile):
    model = convolution()
    model.save_weights("only.weights.h5")
    exec(profile("only.weights.h5", status=2)[1].splitlines()[-1].strip(), {"model": model})
    assert "tf.Conv2D" in profile("model.keras")[0]


def save(function, shape):
    signature = tf.function(function, input_signature=[tf.TensorSpec(shape, name="x")])
    tf.saved_model.save(tf.Module(), "saved", signature)


def test_an_open_size_is_one_that_works(profile):
    save(lambda x: tf.reshape(x, [7, -1]), [None, None])
    assert "x float32[1, 224]" in profile("saved/saved_model.pb")[1]
    shutil.rmtree("saved")
    save(lambda x: tf.reshape(x, [97, -1]), [None])
    message = profile("saved", status=2)[1]
    assert "x float32[32]: Input to reshape" in message and ".npz" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"some text", "is not an exported PyTorch program"),
        (b"PK\x03\x04 and no more", "cut short"),
        (b"version https://git-lfs", "git lfs pull"),
        (b'\x10\0\0\0\0\0\0\0{"a":', "safetensors.torch.load_file"),
    ],
)
def test_a_file_that_is_no_model_is_told_for_what_it_is(profile, tmp_path, content, cause):
    (tmp_path / "model.pt2").write_bytes(content)
    assert cause in profile("model.pt2", status=2)[1]


def test_a_damaged_export_gets_one_line(profile):
    with zipfile.ZipFile("model.pt2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    [line] = profile("model.pt2", status=2)[1].splitlines()
    assert "PyTorch cannot load model.pt2" in line


def test_a_terminal_shows_progress_and_then_a_clear_line(tmp_path):
    torch.export.save(torch.export.export(torch.nn.Linear(3, 2), (X,)), "model.pt2")
    (tmp_path / "slow.py").write_text("import time; time.sleep(1.2)")
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "gangway", "profile", "model.pt2", "--import", "slow.py"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=writer, check=True)
    shown = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(writer)
    assert "loading model.pt2 (" in shown and shown.endswith("\r\x1b[K")
