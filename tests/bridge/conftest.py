import contextlib
import importlib.util
from pathlib import Path

import pytest
from bridge import acme

import phikernels as phi

EXAMPLES = Path(__file__).parents[2] / "examples"

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


def pytest_generate_tests(metafunc):
    import torch

    if torch.cuda.is_available() and "host_only" not in metafunc.fixturenames:
        metafunc.parametrize("device", ["cpu", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def device(request):
    """Where the test's tensors are made. With a GPU, every test runs there too, unless it uses `host_only`."""
    import torch

    name = getattr(request, "param", "cpu")
    with torch.device(name) if name != "cpu" else contextlib.nullcontext():
        yield name


@pytest.fixture
def host_only():
    """Marks a test that is about the host's memory, threads or processes, or whose peer has no GPU build."""


@pytest.fixture(autouse=True)
def quiet_torch():
    """One thread, since idle ones spin while other tests run, and since spconv's CPU results are wrong on more."""
    import torch

    import phikernels.torch as pt

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.compiler.reset()
    pt.clear_cache()


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    """Runs a test on a function as it is, and then compiled."""
    import torch

    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.fixture
def example(monkeypatch):
    """Imports an example by its name."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def acme_ops(scratch_registry):
    """A third party's ops, defined long after the bridge was imported. Their kernels run on the host."""
    acme.define_all()
    with phi.options(fallback="allow"):
        yield
