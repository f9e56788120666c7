"""Sorted indexes and rulebooks are built once, are never stale, and do not pile up."""

import contextlib
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from bridge.support import RecordOps, attention, graph, sparse_tensor, strided_network, voxels, with_gradients
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn
from phikernels.core.caches import bytes_of
from phikernels.torch.memory import index_cache, indexes


@pytest.fixture(autouse=True)
def every_index_is_cached(monkeypatch):
    """The tests' indexes are small, and would pass the cache by."""
    monkeypatch.setattr(indexes, "SMALL_INDEX", 0)


@pytest.fixture
def rulebooks_built(monkeypatch):
    """The geometry of each rulebook that the backend in use has to build."""
    built, cached = [], phi.Tensor.cached

    def counting(self, key, build, **how):
        def noted():
            built.extend(part for part in (key if type(key) is tuple else ()) if isinstance(part, phi.Geometry))
            return build()

        return cached(self, key, noted, **how)

    monkeypatch.setattr(phi.Tensor, "cached", counting)
    return built


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rulebook_is_built_once_for_its_sites_and_geometry(rulebooks_built, compiled):
    model, (features, indices) = strided_network(), voxels()

    def step(features, indices):
        return model(sparse_tensor(features, indices)).features.sum()

    step = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    step(features, indices).backward()
    assert len(rulebooks_built) == len(set(rulebooks_built)) == 4
    step(features, indices.clone()).backward()
    assert len(rulebooks_built) == 4


def test_sites_that_were_handed_out_lead_back_to_their_rulebooks(rulebooks_built):
    (features, indices), kernel = voxels(), torch.randn(3, 3, 3, 3, 3)
    x = pt.Sparse(indices.T, features.requires_grad_(), (2, 7, 8, 9, 3))
    coarse, _ = pt.sparse_conv3d(x, kernel, strides=2)
    for _ in range(3):
        coarse, _ = pt.sparse_conv3d(coarse, kernel, subm=True)
    pt.sparse_conv3d_inverse(coarse, kernel, x, strides=2).values.sum().backward()
    assert len(rulebooks_built) == 2


def test_the_rulebooks_table_is_built_only_on_request():
    features, indices = voxels()
    x = pt.Sparse(indices.T, features.requires_grad_(), (2, 7, 8, 9, 3))
    out, rulebook = pt.sparse_maxpool(x, kernel_sizes=1)
    out.values.sum().backward()
    assert rulebook._data is None
    assert torch.from_dlpack(rulebook).shape == (3, 60)


EDITS = {
    "in place": lambda index, new: index.copy_(new),
    "through data": lambda index, new: index.data.copy_(new),
    "through another library": lambda index, new: phi.tensor(index).data.__setitem__(..., phi.tensor(new).data),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_edges_meet_no_stale_sorted_index(edit):
    x, edges = graph()
    for function in (attention, torch.compile(attention, backend="eager", fullgraph=True)):
        function(x, edges)
        EDITS[edit](edges, graph()[1])
        found = with_gradients(function(x, edges), x)
        pt.clear_cache()
        assert_close(found, with_gradients(attention(x, edges.clone()), x))


@pytest.mark.parametrize("edit", EDITS)
def test_edited_sites_meet_no_stale_rulebook(edit):
    layer = sparse_nn.SubMConv3d(3, 3, 3)
    given = sparse_tensor(*voxels())
    for x in (given, layer(given)):
        sibling, new = x.replace_feature(x.features), voxels()[1]
        layer(x)
        EDITS[edit](x.indices, new)
        assert torch.equal(layer(sibling).features, layer(sparse_tensor(x.features, new)).features)


def test_the_backward_uses_the_edges_that_the_forward_saw():
    x, edges = graph()
    expected, (out, _) = with_gradients(pt.graph_send_recv(x, *edges)[0], x), pt.graph_send_recv(x, *edges)
    edges.zero_()
    assert_close(with_gradients(out, x), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_editing_what_was_returned_changes_no_later_result(backend, frozen):
    (features, indices), (nodes, edges) = voxels(), graph()
    keep = pt.freeze if frozen else torch.clone
    x, src, dst = pt.Sparse(keep(indices.T), features, (2, 7, 8, 9, 3)), keep(edges[0]), keep(edges[1])

    def results():
        sites = pt.sparse_maxpool(x, kernel_sizes=2)[0].indices
        return [sites.thaw() if frozen else sites, pt.graph_send_recv(nodes, src, dst)[1]]

    expected = [result.clone() for result in results()]
    for result in results():
        result.zero_()
    assert_close(results(), expected)


def test_frozen_indexes_are_never_compared(monkeypatch):
    (x, edges), (features, indices), model = graph(), voxels(), strided_network()
    src, dst, sites, pointers = map(pt.freeze, (*edges, indices, torch.tensor([1, 4, 6])))

    def results(src, dst, sites, pointers):
        outputs = pt.graph_send_recv(x, src, dst)[0], pt.scatter(x[edges[0]], dst, 0), pt.segment_csr(x, pointers)
        sparse = model(sparse_tensor(features, sites)).features
        return [with_gradients(out, x) for out in outputs], with_gradients(sparse, model[0].weight)

    expected = results(*edges, indices, torch.tensor([1, 4, 6]))
    monkeypatch.delattr(index_cache, "candidates")
    assert_close(results(src, dst, sites, pointers), expected)


def test_a_frozen_index_is_a_copy_that_can_be_pickled():
    index = torch.tensor([2, 0, 1])
    frozen = pt.freeze(index)
    index.zero_()
    frozen.thaw().zero_()
    assert pickle.loads(pickle.dumps(frozen)).thaw().tolist() == [2, 0, 1]


def test_indexes_frozen_in_inference_mode_serve_training():
    x, edges = graph()
    with torch.inference_mode():
        frozen = [pt.freeze(index) for index in edges]
        expected, _ = pt.graph_send_recv(x, *frozen)
    compiled = torch.compile(lambda x: pt.graph_send_recv(x, *frozen)[0], backend="eager", fullgraph=True)
    assert_close(with_gradients(compiled(x), x)[0], expected)


def test_threads_share_the_cache():
    graphs = [graph() for _ in range(index_cache.MAX_ENTRIES)]

    def step(case):
        return with_gradients(attention(*case), case[0])

    expected = [step(case) for case in graphs]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(step, graphs * 2)), expected * 2, rtol=0, atol=0)


def live_tensors():
    return sum(type(each) in (phi.Tensor, phi.Rulebook, torch.Tensor) for each in gc.get_objects())


def test_memory_is_flat_when_every_step_has_new_indexes():
    model = strided_network()

    def after(steps):
        for _ in range(steps):
            x, edges = graph()
            loss = attention(x, edges).sum() + pt.scatter(x[edges[0]], edges[1], 0).sum()
            (loss + model(sparse_tensor(*voxels())).dense().sum()).backward()
        return live_tensors()

    # Rulebooks are large, so they must go at once and not wait for the cycle collector.
    gc.collect()
    gc.disable()
    try:
        assert after(20) == after(100)
    finally:
        gc.enable()


def test_the_cache_is_bounded_while_its_tensors_live():
    x, kept = torch.ones(500), [torch.tensor([node]) for node in range(3 * index_cache.MAX_ENTRIES)]
    for index in kept:
        pt.graph_send_recv(x, index, index)
    assert len(index_cache.entries) == index_cache.MAX_ENTRIES
    kept.clear()
    pt.graph_send_recv(x, [499], [499])
    assert len(index_cache.entries) <= index_cache.MAX_ORPHANS + 2


def bytes_held():
    return bytes_of([entry.index._frozen for entry in index_cache.entries.values()])


def test_scans_that_the_caller_keeps_hold_fewer_bytes_in_the_cache_than_their_own(monkeypatch):
    monkeypatch.setattr(index_cache, "LEAST_BUDGET", 2**16)
    layers = sparse_nn.SubMConv3d(3, 3, 3), sparse_nn.SparseConv3d(3, 3, 3, 2), sparse_nn.SubMConv3d(3, 3, 3)
    model, scans, most = sparse_nn.SparseSequential(*layers), [voxels(500) for _ in range(70)], 0
    with torch.no_grad():
        for scan in scans:
            model(sparse_tensor(*scan))
            most = max(most, bytes_held())
    assert 0 < most < sum(tensor.nbytes for scan in scans for tensor in scan)


def test_entries_that_grow_after_their_first_use_are_still_bounded(monkeypatch):
    monkeypatch.setattr(index_cache, "LEAST_BUDGET", 2**16)
    kept, size = [torch.tensor([number]) for number in range(50)], 2**15
    for index in kept:
        indexes.look_up(index)
    for index in kept:
        indexes.look_up(index)._frozen.cached("grown", lambda: np.zeros(size, np.uint8))
        assert bytes_held() <= (index_cache.BUDGET_MULTIPLE + index_cache.MAX_UNMEASURED + 1) * (size + 16)


def test_a_step_that_is_larger_than_the_least_budget_keeps_its_rulebooks(rulebooks_built, monkeypatch):
    monkeypatch.setattr(index_cache, "LEAST_BUDGET", 0)
    test_a_rulebook_is_built_once_for_its_sites_and_geometry(rulebooks_built, compiled=False)


@pytest.fixture
def bytes_compared(monkeypatch):
    sizes, equal = [], np.array_equal
    monkeypatch.setattr(np, "array_equal", lambda kept, other: sizes.append(other.nbytes) or equal(kept, other))
    return sizes


def test_a_miss_compares_nothing_with_other_graphs_of_its_size(host_only, bytes_compared):
    graphs = [graph(100, 1000) for _ in range(70)]
    for x, edges in graphs:
        pt.graph_send_recv(x, *edges)
    assert sum(bytes_compared) == 0


def test_a_full_cache_drops_the_least_recently_used_indexes():
    old, new = ([torch.randint(100, (1000,)) for _ in range(count)] for count in (index_cache.MAX_ENTRIES, 20))
    found = [indexes.look_up(index) for index in old + new]
    assert [indexes.look_up(index) for index in (old + new)[20:]] == found[20:]
    assert indexes.look_up(old[0]) is not found[0]


def test_each_row_of_a_table_is_first_compared_with_what_it_held_before():
    """A device's indexes cannot be sampled, so all of one shape have one fingerprint."""
    rows = list(torch.arange(200).view(20, 10))
    frozen = [pt.freeze(row) for row in rows]
    for index, row in zip(frozen, rows, strict=True):
        index_cache.note(index, row, "alike")
    assert [index_cache.candidates(row, "alike")[0] for row in rows] == [[index] for index in frozen]


def test_indexes_that_differ_in_one_place_cost_two_comparisons_at_most(host_only, bytes_compared):
    versions = torch.zeros(70, 1000, dtype=torch.int64)
    versions[:, 1] = torch.arange(70)
    for version in [*versions, *versions]:
        bytes_compared.clear()
        assert torch.equal(indexes.look_up(version).thaw(), version)
        assert sum(bytes_compared) <= 2 * version.nbytes


def test_what_the_bridge_derives_from_an_index_is_bounded():
    index, shifted = pt.freeze(torch.arange(10_000)), indexes.per_index(lambda each, by: pt.freeze(each + by))
    for size in range(200):
        assert shifted(index, size).thaw()[0] == size
    assert bytes_of(index._frozen) < 40 * 80_000


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, RecordOps])
def test_a_pullback_and_a_recorded_call_use_the_index_that_the_forward_saw(host_only, watcher):
    index, x = torch.tensor([0, 1, 0, 1]), torch.ones(4, requires_grad=True)
    with watcher():
        _, pullback = torch.func.vjp(lambda x: pt.scatter(x, index, dim_size=2), torch.ones(4))
        out = pt.scatter(x, index, dim_size=2)
    index.numpy()[1] = 0
    upstream = torch.tensor([1.0, 2])
    assert pullback(upstream)[0].tolist() == torch.autograd.grad(out, x, upstream)[0].tolist() == [1, 2, 1, 2]


def test_a_backward_pass_frees_the_indexes_unless_it_retains_the_graph():
    x, edges = graph()
    frozen = [pt.freeze(index) for index in edges]
    loss, alive = pt.graph_send_recv(x, *frozen)[0].sum(), weakref.ref(frozen[0]._frozen)
    del frozen
    loss.backward(retain_graph=True)
    assert alive() is not None
    loss.backward()
    assert alive() is None
    with pytest.raises(RuntimeError, match=r"a second time.*retain_graph=True"):
        loss.backward()
