"""The kernels in examples/kernels pass their checks."""

import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from phikernels import testing

FOLDER = Path(__file__).parents[2] / "examples" / "kernels"


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.usefixtures("scratch_registry", "full_effort")
def test_the_kernel_in_c_passes():
    runpy.run_path(str(FOLDER / "in_c.py"))
    result = testing.checks("c")[0].run(effort=0.1)
    assert (result.status, result.passed > 50) == ("passed", True), result.reason


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["triton", "torch"])), reason="it needs triton and torch")
def test_the_kernel_in_triton_passes_under_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    output = subprocess.check_output([sys.executable, FOLDER / "in_triton.py"], env=environment, text=True)
    assert output == "relu-triton-any-float32 passed\n"
