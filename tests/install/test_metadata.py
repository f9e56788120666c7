import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy
import pluggy
import pytest

import phikernels
import phikernels_reference


@pytest.mark.parametrize(
    "call", ["phi.ops.relu([1.0])", "phi.tensor([1.0], place='gpu')", "with phi.options(backends=['cpu']): pass"]
)
def test_packages_copied_without_their_metadata_say_so(tmp_path, call):
    for package in (phikernels, phikernels_reference, numpy, ml_dtypes, pluggy):
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    if (libraries := Path(numpy.__file__).parents[1] / "numpy.libs").exists():
        (tmp_path / libraries.name).symlink_to(libraries)
    # With -E and -S, only the current folder and the standard library are on the path.
    command = [sys.executable, "-E", "-S", "-c", f"import phikernels as phi\n{call}"]
    message = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "the entry points of phikernels are missing" in message
    assert "dtype" not in message


def test_an_empty_folder_left_by_an_old_version_hides_no_backend(tmp_path):
    (tmp_path / "phikernels-0.1.0.dist-info").mkdir()
    program = "import phikernels as phi\nwith phi.options(backends=['reference']): print(phi.ops.relu([-1.0]).data)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[0.]\n", done.stderr
