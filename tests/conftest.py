import gc
import importlib
import os
import signal
from pathlib import Path

import cuda_shim
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import phikernels as phi
from phikernels.registry import discovery, listing
from phikernels.registry.tables import registry
from phikernels_cuda import runtime

common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=40, **common)
settings.register_profile("long", max_examples=3000, **common)
settings.load_profile("quick")
# Hypothesis would draw the literals of whichever modules are imported, so one test would change another's examples.
providers._get_local_constants = providers.Constants


def pytest_collection_finish():
    # Numba's compiler sets the collector off often, and it would walk all of torch each time.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def cupy():
    """Makes the place `gpu` work for one test: on a real GPU if there is one, and otherwise on the host shim."""
    if not runtime.problem():
        module = importlib.import_module("cupy")
        if os.environ.get("PHIKERNELS_REQUIRE_GPU") == "unpooled":
            module.cuda.set_allocator(None)
        yield module
    elif os.environ.get("PHIKERNELS_REQUIRE_GPU"):
        pytest.fail(f"PHIKERNELS_REQUIRE_GPU is set, but {runtime.problem()}")
    else:
        with cuda_shim.installed() as module:
            yield module


@pytest.fixture(params=["reference", "cpu", "cuda"])
def backend(request):
    """Runs a test once on each backend, which alone may serve its calls."""
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    with phi.options(backends=[request.param]):
        yield request.param


@pytest.fixture
def scratch_registry():
    """Undoes whatever ops, backends, places and kernels a test registers."""
    listing.load_everything()
    tables = {name: table.copy() for name, table in vars(registry).items() if isinstance(table, dict | list)}
    del tables["_probed"]
    loaded = {plugin: set(plugin.loaded_backends) for plugin in discovery.plugins()}
    yield
    vars(registry).update(tables)
    for plugin, backends in loaded.items():
        plugin.loaded_backends = backends
    registry.changed()


@pytest.fixture
def ctrl_c_raises():
    """A test process may have been started with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).resolve()


@pytest.fixture(scope="session")
def data_dir():
    """Real scans and graphs, which are not part of the project."""
    return folder_from("PHIKERNELS_DATA")


@pytest.fixture(scope="session")
def golden_dir():
    """Cases computed by PaddlePaddle, which are not part of the project."""
    return folder_from("PHIKERNELS_GOLDEN")


@pytest.fixture(scope="session")
def outside_dir():
    """Other people's models and tests, which are not part of the project."""
    return folder_from("PHIKERNELS_OUTSIDE")
