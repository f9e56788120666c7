"""The device context that every kernel receives first."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from phikernels.core.devices import CPU, Place
from phikernels.core.geometry import Geometry
from phikernels.core.host import HOST
from phikernels.dispatcher.bounds import EXTREMES
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.registry.schema import Metas
from phikernels.tensors.base import Tensor, assemble, sealed

INTEGERS = (int, np.integer)


class Context:
    """Where a kernel runs, what it may use there, and what the op has worked out about the call.

    `outputs` has the inferred Meta of each output. `tf32` is the option of that name.

    `team` is None, unless the caller is a framework that lends its own threads, as PyTorch does. `team(work)` then
    calls `work()` once on each of up to `threads` threads, this one among them, and waits. `work` must not raise.
    """

    __slots__ = ("_device", "_geometry", "_kind", "_threads", "_unneeded", "outputs", "place", "team", "tf32")

    def __init__(self, place: Place, threads: int | None) -> None:
        self.place = place
        self._kind, self._device = (HOST, 0) if place is CPU else (kind_of(place), place.device)
        self._threads = threads
        self.outputs: Metas = ()
        self.tf32 = False
        self.team: Callable[[Callable[[], None]], None] | None = None
        self._unneeded: tuple[str, ...] = ()
        self._geometry: Geometry | None = None

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Allocate an uninitialised array on this place. `phikernels check` guards memory that comes from here."""
        return self._kind.empty(shape if type(shape) is tuple else _as_shape(shape), np.dtype(dtype), self._device)

    def zeros(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Allocate zeros on this place."""
        return self._kind.zeros(shape if type(shape) is tuple else _as_shape(shape), np.dtype(dtype), self._device)

    def needs(self, output: str) -> bool:
        """Say whether the caller needs this output, such as "x_grad". If not, the kernel may return None for it."""
        return output not in self._unneeded

    def frozen(self, array: Any, *, within: range | None = None) -> Tensor:
        """Freeze an array that the kernel has just made and will not write again, without copying it.

        `within` promises that all its integers are in that range, so that no later bounds check has to read them.
        """
        tensor = sealed(assemble(array, self.place))
        if within:
            tensor.cached(EXTREMES, lambda: (within.start, within.stop - 1))
        return tensor

    @property
    def geometry(self) -> Geometry:
        """The windows of this call, from the op's `geometry` rule."""
        if self._geometry is None:
            raise InvalidArgumentError("ctx.geometry needs an op that was defined with a `geometry` rule")
        return self._geometry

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
    return (int(shape),) if isinstance(shape, INTEGERS) else tuple(shape)
