"""What the samples `objects-*.pickle` hold: the objects beside Tensors that a program may have pickled."""

import numpy as np

import phikernels as phi
from phikernels import testing


def objects():
    x = np.arange(8, dtype=np.float32)[::2]
    with phi.options(backends=["reference"]):
        with phi.trace() as calls:
            phi.ops.relu(x)
        explanation, refusal = phi.explain("relu", x), phi.explain("relu", x.astype(np.int8))
    return {
        "layout": phi.Layout.NHWC,
        "meta": phi.Meta((1, 2, 3, 4, 5), "float16", "sparse_coo", nnz=7),
        "place": phi.Place("gpu:1"),
        "geometry": phi.Geometry((1, 4, 4, 4), (3, 3, 3), (1, 1, 1), (1, 1, 1), (2, 2, 2)),
        "arg": phi.Arg(dtype="int64", layout="nchw", place="cpu"),
        "backend": phi.Backend("acme", place="cpu", priority=3),
        "key": calls[0].key,
        "kernel": explanation.kernel,
        "record": calls[0],
        "explanation": explanation,
        "refusal": refusal,
        "error": phi.OutOfRangeError("the cause"),
        "sample": testing.Nondifferentiable([1.0], {"axis": 0}),
        "functions": [phi.dispatch, phi.explain, phi.infer, phi.vjp, phi.tensor, phi.sparse_coo, phi.ragged],
        "more functions": [phi.options, phi.trace, phi.kernels, phi.register_kernel, testing.checks],
        "classes": [phi.Context, phi.PlaceKind, phi.Rulebook],
        "ops": [phi.ops.relu, phi.ops.mode, phi.ops.sparse_conv3d, phi.ops.graph_send_recv_grad],
    }
