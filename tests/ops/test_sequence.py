import itertools

import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of
from ops.support import HALVES, INF, NAN, assert_close, assert_values, column, flat

import phikernels as phi
from phikernels.ops import sequence_pool, sequence_pool_grad

pytestmark = pytest.mark.usefixtures("backend")

POOLS = {
    "SUM": lambda rows: rows.sum(axis=0),
    "AVERAGE": lambda rows: rows.mean(axis=0),
    "SQRT": lambda rows: rows.sum(axis=0) / len(rows) ** 0.5,
    "MAX": lambda rows: rows.max(axis=0),
    "FIRST": lambda rows: rows[0],
    "LAST": lambda rows: rows[-1],
}


def pool(values, offsets, pooltype, dtype="float32", **attrs):
    x = phi.ragged(column(values, dtype), offsets=offsets)
    (out, max_index), pullback = phi.vjp("sequence_pool", x, pooltype=pooltype, **attrs)
    return out, max_index, lambda upstream: pullback(column(upstream, dtype))[0]


@given(calls_of("sequence_pool", ["float64"]))
def test_equals_a_loop_over_the_sequences(call):
    x, pooltype = call.tensors["x"], call.attrs["pooltype"]
    spans = list(itertools.pairwise(x.offsets.numpy()))
    expected = np.full((len(spans), *x.shape[1:]), call.attrs["pad_value"])
    rows = np.full(expected.shape, -1)
    for number, (start, stop) in enumerate(spans):
        if stop > start:
            with np.errstate(invalid="ignore"):
                expected[number] = POOLS[pooltype](x.data[start:stop])
            rows[number] = start + x.data[start:stop].argmax(axis=0)
    out, max_index = call.run()
    assert_close(out, expected)
    assert (None if max_index is None else max_index.numpy().tolist()) == (rows.tolist() if pooltype == "MAX" else None)


def test_empty_sequences_give_no_nan_and_the_last_one_stays():
    out, _, gradient = pool([1, 3, 5], [0, 2, 2, 3, 3], "AVERAGE")
    assert (flat(out), flat(gradient([2, 7, 4, 9]))) == ([2, 0, 5, 0], [1, 1, 4])


@pytest.mark.parametrize("pooltype", POOLS)
def test_an_empty_sequence_holds_the_pad_value_and_passes_no_gradient(pooltype):
    out, _, gradient = pool([5], [0, 0, 1, 1], pooltype.lower(), pad_value=-2)
    assert (flat(out), flat(gradient([NAN, 3, INF]))) == ([-2, 5, -2], [3])


@pytest.mark.parametrize("pooltype", POOLS)
def test_sequences_need_no_rows_at_all(pooltype):
    out, _, gradient = pool([], [0, 0, 0], pooltype, pad_value=1)
    assert (flat(out), gradient([1, 1]).shape) == ([1, 1], (0, 1))


@pytest.mark.parametrize(
    ("pooltype", "expected"),
    [
        ("SUM", [8] * 4),
        ("AVERAGE", [2] * 4),
        ("SQRT", [4] * 4),
        ("MAX", [0, 8, 0, 0]),
        ("FIRST", [8, 0, 0, 0]),
        ("LAST", [0, 0, 0, 8]),
    ],
)
def test_the_gradient_is_spread_with_the_forwards_scale_or_given_to_one_row(pooltype, expected):
    assert flat(pool([1, 7, 7, 2], [0, 4], pooltype)[2]([8])) == expected


def test_max_index_is_the_first_absolute_row_among_ties_and_minus_one_if_empty():
    _, max_index, _ = pool([9, -4, -2, -2], [0, 1, 1, 4], "MAX")
    assert (max_index.dtype, max_index.numpy().tolist()) == (np.int32, [[0], [-1], [2]])


@pytest.mark.parametrize(
    ("values", "first"), [([1, NAN, NAN], 1), ([NAN, 1, NAN], 0), ([1] * 1500 + [NAN, 2] * 900, 1500)]
)
def test_max_propagates_nan_and_points_at_the_first(values, first):
    out, max_index, _ = pool(values, [0, len(values)], "MAX")
    assert_values(out, [NAN])
    assert flat(max_index) == [first]


@pytest.mark.parametrize(("lowest", "dtype"), [(-1e300, "float64"), (-INF, "float64"), (-INF, "float32")])
def test_max_starts_from_the_first_row(lowest, dtype):
    out, max_index, gradient = pool([lowest, lowest], [0, 2], "MAX", dtype)
    assert (flat(out), flat(max_index), flat(gradient([1]))) == ([lowest], [0], [1, 0])


def test_max_takes_one_axis_and_more_sequences_than_rows():
    out, max_index = sequence_pool(phi.ragged(np.float32([3, 4]), lengths=[0, 2, 0]), pooltype="MAX")
    assert (out.numpy().tolist(), max_index.numpy().tolist()) == ([0, 4, 0], [-1, 1, -1])


def test_is_test_leaves_out_the_index_that_the_gradient_needs():
    out, max_index, gradient = pool([1, 2], [0, 2], "MAX", is_test=True)
    assert (flat(out), max_index) == ([2], None)
    with pytest.raises(phi.InvalidArgumentError, match="MAX needs max_index"):
        gradient([1])


def test_the_pad_value_keeps_full_precision():
    assert flat(pool([], [0, 0], "SUM", "float64", pad_value=0.1)[0]) == [0.1]


def test_outer_levels_stay_on_the_output_to_be_pooled_in_turn():
    x = phi.ragged(column([1, 2, 4, 8]), lengths=[[2], [2, 1], [1, 2, 1]])
    sentences, _ = sequence_pool(x, pooltype="SUM")
    assert (flat(sentences), [flat(level) for level in sentences.levels]) == ([1, 6, 8], [[0, 2], [0, 2, 3]])
    paragraphs, _ = sequence_pool(sentences, pooltype="SUM")
    whole, _ = sequence_pool(paragraphs, pooltype="SUM")
    assert (flat(paragraphs), flat(whole), whole.layout) == ([7, 8], [15], phi.Layout.DENSE)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("pooltype", "expected"), [("AVERAGE", 0.5), ("SUM", 2048), ("SQRT", 32)])
def test_half_precision_totals_do_not_stall(pooltype, expected, dtype):
    assert flat(pool([0.5] * 4096, [0, 4096], pooltype, dtype)[0]) == [expected]


def test_a_max_index_in_another_sequence_passes_nothing_and_one_past_the_rows_is_refused():
    x = phi.ragged(column([1, 2, 3]), lengths=[2, 1])
    assert flat(sequence_pool_grad(x, column([5, 6]), [[2], [2]], pooltype="MAX")) == [0, 0, 6]
    with pytest.raises(phi.OutOfRangeError, match=r"max_index\[1, 0\] is 3"):
        sequence_pool_grad(x, column([5, 6]), [[0], [3]], pooltype="MAX")


def test_there_is_no_min_and_no_dense_input():
    with pytest.raises(phi.InvalidArgumentError, match="pooltype must be one of"):
        pool([1], [0, 1], "MIN")
    with pytest.raises(phi.InvalidArgumentError, match="x must be ragged"):
        sequence_pool(column([1]))
