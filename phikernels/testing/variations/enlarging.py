"""Makes larger and rounder cases for a kernel that declines an op's samples.

The op and the kernel are asked with Metas alone, and only a call that both accept is filled with values.
"""

import itertools
from collections.abc import Iterator, Sequence

from phikernels.testing.backward import rebuilt
from phikernels.testing.calls import Target
from phikernels.testing.cases import Case
from phikernels.testing.variations import plan
from phikernels.testing.variations.dimensions import Resizable, resizable
from phikernels.testing.variations.resizing import resized
from phikernels.testing.variations.sizes import Part, Sizes, outline

MAX_ELEMENTS = 2**24
ROWS = [4**power for power in range(2, 13)]
WIDTHS = [2**power for power in range(3, 13)]
# The samples that are tried, of those that differ most.
SAMPLES = 16


def enlarged(cases: Sequence[Case], target: Target, *, is_backward: bool) -> Iterator[Case]:
    """Yield the smallest larger case that the kernel takes, if there is one, for each of several samples."""
    derived = {id(case.root): case for case in cases if case.size and case.is_finite}
    for root in plan.spread([case.root for case in derived.values()])[:SAMPLES]:
        sample = derived[id(root)]
        growths = _growths(resizable(sample, target, is_backward))
        larger = filter(None, (resized(root, sizes) for sizes in growths[:3]))
        yield from filter(None, (rebuilt(sample, each, target) for each in itertools.islice(larger, 1)))


def _growths(seed: Resizable) -> list[Sizes]:
    """List ways to grow the rows, the widths or both, those that give the smallest tensors first."""
    axes = [each for each in seed.dimensions if each.lead.part in (Part.AXIS, Part.ATTRIBUTE)]
    firsts, lasts = (tuple(each for each in axes if seed.side(each.lead) == side) for side in ("first", "last"))
    others = tuple(each for each in axes if each not in firsts)
    choices = itertools.product({firsts[:1]: 0, firsts: 0}, [0, *ROWS], {lasts: 0, others: 0}, [0, *WIDTHS])
    growths = dict.fromkeys(
        (*((each, height) for each in rows if height), *((each, width) for each in widths if width))
        for rows, height, widths, width in choices
    )
    sized = filter(None, (seed.sizes_with(each, MAX_ELEMENTS) for each in growths if each))
    counts = ((metas.size, sizes) for sizes in sized if (metas := outline(seed.case.call, sizes)))
    return [sizes for count, sizes in sorted(counts, key=lambda each: each[0]) if count <= MAX_ELEMENTS]
