"""Chooses the variations of a default check. The choice depends on nothing but the samples, so a verdict repeats."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from phikernels.tensors.comparison import is_inexact
from phikernels.testing.cases import Case
from phikernels.testing.inspection import Rigor
from phikernels.testing.variations import inputs, values
from phikernels.testing.variations.dimensions import Dimension, Resizable
from phikernels.testing.variations.patterns import Pattern
from phikernels.testing.variations.resizing import resized
from phikernels.testing.variations.sizes import Part
from phikernels.testing.variations.values import Style

T = TypeVar("T")

# On, below and above each power of two, and some sizes between them that models use.
SIZES = sorted({2**power + step for power in range(1, 13) for step in (-1, 0, 1)} | {6, 12, 24, 48, 80, 96, 100})
SIZES = sorted([*SIZES, 192, 384, 768, 1000, 1536, 3000, 6144])
# These cost much more, so the samples share them.
LONG_SIZES = [2**power + step for power in range(13, 17) for step in (-1, 0, 1)]
# Far enough past 65,536 that a 16-bit count of nearly all the elements wraps too. It is prime.
LONGEST = 70_001
# These come first, in case there is not enough effort for all.
KEY_SIZES = (1, 17, 32, 64, 257, 1024, 4097)
# Every dimension has one of these at once, since a fast path may need all of them round, and a tile has two edges.
ROUND_SIZES = (64, 33, 16, 128, 65, 256, 129, 48)
# The elements of a case whose other dimensions are cut down, of a round case, and of one that starts threads.
SMALL_CASE, ROUND_CASE, LARGE_CASE = 2**12, 2**17, 2**20
# With no more ladders of sizes than this, each is climbed whole.
FEW_LADDERS = 12


@dataclass(frozen=True)
class Variation:
    """How to make one case from a sample. A style and a pattern apply to the inputs in `only`, or else to all."""

    seed: Resizable
    sizes: tuple[tuple[Dimension, int], ...] = ()
    limit: int = SMALL_CASE
    style: Style | None = None
    pattern: Pattern | None = None
    only: str | None = None
    rigor: Rigor = Rigor.VARIED
    # Lower ones are tried first.
    rank: int = 0

    def resized(self) -> Case | None:
        if not self.sizes:
            return self.seed.case.varied(self.seed.case.call)
        sizes = self.seed.sizes_with(self.sizes, self.limit)
        return resized(self.seed.case, sizes) if sizes else None

    def applied(self, case: Case, rng: np.random.Generator) -> Case:
        """Give a resized case its style and its pattern."""
        names = [self.only] if self.only else inputs.free_inputs(case)
        if self.style:
            case = inputs.with_values(case, names, rng, self.style)
        return inputs.with_pattern(case, names, self.pattern, rng) if self.pattern else case


def settings_of(case: Case) -> Hashable:
    """Return what is likely to choose among a kernel's paths, whatever the sizes are."""
    chosen = [(name, value) for name, value in case.attrs.items() if isinstance(value, str | bool) and value]
    return tuple(sorted(chosen)), tuple(value is None for value in case.inputs)


def kind_of(case: Case) -> Hashable:
    shapes = {(name, value.ndim, value.layout) for name, _, value in case.call.arguments()}
    return settings_of(case), frozenset(shapes), case.is_finite


def spread(cases: Sequence[Case]) -> list[Case]:
    """Order the cases so that any first few of them differ as much as possible, and are of the commonest kinds."""
    by_settings = _grouped((settings_of(case), case) for case in cases)
    by_kind = [_grouped((kind_of(case), case) for case in each) for each in by_settings]
    ordered = [sorted(kinds, key=lambda each: (not each[0].is_finite, -len(each))) for kinds in by_kind]
    return _interleaved([_interleaved(kinds) for kinds in ordered])


def _grouped(pairs: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return list(groups.values())


def _interleaved(groups: Iterable[Sequence[T]]) -> list[T]:
    return [item for row in itertools.zip_longest(*groups) for item in row if item is not None]


def planned(seeds: Sequence[Resizable], *, is_backward: bool) -> list[Variation]:
    """List the variations of the samples, which are in the order of `spread`, the most telling first."""
    finite = [seed for seed in seeds if seed.case.is_finite]
    families = _grouped((settings_of(seed.case), seed) for seed in finite)
    found = [*_ladders(finite, [kind_of(family[0].case) for family in families])]
    for family in families:
        found += [*_of_family(family, is_backward)]
    for main in finite[:1]:
        # A kernel may cache only what is large, and its vector path may have counters of its own.
        found += [
            rounded(main, 256, ROUND_CASE, rigor=Rigor.STATEFUL, rank=1),
            *long(main, 16, 8219, Rigor.STATEFUL, 1),
        ]
        found += long(main, 32, LONGEST, Rigor.TWICE, rank=2)
    for at, seed in enumerate(seeds):
        # With NaN and infinities, this is what puts them through a vector path.
        found += [rounded(seed, size, SMALL_CASE, rank=1) for size in (32, ROUND_SIZES[at % len(ROUND_SIZES)])]
    return sorted(found, key=lambda each: each.rank)


def _ladders(seeds: Sequence[Resizable], main_kinds: Sequence[Hashable]) -> Iterator[Variation]:
    """Take each dimension through the sizes. Samples of one kind that have the same dimension take turns."""
    pairs = [(seed, dimension) for seed in seeds for dimension in seed.dimensions]
    ladders = _grouped(((kind_of(seed.case), _role(seed, each)), (seed, each)) for seed, each in pairs)
    for number, ladder in enumerate(ladders):
        is_main = len(ladders) <= FEW_LADDERS or kind_of(ladder[0][0].case) in main_kinds
        sizes = [*SIZES, LONGEST] if is_main else sorted({*SIZES[number % 8 :: 8], *KEY_SIZES[1:4]})
        sizes += [LONGEST] * (not is_main and ladder[0][0].side(ladder[0][1].lead) == "first")
        for size, (seed, dimension) in zip(sizes, itertools.cycle(ladder)):
            rank = 0 if is_main and size in (*KEY_SIZES, LONGEST) else 2 if is_main else 3
            limit = max(SMALL_CASE, 2 * size)
            chosen = _at_least(seed, dimension, size, limit) if size == LONGEST else ((dimension, size),)
            yield Variation(seed, chosen, limit, rank=rank)
    main = [(seed, each) for seed, each in pairs if kind_of(seed.case) in main_kinds]
    for group in _grouped((_role(seed, each), (seed, each)) for seed, each in main):
        for size, (seed, dimension) in zip(LONG_SIZES, itertools.cycle(group)):
            yield Variation(seed, ((dimension, size),), 2 * size, rank=2)


def _role(seed: Resizable, dimension: Dimension) -> Hashable:
    """Tell an axis that is reduced from one that is kept, though both are the same axis of the same input."""
    return dimension.lead.owner.partition("[")[0], seed.side(dimension.lead), bool(dimension.outputs)


def _of_family(family: Sequence[Resizable], is_backward: bool) -> Iterator[Variation]:
    """Vary the samples that have the same settings in values, indices and state."""
    main, turns = family[0], itertools.cycle(family)
    yield rounded(main, ROUND_SIZES[0], ROUND_CASE, rigor=Rigor.STATEFUL)
    yield from (rounded(main, size, ROUND_CASE, rank=1 + (size > 128)) for size in ROUND_SIZES[1:])
    vector = rounded(main, 32, SMALL_CASE)

    holders = [*inputs.holders_of_values(main.case), *[inputs.UPSTREAM] * is_backward]
    for at, name in enumerate(dict.fromkeys(holders)):
        for style in styles_for(main.case, name):
            yield replace(vector, style=style, only=name, rank=min(at, 2))
            yield Variation(next(turns), style=style, only=name, rank=1 + min(at, 1))
    indexed = inputs.holders_of_indices(main.case)
    for pattern, only in itertools.product(Pattern, [*indexed, *[None] * (len(indexed) > 1)]):
        yield replace(vector, pattern=pattern, only=only)
        yield Variation(next(turns), pattern=pattern, only=only, rank=1)

    # Long runs of one index or of one value are what narrow counters and accumulators fail on.
    is_float = is_inexact(main.case.call.analysis.key.dtype)
    runs = [(values.POSITIVE if is_float else None, Pattern.HUB), (values.MOSTLY_EQUAL, Pattern.SORTED)]
    lengths = [each for each in main.dimensions if each.lead.part is Part.AXIS]
    for dimension, (at, (style, pattern)) in itertools.product(lengths, enumerate(runs)):
        chosen = _at_least(main, dimension, LONGEST, 2 * LONGEST)
        yield Variation(main, chosen, 2 * LONGEST, style, pattern if indexed else None, rank=1 + at)
    yield from long(main, 64, LARGE_CASE // 64 + 27, Rigor.REPEATED, rank=1)


def styles_for(case: Case, name: str) -> list[Style]:
    dtypes = (value.dtype for owner, _, value in case.call.arguments() if owner == name)
    return values.styles(next(dtypes, case.call.analysis.key.dtype))


def rounded(seed: Resizable, size: int, limit: int, *, rigor: Rigor = Rigor.VARIED, rank: int = 0) -> Variation:
    """Give as many dimensions as possible this size, the innermost first."""
    chosen: list[tuple[Dimension, int]] = []
    sized = [each for each in seed.dimensions if each.lead.part not in (Part.MEMBERS, Part.GRID)]
    for dimension in sorted(sized, key=lambda each: (seed.side(each.lead) != "last", -(each.lead.at or 0))):
        if seed.elements_with([*chosen, (dimension, size)], limit) <= limit:
            chosen.append((dimension, size))
    return Variation(seed, tuple(chosen), limit, rigor=rigor, rank=rank)


def long(seed: Resizable, width: int, length: int, rigor: Rigor, rank: int) -> Iterator[Variation]:
    """Give each first axis in turn this length, at this width. With no width to set, it gets all the elements."""
    widths = [(each, width) for each in seed.dimensions if seed.side(each.lead) == "last"]
    widths = widths if seed.elements_with(widths, ROUND_CASE) <= ROUND_CASE else []
    limit = width * (length + 256)
    for dimension in (each for each in seed.dimensions if seed.side(each.lead) == "first"):
        chosen = _at_least(seed, dimension, length if widths else length * width, limit, widths)
        yield Variation(seed, chosen, limit, rigor=rigor, rank=rank)


def _at_least(
    seed: Resizable, dimension: Dimension, size: int, limit: int, beside: Sequence[tuple[Dimension, int]] = ()
) -> tuple[tuple[Dimension, int], ...]:
    """Round a size up, if the op or the kernel takes only multiples of something."""
    choices = [(*beside, (dimension, size + -size % step)) for step in (1, 256, seed.sizes[dimension.lead])]
    return next((each for each in choices if seed.sizes_with(each, limit)), choices[0])
