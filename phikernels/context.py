"""The device context that every kernel receives first."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from phikernels.devices import Place
from phikernels.places import kind_of


class Context:
    """Where a kernel runs, and what it may use there."""

    __slots__ = ("_device", "_kind", "_threads", "place")

    def __init__(self, place: Place, threads: int | None) -> None:
        self.place = place
        self._kind, self._device, self._threads = kind_of(place), place.device, threads

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An uninitialised array on this place. Allocate outputs here, and `phikernels check` can guard them."""
        return self._kind.empty(_as_shape(shape), np.dtype(dtype), self._device)

    def zeros(self, shape: int | Sequence[int], dtype: Any) -> Any:
        return self._kind.zeros(_as_shape(shape), np.dtype(dtype), self._device)

    @property
    def threads(self) -> int:
        """How many host threads the kernel may use."""
        if self._threads:
            return self._threads
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    @property
    def stream(self) -> Any:
        """The caller's queue on this device; None on the host."""
        return self._kind.stream(self._device)


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)
