import numpy as np
import pytest
from hypothesis import given
from ops import dense
from ops.calls import calls_of
from ops.support import FLOATS, INF, NAN, along_w, assert_close, assert_values, column, flat, line, positions, voxels

import phikernels as phi
from phikernels.ops import sparse_maxpool

pytestmark = pytest.mark.usefixtures("backend")


def pool_line(values, size, stride=None, dtype="float32", **attrs):
    x = line(len(values), {w: value for w, value in enumerate(values) if value is not None}, dtype)
    (out, _), pullback = phi.vjp("sparse_maxpool", x, kernel_sizes=along_w(size, 1), strides=stride, **attrs)
    return out, lambda upstream: pullback(column(upstream, dtype))[0]


@given(calls_of("sparse_maxpool", ["float64"]))
def test_equals_dense_pooling_in_which_absent_sites_are_minus_infinity(call):
    x, window = call.tensors["x"], dict(call.attrs)
    sizes = window.pop("kernel_sizes")
    del window["ties"]
    expected, sites = dense.maxpool(x, sizes, **window), dense.reached_sites(x, sizes, **window)
    out, _ = call.run()
    assert out.shape == expected.shape
    assert out.indices.numpy().tolist() == sites.tolist()
    assert_close(out, expected[tuple(sites)])


def test_absent_sites_are_not_zeros():
    assert flat(sparse_maxpool(voxels((2, 2, 2), {(0, 0, 0): -3, (0, 0, 1): -1}), kernel_sizes=2)[0]) == [-1]
    assert flat(pool_line([-3, None, -2], 3)[0]) == [-2]


def test_padding_is_not_zero():
    assert flat(sparse_maxpool(line(1, {0: -5}), kernel_sizes=3, paddings=1)[0]) == [-5]


@pytest.mark.parametrize(("dtype", "lowest"), [("float64", -1e300), *((dtype, -INF) for dtype in FLOATS)])
def test_the_maximum_does_not_start_from_a_constant(dtype, lowest):
    out, gradient = pool_line([lowest, None], 2, dtype=dtype)
    assert (flat(out), flat(gradient([3]))) == ([lowest], [3])


def test_strides_default_to_the_kernel_sizes():
    out, _ = pool_line([1, 2, 3, 4, 5], 2)
    assert (out.shape[3], positions(out), flat(out)) == (2, [0, 1], [2, 4])


@pytest.mark.parametrize("values", [[NAN, 1, 2], [1, NAN, 2], [2, 1, NAN]])
def test_nan_propagates_from_any_position_and_passes_no_gradient(values):
    out, gradient = pool_line(values, 3)
    assert_values(out, [NAN])
    assert flat(gradient([1])) == [0, 0, 0]


@pytest.mark.parametrize(("ties", "expected"), [("split", [3, 13, 0]), ("all", [6, 16, 0])])
def test_ties_are_settled_window_by_window(ties, expected):
    _, gradient = pool_line([2, 2, 1], 2, stride=1, ties=ties)
    assert flat(gradient([6, 10])) == expected


@pytest.mark.parametrize(("ties", "expected"), [("split", [15, 20]), ("all", [30, 20])])
def test_the_second_gradient_follows_the_rule_for_ties(ties, expected):
    x, attrs = line(3, {0: 2, 1: 2, 2: 1}), {"kernel_sizes": along_w(2, 1), "strides": 1, "ties": ties}
    _, pullback = phi.vjp("sparse_maxpool_grad", x, None, column([2, 2]), column([1, 1]), **attrs)
    assert flat(pullback(column([10, 20, INF]))[3]) == expected


def test_an_infinite_gradient_leaves_the_losers_at_zero():
    assert flat(pool_line([1, 2], 2)[1]([INF])) == [0, INF]


@pytest.mark.parametrize("values", [[None] * 5, [None, None, None, None, 1]])
def test_no_sites_in_or_out_give_an_empty_tensor_and_zero_gradients(values):
    out, gradient = pool_line(values, 2)
    assert (out.shape, out.data.shape) == ((1, 1, 1, 2, 1), (0, 1))
    assert flat(gradient([])) == [0] * values.count(1)


def test_a_2048_cubed_grid_keeps_far_apart_sites_apart():
    out, _ = sparse_maxpool(voxels((2048,) * 3, {(1024, 0, 1): 2, (0, 0, 0): 1}), kernel_sizes=along_w(2, 1))
    assert (out.indices.numpy().T.tolist(), flat(out)) == ([[0, 0, 0, 0], [0, 1024, 0, 0]], [1, 2])


def test_the_gradient_takes_out_as_the_sparse_result_or_as_its_values():
    x, attrs = line(4, {0: 1, 1: 5, 3: 2}), {"kernel_sizes": along_w(2, 1)}
    out, rulebook = sparse_maxpool(x, **attrs)
    for given_out in (out, out.values, np.array(out.data)):
        assert flat(phi.ops.sparse_maxpool_grad(x, rulebook, given_out, column([7, 8]), **attrs)) == [0, 7, 8]


def test_a_window_larger_than_the_padded_grid_is_refused():
    with pytest.raises(phi.InvalidArgumentError, match=r"kernel_sizes .* larger than the grid"):
        sparse_maxpool(line(4, {0: 1}), kernel_sizes=2)
