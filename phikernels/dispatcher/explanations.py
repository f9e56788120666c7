"""The record of a dispatch decision. Calls, `explain`, the command line and errors all read this one record."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import DType
from phikernels.core.layouts import Layout
from phikernels.dispatcher.transforms import Transform
from phikernels.errors import BackendUnavailableError, KernelNotFoundError, PhiError
from phikernels.registry.discovery import missing_entry_points
from phikernels.registry.entries import Kernel, qualified_name


class Cause(enum.Enum):
    NO_KERNEL = enum.auto()
    UNAVAILABLE = enum.auto()
    DECLINED = enum.auto()
    FALLBACK_OFF = enum.auto()
    NOT_TRIED = enum.auto()


class Rejection(NamedTuple):
    backend: str
    reason: str
    cause: Cause

    def __str__(self) -> str:
        return f"{self.backend} {self.reason}"


@dataclass(frozen=True)
class Explanation:
    """The winning `kernel` (or None), each loser in `rejected`, and the `transforms` that the winner needs."""

    op: str
    key_argument: str
    place: Place
    layout: Layout
    dtype: DType
    rejected: tuple[Rejection, ...]
    kernel: Kernel | None = None
    runs_on: Place = CPU
    transforms: tuple[Transform, ...] = ()
    fallback: bool = False
    # The preference or tuned choice that put the winner first, if one did.
    chosen_by: str | None = None
    # The kernel that the tuned file chooses for this call, if it is not installed.
    absent_choice: str | None = field(default=None, repr=False)

    @property
    def asked(self) -> str:
        return f"({self.place}, {self.layout}, {self.dtype})"

    def __str__(self) -> str:
        rows = [(loser.backend, loser.reason) for loser in self.rejected]
        if self.kernel is None:
            title, endings = f"{self.op} has no kernel for {self.asked}", [self._advice()]
        else:
            label, because = self.kernel.label, f", because {self.chosen_by}" if self.chosen_by else ""
            title = f"{self.op} for {self.asked} runs on {label}{', as a fallback' if self.fallback else because}"
            caveat = "" if self.kernel.deterministic else ", which is not deterministic"
            rows.insert(0, (label, f"wins with {qualified_name(self.kernel.function)}{caveat}"))
            endings = [f"Converts {transform}" for transform in self.transforms]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join([title, *(f"  {name:{width}}  {reason}" for name, reason in rows), *endings])

    def _advice(self) -> str:
        if problem := missing_entry_points():
            return f"No built-in kernel was tried: {problem}."
        causes = {loser.cause for loser in self.rejected}
        if Cause.FALLBACK_OFF in causes:
            return f"Allow it with options(fallback='allow'), or move {self.key_argument} to the cpu."
        if Cause.UNAVAILABLE in causes:
            return "Run `phikernels backends` to see what can run here."
        listing = f"`phikernels list {self.op}` to see every kernel."
        if Cause.DECLINED in causes:
            return f"Run {listing}"
        return f"Give {self.key_argument} a dtype and layout on offer, or run {listing}"

    def error(self) -> PhiError:
        """What a call raises when nothing won."""
        causes = {loser.cause for loser in self.rejected} - {Cause.NOT_TRIED, Cause.NO_KERNEL}
        return (BackendUnavailableError if causes == {Cause.UNAVAILABLE} else KernelNotFoundError)(str(self))
