"""Runs the gangway command as a user would. Meson gives the paths in the environment."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

COMMAND = os.environ["GANGWAY_TEST_COMMAND"]
STRANGER = os.environ["GANGWAY_TEST_STRANGER"]
FRAMEWORKS = os.environ["GANGWAY_TEST_FRAMEWORKS"].split()
OPS = (
    *("--identity", "var.Identity", "--add", "var.Add", "--stateful", "var.Counter"),
    *("--add-in-place", "var.AddInPlace", "--transpose", "var.Transpose"),
)
Done = subprocess.CompletedProcess[str]


def gangway(*args: str | Path, status: int = 0, **variables: str) -> Done:
    environment = os.environ | {"GANGWAY_CUDA_DRIVER": "simulated"} | variables
    done = subprocess.run(
        [COMMAND, *args], env=environment, capture_output=True, text=True, timeout=240, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def check(flaw: str, *args: str, status: int) -> str:
    return gangway("check", STRANGER, *args, status=status, GANGWAY_TEST_FLAW=flaw).stdout


def rows(table: str) -> list[list[str]]:
    return [re.split(r"  +", line) for line in table.splitlines()]


def lines_of(verdict: str, output: str) -> list[str]:
    return [line for line in output.splitlines() if line.startswith(verdict)]


def test_help_names_every_command_and_each_has_its_own() -> None:
    overview = gangway("--help").stdout
    for command in ("info", "routes", "ops", "check"):
        assert f"\n  {command} " in overview
        assert gangway(command, "--help").stdout.startswith(f"usage: gangway {command} ")
    assert re.fullmatch(r"gangway \d+\.\d+\.\d+\n", gangway("--version").stdout)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give a command"),
        ("inf", "no command inf"),
        ("info extra", "unexpected argument extra"),
        ("info --colour", "no option --colour"),
        ("info -x", "no option -x"),
        ("info --driver", "--driver needs a value"),
        ("info --driver=", "--driver needs a value"),
        ("routes --format svg", "table or dot, not svg"),
        ("ops a b", "unexpected argument b"),
        ("check", "PLUGIN is missing"),
        ("check reference --only nothing-like-it", "no check's name contains"),
        ("check reference --set key", "KEY=VALUE"),
        ("check reference --timeout 0", "--timeout takes"),
        ("check reference --timeout soon", "--timeout takes"),
    ],
)
def test_a_wrong_command_line_says_what_is_wrong(line: str, message: str) -> None:
    done = gangway(*line.split(), status=2)
    assert message in done.stderr
    assert "--help" in done.stderr
    assert done.stdout == ""


def test_info_shows_the_driver_the_devices_and_a_plugin() -> None:
    output = gangway("info", "--plugin", "reference").stdout
    for part in ("driver: simulated", "\n  gpu:1  ", "libgangway_reference.so", "named ref.*"):
        assert part in output


def test_info_without_a_driver_says_why_and_fails_only_if_one_was_named() -> None:
    output = gangway("info", "--plugin", "reference", GANGWAY_CUDA_DRIVER="/missing.so").stdout
    assert "CUDA driver: none" in output
    assert "Install NVIDIA's driver" in output
    assert "gpu:0" not in output
    gangway("info", "--plugin", "reference", "--driver", "/missing.so", status=1)


def test_info_explains_each_plugin_that_fails_and_goes_on(tmp_path: Path) -> None:
    # Those of the frameworks are slow to load, so broken ones stand in front of them.
    (tmp_path / "libgangway_tensorflow.so").write_text("not a library\n" * 100)
    simulator = Path(COMMAND).parents[1] / "gangway" / "libgangway_simulator.so"
    (tmp_path / "libgangway_torch.so").symlink_to(simulator)
    shutil.copy(STRANGER, tmp_path / "libgangway_crashing.so")
    path = f"{tmp_path / 'missing'}:{tmp_path}"
    done = gangway("info", status=1, GANGWAY_PLUGIN_PATH=path, GANGWAY_TEST_FLAW="crash-on-load")
    sections = re.split(r"\n  (?=\S)", done.stdout.partition("plugins:")[2])[1:]
    about = {section.split()[0]: section for section in sections}
    assert list(about) == ["crashing", "onnx", "reference", "tensorflow", "torch"]
    assert "FAILED" not in about["reference"]
    assert re.search(r"FAILED: the process crashed .* debugger", about["crashing"])
    assert re.search(r"FAILED: .*invalid ELF header.*\. \w+", about["tensorflow"])
    assert re.search(r"FAILED: .*gw_get_plugin.*\. \w+", about["torch"])


def test_info_names_the_library_that_a_plugin_lacks(tmp_path: Path) -> None:
    plugin = tmp_path / "needy.so"
    plugin.write_bytes(Path(STRANGER).read_bytes().replace(b"libstdc++.so", b"libabsent.so"))
    output = gangway("info", "--plugin", plugin, status=1).stdout
    assert re.search(r"FAILED: .*libabsent\.so.*LD_LIBRARY_PATH", output)


def test_a_plugin_that_is_named_and_fails_to_load_fails_every_command() -> None:
    for plugin, cause in (("nowhere", "GANGWAY_PLUGIN_PATH"), (STRANGER, "ABI version 2")):
        for line in (("info", "--plugin"), ("routes", "--plugin"), ("ops", "--plugin"), ("check",)):
            done = gangway(*line, plugin, status=1, GANGWAY_TEST_FLAW="newer-abi")
            assert cause in done.stdout + done.stderr
    assert (
        "crashed" in gangway("check", STRANGER, status=1, GANGWAY_TEST_FLAW="crash-on-load").stderr
    )
    assert "speed" in gangway("check", "reference", "--set", "speed=1", status=1).stderr


def test_routes_gives_one_graph_as_a_table_and_for_graphviz() -> None:
    table = rows(gangway("routes", "--plugin", "reference").stdout)
    assert table[0] == ["from", "to", "cost", "conversion"]
    assert ["dense_host", "reference", "share", "host_to_reference"] in table
    assert ["dense_host", "dense_gpu", "transfer", "upload"] in table
    assert ["string_host", "reference", "copy", "strings_to_reference"] in table
    dot = gangway("routes", "--plugin", "reference", "--format", "dot").stdout
    assert dot.startswith("digraph gangway {\n")
    assert dot.endswith(";\n}\n")
    edges = re.findall(r'"(\w+)" -> "(\w+)" \[label="(\w+)\\n\((\w+)\)"', dot)
    assert [[a, b, cost, name] for a, b, name, cost in edges] == table[1:]


def test_routes_without_a_gpu_says_what_it_leaves_out() -> None:
    done = gangway("routes", "--plugin", "reference", GANGWAY_CUDA_DRIVER="/missing.so")
    assert "upload" not in done.stdout
    assert "left out" in done.stderr


def test_ops_matches_a_part_of_a_name_or_a_wildcard() -> None:
    table = rows(gangway("ops", "--plugin", "reference", "REF.add").stdout)
    assert table[1:3] == [["ref.Add", "-", "reference"], ["ref.AddInPlace", "-", "reference"]]
    assert table[3:] == [[""], ["0 native, 2 by fallback, 0 refused"]]
    table = rows(gangway("ops", "--plugin", "reference", "*.relu").stdout)
    assert table[1:-2] == [["tf.Relu", "host, gpu", "- (no loaded plugin owns it)"]]
    assert "no op matches" in gangway("ops", "--plugin", "reference", "xyzzy", status=1).stderr


if FRAMEWORKS == ["tensorflow", "torch"]:

    def test_ops_covers_every_framework_that_is_found() -> None:
        table = rows(gangway("ops", "relu").stdout)
        assert ["tf.Relu", "host, gpu", "tensorflow"] in table
        assert ["tf.Relu6", "-", "tensorflow"] in table
        assert ["aten::relu_", "host, gpu", "torch"] in table
        assert ["aten::leaky_relu", "-", "torch"] in table


@pytest.mark.parametrize("kind", ["plain", "hidden-stream", "immutable"])
def test_check_passes_a_correct_plugin(kind: str) -> None:
    output = check(kind, *OPS, status=0)
    assert len(lines_of("ok       streams:", output)) == 5
    not_run = lines_of("not run", output)
    assert len(not_run) == (4 if kind == "immutable" else 0)
    assert all(line.endswith("(does not apply: its tensors are immutable)") for line in not_run)


def test_check_runs_what_it_can_without_op_names_and_says_what_it_cannot() -> None:
    output = check("plain", "--only", "abi:", status=3)
    assert "ok       abi: wrap shares every dtype" in output
    assert "not run  abi: a write is declared (name an op with --add-in-place)" in output
    passed, not_run = len(lines_of("ok", output)), len(lines_of("not run", output))
    assert f"{passed} passed, 0 failed, {not_run} not run (0 do not apply)" in output


def test_check_does_not_pass_what_never_reached_a_gpu() -> None:
    output = check("no-gpu-kernel", *OPS, "--only", "streams:", status=3)
    assert lines_of("ok", output) == []
    assert "var.Add has no GPU kernel" in output
    output = gangway("check", "reference", "--driver", "none", "--only", "GPUs").stdout
    assert lines_of("ok", output) == []
    assert "--driver is none" in output


def test_check_can_be_told_that_there_is_no_such_op() -> None:
    output = check("plain", "--stateful", "none", "--only", "stateful", status=0)
    assert "0 passed, 0 failed, 1 not run" in output


def test_check_does_not_pass_a_plugin_that_it_could_give_no_tensor() -> None:
    for name in ("wrap shares", "declared reason"):
        output = check("no-dtypes", "--only", name, status=3)
        assert lines_of("ok", output) == []
        assert "it declares no dtype" in output


def on_each_device(flaw: str, name: str, finding: str) -> list[tuple[str, str, str]]:
    return [(flaw, f"{name}, on {where}", finding) for where in ("the host", "GPUs")]


# A flaw, a part of the name of one check that it fails, and a part of what that check says.
FLAWS = [
    ("repeated-dtype", "are consistent", "a dtype twice"),
    ("ignored-option", "unknown option", "should have failed"),
    ("global-state", "outlives another", "it has shut down"),
    ("copying-wrap", "wrap shares", "Neither may copy"),
    ("ignored-strides", "wrap shares", "transposed: the view is"),
    ("refused-null", "null data", "the data is null"),
    ("leaked-owner", "dropped once", "a leak"),
    ("early-drop", "dropped once", "was dropped while"),
    ("double-drop", "dropped once", "more than once"),
    ("view-pins-nothing", "dropped once", "while a view was alive"),
    ("failure-drops", "wrap that fails", "by a wrap that failed"),
    ("failing-wrap", "wrap that fails", "with nothing wrong: wrap failed"),
    ("overrun-shape", "keeps to the room", "wrote past shape_capacity"),
    ("exact-struct-size", "larger structs", "wrong size"),
    ("one-storage-id", "storage ids", "have one storage_id"),
    ("cut-strings", "strings keep", "other bytes"),
    ("one-wrap-at-a-time", "threads wrap", "it is busy"),
    ("listed-missing-op", "ops are listed", "var.Gone, and does not find it"),
    ("refused-ops", "ops are listed", "refuses every op"),
    ("early-drop", "aliases its input", "was dropped while"),
    ("view-pins-nothing", "outlives its handle", " sum "),
    ("silent-error", "op that fails", "did not say why"),
    ("failing-ops", "op that fails", "with nothing wrong: execute failed"),
    ("undeclared-effects", "stateful op", "GW_OP_STATEFUL"),
    ("undeclared-effects", "view op", "GW_OP_VIEW"),
    ("undeclared-effects", "write is declared", "GW_OP_WRITES"),
    ("swapped-arguments", "write is declared", "not declared written"),
    ("ignored-read-only", "read-only memory", "the read-only memory is"),
    ("reused-input", "read-only memory", "the read-only memory is"),
    ("failing-ops", "read-only memory", "which the op should write"),
    ("one-op-at-a-time", "threads share an op", "it is busy"),
    *on_each_device("ignored-strides", "declared reason", "transposed: what the plugin has is"),
    ("overstated-rank", "highest rank", "the rank is above 8"),
    ("cut-strings", "strings cross", "other bytes"),
    ("leaked-owner", "legacy tensor outlives", "a leak"),
    *on_each_device("failing-view", "can be borrowed", "it shows nothing"),
    *on_each_device("float-ops-only", "takes every dtype", "it takes only floats"),
    *on_each_device("ignored-strides", "takes every layout", "transposed: the sum is"),
    *on_each_device("first-argument-twice", "takes every layout", "beside a compact tensor"),
    *on_each_device("leaked-owner", "on both sides", "a leak"),
    ("first-argument-twice", "legacy runtime, on the host", "the sum is"),
    ("mislabelled-result", "legacy runtime, on GPUs", "gpu:1"),
    ("view-pins-nothing", "result outlives the Runtime", "sum is"),
    *on_each_device("sticky-error", "only its dependants", "an earlier op failed"),
    *on_each_device("write-to-copy", "in every alias", "the base of the written view is"),
    *on_each_device("first-thread-only", "that is pending", "this thread has no context"),
    ("no-wait-for-inputs", "makes its input", "stream checker: "),
    ("swapped-devices", "makes its input", "runs on device 1"),
    ("bad-free-and-no-gpu-kernel", "makes its input", "stream checker: "),
    ("no-wait-for-results", "reads a result", "stream checker: "),
    ("no-wait-in-view", "reads a result", "stream checker: "),
    ("view-pins-nothing", "result is not freed", "stream checker: "),
    ("no-fence", "input is not given back", "stream checker: "),
    ("leaked-stream", "leaks no memory", "stream checker: "),
]


def test_every_check_has_a_flaw_that_fails_it() -> None:
    checks = lines_of("ok", check("plain", *OPS, status=0))
    assert checks
    assert [line for line in checks if not any(name in line for _, name, _ in FLAWS)] == []


@pytest.mark.parametrize(("flaw", "name", "finding"), FLAWS)
def test_check_catches_a_flaw(flaw: str, name: str, finding: str) -> None:
    output = check(flaw, *OPS, "--only", name, status=1)
    assert "0 passed, 1 failed, 0 not run" in output
    assert finding in output


@pytest.mark.parametrize(
    ("flaw", "finding"),
    [("crash", "crashed (Aborted)"), ("exit", "exited"), ("hang", "hung for 2 s")],
)
def test_a_crash_or_a_hang_fails_one_check_and_the_rest_run(flaw: str, finding: str) -> None:
    output = check(flaw, *OPS, "--only", "op is declared", "--timeout", "2", status=1)
    assert lines_of("FAILED", output) == ["FAILED   abi: a stateful op is declared"]
    assert finding in output
    assert lines_of("ok", output) == ["ok       abi: a view op is declared"]


def test_a_crash_after_the_last_check_is_a_failure() -> None:
    output = check("crash-at-exit", "--only", "consistent", status=1)
    assert lines_of("FAILED", output) == ["FAILED   the process ends cleanly"]
