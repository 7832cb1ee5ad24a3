"""Tests of PyTorch's CUDA build, which `./dev test-cuda` runs on a GPU or on the simulator."""

import gc

import pytest
import torch
from device import SIMULATED, simulator, take_reports

import gangway


def pytest_configure(config):
    config.addinivalue_line("markers", "simulator: needs the simulator's controls or its checker")


def pytest_report_header():
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


def pytest_collection_modifyitems(config, items):
    if SIMULATED:
        return
    config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("simulator")])
    items[:] = [x for x in items if not x.get_closest_marker("simulator")]


@pytest.fixture(autouse=True)
def checked_by_the_simulator():
    torch.cuda.synchronize()
    with torch.no_grad():
        yield
    if SIMULATED:
        simulator.gw_sim_skip_calls(None)
        simulator.gw_sim_finish()
        assert take_reports() == []


@pytest.fixture
def runtime():
    """A new one, and no free block in PyTorch's cache, so that the next block freed is reused."""
    gc.collect(1)
    torch.cuda.empty_cache()
    made = gangway.Runtime()
    yield made
    made.synchronize()


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    """Makes it current."""
    chosen = torch.cuda.Stream() if request.param == "side stream" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        yield chosen
