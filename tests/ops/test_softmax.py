import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of
from ops.support import HALVES, INF, NAN, assert_close, assert_values, column, flat

import phikernels as phi
from phikernels.ops import segment_softmax

pytestmark = pytest.mark.usefixtures("backend")


@given(calls_of("segment_softmax", ["float64"], ["coarse"]))
def test_equals_the_textbook_softmax_of_each_segment(call):
    x, ids = call.tensors.values()
    expected = np.exp(x)
    for segment in set(ids):
        expected[ids == segment] /= expected[ids == segment].sum(axis=0)
    assert_close(call.run(), expected)


@pytest.mark.parametrize("score", [1e30, -1e30])
def test_large_scores_neither_overflow_nor_vanish(score):
    assert flat(segment_softmax(column([score, 0, score]), [1, 0, 1], num_segments=2)) == [0.5, 1, 0.5]


def test_a_masked_score_gets_no_weight_and_no_gradient():
    out, pullback = phi.vjp("segment_softmax", column([-INF, 3, 3]), [0, 0, 0], num_segments=1)
    x_grad, ids_grad = pullback(column([9, 4, 0]))
    assert (flat(out), flat(x_grad), ids_grad) == ([0, 0.5, 0.5], [0, 1, -1], None)


@pytest.mark.parametrize("scores", [[NAN, 1], [1, NAN], [INF, 1], [-INF, -INF]])
def test_an_undefined_segment_is_nan_and_spoils_no_other(scores):
    assert_values(segment_softmax(column([*scores, 5]), [0, 0, 2], num_segments=3), [NAN, NAN, 1])


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_totals_do_not_stall(dtype):
    assert set(flat(segment_softmax(np.zeros(4096, dtype), np.zeros(4096, int), num_segments=1))) == {2**-12}


@pytest.mark.parametrize("wrong", [-1, 2])
def test_an_id_out_of_range_is_named(wrong):
    with pytest.raises(phi.OutOfRangeError, match=rf"segment_ids\[1\] is {wrong}"):
        segment_softmax(column([1, 2]), [0, wrong], num_segments=2)
