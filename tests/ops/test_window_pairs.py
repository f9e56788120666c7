import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from ops.calls import calls_of

import phikernels as phi
from phikernels.opdefs import windows
from phikernels.ops import table_conv, window_pairs

pytestmark = pytest.mark.usefixtures("backend")


def sparse(sites, grid, *, check=True):
    columns = np.array(sites, np.int32).reshape(-1, len(grid)).T
    return phi.sparse_coo(columns, np.ones((columns.shape[1], 1), np.float32), (*grid, 1), check=check)


@given(calls_of("window_pairs", ["float32"], ["coarse"]))
def test_the_sites_and_the_pairs_are_those_of_the_definition(call):
    out, table = call.run()
    inputs, attrs = [tuple(site) for site in call.tensors["x"].indices.numpy().T.tolist()], call.attrs
    sizes, dilations = np.array(attrs["kernel_sizes"]), np.array(attrs["dilations"])
    paddings, strides = np.array(attrs.get("paddings", sizes // 2 * dilations)), np.array(attrs.get("strides", 1))
    found = []
    for number, tap in enumerate(np.ndindex(*sizes)):
        offset = tap * dilations - paddings
        for row, (batch, *site) in enumerate(inputs):
            cell = site * strides + offset if "transposed_shape" in attrs else (site - offset) / strides
            if all(each in range(extent) for each, extent in zip(cell, out.shape[1:-1], strict=True)):
                found.append((number, row, (batch, *map(int, cell))))
    outputs = inputs if attrs.get("subm") else sorted({site for *_, site in found})
    rows = {site: row for row, site in enumerate(outputs)}
    assert list(map(tuple, out.indices.numpy().T.tolist())) == outputs
    assert table.numpy().T.tolist() == [[tap, row, rows[site]] for tap, row, site in found if site in rows]


def test_transposed_windows_spread_each_site_and_stop_at_the_edge():
    out, table = window_pairs(sparse([[0, 2], [0, 1]], (1, 3)), kernel_sizes=3, strides=2, transposed_shape=6)
    assert (out.shape, out.indices.numpy()[1].tolist()) == ((1, 6, 0), [2, 3, 4, 5])
    assert table.numpy().tolist() == [[0, 0, 1, 1, 2], [0, 1, 0, 1, 1], [2, 0, 3, 1, 2]]


def test_a_neighbour_is_not_sought_on_the_next_line_or_in_the_next_sample():
    x = sparse([[0, 0, 0, 0, 1], [0, 0, 0, 1, 0], [0, 1, 1, 1, 1], [1, 0, 0, 0, 0]], (2, 2, 2, 2, 2))
    out, table = window_pairs(x, kernel_sizes=(3, 1, 1, 3), subm=True)
    assert table.numpy().tolist() == [[4] * 4, [0, 1, 2, 3], [0, 1, 2, 3]]
    assert out.indices.numpy().tolist() == x.indices.numpy().tolist()


def test_table_conv_takes_the_table_unchecked_only_for_its_own_sizes(monkeypatch, backend):
    place = "gpu" if backend == "cuda" else "cpu"
    _, table = window_pairs(sparse([[0, 1], [0, 0]], (1, 2)).to(place), kernel_sizes=3, subm=True)
    x, kernel = np.float32([[2], [1]]), np.float32([1, 10, 100]).reshape(1, 1, 3, 1, 1)
    with pytest.raises(phi.OutOfRangeError, match="output row 1"):
        table_conv(x, kernel, table, out_size=1)
    monkeypatch.delattr(windows, "kind_of")
    assert table_conv(x, kernel, table, out_size=2).numpy().tolist() == [[21], [210]]


@pytest.mark.parametrize(
    ("grid", "attrs", "message"),
    [
        ((4,), {}, "1 to 4 spatial axes"),
        ((1, 4, 4, 4, 4, 4), {}, "1 to 4 spatial axes"),
        ((1, 4, 4), {"strides": (1, 1, 1)}, "strides must be one number or two"),
        ((1, 4, 4), {"strides": (1, True)}, "strides must be an integer"),
        ((1, 4, 4), {"kernel_sizes": (3, 2), "subm": True}, "odd sizes"),
        ((1, 4, 4), {"subm": True, "transposed_shape": 4}, "transposed_shape must be None"),
        ((1, 4, 4), {"transposed_shape": (4, 0)}, "transposed_shape must be at least 1"),
        ((1, 4, 2), {}, "larger than the grid"),
        ((1, 4, 4, 4, 4), {"kernel_sizes": 15, "subm": True}, "volume of a kernel.* past the limit"),
        ((1, 4, 4, 4, 4), {"transposed_shape": 2**16}, "cells in transposed_shape.* past the limit"),
    ],
)
def test_arguments_that_make_no_windows_are_refused(grid, attrs, message):
    with pytest.raises(phi.InvalidArgumentError, match=f"^window_pairs: .*{message}"):
        window_pairs(sparse([0] * len(grid), grid), **{"kernel_sizes": 3} | attrs)


@pytest.mark.parametrize("attrs", [{"subm": True}, {}, {"transposed_shape": 9}], ids=str)
@pytest.mark.parametrize(("site", "message"), [([0, 1, 1, 1, 1], "duplicates"), ([0, 1, 1, 1, 4], "outside the grid")])
def test_sites_that_were_not_checked_are_checked_now(site, message, attrs):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        window_pairs(sparse([[0, 1, 1, 1, 1], site], (1, 4, 4, 4, 4), check=False), kernel_sizes=3, **attrs)


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
def test_memory_follows_the_pairs_and_not_the_sites_times_the_taps(backend):
    def pairs(count):
        cells = np.random.default_rng(0).choice(60**4, count, replace=False)
        x = sparse(np.transpose(np.unravel_index(cells, (1, 60, 60, 60, 60))), (1, 60, 60, 60, 60))
        with phi.options(threads=1):
            return window_pairs(x, kernel_sizes=5, subm=True)[1].shape[1]

    pairs(1)
    tracemalloc.start()
    try:
        assert 4000 < pairs(4000) < 8000
        assert tracemalloc.get_traced_memory()[1] < 4000 * 5**4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_the_checks_run_on_symbolic_strides_and_grids_with_a_fixed_number_of_sites(backend):
    torch, pt = pytest.importorskip("torch"), pytest.importorskip("phikernels.torch")

    def pairs(extent, stride):
        x = pt.Sparse(torch.tensor([[0], [2], [2]]), torch.ones(1, 1), (1, extent, extent + 1, 1))
        return pt.window_pairs(x, kernel_sizes=3, strides=(stride, stride))[1]

    compiled = torch.compile(pairs, backend="eager", fullgraph=True, dynamic=True)
    assert compiled(7, 2)[0].tolist() == [0, 2, 6, 8]
    assert compiled(9, 3)[0].tolist() == [8]
