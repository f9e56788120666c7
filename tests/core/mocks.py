"""A device that is really host memory, a small op, and a way to run a fresh interpreter."""

import contextlib
import os
import subprocess
import sys
import textwrap

import numpy as np

import phikernels as phi

X = np.array([1, 2], np.float32)


class MockArray:
    def __init__(self, host, device):
        self.host, self.device, self.shape, self.dtype = host, device, host.shape, host.dtype


class MockKind(phi.PlaceKind):
    name = "mock"
    aliases = ("pretend",)

    def __init__(self):
        self.events = []

    def device_of(self, array):
        return array.device if isinstance(array, MockArray) else None

    def empty(self, shape, dtype, device):
        return MockArray(np.empty(shape, dtype), device)

    def upload(self, host, device):
        assert host.flags.c_contiguous
        self.events.append("upload")
        return MockArray(host.copy(), device)

    def download(self, array):
        self.events.append("download")
        return array.host.copy()

    def assign(self, array, source):
        array.host[...] = source.host

    def synchronize(self, device):
        self.events.append(f"synchronize {device}")

    def stream(self, device):
        return f"stream {device}"

    @contextlib.contextmanager
    def activate(self, device):
        self.events.append(f"enter {device}")
        yield
        self.events.append(f"leave {device}")


def scale(x, *, factor: float = 1.0):
    """Multiplies by `factor`."""
    return phi.Meta(x.shape, x.dtype, x.layout)


def scale_kernel(ctx, x, *, factor):
    return x.data * factor


def mock_scale_kernel(ctx, x, *, factor):
    return MockArray(x.data.host * factor, ctx.place.device)


def register(function, backend="acme", *, op="scale", dtypes=("float32",), **keywords):
    return phi.register_kernel(op, backend=backend, dtypes=dtypes, **keywords)(function)


def add_backend(name, priority=0, *, place="cpu", probe=None, **keywords):
    """A backend with a kernel for `scale`."""
    phi.register_backend(phi.Backend(name, place=place, priority=priority, probe=probe))
    register(scale_kernel if place == "cpu" else mock_scale_kernel, name, **keywords)


def server(op="scale", x=X, **attrs):
    """The backend that serves a call."""
    with phi.trace() as calls:
        phi.dispatch(op, x, **attrs)
    return calls[-1].key.backend


def run_python(source, **variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PHIKERNELS_")}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=clean | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
