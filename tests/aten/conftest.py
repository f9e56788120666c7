import importlib.util

import pytest

import phikernels as phi

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture
def acme(scratch_registry):
    """Adds a backend on the host, and gives a function that registers its float32 kernels."""
    phi.register_backend(phi.Backend("acme", place="cpu", priority=-1))

    def register(op, function, dtypes=("float32",), **more):
        return phi.register_kernel(f"aten.{op}", backend="acme", dtypes=dtypes, **more)(function)

    return register
