"""Tests tools/gpu_bundle.py on the build tree that is its one argument."""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TOOL = Path(__file__).resolve().parents[2] / "tools/gpu_bundle.py"
SAMPLE = Path(__file__).with_name("gpu_results_v1.json")
BUILD = Path(sys.argv[1]).resolve()


def run(*command: str | Path, **env: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd="/", env=env or None, capture_output=True, text=True, check=False
    )


class BundleTest(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()

    def test_a_moved_bundle_loads_only_its_own_libraries_and_glibc(self) -> None:
        made = run(sys.executable, TOOL, BUILD, self.scratch / "bundle")
        self.assertEqual(made.returncode, 0, made.stderr)
        bundle = (self.scratch / "bundle").rename(self.scratch / "moved here")

        for arguments, expected in [
            (["test", "a plugin's result is freed once*"], "All tests passed"),
            (["bench"], "the timings mean nothing"),
        ]:
            ran = run(bundle / "run", *arguments, GANGWAY_CUDA_DRIVER="simulated", LD_DEBUG="libs")
            self.assertEqual(ran.returncode, 0, ran.stdout)
            self.assertIn(expected, ran.stdout)
            loaded = [Path(path) for path in re.findall(r"calling init: (/.*)", ran.stderr)]
            self.assertIn("libgangway_simulator.so", [path.name for path in loaded])
            for path in loaded:
                if not path.is_relative_to(bundle):
                    self.assertRegex(path.name, r"^(ld-linux.*|lib(c|m|dl|rt|pthread))\.so")

    def test_a_run_goes_on_past_a_failure_and_writes_one_results_file(self):
        bundle, file = self.scratch / "bundle", self.scratch / "results.json"
        run(sys.executable, TOOL, BUILD, bundle)
        (bundle / "lib/gpu_test").write_text("#!/bin/sh\necho broken; exit 7\n")
        # Without site-packages it has no PyTorch, so only the steps that need none run.
        suite = [sys.executable, "-S", bundle / "gpu_suite.py", "--results", file]
        ran = run(*suite, GANGWAY_CUDA_DRIVER="simulated", PATH=os.defpath)
        self.assertEqual(ran.returncode, 1, ran.stderr)
        results, sample = json.loads(file.read_text()), json.loads(SAMPLE.read_text())
        steps = {step["name"]: step for step in results["steps"]}
        self.assertEqual((results.keys(), results["version"]), (sample.keys(), sample["version"]))
        for step in sample["steps"]:
            self.assertEqual(steps[step["name"]].keys(), step.keys())
        self.assertEqual(steps["C++ tests"]["why"], "it exited with 7")
        self.assertEqual(steps["C++ tests"]["output"], "broken\n")
        self.assertEqual(steps["check reference"]["status"], "passed")
        self.assertEqual(steps["exchange with jax"]["status"], "not run")
        rows = {row["name"]: row for row in steps["benchmarks beside the driver"]["rows"]}
        self.assertIsNone(rows["kernel/transpose/4"]["ratio"])

    def test_a_folder_with_other_files_is_left_alone(self) -> None:
        (self.scratch / "notes").touch()
        made = run(sys.executable, TOOL, BUILD, self.scratch)
        self.assertIn("Choose another folder", made.stderr)
        self.assertEqual(made.returncode, 1)
        self.assertEqual([path.name for path in self.scratch.iterdir()], ["notes"])


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
