"""Tries a kernel on a tensor of more than 2^31 elements, where a 32-bit offset wraps round.

No oracle could answer for such a call. A small case is therefore cut in two along one dimension, and rows of zeros
are put between its halves. If the oracle gives the same first and last rows with 8 such rows as with 16, the kernel
must give them too with millions. On the host the zeros take no memory until they are written.
"""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phikernels.core import lists
from phikernels.core.host import untouched_zeros
from phikernels.dispatcher.verification import by_label
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor
from phikernels.tensors.conversion import tensor
from phikernels.testing import isolation
from phikernels.testing.calls import Invocation, Results, Target
from phikernels.testing.cases import Case
from phikernels.testing.coverage import Coverage
from phikernels.testing.questions import Question
from phikernels.testing.rounding import Rounding
from phikernels.testing.trials import Doing, Status, Trial, described
from phikernels.testing.variations.dimensions import Dimension, Resizable
from phikernels.testing.variations.sizes import Part, Slot, meta_with, outline

OFFSET = 2**31
SUBJECT = "offsets past 2^31"
GAPS = (8, 16)
# Each such call takes seconds.
MAX_CALLS = 2
MAX_SAMPLES = 4
GIGABYTE = 10**9


def free_memory() -> int:
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if "SC_AVPHYS_PAGES" in os.sysconf_names else 0


def huge_trials(questions: Iterable[Question], target: Target, coverage: Coverage) -> Iterator[Trial]:
    seeds = (Resizable(Case(x.call.op, x.call.tensors, x.call.attrs), target) for x in questions)
    stretches = (_Stretch(seed, dimension) for seed in seeds for dimension in seed.dimensions)
    plans = filter(None, (each.plan() for each in stretches if each.is_possible))
    by_noun = {each.stretch.noun: each for each in sorted(plans, key=lambda each: -each.bytes)}
    if not by_noun:
        coverage.lack(SUBJECT, "no dimension was found along which zeros leave the other results as they are")
    for chosen in sorted(by_noun.values(), key=lambda each: each.bytes)[:MAX_CALLS]:
        what = f"{SUBJECT} along the {chosen.stretch.noun}"
        try:
            if chosen.bytes > free_memory():
                raise MemoryError
            trial = chosen.trial()
        except MemoryError:
            coverage.lack(what, f"they need more than {chosen.bytes / GIGABYTE:.0f} GB of free memory")
            continue
        if trial.status is Status.PASSED:
            coverage.note(SUBJECT, f"along the {chosen.stretch.noun}")
        yield trial


@dataclass(frozen=True)
class _Stretch:
    """A case, and the dimension along which it is pulled apart."""

    seed: Resizable
    dimension: Dimension

    @property
    def noun(self) -> str:
        return self.seed.noun(self.dimension.lead).removeprefix("as ")

    @property
    def length(self) -> int:
        return self.seed.sizes[self.dimension.lead]

    @property
    def is_possible(self) -> bool:
        """Say whether the dimension has only axes of dense tensors and attributes, all of one size."""
        tensors, slots = self.seed.case.call.labelled, self.dimension.scaled
        axes = [slot for slot in slots if slot.part is not Part.ATTRIBUTE]
        is_dense = all(slot.part is Part.AXIS and not tensors[slot.owner]._structure for slot in axes)
        is_even = not self.dimension.shifted and all(self.seed.sizes[slot] == self.length for slot in slots)
        return (
            is_dense
            and is_even
            and self.length > 1
            and self.dimension.most == math.inf
            and not self.seed.case.op.random
        )

    def outline(self, gap: int) -> Invocation | None:
        return outline(self.seed.case.call, self.dimension.at(self.length + gap, self.seed.sizes))

    def _kept(self, label: str, shape: tuple[int, ...], slots: tuple[Slot, ...]) -> Any:
        """Return the index of the elements that are not in the gap."""
        ends = np.arange(self.length) - self.length * (np.arange(self.length) >= self.length // 2)
        return np.ix_(*(ends if Slot(label, Part.AXIS, at) in slots else np.arange(n) for at, n in enumerate(shape)))

    def call(self, gap: int) -> Invocation:
        small, metas = self.seed.case.call, self.outline(gap)
        assert metas is not None
        sizes = self.dimension.at(self.length + gap, self.seed.sizes)

        def stretched(name: str, label: str, value: Tensor) -> Tensor:
            data = value.data
            if metas.analysis.ranges.get(name) != small.analysis.ranges.get(name):
                data = np.where(data >= self.length // 2, data + gap, data)
            whole = untouched_zeros(meta_with(label, value, sizes).values.shape, value.dtype)
            whole[self._kept(label, data.shape, self.dimension.scaled)] = data
            return value.with_values(whole)

        return replace(small.mapped(stretched), attrs=metas.attrs)

    def ends(self, results: Results) -> dict[str, Tensor]:
        dense = {label: value for label, value in by_label(results).items() if not value._structure}
        arrays = {label: kind_of(value.place).download(value.data) for label, value in dense.items()}
        return {label: tensor(x[self._kept(label, x.shape, self.dimension.outputs)]) for label, x in arrays.items()}

    def plan(self) -> "_Plan | None":
        target, (near, far) = self.seed.tested, (self.outline(gap) for gap in GAPS)
        if near is None or far is None or far.size <= near.size:
            return None
        gap = OFFSET * (GAPS[1] - GAPS[0]) // (far.size - near.size) + 1
        metas = self.outline(gap)
        answers = [self.call(each).answers_if_valid(target) for each in GAPS]
        if metas is None or not metas.decide(target).kernel or not all(answers):
            return None
        first, second = (self.ends(each.results) for each in answers if each)
        steady = {label: x for label, x in first.items() if np.array_equal(x.data, second[label].data) and x.data.any()}
        tensors = (meta for each in (*metas.analysis.metas, *metas.analysis.outputs) for meta in lists.members(each))
        size = sum(math.prod(extent or 0 for extent in meta.values.shape) * meta.dtype.itemsize for meta in tensors)
        return _Plan(self, gap, steady, size) if steady else None


@dataclass(frozen=True)
class _Plan:
    stretch: _Stretch
    gap: int
    expected: dict[str, Tensor]
    bytes: int

    def trial(self) -> Trial:
        seed, call = self.stretch.seed, self.stretch.call(self.gap)
        subject = f"{call}, with zeros in all but the first and last {self.stretch.length // 2} {self.stretch.noun}"
        isolation.announce(lambda: Doing(subject))
        try:
            with isolation.waiting_for(f"the kernel, on {self.bytes / GIGABYTE:.0f} GB of tensors,"):
                found = self.stretch.ends(call.to(seed.tested.place).run(seed.tested))
        except MemoryError:
            raise
        except Exception as error:
            return Trial(Status.FAILED, f"{subject}\n{described(error)}")
        if problem := Rounding(seed.case.call, seed.tested).unexplained(found, self.expected):
            return Trial(Status.FAILED, f"{subject}\nleaving out those, {problem}\nit fails only with {SUBJECT}")
        return Trial(Status.PASSED)
