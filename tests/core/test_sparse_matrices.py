import pickle

import numpy as np
import pytest
from core.mocks import register

import phikernels as phi

pytestmark = pytest.mark.usefixtures("scale")

DENSE = np.array([[0, 1, 2], [0, 0, 0], [3, 0, 0]], np.float32)
VALUES = np.array([2, 1, 3], np.float32)


def csr():
    return phi.sparse_csr([0, 2, 2, 3], [2, 1, 0], VALUES, (3, 3))


def coo():
    """Not sorted by row, and in an order that is not its own inverse."""
    return phi.sparse_coo([[2, 0, 0], [0, 2, 1]], np.array([3, 2, 1], np.float32), (3, 3))


def test_a_csr_matrix_keeps_its_parts_and_survives_pickling():
    for x in (csr(), pickle.loads(pickle.dumps(csr()))):
        assert (x.layout, x.shape, x.meta.nnz, x.meta.values.shape) == (phi.Layout.SPARSE_CSR, (3, 3), 3, (3,))
        assert (x.crows.numpy().tolist(), x.cols.numpy().tolist()) == ([0, 2, 2, 3], [2, 1, 0])
        assert np.array_equal(x.to_dense(), DENSE)


@pytest.mark.parametrize(
    ("crows", "cols", "shape", "message"),
    [
        ([0, 2, 3], [2, 1, 0], (3, 3), r"crows of \[rows \+ 1\]"),
        ([0, 2, 1, 3], [2, 1, 0], (3, 3), "crows must not decrease"),
        ([0, 2, 2, 2], [2, 1, 0], (3, 3), "crows must end at 3"),
        ([0, 2, 2, 3], [2, 3, 0], (3, 3), r"cols: .* \[0, 3\], outside"),
        ([0, 2, 2, 3], [2, 2, 0], (3, 3), "cols: .*duplicates='sum'"),
        ([0, 2, 2, 3], [2.0, 1, 0], (3, 3), "cols must be integers"),
        ([0, 2, 2, 2], [2, 1], (3, 3), "values must have shape"),
        ([0, 3], [2, 1, 0], (1,), "at least two axes"),
    ],
)
def test_a_bad_csr_matrix_is_refused(crows, cols, shape, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.sparse_csr(crows, cols, VALUES, shape)


@pytest.mark.parametrize("kind", ["coo_array", "csr_array", "csc_array", "coo_matrix", "csr_matrix"])
def test_scipys_matrices_are_arguments(kind):
    sparse = pytest.importorskip("scipy.sparse")
    assert np.array_equal(
        phi.ops.relu(getattr(sparse, kind)(DENSE - 2 * (DENSE == 1))).to_dense(), DENSE - (DENSE == 1)
    )


def test_scipys_repeated_entries_are_summed():
    sparse = pytest.importorskip("scipy.sparse")
    for x in (sparse.coo_array((VALUES, ([0, 0, 1], [1, 1, 0]))), sparse.csr_array((VALUES, [1, 1, 0], [0, 2, 3]))):
        assert phi.tensor(x).to_dense().numpy().tolist() == [[0, 3], [3, 0]]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torchs_matrices_are_arguments():
    dense = pytest.importorskip("torch").tensor(DENSE)
    for x, layout in [(dense.to_sparse(), "sparse_coo"), (dense.to_sparse_csr(), "sparse_csr")]:
        out = phi.ops.relu(x)
        assert str(out.layout) == layout and np.array_equal(out.to_dense(), DENSE)


def test_a_kernel_for_coo_serves_csr():
    assert [str(each) for each in phi.explain("add", csr(), csr()).transforms] == [
        f"{name}: layout sparse_csr -> sparse_coo" for name in "xy"
    ]
    out = phi.ops.add(csr(), csr())
    assert (out.layout, out.values.numpy().tolist()) == (phi.Layout.SPARSE_CSR, [4, 2, 6])


def row_numbers(x):
    return np.repeat(np.arange(3, dtype=np.float32), np.diff(x.crows.data))


def test_values_and_gradients_keep_the_callers_order_when_csr_has_to_sort_them():
    phi.define_op("by_row", grad="by_row_grad")(lambda x: x)
    phi.define_op("by_row_grad", outputs=("x_grad",))(lambda x, out_grad: x.values)
    register(lambda ctx, x: x.with_values(x.data * (row_numbers(x) + 1)), op="by_row", layout="sparse_csr")
    register(lambda ctx, x, out_grad: out_grad.data * (row_numbers(x) + 1), op="by_row_grad", layout="sparse_csr")
    x = coo()
    out, pullback = phi.vjp("by_row", x)
    assert out.indices is x.indices and out.values.numpy().tolist() == [9, 2, 1]
    assert pullback(np.array([1, 10, 100], np.float32))[0].numpy().tolist() == [3, 10, 100]


def test_the_gradient_of_a_matrixs_gradient_keeps_the_callers_order_too():
    phi.define_op("first", outputs=("x_grad",), grad="second")(lambda x, y: x.values)
    phi.define_op("second", outputs=("x_grad",))(lambda x, x_grad_grad: x.values)
    register(lambda ctx, x, x_grad_grad: x_grad_grad.data * (row_numbers(x) + 1), op="second", layout="sparse_csr")
    assert phi.ops.second(coo(), np.array([1, 10, 100], np.float32)).numpy().tolist() == [3, 10, 100]


def test_only_a_matrix_can_become_csr():
    register(lambda ctx, x: x, layout="sparse_csr")
    with pytest.raises(phi.KernelNotFoundError, match="wants x as sparse_csr"):
        phi.ops.scale(phi.sparse_coo([[0]], VALUES[:1], (2,)))


def test_a_kernel_that_takes_strided_arguments_gets_the_view_itself():
    seen = []
    register(lambda ctx, x: seen.append(x.data) or x.data.copy(), inputs={"x": phi.Arg(strided=True)})
    view = DENSE.T
    assert np.array_equal(phi.ops.scale(view), view) and seen[0] is view


WEIGHTS = np.array([10, 100, 1000], np.float32)


def define_weighted(**rules):
    """Each entry times its own weight, and times its row's number plus one."""

    def backward(ctx, x, w, out_grad):
        scaled = out_grad.data * (row_numbers(x) + 1)
        return scaled * w.data, scaled * x.data

    phi.define_op("weighted", grad="weighted_grad", **rules)(lambda x, w: x)
    phi.define_op("weighted_grad", outputs=("x_grad", "w_grad"))(lambda x, w, out_grad: (x.values, w))
    register(
        lambda ctx, x, w: x.with_values(x.data * w.data * (row_numbers(x) + 1)), op="weighted", layout="sparse_csr"
    )
    register(backward, op="weighted_grad", layout="sparse_csr")


def test_an_argument_with_a_value_for_each_entry_is_sorted_with_the_matrix():
    define_weighted(per_entry={"w": "x"})
    out, pullback = phi.vjp("weighted", coo(), WEIGHTS)
    assert out.data.tolist() == [90, 200, 1000]
    assert [each.data.tolist() for each in pullback(VALUES)] == [[60, 100, 3000], [18, 2, 3]]
    with pytest.raises(phi.InvalidArgumentError, match="w must have a row for each of 3 entries"):
        phi.ops.weighted(coo(), WEIGHTS[:1])


def test_an_argument_that_may_have_a_value_for_each_entry_is_refused():
    define_weighted()
    for weights in (WEIGHTS, WEIGHTS[None]):
        with pytest.raises(phi.InvalidArgumentError, match=r"does not say whether w has .* sort the entries of x"):
            phi.ops.weighted(coo(), weights)
    assert phi.ops.weighted(coo(), WEIGHTS[:1]).data.tolist() == [90, 20, 10]
    assert phi.ops.weighted(csr(), WEIGHTS).data.tolist() == [20, 100, 9000]


def test_a_length_that_happens_to_be_the_count_of_entries_is_left_alone():
    for op in ("sparse_matmul", "sparse_matmul_grad"):
        register(phi.kernels(op, backend="reference")[0].function, op=op, layout="sparse_csr")
    out, pullback = phi.vjp("sparse_matmul", coo(), WEIGHTS)
    assert phi.explain("sparse_matmul", coo(), WEIGHTS).transforms[0].target is phi.Layout.SPARSE_CSR
    assert out.data.tolist() == [2100, 0, 30]
    assert [each.data.tolist() for each in pullback(VALUES)] == [[30, 2000, 200], [9, 2, 4]]


def test_a_dense_output_follows_the_matrix_only_if_its_length_comes_from_the_entries():
    phi.define_op("rows", outputs=("numbers", "counts"))(lambda x: (x.values, phi.Meta(x.shape[:1], "int64")))
    register(lambda ctx, x: (row_numbers(x), np.diff(x.crows.data)), op="rows", layout="sparse_csr")
    assert [each.data.tolist() for each in phi.ops.rows(coo())] == [[2, 0, 0], [2, 0, 1]]


def test_the_gradient_of_an_output_on_other_sites_reaches_the_right_entries():
    def transposed(ctx, x):
        return phi.sparse_coo(np.stack([x.cols.data, row_numbers(x).astype(int)]), x.data, x.shape)

    phi.define_op("transpose", grad="transpose_grad")(lambda x: x)
    phi.define_op("transpose_grad", outputs=("x_grad",))(lambda x, out_grad: x.values)
    register(transposed, op="transpose", layout="sparse_csr")
    register(lambda ctx, x, out_grad: out_grad.data.copy(), op="transpose_grad", layout="sparse_csr")
    out, pullback = phi.vjp("transpose", coo())
    assert np.array_equal(out.to_dense(), DENSE.T)
    assert pullback(out.values)[0].data.tolist() == coo().data.tolist()
