"""The gradient of a MAX takes one of several ways, by how common ties look. Each must split it exactly."""

import numpy as np
import pytest

import phikernels as phi
from phikernels_cpu.primitives import scatter, ties
from phikernels_cpu.runtime import threads

NODES, WIDTH = 900, 20


def graph(kind):
    """Node 0 hears from every node twice, which overflows an int8 count several times in each thread."""
    random = np.random.default_rng(0)
    x = random.standard_normal((NODES, WIDTH), np.float32)
    pairs = random.permutation(NODES * (NODES - 1))[:4000]
    src, dst = pairs % NODES, 1 + pairs // NODES
    if kind == "one tie far apart":
        x[[0, -1], 3] = 9
        src, dst = np.append(src, [0, NODES - 1]), np.append(dst, [0, 0])
    elif kind != "none":
        src, dst = np.concatenate([src, np.arange(2 * NODES) // 2]), np.append(dst, np.zeros(2 * NODES, int))
        x[:, 5] = 0
    return np.maximum(x, 0) if kind == "relu" else x, src, dst


@pytest.mark.parametrize("kind", ["none", "one tie far apart", "a constant column", "relu"])
def test_every_way_gives_the_exact_shares_with_the_same_bits(kind, monkeypatch):
    x, src, dst = graph(kind)
    grad = np.random.default_rng(1).uniform(1, 2, x.shape).astype(np.float32)
    with phi.options(backends=["reference"]):
        out, _ = phi.ops.graph_send_recv(x, src, dst, pool_type="MAX")
        expected = phi.ops.graph_send_recv_grad(grad, x, out, src, dst, None, pool_type="MAX", ties="split").data

    def found(count):
        with phi.options(backends=["cpu"], threads=count):
            return phi.ops.graph_send_recv_grad(grad, x, out, src, dst, None, pool_type="MAX", ties="split").data

    unsorted = found(1)
    np.testing.assert_allclose(unsorted, expected, rtol=1e-6)
    monkeypatch.setattr(scatter, "SMALL_CALL", 0)
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 2000)
    for look_common in (False, True):
        monkeypatch.setattr(ties, "_repeats_values", lambda _, answer=look_common: answer)
        for count in (1, 3):
            assert found(count).tobytes() == unsorted.tobytes()
