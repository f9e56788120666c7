import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of
from ops.support import INF, NAN, assert_values, bits, column, flat, line

import phikernels as phi
from phikernels.ops import add, add_, relu

pytestmark = pytest.mark.usefixtures("backend")


@given(calls_of("relu", ["float64"]))
def test_relu_clips_the_stored_values_and_keeps_the_structure(call):
    x, out = call.tensors["x"], call.run()
    assert (out.meta, bits(out._structure)) == (x.meta, bits(x._structure))
    assert_values(out, [0 if value < 0 else value for value in flat(x)])


@given(calls_of("add", ["float64"]))
def test_add_sums_the_stored_values_and_keeps_the_structure(call):
    (x, y), out = call.tensors.values(), call.run()
    assert (out.meta, bits(out._structure)) == (x.meta, bits(x._structure))
    assert_values(out, [a + b for a, b in zip(flat(x), flat(y), strict=True)])


def test_one_name_finds_a_kernel_for_each_layout():
    with phi.trace() as calls:
        for x in (column([1]), line(1, {0: 1}), phi.ragged(column([1]), lengths=[1])):
            relu(x)
    assert [call.key.layout for call in calls] == [phi.Layout.ANY, phi.Layout.SPARSE_COO, phi.Layout.RAGGED]


def test_scalars_and_labelled_layouts_are_kept():
    assert add(np.float32(1), np.float32(2)).numpy().tolist() == 3
    assert relu(phi.tensor(np.ones((1, 2, 3, 4), np.float32), layout="NHWC")).layout is phi.Layout.NHWC


def test_relu_selects_its_gradient_and_passes_none_at_zero_or_nan():
    _, pullback = phi.vjp("relu", column([-1, 0, NAN, 2]))
    assert flat(pullback(column([INF, 1, 1, 5]))[0]) == [0, 0, 0, 5]


def test_each_operand_of_add_gets_its_own_dense_gradient():
    _, pullback = phi.vjp("add", line(3, {2: 1}), line(3, {2: 5}))
    x_grad, y_grad = pullback(column([7]))
    assert x_grad.numpy().tolist() == y_grad.numpy().tolist() == [[7]]
    assert not np.shares_memory(x_grad.data, y_grad.data)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (line(3, {0: 1, 1: 1}), line(3, {0: 1, 2: 1})),
        (line(3, {0: 1, 1: 1}), line(3, {1: 1, 0: 1})),
        (line(3, {0: 1, 1: 1}), column([1, 1])),
        (phi.ragged(column([1, 1]), lengths=[1, 1]), phi.ragged(column([1, 1]), lengths=[2, 0])),
        (column([1, 1]), column([1])),
        (column([1]), column([1], "float64")),
    ],
)
@pytest.mark.parametrize("op", [add, add_])
def test_add_never_broadcasts_casts_or_matches_sites(op, x, y):
    with pytest.raises(phi.InvalidArgumentError, match=r"^add_?: y "):
        op(x, y)


@given(calls_of("add"))
def test_add_in_place_leaves_the_sum_in_x_and_returns_x(call):
    (x, y), expected = call.tensors.values(), call.run()
    assert add_(x, y) is x
    assert bits(x) == bits(expected)


def test_add_in_place_writes_only_the_elements_of_a_view():
    whole = np.zeros((2, 3), np.float32)
    add_(whole[:, ::2], np.ones((2, 2), np.float32))
    assert whole.tolist() == [[1, 0, 1], [1, 0, 1]]


def test_add_in_place_reads_the_old_values_of_an_overlapping_y():
    ones = np.ones(100, np.float32)
    add_(ones[1:], ones[:-1])
    assert ones.tolist() == [1] + [2] * 99


def test_add_in_place_takes_a_csr_matrix():
    x = phi.sparse_csr([0, 1, 2], [1, 0], [1.0, 2.0], (2, 2))
    add_(x, x)
    assert x.to_dense().numpy().tolist() == [[0, 2], [4, 0]]
