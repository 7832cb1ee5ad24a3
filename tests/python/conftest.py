"""Gives each test the same random weights and inputs in every run."""

import random
import sys

import pytest


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)  # Keras draws its seeds from this.
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
