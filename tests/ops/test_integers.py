"""Integer reductions give the exact result whenever it fits, whatever happens on the way."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from ops.support import flat

import phikernels as phi

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("dtype", ["int32", "int64"])]

EXACT = {"SUM": sum, "MEAN": lambda row: math.trunc(Fraction(sum(row), len(row))), "MIN": min, "MAX": max}


def lists_at_the_limits(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, low // 2, -1, 0, 1, high // 2 + 1, high - 1, high]
    return [*itertools.product(values, repeat=3), *((value,) * 200 for value in values)]


def reductions(x, lengths, pool_type):
    ids, count = np.repeat(np.arange(len(lengths)), lengths), len(lengths)
    yield phi.ops.graph_send_recv(x, np.arange(len(x)), ids, pool_type=pool_type, out_size=count)[0]
    for segments in (ids, phi.tensor(ids).freeze(), phi.ragged(np.empty((len(x), 0), int), lengths=lengths)):
        yield phi.ops.segment_reduce(x, segments, num_segments=count, pool_type=pool_type)[0]


@pytest.mark.parametrize("pool_type", EXACT)
def test_a_reduction_at_the_limits_is_exact(dtype, pool_type):
    limits, exact = np.iinfo(dtype), EXACT[pool_type]
    rows = [row for row in lists_at_the_limits(dtype) if limits.min <= exact(row) <= limits.max]
    x = np.array([value for row in rows for value in row], dtype)
    for out in reductions(x, list(map(len, rows)), pool_type):
        assert flat(out) == list(map(exact, rows))


def test_a_product_that_fits_is_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([high, high, 0, low, -1, -1, high, -1, 1], dtype)
    assert flat(phi.ops.segment_prod(x, np.arange(9) // 3, num_segments=3)) == [0, low, -high]


def test_the_gradients_of_a_mean_do_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    attrs, ids = {"num_segments": 1, "pool_type": "MEAN"}, [0, 0]
    x_grad, pullback = phi.vjp("segment_reduce_grad", np.array([low], dtype), ids, [2], **attrs)
    assert (flat(x_grad), flat(pullback(np.array([high, high], dtype))[0])) == ([low // 2] * 2, [high])


def test_the_mode_tells_neighbours_at_the_limits_apart(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[high, high - 1, high, low], [low + 1, low, high, low]], dtype)
    assert flat(phi.ops.mode(x)[0]) == [high, low]
