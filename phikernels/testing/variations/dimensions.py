"""Finds the dimensions of a call: the smallest groups of its sizes that can change together.

A guess is put to the op with Metas, and then to its oracle with values, since an op need not check all that it assumes.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from phikernels.core import lists
from phikernels.core.layouts import SPARSE
from phikernels.testing.backward import gradient_outline
from phikernels.testing.calls import Invocation, Target
from phikernels.testing.cases import Case
from phikernels.testing.variations.resizing import resized
from phikernels.testing.variations.sizes import Part, Sizes, Slot, outline, sizes_of

# How many small groups of equal sizes are tried for one slot, before the large ones.
SMALL_GROUPS = 30
# A dimension up to this size is probed by growing it.
SMALL = 32
# An attribute is probed with at least this, which is no axis.
BEYOND_AXES = 11
# Each tensor of a list costs as much as a whole call.
MAX_MEMBERS = 129
# A filter's height or width multiplies the work, though no tensor shows that.
MAX_FILTER = 17
FILTER_RANK = 4


class Dimension(NamedTuple):
    """Slots that change together. The first of `scaled` has the dimension's size, and the others multiples of it."""

    scaled: tuple[Slot, ...]
    # These stay at the same distance from it, as the length of a matrix's row pointers does.
    shifted: tuple[Slot, ...] = ()
    # The axes of the inferred outputs that change with it.
    outputs: tuple[Slot, ...] = ()
    # The largest size that is worth its cost.
    most: float = math.inf

    @property
    def lead(self) -> Slot:
        return self.scaled[0]

    def at(self, size: int, sizes: Sizes) -> dict[Slot, int]:
        """Return `sizes` with this dimension at `size`."""
        old = sizes[self.lead]
        scaled = {slot: sizes[slot] * size // old for slot in self.scaled}
        return {**sizes, **scaled, **{slot: sizes[slot] + size - old for slot in self.shifted}}


@dataclass(frozen=True)
class Resizable:
    """A case and its dimensions."""

    case: Case
    tested: Target
    # Says whether the kernel takes a call that has Metas for tensors.
    is_taken: Callable[[Invocation], bool] = lambda metas: True

    @cached_property
    def sizes(self) -> dict[Slot, int]:
        return sizes_of(self.case.call)

    @cached_property
    def dimensions(self) -> list[Dimension]:
        found: list[Dimension] = []
        for slot, size in self._leads.items():
            if not any(slot in each.scaled and self.sizes[each.lead] == size for each in found):
                guesses = ((guess, probe) for guess in self._guesses(slot) for probe in _probes(slot, size))
                found += itertools.islice(filter(None, itertools.starmap(self._confirmed, guesses)), 1)
        return found

    @property
    def fixed(self) -> list[Slot]:
        """The sizes of tensors that belong to no dimension."""
        moving = {slot for each in self.dimensions for slot in (*each.scaled, *each.shifted)}
        return [slot for slot in self._leads if slot not in moving and not _is_attribute(slot)]

    @cached_property
    def _leads(self) -> dict[Slot, int]:
        """The sizes to find a dimension for. In a long list, the first two tensors and the last stand for all."""
        members = [(name, len(each)) for name, each in self.case.call.named.items() if isinstance(each, list)]
        inner = {f"{name}[{at}]" for name, length in members for at in range(2, length - 1)}
        return {slot: size for slot, size in self.sizes.items() if size > 0 and slot.owner not in inner}

    def _guesses(self, lead: Slot) -> Iterator[Dimension]:
        """Yield groups that contain `lead`, the smaller ones first."""
        size = self.sizes[lead]
        others = [slot for slot in self.sizes if slot != lead and slot.part is not Part.MEMBERS]
        if lead.part is Part.MEMBERS:
            others = [slot for slot in self.sizes if slot != lead and slot.part is not Part.ATTRIBUTE]
        equal = [] if _is_attribute(lead) else [slot for slot in others if self.sizes[slot] == size]
        tensors = [slot for slot in equal if not _is_attribute(slot)]
        small = itertools.chain.from_iterable(itertools.combinations(equal, count) for count in range(4))
        alike = [[slot for slot in tensors if self.side(slot) == self.side(lead)], tensors, equal]
        groups = dict.fromkeys([*itertools.islice(small, SMALL_GROUPS), *map(tuple, alike)])
        yield from (Dimension((lead, *group)) for group in groups)
        if size > 1:
            larger = [slot for slot in others if self.sizes[slot] > size]
            multiples = [slot for slot in larger if self.sizes[slot] % size == 0]
            for group in dict.fromkeys([(), tuple(tensors), tuple(equal)]):
                for more in dict.fromkeys([*((slot,) for slot in multiples[:SMALL_GROUPS]), tuple(multiples)]):
                    yield from [Dimension((lead, *group, *more))] * bool(more)
                yield from (Dimension((lead, *group), (slot,)) for slot in larger[:SMALL_GROUPS])

    def _confirmed(self, guess: Dimension, probe: int) -> Dimension | None:
        call, sizes = self.case.call, guess.at(probe, self.sizes)
        if (metas := outline(call, sizes)) is None:
            return None
        before, after = _output_sizes(call), _output_sizes(metas)
        changed = tuple(slot for slot in before if before[slot] != after.get(slot))
        stops = {name for name, valid in metas.analysis.ranges.items() if valid != call.analysis.ranges.get(name)}
        is_shown = any((before[slot], after.get(slot)) == (self.sizes[guess.lead], probe) for slot in changed)
        # An attribute is a size only if it is the size of something.
        if _is_attribute(guess.lead) and not stops and not is_shown:
            return None
        case = resized(self.case, self.with_room(sizes))
        if case is None or not case.call.answers_if_valid(self.tested):
            return None
        if before.keys() != after.keys() or any(slot.part is Part.MEMBERS for slot in guess.scaled):
            return guess._replace(outputs=changed, most=MAX_MEMBERS)
        return guess._replace(outputs=changed, most=MAX_FILTER if not is_shown and self._is_filter(guess) else math.inf)

    def _is_filter(self, dimension: Dimension) -> bool:
        """Say whether a dimension is only one axis of a weight that has many."""
        lead, call = dimension.lead, self.case.call
        is_alone = len(dimension.scaled) == 1 and lead.part is Part.AXIS and lead.owner != call.analysis.key_argument
        return is_alone and call.labelled[lead.owner].ndim >= FILTER_RANK

    def side(self, slot: Slot) -> str:
        """Say which axis of its tensor a slot is, in words that also hold for a tensor of another rank."""
        if slot.part is not Part.AXIS:
            return slot.part.name
        is_last = Slot(slot.owner, Part.AXIS, (slot.at or 0) + 1) not in self.sizes
        return "first" if slot.at == 0 else "last" if is_last else f"axis {slot.at}"

    def noun(self, slot: Slot) -> str:
        """Say what a slot counts, such as "columns of x"."""
        owner, side = slot.owner, self.side(slot)
        if _is_attribute(slot):
            return f"as {owner}{'' if slot.at is None else [slot.at]}"
        if side == "first":
            meta = self.case.call.labelled[owner].meta
            return f"{'sites' if meta.layout in SPARSE else 'rows' if meta.ndim > 1 else 'elements'} of {owner}"
        nouns = {"last": "columns", "GRID": f"cells on axis {slot.at}", "SEQUENCES": "sequences", "MEMBERS": "tensors"}
        return f"{nouns.get(side, f'elements on {side}')} of {owner}"

    def with_room(self, sizes: Sizes, along: Sequence[Dimension] = ()) -> Sizes:
        """Grow the grid of each sparse tensor that has more sites than cells, `along` one dimension that it has."""
        for label, value in self.case.call.labelled.items():
            grid = [Slot(label, Part.GRID, at) for at in range(value.meta.sparse_dims)]
            cells = math.prod(sizes[slot] for slot in grid)
            if grid and 0 < cells < (sites := sizes[Slot(label, Part.AXIS, 0)]):
                choices = [each for each in along if each.lead in grid] or [Dimension((grid[0],))]
                chosen = choices[sites % len(choices)]
                sizes = chosen.at(sizes[chosen.lead] * -(-2 * sites // cells), sizes)
        return sizes

    def sizes_with(self, chosen: Iterable[tuple[Dimension, int]], limit: int) -> Sizes | None:
        """Set some dimensions, and cut the others down until no tensor has more than about `limit` elements.

        Return None if the op or the kernel refuses the sizes, or if a tensor stays far above the limit.
        """
        sizes: Sizes = self.sizes
        others, longest = list(self.dimensions), 1
        for dimension, size in chosen:
            if size > dimension.most:
                return None
            sizes, longest = dimension.at(size, sizes), max(longest, size)
            others.remove(dimension)
        grids = [each for each in others if each.lead.part is Part.GRID]
        sizes = self.with_room(sizes, grids)
        if (metas := outline(self.case.call, sizes)) is None:
            return None
        for dimension in sorted((each for each in others if each not in grids), key=lambda each: -sizes[each.lead]):
            size = sizes[dimension.lead]
            # The work may be a product of sizes that meet in no tensor, as those of edges and columns do.
            hidden = longest * size / (4 * limit)
            least = max(2, int(size / max(metas.size / limit, hidden, 1)))
            # The op or the kernel may take only round sizes.
            for fewer in (each for each in (least, *(2**power for power in range(2, 10))) if least <= each < size):
                if (smaller := outline(self.case.call, dimension.at(fewer, sizes))) and self.is_taken(smaller):
                    if smaller.size < metas.size or hidden > 1:
                        sizes, metas = dimension.at(fewer, sizes), smaller
                    break
        return sizes if metas.size <= 16 * limit and self.is_taken(metas) else None

    def elements_with(self, chosen: Iterable[tuple[Dimension, int]], limit: int) -> float:
        """Count the elements of the largest tensor under `sizes_with`. A call that is refused has infinitely many."""
        sizes = self.sizes_with(chosen, limit)
        metas = outline(self.case.call, sizes) if sizes else None
        return metas.size if metas else math.inf

    def of(self, case: Case) -> "Resizable":
        """Return a resized form of the case with the same dimensions, which are not searched for again."""
        other = replace(self, case=case)
        sizes = other.sizes
        kept = [each for each in self.dimensions if sizes.get(each.lead)]
        vars(other)["dimensions"] = [
            each._replace(scaled=_among(each.scaled, sizes), shifted=_among(each.shifted, sizes)) for each in kept
        ]
        return other


def _among(slots: Sequence[Slot], sizes: Sizes) -> tuple[Slot, ...]:
    return tuple(slot for slot in slots if slot in sizes)


def _is_attribute(slot: Slot) -> bool:
    return slot.part is Part.ATTRIBUTE


def _probes(slot: Slot, size: int) -> list[int]:
    """Choose other sizes to try. Three times a size is as even or odd as it, and a multiple of the same numbers."""
    if size > SMALL:
        return [size // 2 if size % 4 == 0 else size - 2, SMALL // 2 if size % 2 == 0 else size + 1]
    if _is_attribute(slot):
        return [max(3 * size, BEYOND_AXES), *[size - 1] * (size > 2)]
    return [3 * size, *[size - 1] * (size > 2)]


def _output_sizes(call: Invocation) -> dict[Slot, int | None]:
    outputs = lists.labelled(call.op.outputs, call.analysis.outputs)
    return {Slot(label, Part.AXIS, at): x for _, label, meta in outputs for at, x in enumerate(meta.shape or [None])}


def resizable(sample: Case, target: Target, is_backward: bool) -> Resizable:
    """Prepare the root of a sample to be resized, for a kernel of the sample's op or of its gradient op."""
    order, case = int(is_backward), sample
    while case.origin:
        order, case = order + 1, case.origin

    def is_taken(metas: Invocation) -> bool:
        call: Invocation | None = metas
        # A size that depends on the data is None, on which an op or `supports` may fail. The real call then decides.
        with contextlib.suppress(Exception):
            for _ in range(order):
                call = call and gradient_outline(call)
            return bool(call and call.decide(target).kernel)
        return True

    return Resizable(case, target, is_taken)
