import gc
import weakref

import numpy as np
import pytest
from core.mocks import X

import phikernels as phi
from phikernels.core.caches import bytes_of


def sparse(**keywords):
    return phi.sparse_coo([[1, 0], [2, 1]], np.float32([[5], [6]]), (2, 3, 1), **keywords)


def nested():
    return phi.ragged(np.float32([1, 2, 3]), lengths=[[2, 1], [2, 0, 1]])


def test_a_tensor_describes_and_shares_its_array():
    array = np.zeros((2, 3), np.float32)[:, ::2]
    x = phi.tensor(array)
    assert (str(x.place), x.dtype, x.layout, x.shape, x.ndim) == ("cpu", np.float32, phi.Layout.DENSE, (2, 2), 2)
    assert x.data is x.numpy() is np.asarray(x) is array
    assert x is x.values is x.to_dense() is x.to("CPU") is x.astype("float32") is phi.tensor(x)
    assert not np.shares_memory(np.array(x), array)


@pytest.mark.parametrize("data", [[0, 1], (0, 1), range(2), np.array([0, 1], ">i8"), np.ma.array([0, 1])])
def test_anything_array_like_becomes_a_plain_native_array(data):
    x = phi.tensor(data)
    assert (type(x.data), x.dtype, x.data.dtype, x.data.tolist()) == (np.ndarray, np.int64, np.int64, [0, 1])


@pytest.mark.parametrize("dtype", ["float16", np.float16, "FLOAT16", ">f2", np.dtype("float16")])
def test_a_dtype_may_be_spelled_in_any_usual_way(dtype):
    assert phi.tensor([1.5], dtype=dtype).dtype == phi.tensor([1.5]).astype(dtype).dtype == np.float16


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        ("text", {}, "data must be numeric"),
        ([[1], [2, 3]], {}, "data is not an array"),
        (np.ma.array([1, 2], mask=[0, 1]), {}, "data has masked elements"),
        (X, {"dtype": "float33"}, "dtype must be a numeric dtype"),
        (X, {"place": "cpuu"}, "unknown place 'cpuu'; did you mean cpu"),
        (X, {"place": "cpu:1"}, "there is one host"),
        (X, {"place": "cpu:x"}, "place must look like"),
        (X, {"layout": "nchv"}, "unknown layout"),
        (X, {"layout": "nchw"}, "layout nchw cannot label"),
        (X, {"layout": phi.Layout.ANY}, "layout any cannot label"),
        (X, {"layout": phi.Layout.RAGGED}, "layout ragged cannot label"),
    ],
)
def test_what_makes_no_tensor_is_refused(data, keywords, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.tensor(data, **keywords)


def test_none_is_not_taken_for_float64():
    with pytest.raises(phi.InvalidArgumentError, match="dtype must be a numeric dtype, got None"):
        phi.tensor(X).astype(None)


def test_a_layout_only_labels():
    array = np.zeros((1, 2, 3, 4))
    x = phi.tensor(phi.tensor(array, layout=phi.Layout.NCHW), layout="NHWC")
    assert (x.layout, x.shape) == (phi.Layout.NHWC, array.shape)
    assert x.data is array
    assert x.astype("int32").layout is x.with_values(array + 1).layout is x.freeze().layout is phi.Layout.NHWC


def test_a_tensor_moves_between_places_with_its_structure(device):
    x = sparse().to("PRETEND:1")
    assert [str(each.place) for each in (x, x.values, x.indices, x.to_dense(), x.astype("int32"))] == ["mock:1"] * 5
    assert (x.values.numpy().tolist(), np.asarray(x.indices).tolist()) == ([[5], [6]], [[1, 0], [2, 1]])
    assert phi.tensor(x.data).place == x.with_values([1, 2]).place == "mock:1"
    assert [level.place for level in nested().to("mock").levels] == ["mock:0"] * 2
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x.values, copy=False)


def test_parts_gather_on_the_one_device_among_them(device):
    assert phi.sparse_coo(phi.tensor([[0, 1]], place="mock"), X, (2,)).values.place == "mock:0"
    assert phi.ragged(phi.tensor(X, place="mock"), lengths=[2]).offsets.place == "mock:0"
    with pytest.raises(phi.InvalidArgumentError, match="different devices"):
        phi.ragged(phi.tensor(X, place="mock:0"), offsets=phi.tensor([0, 2], place="mock:1"))


def test_a_sparse_tensor_keeps_its_rows_in_order():
    x = sparse()
    assert (x.layout, x.shape, x.ndim, x.values.shape) == (phi.Layout.SPARSE_COO, (2, 3, 1), 3, (2, 1))
    assert x.indices.numpy().tolist() == [[1, 0], [2, 1]]
    assert x.to_dense().numpy()[..., 0].tolist() == [[0, 6, 0], [0, 0, 5]]


def test_sites_and_offsets_are_frozen_copies_but_values_are_shared():
    sites, offsets, values = np.array([[0, 1]]), np.array([0, 2]), X.copy()
    x, y = phi.sparse_coo(sites, values, (2,)), phi.ragged(values, offsets=offsets)
    sites[:], offsets[:] = 9, 9
    assert (x.indices.numpy().tolist(), y.offsets.numpy().tolist()) == ([[0, 1]], [0, 2])
    assert x.indices.frozen and y.offsets.frozen and not x.frozen
    assert x.data is y.data is values


def test_repeats_are_summed_into_their_first_row():
    x = phi.sparse_coo([[3, 1, 3, 0]], np.float16([1, 2, 4, 8]), (4,), duplicates="sum")
    assert (x.indices.numpy().tolist(), x.data.tolist(), x.dtype) == ([[3, 1, 0]], [5, 2, 8], np.float16)


def test_sites_that_differ_by_2_to_the_32_cells_are_not_repeats():
    assert phi.sparse_coo(np.int32([[0, 1024], [0, 0], [0, 0]]), X, (2048,) * 3).indices.shape == (3, 2)


@pytest.mark.parametrize(
    ("indices", "values", "shape", "error", "message"),
    [
        ([[1, 1, 2]], [1, 2, 4], (4,), phi.InvalidArgumentError, r"rows 0 and 1 are duplicates of the site \[1\]"),
        ([[0, -1]], X, (4,), phi.OutOfRangeError, r"row 1 has the site \[-1\]"),
        ([[4, 0]], X, (4,), phi.OutOfRangeError, r"row 0 has the site \[4\]"),
        (np.uint64([[0, 2**63]]), X, (4,), phi.OutOfRangeError, "row 1"),
        ([[0.0, 1.0]], X, (4,), phi.InvalidArgumentError, "indices must be integers"),
        ([0, 1], X, (4,), phi.InvalidArgumentError, r"indices must be \[sparse dims, nnz\]"),
        ([[0, 1]], X, (4, 3), phi.InvalidArgumentError, r"values must have shape \(2, 3\)"),
        ([[0, 1]], X, (-4,), phi.InvalidArgumentError, "shape must be at least 0"),
        ([[0, 1]], X, 4, phi.InvalidArgumentError, "shape must be a sequence"),
    ],
)
def test_bad_sites_are_refused_when_the_tensor_is_built(indices, values, shape, error, message):
    with pytest.raises(error, match=message):
        phi.sparse_coo(indices, values, shape)


@pytest.mark.parametrize("sites", [[0, -1], [0, 4], [1, 1]])
def test_to_dense_does_not_trust_unchecked_sites(sites):
    with pytest.raises(phi.InvalidArgumentError, match="indices: row"):
        phi.sparse_coo([sites], X, (4,), check=False).to_dense()


def test_a_ragged_tensor_takes_offsets_or_lengths_for_each_level():
    for x in (nested(), phi.ragged([1, 2, 3], offsets=(np.uint8([0, 2, 3]), [0, 2, 2, 3]))):
        assert (x.layout, x.shape, x.offsets.dtype) == (phi.Layout.RAGGED, (3,), np.int64)
        assert [level.numpy().tolist() for level in x.levels] == [[0, 2, 3], [0, 2, 2, 3]]
        assert x.offsets is x.levels[-1]
        assert x.to_dense().numpy().tolist() == [[[1, 2], [0, 0]], [[3, 0], [0, 0]]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "exactly one of offsets and lengths"),
        ({"offsets": [0, 2], "lengths": [2]}, "exactly one of offsets and lengths"),
        ({"offsets": []}, "offsets must start at 0"),
        ({"offsets": [1, 2]}, "offsets must start at 0"),
        ({"offsets": np.uint8([0, 2, 1, 2])}, r"offsets\[2\] is 1, after 2"),
        ({"offsets": [0, 3]}, "offsets must end at 2"),
        ({"offsets": [[0, 2], [0, 2]]}, "offsets must end at 1"),
        ({"offsets": [0.0, 2.0]}, "offsets must be integers"),
        ({"offsets": 2}, "one axis"),
        ({"lengths": [3, -1]}, r"lengths\[0\] is 3"),
        ({"lengths": [2**62] * 4 + [2]}, r"lengths\[0\]"),
        ({"lengths": [1]}, "lengths must add up to 2"),
    ],
)
def test_bad_levels_are_refused_when_the_tensor_is_built(keywords, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.ragged(X, **keywords)


def test_a_member_of_another_layout_is_an_error_that_hasattr_understands():
    assert not hasattr(phi.tensor(X), "indices") and not hasattr(sparse(), "offsets")
    with pytest.raises(phi.InvalidArgumentError, match="only a ragged tensor has levels"):
        _ = sparse().levels
    for x in (sparse(), nested()):
        with pytest.raises(phi.InvalidArgumentError, match=r"take its \.values or \.to_dense"):
            x.numpy()


def test_with_values_and_astype_keep_the_structure_itself():
    x, y = sparse(), nested()
    wider = x.with_values(np.ones((2, 7), np.int32))
    assert (wider.shape, wider.dtype) == ((2, 3, 7), np.int32)
    assert wider.indices is x.astype("float64").indices is x.indices
    assert y.with_values(np.ones((3, 2))).offsets is y.offsets
    with pytest.raises(phi.InvalidArgumentError, match="values must have 2 rows"):
        x.with_values(np.ones((3, 1)))


def test_freezing_makes_a_copy_that_cannot_be_written():
    array = X.copy()
    frozen = phi.tensor(array).freeze()
    array[0] = 9
    assert (frozen.frozen, frozen.numpy().tolist()) == (True, [1, 2])
    assert frozen.freeze() is frozen
    for data in (frozen.data, frozen.values.data, frozen.astype("int32").data, sparse().freeze().values.data):
        with pytest.raises(ValueError, match="read-only"):
            data[0] = 9
        with pytest.raises(ValueError, match="WRITEABLE"):
            data.flags.writeable = True


def test_only_a_frozen_tensor_keeps_what_is_cached():
    x = phi.tensor(X)
    frozen = x.freeze()
    assert x.cached("key", object) is not x.cached("key", object)
    assert frozen.cached("key", object) is frozen.cached("key", object) is not frozen.cached("other", object)
    assert not frozen.with_values(X).frozen


def test_a_frozen_tensor_goes_to_each_place_once_and_comes_back_as_itself(device):
    frozen = phi.tensor(X).freeze()
    assert frozen.to("mock") is frozen.to("mock")
    assert frozen.to("mock").to("cpu") is frozen
    assert device.events == ["upload"]
    assert phi.tensor(X).freeze().to("mock").to("cpu").numpy().tolist() == [1, 2]


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_cache_dies_with_its_tensor(no_cycle_collector, device):
    frozen = phi.tensor(X).freeze()
    kept = [frozen.cached("key", X.copy), frozen.astype("int32"), frozen.to("mock"), frozen.to("mock").to("cpu")]
    watchers = [weakref.ref(each) for each in kept]
    del frozen, kept
    assert [watcher() for watcher in watchers] == [None] * 4


def test_rulebooks_and_edge_plans_die_with_their_indices(backend, no_cycle_collector):
    def step():
        x = phi.sparse_coo([[0, 0]] * 3 + [[0, 1]], X[:, None], (1, 1, 1, 3, 1))
        index, watched = phi.tensor([0, 1]).freeze(), []
        for subm in (True, False):
            (out, rulebook), pullback = phi.vjp("sparse_conv3d", x, np.ones((1, 1, 1, 1, 1), "float32"), subm=subm)
            pullback(out.values), rulebook.numpy()
            watched += [out.indices, rulebook]
        phi.vjp("graph_send_recv", X, index, index)[1](X)
        return [weakref.ref(each) for each in (index, *watched)]

    # A compiler's own garbage may hold the frames of a first call.
    step()
    assert [watcher() for watcher in step()] == [None] * 5


def test_evictable_values_stay_within_a_multiple_of_the_tensor_and_the_others_stay():
    frozen, built = phi.tensor(np.zeros(2**13)).freeze(), []

    def fetch(key, **keywords):
        return frozen.cached(key, lambda: built.append(key) or (np.zeros(2**15), {"part": np.zeros(1)}), **keywords)

    fetch("permanent")
    for key in range(100):
        fetch(key, evictable=True)
        fetch("in use", evictable=True)
    assert bytes_of(frozen) < (1 + 4 + 32) * frozen.data.nbytes
    built.clear()
    fetch("permanent")
    for key in ("in use", 99, 0):
        fetch(key, evictable=True)
    assert built == [0]


def test_a_tensor_has_the_truth_of_its_only_element(device):
    assert [bool(phi.tensor(each, place="mock")) for each in (0.0, [[0]], 2, [True])] == [False, False, True, True]
    for many in (phi.tensor([1, 1]), phi.tensor([]), phi.sparse_coo([[0]], [1.0], (1,))):
        with pytest.raises(phi.InvalidArgumentError, match="one element has a truth value"):
            bool(many)


def test_tensors_compare_by_element_and_hash_by_identity(device):
    x, y = phi.tensor([1, 2, 3]), phi.tensor([3, 2, 1], place="mock")
    found = [x == y, x != y, x < y, x <= 2, y > x, x >= [1, 3, 3], np.array([1, 0, 0]) == x]
    assert np.array_equal(found, [[0, 1, 0], [1, 0, 1], [1, 0, 0], [1, 1, 0], [1, 0, 0], [1, 0, 1], [1, 0, 0]])
    assert None not in (x, y) and len({x, x, phi.tensor([1, 2, 3])}) == 2
    with pytest.raises(phi.InvalidArgumentError, match="ragged tensor is not an array"):
        _ = phi.ragged(x, lengths=[3]) == x


def test_repr_shows_the_values_within_bounds(device, monkeypatch):
    assert repr(phi.tensor([1, 2], place="mock").freeze()) == "Tensor([1, 2], int64[2], place=mock:0, frozen)"
    assert repr(phi.sparse_coo([[4]], [1.5], (9,))).startswith("Tensor([1.5], float64[9] sparse_coo")
    for shape in [(10**6,), (1000, 1000), (2,) * 20, (10,) * 6, (0, 10**6), (10**6, 0)]:
        assert len(repr(phi.tensor(np.ones(shape, "bfloat16")))) < 500
    lost = phi.tensor([1], place="mock")
    monkeypatch.setattr(type(device), "download", lambda *_: 1 / 0)
    assert repr(lost) == "Tensor(..., int64[1], place=mock:0)"


def test_repr_builds_no_rulebook():
    sites = phi.tensor([[0]] * 4).freeze()
    assert repr(phi.Rulebook(sites, None, sites, pytest.fail)) == "Rulebook(..., int32[3, ?], place=cpu, frozen)"
