"""Reduces a failing case to a small one that fails in the same way, and finds what sets it apart."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from phikernels.tensors.comparison import is_inexact, widened
from phikernels.testing import isolation
from phikernels.testing.backward import rebuilt
from phikernels.testing.calls import Target
from phikernels.testing.cases import Case
from phikernels.testing.inspection import Rigor
from phikernels.testing.isolation import Stopped, isolated
from phikernels.testing.questions import Question, posed
from phikernels.testing.state import OTHER_VALUES, UPDATED
from phikernels.testing.trials import Attempt, Status, Trial
from phikernels.testing.variations import inputs, patterns, plan
from phikernels.testing.variations.dimensions import Dimension, Resizable
from phikernels.testing.variations.patterns import Pattern
from phikernels.testing.variations.resizing import resized
from phikernels.testing.variations.values import Array, Style

# Shrinking stops after this much work, of which a try is one unit and one more for each so many elements.
WORK = 2000
ELEMENTS_PER_UNIT = 15_000
LADDER = [*plan.SIZES, *plan.LONG_SIZES, *(2**power for power in range(17, 31))]
PLAIN = Style("plain", lambda shape, rng: rng.uniform(1, 2, shape))
# Values outside this range are called large or small.
USUAL = (1e-2, 50)

# Puts a question to the kernel.
Ask = Callable[[Question, Rigor], Trial]


def shrunk(failure: Trial, target: Target, *, is_backward: bool, ask: Ask | None = None) -> Trial:
    """Return the smallest failure that is found. Its reason says what sets it apart, and what it was shrunk from."""

    def ask_here(question: Question, rigor: Rigor) -> Trial:
        return Attempt(question.case, target, is_backward=is_backward, rigor=rigor, memo=question.memo).make()

    assert failure.case is not None
    shrinker = _Shrinker(failure.case, failure.condition, target, is_backward, ask or ask_here)
    with np.errstate(all="ignore"):
        if not shrinker.reproduces():
            return replace(failure, reason="\n".join([failure.reason, *shrinker.doubts]))
        smallest = shrinker.minimise()
        contents = dict(shrinker.contents())
        smallest = shrinker.concentrate(contents) or smallest
        findings = [*shrinker.sizes(), *contents.values(), *[f"only {failure.condition}"] * bool(failure.condition)]
    lines = [(smallest or failure).reason, *(f"it fails {each}" for each in findings)]
    if smallest is None:
        return replace(failure, reason="\n".join(lines))
    return replace(smallest, reason="\n".join([*lines, f"it was shrunk from {failure.reason}"]), is_shrunk=True)


def shrunk_crash(failure: Trial, target: Target, is_backward: bool, timeout: float | None) -> Trial:
    """Shrink a case that ends the process, with a new child for each try. After a hang there are no more."""
    hangs: list[Stopped] = []

    def ask(question: Question, rigor: Rigor) -> Trial:
        attempt = Attempt(question.case, target, is_backward=is_backward, rigor=rigor, memo=question.memo)
        if hangs:
            return Trial(Status.DECLINED)
        (outcome,) = isolated([lambda: replace(attempt.make(), case=None)], timeout, on_case=isolation.still_running)
        if not isinstance(outcome, Stopped):
            return replace(outcome, case=question.case)
        hangs.extend([outcome] * (not outcome.has_crashed))
        return Trial(Status.DECLINED if hangs else Status.FAILED, f"{question.call}\n{outcome.reason}", question.case)

    return shrunk(failure, target, is_backward=is_backward, ask=ask)


class _Shrinker:
    def __init__(self, case: Case, condition: str, target: Target, is_backward: bool, ask: Ask) -> None:
        self.case, self.condition, self.target, self.is_backward, self.ask = case, condition, target, is_backward, ask
        self.start = self.best = Resizable(case.root, target)
        # However large the case is, there is enough to repeat it and to start cutting it.
        self.rigor, self.work = Rigor.STATEFUL, -12 * case.root.size / ELEMENTS_PER_UNIT
        self.doubts: list[str] = []

    def _outcome(self, root: Case | None) -> Trial | None:
        """Return None if the case is not one that the kernel can be tried on, or if the work is used up."""
        isolation.still_running()
        # Large cases are given up first, so that there is still work left for the other dimensions and the findings.
        if root is None or self.work > WORK * (2 if root.size < ELEMENTS_PER_UNIT else 1):
            return None
        self.work += 1 + root.size / ELEMENTS_PER_UNIT * (1 if self.rigor in (Rigor.TWICE, Rigor.VARIED) else 3)
        case = rebuilt(self.case, root, self.target)
        question = posed(case, self.target, is_backward=self.is_backward) if case else None
        return self.ask(question, self.rigor) if question else None

    def _failure(self, root: Case | None) -> Trial | None:
        trial = self._outcome(root)
        # Once a cache is stale, any call may show it.
        is_alike = trial and (trial.condition == self.condition or self.condition in (UPDATED, OTHER_VALUES))
        return trial if trial and trial.status is Status.FAILED and is_alike else None

    def _passes(self, root: Case | None) -> bool:
        trial = self._outcome(root)
        return trial is not None and trial.status in (Status.PASSED, Status.UNCHECKED)

    def reproduces(self) -> bool:
        """Find the least rigor under which the case fails again."""
        root = self.start.case
        for rigor in [Rigor.STATEFUL] if self.condition in (UPDATED, OTHER_VALUES) else list(Rigor):
            self.rigor = rigor
            if self._failure(root):
                return True
        if not (root.outputs or root.gradients) or root.generated:
            self.doubts += [
                "it passed when it was tried again, so it depends on chance or on earlier calls"
            ] * self._passes(root)
        return False

    def minimise(self) -> Trial | None:
        """Cut each dimension down, from its end and then from its start, until none gets smaller."""
        smallest, has_shrunk = None, True
        while has_shrunk:
            has_shrunk = False
            for lead in sorted((each.lead for each in self.best.dimensions), key=lambda lead: -self.best.sizes[lead]):
                for from_end in (False, True):
                    dimension = next((each for each in self.best.dimensions if each.lead == lead), None)
                    if dimension and (found := self._cut(dimension, from_end)):
                        self.best, smallest, has_shrunk = self.best.of(found[0]), found[1], True
        return smallest

    def concentrate(self, names: Iterable[str]) -> Trial | None:
        """Fill these inputs with their largest value, and cut again. The values that matter may have been far apart."""
        start, smallest = self.best, None
        for name, _, value in start.case.call.arguments():
            if name in names and is_inexact(value.dtype) and value.data.size > 1:
                peak = value.data.flat[np.abs(value.data).argmax()].real
                root = inputs.with_values(self.best.case, [name], np.random.default_rng(0), _filled_with(peak))
                self.best = self.best.of(root) if self._failure(root) else self.best
        if self.best is not start and not (smallest := self.minimise()):
            self.best = start
        return smallest

    def _at(self, dimension: Dimension, size: int, from_end: bool = False) -> Case | None:
        return resized(self.best.case, dimension.at(size, self.best.sizes), from_end=from_end)

    def _cut(self, dimension: Dimension, from_end: bool) -> tuple[Case, Trial] | None:
        """Climb the usual sizes to the first that fails, since larger ones need not, and then bisect below that."""

        def failing(size: int) -> tuple[Case, Trial] | None:
            root = self._at(dimension, size, from_end)
            # A case that fails only by chance would not repeat from its file.
            trial = self._failure(root) and self._failure(root)
            return (root, trial) if root and trial else None

        low, high, found = 0, self.best.sizes[dimension.lead], None
        for size in (each for each in LADDER if each < high):
            if found := failing(size):
                high = size
                break
            low = size
        while high - low > 1:
            middle = (low + high) // 2
            smaller = failing(middle)
            low, high, found = (low, middle, smaller) if smaller else (middle, high, found)
        return found

    def sizes(self) -> Iterator[str]:
        for dimension in self.best.dimensions:
            size, noun = self.best.sizes[dimension.lead], self.best.noun(dimension.lead)
            if size > 1 and self._passes(self._at(dimension, size - 1)):
                # New values may not show a fault that these do, so a larger size is judged against this one's.
                same, above = (self._redrawn(self._at(dimension, each)) for each in (size, size + 1))
                is_alone = self._failure(same) and self._passes(above)
                yield (
                    f"with {size:,} {noun}, but not with one more or one less" if is_alone else f"from {size:,} {noun}"
                )

    def _redrawn(self, root: Case | None) -> Case | None:
        return root and inputs.with_values(root, inputs.free_inputs(root), np.random.default_rng(0))

    def contents(self) -> Iterator[tuple[str, str]]:
        """Find the inputs without whose special values or order the case passes."""
        root, rng = self.best.case, np.random.default_rng(0)
        for name in inputs.holders_of_values(root):
            given = root.upstream.values() if name == inputs.UPSTREAM else [root.call.named[name]]
            arrays = [x.data for each in given for x in (each if isinstance(each, list) else [each]) if x is not None]
            special = _special(
                np.concatenate([widened(np.ravel(each)) for each in arrays]), is_inexact(arrays[0].dtype)
            )
            if special and self._passes(inputs.with_values(root, [name], rng, PLAIN)):
                yield name, f"only with {special} in {name}"
        for name in inputs.holders_of_indices(root):
            value = root.call.named[name]
            is_plain = not isinstance(value, list) and not value._structure
            if (
                is_plain
                and not patterns.is_sorted(value.data)
                and self._passes(inputs.with_pattern(root, [name], Pattern.SORTED, rng))
            ):
                yield name, f"only while {name} is not sorted"


def _filled_with(value: float) -> Style:
    return Style("equal values", lambda shape, rng: np.full(shape, value))


def _special(values: Array, is_float: bool) -> str | None:
    sizes = np.abs(values)
    if not np.isfinite(sizes).all():
        return "NaN or infinity"
    if sizes.max(initial=0) > USUAL[1]:
        return f"large values (up to {sizes.max():.3g})"
    if is_float and 0 < sizes.max(initial=0) < USUAL[0]:
        return f"small values (up to {sizes.max():.3g})"
    if is_float and not patterns.is_distinct(values):
        return "ties"
    return "negative values" if (values.real < 0).all() and values.size else None
