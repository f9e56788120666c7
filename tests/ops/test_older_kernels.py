"""A plugin's kernel that was written before an attribute existed serves only the calls that it gets right."""

import numpy as np
import pytest
from ops.support import column, line

import phikernels as phi

X, EDGES = column([2, 2]), ([0, 1], [0, 0])


@pytest.fixture(autouse=True)
def older_backend(scratch_registry):
    phi.register_backend(phi.Backend("older", place="cpu", priority=99, api_version=1))

    def register(op, function, layout="any"):
        phi.register_kernel(op, backend="older", layout=layout, dtypes=["float32"])(function)

    register("graph_send_recv", lambda ctx, x, src_index, dst_index, *, pool_type, out_size: None)
    register("graph_send_recv_grad", lambda ctx, out_grad, x, out, src_index, dst_index, dst_count, *, pool_type: None)
    register("graph_send_ue_recv", lambda ctx, x, weight, src_index, dst_index, **attrs: None)
    register("sparse_maxpool_grad", lambda ctx, x, rulebook, out, out_grad, **window: None, "sparse_coo")


def is_served(op, *tensors, **attrs):
    return phi.explain(op, *tensors, **attrs).kernel.key.backend == "older"


@pytest.mark.parametrize("ties", ["split", "all"])
def test_a_kernel_without_ties_serves_every_call_but_a_gradient_that_splits(ties):
    saved = X, X, X, *EDGES, None
    assert is_served("graph_send_recv", X, *EDGES, pool_type="MAX", ties=ties)
    assert is_served("graph_send_recv_grad", *saved, pool_type="SUM", ties=ties)
    assert is_served("graph_send_recv_grad", *saved, pool_type="MAX", ties=ties) == (ties == "all")
    pooled = line(2, {0: 2, 1: 2}), None, X, X
    assert is_served("sparse_maxpool_grad", *pooled, kernel_sizes=1, ties=ties) == (ties == "all")


def test_a_kernel_gets_no_weights_of_a_kind_that_it_does_not_name():
    x = np.ones((2, 3, 3), np.float32)
    assert is_served("graph_send_ue_recv", x, x[:, :, :1], *EDGES)
    assert not is_served("graph_send_ue_recv", x, x[:, :1], *EDGES)
    assert not is_served("graph_send_ue_recv", x, x, *EDGES, message_op="ADD")
