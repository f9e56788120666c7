import itertools

import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of, dtypes_of
from ops.support import INF, NAN, assert_values, flat

import phikernels as phi
from phikernels.ops import mode, mode_grad

pytestmark = pytest.mark.usefixtures("backend")


def mode_of(values, dtype="float32"):
    value, index = mode(np.array(values, dtype))
    return value.numpy().item(), index.numpy().item()


def index_by_counting(lane):
    numbers = [value for value in lane.tolist() if value == value]
    if not numbers:
        return 0
    return np.flatnonzero(lane == min(numbers, key=lambda value: (-numbers.count(value), value)))[-1]


@given(calls_of("mode", ["float64"]))
def test_equals_counting_each_lane(call):
    x, axis = np.atleast_1d(call.tensors["x"]), call.attrs["axis"]
    lanes = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
    expected = [index_by_counting(lane) for lane in lanes]
    values, indices = call.run()
    assert (
        values.shape == indices.shape == np.ones_like(call.tensors["x"]).sum(axis, keepdims=call.attrs["keepdim"]).shape
    )
    assert (indices.dtype, flat(indices)) == (np.int64, expected)
    assert_values(values, [lane[index] for lane, index in zip(lanes, expected, strict=True)])


@pytest.mark.parametrize("dtype", dtypes_of("mode"))
def test_a_tie_goes_to_the_smallest_value_at_its_last_place(dtype):
    assert mode_of([1, 2, 3, 3, 2], dtype) == (2, 4)
    assert mode_of([-1, -2, 3, -1, -2, 3], dtype) == (-2, 4)


@pytest.mark.parametrize("length", [17, 100, 257, 1025, 5000])
@pytest.mark.parametrize("spread", [2, 1000])
def test_the_index_is_the_last_occurrence_on_long_axes_too(length, spread):
    lane = np.random.default_rng(length).integers(-spread, spread, length) / 4
    values, counts = np.unique(lane, return_counts=True)
    winner = values[counts.argmax()]
    assert mode_of(lane) == (winner, np.flatnonzero(lane == winner)[-1])


def test_each_nan_counts_once_in_any_order():
    orders = np.array(sorted(set(itertools.permutations([2, 9, 2, 9, 9, 1]))), np.float32)
    assert set(flat(mode(np.where(orders == 9, NAN, orders))[0])) == {2}


@pytest.mark.parametrize("nans", [2, 300])
def test_nan_loses_ties_and_wins_only_a_lane_of_its_own(nans):
    assert mode_of([NAN] * nans + [INF]) == (INF, nans)
    assert mode_of([-NAN] * nans + [1]) == (1, nans)
    value, index = mode_of([NAN] * nans)
    assert np.isnan(value) and index == 0


@pytest.mark.parametrize("repeats", [1, 100])
def test_the_two_zeros_are_one_value(repeats):
    assert mode_of([0.0, 1, -0.0, 1, 0.0, 1, -0.0] * repeats) == (0, 7 * repeats - 1)


def test_large_integers_are_told_apart():
    assert mode_of([2**62, 2**62 + 1, -(2**63), 2**63 - 1, 2**62 + 1], "int64") == (2**62 + 1, 4)
    assert mode_of([2**31 - 1, -(2**31), 2**31 - 1], "int32") == (2**31 - 1, 2)


@pytest.mark.parametrize("keepdim", [False, True])
def test_a_scalar_is_its_own_mode(keepdim):
    (value, index), pullback = phi.vjp("mode", np.float32(7), keepdim=keepdim)
    assert (value.numpy().tolist(), index.numpy().tolist()) == (7, 0)
    assert pullback(np.float32(3))[0].numpy().tolist() == 3


def test_the_gradient_goes_to_the_returned_index_alone():
    _, pullback = phi.vjp("mode", np.array([[5, 1], [5, 2], [0, 2]], np.float32), axis=0)
    assert pullback(np.array([INF, 4], np.float32))[0].numpy().tolist() == [[0, 0], [INF, 0], [0, 4]]


def test_an_empty_axis_has_no_mode_but_no_lanes_are_fine():
    assert mode(np.ones((0, 3), np.float32))[0].shape == (0,)
    with pytest.raises(phi.InvalidArgumentError, match=r"axis 1 of x, .* is empty"):
        mode(np.ones((3, 0), np.float32))


@pytest.mark.parametrize("axis", [2, -3])
def test_an_axis_that_does_not_exist_is_refused(axis):
    with pytest.raises(phi.InvalidArgumentError, match=f"axis {axis} is out of range"):
        mode(np.ones((2, 2)), axis=axis)


@pytest.mark.parametrize("index", [-1, 3])
def test_the_gradient_refuses_an_index_outside_the_axis(index):
    with pytest.raises(phi.OutOfRangeError, match=rf"indices\[0\] is {index}"):
        mode_grad(np.ones((1, 3)), [index], [1.0])
