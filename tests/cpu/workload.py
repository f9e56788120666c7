"""One call of each family, forward and backward, large enough to be shared among threads."""

import hashlib
import os
import tracemalloc
from pathlib import Path

import numpy as np

import phikernels as phi
from phikernels.dispatcher.calls import as_tuple
from phikernels.registry.discovery import find_op
from phikernels.registry.links import Role, link_of

# The environment in which another process can import this module.
TESTS = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])}
# A program that compiles one small loop for each dtype that it is given, and prints the backend.
RELU = """
import sys, numpy as np, phikernels as phi
with phi.trace() as calls:
    for dtype in sys.argv[1:] or ["float32"]:
        assert phi.ops.relu(np.array([-1, 2, 3], dtype)).numpy().tolist() == [0, 2, 3]
print(calls[0].key.backend)
"""


def calls(width=16, side=60):
    random = np.random.default_rng(0)
    x = random.standard_normal((side**3 // 7, width), np.float32)
    src, dst = random.integers(0, len(x), (2, side**3))
    cells = random.permutation(side**3)[: len(x)]
    sparse = phi.sparse_coo(np.unravel_index(cells, (1, side, side, side)), x, (1, side, side, side, width))
    kernel = random.standard_normal((3, 3, 3, width, width), np.float32)
    yield "sparse_conv3d", (sparse, kernel), {"subm": True}
    yield "sparse_conv3d", (sparse, kernel), {"strides": 2}
    yield "sparse_conv3d", (sparse, kernel[..., :1, :]), {"subm": True, "groups": width}
    yield "sparse_maxpool", (sparse,), {"kernel_sizes": 3, "strides": 2}
    yield "graph_send_recv", (x, src, dst), {"pool_type": "MEAN"}
    yield "graph_send_ue_recv", (x, x[src, 0], src, dst), {"pool_type": "MAX"}
    yield "segment_softmax", (x[src], dst), {"num_segments": len(x)}
    yield "sequence_pool", (phi.ragged(x[src], lengths=np.bincount(dst)),), {"pooltype": "SQRT"}
    yield "mode", (x.round(1),), {"axis": 0}
    yield "voxelize", (x[src, :4],), {"voxel_size": 0.1, "origin": (-2, -2, -2), "grid": (40, 40, 40)}


def there_and_back(op, *tensors, upstream, **attrs):
    """Return the outputs and the gradients for `upstream(out)`. `vjp` would freeze the indices, and this does not."""
    forward, outputs = find_op(op), as_tuple(phi.dispatch(op, *tensors, **attrs))
    backward, sources, _ = link_of(forward)
    known = dict(zip((*forward.inputs, *forward.outputs), (*tensors, *outputs), strict=True))
    arguments = [upstream(known[name]) if role is Role.GRADIENT else known[name] for role, name in sources]
    attrs = {name: value for name, value in (forward.defaults | attrs).items() if name in backward.defaults}
    return *outputs, *as_tuple(phi.dispatch(backward.name, *arguments, **attrs))


def results(op, tensors, attrs):
    if op == "voxelize":
        voxels, point_rows = phi.dispatch(op, *tensors, **attrs)
        return [voxels.values, voxels.indices, point_rows]
    outputs, pullback = phi.vjp(op, *tensors, **attrs)
    out = outputs[0] if isinstance(outputs, tuple) else outputs
    return [each.values for each in (out, *pullback(out.values)) if each is not None]


def peak_bytes(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def digest(threads=2, side=60):
    with phi.options(backends=["cpu"], threads=threads):
        parts = [each.numpy().tobytes() for call in calls(side=side) for each in results(*call)]
    return hashlib.sha256(b"".join(parts)).hexdigest()
