"""One call of one op, and the kernels that it can be aimed at."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.core.devices import Place
from phikernels.dispatcher.analysis import Analysis, analyse
from phikernels.dispatcher.bounds import check_range
from phikernels.dispatcher.context import Context
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.explanations import Explanation
from phikernels.dispatcher.planning import Plan, make_plan
from phikernels.dispatcher.resolution import resolve
from phikernels.dispatcher.settings import Settings, changed, settings_of
from phikernels.dispatcher.verification import by_label, results_of
from phikernels.errors import InvalidArgumentError, KernelNotFoundError
from phikernels.registry.discovery import find_backend
from phikernels.registry.entries import COMPOSITE, REFERENCE, Kernel, KernelKey
from phikernels.registry.places import as_place
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import host_copy
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.isolation import waiting_for

# By name, each a Tensor, a list of Tensors or None: the outputs, and any other argument that is written in place.
Results = dict[str, Any]

# No variant's name has a slash.
ANY_VARIANT = "/"


class Target(NamedTuple):
    """The kernels that may serve a call: those of one backend and variant, and with `key` only that one."""

    backend: str
    variant: str | None = None
    key: KernelKey | None = None
    # Whether a composite kernel's own calls go to `reference`, and not to the usual backends.
    over_reference: bool = False
    # Whether `key` stands for the kernels that its newest one overrides.
    overridden: bool = False

    @property
    def label(self) -> str:
        return self.backend if self.variant is None else f"{self.backend}/{self.variant}"

    @property
    def place(self) -> Place:
        return as_place(find_backend(self.backend).place)

    def includes(self, kernel: Kernel) -> bool:
        if kernel.key.backend != self.backend or self.variant not in (kernel.variant, ANY_VARIANT):
            return False
        if self.key is None:
            return True
        # A kernel that it overrides must not pass in its name.
        return kernel in (self.in_line()[1:] if self.overridden else self.in_line()[:1])

    def in_line(self) -> list[Kernel]:
        """Return the kernels of `key` and `variant`, the newest first."""
        return [each for each in registry.in_line(self.key) if each.variant == self.variant] if self.key else []

    def settings(self, threads: int | None = None) -> Settings:
        backends = (self.backend, *[REFERENCE] * self.over_reference)
        # A composite kernel is not to blame if a kernel that it calls gives other bits each time.
        is_steady = self.backend == COMPOSITE.name and all(each.deterministic for each in self.in_line())
        return changed(settings_of(backends, "error", threads, False), deterministic=is_steady and bool(self.key))


@cache(1024)
def _includes(target: Target) -> Callable[[Kernel], bool]:
    """Return one function for all equal Targets, so that the dispatcher finds the decisions that it has kept."""
    return target.includes


class Answers(NamedTuple):
    oracle: Target
    results: Results


@dataclass(frozen=True)
class Invocation:
    op: Op
    # For each input: a Tensor, a list of Tensors, or None.
    tensors: tuple[Any, ...]
    attrs: Attrs
    # What sets it apart from the other calls of its case.
    note: str = ""

    @cached_property
    def analysis(self) -> Analysis:
        return analyse(self.op, self.tensors, self.attrs)

    @property
    def size(self) -> int:
        """The number of stored elements in the largest input or output."""
        metas = (meta for each in (*self.analysis.metas, *self.analysis.outputs) for meta in lists.members(each))
        return max(math.prod(extent or 0 for extent in meta.values.shape) for meta in metas)

    @property
    def unread(self) -> frozenset[str]:
        """The inputs whose values no kernel may read."""
        return self.op.shape_only_inputs(self.attrs | self.analysis.attrs)

    def is_valid(self) -> bool:
        """Say whether the op accepts the Metas and attributes. The data is not read."""
        try:
            return bool(self.analysis)
        except InvalidArgumentError:
            return False

    def validate(self) -> None:
        """Raise what the dispatcher would raise about the arguments before it ran a kernel."""
        for name, label, value in self.arguments():
            if name in self.analysis.ranges:
                check_range(label, value, self.analysis.ranges[name])
        if self.op.validate:
            self.op.validate(*self.tensors, **self.analysis.attrs)

    def decide(self, target: Target) -> Explanation:
        return resolve(self.analysis, target.settings(), among=_includes(target))

    def plan(
        self, target: Target, threads: int | None = None, new_context: Callable[[Place, int | None], Context] = Context
    ) -> Plan:
        """Plan the call for `target`. No other kernel can stand in for it, whatever the options are."""
        return make_plan(self.analysis, target.settings(threads), new_context, among=_includes(target))

    def run(
        self, target: Target, threads: int | None = None, new_context: Callable[[Place, int | None], Context] = Context
    ) -> Results:
        return results_of(self.op, self.tensors, execute(self.plan(target, threads, new_context), self.tensors))

    def oracles(self, tested: Target | None = None) -> Iterator[Target]:
        """Yield who can answer for this call, the most trusted first. The backend under test comes last."""
        variant = tested.variant if tested and tested.backend == COMPOSITE.name else ANY_VARIANT
        targets = [Target(REFERENCE), Target(REFERENCE, ANY_VARIANT)]
        targets += [Target(COMPOSITE.name, each, over_reference=True) for each in dict.fromkeys([variant, ANY_VARIANT])]
        if tested:
            targets += [tested, Target(tested.backend, ANY_VARIANT)]
        return (target for target in targets if self.decide(target).kernel)

    def answers(self, tested: Target | None = None) -> Answers | None:
        """Run the first oracle. It gets copies, since it might write to its inputs."""
        for oracle in self.oracles(tested):
            is_other = tested is None or oracle.backend != tested.backend
            # A composite kernel may need an op that `reference` lacks.
            with contextlib.suppress(KernelNotFoundError), waiting_for(f"the oracle, {oracle.label}," * is_other):
                return Answers(oracle, self.copied().run(oracle))
        return None

    def answers_if_valid(self, tested: Target) -> Answers | None:
        """Do as `answers` for a call that may make no sense, which an op or its oracle may say with any error."""
        with contextlib.suppress(Exception):
            return self.answers(tested)
        return None

    def copied(self) -> "Invocation":
        return self.mapped(lambda name, label, value: value.with_values(host_copy(value)))

    def mapped(self, change: Callable[[str, str, Tensor], Any]) -> "Invocation":
        """Replace each tensor by `change(name, label, tensor)`. Rulebooks stay, being more than their values."""

        def each(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [None if x is None else change(name, f"{name}[{at}]", x) for at, x in enumerate(value)]
            return value if value is None or isinstance(value, Rulebook) else change(name, name, value)

        return Invocation(self.op, tuple(map(each, self.op.inputs, self.tensors)), self.attrs, self.note)

    def to(self, place: Place) -> "Invocation":
        tensors = tuple(lists.mapped(lambda each: each.to(place), value) for value in self.tensors)
        name = self.op.annotations.place_attribute
        return replace(self, tensors=tensors, attrs=self.attrs | ({name: place} if name else {}))

    def with_frozen_indices(self) -> "Invocation":
        indices = self.analysis.ranges.keys() - self.op.mutates
        return self.mapped(lambda name, label, value: value.freeze() if name in indices else value)

    def replacing(self, name: str, value: Any, note: str = "") -> "Invocation":
        tensors = (value if each == name else old for each, old in zip(self.op.inputs, self.tensors, strict=True))
        return replace(self, tensors=tuple(tensors), note=note)

    def arguments(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yield the name, the label and the value of each tensor."""
        return lists.labelled(self.op.inputs, self.tensors)

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.op.inputs, self.tensors, strict=True))

    @property
    def labelled(self) -> dict[str, Tensor]:
        return by_label(self.named)

    def __str__(self) -> str:
        def described(value: Any) -> str:
            return (
                f"[{', '.join(map(described, value))}]"
                if isinstance(value, list)
                else str(getattr(value, "meta", None))
            )

        tensors = [f"{name}: {described(value)}" for name, value in self.named.items()]
        arguments = ", ".join([*tensors, *(f"{name}={value!r}" for name, value in self.attrs.items())])
        return f"{self.op.name}({arguments}){f', {self.note}' if self.note else ''}"
