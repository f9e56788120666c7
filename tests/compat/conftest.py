import importlib.util

import pytest
from bridge.conftest import quiet_torch  # noqa: F401
from compat.spconv_trees import our_tree, their_tree

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture
def ours():
    """The stand-in's `spconv.pytorch`."""
    return our_tree()["spconv.pytorch"]


@pytest.fixture
def theirs(monkeypatch):
    """The installed `spconv.pytorch`. Its backward pass asks for a CUDA stream even on the CPU."""
    tree = their_tree()
    monkeypatch.setattr(tree["spconv.pytorch.ops"], "get_current_stream", lambda: 0)
    return tree["spconv.pytorch"]
