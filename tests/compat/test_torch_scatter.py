"""Each program runs in a process of its own, because a stand-in cannot be taken back once it is imported."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

HERE = Path(__file__).parent


def output_under_compat(program):
    done = subprocess.run([sys.executable, "-m", "phikernels.compat", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_modules_operators_and_masked_values_are_those_of_torch_scatter():
    assert "the interface holds" in output_under_compat(HERE / "torch_scatter_interface.py")


def test_pyg_gives_the_same_results_with_it():
    pytest.importorskip("torch_geometric")
    assert "PyG agrees" in output_under_compat(HERE / "pyg_both_ways.py")


def test_torch_scatters_own_tests_pass(outside_dir):
    assert "1388 passed" in output_under_compat(outside_dir / "scatter_suite.py")
