import copy
import pickle
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from core.mocks import X
from core.stored_objects import objects
from ops.support import K3, bits, column, line, on_reference

import phikernels as phi

BUILT_IN = ("reference", "cpu", "cuda")


def samples():
    """What `format-1.pickle` holds. That file stands for the pickles on users' disks, so it is never rewritten."""
    with on_reference():
        _, rulebook = phi.ops.sparse_conv3d(line(4, {3: 1, 0: 2}), K3)
    images = np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3)
    return {
        "dense": phi.tensor([1.5, -2], dtype="bfloat16"),
        "frozen": phi.tensor([3, 1], dtype="int32").freeze(),
        **{layout: phi.tensor(images, layout=layout) for layout in ("nchw", "nhwc")},
        **{layout: phi.tensor(images[None], layout=layout) for layout in ("ncdhw", "ndhwc")},
        "sparse_coo": line(4, {3: 1, 0: 2}),
        "ragged": phi.ragged(column([1, 2, 3]), lengths=[[2, 1], [2, 0, 1]]),
        "rulebook": rulebook,
    }


def described(tensors):
    return {name: (type(x), x.frozen, [part.frozen for part in x._structure], bits(x)) for name, x in tensors.items()}


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_layout_survives_a_round_trip(protocol):
    assert described(pickle.loads(pickle.dumps(samples(), protocol))) == described(samples())


def test_a_stored_pickle_of_format_1_still_opens_and_works():
    stored = pickle.loads((Path(__file__).parent / "format-1.pickle").read_bytes())
    assert described(stored) == described(samples())
    with on_reference():
        x_grad, _ = phi.ops.sparse_conv3d_grad(stored["sparse_coo"], K3, stored["rulebook"], column([1, 2]))
    assert x_grad.numpy().tolist() == [[200], [1]]


def test_a_pickle_from_an_older_ml_dtypes_leaves_bfloat16_working():
    x, meta = pickle.loads((Path(__file__).parent / "ml-dtypes-0.5.1.pickle").read_bytes())
    with on_reference():
        assert (phi.ops.relu(x).numpy().tolist(), meta) == ([0, 2], phi.Meta((2,), "bfloat16"))
    assert ml_dtypes.finfo(x.dtype).eps == 2**-7


def test_another_librarys_pickle_of_bfloat16_leaves_its_kernels_in_reach():
    dtype = np.dtype(ml_dtypes.bfloat16)
    x, state = phi.tensor([-1, 2], dtype=dtype), dtype.__reduce__()[2]
    with on_reference():
        phi.ops.relu(x)
        # Opening an array that was pickled with other flags does this, and no class of ours sees it.
        dtype.__setstate__((*state[:-1], state[-1] ^ 0x10))
        try:
            assert phi.explain("relu", x).kernel.key.backend == "reference"
        finally:
            dtype.__setstate__(state)


def test_a_newer_format_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("phikernels.tensors.base.PICKLE_FORMAT", 2)
        stored = pickle.dumps(phi.tensor(X))
    with pytest.raises(phi.InvalidArgumentError, match="format 2; upgrade phikernels"):
        pickle.loads(stored)


def test_a_cache_is_never_pickled_and_frozen_stays_read_only():
    frozen = phi.tensor(X).freeze()
    frozen.cached("key", threading.Lock)
    back = pickle.loads(pickle.dumps(frozen))
    assert back.cached("key", lambda: "built again") == "built again"
    assert not back.data.flags.writeable


def test_tensors_pickled_together_still_share_their_sites():
    x = line(4, {0: 1})
    first, second = pickle.loads(pickle.dumps([x, x.with_values(column([2]))]))
    assert first.indices is second.indices


def test_a_device_tensor_returns_to_its_place(device):
    back = pickle.loads(pickle.dumps(line(4, {0: 1}).to("mock:1")))
    assert (back.place, back.indices.place, back.values.numpy().tolist()) == ("mock:1", "mock:1", [[1]])


def test_a_deep_copy_has_its_own_values():
    assert not np.shares_memory(copy.deepcopy(phi.tensor(X)).data, X)


def without_plugins(value):
    """An explanation has a line for each backend that was installed when it was made."""
    return [line for line in str(value).splitlines() if not line.startswith("  ") or line.split()[0] in BUILT_IN]


def test_every_other_object_that_the_first_release_pickled_still_opens():
    stored, fresh = pickle.loads((Path(__file__).parent / "objects-0.1.pickle").read_bytes()), objects()
    assert stored.keys() == fresh.keys()
    for name in ("error", "kernel", "explanation", "refusal"):
        old, new = stored.pop(name), fresh[name]
        assert (type(old), without_plugins(old)) == (type(new), without_plugins(new))
    record = stored.pop("record")
    assert type(record) is type(fresh["record"]) and record.seconds > 0
    assert (record.key, record.transforms, record.fallback) == (fresh["key"], fresh["record"].transforms, False)
    assert stored == {name: fresh[name] for name in stored}
