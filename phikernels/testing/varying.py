"""Puts variations of the samples that a kernel has passed to that kernel."""

import math
import time
import zlib
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from phikernels.core import attributes
from phikernels.dispatcher.verification import by_label
from phikernels.errors import InvalidArgumentError
from phikernels.tensors.comparison import is_inexact
from phikernels.testing import huge, isolation
from phikernels.testing.backward import rebuilt, with_upstream
from phikernels.testing.calls import Target
from phikernels.testing.cases import Case
from phikernels.testing.coverage import Coverage
from phikernels.testing.inspection import Rigor
from phikernels.testing.questions import Question, posed
from phikernels.testing.trials import Attempt, Status, Trial
from phikernels.testing.variations import inputs, plan
from phikernels.testing.variations.dimensions import Dimension, Resizable, resizable
from phikernels.testing.variations.plan import Variation
from phikernels.testing.variations.search import at_random

# At an effort of 1: how many samples are varied, and how much work is done. Work is counted and not timed, so that
# a verdict does not depend on the machine. A case is one unit, and more if it has many tensors or elements.
SAMPLES = 64
WORK = 7000
ELEMENTS_PER_UNIT = 8000
# A dimension is tried at these sizes before any larger one. If a step takes this long, and this many times as
# long as the one before, its work is about quadratic, and 70,000 would take hours. Linear work grows 4 times.
PROBES = (256, 1024, 4096, 16384)
NOTICEABLE_SECONDS, STEEP = 0.05, 8
MOST_IF_STEEP = 1025
MAX_DEPTH = 10**7


class Depth(NamedTuple):
    """How hard a check looks. See `Check.run`."""

    effort: float = 1.0
    deep: float = 0.0
    seed: int = 0

    def validate(self) -> None:
        attributes.integer("seed", self.seed, 0)
        for name, value in (("effort", self.effort), ("deep", self.deep)):
            if not 0 <= attributes.real(name, value) <= MAX_DEPTH:
                raise InvalidArgumentError(f"{name} must be from 0 to {MAX_DEPTH:,}, got {value!r}")


class Varying:
    """The variations of one op's samples, for a kernel of that op or with `is_backward` of its gradient op."""

    def __init__(self, samples: Sequence[Case], target: Target, is_backward: bool, coverage: Coverage) -> None:
        self.target, self.is_backward, self.coverage = target, is_backward, coverage
        # A call of a gradient op is varied through the sample that it came from.
        self.derived = {id(case.root): case for case in samples}
        roots = (case.root for case in self.derived.values())
        ordered = plan.spread([each for each in roots if _has_elements(each)])
        self.seeds = [resizable(self.derived[id(root)], target, is_backward) for root in ordered]
        self.work = 0.0
        # For the latest case: when the oracle was done with it, and whether it took it.
        self.answered_at, self.was_answered = 0.0, False
        self.is_steep: dict[tuple[Hashable, str, bool], bool] = {}

    def planned(self, effort: float) -> Iterator[Trial]:
        seeds, count = self.seeds, math.ceil(SAMPLES * effort)
        # With less effort, each key gets another share of the work, so that a whole backend still meets most of it.
        turn = np.random.default_rng(zlib.crc32(str(self.target.key).encode()))
        if effort < 1:
            seeds = [seeds[at] for at in sorted(turn.permutation(len(seeds))[:count])]
        if len(self.seeds) > count:
            self.coverage.lack("variations of some samples", "there are too many for this --effort")
        seeds = seeds[:count]
        variations = plan.planned(seeds, is_backward=self.is_backward)
        if effort < 1:
            variations = [variations[at] for at in turn.permutation(len(variations))]
        for variation in variations:
            if self.work + variation.limit / ELEMENTS_PER_UNIT > WORK * effort:
                self.coverage.lack("some of the planned variations", "they need a higher --effort")
            else:
                yield from self._tried(variation, np.random.default_rng(0))
        moving = {seed.noun(x) for seed in seeds for each in seed.dimensions for x in (*each.scaled, *each.shifted)}
        for noun in dict.fromkeys(seed.noun(slot) for seed in seeds for slot in seed.fixed):
            if noun not in moving:
                self.coverage.lack(f"other numbers of {noun}", "no valid call with another was found")

    def searched(self, seconds: float, seed: int) -> Iterator[Trial]:
        """Try offsets past 2^31, and then random variations until the time is up."""
        first = self.seeds[: huge.MAX_SAMPLES]
        for resizable_case in first:
            for dimension in resizable_case.dimensions:
                yield from self._probed(resizable_case, dimension)
        if any(self.is_steep.values()):
            self.coverage.lack(huge.SUBJECT, "the op's work grows too fast")
        else:
            yield from huge.huge_trials(self._questions(first), self.target, self.coverage)
        deadline, finite = time.monotonic() + seconds, [each for each in self.seeds if each.case.is_finite]
        before, number = self.coverage.variations, 0
        while finite and time.monotonic() < deadline:
            rng, number = np.random.default_rng([seed, number]), number + 1
            yield from self._tried(at_random(finite, rng, is_backward=self.is_backward), rng)
        self.coverage.note("random search", f"{self.coverage.variations - before:,} cases from seed {seed}")

    def _questions(self, seeds: Iterable[Resizable]) -> Iterator[Question]:
        finite = (seed for seed in seeds if seed.case.is_finite)
        return filter(
            None, (self._posed(plan.rounded(seed, 64, plan.ROUND_CASE), np.random.default_rng(0)) for seed in finite)
        )

    def _posed(self, variation: Variation, rng: np.random.Generator) -> Question | None:
        sample, target = self.derived[id(variation.seed.case)], self.target
        if (root := variation.resized()) is None:
            return None
        self.work += max(1, len(root.call.labelled) / 2 - 1) + root.size / ELEMENTS_PER_UNIT
        if variation.only == inputs.UPSTREAM and (answers := root.call.answers_if_valid(target)):
            root = with_upstream(root, answers.results)
        # Finite differences do not hold at every size of value.
        case = rebuilt(sample, replace(variation.applied(root, rng), differentiable=False), target)
        if case is None or not (self.is_backward or case.call.decide(target).kernel):
            return None
        return posed(case, target, is_backward=self.is_backward)

    def _tried(self, variation: Variation, rng: np.random.Generator) -> Iterator[Trial]:
        for dimension in (each for each, size in variation.sizes if size > MOST_IF_STEEP):
            if (yield from self._probed(variation.seed, dimension)):
                what = f"more than {MOST_IF_STEEP:,} {variation.seed.noun(dimension.lead)}"
                self.coverage.lack(what, "the work of the kernel or of its oracle grows faster than that number")
                return
        yield from self._run(variation, rng)

    def _probed(self, seed: Resizable, dimension: Dimension) -> Generator[Trial, None, bool]:
        """Find out, once, whether the work is quadratic in a dimension, as it is in a search among pairs of rows."""
        key = plan.settings_of(seed.case), seed.noun(dimension.lead), bool(dimension.outputs)
        if any(is_steep and other[1:] == key[1:] for other, is_steep in self.is_steep.items()):
            return True
        if key not in self.is_steep:
            self.is_steep[key], before = False, np.full(2, math.inf)
            for size in PROBES:
                probe, seconds = Variation(seed, ((dimension, size),), 2 * size), np.full(2, math.inf)
                # A first run may have had to compile, so a slow one is repeated, unless the oracle is the slow part.
                for _ in range(3):
                    start = time.process_time()
                    yield from self._run(probe, np.random.default_rng(0), counts=False)
                    # A kernel that is slow but linear would hide a quadratic oracle in their sum.
                    seconds = np.minimum(seconds, [self.answered_at - start, time.process_time() - self.answered_at])
                    if seconds.sum() < NOTICEABLE_SECONDS or seconds[0] > 10 * NOTICEABLE_SECONDS:
                        break
                if (seconds > np.maximum(NOTICEABLE_SECONDS, STEEP * before)).any():
                    self.is_steep[key] = True
                    break
                # A size that was refused says nothing about the next.
                before = seconds if self.was_answered else np.full(2, math.inf)
        return self.is_steep[key]

    def _run(self, variation: Variation, rng: np.random.Generator, counts: bool = True) -> Iterator[Trial]:
        """Without `counts`, the case leaves no trace unless it fails, since timing decides how often it runs."""
        isolation.still_running()
        work = self.work
        with np.errstate(all="ignore"):
            question = self._posed(variation, rng)
            self.answered_at, self.was_answered = time.process_time(), question is not None
            if question is None or (variation.style and variation.style.is_extreme and not _only_picks(question)):
                return
            elements = sum(math.prod(each.data.shape) for each in by_label(question.memo[True].results).values())
            self.work += elements / ELEMENTS_PER_UNIT / 2
            trial = Attempt(
                question.case, self.target, is_backward=self.is_backward, rigor=variation.rigor, memo=question.memo
            ).make()
        self.work = self.work if counts else work
        if trial.status is Status.PASSED and counts:
            self._count(variation)
        if trial.status is Status.FAILED or (trial.status is Status.PASSED and counts):
            yield trial

    def _count(self, variation: Variation) -> None:
        coverage = self.coverage
        coverage.variations += 1
        for dimension, size in variation.sizes:
            coverage.sizes[variation.seed.noun(dimension.lead)].add(size)
        if variation.style:
            coverage.note("values", variation.style.name)
        if variation.pattern:
            coverage.note("indices", variation.pattern)
        if variation.rigor is Rigor.REPEATED:
            coverage.note("state", "repeats of a large call on 2 to 8 threads")
        if variation.rigor >= Rigor.VARIED:
            coverage.note("memory", "aligned and unaligned inputs")
        if variation.rigor is Rigor.STATEFUL and not variation.seed.case.op.random:
            coverage.note("state", "updates in place", "other values of the same shape")


def _has_elements(case: Case) -> bool:
    """A ragged tensor of no width has only offsets to give, and is not empty if it has rows."""
    shapes = (x.data.shape[:1] if x._structure else x.data.shape for x in case.call.labelled.values())
    return not any(0 in shape for shape in shapes) and 0 not in case.call.analysis.key.values.shape


def _only_picks(question: Question) -> bool:
    """Say whether the op has only picked among its inputs' values, which takes no arithmetic that could overflow."""
    given, picked = (
        np.concatenate(
            [[], *(np.ravel(each.data).astype(complex) for each in tensors.values() if is_inexact(each.dtype))]
        )
        for tensors in (question.case.call.labelled, by_label(question.memo[True].results))
    )
    return bool(picked.any() and np.isin(picked[picked != 0], given).all())
