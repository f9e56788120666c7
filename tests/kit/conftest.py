import sys

import numpy as np
import pytest
from click.testing import CliRunner
from kit import kinds

import phikernels as phi
from phikernels import testing
from phikernels.cli import main
from phikernels.registry.tables import registry


class DeviceArray:
    """Device memory that NumPy cannot read by accident."""

    def __init__(self, memory):
        self.memory, self.shape, self.dtype = memory, memory.shape, memory.dtype


class SliceableArray(DeviceArray):
    def __getitem__(self, where):
        return SliceableArray(self.memory[where])

    def __setitem__(self, where, other):
        self.memory[where] = other.memory

    def reshape(self, shape):
        return SliceableArray(self.memory.reshape(shape))


class Toy(phi.PlaceKind):
    name = "toy"

    def __init__(self, array_type):
        self.array_type = array_type

    def device_of(self, array):
        return 0 if isinstance(array, DeviceArray) else None

    def empty(self, shape, dtype, device):
        return self.array_type(np.zeros(shape, dtype))

    def upload(self, host, device):
        return self.array_type(host.copy())

    def download(self, array):
        return array.memory.copy()


@pytest.fixture(autouse=True)
def few_variations(request, monkeypatch):
    """A test that is about something else gets only the first few variations."""
    if "full_effort" not in request.fixturenames:
        monkeypatch.setattr("phikernels.testing.varying.WORK", 20)
        monkeypatch.setattr("phikernels.testing.varying.SAMPLES", 1)


@pytest.fixture
def full_effort():
    """Leaves the variations as users get them."""


@pytest.fixture
def acme(scratch_registry):
    """Registers a function as a kernel of a new host backend, by default in float32."""
    phi.register_backend(phi.Backend("acme", place="cpu", priority=-1))

    def register(op, dtypes=("float32",), **more):
        return phi.register_kernel(op, backend="acme", dtypes=dtypes, **more)

    return register


@pytest.fixture
def every_kind(acme):
    """Defines the ops of `kinds`, in the namespace `k`, with their reference kernels."""
    kinds.define_all()


@pytest.fixture
def fault_of(tmp_path):
    """Finds the fault of a backend's only kernel, and makes sure that the saved case fails again."""

    def find(backend="acme", op="*", timeout=None):
        (check,) = testing.checks(backend, op)
        result = check.run(tmp_path, timeout=timeout)
        assert result.status == "failed", result
        (saved,) = tmp_path.iterdir()
        assert str(saved) in result.reason
        (replay,) = testing.checks(backend, check.key.op, cases=saved)
        assert replay.run(timeout=timeout).status == "failed"
        return result.reason

    return find


@pytest.fixture
def toy(scratch_registry):
    """Adds a device, and a backend of the same name on it."""

    def add(sliceable=True):
        registry.add_place_kind(Toy(SliceableArray if sliceable else DeviceArray), None)
        phi.register_backend(phi.Backend("toy", place="toy"))
        return phi.register_kernel("relu", backend="toy", dtypes=["float32"])

    return add


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    # `record` leaves these as its script expects them.
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def on_reference():
    def run(op, *tensors, **attrs):
        with phi.options(backends=["reference"]):
            return phi.dispatch(op, *tensors, **attrs)

    return run
