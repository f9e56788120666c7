"""Draws variations at random, for `--deep`. Unlike those of the plan, they change many things at once."""

from collections.abc import Sequence
from typing import TypeVar

from phikernels.testing.inspection import Rigor
from phikernels.testing.variations import inputs, plan
from phikernels.testing.variations.dimensions import Dimension, Resizable
from phikernels.testing.variations.patterns import Pattern
from phikernels.testing.variations.plan import Variation
from phikernels.testing.variations.values import Rng

T = TypeVar("T")

MAX_PAIRS = 2**23
RIGORS = [*[Rigor.VARIED] * 6, Rigor.REPEATED, Rigor.STATEFUL]


def at_random(seeds: Sequence[Resizable], rng: Rng, *, is_backward: bool) -> Variation:
    def pick(choices: Sequence[T]) -> T:
        return choices[int(rng.integers(len(choices)))]

    seed = pick(seeds)
    # Most cases are small, so that there can be many.
    powers = int(8 + 13 * rng.random() ** 2)
    chosen: list[tuple[Dimension, int]] = []
    for at in rng.permutation(len(seed.dimensions)):
        size = max(1, int(2 ** rng.uniform(0, powers)))
        step = pick([1, 1, 4, 16, 64, 1 << size.bit_length() - 1])
        sized = seed.dimensions[at], max(1, size - size % step + pick([0, 0, -1, 1]))
        # An op may do work for each pair of two dimensions.
        has_room = all(other * sized[1] <= MAX_PAIRS for _, other in chosen)
        if rng.random() < 0.8 and has_room and seed.elements_with([*chosen, sized], 2**powers) <= 2**powers:
            chosen.append(sized)
    only = pick([*inputs.free_inputs(seed.case), *[inputs.UPSTREAM] * is_backward, None])
    style = pick([None, pick(plan.styles_for(seed.case, only))]) if only else None
    pattern = pick([None, pick(list(Pattern))]) if inputs.holders_of_indices(seed.case) else None
    return Variation(seed, tuple(chosen), 2**powers, style, pattern, only, pick(RIGORS))
