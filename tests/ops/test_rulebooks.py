import pickle

import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of, seeded_calls
from ops.support import K3, along_w, assert_agree, column, line, on_reference, voxels

import phikernels as phi
from phikernels.ops import sparse_conv3d, sparse_conv3d_grad, sparse_maxpool

pytestmark = pytest.mark.usefixtures("backend")

GRADIENT_OPS = ["sparse_conv3d_grad", "sparse_maxpool_grad"]


def forward_rulebook(call):
    tensors = [call.tensors[name] for name in ("x", "kernel") if name in call.tensors]
    return phi.dispatch(call.op.removesuffix("_grad"), *tensors, **call.attrs)[1]


@given(calls_of("sparse_maxpool", ["float32"], ["coarse"]))
def test_the_table_lists_every_pair_by_tap_and_then_input_row(call):
    out, rulebook = call.run()
    sizes, paddings, dilations, strides = (
        np.array(call.attrs[name]) for name in ("kernel_sizes", "paddings", "dilations", "strides")
    )
    in_rows = {tuple(site): row for row, site in enumerate(call.tensors["x"].indices.numpy().T)}
    pairs = [
        [number, in_rows[read], out_row]
        for number, tap in enumerate(np.ndindex(*sizes))
        for out_row, (batch, *site) in enumerate(out.indices.numpy().T)
        if (read := (batch, *(site * strides - paddings + tap * dilations))) in in_rows
    ]
    assert (rulebook.dtype, rulebook.shape) == (np.int32, (3, len(pairs)))
    assert rulebook.numpy().T.tolist() == sorted(pairs)


def test_a_subm_table_numbers_rows_in_the_callers_order():
    _, rulebook = sparse_conv3d(line(3, {2: 3, 0: 1, 1: 2}), K3, subm=True)
    assert rulebook.numpy().tolist() == [[0, 0, 1, 1, 1, 2, 2], [1, 2, 0, 1, 2, 0, 2], [2, 0, 0, 1, 2, 2, 1]]


FORMS = {
    "as returned": lambda rulebook: rulebook,
    "none": lambda rulebook: None,
    "pickled": lambda rulebook: pickle.loads(pickle.dumps(rulebook)),
    "plain": lambda rulebook: rulebook.numpy().copy(),
    "plain int64": lambda rulebook: rulebook.numpy().astype(np.int64),
    "plain uint16 in reverse": lambda rulebook: rulebook.numpy().astype(np.uint16)[:, ::-1],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("op", GRADIENT_OPS)
def test_every_form_of_rulebook_gives_the_same_gradient_across_backends(op, form):
    for call in seeded_calls(op, 4):
        theirs, ours = call.tensors["rulebook"], forward_rulebook(call)
        with on_reference():
            expected = call.run()
            assert_agree(call.with_argument("rulebook", FORMS[form](ours)).run(), expected)
        assert_agree(call.with_argument("rulebook", FORMS[form](theirs)).run(), expected)


def test_a_plain_table_is_followed_even_where_it_is_not_the_geometrys():
    x_grad, kernel_grad = sparse_conv3d_grad(line(3, {0: 1, 2: 5}), K3, [[2], [1], [0]], column([2, 3]), subm=True)
    assert (x_grad.numpy().tolist(), kernel_grad.numpy().ravel().tolist()) == ([[0], [200]], [0, 0, 10])


def test_layers_with_one_geometry_share_the_output_sites():
    x = line(9, {0: 1, 4: 2})
    first, _ = sparse_conv3d(x, K3, strides=2)
    second, _ = sparse_conv3d(phi.ops.relu(x.with_values(column([3, 4]))), K3 * 2, strides=2)
    pooled, _ = sparse_maxpool(x, kernel_sizes=(1, 1, 3), strides=2)
    assert first.indices is second.indices is pooled.indices
    assert sparse_conv3d(x, K3, subm=True)[0].indices is x.indices


def test_the_cache_tells_geometries_and_grids_apart():
    x = line(5, {0: 1, 1: 2, 2: 4})
    longer = phi.sparse_coo(x.indices, x.values, (1, 1, 1, 4, 1))
    for _ in range(2):
        assert sparse_conv3d(x, K3, subm=True)[0].data.ravel().tolist() == [210, 421, 42]
        assert sparse_conv3d(x, K3, subm=True, dilations=2)[0].data.ravel().tolist() == [410, 20, 41]
        assert sparse_conv3d(x, K3.reshape(3, 1, 1, 1, 1), subm=True)[0].data.ravel().tolist() == [10, 20, 40]
        assert sparse_conv3d(x, K3)[0].data.ravel().tolist() == [421, 42, 4]
        assert sparse_conv3d(longer, K3)[0].data.ravel().tolist() == [421, 42]


@pytest.mark.parametrize(
    ("sites", "sizes", "attrs", "cause"),
    [
        ([(0, 0, 0), (0, 1, 1)], (3, 1, 3), {}, "kernel_sizes"),
        ([(0, 0, 0), (0, 1, 1)], (1, 3, 3), {"dilations": 2}, "paddings|dilations"),
        ([(0, 0, 0), (0, 2, 2)], (1, 3, 3), {}, "other sites"),
        ([(0, 1, 1), (0, 0, 0)], (1, 3, 3), {}, "other sites"),
    ],
)
def test_a_rulebook_for_another_geometry_or_other_sites_is_refused(sites, sizes, attrs, cause):
    built_on = voxels((3, 3, 3), {(0, 0, 0): 1, (0, 1, 1): 1})
    _, rulebook = sparse_conv3d(built_on, np.ones((1, 3, 3, 1, 1), np.float32), subm=True)
    x, kernel = voxels((3, 3, 3), dict.fromkeys(sites, 1)), np.ones((*sizes, 1, 1), np.float32)
    with pytest.raises(phi.InvalidArgumentError, match=f"rulebook was built for ({cause})"):
        sparse_conv3d_grad(x, kernel, rulebook, column([1, 1]), subm=True, **attrs)


def test_a_rulebook_serves_an_equal_copy_of_its_sites():
    _, rulebook = sparse_conv3d(line(3, {0: 1, 1: 2}), K3, subm=True)
    x_grad, _ = sparse_conv3d_grad(line(3, {0: 1, 1: 2}), K3, rulebook, column([1, 0]), subm=True)
    assert x_grad.numpy().tolist() == [[10], [100]]


@pytest.mark.parametrize(
    ("table", "error", "cause"),
    [
        ([[3], [0], [0]], phi.OutOfRangeError, "tap 3"),
        ([[0], [2], [0]], phi.OutOfRangeError, "input row 2"),
        ([[0], [0], [-1]], phi.OutOfRangeError, "output row -1"),
        ([[0], [2**32], [0]], phi.OutOfRangeError, "4294967296"),
        ([[1, 1], [0, 0], [0, 1]], phi.InvalidArgumentError, "input row 0 occurs twice under tap 1"),
        ([[0], [0]], phi.InvalidArgumentError, r"\[3, n\]"),
        ([[0.0], [0.0], [0.0]], phi.InvalidArgumentError, "integers"),
    ],
)
def test_a_plain_table_is_checked(table, error, cause):
    with pytest.raises(error, match=f"rulebook.*{cause}"):
        sparse_conv3d_grad(line(3, {0: 1, 1: 2}), K3, table, column([1, 1]), subm=True)


@pytest.mark.parametrize("saved", [True, False])
def test_out_grad_must_have_a_row_for_each_output_site(saved):
    x, attrs = line(5, {2: 1}), {"paddings": along_w(1, 0)}
    rulebook = sparse_conv3d(x, K3, **attrs)[1] if saved else None
    with pytest.raises(phi.InvalidArgumentError, match="out_grad must have one row for each of the 3 output sites"):
        sparse_conv3d_grad(x, K3, rulebook, column([1, 1]), **attrs)


def test_the_table_cannot_be_written():
    with pytest.raises(ValueError, match="read-only"):
        sparse_conv3d(line(3, {0: 1}), K3, subm=True)[1].numpy()[0, 0] = 9


def test_any_other_argument_takes_a_rulebook_as_its_table():
    _, rulebook = sparse_conv3d(line(3, {0: 1, 1: 2}), K3, subm=True)
    values, indices = phi.ops.mode(rulebook)
    assert values.numpy().tolist() == [1, 0, 0]
    assert phi.ops.mode_grad(rulebook, indices, values).shape == (3, 4)
