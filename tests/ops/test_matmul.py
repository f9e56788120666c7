import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of, large_calls
from ops.support import NAN, assert_close, assert_values, bits, column, flat, line

import phikernels as phi
from phikernels.ops import sparse_matmul, sparse_matmul_grad, sparse_matmul_grad_grad

pytestmark = pytest.mark.usefixtures("backend")

# [[0, 2, 0], [0, 0, 0], [3, 0, 4]]
COO = phi.sparse_coo([[2, 0, 2], [2, 1, 0]], [4.0, 2.0, 3.0], (3, 3))
CSR = phi.sparse_csr([0, 1, 1, 3], [1, 2, 0], [2.0, 4.0, 3.0], (3, 3))
Y = np.array([1.0, 10.0, 100.0])


@given(calls_of("sparse_matmul", ["float64"], ["coarse"]))
def test_equals_the_dense_product(call):
    x, y = call.tensors.values()
    assert_close(call.run(), x.to_dense().numpy() @ y)


@pytest.mark.parametrize(("x", "x_grad"), [(COO, [700, 50, 7]), (CSR, [50, 700, 7])])
def test_the_matrix_has_a_gradient_for_each_entry_in_its_own_order(x, x_grad):
    with phi.trace() as calls:
        out, pullback = phi.vjp("sparse_matmul", x, Y)
    assert calls[0].key.layout is x.layout
    assert flat(out) == [20, 0, 403]
    assert list(map(flat, pullback([5.0, 6.0, 7.0]))) == [x_grad, [21, 10, 28]]


@pytest.mark.parametrize("x", [COO, CSR])
def test_the_gradient_of_the_matrix_can_be_left_out(x):
    x_grad, y_grad = sparse_matmul_grad(x, Y, [5.0, 6.0, 7.0], with_x_grad=False)
    assert (x_grad, flat(y_grad)) == (None, [21, 10, 28])
    assert bits(sparse_matmul_grad_grad(x, Y, Y, None, Y)) == bits(sparse_matmul_grad_grad(x, Y, Y, 0 * Y, Y))


def test_both_layouts_give_the_same_bits():
    coo, csr = (call.run() for call in large_calls("sparse_matmul", 0.01))
    assert bits(coo) == bits(csr)


def test_a_nan_reaches_only_the_rows_with_an_entry_for_it():
    assert_values(sparse_matmul(COO.with_values([4.0, 0.0, 3.0]), [1, NAN, 1]), [NAN, 0, 7])


@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_scipy_matrices_are_accepted(format):
    sparse = pytest.importorskip("scipy.sparse")
    assert flat(sparse_matmul(sparse.coo_array(COO.to_dense().numpy()).asformat(format), Y)) == [20, 0, 403]


def test_matrices_that_share_an_index_do_not_share_its_rows():
    other_rows = phi.sparse_csr([0, 0, 2, 3], CSR.cols, CSR.values, (3, 3))
    taller = phi.sparse_coo(COO.indices, COO.values, (4, 3))
    results = [flat(sparse_matmul(x, Y)) for x in (CSR, other_rows, COO, taller)]
    assert results == [[20, 0, 403], [0, 420, 3], [20, 0, 403], [20, 0, 403, 0]]


def test_a_product_with_no_columns_takes_no_memory_for_its_rows():
    tall = phi.sparse_coo([[5], [0]], [1.0], (2**31 - 1, 1))
    assert sparse_matmul(tall, np.zeros((1, 0))).shape == (2**31 - 1, 0)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.eye(3), Y, "x must be a COO or CSR matrix"),
        (line(3, {0: 1}), Y, "x must be a COO or CSR matrix"),
        (COO, np.ones((2, 3)), r"y must have shape \[3, any\]"),
        (COO, np.ones((3, 2, 2)), r"y must have shape \[3, any\]"),
        (COO, CSR, "y must be dense"),
        (COO, column(Y), "y is float32 but x is float64"),
        (phi.sparse_coo([[0], [3]], [1.0], (3, 3), check=False), Y, r"indices: row 0 has the site \[0, 3\], outside"),
    ],
)
def test_an_error_names_the_argument_and_the_cause(x, y, message):
    with pytest.raises(phi.PhiError, match=message):
        sparse_matmul(x, y)
