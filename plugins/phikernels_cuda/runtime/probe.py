"""Finds out whether a GPU can be used, and if not, why."""

import ctypes
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable

import phikernels as phi
from phikernels_cuda.runtime.compiler import compile_source
from phikernels_cuda.runtime.devices import LEAST_CAPABILITY, capability, device_numbers

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
INSTALL = (
    "run pip install 'cupy-cuda13x>=14.1' 'cuda-toolkit[nvrtc,cudart]==13.*', "
    "or the same with 12 for 13 if the driver or torch is for CUDA 12"
)

devices_in_use: set[int] = set()


@functools.cache
def problem() -> str | None:
    """Say why no GPU can be used, and what to do. The cheap checks come first, as importing CuPy takes seconds."""
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed; {INSTALL}"
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return f"there is no NVIDIA driver ({DRIVER} cannot be loaded); install one on a machine with an NVIDIA GPU"
    steps: list[tuple[Callable[[], object], str, str]] = [
        (lambda: importlib.import_module("cupy"), "CuPy cannot be imported", INSTALL),
        (_require_a_device, "no GPU can be used", "check nvidia-smi, the driver's version and CUDA_VISIBLE_DEVICES"),
        # No device is named, since GPU 0 may be too old, or another process's to use.
        (lambda: compile_source("", str(LEAST_CAPABILITY)), "NVRTC cannot compile", INSTALL),
    ]
    for step, what, cure in steps:
        try:
            step()
        except Exception as error:
            return f"{what} ({type(error).__name__}: {' '.join(str(error).split())}); {cure}"
    return None


def _require_a_device() -> None:
    if max(map(capability, device_numbers()), default=0) < LEAST_CAPABILITY:
        raise RuntimeError(f"none has compute capability {LEAST_CAPABILITY / 10} or later")


@functools.cache
def require(device: int) -> None:
    """Raise unless the device can be used. Everything that is about to use one asks this first."""
    reason = problem()
    if not reason and device not in device_numbers():
        reason = f"the last GPU is gpu:{device_numbers()[-1]}"
    if not reason and (found := capability(device)) < LEAST_CAPABILITY:
        reason = f"its compute capability is {found / 10}, and {LEAST_CAPABILITY / 10} is the least that works"
    if reason:
        raise phi.BackendUnavailableError(f"gpu:{device} cannot be used: {reason}")
    devices_in_use.add(device)
