"""The searches among points, against numbers that can be checked by eye and against a sort of all distances."""

import numpy as np
import pytest
from ops.support import FLOATS, INF, NAN, column, on_reference

import phikernels as phi
from phikernels.ops import farthest_points, grid_clusters, nearest_pairs, radius_pairs

pytestmark = pytest.mark.usefixtures("backend")

LINE = column([0, 3, 1, 2, 9])


def lists(pairs):
    """Each query's neighbours, for the queries that have some."""
    found = {}
    for query, row in pairs.numpy().T.tolist():
        found.setdefault(query, []).append(row)
    assert pairs.dtype == np.int64 and (np.diff(pairs.numpy()[0]) >= 0).all()
    return found


def test_neighbours_are_strictly_within_the_radius_and_in_the_order_of_their_rows():
    assert lists(radius_pairs(LINE, radius=2)) == {0: [0, 2], 1: [1, 3], 2: [0, 2, 3], 3: [1, 2, 3], 4: [4]}
    assert lists(radius_pairs(LINE, radius=2, loops=False)) == {0: [2], 1: [3], 2: [0, 3], 3: [1, 2]}
    assert lists(radius_pairs(LINE, radius=0)) == {}


def test_a_limit_keeps_the_nearest_and_then_the_lowest_rows():
    assert lists(radius_pairs(LINE, column([1.9, 1.5]), radius=5, limit=3)) == {0: [1, 2, 3], 1: [0, 2, 3]}


def test_the_nearest_come_first_and_a_small_sample_gives_what_it_has():
    assert lists(nearest_pairs(LINE, column([2.5, 8]), k=3)) == {0: [1, 3, 2], 1: [4, 1, 3]}
    pairs = nearest_pairs(LINE, None, [0, 0, 0, 5, 2**50], k=2**62, loops=False)
    assert lists(pairs) == {0: [2, 1], 1: [2, 0], 2: [0, 1]}


def test_a_query_sees_only_its_own_sample_which_may_be_empty():
    arguments = LINE, column([0, 0, 0, 0, 0]), [1, 1, 3, 3, 3], [0, 1, 2, 3, 4]
    assert lists(nearest_pairs(*arguments, k=1)) == lists(radius_pairs(*arguments, radius=1.5)) == {1: [0], 3: [2]}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_product_is_fused_with_a_sum(dtype):
    """(a, b) and (b, a) are equally far from zero only if both squares are rounded."""
    halves = np.random.default_rng(0).uniform(1, 2, (60, 2)).astype(dtype)
    x, samples = np.hstack([halves, halves[:, ::-1]]).reshape(-1, 2), np.arange(60)
    pairs = nearest_pairs(x, np.zeros_like(halves), samples.repeat(2), samples, k=1)
    assert pairs.numpy()[1].tolist() == list(range(0, 120, 2))


def test_half_types_measure_in_float32_and_an_overflow_is_still_a_neighbour():
    assert lists(nearest_pairs(column([0, 900, 800], "float16"), k=1, loops=False))[0] == [2]
    assert lists(nearest_pairs(column([3e38, -3e38, 0]), k=3))[0] == [0, 1, 2]
    assert lists(radius_pairs(column([3e38, -3e38]), radius=INF))[0] == [0, 1]


def cloud(kind, count, dtype="float32"):
    """Draw small integers, whose squared distances are exact and often equal."""
    points = np.random.default_rng(1).integers(0, {"equal": 1, "crowded": 3}.get(kind, 24), (count, 3))
    if kind == "outlier":
        points[count // 3] = 1024
    return points.astype(dtype)


KINDS = ["spread", "crowded", "equal", "outlier"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [3, 40, 300])
def test_trees_find_what_a_sort_of_all_distances_does(kind, count):
    # Three levels of blocks on `cpu`, and a last leaf with no sibling on `cuda`, after a sample that shifts them.
    x, batch = cloud(kind, 5 + 4099), np.repeat([0, 1], [5, 4099])
    y = np.vstack([x[::400], x[len(x) // 3], [-9, 40, 2]]).astype(x.dtype)
    distances = np.square(y[:, None].astype(int) - x[5:].astype(int)).sum(2)
    order, arguments = distances.argsort(axis=1, kind="stable")[:, :count], (x, y, batch, np.ones(len(y), int))
    assert lists(nearest_pairs(*arguments, k=count)) == dict(enumerate((order + 5).tolist()))
    within = {query: sorted(rows[distances[query, rows] < 36] + 5) for query, rows in enumerate(order)}
    assert lists(radius_pairs(*arguments, radius=6, limit=count)) == {key: rows for key, rows in within.items() if rows}


def test_each_pick_is_the_farthest_and_rows_repeat_only_when_none_is_left():
    assert farthest_points(LINE, [7]).numpy().tolist() == [0, 4, 1, 2, 3, 0, 0]
    assert farthest_points(np.ones((4, 2)), [4], None, [2]).numpy().tolist() == [2, 0, 1, 3]
    assert farthest_points(LINE, [1, 5, 2, 5], [0, 0, 2, 2, 2], [3, 0, 4, 0]).numpy().tolist() == [1, 3, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_trees_give_the_farthest_points_that_plain_comparison_does(kind):
    arguments = cloud(kind, 5 + 4099 + 30), [2, 40, 30], np.repeat([0, 1, 2], [5, 4099, 30]), [0, 4098, 7]
    with on_reference():
        expected = farthest_points(*arguments).numpy().tolist()
    assert farthest_points(*arguments).numpy().tolist() == expected
    assert len(set(expected)) == 72


@pytest.mark.parametrize("dtype", FLOATS)
def test_cells_are_numbered_along_the_first_axis_first(dtype):
    x, size, start, end = (np.array(each, dtype) for each in ([[1, 1], [6, 1], [1, 4], [3, 7]], [2, 3], [0, 0], [9, 9]))
    assert grid_clusters(x, size).numpy().tolist() == [0, 2, 3, 7]
    assert grid_clusters(x, size, start, end).numpy().tolist() == [0, 3, 5, 11]


ONE, PLANE = np.ones(1, np.float32), np.array([[0, 0], [1e9, 1e12]], np.float32)


@pytest.mark.parametrize(
    ("op", "tensors", "attrs", "message"),
    [
        (radius_pairs, [column([0, NAN])], {"radius": 1}, r"x must be finite, but x\[1, 0\] is nan"),
        (nearest_pairs, [LINE, column([-INF])], {"k": 1}, r"y\[0, 0\] is -inf"),
        (nearest_pairs, [column([1, -NAN], "bfloat16")], {"k": 1}, r"x\[1, 0\] is nan"),
        (farthest_points, [column([INF], "float16"), [1]], {}, r"x\[0, 0\] is inf"),
        (grid_clusters, [column([0, NAN]), ONE], {}, r"x\[1, 0\] is nan"),
        (grid_clusters, [LINE, ONE, ONE * NAN], {}, r"start\[0\] is nan"),
        (nearest_pairs, [LINE, None, [0, 1, 1, 0, 1]], {"k": 1}, r"x_batch must be sorted.*x_batch\[3\] is 0 after 1"),
        (nearest_pairs, [LINE, LINE[:2], [0] * 5, [1, 0]], {"k": 1}, "y_batch must be sorted"),
        (farthest_points, [LINE, [1, 1], [1, 0, 0, 0, 0]], {}, "batch must be sorted"),
        (nearest_pairs, [LINE, None, [0, 0]], {"k": 1}, r"x_batch must have shape \[5\]"),
        (nearest_pairs, [LINE, None, [-1, 0, 0, 0, 0]], {"k": 1}, r"x_batch\[0\]"),
        (nearest_pairs, [LINE, LINE, [0] * 5], {"k": 1}, "must both be given"),
        (nearest_pairs, [LINE, None, None, [0] * 5], {"k": 1}, "y_batch is given without y"),
        (nearest_pairs, [LINE, PLANE], {"k": 1}, r"y must have shape \[any, 1\]"),
        (farthest_points, [LINE, [1], [0, 0, 0, 0, 1]], {}, r"batch\[4\]"),
        (farthest_points, [LINE, [2**31 - 1] * 2, [0, 0, 0, 0, 1]], {}, "the sum of counts"),
        (radius_pairs, [LINE], {"radius": NAN}, "radius must be at least 0"),
        (grid_clusters, [LINE, ONE * 0], {}, "size must be positive"),
        (grid_clusters, [LINE, ONE, ONE * 2], {}, "outside the grid from start 2.0"),
        (grid_clusters, [LINE, ONE, None, ONE * 8], {}, "x spans 0.0 to 9.0 on axis 0"),
        (grid_clusters, [PLANE, np.ones(2, np.float32)], {}, r"has 1e\+21 cells"),
    ],
)
def test_bad_input_is_named_wherever_it_lives(backend, op, tensors, attrs, message):
    place = "gpu" if backend == "cuda" else "cpu"
    with pytest.raises(phi.PhiError, match=f"^{op.__name__}: .*{message}"):
        op(*(None if each is None else phi.tensor(each, place=place) for each in tensors), **attrs)
