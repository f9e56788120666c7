"""The two places that `on_device.py` runs on. Both count what crosses to and from the host."""

import collections

import numpy as np

import phikernels as phi
from phikernels.registry.places import kind_named

transfers = collections.Counter()


class Array:
    def __init__(self, memory):
        self.memory, self.shape, self.dtype = memory, memory.shape, memory.dtype


class FourMethods(phi.PlaceKind):
    name = "chip"

    def device_of(self, array):
        return 0 if isinstance(array, Array) else None

    def empty(self, shape, dtype, device):
        return Array(np.empty(shape, dtype))

    def upload(self, host, device):
        return Array(host.copy())

    def download(self, array):
        return array.memory.copy()


def install(which):
    """Register the place and the backend `chip`, and return the PlaceKind."""
    from tools.opinfo import scaffolded

    if which == "scaffold":
        scaffolded("chip")
    else:
        phi.register_place(FourMethods())
        phi.register_backend(phi.Backend("chip", place="chip"))
    kind = kind_named("chip")
    for name in ("upload", "download"):
        setattr(kind, name, _counted(name, getattr(kind, name)))
    return kind


def _counted(name, method):
    def counting(*arguments):
        transfers[name] += 1
        return method(*arguments)

    return counting
