import cuda_shim
import pytest
from cuda_shim import fake_cupy


@pytest.fixture
def machine():
    """The host shim, even where there is a GPU, for tests that set up or watch what the device does."""
    with cuda_shim.installed():
        yield fake_cupy.machine


def pytest_itemcollected(item):
    """Let `-k "not hostonly"` leave out the tests that gain nothing from a GPU."""
    if "machine" in getattr(item, "fixturenames", ()) or item.path.name == "test_compilation.py":
        item.extra_keyword_matches.add("hostonly")
