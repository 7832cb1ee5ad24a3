"""The OpenCL example as PyTorch's device. GANGWAY_OPENCL_SHARED picks its mode for the process."""

import os
from pathlib import Path

import pytest

import gangway
import gangway.torch


@pytest.fixture(scope="session")
def library():
    return Path(gangway.__file__).parents[2] / "examples" / "opencl" / "libgangway_opencl.so"


@pytest.fixture(scope="session")
def faulty(library):
    return library.parents[2] / "tests" / "python" / "libfaulty_opencl.so"


@pytest.fixture(scope="session")
def shared():
    return os.environ.get("GANGWAY_OPENCL_SHARED") == "1"


@pytest.fixture(scope="session", autouse=True)
def runtime(library):
    runtime = gangway.Runtime()
    runtime.load_kernels(library)
    gangway.torch.register_device("npu", runtime)
    return runtime
