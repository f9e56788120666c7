import tracemalloc

import numpy as np
import pytest
from ops.calls import Call, with_gradients
from ops.support import K3, column, line, voxels

import phikernels as phi
from phikernels import ops


def huge(*shape, dtype="float32"):
    """An array that takes no memory until somebody packs it."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def with_sites(count):
    return phi.Meta((1, 2**19, 2**19, 2**19, 1), "float32", "sparse_coo", nnz=count)


ONE, FAR = line(4, {0: 1}), voxels((2**20,) * 3, {(0, 0, 0): 1})
TOO_LARGE = {
    "shape": lambda: phi.sparse_coo([[0]], [1.0], [2**31]),
    "cells in shape": lambda: phi.sparse_coo([[0]] * 3, [1.0], [2**21] * 3),
    "sites in indices": lambda: phi.sparse_coo(huge(1, 2**31, dtype="int32"), huge(2**31), [9]),
    "rows in values": lambda: phi.ragged(huge(2**31), lengths=[2**31]),
    "size of offsets": lambda: phi.ragged([], offsets=huge(2**31, dtype="int32")),
    "to_dense": FAR.to_dense,
    "volume of a kernel": lambda: ops.sparse_conv3d(ONE, huge(33, 33, 33, 1, 1), subm=True),
    "kernel_sizes": lambda: ops.sparse_maxpool(FAR, kernel_sizes=2**10),
    "longest axis of x with paddings": lambda: ops.sparse_conv3d(ONE, K3, paddings=(0, 0, 2**30)),
    "dilations": lambda: ops.sparse_conv3d(ONE, K3, dilations=2**30, subm=True),
    "cells in x": lambda: ops.sparse_conv3d(FAR, K3, paddings=1),
    "output sites": lambda: phi.infer("sparse_maxpool", with_sites(2**17), kernel_sizes=32, strides=1),
    "out_size": lambda: ops.graph_send_recv(column([1]), [0], [0], out_size=2**31),
    "size of the output out": lambda: ops.graph_send_recv(huge(1, 2**20), [0], [0], out_size=2**20),
    "rows in x": lambda: ops.graph_send_recv(huge(2**31), [0], [0], out_size=1),
    "length of src_index": lambda: ops.graph_send_recv(column([1]), *[huge(2**31, dtype="int8")] * 2),
    "length of axis 0": lambda: ops.mode(huge(2**31)),
    "num_segments": lambda: ops.segment_softmax([1.0], [0], num_segments=2**31),
    "cells in grid": lambda: ops.voxelize(huge(1, 3), voxel_size=1, grid=2**21),
    "number of points": lambda: ops.voxelize(huge(2**31, 3), voxel_size=1, grid=1),
    "size of the output": lambda: ops.relu(huge(2**20, 2**20)),
    "size of the output out, of shape": lambda: ops.concat([huge(2**18, 2**18)] * 2),
    "size of the output x": lambda: ops.add_(*[huge(2**20, 2**20)] * 2),
    "sections": lambda: ops.split(huge(0), sections=2**31),
    "size of shape": lambda: ops.full(shape=[0, 2**31, 2**31], value=0),
    "axes in shape": lambda: ops.full(shape=[1] * 65, value=0),
    "output out, of shape .2147483647, 64": lambda: ops.sparse_matmul(
        phi.sparse_coo([[0], [0]], [1.0], (2**31 - 1, 1)), np.ones((1, 64))
    ),
}


@pytest.mark.parametrize("what", TOO_LARGE)
def test_a_call_past_a_limit_is_refused_before_anything_is_allocated(what):
    tracemalloc.start()
    try:
        with pytest.raises(phi.InvalidArgumentError, match=f"{what}.* past the limit of"):
            TOO_LARGE[what]()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**20


def test_the_limit_on_output_sites_allows_for_strides_and_subm():
    x, kernel = with_sites(2**28 - 1), phi.Meta((3, 3, 3, 1, 1), "float32")
    assert phi.infer("sparse_conv3d", x, kernel, strides=2)[0].shape[1] == 2**18 - 1
    assert phi.infer("sparse_conv3d", x, kernel, subm=True)[0].nnz == x.nnz


def test_memory_follows_the_sites_and_not_the_grid(backend):
    def peak_on(extent):
        tracemalloc.reset_peak()
        x = voxels((extent,) * 3, {(0, 0, 0): 1, (1, 1, 1): 2})
        ops.sparse_maxpool(ops.sparse_conv3d(x, K3, subm=True)[0], kernel_sizes=2)
        return tracemalloc.get_traced_memory()[1]

    # Whatever a first call compiles or loads is not part of the measure.
    peak_on(4), peak_on(2048)
    tracemalloc.start()
    try:
        assert peak_on(2048) < 2**24
    finally:
        tracemalloc.stop()


MANY = 2**22
FEATURES = np.zeros((MANY // 16, 16), np.float32)
# Calls that have little to do, though one of their sizes is large.
SMALL_JOBS = {
    "mode of no lanes": lambda: with_gradients(Call("mode", {"x": huge(0, MANY)}, {})),
    "a sequence of empty rows": lambda: with_gradients(
        Call("sequence_pool", {"x": phi.ragged(huge(MANY, 0), lengths=[MANY])}, {"pooltype": "MAX"})
    ),
    "a softmax with unused segments": lambda: ops.segment_softmax(column([1, 2]), [0, MANY - 1], num_segments=MANY),
    "one edge": lambda: ops.graph_send_recv(FEATURES, [0], [0], out_size=1),
    "one weighted edge": lambda: ops.graph_send_ue_recv(FEATURES, column([1]), [0], [0], out_size=1),
    "one entry": lambda: ops.sparse_matmul(phi.sparse_coo([[0], [0]], np.float32([1]), (1, len(FEATURES))), FEATURES),
}


@pytest.mark.parametrize("job", SMALL_JOBS)
@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
def test_memory_on_the_host_follows_the_work_and_not_the_largest_size(job, backend):
    SMALL_JOBS[job]()
    tracemalloc.start()
    try:
        SMALL_JOBS[job]()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
