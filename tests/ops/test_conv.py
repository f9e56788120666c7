import numpy as np
import pytest
from hypothesis import given
from ops import dense
from ops.calls import calls_of, seeded_calls
from ops.support import HALVES, K3, NAN, along_w, assert_close, assert_values, column, flat, line, positions, voxels

import phikernels as phi
from phikernels.dispatcher.calls import as_tuple
from phikernels.gradients import backward_plan, save_tensor, zero_tensor
from phikernels.ops import sparse_conv3d, sparse_conv3d_inverse
from phikernels.registry.discovery import find_op

pytestmark = pytest.mark.usefixtures("backend")

K2 = K3[:, :, :2]


@given(calls_of("sparse_conv3d", ["float64"], ["coarse"]))
def test_equals_the_dense_convolution_on_the_sites_that_a_window_reaches(call):
    (x, kernel), window = call.tensors.values(), dict(call.attrs)
    sizes, groups = kernel.shape[:3], window.pop("groups")
    if window.pop("subm", False):
        window |= {"strides": (1, 1, 1), "paddings": np.multiply(window["dilations"], np.array(sizes) // 2)}
        sites = x.indices.numpy()
    else:
        sites = dense.reached_sites(x, sizes, **window)
    expected = dense.convolve(x, dense.ungrouped(kernel, groups), **window)
    out, _ = call.run()
    assert out.shape == expected.shape
    assert out.indices.numpy().tolist() == sites.tolist()
    assert_close(out, expected[tuple(sites)])


@given(calls_of("sparse_conv3d_inverse", ["float64"], ["coarse"]))
def test_inverse_equals_the_dense_transposed_convolution_on_the_sites_of_target(call):
    (x, kernel, target), window = call.tensors.values(), dict(call.attrs)
    expected = dense.convolve_transposed(x, dense.ungrouped(kernel, window.pop("groups")), target.shape[:4], **window)
    out = call.run()
    assert out.shape == expected.shape
    assert out.indices.numpy().tolist() == target.indices.numpy().tolist()
    assert_close(out, expected[tuple(target.indices.numpy())])


def test_inverse_gives_zero_to_a_site_that_no_window_covered():
    target = line(5, {4: 9, 1: 9, 0: 9})
    coarse, _ = sparse_conv3d(target, K2, strides=along_w(2, 1))
    out = sparse_conv3d_inverse(coarse.with_values(column([2])), K2, target, strides=along_w(2, 1))
    assert (positions(out), flat(out)) == ([4, 1, 0], [0, 20, 2])


@pytest.mark.parametrize("other", [{1: 1}, {0: 1, 1: 1}])
def test_inverse_refuses_sites_that_the_geometry_does_not_give(other):
    with pytest.raises(phi.InvalidArgumentError, match=r"sparse_conv3d_inverse: x .*output sites"):
        sparse_conv3d_inverse(line(2, other), K2, line(4, {0: 1}), strides=along_w(2, 1))


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_far_apart_sites_of_a_2048_cubed_grid_do_not_become_neighbours(index):
    x = voxels((2048,) * 3, {(0, 0, 0): 1, (1024, 0, 1): 2}, index=index)
    (out, _), pullback = phi.vjp("sparse_conv3d", x, K3, subm=True)
    assert flat(out) == [10, 20]
    assert [flat(grad) for grad in pullback(column([1, 1]))] == [[10, 10], [0, 3, 0]]


def test_output_coordinates_survive_more_than_2_to_the_32_cells():
    out, _ = sparse_conv3d(voxels((2048,) * 3, {(2047, 2047, 2047): 2, (0, 0, 0): 1}), K3)
    assert out.indices.numpy().T.tolist() == [[0, 0, 0, 0], [0, 2047, 2047, 2045]]
    assert flat(out) == [1, 200]


def test_the_longest_axis_allowed_works_at_its_far_end():
    width = 2**31 - 3
    out, _ = sparse_conv3d(line(width, {width - 1: 2, width - 2: 1, 0: 4}), K3, subm=True)
    assert flat(out) == [21, 210, 40]


@pytest.mark.parametrize(
    ("width", "sites", "kernel", "attrs", "out_width"),
    [
        (4, {}, K3, {"paddings": along_w(1, 0)}, 4),
        (4, {}, K3, {"subm": True}, 4),
        (5, {4: 1}, K2, {"strides": along_w(2, 1)}, 2),
    ],
)
def test_no_sites_in_or_out_give_an_empty_tensor_and_zero_gradients(width, sites, kernel, attrs, out_width):
    (out, rulebook), pullback = phi.vjp("sparse_conv3d", line(width, sites), kernel.repeat(3, axis=4), **attrs)
    assert (out.shape, out.data.shape, out.indices.shape) == ((1, 1, 1, out_width, 3), (0, 3), (4, 0))
    assert rulebook.numpy().shape == (3, 0)
    x_grad, kernel_grad = pullback(np.zeros((0, 3), np.float32))
    assert flat(x_grad) == [0] * len(sites)
    assert flat(kernel_grad) == [0] * kernel.size * 3


def test_repeated_sites_are_summed_when_the_caller_asks():
    x = phi.sparse_coo([[0] * 3] * 3 + [[1, 1, 2]], column([1, 2, 4]), (1, 1, 1, 4, 1), duplicates="sum")
    assert flat(sparse_conv3d(x, K3, subm=True)[0]) == [430, 43]


@pytest.mark.parametrize("subm", [True, False])
@pytest.mark.parametrize(("w", "cause"), [([1, 1], "rows 0 and 1"), ([0, -1], "row 1"), ([4, 0], "row 0")])
def test_bad_sites_that_skipped_the_check_are_still_refused(w, cause, subm):
    x = phi.sparse_coo([[0, 0]] * 3 + [w], column([1, 2]), (1, 1, 1, 4, 1), check=False)
    with pytest.raises(phi.InvalidArgumentError, match=cause):
        sparse_conv3d(x, K3, subm=subm)


def test_a_stored_zero_makes_an_output_site():
    out, _ = sparse_conv3d(line(5, {2: 0}), K3)
    assert (positions(out), flat(out)) == ([0, 1, 2], [0, 0, 0])


def test_the_ends_of_rows_and_batches_are_not_neighbours():
    sites = [[0, 0, 1], [0, 0, 0], [0, 1, 0], [1, 0, 0]]
    x = phi.sparse_coo(sites, column([1, 2, 3]), (2, 1, 2, 2, 1))
    assert flat(sparse_conv3d(x, K3, subm=True)[0]) == [10, 20, 30]
    assert flat(sparse_conv3d(x, K3.reshape(1, 3, 1, 1, 1), subm=True)[0]) == [10, 20, 30]


def test_subm_with_dilation_keeps_its_sites_and_grid():
    out, _ = sparse_conv3d(line(5, {0: 1, 2: 2, 3: 3}), K3, dilations=along_w(2, 1), subm=True)
    assert (out.shape, positions(out), flat(out)) == ((1, 1, 1, 5, 1), [0, 2, 3], [210, 21, 30])


def test_subm_keeps_the_order_of_unsorted_rows_in_both_directions():
    (out, _), pullback = phi.vjp("sparse_conv3d", line(3, {2: 3, 0: 1, 1: 2}), K3, subm=True)
    assert (positions(out), flat(out)) == ([2, 0, 1], [32, 210, 321])
    assert [flat(grad) for grad in pullback(column([1, 0, 0]))] == [[10, 0, 1], [2, 3, 0]]


def test_subm_ignores_paddings():
    assert flat(sparse_conv3d(line(3, {0: 1, 1: 2}), K3, paddings=5, subm=True)[0]) == [210, 21]


def test_a_strided_view_is_not_read_as_if_packed():
    x = line(2, {0: 0, 1: 0}).with_values(np.array([[1, 9], [2, 9]], np.float32)[:, :1])
    assert flat(sparse_conv3d(x, K3, subm=True)[0]) == [210, 21]


def test_nan_reaches_only_the_windows_that_hold_it():
    assert_values(sparse_conv3d(line(6, {0: NAN, 1: 1, 4: 2}), K3, subm=True)[0], [NAN, NAN, 20])


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_sums_do_not_stall(dtype):
    x = line(4096, dict.fromkeys(range(4096), 0.5), dtype)
    _, pullback = phi.vjp("sparse_conv3d", x, np.ones((1, 1, 1, 1, 1), dtype), subm=True)
    assert flat(pullback(np.ones((4096, 1), dtype))[1]) == [2048]
    wide = line(1, {0: 0}).with_values(np.full((1, 4096), 0.5, dtype))
    assert flat(sparse_conv3d(wide, np.ones((1, 1, 1, 4096, 1), dtype))[0]) == [2048]


@pytest.mark.parametrize(
    ("kernel", "attrs", "message"),
    [
        (K3, {"subm": True, "strides": along_w(2, 1)}, "strides must be 1"),
        (K2, {"subm": True}, "odd sizes"),
        (K3.repeat(2, axis=3), {}, "x has 1 channels, but kernel"),
        (K3, {"groups": 2}, "groups=2"),
        (K3, {"dilations": along_w(2, 1)}, "larger than the grid"),
        (K3, {"ceil_mode": True}, "unknown attribute 'ceil_mode'"),
        (K3, {"paddings": -1}, "paddings must be at least 0"),
        (K3, {"strides": (1, 1)}, "strides must be one number or three"),
        (K3.astype("float64"), {}, "kernel is float64 but x is float32"),
    ],
)
def test_arguments_that_make_no_convolution_are_refused(kernel, attrs, message):
    with pytest.raises(phi.InvalidArgumentError, match=f"^sparse_conv3d: .*{message}"):
        sparse_conv3d(line(4, {0: 1}), kernel, **attrs)


@pytest.mark.parametrize("strides", [2, [2, 2, 2], np.int8(2), np.array([2, 2, 2], ">u2")])
def test_a_geometry_attribute_is_one_integer_or_three(strides):
    assert flat(sparse_conv3d(line(5, {2: 1}), K3, strides=strides)[0]) == [100, 1]


@pytest.mark.parametrize("needs", [(True, False), (False, True)], ids=["frozen layer", "first layer"])
@pytest.mark.parametrize("op", ["sparse_conv3d", "sparse_conv3d_inverse", "table_conv"])
def test_one_gradient_alone_is_the_same_as_with_the_other(op, needs):
    (call,) = seeded_calls(op, 1)
    call = call.map_tensors(phi.tensor)
    (outputs, pullback), inputs = call.vjp(), list(call.tensors.values())
    outputs = as_tuple(outputs)
    grad = np.ones_like(outputs[0].data)
    attrs = find_op(op).defaults | call.attrs
    plan = backward_plan(find_op(op), attrs, (*needs, False)[: len(inputs)])
    arguments = plan.arguments(plan.kept(inputs, outputs, save_tensor), [grad, None], zero_tensor)
    found = phi.dispatch(plan.op.name, *arguments, **plan.attrs(attrs))
    wanted = pullback(grad)[needs.index(True)].numpy()
    assert wanted.any()
    np.testing.assert_array_equal(found[needs.index(True)].numpy(), wanted)
    assert arguments[0].data.any() == needs[1]
