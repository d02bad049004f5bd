"""The benchmarks are scripts that import each other by name."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture
def no_results(tmp_path, monkeypatch):
    """What a test measures stays out of the project's results."""
    monkeypatch.setattr("results.RESULTS", tmp_path / "results.json")
