import pytest
import torch
from bridge.support import with_gradients
from torch.testing import assert_close

import phikernels as phi
from phikernels.torch import scatter, segment_csr

TORCH_NAMES = {"sum": "sum", "add": "sum", "mean": "mean", "min": "amin", "max": "amax"}


def by_torch(src, index, dim, size, reduce):
    rows = src.movedim(dim, 0)
    spread = index.view(-1, *[1] * (src.ndim - 1)).expand_as(rows)
    out = rows.new_zeros(size, *rows.shape[1:]).scatter_reduce(0, spread, rows, TORCH_NAMES[reduce], include_self=False)
    return out.movedim(0, dim)


@pytest.mark.parametrize("reduce", TORCH_NAMES)
@pytest.mark.parametrize(("dim", "dim_size"), [(0, None), (1, 9), (-1, None)])
def test_scatter_matches_torch(reduce, dim, dim_size):
    src, index = torch.randn(6, 6, 6, requires_grad=True), torch.tensor([4, 0, 4, 1, 0, 4])
    out = scatter(src, index, dim, dim_size=dim_size, reduce=reduce)
    assert out.is_contiguous()
    assert_close(with_gradients(out, src), with_gradients(by_torch(src, index, dim, dim_size or 5, reduce), src))


@pytest.mark.parametrize("reduce", TORCH_NAMES)
@pytest.mark.parametrize("indptr", [[0, 2, 2, 9], [3, 3, 5, 8], [4], [9, 9]])
def test_segment_csr_matches_torch_and_ignores_other_rows(reduce, indptr):
    src, pointers = torch.randn(9, 2, 3, requires_grad=True), torch.tensor(indptr)
    expected = by_torch(
        src[indptr[0] : indptr[-1]], torch.repeat_interleave(pointers.diff()), 0, len(indptr) - 1, reduce
    )
    assert_close(with_gradients(segment_csr(src, pointers, reduce=reduce), src), with_gradients(expected, src))


@pytest.mark.parametrize(
    ("reduce", "expected"), [("sum", [7, -5, 13]), ("mean", [3.5, -5, 13]), ("min", [1, -5, 3]), ("max", [4, -5, 10])]
)
def test_what_out_holds_takes_part_in_a_scatter(reduce, expected):
    out = torch.tensor([2.0, -5, 10])
    assert scatter(torch.tensor([1.0, 4, 3]), torch.tensor([0, 0, 2]), out=out, reduce=reduce) is out
    assert out.tolist() == expected


@pytest.mark.parametrize("reduce", ["sum", "min"])
def test_a_scatter_into_out_has_a_gradient(reduce):
    src, index = torch.randn(5, requires_grad=True), torch.tensor([0, 0, 2, 1, 2])
    expected = torch.ones(4).scatter_reduce(0, index, src, TORCH_NAMES[reduce])
    found = scatter(src, index, out=torch.ones(4), reduce=reduce)
    assert_close(with_gradients(found, src), with_gradients(expected, src))


def test_segment_csr_overwrites_out():
    out = torch.full((2,), 9.0)
    assert segment_csr(torch.tensor([1.0, 2]), torch.tensor([0, 2, 2]), out) is out
    assert out.tolist() == [3, 0]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_an_integer_mean_floors_in_scatter_and_truncates_in_segment_csr(dtype):
    src = torch.tensor([-3, -4, 5], dtype=dtype)
    assert_close(scatter(src, torch.tensor([0, 0, 2]), reduce="mean"), torch.tensor([-4, 0, 5], dtype=dtype))
    assert_close(segment_csr(src, torch.tensor([0, 2, 2, 3]), reduce="mean"), torch.tensor([-3, 0, 5], dtype=dtype))


def test_the_first_of_tied_maxima_gets_the_gradient():
    src = torch.tensor([2.0, 2, 1], requires_grad=True)
    assert with_gradients(scatter(src, torch.tensor([0, 0, 0]), reduce="max"), src)[1].tolist() == [1, 0, 0]
    assert with_gradients(segment_csr(src, torch.tensor([0, 3]), reduce="max"), src)[1].tolist() == [1, 0, 0]
    bias = torch.zeros((), requires_grad=True)
    assert with_gradients(scatter(torch.ones(20) + bias, torch.zeros(20).long(), reduce="max"), bias)[1] == 1


def test_nothing_to_scatter_gives_zeros():
    src, index = torch.ones(0, 3), torch.zeros(0, dtype=torch.int64)
    assert scatter(src, index, 0).shape == (0, 3)
    assert scatter(src, index, 0, dim_size=2, reduce="max").tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda src: scatter(src, [0, 1, 2], reduce="div"), "reduce must be one of"),
        (lambda src: scatter(src, [[0, 1, 2]]), "index must be integers with no more axes than src"),
        (lambda src: scatter(src, [0, 1]), "index has 2 entries"),
        (lambda src: scatter(src, [0, 1, 2], dim=1), "dim 1 is out of range"),
        (lambda src: scatter(src, [0, 1, 2], dim_size=2), r"scatter: index\[2\] is 2"),
        (lambda src: scatter(src, [0, -1, 2]), r"scatter: index\[1\] is -1"),
        (lambda src: scatter(src, [0, 1, 2], dim_size=-1), "scatter: dim_size must be at least 0"),
        (lambda src: scatter(src, [0, 1, 2], out=torch.ones(3, 1)), "out must be like src"),
        (lambda src: segment_csr(src, [0, 2, 1]), "indptr must not decrease"),
        (lambda src: segment_csr(src, [0, 4]), "within the 3 rows"),
        (lambda src: segment_csr(src, [0, 3], out=torch.ones(2)), "out must be"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call(torch.ones(3))
