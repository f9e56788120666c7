"""What the cost of a search among points depends on, though no result does: its trees, its limit and its copies."""

import numpy as np
import pytest

import phikernels as phi
from phikernels.core.devices import CPU
from phikernels.dispatcher.context import Context
from phikernels_cpu import loops, neighbours
from phikernels_cpu.primitives import forests
from phikernels_cuda.place import GPU
from phikernels_cuda.primitives import trees

COUNT = 2048


@pytest.fixture(params=["cpu", "cuda"])
def leaves_of(request):
    """A function from points to their rows, as `[leaves, 16]`."""
    if request.param == "cpu":
        return lambda x: forests.build(Context(CPU, 1), x, forests.samples_of(COUNT, None))[1][:COUNT].reshape(-1, 16)
    request.getfixturevalue("cupy")
    return lambda x: trees.build(phi.tensor(x, place="gpu").data, None, 0).order.get().reshape(-1, 16)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 0), ("float64", 1e12)])
@pytest.mark.parametrize("outlier", [0, 700])
def test_leaves_are_small_beside_a_far_outlier_and_far_from_the_origin(leaves_of, dtype, offset, outlier):
    x = (np.random.default_rng(0).random((COUNT, 2)) + offset).astype(dtype)
    x[outlier] = 1e30
    extents = np.ptp(x[leaves_of(x)], axis=1).max(1)
    # 128 equal squares would have sides of 0.09. The outlier decides the cuts on its path, so a few leaves are long.
    assert np.count_nonzero(extents > 0.3) <= 8


def test_equal_points_stay_in_the_order_of_their_rows(leaves_of):
    assert leaves_of(np.ones((COUNT, 3), np.float32)).ravel().tolist() == list(range(COUNT))


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_too_many_pairs_are_refused_before_they_are_stored(backend):
    x, y = np.zeros((2**13, 1), np.float32), np.zeros((2**18, 1), np.float32)
    with pytest.raises(phi.InvalidArgumentError, match="number of pairs is past the limit of 2,147,483,647; lower k"):
        phi.ops.nearest_pairs(x, y, k=2**13)


def test_points_and_batches_are_checked_on_the_device(cupy, monkeypatch):
    sizes, download = [], GPU.download
    monkeypatch.setattr(GPU, "download", lambda array: sizes.append(array.size) or download(array))
    x, batch = phi.tensor(np.eye(9, 2), place="gpu"), phi.tensor(np.zeros(9, np.int64), place="gpu")
    phi.ops.nearest_pairs(x, x, batch, batch, k=1)
    phi.ops.farthest_points(x, [2], batch)
    phi.ops.grid_clusters(x, phi.tensor(np.ones(2), place="gpu"))
    assert sizes == [2]


def test_counting_stops_once_the_pairs_are_too_many(monkeypatch):
    counts, search = [], loops.searches.search
    monkeypatch.setattr(neighbours, "MAX_PAIRS", 100_000)
    monkeypatch.setattr(loops.searches, "search", lambda *given: counts.append(search(*given)) or counts[-1])
    with phi.options(backends=["cpu"], threads=2), pytest.raises(phi.InvalidArgumentError, match="lower radius"):
        phi.ops.radius_pairs(np.zeros((COUNT, 3), np.float32), radius=1)
    assert len(counts) > 2 and 100_000 < sum(counts) < 250_000
