"""Samples of the ops that work on stored values, in every layout."""

from collections.abc import Iterator

import phikernels as phi
from phikernels.core.dtypes import DType
from phikernels.core.layouts import LABELLED
from phikernels.registry.schema import Sample
from phikernels.tensors.base import Tensor
from phikernels.testing.samples.draws import LONG, Draws, RandomDraws, scaled
from phikernels.testing.samples.sequence import random_sequences
from phikernels.testing.samples.windows import random_sites, scattered


def _operands(draws: Draws) -> Iterator[Tensor]:
    for shape in ((), (1,), (LONG,), (3, 17), (2, 0, 3), (2, 3, 33), (2, 3, 1, 5), (2, 1, 3, 2, 3)):
        yield phi.tensor(draws.values(*shape))
    for layout in sorted(LABELLED, key=str):
        yield phi.tensor(draws.values(*range(2, 2 + len(layout.value))), layout=layout)
    for draw, rows, width in ((draws.values, 20, 70), (draws.tied, 9, 3), (draws.extreme, 9, 4), (draws.values, 0, 3)):
        yield phi.tensor(draw(rows, width))
        yield scattered(draws, rows).holding(draw(rows, width))
        yield phi.ragged(draw(rows, width), lengths=[0, rows // 2, rows - rows // 2])
    yield phi.sparse_coo(draws.distinct(7, (4, 5)), draws.values(7), (4, 5))
    yield phi.ragged(draws.values(6, 2, 3), lengths=[[2, 1], [4, 0, 2]])


def relu(dtype: DType) -> Iterator[Sample]:
    for x in _operands(Draws(dtype)):
        yield (x,), {}


def add(dtype: DType) -> Iterator[Sample]:
    for x, other in zip(_operands(Draws(dtype)), _operands(Draws(dtype, seed=1)), strict=True):
        yield (x, x.with_values(other.data)), {}


def _random_operand(draws: RandomDraws) -> Tensor:
    match draws.pick.choice(["dense", "sparse", "ragged"]):
        case "sparse":
            sites = random_sites(draws, (1, 3, 3, 4))
            return sites.holding(draws.features(sites.nnz, draws.width()))
        case "ragged":
            return random_sequences(draws)
        case _:
            return phi.tensor(draws.features(draws.size(9), *draws.row_shape()))


def relu_at_random(draws: RandomDraws) -> Sample:
    return (_random_operand(draws),), {}


def add_at_random(draws: RandomDraws) -> Sample:
    x = _random_operand(draws)
    return (x, x.with_values(draws.features(*x.data.shape))), {}


def relu_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    rows = scaled(100_000, scale)
    yield f"{rows:,} x 64", ((Draws(dtype).values(rows, 64),), {})


def add_workloads(dtype: DType, scale: float = 1) -> Iterator[tuple[str, Sample]]:
    rows = scaled(100_000, scale)
    yield f"{rows:,} x 64", (tuple(Draws(dtype).values(2, rows, 64)), {})


# Every call of `add` is also one of `add_`.
add_, add__at_random, add__workloads = add, add_at_random, add_workloads
