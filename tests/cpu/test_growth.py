"""Time and memory follow the job, limits come before memory, and long sums keep their precision."""

import gc

import numpy as np
import pytest
from cpu.workload import peak_bytes

import phikernels as phi
from phikernels.core import caches
from phikernels_cpu import loops
from phikernels_cpu.primitives import neighbours, products


@pytest.fixture(autouse=True)
def on_cpu():
    with phi.options(backends=["cpu"], threads=2):
        yield


def full_grid(*extents, value=1.0):
    sites = np.indices((1, *extents), np.int32).reshape(4, -1)
    return phi.sparse_coo(sites, np.full((sites.shape[1], 1), value, np.float32), (1, *extents, 1))


# Fibonacci numbers are the worst steps for a multiplier that comes from the golden ratio.
@pytest.mark.parametrize("step", [1, 46_368, 832_040, 1_134_903_170, 2**32])
def test_evenly_spaced_integers_form_no_long_cluster_in_the_table_of_mode(monkeypatch, step):
    tables, find_modes = [], loops.mode.find_modes
    monkeypatch.setattr(loops.mode, "find_modes", lambda *given: (find_modes(*given), tables.append(given[1].slots)))
    x = np.arange(20_000) * step
    x[-1] = x[7]
    assert [each.numpy().item() for each in phi.ops.mode(x)] == [7 * step, len(x) - 1]
    # A search walks to the end of its cluster of occupied slots.
    assert np.diff(np.flatnonzero(np.r_[0, tables[0], 0] == 0)).max() < 100


def test_distant_taps_are_searched_one_at_a_time(monkeypatch):
    """A search for several taps steps over every site between them, which would take quadratic time here."""
    taps, match = [], loops.windows.match_neighbours
    monkeypatch.setattr(loops.windows, "match_neighbours", lambda *given: taps.append(given[3]) or match(*given))
    kernel = np.ones((1, 1, 5, 1, 1), np.float32)
    out, _ = phi.ops.sparse_conv3d(full_grid(1, 1, 3000), kernel, dilations=(1, 1, 1000), subm=True)
    assert out.data.ravel().tolist() == [3] * 3000
    assert taps == [1]


def test_a_long_window_needs_no_room_for_every_site_under_every_tap():
    def pool():
        return phi.ops.sparse_maxpool(full_grid(1, 1, 20_000), kernel_sizes=(1, 1, 2000))

    assert pool()[0].data.shape == (10, 1)
    assert peak_bytes(pool) < 8e6


def test_softmax_takes_no_memory_for_empty_segments():
    x, ids = np.array([0, 5, 0], np.float32), np.array([9_999_999, 4, 9_999_999])

    def both_ways():
        out, pullback = phi.vjp("segment_softmax", x, ids, num_segments=10**7)
        return out.numpy().tolist(), pullback(np.array([1, 1, 0], np.float32))[0].numpy().tolist()

    assert both_ways() == ([0.5, 1, 0.5], [0.25, 0, -0.25])
    assert peak_bytes(both_ways) < 1e5


@pytest.mark.parametrize("pool_type", ["SUM", "MAX"])
def test_rows_of_no_width_take_no_memory(pool_type):
    def both_ways():
        x = np.zeros((10**7, 0), np.float32)
        (out, counts), pullback = phi.vjp("graph_send_recv", x, [0, 5], [1, 1], pool_type=pool_type, out_size=2)
        return counts.numpy().tolist(), pullback(out)[0].shape

    assert both_ways() == ([0, 2], (10**7, 0))
    assert peak_bytes(both_ways) < 1e5


def test_too_many_pairs_are_refused_before_any_is_stored():
    def refused():
        with pytest.raises(phi.InvalidArgumentError, match=r"3,623,878,656 pairs, past the limit of 2\*\*31 - 1"):
            phi.ops.sparse_maxpool(full_grid(48, 48, 48), kernel_sizes=32, paddings=31, strides=1)

    assert peak_bytes(refused) < 3e7


@pytest.mark.parametrize(
    "window",
    [{"subm": True}, {"subm": True, "dilations": 2}, {"paddings": 2}, {"strides": (1, 2, 3), "dilations": (2, 2, 1)}],
    ids=str,
)
def test_the_limit_on_pairs_is_exact(monkeypatch, window):
    def table():
        return phi.ops.sparse_conv3d(full_grid(6, 7, 12), np.ones((3, 3, 11, 1, 1), np.float32), **window)[1].numpy()

    with phi.options(backends=["reference"]):
        wanted = table()
    monkeypatch.setattr(neighbours, "MAX_PAIRS", wanted.shape[1])
    np.testing.assert_array_equal(table(), wanted)
    monkeypatch.setattr(neighbours, "MAX_PAIRS", wanted.shape[1] - 1)
    with pytest.raises(phi.InvalidArgumentError, match="pairs, past the limit"):
        table()


def test_what_is_kept_on_a_frozen_index_stays_a_multiple_of_its_size():
    random, x = np.random.default_rng(0), np.ones((1000, 1), np.float32)
    dst, *sources = (phi.tensor(index).freeze() for index in random.integers(0, 1000, (100, 5000), np.int32))
    for number, src in enumerate(sources):
        phi.ops.graph_send_recv(x, src, dst)
        phi.ops.graph_send_recv(x, sources[0], dst, out_size=1000 + number)
    phi.ops.graph_send_recv(x, sources[0], dst, out_size=10**6)
    assert caches.bytes_of(dst) < (caches.BUDGET_MULTIPLE + 10) * dst.data.nbytes


def test_a_sorted_index_goes_with_either_of_its_tensors():
    src, dst = (phi.tensor(np.arange(5000)).freeze() for _ in range(2))
    phi.ops.graph_send_recv(np.ones((5000, 1), np.float32), src, dst)
    assert caches.bytes_of(dst) > 2 * dst.data.nbytes
    gc.disable()
    del src
    gc.enable()
    assert caches.bytes_of(dst) == dst.data.nbytes


def test_rulebooks_for_many_windows_do_not_pile_up_on_their_sites():
    x = full_grid(8, 8, 64)
    for padding in range(1, 40):
        phi.ops.sparse_conv3d(x, np.ones((3, 3, 3, 1, 1), np.float32), paddings=(1, 1, padding))
    assert caches.bytes_of(x.indices) < 2 * caches.BUDGET_MULTIPLE * x.indices.data.nbytes


TENTH = np.float32(0.1)


def tenths(*shape):
    return np.full(shape, TENTH)


def assert_sum_of_tenths(found, terms, rtol=2e-5):
    np.testing.assert_allclose(found, terms * float(TENTH), rtol=rtol)


@pytest.mark.parametrize("pool_type", ["SUM", "MAX"])
def test_the_gradient_of_a_node_with_a_million_destinations_keeps_its_precision(pool_type):
    count = 10**6
    edges = np.zeros(count, np.int64), np.arange(count)
    _, pullback = phi.vjp("graph_send_recv", tenths(1, 1), *edges, pool_type=pool_type, out_size=count)
    assert_sum_of_tenths(pullback(tenths(count, 1))[0].numpy(), count)


def test_a_sum_of_many_runs_keeps_its_precision_and_its_infinities():
    count = 2 * 10**7
    x = phi.ragged(tenths(count, 1), lengths=[count])
    assert_sum_of_tenths(phi.ops.sequence_pool(x, pooltype="SUM")[0].numpy(), count)
    large = np.full((5000, 3), [1e35, 0, 0], np.float32)
    large[0, 1:], large[-1, 2] = np.inf, -np.inf
    found = phi.ops.sequence_pool(phi.ragged(large, lengths=[5000]), pooltype="SUM")[0].numpy()
    np.testing.assert_array_equal(found, [[np.inf, np.inf, np.nan]])


def test_the_weight_gradient_of_a_very_wide_edge_keeps_its_precision():
    width = 10**6
    _, pullback = phi.vjp("graph_send_ue_recv", np.ones((1, width), np.float32), tenths(1), [0], [0])
    assert_sum_of_tenths(pullback(tenths(1, width))[1].numpy(), width)


def test_sums_over_many_taps_or_channels_keep_their_precision():
    taps = 2**15
    out, _ = phi.ops.sparse_conv3d(full_grid(32, 32, 32), tenths(32, 32, 32, 1, 1))
    assert_sum_of_tenths(out.data, taps)
    _, pullback = phi.vjp("sparse_maxpool", full_grid(1, 1, 1), kernel_sizes=32, paddings=31, strides=1)
    assert_sum_of_tenths(pullback(tenths(taps, 1))[0].data, taps)
    wide = phi.sparse_coo(np.zeros((4, 1), np.int32), np.ones((1, taps), np.float32), (1, 1, 1, 1, taps))
    assert_sum_of_tenths(phi.ops.sparse_conv3d(wide, tenths(1, 1, 1, taps, 1))[0].data, taps)


def test_a_weight_gradient_takes_more_parts_as_the_sites_grow(monkeypatch):
    """With one part instead of 16, four million sites stand for 64 million."""
    monkeypatch.setattr(products, "PARTS", 1)
    x = full_grid(1, 2000, 2000)
    _, pullback = phi.vjp("sparse_conv3d", x, tenths(1, 1, 1, 1, 2), subm=True)
    assert_sum_of_tenths(pullback(tenths(4 * 10**6, 2))[1].numpy(), 4 * 10**6)
