"""One call of one op, aimed at one backend."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core.devices import Place
from phikernels.dispatcher.analysis import Analysis, analyse
from phikernels.dispatcher.calls import as_tuple
from phikernels.dispatcher.context import Context
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.explanations import Explanation
from phikernels.dispatcher.planning import make_plan
from phikernels.dispatcher.resolution import resolve
from phikernels.dispatcher.settings import Settings, settings_of
from phikernels.registry.discovery import find_backend
from phikernels.registry.places import as_place, kind_of
from phikernels.registry.schema import Attrs, Op
from phikernels.tensors.base import Tensor
from phikernels.tensors.rulebooks import Rulebook

Outputs = dict[str, Tensor | None]


@dataclass(frozen=True)
class Call:
    op: Op
    tensors: tuple[Tensor | None, ...]
    attrs: Attrs
    # What sets it apart from the other calls of its case.
    note: str = ""

    def analyse(self) -> Analysis:
        return analyse(self.op, self.tensors, self.attrs)

    def decide(self, backend: str) -> Explanation:
        return resolve(self.analyse(), _only(backend, None))

    def run(
        self, backend: str, threads: int | None = None, new_context: Callable[[Place, int | None], Context] = Context
    ) -> Outputs:
        """The outputs from `backend`. No other can stand in for it, whatever the options are."""
        plan = make_plan(self.analyse(), _only(backend, threads), new_context)
        return dict(zip(self.op.outputs, as_tuple(execute(plan, self.tensors)), strict=True))

    def oracle(self, backend: str) -> str | None:
        """Who answers for this call: `reference`, or for want of it the backend under test."""
        return next((name for name in ("reference", backend) if self.decide(name).kernel), None)

    def answers(self, backend: str = "reference") -> Outputs:
        """The oracle's outputs. It gets copies, since it is under test too and might write to its inputs."""
        return self.mapped(lambda value: value.with_values(host_copy(value))).run(self.oracle(backend) or "reference")

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """The call with each tensor changed, except for rulebooks, which are more than their values."""
        tensors = (value if value is None or isinstance(value, Rulebook) else change(value) for value in self.tensors)
        return replace(self, tensors=tuple(tensors))

    def to(self, place: Place) -> "Call":
        return replace(self, tensors=tuple(value and value.to(place) for value in self.tensors))

    def replacing(self, name: str, value: Tensor | None, note: str = "") -> "Call":
        tensors = (value if each == name else old for each, old in zip(self.op.inputs, self.tensors, strict=True))
        return replace(self, tensors=tuple(tensors), note=note)

    @property
    def named(self) -> dict[str, Tensor]:
        return {name: value for name, value in zip(self.op.inputs, self.tensors, strict=True) if value is not None}

    def __str__(self) -> str:
        tensors = [f"{name}: {value and value.meta}" for name, value in zip(self.op.inputs, self.tensors, strict=True)]
        arguments = ", ".join([*tensors, *(f"{name}={value!r}" for name, value in self.attrs.items())])
        return f"{self.op.name}({arguments}){f', {self.note}' if self.note else ''}"


def _only(backend: str, threads: int | None) -> Settings:
    return settings_of((backend,), "error", threads, False)


def place_of(backend: str) -> Place:
    return as_place(find_backend(backend).place)


def host_copy(value: Tensor) -> NDArray[Any]:
    """The stored values as they are now."""
    return np.array(kind_of(value.place).download(value.data), order="C")
