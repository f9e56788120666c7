"""Runs the cuda backend, launch code and kernels alike, on the host. docs/cuda.md says what that can show."""

import collections
import contextlib
import functools
import os
import shutil
import sys

import pytest

from cuda_shim import builds, fake_cupy, structs
from phikernels.registry.tables import registry
from phikernels_cuda.runtime import blas, devices, probe, programs, readback, scopes, streams

# Loaded kernels outlive a test, but must not be found by a later one that uses a real GPU.
_launcher = functools.cache(programs._launcher.__wrapped__)


def forget_probes():
    blas.is_installed.cache_clear()
    probe.problem.cache_clear()
    probe.require.cache_clear()
    probe.devices_in_use.clear()
    devices.properties.cache_clear()
    vars(devices.cupy).clear()
    scopes.stream_at.cache_clear()
    registry._probed.pop(registry.backends.get("cuda"), None)
    registry.changed()


@contextlib.contextmanager
def installed():
    """Stands in for CuPy and the driver. Nothing is left behind, and a subprocess sees none of it."""
    if not shutil.which("g++"):
        pytest.skip("running CUDA kernels on the host needs g++")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", fake_cupy.module)
        patch.setattr(probe, "DRIVER", builds.scheduler_path())
        patch.setenv("CUPY_CACHE_DIR", os.devnull)
        patch.setattr(programs, "_launcher", _launcher)
        patch.setattr(programs, "_struct", structs.remembering_tuples(programs._struct))
        patch.setattr(fake_cupy, "machine", fake_cupy.Machine())
        patch.setattr(fake_cupy, "state", fake_cupy.State())
        patch.setattr(readback, "_in_flight", collections.deque())
        patch.setattr(streams, "_postponed", [])
        forget_probes()
        try:
            yield fake_cupy.module
        finally:
            forget_probes()
