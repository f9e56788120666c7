"""The values of the scatter functions, against loops over single lines of elements."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt
from phikernels.torch import freeze
from phikernels.torch import reductions as ts

INF, NAN = math.inf, math.nan
# For each function, what it makes of the elements of one segment, and of none.
RULES = {
    "sum": (torch.sum, 0),
    "mean": (torch.mean, 0),
    "mul": (torch.prod, 1),
    "min": (torch.min, 0),
    "max": (torch.max, 0),
    "logsumexp": (lambda values: values.logsumexp(0), 0),
    "std": (lambda values: values.std() if len(values) > 1 else 0, 0),
}
SHAPE, SIZE = (2, 3, 5, 2), 4


@pytest.fixture(autouse=True)
def on_reference(host_only):
    """These functions only arrange the ops' arguments, and the ops' own tests cover the other backends."""
    with phi.options(backends=["reference"]):
        yield


def lines(dim, *tensors):
    return zip(*(each.movedim(dim, -1).flatten(0, -2) for each in tensors), strict=True)


def spread(index, dim, shape=SHAPE):
    before = dim % len(shape) if index.ndim == 1 else 0
    return index.reshape(*[1] * before, *index.shape, *[1] * (len(shape) - before - index.ndim)).expand(shape)


def assert_reduced(name, found, src, ids, dim):
    rule, empty = RULES[name]
    results = found if name in ("min", "max") else (found, found)
    assert all(each.is_contiguous() for each in results)
    for values, line_ids, *line_results in lines(dim, src, ids, *results):
        for segment, (result, position) in enumerate(zip(*line_results, strict=True)):
            members = values[line_ids == segment]
            assert result.item() == pytest.approx(float(rule(members)) if len(members) else empty, rel=1e-5)
            if name in ("min", "max"):
                winners = ((line_ids == segment) & (values == result)).nonzero()
                assert position == (winners[0] if len(members) else len(values))


INDEXES = {
    "one axis": lambda dim: torch.randint(SIZE, (SHAPE[dim],)),
    "every axis": lambda dim: torch.randint(SIZE, SHAPE),
    "the first axes": lambda dim: torch.randint(SIZE, SHAPE[:3]),
    "axes of one": lambda dim: torch.randint(SIZE, (2, 1, 5, 1)),
    "expanded": lambda dim: torch.randint(SIZE, (1, 3, 5, 1)).expand(SHAPE),
    "transposed bytes": lambda dim: torch.randint(SIZE, SHAPE[::-1], dtype=torch.uint8).permute(3, 2, 1, 0),
    "one entry": lambda dim: torch.tensor([2]),
    "a scalar": lambda dim: torch.tensor(1),
}


@pytest.mark.parametrize("kind", INDEXES)
@pytest.mark.parametrize("dim", [0, 2, -1])
def test_an_index_is_broadcast(kind, dim):
    src, index = torch.randn(SHAPE).round(decimals=1), INDEXES[kind](dim)
    ids = spread(index, dim)
    for name in RULES:
        function = getattr(ts, f"scatter_{name}")
        found = function(src, index, dim, dim_size=SIZE)
        assert_reduced(name, found, src, ids, dim)
        assert_close(function(src, freeze(index), dim, dim_size=SIZE), found, rtol=0, atol=0)
    softmaxes = ts.scatter_softmax(src, index, dim), ts.scatter_log_softmax(src, index, dim)
    for values, line_ids, weights, logarithms in lines(dim, src, ids, *softmaxes):
        for members in (line_ids == segment for segment in range(SIZE)):
            assert_close((weights[members], logarithms[members].exp()), (values[members].softmax(0),) * 2)


@pytest.mark.parametrize("batch", [(), (2,), (1,), (2, 3), (2, 1), (1, 3)])
def test_segments_lie_along_the_last_axis_of_the_index(batch):
    src, dim = torch.randn(SHAPE), len(batch)
    indptr = torch.randint(SHAPE[dim] + 1, (*batch, SIZE + 1)).sort().values
    # Slices outside every segment get the id -1 or SIZE.
    ids = (indptr[..., None] <= torch.arange(SHAPE[dim])).sum(-2) - 1
    index = ids.clamp(0, SIZE - 1)
    for name in ("sum", "mean", "min", "max"):
        assert_reduced(name, getattr(ts, f"segment_{name}_csr")(src, indptr), src, spread(ids, dim), dim)
        assert_reduced(
            name, getattr(ts, f"segment_{name}_coo")(src, index, dim_size=SIZE), src, spread(index, dim), dim
        )
    reduced = ts.segment_csr(src, freeze(indptr))
    gathered = reduced.gather(dim, spread(index, dim))
    assert_close(ts.gather_coo(reduced, index), gathered)
    assert_close(ts.gather_csr(reduced, indptr, src.clone()), gathered.where(spread(ids == index, dim), src))


def test_gather_csr_ends_with_the_last_segment_and_starts_with_zeros():
    assert ts.gather_csr(torch.tensor([7, 8, 9]), torch.tensor([1, 3, 3, 4])).tolist() == [0, 7, 7, 9]


def test_out_keeps_a_maximum_that_nothing_beats():
    out = torch.tensor([[5.0, 0], [1, 0], [-9, 0]])[:, 0]
    result, positions = ts.scatter_max(torch.tensor([5.0, 2]), torch.tensor([0, 1]), out=out)
    assert result is out
    assert (out.tolist(), positions.tolist()) == ([5, 2, -9], [2, 1, 2])


def test_out_takes_part_in_products_and_statistics():
    src, index = torch.tensor([1.0, 3]), torch.tensor([0, 0])
    assert ts.scatter_mul(src, index, out=torch.tensor([2.0, 7])).tolist() == [6, 7]
    out = torch.tensor([2.0, -INF, 7])
    assert ts.scatter_logsumexp(src, index, out=out) is out
    assert_close(out, torch.tensor([torch.tensor([1.0, 2, 3]).logsumexp(0), -INF, 7]))
    out = torch.tensor([7.0])
    assert_close((ts.scatter_std(src, index, out=out), out), (torch.tensor([3.0]), torch.tensor([9.0])))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16])
def test_every_dtype_is_kept(dtype):
    src, index = torch.tensor([100, 2, 120, 3]).to(dtype), torch.tensor([0, 2, 0, 2])
    expected = {"mean": [110, 0, 2.5], "min": [100, 0, 2], "max": [120, 0, 3], "sum": [220, 0, 5], "mul": [12000, 1, 6]}
    for reduce, values in expected.items():
        exact = torch.tensor(values) if dtype.is_floating_point else torch.tensor(values).long()
        assert_close(ts.scatter(src, index, reduce=reduce), exact.to(dtype))
    assert_close(ts.gather_coo(src, index), src[index])
    assert ts.scatter_std(src, index).dtype == (dtype if dtype.is_floating_point else torch.float32)


def test_booleans_and_complex_numbers_can_be_summed():
    index = torch.tensor([0, 0, 2])
    assert ts.scatter_sum(torch.tensor([True, True, False]), index).tolist() == [True, False, False]
    src = torch.tensor([1 + 2j, 3j, 4], requires_grad=True)
    assert ts.scatter_mean(src.conj(), index).tolist() == [0.5 - 2.5j, 0, 4]
    assert torch.autograd.grad(ts.scatter_sum(src, index).imag.sum(), src)[0].tolist() == [1j] * 3


def test_half_precision_statistics_do_not_overflow_and_autocast_changes_nothing():
    src, index = torch.tensor([0.0, 600] * 100, dtype=torch.float16), torch.zeros(200, dtype=torch.int64)
    assert ts.scatter_std(src, index, unbiased=False).tolist() == [300]
    with torch.autocast("cpu"):
        for dtype, function in itertools.product((torch.float32, torch.bfloat16), (ts.scatter_sum, ts.scatter_softmax)):
            assert function(src.to(dtype), index).dtype == dtype


def test_values_that_are_not_finite_stay_in_their_segment():
    src, index = torch.tensor([NAN, 2, -INF, -INF, INF, 1, -INF, 3]), torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
    assert_close(ts.scatter_max(src, index)[0], torch.tensor([NAN, -INF, INF, 3]), equal_nan=True)
    assert_close(ts.scatter_logsumexp(src, index), torch.tensor([NAN, 0, INF, 3]), equal_nan=True)
    assert_close(ts.scatter_softmax(src, index), torch.tensor([NAN] * 6 + [0, 1]), equal_nan=True)
    assert ts.scatter_log_softmax(src, index)[[2, 3, 6, 7]].tolist() == [-INF, -INF, -INF, 0]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0, 2), (2, 0, 2)])
@pytest.mark.parametrize("dim", [0, 1])
def test_empty_tensors_go_forward_and_backward(shape, dim):
    src = torch.ones(shape, requires_grad=True)
    for name, index_shape in itertools.product(RULES, (shape, shape[dim : dim + 1])):
        found = getattr(ts, f"scatter_{name}")(src, torch.zeros(index_shape, dtype=torch.int64), dim, dim_size=2)
        out = found[0] if name in ("min", "max") else found
        assert_close(out, torch.full((*shape[:dim], 2, *shape[dim + 1 :]), float(RULES[name][1])))
        assert torch.autograd.grad(out.sum(), src)[0].shape == shape


def test_sizes_may_be_tensors_and_names_may_be_upper_case():
    index = torch.tensor([0, 1])
    assert ts.scatter(torch.ones(2), index, torch.tensor(0), None, index.max() + 2, "MAX").tolist() == [1, 1, 0]


PAIRS = torch.tensor([[0, 1], [2, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        # Row 0 must not reach into the segments of row 1, nor the other way.
        (lambda src: ts.scatter_sum(src, PAIRS.flip(0), dim_size=2), r"scatter_sum: index\[0, 0\] is 2, out of"),
        (lambda src: ts.scatter_max(src, PAIRS - 2 * PAIRS.eq(2) - 1), r"scatter_max: index\[0, 0\] is -1"),
        (lambda src: ts.scatter_sum(src, [0, 2**40]), r"scatter_sum: index\[1\] is 1099511627776"),
        (lambda src: ts.scatter_sum(src, PAIRS * 2**29), "scatter_sum: .* results, and the limit is"),
        (
            lambda src: ts.scatter_sum(src, torch.zeros(3, 2, dtype=torch.int64)),
            "3 entries along axis 0, but src has 2",
        ),
        (lambda src: ts.scatter_sum(src, src), "index must be integers"),
        (lambda src: ts.scatter_sum(src, None), "index must be a torch tensor, got NoneType"),
        (lambda src: ts.scatter_sum(src[0, 0], PAIRS), "src must be a dense tensor with at least one axis"),
        (lambda src: ts.scatter_sum(src.to_sparse(), PAIRS), "src must be a dense tensor"),
        (lambda src: ts.scatter_sum(src, PAIRS, 0.5), "scatter_sum: dim must be an integer"),
        (lambda src: ts.scatter_sum(src, PAIRS, out=src.double()), "out must be like src"),
        (lambda src: ts.scatter_sum(src, PAIRS, 1, 3), "out must be like src.*got int"),
        (lambda src: ts.scatter_sum(src, PAIRS, out=src), r"index\[1, 0\] is 2"),
        (lambda src: ts.scatter_max(src.cfloat(), PAIRS), "can only be summed or averaged"),
        (lambda src: ts.scatter_softmax(src.long(), PAIRS), "scatter_softmax: src must be floating point"),
        (lambda src: ts.segment_coo(src, PAIRS, reduce="mul"), "segment_coo: reduce must be one of"),
        (lambda src: ts.segment_sum_coo(src, PAIRS[0, 0]), "index must have at least one axis"),
        (lambda src: ts.segment_max_csr(src, PAIRS), "segment_max_csr: indptr must not decrease"),
        (lambda src: ts.segment_csr(src, [[0, 2]] * 3), "all axes of indptr but the last must broadcast"),
        (lambda src: ts.gather_coo(src, [0, 2]), r"gather_coo: index\[1\] is 2"),
        (lambda src: ts.gather_coo(src, [0], src), "out must be like src.* the size 1 along dim 0"),
        (lambda src: ts.gather_csr(src, [[0, 1, 2**40]]), "the number of rows in out is .* past the limit"),
        (lambda src: ts.gather_csr(src, [0, 2]), "indptr has 1 segments, but src has 2"),
        (lambda src: ts.gather_csr(src, [0, 1, 3], src), "within the 2 rows of out"),
    ],
)
def test_bad_input_is_a_clear_error_and_changes_nothing(call, message):
    src = torch.ones(2, 2)
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call(src)
    assert src.tolist() == [[1, 1]] * 2


@pytest.mark.parametrize(("reduce", "held", "expected"), [("mean", 0, 100), ("sum", -60000, 40000)])
def test_a_half_result_that_fits_in_out_does_not_overflow_on_the_way(reduce, held, expected):
    src, index = torch.full((1000,), 100.0, dtype=torch.float16), torch.zeros(1000, dtype=torch.int64)
    out = torch.full((1,), held, dtype=torch.float16)
    assert pt.scatter(src, index, out=out, reduce=reduce).item() == expected


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("end", ["min", "max"])
def test_an_integer_mean_is_exact_at_the_limits_of_its_type(dtype, end):
    limit = getattr(torch.iinfo(dtype), end)
    values = [limit, limit, limit + (1 if end == "min" else -1)]
    src, index, total = torch.tensor(values, dtype=dtype), torch.zeros(3, dtype=torch.int64), sum(values)
    assert pt.scatter_mean(src, index).item() == total // 3
    assert pt.segment_mean_coo(src, index).item() == (total // 3 if total >= 0 else -(-total // 3))
    assert pt.scatter_mean(src[1:] * 0, index[1:], out=src[:1].clone()).item() == limit // 2


def test_an_exported_scatter_does_not_take_its_index_to_be_expanded():
    class Scatter(torch.nn.Module):
        def forward(self, x, index):
            return pt.scatter(x, index, 0, dim_size=2)

    x = torch.tensor([[1.0, 2], [3, 4]])
    program = torch.export.export(Scatter(), (x, torch.tensor([[0], [1]]).expand(2, 2))).module()
    assert program(x, torch.tensor([[0, 1], [1, 0]])).tolist() == [[1, 4], [3, 2]]
