import cuda_shim
import pytest
from cuda_shim import fake_cupy


@pytest.fixture
def machine():
    """The host shim, even where there is a GPU, for tests that set up or watch what the device does."""
    with cuda_shim.installed():
        yield fake_cupy.machine
