"""Imports CuPy when a GPU is first asked for, and describes the devices."""

import functools
import importlib
from typing import Any

LEAST_CAPABILITY = 75


class _LazyCupy:
    """Stands for the module. It keeps each name that it has fetched, so that a second use runs no Python code."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        vars(self)[name] = found = getattr(importlib.import_module("cupy"), name)
        return found


cupy: Any = _LazyCupy()


def device_numbers() -> range:
    return range(cupy.cuda.runtime.getDeviceCount())


@functools.cache
def properties(device: int) -> Any:
    # Not Device.compute_capability, which selects the device and so takes memory on GPUs that are never used.
    return cupy.cuda.runtime.getDeviceProperties(device)


def capability(device: int) -> int:
    return int(10 * properties(device)["major"] + properties(device)["minor"])


def least_usable_capability() -> int:
    return min((each for each in map(capability, device_numbers()) if each >= LEAST_CAPABILITY), default=0)


def current_device() -> int:
    return int(cupy.cuda.runtime.getDevice())
