"""Runs the examples as a user would. Arguments: the paths of image_pipeline and sparse_tensor."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import unittest
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Pixels = npt.NDArray[np.uint8]  # rows x columns x channels

IMAGE_PIPELINE, SPARSE_TENSOR = sys.argv[1:3]
SOURCES = Path(__file__).resolve().parents[2] / "examples"

# A baseline JPEG's tables, for one grey block: every step is 8, a DC code of one bit says that
# seven bits follow, and an AC code of one bit ends the block.
JPEG_SEGMENTS = (
    (0xDB, bytes([0] + [8] * 64)),
    (0xC0, struct.pack(">BHHB3B", 8, 8, 8, 1, 1, 0x11, 0)),
    (0xC4, bytes([0x00, 1] + [0] * 15 + [7])),
    (0xC4, bytes([0x10, 1] + [0] * 15 + [0])),
    (0xDA, bytes([1, 1, 0, 0, 63, 0])),
)


def noise(channels: int, rows: int = 37, columns: int = 83) -> Pixels:
    return np.random.default_rng(channels).integers(0, 256, (rows, columns, channels), np.uint8)


def png(pixels: Pixels, depth: int = 8) -> bytes:
    rows, columns, channels = pixels.shape
    colour = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    data = b"".join(b"\0" + row.repeat(depth // 8).tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", columns, rows, depth, colour, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(data), b"IEND")
    )


def bmp(pixels: Pixels) -> bytes:
    rows, columns, channels = pixels.shape
    order = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[channels]
    data = b"".join(row[:, order].tobytes() + bytes(-row.size % 4) for row in pixels[::-1])
    palette = b"".join(bytes([grey] * 3 + [0]) for grey in range(256 if channels == 1 else 0))
    start = 54 + len(palette)
    header = struct.pack(
        "<IIIIiiHH", start + len(data), 0, start, 40, columns, rows, 1, channels * 8
    )
    return b"BM" + header + bytes(24) + palette + data


def gif(*frames: Pixels) -> bytes:
    """Grey frames of even values. Clearing the table before each pixel keeps a code to a byte."""
    rows, columns, _ = frames[0].shape
    data = b"GIF89a" + struct.pack("<HHBBB", columns, rows, 0xF6, 0, 0)
    data += b"".join(bytes([grey] * 3) for grey in range(0, 256, 2))
    for frame in frames:
        data += b"," + struct.pack("<HHHHBB", 0, 0, columns, rows, 0, 7)
        data += b"".join(bytes([2, 128, grey // 2]) for grey in frame.flat) + bytes([1, 129, 0])
    return data + b";"


def jpeg(grey: int) -> bytes:
    """One flat block, of a grey from 192 up."""
    tables = b"".join(struct.pack(">BBH", 0xFF, m, len(s) + 2) + s for m, s in JPEG_SEGMENTS)
    return b"\xff\xd8" + tables + bytes([grey - 128, 0x7F]) + b"\xff\xd9"


def brightest_spots(pixels: Pixels) -> list[float]:
    """What the pipeline computes, with neither Gangway nor TensorFlow."""
    image = (pixels[..., [0, 0, 0]] if pixels.shape[2] < 3 else pixels[..., :3]).astype(float)
    for _ in ("rows", "columns"):
        at = np.arange(64) * len(image) / 64
        low = at.astype(int)
        weight = (at - low)[:, None, None]
        high = np.minimum(low + 1, len(image) - 1)
        image = (image[low] * (1 - weight) + image[high] * weight).transpose(1, 0, 2)
    x = image / 256 - 1 / 16
    light = np.maximum(x * x + x, 0).sum(axis=2)
    around = np.lib.stride_tricks.sliding_window_view(light, (3, 3)).sum(axis=(2, 3))
    sharpened = 2.125 * light[1:-1, 1:-1] - 0.125 * around
    return sorted(map(float, sharpened.flat), reverse=True)[:5]


def run(*command: str | Path, **settings: str) -> subprocess.CompletedProcess[str]:
    # The examples must keep TensorFlow quiet by themselves.
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"} | settings
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=60, check=False
    )


class ImagePipeline(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name: str, data: bytes) -> Path:
        (self.folder / name).write_bytes(data)
        return self.folder / name

    def run_json(self, *arguments: str | Path) -> Any:
        done = run(IMAGE_PIPELINE, *arguments)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        output = json.loads(done.stdout)
        self.assertEqual(list(output), ["result", "max_abs_diff", "driver", "report"])
        self.assertEqual(output["max_abs_diff"], 0)
        return output

    def test_copies_only_the_upload_the_download_and_strings(self) -> None:
        output = self.run_json("--json")
        self.assertGreater(output["result"][0], output["result"][4])
        report = output["report"]
        copies = {(c["from"], c["to"]): (c["count"], c["bytes"]) for c in report["copies"]}
        self.assertEqual(copies.pop(("string_host", "tensorflow"))[0], 1)
        once = (1, 64 * 64 * 3 * 4)
        self.assertEqual(
            copies, {("dense_host", "dense_gpu"): once, ("dense_gpu", "dense_host"): once}
        )
        native = {op["name"] for op in report["ops"] if op["fallback_calls"] < op["calls"]}
        self.assertEqual(native, {"tf.Mul", "tf.Relu"})
        self.assertEqual((report["native_ops"], report["fallback_ops"]), (2, 8))
        self.assertGreater(report["bytes_shared"], report["bytes_copied"])

    def test_prints_the_result_the_driver_and_the_report(self) -> None:
        done = run(IMAGE_PIPELINE, GANGWAY_CUDA_DRIVER="simulated")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        for part in ("result", "TensorFlow alone: 0\n", "driver: simulated", "tf.Conv2D"):
            self.assertIn(part, done.stdout)

    def test_gives_the_right_result_for_each_kind_of_image(self) -> None:
        frame = noise(1) & np.uint8(0xFE)
        cases = {
            "grey.png": (png(noise(1)), noise(1)),
            "grey-alpha.png": (png(noise(2)), noise(2)),
            "large.png": (png(noise(3, 300, 200)), noise(3, 300, 200)),
            "16-bit rgba.png": (png(noise(4), depth=16), noise(4)),
            "1x1.png": (png(noise(3, 1, 1)), noise(3, 1, 1)),
            "grey.bmp": (bmp(noise(1)), noise(1)),
            "rgb.bmp": (bmp(noise(3)), noise(3)),
            "rgba.bmp": (bmp(noise(4)), noise(4)),
            "animated.gif": (gif(frame, np.zeros_like(frame)), frame),
            "grey.jpeg": (jpeg(200), np.full((8, 8, 1), 200, np.uint8)),
        }
        for name, (data, pixels) in cases.items():
            with self.subTest(name):
                result = self.run_json(self.write(name, data), "--json")["result"]
                np.testing.assert_allclose(result, brightest_spots(pixels), rtol=1e-4)

    def test_a_missing_or_broken_file_gets_one_line_and_status_1(self) -> None:
        paths = [
            self.folder / "missing.png",
            self.folder,
            self.write("empty.png", b""),
            self.write("text.png", b"not an image\n"),
            self.write("cut.png", png(noise(3))[:2000]),
            self.write("cut.bmp", bmp(noise(3))[:2000]),
            self.write("cut.gif", gif(noise(1))[:2000]),
            self.write("cut.jpeg", jpeg(200)[:90]),
        ]
        for path in paths:
            with self.subTest(path.name):
                done = run(IMAGE_PIPELINE, "--json", path, TF_CPP_MIN_LOG_LEVEL="1")
                self.assertEqual((done.returncode, done.stdout), (1, ""))
                self.assertEqual(len(done.stderr.splitlines()), 1, done.stderr)
                self.assertIn(str(path), done.stderr)

    def test_wrong_arguments_get_the_usage(self) -> None:
        for arguments in (["--jsn"], ["a.png", "b.png"]):
            done = run(IMAGE_PIPELINE, *arguments)
            self.assertEqual((done.returncode, done.stdout), (2, ""))
            self.assertIn("usage", done.stderr)

    def test_a_named_driver_is_not_replaced_by_the_simulator(self) -> None:
        done = run(IMAGE_PIPELINE, GANGWAY_CUDA_DRIVER=str(self.folder / "libcuda.so"))
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertIn("libcuda.so", done.stderr)


class SparseTensor(unittest.TestCase):
    def test_reaches_tensorflow_and_the_gpu_by_planned_routes(self) -> None:
        done = run(SPARSE_TENSOR)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        for part in (
            "sparse -> dense_host on cpu:0 by sparse_to_dense",
            "dense_host -> tensorflow on cpu:0",
            "dense_host -> dense_gpu on gpu:0",
            "{0, 3, 3, 3, 1, 1}",
            "{0, 3, 0, 0, 0, 0}",
        ):
            self.assertIn(part, done.stdout)

    def test_takes_under_40_lines(self) -> None:
        self.assertLess(len((SOURCES / "sparse_tensor.cc").read_text().splitlines()), 40)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
