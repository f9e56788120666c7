import math

import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of
from ops.support import HALVES, INF, NAN, assert_close, assert_values, bits, column, flat

import phikernels as phi
from phikernels.ops import graph_send_recv, graph_send_recv_grad, graph_send_ue_recv

pytestmark = pytest.mark.usefixtures("backend")

REDUCE = {"SUM": np.sum, "MEAN": np.mean, "MIN": np.min, "MAX": np.max}


def into_one_node(values, pool_type, dtype="float32", **attrs):
    src, dst = np.arange(len(values)), np.zeros(len(values), int)
    (out, _), pullback = phi.vjp(
        "graph_send_recv", column(values, dtype), src, dst, pool_type=pool_type, out_size=1, **attrs
    )
    return out, lambda upstream: pullback(column([upstream], dtype))[0]


@pytest.mark.parametrize("op", ["graph_send_recv", "graph_send_ue_recv"])
def test_equals_a_loop_over_the_edges(op):
    @given(calls_of(op, ["float64"]))
    def check(call):
        x, src, dst = (call.tensors[name] for name in ("x", "src_index", "dst_index"))
        weights = call.tensors.get("weight", np.ones(len(src)))
        combine = np.add if call.attrs.get("message_op") == "ADD" else np.multiply
        inboxes = [[] for _ in range(len(x) if call.attrs["out_size"] is None else call.attrs["out_size"])]
        expected = np.zeros((len(inboxes), *x.shape[1:]))
        with np.errstate(invalid="ignore"):
            for source, target, weight in zip(src, dst, weights, strict=True):
                inboxes[target].append(combine(x[source].T, weight.T).T.reshape(x.shape[1:]))
                expected[target] = REDUCE[call.attrs["pool_type"]](inboxes[target], axis=0)
        out, dst_count = call.run()
        assert_close(out, expected)
        assert (dst_count.dtype, flat(dst_count)) == (np.int32, [len(inbox) for inbox in inboxes])

    check()


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(("pool_type", "sign"), [("MAX", 1), ("MIN", -1)])
def test_extremes_do_not_start_from_a_constant_and_an_unreached_row_is_zero(pool_type, sign, dtype):
    out, _ = graph_send_recv(sign * column([-3, -1, -2], dtype), [0, 1, 2], [0, 0, 2], pool_type=pool_type)
    assert flat(out) == [-sign, 0, -2 * sign]


@pytest.mark.parametrize(
    ("value", "pool_type", "dtype"),
    [(-INF, "MAX", "float32"), (INF, "MIN", "float32"), (-1e300, "MAX", "float64"), (-(2**63), "MAX", "int64")],
)
def test_the_most_extreme_value_is_a_result_like_any_other(value, pool_type, dtype):
    out, gradient = into_one_node([value], pool_type, dtype)
    assert (flat(out), flat(gradient(5))) == ([value], [5])


@pytest.mark.parametrize(("pool_type", "sign"), [("MAX", 1), ("MIN", -1)])
def test_tied_edges_share_the_gradient_and_the_zero_fill_gets_none(pool_type, sign):
    assert flat(into_one_node([2 * sign, 2 * sign, sign], pool_type)[1](6)) == [3, 3, 0]
    assert flat(into_one_node([0, -sign], pool_type)[1](1)) == [1, 0]
    assert flat(into_one_node([0.0, -0.0, -sign], pool_type)[1](1)) == [0.5, 0.5, 0]
    assert flat(into_one_node([INF * sign, 0, INF * sign], pool_type)[1](INF)) == [INF, 0, INF]


@pytest.mark.parametrize(("dtype", "ties"), [("float32", "all"), ("int32", "split"), ("int64", "split")])
def test_under_phis_rule_and_for_integers_every_tied_edge_gets_the_whole_gradient(dtype, ties):
    assert flat(into_one_node([2, 2, 1], "MAX", dtype, ties=ties)[1](6)) == [6, 6, 0]


@pytest.mark.parametrize("dtype", HALVES)
def test_ties_are_counted_past_the_integers_of_a_half_type(dtype):
    assert set(flat(into_one_node([1] * 4100, "MAX", dtype)[1](4096))) == {float(np.array(4096 / 4100, dtype))}


@pytest.mark.parametrize(("ties", "expected"), [("split", 1), ("all", 2)])
def test_a_repeated_edge_ties_with_itself(ties, expected):
    (out, count), pullback = phi.vjp("graph_send_recv", column([3, 0]), [0, 0], [1, 1], pool_type="MAX", ties=ties)
    assert (flat(out), flat(count)) == ([0, 3], [0, 2])
    x_grad, *index_grads = pullback(column([9, 1]))
    assert (flat(x_grad), index_grads) == ([expected, 0], [None, None])


def test_one_tie_among_distinct_values_changes_only_its_own_winners():
    x = np.arange(1, 601, dtype=np.float32).reshape(6, 100)
    x[0, 70] = x[1, 70]
    src, dst = (phi.tensor(ends).freeze() for ends in ([0, 1, 2, 3, 1], [0, 0, 1, 1, 2]))
    expected = np.zeros_like(x)
    expected[1], expected[3], expected[:2, 70] = 2, 1, [0.5, 1.5]
    assert_values(phi.vjp("graph_send_recv", x, src, dst, pool_type="MAX")[1](np.ones_like(x))[0], expected.ravel())


def test_weighted_messages_that_tie_share_both_gradients():
    _, pullback = phi.vjp("graph_send_ue_recv", column([2, 3]), column([3, 2]), [0, 1], [0, 0], pool_type="MAX")
    assert [flat(grad) for grad in pullback(column([2, 0]))[:2]] == [[3, 2], [2, 3]]


@pytest.mark.parametrize(("ties", "expected"), [("split", 15), ("all", 30)])
def test_the_second_gradient_follows_the_rule_for_ties(ties, expected):
    saved = column([1]), column([2, 2, 1]), column([2]), [0, 1, 2], [0, 0, 0], None
    _, pullback = phi.vjp("graph_send_recv_grad", *saved, pool_type="MAX", ties=ties)
    assert flat(pullback(column([10, 20, INF]))[0]) == [expected]


@pytest.mark.parametrize("pool_type", ["MIN", "MAX"])
@pytest.mark.parametrize("values", [[1, NAN], [NAN, 1], [1] * 40 + [NAN] + [1] * 40])
def test_nan_propagates_from_any_position_and_passes_no_gradient(values, pool_type):
    out, gradient = into_one_node(values, pool_type)
    assert_values(out, [NAN])
    assert flat(gradient(1)) == [0] * len(values)


def test_an_infinite_gradient_leaves_the_losers_at_zero():
    assert flat(into_one_node([1, 2], "MAX")[1](INF)) == [0, INF]
    _, pullback = phi.vjp("graph_send_ue_recv", column([1, 2]), column([1, 1]), [0, 1], [0, 0], pool_type="MAX")
    assert [flat(grad) for grad in pullback(column([INF, 0]))[:2]] == [[0, INF], [0, INF]]


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [
        ([0, 1], [0, -1], r"dst_index\[1\] is -1"),
        ([2, 1], [0, 0], r"src_index\[0\] is 2"),
        ([0, 1], [2**32, 0], r"dst_index\[0\] is 4294967296"),
        (np.array([0, 2**64 - 1], np.uint64), [0, 0], r"src_index\[1\] is 18446744073709551615"),
    ],
)
def test_an_index_out_of_range_is_named_and_never_wraps(src, dst, message):
    with pytest.raises(IndexError, match=f"graph_send_recv: {message}"):
        graph_send_recv(column([1, 2]), src, dst)


def test_a_frozen_index_is_checked_against_each_range_that_it_meets():
    index = phi.tensor([0, 2]).freeze()
    assert flat(graph_send_recv(column([1, 2, 3]), index, index)[0]) == [1, 0, 3]
    with pytest.raises(phi.OutOfRangeError):
        graph_send_recv(column([1, 2]), index, index)


def test_a_frozen_index_meets_no_plan_made_for_another_partner_or_size():
    x, dst = column([1, 10, 100]), phi.tensor([0, 1, 1]).freeze()
    for src, expected in [([0, 1, 2], [1, 110]), ([2, 0, 0], [100, 2])]:
        for out_size in (2, 4):
            (out, _), pullback = phi.vjp("graph_send_recv", x, phi.tensor(src).freeze(), dst, out_size=out_size)
            assert flat(out) == expected + [0] * (out_size - 2)
            assert flat(pullback(column([1] * out_size))[0]) == [src.count(row) for row in range(3)]


def test_an_index_edited_in_place_is_read_afresh():
    x, src, dst = column([1, 10]), phi.tensor([0, 1]).freeze(), phi.tensor(np.array([0, 0]))
    assert flat(graph_send_recv(x, src, dst)[0]) == [11, 0]
    dst.data[0] = 1
    assert flat(graph_send_recv(x, src, dst)[0]) == [10, 1]
    dst.data[0] = 2
    with pytest.raises(phi.OutOfRangeError):
        graph_send_recv(x, src, dst)


def test_writing_to_dst_count_does_not_change_the_next_call():
    x, index = column([2, 4]), phi.tensor([0, 0]).freeze()
    graph_send_recv(x, index, index, pool_type="MEAN")[1].numpy()[:] = 7
    assert [flat(each) for each in graph_send_recv(x, index, index, pool_type="MEAN")] == [[2, 0], [2, 0]]


@pytest.mark.parametrize("pool_type", REDUCE)
def test_no_edges_give_zeros_with_the_trailing_axes(pool_type):
    out, count = graph_send_recv(np.ones((2, 3, 2), np.float32), [], [], pool_type=pool_type, out_size=4)
    assert (out.shape, set(flat(out)), flat(count)) == ((4, 3, 2), {0}, [0] * 4)


def test_out_size_zero_means_no_rows_and_negative_is_an_error():
    assert graph_send_recv(column([1, 2]), [], [], out_size=0)[0].shape == (0, 1)
    with pytest.raises(phi.OutOfRangeError, match="dst_index"):
        graph_send_recv(column([1, 2]), [0], [0], out_size=0)
    with pytest.raises(phi.InvalidArgumentError, match="out_size must be at least 0"):
        graph_send_recv(column([1, 2]), [0], [0], out_size=-1)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_integer_mean_truncates_toward_zero_and_so_does_its_gradient_edge_by_edge(dtype):
    (out, _), pullback = phi.vjp(
        "graph_send_recv", column([-3, -4], dtype), [0, 1, 0, 0], [0, 0, 1, 1], pool_type="MEAN"
    )
    assert flat(out) == [-3, -3]
    assert flat(pullback(column([-7, 3], dtype))[0]) == [-3 + 1 + 1, -3]


def test_an_integer_mean_never_passes_through_floating_point():
    assert flat(into_one_node([2**60 + 1, 2**60 + 5], "MEAN", "int64")[0]) == [2**60 + 3]


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_totals_do_not_stall(dtype):
    out, gradient = into_one_node([0.5] * 4096, "MEAN", dtype)
    assert flat(out) == [0.5]
    assert set(flat(gradient(4096))) == {1}


def test_a_sum_that_cancels_has_the_same_bits_on_every_run_and_at_any_thread_count():
    results = []
    for threads in (1, 2, 3, 3):
        with phi.options(threads=threads):
            results.append(bits(into_one_node([1e8, 1, -1e8, 1] * 1000, "SUM")[0]))
    assert results == [results[0]] * 4


def test_pool_types_come_in_any_letter_case():
    assert flat(into_one_node([1, 2], "mean")[0]) == flat(into_one_node([1, 2], "Mean")[0]) == [1.5]
    with pytest.raises(phi.InvalidArgumentError, match="pool_type must be one of SUM, MEAN, MIN, MAX, got 'AVERAGE'"):
        into_one_node([1], "AVERAGE")


def test_the_gradient_needs_out_and_dst_count_only_where_it_uses_them():
    def gradient(pool_type, out, dst_count):
        return flat(
            graph_send_recv_grad(column([6]), column([1, 2]), out, [0, 1], [0, 0], dst_count, pool_type=pool_type)
        )

    assert gradient("SUM", None, None) == [6, 6]
    assert gradient("MEAN", None, [2]) == [3, 3]
    assert gradient("MAX", column([2]), None) == [0, 6]
    with pytest.raises(phi.InvalidArgumentError, match="MEAN needs dst_count"):
        gradient("MEAN", column([1.5]), None)
    with pytest.raises(phi.InvalidArgumentError, match="MIN needs out"):
        gradient("MIN", None, [2])
    with pytest.raises(phi.OutOfRangeError, match="dst_count"):
        gradient("MEAN", None, [2**32])


@pytest.mark.parametrize("shape", [(2,), (2, 1), (2, 1, 1), (2, 2), (2, 2, 1), (2, 2, 3)])
def test_a_weight_covers_the_axes_that_it_leaves_out(shape):
    x, weight = np.ones((1, 2, 3), np.float32), np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    (out, _), pullback = phi.vjp("graph_send_ue_recv", x, weight, [0, 0], [1, 0], out_size=2)
    assert flat(out) == weight[::-1].repeat(12 // weight.size).tolist()
    weight_grad = pullback(np.ones((2, 2, 3), np.float32))[1]
    assert (weight_grad.shape, set(flat(weight_grad))) == (shape, {12 // weight.size})


@pytest.mark.parametrize(
    ("message_op", "expected"),
    [("MUL", [[10, 200, 30, 400], [10, 100] * 2, [4, 6]]), ("ADD", [[11, 102, 13, 104], [1] * 4, [2, 2]])],
)
def test_a_weight_for_the_last_axis_serves_every_index_before_it(message_op, expected):
    x, weight = np.float32([[[1, 2], [3, 4]]]), np.float32([[[10, 100]]])
    (out, _), pullback = phi.vjp("graph_send_ue_recv", x, weight, [0], [0], message_op=message_op)
    assert [flat(each) for each in (out, *pullback(np.ones_like(x))[:2])] == expected


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3), (2, 1, 3, 1), (2, 2, 1, 4)])
def test_a_weight_that_has_neither_the_first_axes_nor_the_last_is_refused(shape):
    with pytest.raises(phi.InvalidArgumentError, match="weight must have shape"):
        graph_send_ue_recv(np.ones((1, 2, 3, 4)), np.ones(shape), [0, 0], [0, 0])


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_a_weighted_maximum_finds_its_edge_though_the_product_was_rounded(dtype):
    x, weight = column([1 / 3, 0.01], dtype), column([0.7, 0.7], dtype)
    _, pullback = phi.vjp("graph_send_ue_recv", x, weight, [0, 1], [0, 0], pool_type="MAX", out_size=1)
    assert flat(pullback(column([1], dtype))[0]) == [float(weight[0, 0]), 0]


@pytest.mark.parametrize("pool_type", ["SUM", "MEAN", "MAX"])
def test_a_pullback_blames_a_gradient_with_too_many_rows(pool_type):
    _, pullback = phi.vjp("graph_send_recv", np.ones((3, 2)), [0], [1], pool_type=pool_type)
    with pytest.raises(phi.InvalidArgumentError, match=r"out_grad must have shape \[3, 2\], as out has"):
        pullback(np.ones((5, 2)))
    x = np.ones((3, 2))
    with pytest.raises(phi.InvalidArgumentError, match=r"one row for each row of out, float64\[3, 2\]"):
        graph_send_recv_grad(np.ones((5, 2)), x, x, [0], [1], [0, 1, 0], pool_type=pool_type)
