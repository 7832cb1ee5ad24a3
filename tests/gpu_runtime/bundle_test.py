"""Tests tools/gpu_bundle.py on the build tree that is its one argument."""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TOOL = Path(__file__).resolve().parents[2] / "tools/gpu_bundle.py"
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

    def test_a_folder_with_other_files_is_left_alone(self) -> None:
        (self.scratch / "notes").touch()
        made = run(sys.executable, TOOL, BUILD, self.scratch)
        self.assertIn("Choose another folder", made.stderr)
        self.assertEqual(made.returncode, 1)
        self.assertEqual([path.name for path in self.scratch.iterdir()], ["notes"])


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
