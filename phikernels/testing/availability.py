"""Finds out whether a backend can run here, and whether it can in a forked child.

A child cannot use a driver that its parent has started. Any library may have done so, so a child is asked to try.
"""

import functools

import numpy as np

from phikernels.errors import BackendUnavailableError
from phikernels.registry.discovery import find_backend
from phikernels.registry.entries import Backend
from phikernels.registry.tables import registry
from phikernels.tensors.conversion import tensor
from phikernels.testing.isolation import Stopped, announce, isolated


def why_unavailable(backend: str, timeout: float | None = None) -> str | None:
    """Say why a backend cannot be checked here. An unknown one is an error.

    With a `timeout`, a device is probed in a child process, so that a driver that works is not started in this one.
    """
    try:
        found = find_backend(backend)
    except BackendUnavailableError as error:
        return str(error)
    if timeout and found.place != "cpu" and found.probe is not None and found not in registry._probed:
        (reason,) = isolated([functools.partial(registry.unavailable, found)], timeout)
        if isinstance(reason, Stopped):
            return f"its probe failed, as {reason.reason}"
        if reason is None:
            return None
    return registry.unavailable(found)


def cannot_isolate(backend: str, timeout: float) -> bool:
    """Say whether the backend's device does not work in a forked child."""
    found = find_backend(backend)
    if found.place == "cpu":
        return False
    if found.probe is not None and found in registry._probed:
        return True
    (outcome,) = isolated([functools.partial(_works, found)], timeout)
    # A probe that crashes is the kind of fault that a child is there for.
    return bool(outcome.doing) if isinstance(outcome, Stopped) else not outcome


def _works(backend: Backend) -> bool:
    if registry.unavailable(backend):
        return False
    announce(lambda: "a copy to the device")
    try:
        tensor(np.zeros(1, np.float32), place=backend.place).numpy()
    except Exception:
        return False
    return True
