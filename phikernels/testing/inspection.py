"""Runs one call on one kernel under guard, and says what is wrong with it."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phikernels.core import lists
from phikernels.core.devices import CPU
from phikernels.dispatcher.verification import by_label
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import as_bytes, changed_bits, disagreement, element, host_copy, is_inexact
from phikernels.testing import isolation
from phikernels.testing.calls import Invocation, Results, Target
from phikernels.testing.guards import STEPPED, TRANSPOSED, Arena, Striding
from phikernels.testing.rounding import Rounding

Arrays = dict[str, NDArray[Any]]
# The form of a call that shows a fault, and what the fault is.
Fault = tuple[Invocation, str]


class Rigor(enum.IntEnum):
    """How much is done with one case. All but REPEATED include what comes before them."""

    # Two runs, which must agree.
    TWICE = enum.auto()
    # Several runs on threads, as for a race.
    REPEATED = enum.auto()
    # A run on unaligned inputs.
    VARIED = enum.auto()
    # Every other form of the call.
    THOROUGH = enum.auto()
    # Repeats, and calls that follow others.
    STATEFUL = enum.auto()


class Conditions(NamedTuple):
    poison: int
    threads: int
    freezes_indices: bool = False
    striding: Striding | None = None
    # How many elements after an aligned address the inputs start.
    shift: int = 0


# The first poison is NaN in every float type and -1 in integers, which may be the right answer; the second is not.
FIRST = Conditions(poison=0xFF, threads=1)
AGAIN = Conditions(poison=0x5B, threads=3, freezes_indices=True)
# A race needs several tries, and threads may share the work wrongly at only some of their counts.
REPEATS = [AGAIN._replace(threads=count, freezes_indices=count == 4) for count in (2, 4, 8, 4)]
UNALIGNED = "with inputs that are aligned only to their elements"


class Run(NamedTuple):
    results: Results
    values: Arrays


@dataclass(frozen=True)
class Inspection:
    """Holds calls to the results that are expected of `asked`. Checks that cannot run are described in `omitted`."""

    asked: Invocation
    target: Target
    expected: Results
    omitted: set[str]
    is_generated: bool = False

    def fault(self, call: Invocation, rigor: Rigor) -> Fault | None:
        return self._first_fault(self._schedules(call, rigor))

    def wrong_result(self, call: Invocation) -> Fault | None:
        """Find a fault that one run shows. A kernel may take another path for frozen indices, so they get a run too."""
        conditions = [FIRST, AGAIN] if call.analysis.ranges else [FIRST]
        return self._first_fault((call, [each]) for each in conditions)

    def _first_fault(self, schedules: Iterable[tuple[Invocation, list[Conditions]]]) -> Fault | None:
        faults = ((call, fault) for call, each in schedules for fault in self._faults(call.to(self.target.place), each))
        return next(faults, None)

    def _schedules(self, call: Invocation, rigor: Rigor) -> Iterator[tuple[Invocation, list[Conditions]]]:
        # With frozen indices, the second run builds the sorted indices that a backend keeps, and the third finds them.
        again = [AGAIN] * (2 if call.analysis.ranges and rigor >= Rigor.THOROUGH else 1)
        yield call, [FIRST, *again, *REPEATS * (rigor in (Rigor.REPEATED, Rigor.STATEFUL))]
        if rigor >= Rigor.VARIED and call.labelled:
            yield replace(call, note=UNALIGNED), [FIRST._replace(shift=1)]
        if rigor < Rigor.THOROUGH:
            return
        if strided := self._strided(call):
            for striding in (STEPPED, TRANSPOSED) if self.target.place is CPU else (STEPPED,):
                note = f"with {' and '.join(strided)} as {striding.description}"
                yield replace(call, note=note), [FIRST._replace(striding=striding)]
        unread = call.unread
        if present := [name for name, value in call.named.items() if name in unread and value is not None]:
            blank = call.mapped(lambda name, label, value: _without_values(value) if name in unread else value)
            yield replace(blank, note=f"with no values in {' and '.join(present)}, as `shape_only` allows"), [FIRST]

    def _strided(self, call: Invocation) -> list[str]:
        kernel = call.decide(self.target).kernel
        return [name for name, wanted in kernel.inputs.items() if wanted.strided] if kernel else []

    def _faults(self, call: Invocation, schedule: list[Conditions]) -> Iterator[str]:
        """Yield what is wrong, gravest first. Take only the first: the others may be its consequences."""
        op, expected, frozen = call.op, by_label(self.expected), call.with_frozen_indices()
        kernel = call.decide(self.target).kernel
        is_deterministic = kernel is None or kernel.deterministic
        # The first run and the latest.
        runs: list[Run] = []
        for conditions in schedule:
            isolation.still_running()
            arena = Arena(self.target.place, conditions.poison, self.omitted)
            staged = self._staged(frozen if conditions.freezes_indices else call, arena, conditions)
            kept = _parts({name: value for name, value in staged.named.items() if name not in op.mutates})
            before = _snapshot(kept)
            arena.poison_heap({value.data.nbytes for value in expected.values()})
            results = staged.run(self.target, conditions.threads, arena.context)
            run = Run(results, _snapshot(_parts(results)))

            if trespass := arena.trespass():
                yield trespass
            yield from _changes("it changed its input, which is not in `mutates`", before, _snapshot(kept))
            yield from _aliases(staged, results, runs[-1].results if runs else {}, arena)
            if op.random:
                self.omitted.add("values, and the same bits on every run: the op is random")
                yield from _always_poison(runs[0].values, run.values) if runs else ()
            else:
                yield from self._wrong_values(run, runs[0] if runs and is_deterministic else None, conditions.poison)
            runs[1:] = [run]

    def _wrong_values(self, run: Run, first: Run | None, poison: int) -> Iterator[str]:
        expected = by_label(self.expected)
        if first:
            values = _with_nans_of(first.values, run.values) if self.is_generated else run.values
            problem = next(_changes("the same call gave other bits the next time", first.values, values), None)
        elif self.is_generated:
            problem = self._rounding.unexplained(by_label(run.results), expected)
        else:
            problem = disagreement(by_label(run.results), expected, self.asked.op.tolerance, self._rounding.recomputed)
        # Poison only explains a wrong value, since in a narrow dtype it may also be a correct rounding.
        if problem:
            yield next(_unwritten(run.values, expected, poison), problem)

    def _staged(self, call: Invocation, arena: Arena, conditions: Conditions) -> Invocation:
        strided = self._strided(call) if conditions.striding else ()

        def staged(name: str, label: str, value: Tensor) -> Tensor:
            if value.frozen and conditions.freezes_indices and name not in call.op.mutates:
                return value
            return arena.admit(label, value, conditions.striding if name in strided else None, conditions.shift)

        return call.mapped(staged)

    @cached_property
    def _rounding(self) -> Rounding:
        return Rounding(self.asked, self.target)


def _without_values(value: Tensor) -> Tensor:
    """Return NaN in place of floats, and zeros in place of integers, which may have to be valid indices."""
    return value.with_values(np.full(value.data.shape, np.nan if is_inexact(value.dtype) else 0).astype(value.dtype))


def _parts(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return each tensor, and its sites or offsets."""
    parts = {}
    for label, value in by_label(named).items():
        parts[label] = value
        parts |= {f"the structure of {label}, part {at}": part for at, part in enumerate(value._structure)}
    return parts


def _snapshot(parts: Mapping[str, Tensor]) -> Arrays:
    return {name: host_copy(value) for name, value in parts.items()}


def _changes(message: str, before: Arrays, after: Arrays) -> Iterator[str]:
    return (f"{message}: {change}" for name, old in before.items() if (change := changed_bits(name, old, after[name])))


def _with_nans_of(first: Arrays, second: Arrays) -> Arrays:
    """Make NaNs that coincide equal. Where two meet, the sign of the result depends on the order of the operands."""
    alike = (name for name, x in second.items() if is_inexact(x.dtype) and x.shape == first[name].shape)
    nans = {name: np.isnan(second[name]) for name in alike}
    return second | {x: np.where(nan & np.isnan(first[x]), first[x], second[x]) for x, nan in nans.items() if nan.any()}


def _aliases(call: Invocation, results: Results, earlier: Results, arena: Arena) -> Iterator[str]:
    """Find outputs that share memory. Frozen ones may, and so may views and in-place outputs, with their own input."""
    op = call.op
    sources = {**op.views, **{name: name for name in op.mutates}}
    writable = [each for each in lists.labelled(results, results.values()) if not each[2].frozen]
    for name, label, output in writable:
        source = sources.get(name)
        others = itertools.chain(
            ((f"the input {each}", value) for owner, each, value in call.arguments() if owner != source),
            (
                (f"the output {each}", value)
                for owner, each, value in writable
                if each != label and (source is None or sources.get(owner) != source)
            ),
            ((f"{each} of an earlier call", value) for each, value in by_label(earlier).items() if source is None),
        )
        for what, other in others:
            if arena.shares_memory(output, other):
                yield f"{label} aliases {what}: they share memory"


def _is_poison(array: NDArray[Any], poison: int) -> NDArray[Any]:
    return np.asarray((as_bytes(array) == poison).all(axis=1))


def _unwritten(values: Arrays, expected: Mapping[str, Tensor], poison: int) -> Iterator[str]:
    for name, wanted in expected.items():
        found = values.get(name)
        if found is None or found.shape != wanted.data.shape:
            continue
        right = np.ravel(wanted.data)
        with np.errstate(all="ignore"):
            # The poison may happen to be the answer, or to be another NaN than the answer.
            wrong = (found.ravel() != right) & ~(np.isnan(found.ravel()) & np.isnan(right))
        # NumPy reads any byte but 0 as True.
        wrong |= found.dtype == bool
        if (missed := np.flatnonzero(wrong & _is_poison(found, poison))).size:
            yield (
                f"{element(name, found, missed[0])} was left unwritten, or comes from unwritten memory; "
                f"expected {right[missed[0]]} ({missed.size} of {found.size} elements)"
            )


def _always_poison(first: Arrays, second: Arrays) -> Iterator[str]:
    """Find unwritten elements with no expected values: they hold each run's own poison."""
    for name, found in first.items():
        if found.shape == second[name].shape:
            missed = np.flatnonzero(_is_poison(found, FIRST.poison) & _is_poison(second[name], AGAIN.poison))
            # A random byte matches both poisons once in 65,536 times.
            if missed.size > (0 if found.itemsize > 1 else 2 + found.size // 4096):
                yield f"{element(name, found, missed[0])} was left unwritten ({missed.size} of {found.size} elements)"
