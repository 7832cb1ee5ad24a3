"""The porting loop, on examples/ggml and pretrained distilgpt2, which it downloads."""

import functools
import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy

import gangway
from gangway.__main__ import main
from gangway._check_kernels import database

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "ggml"
BUGS = {
    "aten::addmm": ("if (number(&args[3]) != 0)", "if (number(&args[3]) == 0)"),
    "aten::_softmax": (
        "ggml_soft_max(j->ggml, compact(j, x))",
        "ggml_sigmoid(j->ggml, compact(j, x))",
    ),
    "aten::native_layer_norm": ("ggml_norm(j->ggml", "ggml_rms_norm(j->ggml"),
    "aten::gelu": ("0.044715F", "0.04F"),
}
generate = runpy.run_path(str(EXAMPLE / "generate.py"))["generate"]


def command(*arguments):
    words = [sys.executable, "-m", "gangway", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def build(folder, right="", wrong=""):
    source = (EXAMPLE / "kernels.c").read_text()
    assert source.count(right) == 1 or not right
    (folder / "kernels.c").write_text(source.replace(right, wrong))
    flags = [
        *shlex.split(command("cflags").stdout),
        f"-I{sys.prefix}/include",
        f"-L{sys.prefix}/lib",
    ]
    libraries = ["-lggml-base", "-lggml-cpu", f"-Wl,-rpath,{sys.prefix}/lib"]
    compiler = ["x86_64-conda-linux-gnu-cc", "-shared", "-fPIC", *flags]
    subprocess.run([*compiler, "kernels.c", *libraries, "-o", "libmine.so"], cwd=folder, check=True)
    return folder / "libmine.so"


def verified(library, tokens):
    runtime = gangway.Runtime(verify=True)
    assert sorted(runtime.load_kernels(library)) == sorted(BUGS)
    return generate(runtime, tokens), runtime.report().to_dict()


def checked(library, capfd):
    capfd.readouterr()
    status = main(["check-kernels", str(library), "--json"])
    return status, json.loads(capfd.readouterr().out)


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    folder, runtime = tmp_path_factory.mktemp("calls"), gangway.Runtime()
    with runtime.capture(folder, calls_per_signature=1):
        generate(runtime, 1)
    return folder


@pytest.fixture(scope="module", autouse=True)
def one_search_of_the_database():
    """It takes most of a check's time, and depends only on the names of the ops."""
    search, once = database.calls_of, functools.cache(lambda ops: search(list(ops)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "calls_of", lambda ops: once(tuple(ops)))
        yield


def test_the_example_is_short():
    assert len((EXAMPLE / "kernels.c").read_text().splitlines()) < 250


def test_safetensors_reads_what_is_captured(calls):
    saved = json.loads((calls / "capture.json").read_text())["calls"]
    result = next(call for call in saved if call["op"] == "aten::_softmax")["effects"][0]["tensor"]
    [array] = safetensors.numpy.load_file(calls / result["file"]).values()
    assert list(array.shape) == result["shape"]
    assert array.sum(-1) == pytest.approx(1, abs=1e-5)


def test_the_kernels_give_pytorchs_tokens_and_pass_every_check(tmp_path, calls, capfd):
    library = build(tmp_path)
    text, report = verified(library, 3)
    assert report["mismatches"] == []
    for op in (each for each in report["ops"] if each["name"] in BUGS):
        assert op["verified_calls"] == op["calls"] > 0

    runtime = gangway.Runtime()
    runtime.load_kernels(library)
    assert generate(runtime, 3) == generate(None, 3) == text
    report = runtime.report().to_dict()
    assert {op["name"] for op in report["ops"] if not op["fallback_calls"]} >= set(BUGS)
    assert report["bytes_copied"] == 0

    status, counts = checked(library, capfd)
    assert (status, counts["wrong"]) == (0, 0)
    assert all(op["passed"] and op["declined"] for op in counts["ops"])
    replayed = command("replay", calls, "--kernels", library)
    assert (replayed.returncode, "0 declined, 0 wrong" in replayed.stdout) == (0, True), replayed


@pytest.mark.parametrize("op", BUGS)
def test_a_planted_bug_is_named_by_all_three(op, tmp_path, calls, capfd):
    library = build(tmp_path, *BUGS[op])
    assert {each["op"] for each in verified(library, 1)[1]["mismatches"]} == {op}

    status, counts = checked(library, capfd)
    assert (status, [each["op"] for each in counts["ops"] if each["wrong"]]) == (1, [op])

    replayed = command("replay", calls, "--kernels", library)
    wrong = {
        line.split("(")[0] for line in replayed.stdout.splitlines() if line.startswith("wrong")
    }
    assert (replayed.returncode, wrong) == (1, {f"wrong: {op}"})
