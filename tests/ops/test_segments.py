import numpy as np
import pytest
from ops.support import HALVES, INF, NAN, assert_values, bits, column, flat

import phikernels as phi
from phikernels.ops import segment_prod, segment_reduce, segment_reduce_double_grad, segment_reduce_grad

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["few segments", "many segments"])
def spare(request):
    """Empty segments to add. With many, `cpu` sorts the ids, and with few it does not."""
    return 0 if request.param == "few segments" else 200_000


def reduced(values, ids, size, spare=0, **attrs):
    outputs = segment_reduce(column(values), ids, num_segments=size + spare, **attrs)
    return [None if each is None else each.numpy()[:size].ravel().tolist() for each in outputs]


@pytest.mark.parametrize(
    ("pool_type", "expected"),
    [
        ("SUM", [[-4, 0, -2], None, None]),
        ("mean", [[-2, 0, -2], [2, 0, 1], None]),
        ("MIN", [[-3, 0, -2], None, [0, 3, 1]]),
        ("MAX", [[-1, 0, -2], None, [2, 3, 1]]),
    ],
)
def test_each_pool_type_returns_only_what_its_gradient_needs(pool_type, expected, spare):
    assert reduced([-3, -2, -1], [0, 2, 0], 3, spare, pool_type=pool_type) == expected


@pytest.mark.parametrize(("pool_type", "values"), [("MAX", [1, 2, 2]), ("MIN", [3, 2, 2]), ("MAX", [1, NAN, NAN])])
def test_the_first_winner_alone_gets_the_gradient(pool_type, values, spare):
    _, pullback = phi.vjp("segment_reduce", column(values), [0, 0, 0], num_segments=1 + spare, pool_type=pool_type)
    assert flat(pullback(column([INF] * (1 + spare)))[0]) == [0, INF, 0]


@pytest.mark.parametrize(("pool_type", "worst"), [("MAX", -INF), ("MIN", INF)])
def test_masked_values_take_part_unless_they_are_skipped(pool_type, worst, spare):
    values, ids = [NAN, 2, worst, worst, NAN, -worst], [0, 0, 1, 1, 2, 3]
    out, _, winners = reduced(values, ids, 4, spare, pool_type=pool_type)
    np.testing.assert_equal((out, winners), ([NAN, worst, NAN, -worst], [0, 2, 4, 5]))
    skipping = reduced(values, ids, 4, spare, pool_type=pool_type, skip_masked=True)
    assert skipping == [[2, 0, 0, -worst], None, [1, 6, 6, 5]]


def test_offsets_stand_for_sorted_ids():
    segments = phi.ragged(np.empty((3, 0), np.int64), offsets=[0, 2, 2, 3])
    for pool_type in ("SUM", "MEAN", "MAX"):
        assert reduced([1, 4, 2], segments, 3, pool_type=pool_type) == reduced(
            [1, 4, 2], [0, 0, 2], 3, pool_type=pool_type
        )
    with pytest.raises(phi.InvalidArgumentError, match="one level of 4 sequences"):
        reduced([1, 4, 2], segments, 4)


def test_no_integer_is_masked():
    least = np.iinfo(np.int64).min
    out, _, winners = segment_reduce(np.array([least]), [0], num_segments=1, pool_type="MAX", skip_masked=True)
    assert (flat(out), flat(winners)) == ([least], [0])


def test_an_integer_mean_truncates():
    assert flat(segment_reduce(np.array([-3, -4]), [0, 0], num_segments=1, pool_type="MEAN")[0]) == [-3]


def test_a_winner_outside_its_segment_passes_on_nothing():
    saved, attrs = ([0, 1, 2], None, np.array([[1], [-7], [2]])), {"num_segments": 3, "pool_type": "MAX"}
    assert flat(segment_reduce_grad(column([1, 2, 3]), *saved, **attrs)) == [0, 0, 3]
    assert flat(segment_reduce_double_grad(column([1, 2, 3]), *saved, **attrs)) == [0, 0, 3]


@pytest.mark.parametrize("pool_type", ["MEAN", "MAX"])
def test_a_gradient_without_what_the_forward_saved_is_refused(pool_type):
    with pytest.raises(phi.InvalidArgumentError, match=f"{pool_type} needs (counts|winners)"):
        segment_reduce_grad(column([1]), [0], num_segments=1, pool_type=pool_type)


@pytest.mark.parametrize("width", [1, 2])
def test_long_sums_keep_their_precision(width):
    x, ids = np.full((1_000_000, width), 0.1, np.float32), np.zeros(1_000_000, np.int32)
    totals = (
        segment_reduce(x, ids, num_segments=1)[0],
        segment_reduce_double_grad(x, ids, num_segments=1, pool_type="SUM"),
    )
    assert [flat(total)[0] for total in totals] == pytest.approx([100_000] * 2, rel=1e-4)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_precision_mean_neither_stalls_nor_overflows(dtype):
    assert flat(segment_reduce(np.full(4096, 64, dtype), np.zeros(4096, int), num_segments=1, pool_type="MEAN")[0]) == [
        64
    ]


def test_frozen_ids_give_the_same_bits():
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((300, 5), np.float32), rng.integers(0, 7, 300)
    frozen = phi.tensor(ids).freeze()
    for pool_type in ("SUM", "MEAN", "MAX") * 2:
        results = [segment_reduce(x, each, num_segments=7, pool_type=pool_type) for each in (ids, frozen)]
        assert bits(results[0]) == bits(results[1])


def test_an_empty_product_is_one():
    assert_values(segment_prod(column([2, 5, -3]), [2, 0, 2], num_segments=3), [5, 1, -6])


@pytest.mark.parametrize(
    ("values", "expected"),
    [([2, 0, 3], [0, 6, 0]), ([0, 0, 3], [0, 0, 0]), ([2.0**-100, 2.0**-100], [2.0**-100] * 2), ([INF, 2], [2, INF])],
)
def test_a_products_gradient_is_right_where_dividing_would_fail(values, expected):
    _, pullback = phi.vjp("segment_prod", column(values), [0] * len(values), num_segments=1)
    assert flat(pullback(column([1]))[0]) == expected
