"""Tells what kind of model a file has, by its content."""

import zipfile
from enum import Enum, auto
from pathlib import Path, PurePosixPath

_EXPORT = 'torch.export.save(torch.export.export({}.eval(), (example_input,)), "model.pt2")'
_CHECKPOINT_KEYS = ("model_state_dict", "state_dict", "model")
_KINDS = (
    "an exported PyTorch program, a TorchScript file, a SavedModel, a Keras model or an ONNX model"
)


class Kind(Enum):
    EXPORTED_PROGRAM = auto()
    TORCHSCRIPT = auto()
    SAVED_MODEL = auto()
    KERAS = auto()
    KERAS_HDF5 = auto()
    ONNX = auto()


def identify(path: Path) -> tuple[Kind, Path]:
    """The kind, and what to load. For anything that cannot run, raises what to do with it."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if path.is_dir():
        return _of_folder(path), path
    with path.open("rb") as file:
        start = file.read(4096)
        if start.startswith(b"\x80"):  # torch.save, before it wrote archives
            raise _pickle_error(path, start + file.read(1 << 20), is_archive=False)
    if start.startswith(b"PK\x03\x04"):
        return _of_archive(path), path
    if start.startswith(b"\x89HDF"):
        return Kind.KERAS_HDF5, path
    if start[:1] == b"\x08" and start[1:2] > b"\x02":  # its IR version
        return Kind.ONNX, path
    if start.startswith((b"\x08\x01\x12", b"saved_model_schema_version")):
        if path.name not in ("saved_model.pb", "saved_model.pbtxt"):
            raise ValueError(
                f"{path} is a SavedModel's graph. Name it saved_model.pb, in its folder."
            )
        return Kind.SAVED_MODEL, path.parent
    if start[8:10] == b'{"':
        raise _weights_error(path, f"safetensors.torch.load_file({str(path)!r})")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is only Git LFS's pointer to a model. Run `git lfs pull`.")
    if start.startswith(b"\x93NUMPY"):
        raise _inputs_error(path)
    if start and path.suffix == ".onnx":
        raise ValueError(f"{path} is corrupt, or no ONNX model: it does not start as one does")
    raise ValueError(f"{path} is {'not' if start else 'empty, and so not'} {_KINDS}")


def _of_folder(path: Path) -> Kind:
    names = {each.name for each in path.iterdir()}
    if names & {"saved_model.pb", "saved_model.pbtxt"}:
        return Kind.SAVED_MODEL
    if {"config.json", "metadata.json"} <= names:
        return Kind.KERAS
    if "config.json" in names:
        model = f"transformers.AutoModel.from_pretrained({str(path)!r})"
        raise ValueError(
            f"{path} has a Hugging Face model's settings and weights, and no program. Export it:\n"
            f"  {_EXPORT.format(model)}"
        )
    raise ValueError(f"{path} is a folder with no saved_model.pb, and so not a SavedModel")


def _of_archive(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            # PyTorch puts everything in one folder, which it names after the file.
            members = {"/".join(PurePosixPath(n).parts[1:]) or n: n for n in archive.namelist()}
            if members.keys() & {"archive_format", "serialized_exported_program.json"}:
                return Kind.EXPORTED_PROGRAM
            if "constants.pkl" in members:
                return Kind.TORCHSCRIPT
            if {"config.json", "metadata.json"} <= members.keys():
                return Kind.KERAS
            if "data.pkl" in members:
                raise _pickle_error(path, archive.read(members["data.pkl"]), is_archive=True)
    except zipfile.BadZipFile:
        raise ValueError(f"{path} is cut short or damaged. Save or copy it again.") from None
    if all(name.endswith(".npy") for name in members):
        raise _inputs_error(path)
    raise ValueError(f"{path} is an archive of something else. Unpack it, if it has {_KINDS}.")


def _inputs_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} has arrays, and no model. Give the model first, and then its inputs."
    )


def _weights_error(path: Path, load: str) -> ValueError:
    return ValueError(
        f"{path} is a state dict: it has a model's weights, and not its code. Make the model, and "
        f"export it:\n  model.load_state_dict({load}); {_EXPORT.format('model')}"
    )


def _pickle_error(path: Path, pickle: bytes, *, is_archive: bool) -> ValueError:
    model = f"torch.load({str(path)!r}, weights_only=False)"
    if b"torch._utils" not in pickle or pickle.startswith(b"\x80\x02ctorch._utils"):
        return ValueError(f"{path} is a pickle of something else than {_KINDS}")
    if b"_forward_hooks" not in pickle:
        # A checkpoint has it beside an optimiser's.
        keys = (
            key for key in _CHECKPOINT_KEYS if b"X%c\0\0\0%s" % (len(key), key.encode()) in pickle
        )
        part = next((f"[{key!r}]" for key in keys), "")
        return _weights_error(path, (f"torch.load({str(path)!r})" if is_archive else model) + part)
    return ValueError(
        f"{path} is a pickled module, which has no program. Export it, where its class can be "
        f"imported:\n  {_EXPORT.format(model)}"
    )
