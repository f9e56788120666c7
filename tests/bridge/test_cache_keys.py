"""No cache leaves out an argument: after any one argument changes, a call gives what it gives with empty caches."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import phikernels as phi
import phikernels.torch as pt
from phikernels.core.caches import CACHES
from phikernels.torch.memory import indexes

pytestmark = pytest.mark.usefixtures("host_only")

COMMON = {"dtype": [torch.float32, torch.float64], "needs": [(True, True), (True, False), (False, True)]}
SITES = [
    [[0, 0, 0, 1], [0, 1, 1, 2], [0, 1, 2, 3], [0, 1, 1, 2]],
    [[0, 0, 0, 1], [0, 1, 3, 2], [0, 1, 2, 3], [0, 1, 1, 2]],
]


def scatter(values, index, *, ids, shape, dim, size, reduce):
    return pt.scatter(values(*shape), index(ids), dim, dim_size=size, reduce=reduce)


def pointers(values, index, *, indptr, shape, by):
    return by(values(*shape), index(indptr))


def messages(values, index, *, src, dst, rows, heads, **attrs):
    return pt.graph_send_ue_recv(values(rows, 2), values(3, *heads), index(src), index(dst), **attrs)


def convolution(values, index, *, sites, grid, size, **attrs):
    x = pt.Sparse(index(sites), values(4, 2), (2, *grid, 2))
    out, _ = pt.sparse_conv3d(x, values(*size, 2, 2), **attrs)
    return out.values, indexes.unwrap(out.indices), out.shape


CHOICES = {
    scatter: {
        "ids": [[0, 1], [1, 1], [[0, 1], [2, 0]], [[0], [2]]],
        "shape": [(2, 2), (2, 2, 3), (2, 2, 2)],
        "dim": [0, 1],
        "size": [None, 2, 3, 4],
        "reduce": ["sum", "mean", "max", "min"],
    },
    pointers: {
        "indptr": [[0, 1, 3], [1, 2, 2], [[0, 1, 3]], [[0, 1, 3], [1, 1, 2], [0, 0, 4]]],
        "shape": [(3, 3), (3, 4), (4, 3), (2, 3), (3, 2)],
        "by": [pt.segment_sum_csr, pt.segment_max_csr, pt.gather_csr],
    },
    messages: {
        "src": [[0, 1, 2], [2, 2, 0]],
        "dst": [[0, 0, 1], [2, 1, 1]],
        "rows": [2, 3, 4],
        "heads": [(), (2,)],
        "pool_type": ["SUM", "MEAN", "MAX"],
        "out_size": [None, 2, 5],
    },
    convolution: {
        "sites": SITES,
        "grid": [(4, 4, 4), (4, 5, 4), (3, 4, 4)],
        "size": [(3, 3, 3), (1, 3, 3)],
        "strides": [1, 2, (1, 2, 1)],
        "paddings": [0, 1],
        "dilations": [1, (1, 1, 2)],
        "subm": [False, True],
    },
}


def outcome(function, index, *, dtype, needs, **arguments):
    """Return the outputs and gradients, or the error."""
    leaves = []

    def values(*shape):
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(len(leaves)))
        leaves.append(drawn.to(dtype).requires_grad_(needs[len(leaves)]))
        return leaves[-1]

    try:
        outputs = pytree.tree_leaves(function(values, index, **arguments))
    except phi.InvalidArgumentError as error:
        return str(error)
    if outputs[0].requires_grad:
        outputs[0].sin().sum().backward()
    return outputs, [leaf.grad for leaf in leaves]


def forget_everything():
    pt.clear_cache()
    for name, cached in CACHES.items():
        # The functions of ops and namespaces are compared by identity elsewhere.
        if not name.startswith("phikernels.torch.functions."):
            cached.cache_clear()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("function", CHOICES)
@settings(max_examples=8)
@given(st.data())
def test_a_cached_call_equals_a_fresh_call_after_one_argument_changes(function, frozen, data):
    choices, kept = COMMON | CHOICES[function], {}
    first = {name: data.draw(st.sampled_from(values), label=name) for name, values in choices.items()}

    def index(values):
        return kept.setdefault(repr(values), pt.freeze(torch.tensor(values)) if frozen else torch.tensor(values))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexes, "SMALL_INDEX", 0)
        for changed in (first | {name: value} for name, values in choices.items() for value in values):
            outcome(function, index, **first)
            cached = outcome(function, index, **changed)
            forget_everything()
            kept.clear()
            fresh = outcome(function, index, **changed)
            if isinstance(cached, str) or isinstance(fresh, str):
                assert cached == fresh
            else:
                assert_close(cached, fresh, rtol=0, atol=0)
            forget_everything()
            kept.clear()
