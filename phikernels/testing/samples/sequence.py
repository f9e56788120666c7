"""Samples of sequence pooling."""

from collections.abc import Iterator

import numpy as np

import phikernels as phi
from phikernels.core.dtypes import DType, is_floating
from phikernels.opdefs.sequence import POOL_TYPES
from phikernels.registry.schema import Sample
from phikernels.tensors.base import Tensor
from phikernels.testing.samples.draws import LONG, WIDTHS, Draws, RandomDraws, scaled

# With empty sequences at the start, in the middle and at the end.
LENGTHS = [0, 3, 1, 0, 0, 7, 2, 0]
ROWS = sum(LENGTHS)


def _batches(draws: Draws) -> Iterator[Tensor]:
    for row_shape in ((), (2, 3), (2, 1, 4), (0,), *((width,) for width in WIDTHS[2:])):
        yield phi.ragged(draws.values(ROWS, *row_shape), lengths=LENGTHS)
    yield phi.ragged(draws.tied(ROWS, 3), lengths=[[3, 0, 5], LENGTHS])
    yield phi.ragged(draws.one_signed(-1, ROWS, 1), lengths=[[2, 1], [3, 0, 5], LENGTHS])
    yield phi.ragged(draws.extreme(ROWS, 8), lengths=LENGTHS)
    yield phi.ragged(draws.one_signed(1, LONG + 2, 3), lengths=[2, LONG])
    many = draws.rng.integers(0, 2, 1100)
    yield phi.ragged(draws.values(many.sum(), 1), lengths=many)
    yield phi.ragged(draws.values(0, 3), lengths=[0, 0])
    yield phi.ragged(draws.values(0, 3), offsets=[0])


def sequence_pool(dtype: DType) -> Iterator[Sample]:
    draws = Draws(dtype)
    for pooltype in POOL_TYPES:
        for number, x in enumerate(_batches(draws)):
            yield (x,), {"pooltype": pooltype, "pad_value": (0.1, 0.0, -3.0)[number % 3]}
    yield (phi.ragged(draws.tied(ROWS, 3), lengths=LENGTHS),), {"pooltype": "MAX", "is_test": True}
    yield (phi.ragged(draws.values(ROWS, 3), lengths=LENGTHS),), {"is_test": True}
    yield (phi.ragged(draws.tied(LONG, 2), lengths=[LONG]),), {"pooltype": "MAX"}
    if is_floating(dtype):
        yield (phi.ragged(np.full((ROWS, 2), -np.inf).astype(dtype), lengths=LENGTHS),), {"pooltype": "MAX"}
        yield (phi.ragged(draws.extreme(LONG, 2), lengths=[LONG]),), {"pooltype": "MAX"}


def random_sequences(draws: RandomDraws) -> Tensor:
    lengths = draws.rng.choice([0, 1, 2, 3, 7, 20], draws.pick.randint(1, 6)).tolist()
    split = draws.pick.randint(0, len(lengths))
    levels = [lengths] if draws.flag() else [[split, len(lengths) - split], lengths]
    return phi.ragged(draws.features(sum(lengths), *draws.row_shape()), lengths=levels)


def sequence_pool_at_random(draws: RandomDraws) -> Sample:
    attrs = {"pooltype": draws.pick.choice(POOL_TYPES), "pad_value": draws.pick.choice([0.0, -1.5])}
    return (random_sequences(draws),), attrs


def sequence_pool_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    draws = Draws(dtype)
    lengths = draws.rng.integers(0, 100, scaled(2000, scale))
    x = phi.ragged(draws.values(lengths.sum(), 128), lengths=lengths)
    for pooltype in ("AVERAGE", "MAX"):
        yield f"{pooltype}, {len(lengths):,} sequences x 128", ((x,), {"pooltype": pooltype})
    skewed = phi.ragged(draws.values(lengths.sum(), 32), lengths=np.bincount(draws.skewed(lengths.sum(), len(lengths))))
    yield f"SUM, {lengths.sum():,} rows x 32 in skewed sequences", ((skewed,), {"pooltype": "SUM"})
