"""Imports CuPy when a GPU is first asked for, and describes the devices."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

LEAST_CAPABILITY = 75


def cupy() -> Any:
    return sys.modules.get("cupy") or importlib.import_module("cupy")


def device_numbers() -> range:
    return range(cupy().cuda.runtime.getDeviceCount())


@functools.cache
def properties(device: int) -> Any:
    # Not Device.compute_capability, which selects the device and so takes memory on GPUs that are never used.
    return cupy().cuda.runtime.getDeviceProperties(device)


def capability(device: int) -> int:
    return int(10 * properties(device)["major"] + properties(device)["minor"])


def least_usable_capability() -> int:
    return min((each for each in map(capability, device_numbers()) if each >= LEAST_CAPABILITY), default=0)


def current_device() -> int:
    return int(cupy().cuda.runtime.getDevice())


def on_device(device: int) -> Any:
    """Return a context in which `device` is the current one."""
    return cupy().cuda.Device(device)
