"""The checks run in processes of their own, because a stand-in cannot be taken back once it is imported."""

import subprocess
import sys

import pytest
from compat.test_torch_scatter import HERE

pytest.importorskip("torch_geometric")


def test_fusion_searches_and_sparse_tensors():
    command = sys.executable, "-m", "phikernels.compat", "-m", "pytest", "-q", "-p", "no:cacheprovider"
    done = subprocess.run([*command, *HERE.glob("under_compat/*.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]


def test_a_version_that_is_not_tested_is_left_alone_and_one_imported_first_is_adapted():
    program = """if True:
        import torch_geometric as pyg, phikernels.compat as compat
        original, version, pyg.__version__ = pyg.utils.scatter, pyg.__version__, "9.0.0"
        compat.install("torch_geometric")
        assert pyg.utils.scatter is original and not pyg.typing.WITH_KNN
        pyg.__version__ = version
        compat.install("torch_geometric")
        assert pyg.utils.scatter is not original and pyg.typing.WITH_KNN
    """
    subprocess.run([sys.executable, "-c", program], check=True)
