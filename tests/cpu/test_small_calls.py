"""A small call on a new index takes one pass. It must give the bits that a sorted index gives."""

import numpy as np
import pytest
from cpu.workload import there_and_back

import phikernels as phi
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments
from phikernels_cpu.runtime import threads


@pytest.fixture(autouse=True)
def on_cpu():
    with phi.options(backends=["cpu"], threads=4):
        yield


def bits(op, *tensors, **attrs):
    def upstream(out):
        return np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)

    return [each.numpy().tobytes() for each in there_and_back(op, *tensors, upstream=upstream, **attrs)]


def frozen(*arrays):
    return [phi.tensor(array).freeze() for array in arrays]


@pytest.mark.parametrize("pool_type", ["SUM", "MEAN", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("edges", [300, 30_000], ids=["short sums", "long sums"])
# A difference in the last bit of a sum seldom outlasts rounding to 16 bits, so it takes many columns to show one.
@pytest.mark.parametrize("width", [5, 1001])
def test_a_new_index_and_a_frozen_one_give_the_same_bits(pool_type, dtype, edges, width):
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((20, 2, width)).astype(dtype), random.standard_normal((edges, 2)).astype(dtype)
    x[3, 0], x[4, 1, 0] = -0.0, np.inf
    ends = random.integers(0, 18, (2, edges))
    for op, values in (("graph_send_recv", [x]), ("graph_send_ue_recv", [x, weight])):
        assert bits(op, *values, *ends, pool_type=pool_type) == bits(op, *values, *frozen(*ends), pool_type=pool_type)


@pytest.mark.parametrize("pool_type", ["SUM", "MEAN", "MAX"])
def test_one_long_sum_among_many_short_ones_gives_the_same_bits(pool_type):
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((500, 32), np.float32), random.standard_normal(6000, np.float32)
    ends = random.integers(0, len(x), (2, 6000)) * random.integers(0, 2, (2, 6000))
    found = bits("graph_send_ue_recv", x, weight, *ends, pool_type=pool_type)
    assert found == bits("graph_send_ue_recv", x, weight, *frozen(*ends), pool_type=pool_type)


@pytest.mark.parametrize("pool_type", ["SUM", "MEAN"])
@pytest.mark.parametrize("width", [3, 8])
def test_narrow_rows_are_added_with_no_sort_and_give_the_same_bits(monkeypatch, pool_type, width):
    random, lengths = np.random.default_rng(0), [0, 1, 1023, 1024, 1025, 2048, 70_000]
    ids = random.permutation(np.repeat(np.arange(len(lengths)), lengths))
    x, attrs = random.random((len(ids), width), np.float32), {"num_segments": len(lengths), "pool_type": pool_type}
    with monkeypatch.context() as patch:
        patch.setattr("phikernels_cpu.segments.FEW_ROWS", 0)
        expected, _, _ = phi.ops.segment_reduce(x, *frozen(ids), **attrs)
    monkeypatch.delattr(segments, "_counting_sort")
    for each in (ids, *frozen(ids)):
        assert phi.ops.segment_reduce(x, each, **attrs)[0].numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("pool_type", ["SUM", "MAX"])
def test_a_batch_of_molecules_sorts_nothing_and_wakes_no_thread(monkeypatch, pool_type):
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((3000, 64), np.float32), random.standard_normal(9000, np.float32)
    src, dst = random.integers(0, len(x), (2, 9000))
    used = []
    for module, name in ((segments, "_counting_sort"), (threads, "_pool")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, call=original: used.append(call) or call(*given))
    bits("graph_send_ue_recv", x, weight, src, dst, pool_type=pool_type)
    bits("segment_softmax", weight, dst, num_segments=len(x))
    assert used == []


@pytest.mark.parametrize("width", range(2, 9))
def test_narrow_rows_are_gathered_without_touching_the_rows_of_another_job(width):
    x, ids = np.arange(5 * width, dtype=np.float32).reshape(5, width), np.arange(12) * 3 % 5
    out = np.full((len(ids), width), -1, np.float32)
    loops.scalars.take_narrow_rows(x, ids, out, width, loops.strips.for_narrow_rows(x.dtype, width), 2, 9)
    assert (out[2:9] == x[ids[2:9]]).all()
    assert (out[:2] == -1).all()
    assert (out[9:] == -1).all()
